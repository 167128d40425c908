"""That what the model ends in suits the loss: its activation, its axis of classes and its range."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from noether.development.rig import MODEL
from pytest_noether.findings import Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.ops import RESHAPES, Op, names
from pytest_noether.probes.statistics import pooled
from pytest_noether.registry import check

_KEEP_THE_KIND = RESHAPES | names("dropout dropout1d dropout2d interpolate")
"""After these, probabilities are still probabilities."""
_APPLY_SOFTMAX = names("cross_entropy softmax log_softmax logsumexp")
_APPLY_SIGMOID = names("binary_cross_entropy_with_logits multilabel_soft_margin_loss sigmoid log_sigmoid")
_TAKE_LOG_PROBABILITIES = names("nll_loss ctc_loss kl_div")
_SLACK = 1e-3
"""By how much rounding may take a probability or its logarithm out of its range."""
_MARGIN, _MOST_OUTSIDE = 0.1, 0.1
"""Noise may put this share of the targets further than this many deviations outside an output's range."""
_ENOUGH_TARGETS, _MOST_BATCHES = 128, 16
_RANGES: dict[str, Callable[[Op], tuple[Any, Any]]] = {
    **dict.fromkeys(("relu", "softplus", "exp", "abs", "square"), lambda _: (0.0, math.inf)),
    **dict.fromkeys(("sigmoid", "softmax", "hardsigmoid"), lambda _: (0.0, 1.0)),
    **dict.fromkeys(("tanh", "softsign", "normalize"), lambda _: (-1.0, 1.0)),
    **dict.fromkeys(("log_softmax", "log_sigmoid"), lambda _: (-math.inf, 0.0)),
    **dict.fromkeys(("gelu", "silu", "mish"), lambda _: (-0.31, math.inf)),
    "relu6": lambda _: (0.0, 6.0),
    "elu": lambda op: (-op.argument(1, "alpha", default=1.0), math.inf),
    "hardtanh": lambda op: (op.argument(1, "min_val", default=-1.0), op.argument(2, "max_val", default=1.0)),
    "clamp": lambda op: (op.argument(1, "min"), op.argument(2, "max")),
}


def _scores(step: passes.Step, among: frozenset[str]) -> Iterator[tuple[Op, Tensor, str | None]]:
    """These operations on learned values, each with its input and the name of the activation that made that."""
    for op in (op for op in step.ops if op.name in among):
        given = op.argument(0, "input", "log_probs")
        if isinstance(given, Tensor) and given.requires_grad and given.ndim and given.numel():
            maker = op.maker(given, through=_KEEP_THE_KIND)
            yield op, given.detach(), maker.name if maker else None


def _axis_of_classes(op: Op, given: Tensor) -> int:
    if op.name in losses.CLASSIFICATIONS:
        return min(1, given.ndim - 1)
    axis = None if op.name.endswith("loss") else op.argument(1, "dim")
    return axis if isinstance(axis, int) else -1


def _applied_twice(step: passes.Step) -> Iterator[tuple[Op, str]]:
    for op, given, before in _scores(step, _APPLY_SOFTMAX):
        are_probabilities = losses.sums_to_one(given, _axis_of_classes(op, given))
        if op.name == "cross_entropy" and (are_probabilities or before in ("softmax", "sigmoid")):
            yield op, "cross_entropy is given probabilities, and applies a softmax of its own"
        elif before == "softmax" and are_probabilities:  # over another axis, it balances a matrix
            yield op, f"a {op.name} is applied to the result of a softmax"
        elif op.name == "cross_entropy" and before == "relu":
            warn("the scores pass a relu before cross_entropy, so those below zero get no gradient")
    for op, _, before in _scores(step, _APPLY_SIGMOID):
        if op.name in ("sigmoid", "log_sigmoid"):
            if before == "sigmoid":
                yield op, f"a {op.name} is applied to the result of a sigmoid"
        elif before in ("sigmoid", "softmax", "log_sigmoid"):
            yield op, f"{op.name} is given the result of a {before}, and applies a sigmoid of its own"
        elif before == "relu":
            yield op, f"{op.name} is given the result of a relu, so no probability is below one half"


@check("trainer", gate=True)
def activations(lab: Lab) -> None:
    """No softmax or sigmoid is applied twice, and a loss that expects log-probabilities gets them.

    Typical cause: a model that ends in a softmax, with `cross_entropy`; raw scores into `nll_loss` or `ctc_loss`.
    Cannot see: an activation that is written out with `exp`.
    """
    step = passes.training_step(lab)
    for op, summary in _applied_twice(step):
        raise Violation(summary, found=[f"in {op}"], at=step.rig.loss_key, hint="Give it the raw scores.")
    for op, given, _ in _scores(step, _TAKE_LOG_PROBABILITIES):
        only_picks = op.name == "nll_loss" and op.kwargs.get("reduction") == "none"
        if given.max() > _SLACK and not only_picks:
            summary = f"{op.name} expects log-probabilities, and is given values up to {given.max():.3g}"
            raise Violation(summary, found=[f"in {op}"], at=step.rig.loss_key, hint="Apply log_softmax.")


def _is_normalised_over_another_axis(op: Op, given: Tensor) -> bool:
    axis, maker = _axis_of_classes(op, given), op.maker(op.args[0] if op.args else None, through=RESHAPES)
    if maker is None or maker.name != "log_softmax" or given.shape[axis] not in maker.result.shape:
        return False  # where some classes were cut away, the rest need not sum to one
    return not losses.sums_to_one(given.exp(), axis)


def _scrambling_view(op: Op, given: Tensor) -> Op | None:
    """A `view` that gives the scores their shape, while the classes lie along another axis of its input."""
    view = op.maker(op.args[0] if op.args else None, through=names("contiguous float to"))
    if view is None or view.name not in ("view", "reshape") or given.ndim < 2:
        return None
    shape, classes, after = view.args[0].shape, given.shape[1], given.shape[2:].numel()
    places = [axis for axis in range(1, len(shape)) if shape[axis] == classes]
    # Several heads or anchors may share an axis with their classes.
    is_part_of_an_axis = any(size % classes == 0 and shape[i + 1 :].numel() == after for i, size in enumerate(shape))
    layer = view.maker(view.args[0], through=names("contiguous interpolate"))
    if layer is not None and layer.name.startswith("conv") and shape[1:2] == (classes,):
        is_part_of_an_axis = shape[2:].numel() == after  # its channels are the classes, whatever else would fit
    return view if places and len(shape) > 2 and not is_part_of_an_axis else None


@check("trainer", gate=True)
def class_axis(lab: Lab) -> None:
    """A classification loss finds the classes on the axis where it looks for them.

    Typical cause: `view(-1, classes)` on channels-first scores; `log_softmax` over the batch or over time.
    Cannot see: two axes of the same length, and losses written out by hand.
    """
    step = passes.training_step(lab)
    for op, given, _ in _scores(step, losses.CLASSIFICATIONS | {"ctc_loss"}):
        target, hint = op.argument(1, "target", "targets"), "Move the classes to axis 1 with permute or transpose."
        is_soft = op.name == "cross_entropy" and given.ndim > 2 and target.shape == given.shape
        if _is_normalised_over_another_axis(op, given):
            summary, hint = f"{op.name} is given a log_softmax over another axis than the classes'", "Check its `dim`."
        elif op.name != "ctc_loss" and (view := _scrambling_view(op, given)):
            summary = f"{view} turns {tuple(view.args[0].shape)} into {tuple(given.shape)}, which scrambles the classes"
        elif is_soft and losses.sums_to_one(target, -1) and not losses.sums_to_one(target, 1):
            summary = "cross_entropy takes axis 1 for the classes, and its targets have them last"
        else:
            continue
        raise Violation(summary, found=[f"in {op}"], at=step.rig.loss_key, hint=hint)


def _range(op: Op | None) -> tuple[Op, float, float] | None:
    """The activation that bounds an operation's result, and the bounds after any scaling by plain numbers."""
    if op is None or len(op.operands) != 1:
        return None
    if op.name in _RANGES:
        low, high = _RANGES[op.name](op)
        return op, -math.inf if low is None else low, math.inf if high is None else high
    number = op.argument(1, "other")
    is_scaled = op.name in ("mul", "div", "add", "sub") and isinstance(number, int | float) and number and not op.kwargs
    if not is_scaled or not (inner := _range(op.maker(op.args[0], through=RESHAPES | {"dropout"}))):
        return None
    low, high = getattr(torch, op.name)(torch.tensor(inner[1:], dtype=torch.float64), number).sort().values.tolist()
    return inner[0], low, high


def _scored_targets(step: passes.Step, comparison: losses.Comparison) -> Tensor:
    """Without those that the loss masks, which may hold any fill value."""
    op, target = comparison.op, comparison.target.detach()
    weight = op.argument(2, "weight") if op.name in losses.BINARY else None
    is_scored = torch.ones_like(target, dtype=torch.bool)
    for factor in (losses.slope(step, op.result), weight):
        is_scored = is_scored if factor is None else is_scored & (factor != 0)
    return pooled([target.expand_as(is_scored)[is_scored].cpu()])


def _enough_targets(lab: Lab, position: int) -> Tensor:
    """Those of the loss's comparison at this position. One batch may be too few to tell an outlier from a share."""
    step = passes.training_step(lab)
    usual = list(losses.comparisons(step))
    found = _scored_targets(step, usual[position])
    with passes.scratch(lab) as rig:
        for number in range(1, lab.effort(_MOST_BATCHES, 4)):
            if len(found) >= _ENOUGH_TARGETS:
                break
            step = passes.traced_step(rig, lab.batch(number=number))
            if len(now := list(losses.comparisons(step))) == len(usual):
                found = torch.cat([found, _scored_targets(step, now[position])])
    return found


def _require_reachable(lab: Lab, step: passes.Step, comparison: losses.Comparison, position: int) -> None:
    bounds = _range(comparison.op.maker(comparison.prediction, through=RESHAPES | {"dropout"}))
    if bounds is None or not step.trace.sources(comparison.target) or comparison.target.is_complex():
        return
    last, low, high = bounds
    is_bounded = bool(((comparison.prediction >= low - _SLACK) & (comparison.prediction <= high + _SLACK)).all())
    if not is_bounded or (last.layer is None and not losses.is_distance(step.trace, comparison.op)):
        return  # its arguments lift the bound, or it is part of the loss
    target = _enough_targets(lab, position)
    margin = _MARGIN * target.std() if len(target) > 1 else math.inf
    share = float(((target < low - margin) | (target > high + margin)).double().mean())
    if share > _MOST_OUTSIDE:
        raise Violation(
            f"the output ends in a {last.name} and stays in [{low:g}, {high:g}], "
            f"but {share:.0%} of the targets lie outside",
            found=[f"{last}", f"the targets span [{target.min():.3g}, {target.max():.3g}]"],
            at=MODEL,
            hint="Remove the last activation, or scale the targets to its range.",
        )


@check("trainer", gate=True, real_data=True)
def output_range(lab: Lab) -> None:
    """The last activation can reach the values of the targets, and binary targets lie between 0 and 1.

    Typical cause: a ReLU or a sigmoid after the last layer, with standardised targets; a mask of 0 and 255.
    Cannot see: a bound that is followed by arithmetic with other tensors.
    """
    step = passes.training_step(lab)
    for position, comparison in enumerate(losses.comparisons(step)):
        op = comparison.op
        if op.name in (*losses.DISTANCES, "sub"):
            _require_reachable(lab, step, comparison, position)
        elif op.name in losses.BINARY:
            target = _scored_targets(step, comparison)
            if ((target < -_SLACK) | (target > 1 + _SLACK)).any():
                summary = f"{op.name} is given targets from {target.min():.3g} to {target.max():.3g}, outside 0 to 1"
                raise Violation(summary, found=[f"in {op}"], at=step.rig.loss_key, hint="Scale or recode the labels.")
