"""A few steps on a fresh model, to see which parameters get gradients and where a NaN is born."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from noether.core.utils.seeding import derive_seed, seeded
from noether.development.describe import describe
from noether.development.rig import Rig
from noether.training.trainers.types import TrainerResult
from pytest_noether.lab import Lab
from pytest_noether.probes.ops import Op, tensors_in
from pytest_noether.probes.passes import traced_step
from pytest_noether.probes.values import is_finite

_NUDGE = 1e-3
_PATIENCE, _HEAVY_PATIENCE = 40, 4


@dataclass
class Trial:
    trainable: list[str]
    steps: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    """Of the first step."""
    sizes: dict[str, float] = field(default_factory=dict)
    """The largest gradient entry of each parameter that the loss reached."""
    active: Counter[str] = field(default_factory=Counter)
    """In how many steps each had a gradient other than zero."""
    bad_losses: dict[str, float] = field(default_factory=dict)
    bad_gradients: list[str] = field(default_factory=list)
    origin: list[str] = field(default_factory=list)

    def is_conditional(self, name: str) -> bool:
        """Whether its counterpart in a sibling layer has a gradient in some steps only, as experts do."""
        parts = name.split(".")

        def is_counterpart(other: list[str]) -> bool:
            unlike = [i for i, (a, b) in enumerate(zip(parts, other, strict=False)) if a != b]
            return len(other) == len(parts) and len(unlike) == 1 and unlike[0] < len(parts) - 1

        return any(
            0 < count < 0.75 * self.steps and is_counterpart(other.split(".")) for other, count in self.active.items()
        )


def losses_of(result: TrainerResult) -> dict[str, float]:
    return {name: float(loss) for name, loss in result.detached().items()}


def gradient_trial(lab: Lab) -> Trial:
    return lab.once("gradient trial", lambda: _run_trial(lab))


def _run_trial(lab: Lab) -> Trial:
    """The steps are small ones of our own, so that a bad optimizer is not blamed on the loss."""
    rig = lab.rig()
    trial, last_news = Trial(list(rig.trainable)), 0
    while trial.steps < lab.effort(3, 1) or (
        len(trial.active) < len(trial.trainable) and trial.steps - last_news < lab.effort(_PATIENCE, _HEAVY_PATIENCE)
    ):
        batch, seed = lab.batch(number=trial.steps), derive_seed(lab.seed, "trial", trial.steps)
        with seeded(seed):
            result = rig.step(rig.place(batch))
        losses = losses_of(result)
        trial.losses = trial.losses or losses
        trial.steps += 1
        trial.bad_losses = {name: value for name, value in losses.items() if not is_finite(torch.tensor(value))}
        gradients = {} if trial.bad_losses else rig.gradients(result)
        trial.bad_gradients = [name for name, gradient in gradients.items() if not is_finite(gradient)]
        if trial.bad_losses or trial.bad_gradients:
            trial.origin = nan_origin(rig, batch, seed)
            break
        known = len(trial.active)
        _nudge(rig, gradients, trial)
        last_news = trial.steps if len(trial.active) > known else last_news
        rig.trainer.update_counter.advance()
    return trial


@torch.no_grad()
def _nudge(rig: Rig, gradients: dict[str, Tensor], trial: Trial) -> None:
    parameters = rig.trainable
    for name, gradient in gradients.items():
        dense = gradient.to_dense()
        size = float(dense.abs().max()) if dense.numel() else 1.0
        trial.sizes[name] = max(trial.sizes.get(name, 0.0), size)
        if size:
            trial.active[name] += 1
            parameters[name].sub_(dense, alpha=_NUDGE / max(size, 1e-30))


def nan_origin(rig: Rig, batch: Any, seed: int) -> list[str]:
    """Evidence on the first operation that made a value which is not finite, in the forward or the backward pass."""
    with seeded(seed):
        step = traced_step(rig, batch)
    total = step.result.total_loss
    if not is_finite(total):
        op = step.trace.maker(total)
        while op is not None and (earlier := _worst_maker(op)) is not None:
            op = earlier
        if op is None:
            return []
        given = [tensor for tensor in op.operands if not is_finite(tensor)]
        fields = sorted({name for tensor in given for name in step.trace.sources(tensor)})
        if given:
            return [f"{op} is given values that are not finite" + (f", in {', '.join(fields)}" if fields else "")]
        return [f"it is first made by {op}", *(f"from {_summary(tensor)}" for tensor in op.operands[:2])]

    culprits: list[Op] = []
    for op in step.ops:
        for node in {tensor.grad_fn for tensor in tensors_in(op.result) if tensor.grad_fn is not None}:
            node.register_hook(
                lambda made, given, op=op: culprits.append(op) if _all_finite(given) and not _all_finite(made) else None
            )
    if total.requires_grad:
        total.backward()
    rig.model.zero_grad()
    return [f"it is first made by the derivative of {op}, given {_summary(op.operands[0])}" for op in culprits[:1]]


def _all_finite(values: Any) -> bool:
    return all(map(is_finite, tensors_in(values)))


def _worst_maker(op: Op) -> Op | None:
    """A NaN comes before an infinity, which may be a harmless mask."""
    bad = [maker for maker in op.makers.values() if not _all_finite(maker.result)]
    with_nan = [maker for maker in bad if any(tensor.isnan().any() for tensor in tensors_in(maker.result))]
    return next(iter(with_nan or bad), None)


def _summary(tensor: Tensor) -> str:
    values = tensor.detach().double()
    return f"{describe(tensor)} in [{values.min():.3g}, {values.max():.3g}]" if values.numel() else describe(tensor)


def is_poisoned(rig: Rig, batch: Any) -> bool:
    """Whether the loss of a batch, or a gradient, is not finite."""
    result = rig.step(rig.place(batch))
    return not is_finite(result.total_loss) or not all(map(is_finite, rig.gradients(result).values()))
