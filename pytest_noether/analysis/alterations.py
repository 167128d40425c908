"""Other values for a field of a batch or for some weights, and whether a training step moves with them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from noether_base import tree
from pytest_noether.analysis.influence import Influence, influence
from pytest_noether.lab import Lab
from pytest_noether.project import Trainable
from pytest_noether.recording import passes
from pytest_noether.recording.values import holds_integers, is_binary

Observe = Callable[[Trainable, Any], Any]
"""Given the model and a batch on the CPU, it takes a step and returns the numbers to compare."""

_LEAST_SPREAD = 1e-3
"""The standard deviation of the noise for a field that is constant: well above the rounding of float32."""


def alterations(value: Tensor) -> list[Tensor]:
    """Other values that a field could plausibly have."""
    if is_binary(value):
        flipped = value.logical_not().to(value.dtype)
        return [torch.where(torch.rand(value.shape) < 0.5, flipped, value), flipped]
    if holds_integers(value):
        shuffled = value.flatten()[torch.randperm(value.numel())].reshape(value.shape)
        return [shuffled, torch.full_like(value, int(value.max())), (value - 1).clamp(min=0), value + 1]
    spread = max(float(value.detach().nan_to_num(0, 0, 0).std(correction=0)), _LEAST_SPREAD)
    return [value + scale * spread * torch.randn_like(value) for scale in (1, 10)]


def influence_of_field(
    lab: Lab, batch: Any, name: str, others: Iterable[Tensor], observe: Observe = passes.loss_value, rounding: float = 0
) -> Influence:
    """Whether what is observed, by default the total loss, moves when a field holds any of these other values."""
    with lab.restored() as model:

        def step(values: Tensor) -> Any:
            with passes.preserving(model.module.buffers()):
                return observe(model, tree.replace(batch, {name: values}))

        usual = tree.tensors(batch)[name]
        return influence(others, step, unchanged=usual, rounding=rounding, what=f"other values of {name!r}")


def influence_of_weights(
    lab: Lab, names: Sequence[str], noise: tuple[float, float], observe: Observe, rounding: float = 0
) -> Influence:
    """Whether what is observed moves when these parameters get noise, given as its relative and its absolute size."""
    batch = passes.probe_batch(lab)
    with lab.restored() as model:
        parameters = list(map(model.trainable.__getitem__, names))

        def step(sizes: tuple[float, float]) -> Any:
            with passes.shaken(parameters, *sizes), passes.preserving(model.module.buffers()):
                return observe(model, batch)

        return influence([noise], step, unchanged=(0, 0), rounding=rounding, what="other weights")
