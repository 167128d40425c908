"""Slips that show in the operations of a loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from noether.core.utils.seeding import seeded
from pytest_noether.checks.trainer import differentiated
from pytest_noether.findings import Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.ops import RESHAPES, Op
from pytest_noether.probes.statistics import pooled
from pytest_noether.registry import check

_SQUASHES = ("softmax", "sigmoid")
_POINTWISE = frozenset(
    "abs clamp div huber_loss l1_loss mse_loss mul neg pow smooth_l1_loss sqrt square truediv".split()
)
_RANGES: dict[str, Callable[[Op], tuple[Any, Any]]] = {
    **dict.fromkeys(("relu", "softplus", "exp", "abs", "square"), lambda _: (0.0, math.inf)),
    **dict.fromkeys(("sigmoid", "softmax", "hardsigmoid"), lambda _: (0.0, 1.0)),
    **dict.fromkeys(("tanh", "softsign", "normalize"), lambda _: (-1.0, 1.0)),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), lambda _: (-math.inf, 0.0)),
    **dict.fromkeys(("gelu", "silu", "mish"), lambda _: (-0.31, math.inf)),
    "elu": lambda op: (-op.argument(1, "alpha", default=1.0), math.inf),
    "hardtanh": lambda op: (op.argument(1, "min_val", default=-1.0), op.argument(2, "max_val", default=1.0)),
    "clamp": lambda op: (op.argument(1, "min", default=-math.inf), op.argument(2, "max", default=math.inf)),
}


def _values(step: passes.Step) -> list[list[float]]:
    terms = [losses.summands(step.trace, loss) for loss, _ in losses.objectives(step)]
    return [[float(term.detach() if isinstance(term, Tensor) else term) for term in each] for each in terms]


@check("trainer")
def terms_train(lab: Lab) -> str:
    """Each term of the loss that depends on the weights also has a gradient, towards the weights that it is to train.

    Typical cause: a term computed through `.item()`, NumPy or `detach()`; a metric returned among the losses.
    Cannot see: a term whose weight is zero.
    """
    differentiated(lab)
    step = passes.training_step(lab)
    names = {id(loss): repr(name) for name, loss in (step.result.losses_to_log or {}).items()}
    count = 0
    for number, (loss, owners) in enumerate(losses.objectives(step)):
        terms = losses.summands(step.trace, loss)
        count += len(terms)
        for position, term in enumerate(terms):
            if losses.reaches(term, owners) or not _depends_on(lab, step, owners, number, position):
                continue
            others = _values(step)[number]
            if others.count(others[position]) > 1 or others.count(-others[position]):  # as in `x - x.detach()`
                continue
            maker = step.trace.maker(term)
            name = names.get(id(term)) or (f"made by {maker}" if maker else "that is added as a Python number")
            raise Violation(
                f"the loss term {name} depends on the weights, but trains none of them",
                at=step.rig.loss_key,
                hint="Look for detach(), .item() or NumPy on its way. A metric belongs among the additional outputs.",
            )
    return f"{count} terms"


def _depends_on(lab: Lab, step: passes.Step, owners: set[Tensor], number: int, position: int) -> bool:
    names = [name for name, parameter in step.rig.trainable.items() if parameter in owners]
    seen = []
    for noise in (0.0, 0.3):
        rig = lab.rig()
        with torch.no_grad():
            for parameter in map(rig.trainable.__getitem__, names):
                parameter.add_(noise * (parameter.abs().mean() + 0.05) * torch.randn_like(parameter))
        with seeded(0):
            values = _values(passes.traced_step(rig, passes.probe_batch(lab)))
        if number >= len(values) or len(values[number]) != len(_values(step)[number]):
            return False
        seen.append(values[number][position])
    return seen[0] != seen[1]


def _only_averaged(step: passes.Step, op: Op) -> bool:
    """Whether all entries of the result end up in one mean or sum, so that none is told from another."""
    readers = [reader for reader in step.trace.readers(op) if reader in step.ops]
    return op.result.ndim == 0 or (
        bool(readers)
        and all(
            r.result.ndim == 0
            if r.name in ("mean", "sum")
            else r.name in _POINTWISE and len(r.operands) == 1 and _only_averaged(step, r)
            for r in readers
        )
    )


@check("trainer", gate=True)
def broadcasting(lab: Lab) -> None:
    """The loss compares each prediction with its own target, and not with all of them.

    Typical cause: a prediction of shape `(n, 1)` against a target of shape `(n,)`.
    Cannot see: axes that are swapped and have the same length.
    """
    step = passes.training_step(lab)
    for op in step.ops:
        is_loss = op.name in (*losses.DISTANCES, "gaussian_nll_loss", "poisson_nll_loss", "kl_div")
        pair = op.operands[:2]
        if len(pair) < 2 or not (is_loss or (op.name in ("sub", "mul") and op.layer is None)):
            continue
        learned, given = sorted(pair, key=lambda tensor: not tensor.requires_grad)
        joint = torch.broadcast_tensors(learned.detach(), given.detach())[0]
        if given.requires_grad or not learned.requires_grad or not step.trace.sources(given):
            continue
        is_outer = learned.numel() == given.numel() < joint.numel()
        is_stretched = is_loss and learned.numel() < joint.numel() and learned.ndim
        if (is_outer and (is_loss or _only_averaged(step, op))) or is_stretched:
            raise Violation(
                f"the loss broadcasts shapes {tuple(pair[0].shape)} and {tuple(pair[1].shape)} to {tuple(joint.shape)}",
                found=[f"in {op}"],
                at=step.rig.loss_key,
                hint="Each prediction is compared with several targets. Give both the same shape.",
            )


def _activation_fault(op: Op) -> tuple[str, str] | None:
    given, name = op.argument(0, "input", "log_probs"), op.name
    if not isinstance(given, Tensor) or not given.requires_grad or not given.ndim:
        return None
    maker = op.maker(given, through=RESHAPES)
    before = maker.name if maker else None
    class_axis = -1 if name == "ctc_loss" else min(1, given.ndim - 1)
    if name == "cross_entropy" and (losses.sums_to_one(given, class_axis) or before in _SQUASHES):
        return "cross_entropy is given probabilities, and applies a softmax of its own", "Give it the raw scores."
    if name == "binary_cross_entropy_with_logits" and before in _SQUASHES:
        return f"{name} is given the result of a {before}, and applies a sigmoid of its own", "Give it the raw scores."
    if (name, before) in (("softmax", "softmax"), ("log_softmax", "softmax"), ("sigmoid", "sigmoid")):
        return f"a {name} is applied to the result of a {before}", "Remove one of the two."
    if name in ("nll_loss", "ctc_loss", "kl_div") and op.kwargs.get("reduction") != "none":
        if given.max() > 1e-3:
            return (
                f"{name} expects log-probabilities, and is given values up to {given.max():.3g}",
                "Apply log_softmax.",
            )
        if before == "log_softmax" and name != "kl_div" and not losses.sums_to_one(given.exp(), class_axis):
            return f"{name} is given a log_softmax over another axis than that of the classes", "Check its `dim`."
    if name == "cross_entropy" and before == "log_softmax" and not losses.sums_to_one(given.exp(), class_axis):
        return f"{name} is given a log_softmax over another axis than that of the classes", "Give it the raw scores."
    if name in ("cross_entropy", "binary_cross_entropy_with_logits") and before == "relu":
        if name != "cross_entropy":
            return f"{name} is given the result of a relu, so no probability is below one half", "Remove the last relu."
        warn("the scores pass a relu before cross_entropy, so those below zero get no gradient")
    return None


@check("trainer", gate=True)
def activations(lab: Lab) -> None:
    """No softmax or sigmoid is applied twice, and a loss that expects log-probabilities gets them.

    Typical cause: a model that ends in a softmax, with `cross_entropy`; raw scores into `nll_loss` or `ctc_loss`.
    Cannot see: losses written out by hand.
    """
    step = passes.training_step(lab)
    for op in step.ops:
        if fault := _activation_fault(op):
            raise Violation(fault[0], found=[f"in {op}"], at=step.rig.loss_key, hint=fault[1])


@check("trainer", gate=True, real_data=True)
def output_range(lab: Lab) -> None:
    """The last activation can reach the values of the targets, and binary targets lie between 0 and 1.

    Typical cause: a ReLU or a sigmoid after the last layer, with standardised targets; a mask of 0 and 255.
    Cannot see: a bound that is followed by further arithmetic.
    """
    step = passes.training_step(lab)
    for comparison in losses.comparisons(step):
        op, target = comparison.op, pooled([comparison.target.cpu()])
        if op.name in losses.BINARY and len(target) and (target.min() < -1e-3 or target.max() > 1 + 1e-3):
            summary = f"{op.name} is given targets from {target.min():.3g} to {target.max():.3g}, outside 0 to 1"
            raise Violation(summary, found=[f"in {op}"], at=step.rig.loss_key, hint="Scale or recode the labels.")
        last = op.maker(comparison.prediction, through=RESHAPES | {"dropout"})
        if op.name not in (*losses.DISTANCES, "sub") or last is None or last.name not in _RANGES or len(target) < 2:
            continue
        low, high = (
            bound if isinstance(bound, int | float) else side
            for bound, side in zip(_RANGES[last.name](last), (-math.inf, math.inf), strict=True)
        )
        margin = 0.1 * target.std()
        share = float(((target < low - margin) | (target > high + margin)).double().mean())
        if share > 0.1 and last.layer is not None and step.trace.sources(comparison.target):
            raise Violation(
                f"the output ends in a {last.name} and stays in [{low:g}, {high:g}], but {share:.0%} of the targets lie outside",
                found=[f"{last}", f"the targets span [{target.min():.3g}, {target.max():.3g}]"],
                at=("model", "kind"),
                hint="Remove the last activation, or scale the targets to its range.",
            )
