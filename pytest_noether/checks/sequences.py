"""Losses whose target is the input sequence itself, moved along."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from noether import tree
from noether.core.utils.seeding import seeded
from pytest_noether.findings import Violation
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.values import gap, variety
from pytest_noether.registry import check

_LEAST_POSITIONS = 12


@dataclass(frozen=True)
class _Shift:
    """In the `number`-th comparison of the loss, position t is scored against the input `field` at t + `steps`."""

    number: int
    field: str
    steps: int
    length: int


def _shifts(step: passes.Step, inputs: dict[str, Tensor]) -> Iterator[_Shift]:
    for number, comparison in enumerate(losses.comparisons(step)):
        for name, given in inputs.items():
            per_position, target = given[0, 0].numel(), comparison.target.cpu()
            if target.numel() % (len(given) * per_position) or target.is_floating_point() != given.is_floating_point():
                continue
            target = target.reshape(len(given), -1, *given.shape[2:])
            for steps in (0, 1, 2):
                span = min(target.shape[1], given.shape[1] - steps)
                ours, theirs = target[:, :span], given[:, steps : steps + span]
                scored = ours != comparison.op.kwargs.get("ignore_index", -100)
                if 0 < steps and not given.is_floating_point():  # the last label has no input after it, only padding
                    scored = scored & (scored.flip(1).cumsum(1).flip(1) > steps - 1 + (ours != theirs).any())
                is_telling = scored.sum() >= _LEAST_POSITIONS and variety(ours[scored]) > 2
                if (
                    given.shape[1] - 2 <= target.shape[1] <= given.shape[1]
                    and is_telling
                    and (ours == theirs)[scored].all()
                ):
                    yield _Shift(number, name, steps, target.shape[1])
                    break


def _sees_ahead(lab: Lab, shift: _Shift) -> bool | None:
    """Whether the predictions for the first positions change with the inputs after them."""
    batch = passes.probe_batch(lab)
    given = tree.tensors(batch)[shift.field]
    cut = min(2, shift.length - 1)
    altered = given.clone()
    altered[:, cut:] = given[:, cut:].roll(1, 0).flip(1)
    found = []
    with passes.scratch(lab) as rig:
        rig.model.eval()
        for each in (batch, tree.replace(batch, {shift.field: altered})):
            with seeded(0):
                comparison = list(losses.comparisons(passes.traced_step(rig, each)))[shift.number]
            prediction = comparison.prediction.detach().cpu()
            is_classes_first = comparison.op.name in losses.CLASSIFICATIONS and prediction.ndim == 3
            found.append(
                (prediction.transpose(1, 2) if is_classes_first else prediction).reshape(len(given), shift.length, -1)
            )
    if gap(found[0], found[1]) == 0:
        return None
    return gap(found[0][:, :cut], found[1][:, :cut]) > passes.rounding(lab)


@check("trainer", after=["model::independence"], real_data=True)
def next_step(lab: Lab) -> str:
    """Where the target is the input sequence moved along, it is moved by one step, and the model cannot look ahead.

    Typical cause: labels shifted by the data set and again by the model, or not at all; a missing causal mask.
    Cannot see: sequences that are not batch-first, and losses written out by hand.
    """
    step, fields = passes.training_step(lab), tree.tensors(passes.probe_batch(lab))
    names = [
        name
        for name in passes.input_fields(lab)
        if name in fields and fields[name].ndim >= 2 and fields[name].shape[1] >= 4
    ]
    # Labels that the model takes only to compute its loss are not its sequence.
    read = {source for each in losses.comparisons(step) for source in step.trace.sources(each.prediction)}
    shifts = list(_shifts(step, {name: fields[name] for name in names if name in read}))
    for shift in shifts:
        where, is_tokens = (
            f"position t is scored against {shift.field!r} at",
            not fields[shift.field].is_floating_point(),
        )
        if shift.steps == 1 and _sees_ahead(lab, shift):
            hint = "It can copy the answer. Use a causal mask, causal padding or a one-way recurrence."
            raise Violation(f"{where} t + 1, and the model sees that position", at=("model", "kind"), hint=hint)
        if not is_tokens or any(other.steps == 1 for other in shifts):
            continue
        if shift.steps == 2:
            hint = "The labels are shifted twice. A model that computes its own loss shifts them itself."
            raise Violation(f"{where} t + 2: the model learns the token after next", at=step.rig.loss_key, hint=hint)
        if _sees_ahead(lab, shift) is False and _remembers(step):
            hint = "The model learns to copy its input. Shift the labels by one."
            raise Violation(f"{where} t itself, which a causal model has just read", at=step.rig.loss_key, hint=hint)
    return f"the target is {shifts[0].field} moved by {shifts[0].steps}" if shifts else "the target is no shifted input"


def _remembers(step: passes.Step) -> bool:
    """A model that treats each position on its own is an autoencoder of tokens, and not a causal model."""
    mixing = ("attention", "lstm", "gru", "rnn", "conv", "softmax", "cumsum")
    return any(word in op.name for op in step.ops for word in mixing if op.layer is not None)
