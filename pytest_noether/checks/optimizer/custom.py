"""That an optimizer of the project's own obeys its learning rates, and remembers its state."""

import contextlib
import math
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pytest_noether.analysis.optimizers import optimization, ready_to_update, steps_taken, without_weight_decay
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes
from pytest_noether.recording.values import gap, largest
from pytest_noether.recording.weights import learning_rates, set_learning_rates

_SLOWDOWN = 1e-9
"""Not zero, since some optimizers divide by the learning rate."""
_STILL_FAST, _STILL_SLOW = 0.1, 1e-4
"""Parts of the usual step: under that slowdown, and once it is taken back."""
_GROUPS_TRIED = 4
"""Each costs three updates, and layer-wise learning rates make dozens."""
_SAME_STEP = 0.02
"""The relative difference between two steps that a GPU's rounding explains."""


@check("optimizer")
def group_rates(lab: Lab) -> str:
    """A custom optimizer obeys the learning rate of each parameter group, which is what schedules set.

    Typical cause: `step` reads `self.defaults["lr"]`, the first group's `lr`, or a copy from its first step.
    Cannot see: other settings of a group, and groups after the fourth. An optimizer may set its own learning rates.
    """
    custom = [
        (position, number, optimizer.name, group.names)
        for position, optimizer in enumerate(optimization(lab).optimizers)
        for number, group in enumerate(optimizer.groups)
        if group.peak and group.names and optimizer.is_custom
    ][:_GROUPS_TRIED]
    if not custom:
        raise NotApplicable("no custom optimizer has a learning rate")
    usual = _steps(lab, custom[0][0], 0, 1.0)
    if not any(_largest(usual, names) for *_, names in custom):
        raise Undecided("the optimizer moves no weight at its usual learning rates")
    for position, number, optimizer, names in custom:
        before, after = _largest(usual, names), _largest(_slowed_steps(lab, position, number), names)
        if after > _STILL_FAST * before > 0:
            raise Violation(
                f"{optimizer} ignores the learning rate of parameter group {number}",
                found=[f"its weights move by {before:.3g}, and by {after:.3g} at a billionth of the learning rate"],
                hint="Read group['lr'] in each step, or no schedule has any effect.",
            )
    # The learning rate is raised and not lowered, since momentum may carry an earlier, larger one along.
    position, number, optimizer, names = custom[0]
    if _largest(_slowed_steps(lab, position, number, at_first_only=True), names) < _STILL_SLOW * _largest(usual, names):
        summary = f"{optimizer} keeps the learning rate of its first step, whatever the group's is later"
        if optimization(lab).is_scheduled(position):
            raise Violation(summary, hint="Read group['lr'] in each step, or the schedule has no effect.")
        warn(f"{summary}, so no schedule would have an effect")  # Rprop does that on purpose
    return f"{len(custom)} groups"


def _largest(steps: dict[str, Tensor], names: list[str]) -> float:
    return max((largest(steps[name]) for name in names if name in steps), default=0.0)


def _slowed_steps(lab: Lab, position: int, number: int, *, at_first_only: bool = False) -> dict[str, Tensor]:
    with contextlib.suppress(Undecided), probing("a tiny learning rate"):
        return _steps(lab, position, number, _SLOWDOWN, at_first_only=at_first_only)
    with probing("groups with different learning rates"):  # some optimizers let a group differ only by being at zero
        return _steps(lab, position, number, 0.0, at_first_only=at_first_only)


def _steps(lab: Lab, position: int, number: int, factor: float, *, at_first_only: bool = False) -> dict[str, Tensor]:
    """How each parameter moves, with one group's learning rate scaled. Empty if the optimizer then sets its own."""
    with ready_to_update(lab) as model:
        without_weight_decay(model)  # some decay is independent of the learning rate
        optimizer = model.optimizers[position]
        usual, scaled = learning_rates(optimizer), learning_rates(optimizer)
        scaled[number] *= factor
        set_learning_rates(optimizer, scaled)
        steps_taken(lab, model, range(1))  # a projection of the weights makes its jump here
        if at_first_only:
            set_learning_rates(optimizer, usual)
        steps = steps_taken(lab, model, range(1, 3))
        if factor == 1 or at_first_only or learning_rates(optimizer)[number] <= 2 * scaled[number]:
            return steps
    if optimization(lab).is_scheduled(position):
        warn(f"{type(optimizer).__name__} sets its own learning rates, which overrides its schedule")
    return {}


@check("optimizer")
def resumes(lab: Lab) -> str:
    """A custom optimizer that loads its `state_dict` takes the same next steps as the one that saved it.

    Typical cause: momentum or a step count kept in an attribute instead of `self.state`.
    Cannot see: state that matters only after more than six steps.
    """
    if not optimization(lab).has_custom:
        raise NotApplicable("the optimizer is a library's own")
    with tempfile.TemporaryDirectory(prefix="noether-") as folder:  # in memory, the copy would double the state
        file = Path(folder, "state")
        loss, straight = _continuation(lab, file, is_resumed=False)
        other_loss, resumed = _continuation(lab, file, is_resumed=True)
        if not (apart := _apart(straight, resumed)):
            return "the next three steps are the same"
        if not math.isclose(loss, other_loss, rel_tol=1e-5):
            raise Undecided("the model or the loss has state of its own")
        if _apart(resumed, _continuation(lab, file, is_resumed=True)[1]):
            raise Undecided("the optimizer has a random state of its own")
    hint = "Keep everything that step() remembers in self.state or in the groups."
    summary = "after loading its state_dict, the optimizer takes another step than it would have"
    raise Violation(summary, found=apart, hint=hint)


def _apart(one: dict[str, Tensor], other: dict[str, Tensor]) -> list[str]:
    return [name for name in one if name in other and gap(one[name], other[name]) > _SAME_STEP]


def _continuation(lab: Lab, file: Path, *, is_resumed: bool) -> tuple[float, dict[str, Tensor]]:
    """The loss after three updates, which are made and saved or else loaded, and the steps of the next three."""
    with ready_to_update(lab) as model:
        owners: list[Any] = [model.module, *model.optimizers]
        if is_resumed:
            for owner, state in zip(owners, torch.load(file, weights_only=False), strict=True):
                owner.load_state_dict(state)
            for _ in range(3):
                model.advance()
        else:
            steps_taken(lab, model, range(3))
            torch.save([owner.state_dict() for owner in owners], file)
        return passes.loss_value(model, lab.batch()), steps_taken(lab, model, range(3, 6))
