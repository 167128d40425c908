"""What a data set holds."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from noether import tree
from noether.development.describe import describe_all, dtype_name
from noether.training.feeds.streams import length_of
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_dataset
from pytest_noether.probes.gradients import is_poisoned
from pytest_noether.probes.layout import skeleton
from pytest_noether.probes.passes import borrowing_the_model, stated_roles
from pytest_noether.probes.values import brief, is_finite
from pytest_noether.registry import check

_ENOUGH_SAMPLES = 4


@check("dataset", per=each_dataset, gate=True, real_data=True)
def length(lab: Lab, subject: Subject) -> str:
    """The data set builds, its length is positive and stable, and its first and last samples can be read.

    Typical cause: a wrong folder or filter that leaves no samples; `__len__` counting one too many.
    Cannot see: a length that is too small.
    """
    dataset = lab.dataset(subject.dataset)
    if isinstance(dataset, IterableDataset):
        if not lab.head(subject.dataset, 1):
            raise Violation("the stream yields no sample")
        if not lab.head(subject.dataset, 1):
            raise Violation("the stream is empty on its second pass", hint="Make a new iterator in each __iter__.")
        return f"a stream of {length_of(dataset) or 'unknown length'}"
    size = len(dataset)
    if size == 0:
        raise Violation("the data set is empty", hint="Check its path, split and filters.")
    lab.read(subject.dataset, 0)
    try:
        lab.read(subject.dataset, size - 1)
    except IndexError as error:
        raise Violation(
            f"the length is {size}, but index {size - 1} cannot be read: {error}", hint="__len__ counts too many."
        ) from error
    if len(dataset) != size:
        raise Violation(f"the length changed from {size} to {len(dataset)} while samples were read")
    return f"{size} samples"


def _type_of(leaf: Any) -> str | None:
    """What must be the same in every sample. Strings, lists and `None` are metadata, which may vary."""
    if isinstance(leaf, Tensor | np.ndarray):
        is_text = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "SUO"
        return None if is_text else f"{dtype_name(leaf)} of rank {leaf.ndim}"
    return type(leaf).__name__ if isinstance(leaf, int | float | np.number) else None


@check("dataset", per=each_dataset, gate=True, real_data=True)
def dtypes(lab: Lab, subject: Subject) -> str:
    """Every sample read has the same keys, dtypes and ranks.

    Typical cause: a rare branch that goes through NumPy and returns float64; a grey image among coloured ones.
    Cannot see: samples outside the pool, and strings or nested lists, which count as metadata.
    """
    pool = lab.pool(subject.dataset)
    missing = "missing"
    types = [{name: _type_of(leaf) for name, leaf in skeleton(sample, -1).items()} for sample in pool.samples]
    for name in dict.fromkeys(name for each in types for name, kind in each.items() if kind):
        seen = [each.get(name, missing) or "not a number" for each in types]
        (usual, _), *rare = Counter(seen).most_common()
        is_metadata = not any("rank" in kind for kind in seen) and ("." in name or "not a number" in seen)
        if rare and not is_metadata:
            raise Violation(
                f"{name!r} is {usual} in most samples, but {rare[0][0]} in {rare[0][1]} of {len(pool)}",
                found=[f"{kind} at {pool.describe(p for p, s in enumerate(seen) if s == kind)}" for kind, _ in rare],
                hint="A batch that mixes them fails or changes type. Convert in one place, at the end of the read.",
            )
    return f"{len(pool)} of {pool.length or 'endless'} samples read: {describe_all(pool.samples[0])}"


@check("dataset", per=each_dataset, gate=True, real_data=True)
def sizes(lab: Lab, subject: Subject) -> None:
    """A field that has one shape in nearly all samples has it in the rest too, if the pipeline needs that.

    Typical cause: the last window runs off the end of a series.
    Cannot see: fields whose shape varies throughout, which `pipeline::every_sample` tries.
    """
    pool = lab.pool(subject.dataset)
    for name, column in pool.columns.items():
        usual, count = Counter(value.shape for value in column).most_common(1)[0]
        odd = [position for position, value in enumerate(column) if value.shape != usual]
        if not odd or count < 0.9 * len(pool):
            continue
        normal = [position for position, value in enumerate(column) if value.shape == usual][:2]
        summary = f"{name!r} has shape {tuple(usual)}, but {tuple(column[odd[0]].shape)} at {pool.describe(odd)}"
        if lab.config.datasets[subject.dataset].pipeline is None:
            warn(summary)
        elif _collates(lab, subject, normal) and not _collates(lab, subject, [normal[0], odd[0]]):
            is_at_end = pool.length is not None and min(pool.indices[p] for p in odd) >= 0.9 * pool.length
            hint = "These are the last samples: __len__ may count too many." if is_at_end else None
            raise Violation(summary, found=["the pipeline cannot collate it with the others"], hint=hint)


def _collates(lab: Lab, subject: Subject, positions: list[int]) -> bool:
    try:
        lab.batch_of(subject.dataset, positions)
    except Exception:
        return False
    return True


@check("dataset", per=each_dataset, gate=True, real_data=True)
def finite(lab: Lab, subject: Subject) -> str | None:
    """No NaN or infinity in a sample reaches the loss or a gradient. Missing values that the loss masks are fine.

    Typical cause: a division by zero in a degenerate sample; an empty cell of a table.
    Cannot see: samples outside the pool. Without a loss to try, it only warns.
    """
    pool = lab.pool(subject.dataset)
    for name, column in pool.columns.items():
        if not column[0].is_floating_point() or is_finite(torch.stack([value.sum() for value in column])):
            continue
        bad = [position for position, value in enumerate(column) if not is_finite(value)]
        summary = f"{name!r} is not finite in {len(bad)} of {len(pool)} samples, at {pool.describe(bad)}"
        try:
            with borrowing_the_model(lab, "trainer"):
                batch = lab.batch_of(subject.dataset, [bad[0], *range(1, max(lab.batch_size, 2))])
                cleaned = tree.map_tensors(lambda t: t.nan_to_num(0.5, 0.5, 0.5) if t.is_floating_point() else t, batch)
                is_to_blame = bool(bad) and is_poisoned(lab.rig(), batch) and not is_poisoned(lab.rig(), cleaned)
        except NotApplicable:
            warn(summary)
            continue
        if is_to_blame:
            hint = "Repair or drop these samples, or mask the values before any arithmetic touches them."
            raise Violation(summary, found=["a batch that holds one has no finite loss or gradient"], hint=hint)
    return None


@check("dataset", per=each_dataset, gate=True, real_data=True)
def variety(lab: Lab, subject: Subject) -> str:
    """Samples differ from each other, in their inputs and in their targets.

    Typical cause: the index is ignored; a cast to integers wipes out the inputs.
    Cannot see: which fields are inputs, where the pipeline renames them. Many repeats only warn.
    """
    pool = lab.pool(subject.dataset)
    if len(pool) < _ENOUGH_SAMPLES or not pool.columns:
        raise NotApplicable("there are too few samples, or they hold no numbers")
    constant = [name for name, digests in pool.digests.items() if len(set(digests)) == 1]
    distinct = len(set(zip(*pool.digests.values(), strict=True)))
    own_indices = {int(each["index"]) for each in pool.fields if "index" in each and each["index"].ndim == 0}
    has_text = any(isinstance(leaf, str | bytes) for leaf in tree.leaves(pool.samples[0]).values())
    roles = stated_roles(lab, tree.leaves(pool.samples[0]))
    evidence = [f"{name} is always {brief(pool.columns[name][0])}" for name in constant]
    if len(own_indices) == 1 or (distinct == 1 and has_text and not roles.inputs):
        raise NotApplicable("one sample is repeated on purpose, or the samples differ in text")
    if distinct == 1:
        hint = "The index may be ignored, or a loop variable captured late."
        raise Violation(f"all {len(pool)} samples read are the same", found=evidence, hint=hint)
    declared = set(getattr(lab.config.model, "forward_properties", None) or ())
    if roles.inputs and set(roles.inputs) <= set(constant) and declared <= set(roles.inputs):
        hint = "Look for an ignored index, or a cast or scaling that wipes the values out."
        raise Violation(f"the model's input is the same in all {len(pool)} samples read", found=evidence, hint=hint)
    if roles.targets and set(roles.targets) <= set(constant) and subject.dataset == lab.training_set:
        _report_constant_target(lab, len(pool), pool.is_complete, evidence)
    if distinct <= (len(own_indices) or len(pool)) // 4 and pool.largest > 16:
        warn(f"only {distinct} of the {len(pool)} samples read from {subject.dataset} are different")
    return f"{distinct} different samples among {len(pool)}"


def _report_constant_target(lab: Lab, count: int, is_complete: bool, evidence: list[str]) -> None:
    """A dummy label is harmless where no loss is known to read it, and a rare class may be outside the pool."""
    summary = f"the target is the same in all {count} samples read"
    trainer = lab.config.trainer
    is_read = trainer is not None and (trainer.target_properties or getattr(trainer, "loss", None))
    if is_read and is_complete and count >= 16:
        raise Violation(summary, found=evidence, hint="Look at how the label is looked up, rounded or cast.")
    if is_read:
        warn(summary)
