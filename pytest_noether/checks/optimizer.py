"""That the optimizer holds, moves and remembers what it should."""

import contextlib
import math
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from noether.adapters.lightning.rehearsal import BackwardPass, Rehearsal
from noether.development.rig import Rig
from noether.training.trainers.types import NonFiniteLoss
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.gradients import gradient_trial
from pytest_noether.probes.optimizers import at_step, excerpts, survey, trainee
from pytest_noether.probes.rates import rates_of, set_rates
from pytest_noether.probes.state import differing, fingerprint
from pytest_noether.probes.values import gap
from pytest_noether.registry import check

_TRUSTED = "it is torch's own, or ours"
_REHEARSED_STEPS = 10
"""Two rounds of a generator that steps once in five batches."""
_PATIENCE, _MANUAL_PATIENCE = 12, 130
"""Updates to wait for a move. A module that steps by hand may accumulate over 128 batches."""
_CLEAR_STEP = 16
"""A step of this many roundings of the largest weight cannot get lost."""
_SUSPECT_DECAY, _SHRUNK, _STRAIGHT_DOWN = 0.5, 0.1, -0.7
"""Under a decay this large, weights at a tenth of their size must not step (by the cosine) straight towards zero."""
_SLOWDOWNS, _STILL_FAST = (1e-9, 0.0), 0.1
"""Some optimizers divide by the rate, and others let a group differ only by being at zero."""
_GROUPS_TRIED = 4
_SAME_STEP = 0.02
"""The relative difference between two steps that a GPU's rounding explains."""


def _update(lab: Lab, rig: Rig, numbers: Iterable[int]) -> None:
    try:
        for number in numbers:
            with at_step(rig, number):
                rig.update(lab.batch(number=number), lab.batch_size)
    except NonFiniteLoss:
        raise NotApplicable("the loss stops being finite at the peak rate; the smoke run judges that") from None


def _steps(lab: Lab, rig: Rig, numbers: Iterable[int]) -> dict[str, Tensor]:
    """How these updates change an excerpt of each parameter."""
    before = excerpts(rig.trainable)
    _update(lab, rig, numbers)
    return {name: after - before[name] for name, after in excerpts(rig.trainable).items() if name in before}


@check("optimizer", gate=True)
def covers(lab: Lab) -> str:
    """The optimizers can be built, and hold every parameter that gets a gradient.

    Typical cause: `configure_optimizers` passes the parameters of one part only, of a copy, or of a replaced head.
    Cannot see: whether a part is left out on purpose. Freeze it, or keep it in eval mode, to say so.
    """
    found, trial = survey(lab), gradient_trial(lab)
    if not trial.trainable:
        raise NotApplicable("the model has no trainable parameters")
    held = {name for group in found.groups for name in group.names}
    if left := [n for n in trial.active if n not in held and n.rpartition(".")[0] not in found.in_eval_mode]:
        hint = "Add them to the optimizer, or freeze them with requires_grad_(False)."
        if strangers := sum(group.strangers for group in found.groups):
            hint = f"It holds {strangers} tensors that are not the model's: those of a copy, or of a replaced layer."
        raise Violation(f"{len(left)} parameters get gradients, but no optimizer holds them", found=left, hint=hint)
    _warn_of_parameters_in_the_loss(passes.training_step(lab))
    return ", ".join(f"{each.name} with {len(each.groups)} groups" for each in found.optimizers)


def _warn_of_parameters_in_the_loss(step: passes.Step) -> None:
    own = set(step.rig.model.parameters())
    for op in (op for op in step.ops if op.layer is None):
        if any(isinstance(t, torch.nn.Parameter) and t.requires_grad and t not in own for t in op.operands):
            warn(f"no optimizer holds a parameter of the loss, in {op}; move it into the model, or freeze it")
            return


@check("optimizer", when=lambda outline: outline.may_be_lightning, gate=True)
def clears_gradients(lab: Lab) -> str:
    """Under manual optimization, an optimizer steps only on the gradients that were computed for it.

    Typical cause: a missing `zero_grad`; the generator's loss leaving gradients on the discriminator.
    Cannot see: steps that happen less often than every five batches.
    """
    if not survey(lab).is_manual:
        return "Lightning clears them"
    rig, steps = trainee(lab), lab.effort(_REHEARSED_STEPS, 3)
    history = [backward for number in range(steps) for backward in _rehearse(lab, rig, number)]
    for position, optimizer in enumerate(rig.optimizers):
        if _steps_on_leftovers(optimizer, history, steps):
            raise Violation(
                f"optimizer {position} steps on gradients that are left from an earlier step",
                hint="Call its zero_grad() before the backward pass of its own loss.",
            )
    return "each optimizer starts from zero"


def _rehearse(lab: Lab, rig: Rig, number: int) -> Iterator[BackwardPass]:
    """The backward passes of one step, without their graphs and the values of their gradients."""
    batch = rig.place(lab.batch(number=number))
    module: Any = rig.module
    with at_step(rig, number):
        result = rig.step(batch)
        with contextlib.suppress(Exception):  # it may clear the gradients, and may need what only the real loop has
            module.on_train_batch_end(None, batch, number)
    for each in result.passes if isinstance(result, Rehearsal) else ():
        loss = each.loss.detach()
        yield BackwardPass(loss, dict.fromkeys(each.gradients, loss), each.leftovers, each.stepped)


def _steps_on_leftovers(optimizer: torch.optim.Optimizer, history: list[BackwardPass], steps: int) -> bool:
    own = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    # One that steps in every batch does not accumulate, so what was computed for another's step is not meant for it.
    always_steps = sum(optimizer in backward.stepped for backward in history) >= steps
    is_spent = is_stale = False
    for backward in history:
        if own & backward.gradients.keys():
            is_stale = bool(own & backward.leftovers) and (is_stale or is_spent)
            is_spent = False
        is_spent |= optimizer in backward.stepped or (always_steps and bool(backward.stepped))
        if is_stale and optimizer in backward.stepped:
            return True
    return False


@check("optimizer", gate=True)
def updates(lab: Lab) -> str:
    """At the run's highest rate, a few updates move every parameter that has a gradient.

    Typical cause: a rate or a clipping limit too small for float32; a `step` that is never called, or skips a group.
    Cannot see: a custom step in the wrong direction, which `smoke::learns` finds.
    """
    trial, found = gradient_trial(lab), survey(lab)
    if not trial.trainable:
        raise NotApplicable("the model has no trainable parameters")
    rig = trainee(lab)
    before = {name: fingerprint(parameter) for name, parameter in rig.trainable.items()}
    due = _due_to_move(lab, rig)
    for count in range(1, 1 + lab.effort(_MANUAL_PATIENCE if found.is_manual else _PATIENCE, 3)):
        _update(lab, rig, [count - 1])
        moved = set(differing(before, {name: fingerprint(parameter) for name, parameter in rig.trainable.items()}))
        still = [name for together in due if moved.isdisjoint(together) for name in together]
        if moved and not still:
            return f"{len(moved)} of {len(before)} parameters moved in {count} updates"
    if found.is_manual and lab.is_heavy:
        raise NotApplicable(f"not every optimizer stepped in {count} batches, and more would be costly")
    if not moved and not (still and found.is_manual):
        peak = max((group.peak for group in found.groups), default=0)
        hint = "Each step may be below the weights' precision. Look at the rate and the clipping limits."
        raise Violation(f"{count} updates at the rate {peak:g} leave every weight as it was", hint=hint)
    still = list(dict.fromkeys(still))
    hint = "Check that step() is called for every optimizer and reaches every group."
    summary = f"{len(still)} parameters have gradients, but {count} updates do not move them"
    raise Violation(summary, found=still, hint=hint)


def _due_to_move(lab: Lab, rig: Rig) -> list[list[str]]:
    """Lists of parameters, of which at least one each must move: an optimizer's, and for a custom one each alone."""
    trial, parameters, due = gradient_trial(lab), rig.trainable, []

    def is_clear(name: str, rate: float) -> bool:
        weights = parameters[name].detach()
        rounding = torch.finfo(weights.dtype).eps * float(weights.abs().max()) if weights.numel() else math.inf
        return rate * min(trial.sizes[name], 1) > _CLEAR_STEP * rounding

    for optimizer in survey(lab).optimizers:
        active = [(name, group.peak) for group in optimizer.groups for name in group.names if trial.active[name]]
        clear = [name for name, rate in active if name in parameters and is_clear(name, rate)]
        due += [clear] + [[name] for name in clear if not optimizer.is_library and trial.active[name] == trial.steps]
    return due


@check("optimizer", gate=True)
def descends(lab: Lab) -> None:
    """The optimizer is not told to maximise a loss that measures an error.

    Typical cause: `maximize: true`, left from an objective that was a reward.
    Cannot see: an objective without targets, and one optimizer of several that maximises, as an adversary does.
    """
    if not survey(lab).maximizes:
        return
    step = passes.training_step(lab)
    comparison = next(losses.comparisons(step), None)
    if comparison is not None and float(step.result.total_loss.detach()) > 0:
        found = [f"the error is measured by {comparison.op}"]
        raise Violation("the optimizer maximises the loss, which is an error", found=found, hint="Remove `maximize`.")


@check("optimizer", gate=True)
def weight_decay(lab: Lab) -> str:
    """The weight decay does not wipe out the weights.

    Typical cause: `1e4` for `1e-4`; a decay that was meant as a factor, such as `0.99`, under SGD or Adam.
    Cannot see: a decay below 0.5, or one that is merely larger than is best.
    """
    groups = [group for group in survey(lab).groups if group.weight_decay >= _SUSPECT_DECAY and group.names]
    if not groups:
        return f"at most {max((group.weight_decay for group in survey(lab).groups), default=0):g}"
    worst = max(groups, key=lambda group: group.weight_decay)
    summary, hint = f"a weight decay of {worst.weight_decay:g} wipes out the weights", "Usual values are 1e-5 to 0.1."
    if worst.peak * worst.weight_decay >= 1:
        raise Violation(summary, found=[f"at the rate {worst.peak:g}, one update takes all of a weight"], hint=hint)
    rig = trainee(lab)
    decayed = {name: p for name, p in rig.trainable.items() if any(name in group.names for group in groups)}
    for parameter in decayed.values():
        parameter.detach().mul_(_SHRUNK)
    start, steps = excerpts(decayed), _steps(lab, rig, [0])
    pair = [torch.cat([torch.zeros(1), *(each[name] for name in decayed)]).double() for each in (start, steps)]
    if torch.cosine_similarity(pair[0], pair[1], dim=0, eps=1e-30) < _STRAIGHT_DOWN:
        raise Violation(summary, found=["at a tenth of their initial size, it still outweighs the loss"], hint=hint)
    return f"{worst.weight_decay:g}, which the loss outweighs"


@check("optimizer")
def group_rates(lab: Lab) -> str:
    """A custom optimizer obeys the rate of each parameter group, which is what schedules set.

    Typical cause: `step` reads `self.defaults["lr"]`, or the first group's rate.
    Cannot see: other settings of a group, and groups after the fourth. An optimizer may set its own rates.
    """
    custom = [
        (position, number, optimizer.name, group.names)
        for position, optimizer in enumerate(survey(lab).optimizers)
        for number, group in enumerate(optimizer.groups)
        if group.peak and not optimizer.is_library
    ]
    if not custom:
        return "no custom optimizer has a rate"
    usual = _step_sizes(lab, custom[0][0], 0, 1.0)
    for position, number, optimizer, names in custom[:_GROUPS_TRIED]:
        slowed = _slowed_step_sizes(lab, position, number)
        before, after = (max((sizes.get(name, 0.0) for name in names), default=0.0) for sizes in (usual, slowed))
        if after > _STILL_FAST * before > 0:
            raise Violation(
                f"{optimizer} ignores the rate of parameter group {number}",
                found=[f"its weights move by {before:.3g}, and by {after:.3g} at a billionth of the rate"],
                hint="Read group['lr'] in each step, or no schedule has any effect.",
            )
    return f"{len(custom)} groups"


def _slowed_step_sizes(lab: Lab, optimizer: int, group: int) -> dict[str, float]:
    for factor in _SLOWDOWNS:
        with contextlib.suppress(Exception):
            return _step_sizes(lab, optimizer, group, factor)
    raise NotApplicable("the optimizer refuses groups with different rates")


def _step_sizes(lab: Lab, position: int, number: int, factor: float) -> dict[str, float]:
    """How far each parameter moves, with one group's rate scaled. Empty if the optimizer then sets its own."""
    rig = trainee(lab)
    optimizer = rig.optimizers[position]
    for group in (group for group in optimizer.param_groups if group.get("weight_decay")):
        group["weight_decay"] = 0.0  # some decay is independent of the rate
    rates = rates_of(optimizer)
    rates[number] *= factor
    set_rates(optimizer, rates)
    _update(lab, rig, [0])  # a projection of the weights makes its jump here
    steps = _steps(lab, rig, [1, 2])
    if factor != 1 and rates_of(optimizer)[number] > 2 * rates[number]:
        if any(curve.optimizer == position for curve in survey(lab).curves):
            warn(f"{type(optimizer).__name__} sets its own rates, which overrides its schedule")
        return {}
    return {name: float(step.abs().max()) for name, step in steps.items() if step.numel()}


@check("optimizer", gate=True)
def resumes(lab: Lab) -> str | None:
    """A custom optimizer that loads its `state_dict` takes the same next steps as the one that saved it.

    Typical cause: momentum or a step count kept in an attribute instead of `self.state`.
    Cannot see: state that matters only after more than six steps.
    """
    if all(optimizer.is_library for optimizer in survey(lab).optimizers):
        return _TRUSTED
    with tempfile.TemporaryDirectory(prefix="noether-") as folder:  # in memory, the copy would double the state
        file = Path(folder, "state")
        loss, straight = _continuation(lab, file, is_resumed=False)
        other_loss, resumed = _continuation(lab, file, is_resumed=True)
        if not (apart := _apart(straight, resumed)):
            return None
        if not math.isclose(loss, other_loss, rel_tol=1e-5):
            raise NotApplicable("the model or the loss has state of its own")
        if _apart(resumed, _continuation(lab, file, is_resumed=True)[1]):
            raise NotApplicable("the optimizer has a random state of its own")
    hint = "Keep everything that step() remembers in self.state or in the groups."
    summary = "after loading its state_dict, the optimizer takes another step than it would have"
    raise Violation(summary, found=apart, hint=hint)


def _apart(one: dict[str, Tensor], other: dict[str, Tensor]) -> list[str]:
    return [name for name in one if name in other and gap(one[name], other[name]) > _SAME_STEP]


def _continuation(lab: Lab, file: Path, *, is_resumed: bool) -> tuple[float, dict[str, Tensor]]:
    """The loss after three updates, which are made and saved or else loaded, and the steps of the next three."""
    rig = trainee(lab)
    owners: list[Any] = [rig.model, rig.trainer.update_counter, *rig.optimizers]
    if is_resumed:
        for owner, state in zip(owners, torch.load(file, weights_only=False), strict=True):
            owner.load_state_dict(state)
    else:
        _update(lab, rig, range(3))
        torch.save([owner.state_dict() for owner in owners], file)
    return passes.loss_value(rig, lab.batch()), _steps(lab, rig, range(3, 6))
