"""That the output can reach the targets, and that they are in the range of the loss."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from noether.development.rig import MODEL
from pytest_noether.findings import Violation
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.ops import RESHAPES, Op
from pytest_noether.probes.statistics import pooled
from pytest_noether.registry import check

_SLACK = 1e-3
"""By how much rounding may take a value out of its range."""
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
