"""How the loss treats the targets."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from noether import tree
from noether.development.layers import ForwardTap
from noether.development.rig import Rig
from pytest_noether.checks.model import alterations
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes
from pytest_noether.probes.layout import SteadyBatches
from pytest_noether.probes.padding import find_padding, is_binary
from pytest_noether.probes.statistics import correlation
from pytest_noether.probes.values import identical, numeric, variety
from pytest_noether.registry import check

_SURE = 8.0
"""A score that makes a class all but certain."""
_MOST_CHANNELS = 256


def _try_loss(rig: Rig, batch: Any) -> float | None:
    try:
        return passes.loss_value(rig, batch)
    except Exception:  # the made-up values were outside what the loss accepts
        return None


def _predictions(step: passes.Step, target: Tensor) -> Iterator[tuple[int, str, Tensor]]:
    """The outputs of the model that could predict a target: of its size, or with one more axis for the classes."""
    for number, call in enumerate(step.tap.calls):
        for name, output in tree.tensors(call.output).items():
            if (
                output.requires_grad
                and output.ndim
                and (output.numel() == target.numel() or _class_axis(output, target) is not None)
            ):
                yield number, name, output.detach().cpu()


def _class_axis(output: Tensor, target: Tensor) -> int | None:
    if target.is_floating_point() or output.ndim != target.ndim + 1:
        return None
    fits = (axis for axis in (output.ndim - 1, 1) if output.shape[:axis] + output.shape[axis + 1 :] == target.shape)
    return next((axis for axis in fits if output.shape[axis] > max(int(target.max()), 1)), None)


@check("trainer", gate=True)
def uses_targets(lab: Lab) -> str:
    """The loss depends on the targets that it is given.

    Typical cause: a copied line that compares the prediction with itself, or with the input.
    Cannot see: a Lightning step, where nothing says which fields are targets. One unused target of several only warns.
    """
    batch, step = passes.probe_batch(lab), passes.training_step(lab)
    fields = tree.tensors(batch)
    names = [name for name in passes.target_fields(lab) if name in fields and fields[name].numel()]
    if not names:
        return "the loss is given no target"
    with passes.scratch(lab) as rig:
        rig.model.eval()
        usual = passes.loss_value(rig, batch)
        unused = [
            n
            for n in names
            if all(_try_loss(rig, tree.replace(batch, {n: v})) == usual for v in alterations(fields[n]))
        ]
        rig.model.train()
    unused = [
        name for name in unused if name not in step.trace.sources(step.result.total_loss) or len(unused) == len(names)
    ]
    is_predicted = [name for name in unused if any(_predictions(step, fields[name]))]
    summary = f"changing the target {(is_predicted or unused or [''])[0]!r} does not change the loss"
    if is_predicted and (
        len(unused) == len(names)
        or any(fields[name].is_floating_point() and fields[name].ndim > 1 for name in is_predicted)
    ):
        raise Violation(summary, at=step.rig.loss_key, hint="The loss compares the prediction with something else.")
    if unused:
        warn(summary)
    return f"it reads {', '.join(name for name in names if name not in unused) or 'none of them'}"


def _answers(output: Tensor, target: Tensor) -> tuple[Tensor, list[Tensor]]:
    """The output that is right for a target, and wrong ones, in the form that the model gives: scores or probabilities."""
    axis = _class_axis(output, target) if output.numel() != target.numel() else None
    if axis is not None:
        classes = output.shape[axis]
        scores = [
            _SURE
            * torch.nn.functional.one_hot((target.clamp(min=0).long() + k) % classes, classes).movedim(-1, axis).float()
            for k in (0, 1)
        ]
        if losses.sums_to_one(output, axis) or losses.sums_to_one(output.exp(), axis):
            scores = [s.softmax(axis) if output.min() >= 0 else s.log_softmax(axis) for s in scores]
        return scores[0], scores[1:]
    right = target.reshape(output.shape).float().nan_to_num()
    if is_binary(right):
        scores = [_SURE * (2 * right - 1), _SURE * (1 - 2 * right)]
        scores = [s.sigmoid() for s in scores] if output.min() >= 0 and output.max() <= 1 else scores
        return scores[0], scores[1:]
    noise = 0.3 * right.std(correction=0) * torch.randn_like(right)
    return right, [right + noise, right - noise, right.roll(1, 0)]


def _loss_with_output(rig: Rig, batch: Any, number: int, name: str, value: Tensor) -> float | None:
    def substitute(position: int, output: Any) -> Any:
        if position != number:
            return output
        own = tree.tensors(output)[name]
        return tree.replace(output, {name: value.to(own) + 0 * own})

    with ForwardTap(rig.model, substitute):
        return _try_loss(rig, batch)


@check("trainer", gate=True)
def prefers_truth(lab: Lab) -> str:
    """The right answer does not get the worst loss.

    Typical cause: a similarity, overlap or log-likelihood that is minimised without its minus sign.
    Cannot see: losses in which no output stands for the target, such as adversarial and contrastive ones.
    """
    step, batch = passes.training_step(lab), passes.probe_batch(lab)
    known = [each.op for each in losses.comparisons(step) if each.op.name != "sub" and each.op.result.ndim == 0]
    if known and not losses.is_adversarial(step):
        slopes = torch.autograd.grad(
            step.result.total_loss, [op.result for op in known], retain_graph=True, allow_unused=True
        )
        if all(slope is not None and slope < 0 for slope in slopes):
            raise Violation(f"training maximises {known[0]}", at=step.rig.loss_key, hint="Its sign is flipped.")
    verdicts = []
    with passes.scratch(lab) as rig:
        for target in (value for name, value in tree.tensors(batch).items() if name in passes.target_fields(lab)):
            for number, name, output in itertools.islice(_predictions(step, target), 4):
                right, wrong = _answers(output, target)
                best, *others = (
                    _loss_with_output(rig, batch, number, name, value) for value in (right, *wrong, output)
                )
                tried = [other for other in others if other is not None]
                if (
                    best is not None
                    and len(tried) == len(others)
                    and max(abs(other - best) for other in tried) > 1e-6 * abs(best)
                ):
                    verdicts.append((all(other < best for other in tried), name, best, min(tried)))
    if not verdicts:
        return "it minimises torch's own losses" if known else _undecided()
    if all(is_worst for is_worst, *_ in verdicts) and not losses.is_adversarial(step):
        _, name, best, lowest = verdicts[0]
        raise Violation(
            f"the loss is highest when the output {name!r} is right",
            found=[f"{best:.4g} for the right answer, and {lowest:.4g} for a wrong one"],
            at=step.rig.loss_key,
            hint="Training will move away from the targets. Minimise the negative, or one minus the score.",
        )
    return f"{verdicts[0][2]:.4g} for the right answer"


def _undecided() -> str:
    raise NotApplicable("no output of the model stands for a target")


@check("trainer", gate=True, real_data=True)
def labels_in_range(lab: Lab) -> None:
    """A negative label is ignored by the loss, and not read as one of the last classes.

    Typical cause: -1 for an unknown label, used as an index.
    Cannot see: labels that are too large, which raise an error in `trainer::every_sample`.
    """
    pool, size = lab.pool(), max(lab.batch_size, 2)
    for source, column in pool.columns.items():
        negative = [p for p, v in enumerate(column) if not v.is_floating_point() and v.numel() and v.min() < 0]
        if not negative:
            continue
        batch = lab.batch_of(None, [negative[0], *range(1, size)])
        with passes.scratch(lab) as rig:
            step = passes.traced_step(rig, batch)
            rig.model.eval()
            widths = {
                n for op in step.ops if op.name == "getitem" and op.args[0].requires_grad for n in op.args[0].shape
            }
            for name in passes.target_fields(lab):
                labels = tree.tensors(batch).get(name)
                if labels is None or labels.is_floating_point() or labels.dtype is torch.bool or labels.min() >= 0:
                    continue
                usual = passes.loss_value(rig, batch)
                for classes in (width for width in widths if width > max(labels.max(), -labels.min(), 1)):
                    wrapped, other = (torch.where(labels < 0, (labels + shift) % classes, labels) for shift in (0, 1))
                    if (
                        _try_loss(rig, tree.replace(batch, {name: wrapped}))
                        == usual
                        != _try_loss(rig, tree.replace(batch, {name: other}))
                    ):
                        raise Violation(
                            f"the label {int(labels.min())} in {name!r} is trained as class {int(labels.min()) + classes}",
                            found=[f"{source} is negative at {pool.describe(negative)}"],
                            at=lab.dataset_key(pool.name, "kind"),
                            hint="A negative index counts from the end. Repair these labels, or mask them in the loss.",
                        )


def _channels(value: Tensor, axis: int) -> Tensor:
    return value.movedim(axis, -1).reshape(-1, value.shape[axis]).double().nan_to_num()


@check("trainer", real_data=True)
def target_leak(lab: Lab) -> None:
    """The target is not one of the channels of an input. An input that is the target as a whole is an autoencoder.

    Typical cause: the label column is left among the features.
    Cannot see: a feature that is derived from the target. A scaled copy only warns.
    """
    fields = numeric(lab.batch(size=max(lab.batch_size, 32 if lab.pool().largest < 2**12 else 2)))
    for source, name in itertools.product(passes.input_fields(lab), passes.target_fields(lab)):
        given, target = fields[source], fields[name]
        if source == name or given.ndim < 2 or variety(target) < 2 or not given.is_floating_point():
            continue
        for axis in {given.ndim - 1, 1}:
            rows = given.numel() // given.shape[axis]
            if (
                target.numel() % rows
                or rows < 16
                or not target.numel() < given.numel()
                or given.shape[axis] > _MOST_CHANNELS
            ):
                continue
            wanted = _channels(target, axis) if target.ndim == given.ndim else target.reshape(rows, -1).double()
            offered = _channels(given, axis)
            copies = [
                next((c for c, column in enumerate(offered.T) if identical(column, goal)), None) for goal in wanted.T
            ]
            is_telling = all(goal.unique(return_counts=True)[1].max() <= len(goal) - 4 for goal in wanted.T)
            summary = f"the target {name!r} is channel {', '.join(map(str, copies))} of the input {source!r}"
            if None not in copies and is_telling and len(wanted) == rows:
                if 2 * len(copies) <= given.shape[axis]:
                    raise Violation(
                        summary,
                        at=lab.dataset_key(lab.training_set, "pipeline"),
                        hint="The model can copy the answer. Take it out of the inputs.",
                    )
                warn(summary)
            elif (
                wanted.shape == (rows, 1)
                and is_telling
                and any(abs(correlation(c, wanted)) > 1 - 1e-9 for c in offered.T)
            ):
                warn(f"a channel of the input {source!r} is a scaled copy of the target {name!r}")


def _padded_positions(lab: Lab, batch: Any, batches: SteadyBatches) -> dict[int, Tensor]:
    """By padded length, the positions that are padding in every field of that length."""
    fields, found = numeric(batch), dict[int, Tensor]()
    singles = [numeric(batches([position])) for position in batches.positions]
    for name, value in fields.items():
        if (
            value.ndim >= 2
            and len(value) == len(singles)
            and all(name in s and s[name].ndim == value.ndim for s in singles)
        ):
            lengths = torch.tensor([single[name].shape[1] for single in singles])
            is_at_end = all(
                identical(row[: s[name].shape[1]], s[name][0]) for row, s in zip(value, singles, strict=True)
            )
            beyond = (torch.arange(value.shape[1]) >= lengths[:, None]) & is_at_end
            found[value.shape[1]] = found.get(value.shape[1], beyond) & beyond
    if (marked := find_padding(fields)) is not None:
        found[marked.real.shape[1]] = ~marked.real
    return {width: padded for width, padded in found.items() if padded.sum() >= 2}


@check("trainer", after=["model::independence", "model::ignores_padding"])
def ignores_padding(lab: Lab) -> str:
    """The loss does not train the outputs at padded positions.

    Typical cause: labels padded with a real class instead of the ignored index; a mean over the padded length.
    Cannot see: outputs whose positions are not their second axis.
    """
    batches = SteadyBatches(lab, lab.effort(6, 3))
    batch = batches(batches.positions)
    padded = _padded_positions(lab, batch, batches)
    if not padded:
        return "the batch has no padding"
    with passes.scratch(lab) as rig:
        step = passes.traced_step(rig, batch)
        shapes = [value.shape for value in numeric(batch).values()]
        for name, output in tree.tensors(step.tap.calls[-1].output if step.tap.calls else ()).items():
            spots = (
                padded.get(output.shape[1]) if output.ndim > 2 or output.shape in shapes and output.ndim == 2 else None
            )
            if spots is None or len(output) != len(spots) or not output.requires_grad:
                continue
            (slope,) = torch.autograd.grad(step.result.total_loss, output, retain_graph=True, allow_unused=True)
            trained = None if slope is None else slope.reshape(*spots.shape, -1).ne(0).any(-1).cpu()[spots]
            if trained is not None and trained.double().mean() > 0.5:
                raise Violation(
                    f"the loss trains {name!r} at {int(trained.sum())} of {len(trained)} padded positions",
                    at=rig.loss_key,
                    hint="Pad the labels with the loss's ignore_index, or mask the loss.",
                )
    return "padded positions get no gradient"
