"""Losses whose target is the input sequence itself, moved along."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from noether_base import tree
from pytest_noether.analysis import losses
from pytest_noether.analysis.alterations import influence_of_field
from pytest_noether.engine.findings import NotApplicable, Violation, probing, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY, Trainable
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import tensors_in
from pytest_noether.recording.values import variety

_LEAST_POSITIONS, _LEAST_LENGTH, _LEAST_VALUES = 12, 4, 3
"""With fewer scored positions, shorter sequences or fewer different values, a match may be chance."""


@dataclass(frozen=True)
class _Shift:
    """In the `number`-th comparison of the loss, position t is scored against the input `field` at t + `steps`."""

    number: int
    field: str
    steps: int
    scored: Tensor
    """Samples by positions: those that the loss does not ignore."""
    is_input_time_first: bool
    is_target_time_first: bool

    def __str__(self) -> str:
        return f"position t is scored against {self.field!r} at t" + (f" + {self.steps}" if self.steps else " itself")


def _by_sample(values: Tensor, samples: int, rest: tuple[int, ...], is_time_first: bool) -> Tensor:
    return values.reshape(-1, samples, *rest).transpose(0, 1) if is_time_first else values.reshape(samples, -1, *rest)


def _steps_between(given: Tensor, target: Tensor, scored: Tensor) -> int | None:
    """By how many steps the target is the input moved along. Both are samples by positions."""
    for steps in (0, 1, 2):
        span = min(target.shape[1], given.shape[1] - steps)
        ours, theirs, counted = target[:, :span], given[:, steps : steps + span], scored[:, :span]
        if steps and not given.is_floating_point():  # the last labels have no input after them, only padding
            counted = counted & (counted.flip(1).cumsum(1).flip(1) > steps)
        is_telling = ours[counted].numel() >= _LEAST_POSITIONS and variety(ours[counted]) >= _LEAST_VALUES
        if is_telling and torch.equal(ours[counted], theirs[counted].to(ours)):
            return steps
    return None


def _layouts(number: int, comparison: losses.Comparison, name: str, field: Tensor) -> Iterator[_Shift]:
    """An unshifted target fits several, and only what the model sees tells the axis of time."""
    labels, rest = comparison.target.detach().cpu(), tuple(field.shape[2:])
    if labels.is_floating_point() != field.is_floating_point() or field.is_complex() or not field.numel():
        return
    for is_input_time_first, is_target_time_first in itertools.product((False, True), repeat=2):
        given = field.transpose(0, 1) if is_input_time_first else field
        length, left_over = divmod(labels.numel(), given[:, 0].numel())
        if left_over or given.shape[1] < _LEAST_LENGTH or not given.shape[1] - 2 <= length <= given.shape[1]:
            continue
        target = _by_sample(labels, len(given), rest, is_target_time_first)
        scored = (target != comparison.op.arguments.get("ignore_index", -100)).reshape(len(given), length, -1).all(-1)
        if (steps := _steps_between(given, target, scored)) is not None:
            yield _Shift(number, name, steps, scored, is_input_time_first, is_target_time_first)


def _shifts(lab: Lab) -> Iterator[_Shift]:
    step, fields = passes.training_step(lab), tree.tensors(passes.probe_batch(lab))
    names = [name for name in passes.input_fields(lab) if name in fields and fields[name].ndim >= 2]
    for (number, comparison), name in itertools.product(enumerate(losses.comparisons(step)), names):
        # Labels that the model takes only to compute its loss are not its sequence.
        is_read = name in step.trace.sources(comparison.prediction)
        found = _layouts(number, comparison, name, fields[name]) if is_read else ()
        # Measurements may be reconstructed, or forecast further ahead.
        yield from (each for each in found if each.steps == 1 or not fields[name].is_floating_point())


def _predictions(model: Trainable, batch: Any, shift: _Shift) -> Tensor:
    """What the loss compares with the sequence, as samples by positions by the rest."""
    model.module.eval()  # batch statistics reach across positions
    comparison = list(losses.comparisons(passes.traced_step(model, batch)))[shift.number]
    prediction = comparison.prediction.detach().cpu()
    if comparison.op.name in traits.CLASS_LOSSES:
        prediction = prediction.movedim(1, -1)
    rest = (prediction.numel() // shift.scored.numel(),)
    return _by_sample(prediction, len(shift.scored), rest, shift.is_target_time_first)


def _offsets_seen(lab: Lab, shift: _Shift) -> set[int]:
    """Change the input in the middle of one sample, and see its predictions at which distances from that change."""
    batch, rounding = passes.probe_batch(lab), passes.rounding(lab)
    altered = tree.tensors(batch)[shift.field].clone()
    given = altered.transpose(0, 1) if shift.is_input_time_first else altered
    scored = shift.scored[row := int(shift.scored.sum(1).argmax())]
    middle = int(scored.nonzero()[int(scored.sum()) // 2])
    others = given[:, : len(scored)][shift.scored]
    given[row, middle] = next(each for each in others if not torch.equal(each, given[row, middle]))
    with probing("the training step in eval mode"):
        found = influence_of_field(lab, batch, shift.field, [altered], partial(_predictions, shift=shift), rounding)
    offsets = middle - torch.arange(len(scored))
    return set(offsets[found.where[tree.ROOT][row].any(-1) & scored].tolist()) if found else set()


def _encodes_first(step: passes.StepRecord, field: str) -> bool:
    """Whether the sequence also takes a second way into the model, as through the encoder of an autoencoder."""
    reading = [op for op in step.ops if field in op.sources]
    starts = [op.arguments["hx"] for op in reading if op.name in traits.RECURRENT]
    has_encoded_state = any(field in step.trace.sources(state) for state in tensors_in(starts))
    lookups = [op for op in reading if op.name == "embedding" and field in step.trace.sources(op.input)]
    return has_encoded_state or sum(op.maker(op.input, through=traits.KEEPS_VALUES) is None for op in lookups) > 1


@check("trainer", after=["model::independence"], real_data=True)
def next_step(lab: Lab) -> str:
    """Where the target is the input sequence moved along, it is moved by one step, and the model cannot look ahead.

    Typical cause: labels shifted by the dataset and again by the model, or not at all; a missing causal mask.
    Cannot see: masked modelling. A model that encodes the whole sequence before it decodes it only warns.
    """
    step, shifts = passes.training_step(lab), list(_shifts(lab))
    if not shifts:
        raise NotApplicable("no target is an input sequence that is moved along")
    for shift in (shift for shift in shifts if shift.steps == 1):
        if max(_offsets_seen(lab, shift), default=0) > 0:
            if not _encodes_first(step, shift.field):
                hint = "It can copy the answer. Use a causal mask, causal padding or a one-way recurrence."
                raise Violation(f"{shift}, and the model sees that position", at=MODEL_KEY, hint=hint)
            warn(f"{shift}, and the model sees that position, which is right only for an autoencoder")
    for shift in shifts if all(shift.steps != 1 for shift in shifts) else ():
        _require_one_step(lab, shift)
    return str(shifts[0])


def _require_one_step(lab: Lab, shift: _Shift) -> None:
    at = lab.shared_model().loss_key
    if shift.steps == 2:
        hint = "The labels are shifted twice. A model that computes its own loss shifts them itself."
        raise Violation(f"{shift}: the model learns the token after next", at=at, hint=hint)
    # A model that looks both ways, or at each position alone, is an autoencoder. One that skips t shifts by itself.
    seen = _offsets_seen(lab, shift)
    if seen and max(seen) == 0 and min(seen) < 0:
        hint = "The model learns to copy its input. Shift the labels by one."
        raise Violation(f"{shift}, which a causal model has just read", at=at, hint=hint)
