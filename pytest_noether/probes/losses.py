"""Read a loss from its trace: the terms that it adds up, and the comparisons that it makes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noether.adapters.lightning.rehearsal import Rehearsal
from pytest_noether.probes.ops import RESHAPES, Op, OpTrace, tensors_in
from pytest_noether.probes.passes import Step

DISTANCES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
BINARY = ("binary_cross_entropy", "binary_cross_entropy_with_logits")
CLASSIFICATIONS = ("cross_entropy", "nll_loss")


@dataclass(frozen=True)
class Comparison:
    op: Op
    prediction: Tensor
    target: Tensor


def comparisons(step: Step) -> Iterator[Comparison]:
    """Calls of torch's losses, and subtractions outside the model between something learned and something given."""
    for op in step.ops:
        if op.name in (*DISTANCES, *BINARY, *CLASSIFICATIONS, "kl_div") or (op.name == "sub" and op.layer is None):
            first, second = op.argument(0, "input"), op.argument(1, "target", "other")
            if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
                continue
            if second.requires_grad and not first.requires_grad and op.name in (*DISTANCES, "sub"):
                first, second = second, first
            if first.requires_grad and not second.requires_grad and (op.name != "sub" or step.trace.sources(second)):
                yield Comparison(op, first, second)


def summands(trace: OpTrace, loss: Any) -> list[Any]:
    """The numbers that a loss adds up, in an order that is the same in every step. They may be Python floats."""
    op = trace.maker(loss)
    return _summands(op, loss) if op else [loss]


def _summands(op: Op | None, value: Any) -> list[Any]:
    if op is None or any(tensor.numel() != 1 for tensor in op.operands) and not _stacks_scalars(op):
        return [value]
    if op.name in ("add", "sub", "rsub"):
        parts: list[Any] = list(op.args[:2])
    elif op.name in ("sum", "mean") and _stacks_scalars(op):
        op = op.makers[id(op.args[0])]
        parts = tensors_in(op.args[0])
    elif op.name in ("mul", "div", "truediv", "neg", *RESHAPES) and len(op.operands) == 1:
        inner = _summands(op.maker(op.operands[0]), op.operands[0])
        return inner if len(inner) > 1 else [value]
    else:
        return [value]
    return [each for part in parts for each in _summands(op.makers.get(id(part)), part)]


def _stacks_scalars(op: Op) -> bool:
    maker = op.makers.get(id(op.args[0])) if op.args else None
    return maker is not None and maker.name == "stack" and all(tensor.numel() == 1 for tensor in maker.operands)


def objectives(step: Step) -> list[tuple[Tensor, set[Tensor]]]:
    """Each loss that is differentiated, with the parameters that are then stepped on it."""
    everything = set(step.rig.trainable.values())
    if not isinstance(step.result, Rehearsal):
        return [(step.result.total_loss, everything)]
    found = []
    for position, backward in enumerate(step.result.passes):
        stepped = next((later.stepped for later in step.result.passes[position:] if later.stepped), [])
        held = {p for optimizer in stepped for group in optimizer.param_groups for p in group["params"]}
        found.append((backward.loss, held if backward.stepped else everything))
    return found


def reaches(value: Any, parameters: set[Tensor]) -> bool:
    """Whether the autograd graph of a value leads to one of the parameters."""
    if not isinstance(value, Tensor) or value.grad_fn is None:
        return isinstance(value, Tensor) and value in parameters
    seen, nodes = {value.grad_fn}, [value.grad_fn]
    while nodes:
        node = nodes.pop()
        if getattr(node, "variable", None) in parameters:
            return True
        fresh = {child for child, _ in node.next_functions if child is not None} - seen
        seen |= fresh
        nodes.extend(fresh)
    return False


def sums_to_one(values: Tensor, axis: int) -> bool:
    slack = 1e-3 if values.dtype in (torch.float32, torch.float64) else 3e-2
    values = values.detach().float()
    return values.shape[axis] > 1 and bool((values >= 0).all() and ((values.sum(axis) - 1).abs() < slack).all())


def is_adversarial(step: Step) -> bool:
    """Several optimizers may pull against each other."""
    rig = step.rig
    if rig.is_lightning:
        return len(rig.optimizers) > 1
    return sum(part.trainable_param_count > 0 for part in rig.model.get_named_models().values()) > 1
