"""That the optimizer holds, moves and remembers what it should."""

import copy

import torch
from torch import Tensor
from torch.optim import Optimizer

from noether.adapters.lightning.rehearsal import Rehearsal
from noether.core.optimizer import Lion
from noether.core.utils.seeding import seeded
from noether.development.rig import Rig
from noether.training.trainers.types import NonFiniteLoss
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import passes
from pytest_noether.probes.gradients import gradient_trial
from pytest_noether.probes.rates import at_peak
from pytest_noether.probes.state import differing, fingerprint
from pytest_noether.probes.values import gap
from pytest_noether.registry import check

_TRUSTED = "it is torch's own, or ours"


def _held(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_library(optimizer: Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim") or type(optimizer) is Lion


def _update(lab: Lab, rig: Rig, number: int) -> None:
    try:
        with seeded(number):
            rig.update(lab.batch(number=number), lab.batch_size)
    except NonFiniteLoss:
        raise NotApplicable("the loss stops being finite at the peak rate; the smoke run judges that") from None
    rig.trainer.update_counter.advance()


@check("optimizer", gate=True)
def covers(lab: Lab) -> str:
    """The optimizers can be built, and hold every parameter that gets a gradient.

    Typical cause: `configure_optimizers` passes the parameters of one part only.
    Cannot see: whether a part is left out on purpose. Freeze it, or keep it in eval mode, to say so.
    """
    rig, trial = lab.specimen, gradient_trial(lab)
    if not trial.trainable:
        raise NotApplicable("the model has no trainable parameters")
    held = {parameter for optimizer in rig.optimizers for parameter in _held(optimizer)}
    if left := [name for name in trial.active if rig.trainable[name] not in held]:
        modules = dict(lab.rig().model.named_modules())
        if left := [name for name in left if modules[name.rpartition(".")[0]].training]:
            hint = "Add them to the optimizer, or freeze them with requires_grad_(False)."
            raise Violation(f"{len(left)} parameters get gradients, but no optimizer holds them", found=left, hint=hint)
    step = passes.training_step(lab)
    own = set(step.rig.model.parameters())
    for op in (op for op in step.ops if op.layer is None):
        if any(isinstance(t, torch.nn.Parameter) and t.requires_grad and t not in own for t in op.operands):
            warn(
                f"the loss has a trainable parameter that no optimizer holds, in {op}; move it into the model or freeze it"
            )
            break
    return ", ".join(f"{type(each).__name__} with {len(each.param_groups)} groups" for each in rig.optimizers)


@check("optimizer", when=lambda outline: outline.may_be_lightning, gate=True)
def clears_gradients(lab: Lab) -> str:
    """Under manual optimization, an optimizer steps only on the gradients that were computed for it.

    Typical cause: a missing `zero_grad`; the generator's loss leaving gradients on the discriminator.
    Cannot see: steps that happen less often than every few batches.
    """
    rig = lab.rig()
    results = []
    for number in range(3):
        results.append(rig.step(rig.place(lab.batch(number=number))))
        rig.trainer.update_counter.advance()
    if not isinstance(results[0], Rehearsal):
        return "Lightning clears them"
    history = [backward for result in results if isinstance(result, Rehearsal) for backward in result.passes]
    for optimizer in rig.optimizers:
        own, is_used, is_stale = set(_held(optimizer)), False, False
        always_steps = sum(optimizer in backward.stepped for backward in history) >= len(results)
        for backward in history:
            if own & backward.gradients.keys():
                is_stale = bool(own & backward.leftovers) and (is_stale or is_used)
                is_used = optimizer in backward.stepped or (always_steps and bool(backward.stepped))
            if is_stale and optimizer in backward.stepped:
                raise Violation(
                    f"optimizer {rig.optimizers.index(optimizer)} steps on gradients that are left from an earlier step",
                    hint="Call its zero_grad() before the backward pass of its own loss.",
                )
    return "each optimizer starts from zero"


@check("optimizer", gate=True)
def updates(lab: Lab) -> str:
    """At the run's highest rate, a few updates move every parameter that has a gradient.

    Typical cause: a rate or a clipping limit too small for float32; a custom `step` that skips a group.
    Cannot see: updates in the wrong direction, which `smoke::learns` finds.
    """
    trial, rig = gradient_trial(lab), lab.rig()
    if not trial.trainable:
        raise NotApplicable("the model has no trainable parameters")
    groups = {
        p: (each, group) for each in at_peak(rig).optimizers for group in each.param_groups for p in group["params"]
    }
    watched = {name: p for name, p in rig.trainable.items() if p in groups}
    before = {name: fingerprint(p) for name, p in watched.items()}
    steady = [name for name in watched if trial.active[name] == trial.steps] or list(watched)
    for number in range(lab.effort(40, 3)):
        _update(lab, rig, number)
        moved = set(differing(before, {name: fingerprint(p) for name, p in watched.items()}))
        if moved.issuperset(steady) or (moved and number >= 11):
            break
    if not moved:
        rates = sorted({float(group.get("lr") or 0) for _, group in groups.values()})
        hint = "Each step is below the weights' precision. Look at the rate and the clipping limits."
        raise Violation(f"{number + 1} updates at the rate {rates[-1]:g} leave every weight as it was", hint=hint)

    def should_move(name: str) -> bool:
        parameter = watched[name]
        optimizer, group = groups[parameter]
        is_large = (
            float(group.get("lr") or 0) * trial.sizes.get(name, 0)
            > 16 * torch.finfo(parameter.dtype).eps * parameter.abs().max()
        )
        is_whole_optimizer = not any(watched[other] in set(_held(optimizer)) for other in moved)
        return bool(is_large) and (not _is_library(optimizer) or is_whole_optimizer)

    if still := [name for name in steady if name not in moved and should_move(name)]:
        hint = "Check that step() reaches every group, and is called for every optimizer."
        raise Violation(
            f"{len(still)} parameters have gradients, but {number + 1} updates do not move them", found=still, hint=hint
        )
    return f"{len(moved)} of {len(watched)} parameters moved"


def _step_sizes(lab: Lab, slowed: tuple[int, int] | None) -> list[list[float]]:
    """How far each group of each optimizer moves in two updates, with the rate of one group made negligible."""
    rig = at_peak(lab.rig())
    if slowed is not None:
        rig.optimizers[slowed[0]].param_groups[slowed[1]]["lr"] *= 1e-9
    before = {parameter: parameter.detach().clone() for parameter in rig.trainable.values()}
    for number in range(2):
        _update(lab, rig, number)
    return [
        [
            max((float((p.detach() - before[p]).abs().max()) for p in group["params"] if p in before), default=0.0)
            for group in each.param_groups
        ]
        for each in rig.optimizers
    ]


@check("optimizer")
def group_rates(lab: Lab) -> str:
    """A custom optimizer obeys the rate of each parameter group, which is what schedules set.

    Typical cause: `step` reads `self.defaults["lr"]`, or the first group's rate.
    Cannot see: other settings of a group.
    """
    optimizers = lab.specimen.optimizers
    custom = [
        (i, j)
        for i, o in enumerate(optimizers)
        if not _is_library(o)
        for j, g in enumerate(o.param_groups)
        if g.get("lr")
    ]
    usual = _step_sizes(lab, None) if custom else []
    for i, j in custom[:4]:
        if (slow := _step_sizes(lab, (i, j))[i][j]) > 0.01 * usual[i][j] > 0:
            raise Violation(
                f"{type(optimizers[i]).__name__} ignores the rate of parameter group {j}",
                found=[f"its weights move by {usual[i][j]:.3g}, and by {slow:.3g} at a billionth of the rate"],
                hint="Read group['lr'] in each step, or no schedule has any effect.",
            )
    return f"{len(custom)} groups" if custom else _TRUSTED


@check("optimizer", gate=True)
def resumes(lab: Lab) -> str | None:
    """A custom optimizer that loads its `state_dict` takes the same next step as the one that saved it.

    Typical cause: momentum or a step count kept in an attribute instead of `self.state`.
    Cannot see: state that matters only after more than a few steps.
    """
    if all(map(_is_library, lab.specimen.optimizers)):
        return _TRUSTED
    first, second = at_peak(lab.rig()), at_peak(lab.rig())
    for number in range(3):
        _update(lab, first, number)
    second.model.load_state_dict(first.model.state_dict())
    second.trainer.update_counter.load_state_dict(first.trainer.update_counter.state_dict())
    for saved, fresh in zip(first.optimizers, second.optimizers, strict=True):
        fresh.load_state_dict(copy.deepcopy(saved.state_dict()))
    start = {name: parameter.detach().clone() for name, parameter in first.trainable.items()}
    if passes.loss_value(first, lab.batch()) != passes.loss_value(second, lab.batch()):
        raise NotApplicable("the model or the loss has state of its own")
    for rig in (first, second):
        _update(lab, rig, 3)
    steps = [
        {name: (rig.trainable[name].detach() - value).cpu() for name, value in start.items()} for rig in (first, second)
    ]
    if apart := [name for name in start if gap(steps[0][name], steps[1][name]) > 0.02]:
        hint = "Keep everything that step() remembers in self.state or in the groups."
        raise Violation(
            "after loading its state_dict, the optimizer takes another step than it would have", found=apart, hint=hint
        )
    return None
