"""That the optimizer's steps move the weights, and in the right direction."""

import torch
from torch import Tensor

from pytest_noether.analysis import losses
from pytest_noether.analysis.descent import GENTLE, descend, ensure_loss_can_fall, is_adversarial
from pytest_noether.analysis.gradients import gradient_trial
from pytest_noether.analysis.optimizers import (
    optimization,
    ready_to_update,
    steps_taken,
    updating,
    without_weight_decay,
)
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes
from pytest_noether.recording.values import largest
from pytest_noether.recording.weights import excerpts

_PATIENCE, _PATIENCE_BY_HAND = 12, 130
"""Updates to wait for a move. A module that steps by hand may accumulate over 128 batches."""
_AT_ONCE = 2**22
"""Numbers that are compared, which bounds the memory."""
_CLEAR_STEP = 16
"""A step of this many roundings of the largest weight cannot get lost."""
_MOST_LOST = 0.5
"""The share of the weights that may never move."""
_SUSPECT_DECAY, _SHRUNK, _STRAIGHT_DOWN = 0.5, 0.1, -0.7
"""Under a decay this large, weights at a tenth of their size must not step (by the cosine) straight towards zero."""


def _largest_step(now: Tensor, start: Tensor) -> float:
    parts = zip(now.detach().flatten().split(_AT_ONCE), start.flatten().split(_AT_ONCE), strict=True)
    return largest(torch.tensor([largest(after - before) for after, before in parts], dtype=torch.float64))


@check("optimizer", after=["optimizer::covers", "optimizer::precision"])
def updates(lab: Lab) -> str:
    """At the run's highest learning rate, a few updates move every parameter that has a gradient.

    Typical cause: a tiny learning rate or clipping limit; `eps=1e8`; a `step` that is never called, or skips a group.
    Cannot see: steps that float32 can hold, however slowly they train.
    """
    found, trial = optimization(lab), gradient_trial(lab)
    if not trial.active and lab.shared_model().needs_gradients:
        raise (Undecided if trial.trainable else NotApplicable)("no parameter gets a gradient")
    with ready_to_update(lab, perturb_zeros=True) as model:  # any step shows on a weight of zero
        without_weight_decay(model)
        start = lab.initial_values(model.trainable)
        due, rounding = _due_to_move(lab, start), torch.finfo(torch.float32).eps
        patience = lab.effort(_PATIENCE_BY_HAND if found.is_by_hand else _PATIENCE, 3)
        for count in updating(lab, model, range(patience)):
            steps = {name: _largest_step(now, start[name]) for name, now in model.trainable.items() if name in start}
            still = [name for together in due if not any(map(steps.get, together)) for name in together]
            moved = [name for name, step in steps.items() if not step <= rounding * largest(start[name])]
            if moved and not still:
                return f"{len(moved)} of {len(start)} parameters moved in {count} updates"
    if found.is_by_hand and lab.is_heavy:
        raise Undecided(f"not every optimizer stepped in {patience} batches, and more would be costly")
    if not moved and not (still and found.is_by_hand):
        peak = max(group.peak for group in found.groups)
        raise Violation(
            f"{patience} updates at the learning rate {peak:g} move no weight by more than float32's rounding",
            hint="Look at the learning rate, the clipping limits and the optimizer's `eps`.",
        )
    still = list(dict.fromkeys(still))
    hint = "Check that step() is called for every optimizer and reaches every group."
    summary = f"{len(still)} parameters have gradients, but {patience} updates do not move them"
    raise Violation(summary, found=still, names=still, hint=hint)


def _due_to_move(lab: Lab, weights: dict[str, Tensor]) -> list[list[str]]:
    """Lists of parameters, of which at least one each must move: an optimizer's, and for a custom one each alone."""
    trial, due = gradient_trial(lab), []

    def is_clear(name: str, learning_rate: float) -> bool:
        rounding = torch.finfo(weights[name].dtype).eps * largest(weights[name])
        return bool(weights[name].numel()) and learning_rate * min(trial.sizes[name], 1) > _CLEAR_STEP * rounding

    for optimizer in optimization(lab).optimizers:
        active = [(name, group.peak) for group in optimizer.groups for name in group.names if trial.active[name]]
        clear = [name for name, peak in active if name in weights and is_clear(name, peak)]
        due += [clear] + [[name] for name in clear if optimizer.is_custom and trial.active[name] == trial.steps]
    return due


@check("optimizer")
def precision(lab: Lab) -> str:
    """Weights that are stored in 16 bits can hold the optimizer's steps.

    Typical cause: a model that is loaded in `bfloat16` is trained whole, at a learning rate such as 2e-5.
    Cannot see: optimizers of other libraries, which may round at random or keep what is lost.
    """
    halves = [name for name, each in lab.shared_model().trainable.items() if each.itemsize == 2 and each.ndim > 1]
    if not halves or optimization(lab).has_custom:
        raise NotApplicable("none of torch's optimizers steps weights of 16 bits")
    with ready_to_update(lab) as model:
        gradients = model.gradients(model.step(model.place(lab.batch())))
        reached = excerpts({name: gradients[name].to_dense() for name in halves if name in gradients})
        del gradients  # the updates make their own
        steps = steps_taken(lab, model, range(lab.effort(_PATIENCE, 2)))
        dtype = model.trainable[halves[0]].dtype
    moved = torch.cat([torch.zeros(0), *(steps[name][each != 0] != 0 for name, each in reached.items())])
    if not len(moved):
        raise Undecided("no weight of 16 bits gets a gradient")
    if (share := 1 - float(moved.mean())) > _MOST_LOST:
        peak = max(group.peak for group in optimization(lab).groups)
        raise Violation(
            f"{dtype} rounds away every step of {share:.0%} of the weights, even at the peak learning rate {peak:g}",
            hint="Keep the weights that train in float32, and use autocast for speed.",
        )
    return f"{1 - share:.0%} of the weights in {dtype} move"


@check("optimizer")
def descends(lab: Lab) -> str:
    """Small steps of the optimizer do not steadily raise the loss, unless it maximizes something other than an error.

    Typical cause: a wrong sign in a custom `step`; `maximize: true`, left from an objective that was a reward.
    Cannot see: one optimizer of several that climbs, as an adversary does.
    """
    found = optimization(lab)
    if not (found.has_custom or found.maximizes):
        raise NotApplicable("the optimizer is a library's own, and minimizes")
    if is_adversarial(lab):
        raise NotApplicable("several optimizers may pull against each other")
    step = passes.training_step(lab)
    is_error = next(losses.comparisons(step), None) is not None and float(step.losses.total_loss.detach()) > 0
    sign = -1 if found.maximizes and not is_error else 1
    descent = descend(lab, GENTLE, lab.batch_size, sign=sign, fresh_noise=True)
    course = f"from {sign * descent.losses[0]:.4g} to {sign * descent.losses[-1]:.4g}"
    if not descent.climbs:
        return f"the loss goes {course}"
    ensure_loss_can_fall(lab, lab.batch_size)
    hint = "Remove `maximize`: the loss is an error." if found.maximizes and is_error else "Look at the step's sign."
    raise Violation(f"every small step of the optimizer makes the loss worse, {course}", hint=hint)


@check("optimizer")
def weight_decay(lab: Lab) -> str:
    """The weight decay does not outweigh the loss. If it does it warns, as strong regularization may be meant.

    Typical cause: `1e4` for `1e-4`; a decay that was meant as a factor, such as `0.99`, under SGD or Adam.
    Cannot see: a decay below 0.5, or one that is merely larger than is best.
    """
    groups = [group for group in optimization(lab).groups if group.weight_decay and group.names]
    if not groups:
        raise NotApplicable("there is no weight decay")
    worst = max(groups, key=lambda group: group.weight_decay)
    names = {name for group in groups if group.weight_decay >= _SUSPECT_DECAY for name in group.names}
    if names and (worst.peak * worst.weight_decay >= 1 or _shrinks_small_weights(lab, names)):
        warn(f"a weight decay of {worst.weight_decay:g} wipes out the weights; usual values are 1e-5 to 0.1")
    return f"at most {worst.weight_decay:g}"


def _shrinks_small_weights(lab: Lab, names: set[str]) -> bool:
    with ready_to_update(lab) as model:
        decayed = {name: parameter for name, parameter in model.trainable.items() if name in names}
        for parameter in decayed.values():
            parameter.detach().mul_(_SHRUNK)
        start, steps = excerpts(decayed), steps_taken(lab, model, range(1))
    pair = [torch.cat([torch.zeros(1), *(each[name] for name in start)]).double() for each in (start, steps)]
    return bool(torch.cosine_similarity(pair[0], pair[1], dim=0, eps=1e-30) < _STRAIGHT_DOWN)
