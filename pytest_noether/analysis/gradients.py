"""A few steps on the model as it was initialised, to see which parameters get gradients and where a NaN is born."""

import itertools
import math
import operator
from collections import Counter
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noether_base.describe import describe
from noether_base.seeding import derive_seed, seeded
from pytest_noether.engine.findings import NotApplicable, probing
from pytest_noether.lab import Lab
from pytest_noether.project import Trainable
from pytest_noether.recording import traits
from pytest_noether.recording.ops import Op, tensors_in
from pytest_noether.recording.passes import StepRecord, traced_step
from pytest_noether.recording.updates import train
from pytest_noether.recording.values import as_tensor, is_finite, largest

_NUDGE = 1e-3
"""How far a step moves a parameter: enough to wake zero-initialised layers, too little to diverge."""
_PATIENCE, _HEAVY_PATIENCE = 40, 4
"""Steps to wait for the next parameter to get its first gradient."""
_SOMETIMES = 0.75
"""A layer that is active in a smaller share of the steps is one that is chosen."""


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

    def is_conditional(self, name: str, *, is_routed: bool = False) -> bool:
        """Whether its counterpart in a sibling layer has a gradient in some steps only, as experts do.

        In a model that routes, a counterpart that is always chosen counts too.
        """
        most = math.inf if is_routed else _SOMETIMES * self.steps
        return any(0 < count < most and _are_counterparts(name, other) for other, count in self.active.items())


def _are_counterparts(one: str, other: str) -> bool:
    ours, theirs = one.split("."), other.split(".")
    return len(ours) == len(theirs) and ours[-1] == theirs[-1] and sum(map(operator.ne, ours, theirs)) == 1


def gradient_trial(lab: Lab) -> Trial:
    def run() -> Trial:
        with lab.restored(perturb_zeros=False) as model:
            return run_trial(lab, model)

    return lab.once("gradient trial", run)


def require_gradients(lab: Lab) -> None:
    """Raises `NotApplicable` unless the model is trained by its gradients."""
    if not lab.shared_model().trainable:
        raise NotApplicable("the model has no trainable parameters")
    if not lab.shared_model().needs_gradients:
        raise NotApplicable("the optimizer needs no gradients")


def active_later(lab: Lab) -> set[str]:
    """The parameters that get a gradient once the counters say that the run is nearly over."""

    def run() -> set[str]:
        with lab.restored(perturb_zeros=False) as model, probing("a step at the end of the run"):
            model.move_to_end()
            return set(run_trial(lab, model, patience=_HEAVY_PATIENCE).active)

    return lab.once("late trial", run)


def run_trial(lab: Lab, model: Trainable, patience: int = _PATIENCE) -> Trial:
    """Train by small steps of our own, so that a bad optimizer is not blamed on the loss."""
    trial, deadline = Trial(list(model.trainable)), 1

    @torch.no_grad()
    def nudge(gradients: dict[str, Tensor]) -> None:
        nonlocal deadline
        parameters, known = model.trainable, len(trial.active)
        for name, gradient in gradients.items():
            size = largest(gradient) if gradient.numel() else 1.0
            trial.sizes[name] = max(trial.sizes.get(name, 0.0), size)
            if size:
                trial.active[name] += 1
                parameters[name].sub_(gradient, alpha=_NUDGE / max(size, 1e-30))
        if len(trial.active) > known or not trial.steps:
            deadline = trial.steps + 1 + lab.effort(patience, _HEAVY_PATIENCE)

    batches = (lab.batch(number=number) for number in itertools.count())
    for update in train(model, batches, nudge, seed=partial(derive_seed, lab.seed, "trial")):
        trial.steps, trial.losses = update.number + 1, trial.losses or update.losses
        if not update.is_finite:
            trial.bad_losses = {name: value for name, value in update.losses.items() if not math.isfinite(value)}
            trial.bad_gradients = [name for name, gradient in update.gradients.items() if not is_finite(gradient)]
            trial.origin = nan_origin(model, update.batch, update.seed)
        if trial.steps >= lab.effort(3, 1) and (len(trial.active) >= len(trial.trainable) or trial.steps >= deadline):
            break
    return trial


def routes(step: StepRecord) -> bool:
    """Whether the model makes a choice from its input, and sorts the samples by it."""
    choices = [op for op in step.inside if op.name in traits.CHOOSES and op.sources]
    indices = step.trace.after(choices, through=lambda op: not any(map(torch.is_floating_point, tensors_in(op.result))))
    return any(op.name in traits.GROUPS and op.layer is not None for op in indices)


def is_teacher(step: StepRecord, name: str, trained: set[Tensor]) -> bool:
    """Whether a parameter is only used under `no_grad`, to give the trained ones a target."""
    uses = [op for op in step.trace.ops if any(operand is step.parameters.get(name) for operand in op.operands)]

    def feeds_the_student(op: Op) -> bool:
        is_merged = op.name in (*traits.JOINS, "add") and any(operand.requires_grad for operand in op.operands)
        return (is_merged and op.layer is not None) or (op.has_autograd and not trained.isdisjoint(op.operands))

    if not uses or any(op.has_autograd for op in uses):
        return False
    later = step.trace.after(uses, through=lambda op: not any(t.requires_grad for t in tensors_in(op.result)))
    return not any(map(feeds_the_student, later))


def nan_origin(model: Trainable, batch: Any, seed: int) -> list[str]:
    """Evidence on the first operation that made a value which is not finite, in the forward or the backward pass."""
    with seeded(seed):
        step = traced_step(model, batch)
    return _origin_of_gradient(step) if is_finite(step.losses.total_loss) else _origin_of_loss(step)


def _origin_of_loss(step: StepRecord) -> list[str]:
    op = step.trace.maker(step.losses.total_loss)
    while op is not None and (earlier := _worst_maker(op)) is not None:
        op = earlier
    if op is None:
        return []
    # An operation that works in place has overwritten its first operand.
    operands = [tensor for tensor in op.operands if tensor is not op.result]
    if given := [tensor for tensor in operands if not is_finite(tensor)]:
        fields = sorted({name for tensor in given for name in step.trace.sources(tensor)})
        return [f"{op} is given values that are not finite" + (f", in {', '.join(fields)}" if fields else "")]
    return [f"it is first made by {op}", *(f"from {_summary(tensor)}" for tensor in operands[:2])]


def _origin_of_gradient(step: StepRecord) -> list[str]:
    culprits: list[Op] = []

    def watch(op: Op, made: Any, given: Any) -> None:
        if _all_finite(given) and not _all_finite(made):
            culprits.append(op)

    for op in step.ops:
        for node in {tensor.grad_fn for tensor in tensors_in(op.result) if tensor.grad_fn is not None}:
            node.register_hook(partial(watch, op))
    if step.losses.total_loss.requires_grad:
        step.losses.total_loss.backward()
    for parameter in step.parameters.values():
        parameter.grad = None
    return [f"it is first made by the derivative of {op}, given {_summary(op.operands[0])}" for op in culprits[:1]]


def _all_finite(values: Any) -> bool:
    return all(map(is_finite, tensors_in(values)))


def _worst_maker(op: Op) -> Op | None:
    """A NaN comes before an infinity, which may be a harmless mask."""
    bad = [maker for maker in op.makers.values() if not _all_finite(maker.result)]
    if op.name in traits.CAN_MAKE_NAN:  # working in place, it has overwritten what its maker gave
        bad = [maker for maker in bad if maker.result is not op.result or _worst_maker(maker)]
    with_nan = [maker for maker in bad if any(tensor.isnan().any() for tensor in tensors_in(maker.result))]
    return next(iter(with_nan or bad), None)


def _summary(tensor: Tensor) -> str:
    values = as_tensor(tensor)
    if values is None or not values.numel():
        return describe(tensor)
    return f"{describe(tensor)} in [{values.double().min():.3g}, {values.double().max():.3g}]"
