"""That a dataset can be read, and gives samples of one structure."""

from collections import Counter
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import IterableDataset

from noether_base.describe import describe_all
from noether_base.progress import length_of
from pytest_noether.analysis import arrivals
from pytest_noether.analysis.structure import outside_lists
from pytest_noether.engine.findings import NotApplicable, Violation, fail, warn
from pytest_noether.engine.outline import Subject, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.samples import Pool
from pytest_noether.recording.values import Fields

_MISSING, _NO_NUMBER = "missing", "not a number"
_NEARLY_ALL = 0.9
"""The share of samples whose shape counts as the fixed one."""


@check("dataset", per=each_dataset, real_data=True, provides="samples")
def length(lab: Lab, subject: Subject) -> str:
    """The dataset builds, its length is positive and stable, and its first and last samples can be read.

    Typical cause: a wrong folder or filter that leaves no samples; `__len__` counting one too many.
    Cannot see: a length that is too small.
    """
    dataset = lab.split(subject.dataset).dataset
    if isinstance(dataset, IterableDataset):
        if not lab.head(subject.dataset, 1):
            raise Violation("the stream yields no sample")
        if not lab.head(subject.dataset, 1):
            raise Violation("the stream is empty on its second pass", hint="Make a new iterator in each __iter__.")
        return f"a stream of {length_of(dataset) or 'unknown length'}"
    size = len(dataset)
    if size == 0:
        raise Violation("the dataset is empty", hint="Check its path, split and filters.")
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


def _type_of(leaf: Any) -> str:
    if isinstance(leaf, Tensor) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind not in "SUO"):
        return f"{str(leaf.dtype).removeprefix('torch.')} of rank {leaf.ndim}"
    return type(leaf).__name__ if isinstance(leaf, int | float | np.number) else _NO_NUMBER


def _types_by_sample(pool: Pool, name: str) -> dict[str, list[int]]:
    """The positions at which a field has each type, the commonest first. A nested list may have any length."""
    found: dict[str, list[int]] = {}
    for position, leaves in enumerate(pool.leaves):
        if name in leaves or outside_lists(name) == name:
            found.setdefault(_type_of(leaves[name]) if name in leaves else _MISSING, []).append(position)
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def _has_types_of(expected: Fields, batch: Fields | None) -> bool:
    if batch is None:
        return False
    return all(_type_of(batch[name]) == _type_of(expected[name]) for name in batch.keys() & expected.keys())


def _is_evened_out(lab: Lab, pool: Pool, name: str, usual: int, odd: int) -> bool:
    """Whether batches have the same types with the odd sample as without it."""
    pair, leaves = (pool.samples[usual], pool.samples[odd]), (pool.leaves[at].get(name) for at in (usual, odd))
    # Stacking would promote an odd array, so it is tried alone. A gap or an empty one needs another sample.
    are_arrays = all(isinstance(leaf, Tensor | np.ndarray) and 0 not in leaf.shape for leaf in leaves)
    groups = (
        [pair[:1], pair[1:]] if are_arrays or lab.batch_size_of(pool.name) == 1 else [pair[:1] * 2, pair, pair[::-1]]
    )
    expected, *others = (arrivals.batch_or_none(lab, pool.name, group) for group in groups)
    if expected is None:
        return not are_arrays  # the pipeline's own checks say why
    return (name in expected or not are_arrays) and all(_has_types_of(expected, other) for other in others)


@check("dataset", per=each_dataset, real_data=True, provides="samples", after=["dataset::length"])
def dtypes(lab: Lab, subject: Subject) -> str:
    """Every sample read has the same keys, dtypes and ranks.

    Typical cause: a rare branch that goes through NumPy and returns float64; a grayscale image among RGB ones.
    Cannot see: samples outside the pool, and metadata such as strings. What the pipeline evens out only warns.
    """
    pool = lab.pool(subject.dataset)
    if pool.gaps and arrivals.batch_or_none(lab, pool.name, [pool.samples[0], None]) is None:
        summary = f"index {pool.gaps[0]} of {pool.name} gives None, which the pipeline does not filter out"
        raise Violation(summary, hint="Look for a branch without a `return`.")
    for name in dict.fromkeys(name for leaves in pool.leaves for name in leaves):
        types = _types_by_sample(pool, name)
        has_arrays = any("rank" in kind for kind in types)
        if len(types) == 1 or (not has_arrays and ("." in name or _NO_NUMBER in types)):
            continue
        (usual, common), *rare = types.items()
        summary = f"{name!r} is {usual} in most samples, but {rare[0][0]} in {len(rare[0][1])} of {len(pool)}"
        if not all(_is_evened_out(lab, pool, name, common[0], positions[0]) for _, positions in rare):
            found = [f"{kind} at {pool.describe(positions)}" for kind, positions in rare]
            hint = "A batch that mixes them fails or changes type. Convert in one place, at the end of the read."
            fail(name, Violation(summary, found=found, hint=hint))
        elif has_arrays and not name.isdigit():
            warn(summary)
    return f"{len(pool)} of {pool.length or 'endless'} samples read: {describe_all(pool.samples[0])}"


@check("dataset", per=each_dataset, after=["dataset::length", "dataset::dtypes"], real_data=True)
def sizes(lab: Lab, subject: Subject) -> str:
    """A field that has one shape in nearly all samples has it in the rest too, if the pipeline needs that.

    Typical cause: the last window runs off the end of a series.
    Cannot see: fields whose shape varies throughout, which `pipeline::every_sample` tries.
    """
    pool = lab.pool(subject.dataset)
    if not pool.columns:
        raise NotApplicable("the samples hold no numbers")
    is_batched = lab.batch_size_of(pool.name) > 1 and lab.outline.has_batches(pool.name)
    for name, column in pool.columns.items():
        shapes = [tuple(value.shape) for value in column]
        usual, count = Counter(shapes).most_common(1)[0]
        if not _NEARLY_ALL * len(pool) <= count < len(pool):
            continue
        odd = [position for position, shape in enumerate(shapes) if shape != usual]
        summary = f"{name!r} has shape {usual}, but {shapes[odd[0]]} at {pool.describe(odd)}"
        normal = [sample for sample, shape in zip(pool.samples, shapes, strict=True) if shape == usual][:2]
        if not is_batched:
            warn(summary)
        elif arrivals.batch_or_none(lab, pool.name, normal) and not arrivals.batch_or_none(
            lab, pool.name, [normal[0], pool.samples[odd[0]]]
        ):
            is_at_end = pool.length is not None and min(pool.indices[at] for at in odd) >= _NEARLY_ALL * pool.length
            hint = "These are the last samples: __len__ may count too many." if is_at_end else None
            fail(name, Violation(summary, found=["the pipeline cannot collate it with the others"], hint=hint))
    return f"the shapes of {', '.join(pool.columns)} in {len(pool)} samples"
