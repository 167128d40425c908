"""Random augmentation: on in training, off in evaluation, and the same for an input and its target."""

import itertools

import torch
from torch import Tensor

from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_dataset, each_pipeline, held_back_only, training_only
from pytest_noether.probes import reads
from pytest_noether.probes.layout import recollator
from pytest_noether.probes.passes import stated_roles
from pytest_noether.probes.randomness import private_draws, streams_reset_by
from pytest_noether.probes.values import changed, close, numeric
from pytest_noether.registry import check


@check("pipeline", per=training_only(each_pipeline), real_data=True)
def fresh_randomness(lab: Lab, subject: Subject) -> None:
    """A training pipeline that draws random numbers draws new ones each time.

    Typical cause: a generator made from a fixed seed on every call.
    Cannot see: noise that was drawn once in a constructor. Draws that depend on the index alone only warn.
    """
    name, samples = subject.dataset, lab.pool().samples
    if reset := streams_reset_by(lambda: lab.collate(name, samples[:1])):
        raise Violation(f"collating resets the global {next(iter(reset))} random stream", hint="Seed once, outside.")
    draws = []
    for sample in (samples[0], samples[0], samples[-1]):
        with private_draws() as drawn:
            lab.collate(name, [sample])
        draws.append(drawn)
    for (where, first), (_, again), (_, other) in zip(*draws, strict=False):
        if first == again and not changed(*(numeric(lab.batch_of(name, [0], draw)) for draw in (0, 1))):
            if first == other and len(samples) > 1:
                hint = "A generator made from a fixed seed on each call repeats itself. Use the global one."
                raise Violation(f"every sample gets the same random numbers in every epoch, from {where}", hint=hint)
            warn(f"a sample gets the same random numbers in every epoch, from {where}")


@check("pipeline", per=held_back_only(each_pipeline), after=["dataset::not_augmented"], real_data=True)
def not_augmented(lab: Lab, subject: Subject) -> None:
    """An evaluation pipeline gives the same batch on every pass.

    Typical cause: the validation split takes over the training pipeline, jitter included.
    Cannot see: a rare augmentation. Point sampling, masking and noise that is itself the task only warn.
    """
    pool = lab.pool(subject.dataset)
    for position, first, other in reads.redraws(reads.collator(lab, subject.dataset)):
        sample = pool.fields[position % len(pool)]
        summary, is_sure = reads.augmentation_in(first, other, sample)
        altered = [name for name in changed(first, other) if name in first]
        # New values may also come from fixed arithmetic on a random subset, which leaves fewer rows.
        keeps_size = any(first[name].numel() == value.numel() for name in altered for value in sample.values())
        is_the_task = not set(altered) & sample.keys()
        is_reordered = all(_same_values(first[name], other[name]) for name in altered) and "mirrored" not in summary
        if is_sure and keeps_size and not is_the_task and not is_reordered:
            raise Violation(f"in {subject.dataset}, {summary}", hint="Give the evaluation split a pipeline of its own.")
        if not is_reordered:
            warn(f"in {subject.dataset}, {summary}, so its metrics vary for a fixed model")
            return


def _same_values(one: Tensor, other: Tensor) -> bool:
    return close(one.flatten().sort().values, other.flatten().sort().values)


def _require_joint_flips(lab: Lab, draw: reads.Draw) -> None:
    for _, first, other in reads.redraws(draw):
        roles = stated_roles(lab, first)
        for source, target in itertools.product(roles.inputs, roles.targets):
            image, mask = first[source], first[target]
            if min(image.ndim, mask.ndim) < 2 or image.shape[-2:] != mask.shape[-2:] or min(image.shape[-2:]) < 6:
                continue
            ways = [reads.how_flipped(first[name], other[name], (-2, -1)) for name in (source, target)]
            if all(ways) and not ways[0] & ways[1]:
                raise Violation(
                    f"between two draws of a sample {source!r} is {min(ways[0])}, but the target {target!r} is {min(ways[1])}",
                    hint="Draw each random flip or turn once, and apply it to both.",
                )


@check("dataset", per=training_only(each_dataset), real_data=True)
def augmented_together(lab: Lab, subject: Subject) -> None:
    """A random flip or turn of a picture is also applied to a target of the same height and width.

    Typical cause: the image and its mask each draw their own flip.
    Cannot see: crops, free rotations, and coordinates as targets.
    """
    if reads.is_random(lab, subject.dataset):
        _require_joint_flips(lab, reads.reader(lab, subject.dataset))


@check("pipeline", per=training_only(each_pipeline), real_data=True)
def mixed_together(lab: Lab, subject: Subject) -> None:
    """A pipeline that flips, shuffles or blends samples at random does the same to inputs and targets.

    Typical cause: mixup that draws one permutation for the inputs and another for the labels.
    Cannot see: batches that carry the weights or partners in further fields.
    """
    collate = recollator(lab, subject.dataset)
    _require_joint_flips(lab, reads.collator(lab, subject.dataset))
    group = range(min(len(lab.pool()), 4))
    if not collate.is_random:
        return
    given = [numeric(collate.sample(position)) for position in group]
    for _ in range(4):
        batch = numeric(collate(group))
        if batch.keys() - given[0].keys():
            raise NotApplicable("the batch has fields that may say how it was mixed")
        roles, originals = stated_roles(lab, batch), {name: [sample[name] for sample in given] for name in batch}
        for source, target in itertools.product(roles.inputs, roles.targets):
            weights = _blend_weights(originals[source], batch[source])
            if weights is None or len({part.shape for part in originals[target]}) > 1:
                continue
            expected = weights @ torch.stack(originals[target]).reshape(len(group), -1).double()
            if expected.numel() == batch[target].numel() and not close(
                expected.float(), batch[target].reshape(expected.shape).float(), 1e-3
            ):
                hint = "Use one permutation and one weight for both."
                raise Violation(
                    f"{source!r} is blended or shuffled in one way, and the target {target!r} in another", hint=hint
                )


def _blend_weights(samples: list[Tensor], batch: Tensor) -> Tensor | None:
    """The weights that make each row of the batch from the samples, if there are any and they average."""
    if (
        len({s.shape for s in samples}) > 1
        or batch.shape != (len(samples), *samples[0].shape)
        or samples[0].numel() <= len(samples)
    ):
        return None
    basis, rows = torch.stack(samples).flatten(1).double(), batch.flatten(1).double()
    if not (basis.isfinite().all() and rows.isfinite().all()) or torch.linalg.matrix_rank(basis) < len(samples):
        return None
    weights: Tensor = rows @ torch.linalg.pinv(basis)
    is_average = weights.min() > -1e-3 and (weights.sum(1) - 1).abs().max() < 1e-3
    return weights if is_average and close((weights @ basis).float(), rows.float()) else None
