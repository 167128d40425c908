"""That a chain of normalizers runs once, can be undone, and is the same in every split."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from noether_base import tree
from noether_base.errors import did_you_mean
from noether_base.seeding import seeded
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.outline import Subject, each_normalizer, training_only
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.chains import ChainRecord, instances_called
from pytest_noether.recording.values import as_tensor, brief, differences, gap, numeric, tolerance

_ROUND_TRIP = 1e-3
"""Lets an inverse leave out the epsilon under a division."""
_FINE, _PLAINLY_OFF = 1e-5, 2e-2
"""Beside a large offset, a raw error as small as the first can be as large as the second once normalised."""
_SAME_STATISTICS = 5e-3
"""Lets two splits round the same statistics differently."""
_MOST_LOST = 1 / 3
"""Clipping at one standard deviation loses this share of normal values, and no usual limit is tighter."""


def _record(lab: Lab, subject: Subject) -> ChainRecord:
    """The chain, with inputs that it has had."""
    record = lab.pool(subject.dataset).chains[subject.key]
    if not record.inputs:
        raise (NotApplicable if _is_not_read(lab, subject) else Undecided)("the normalizer did not run on the samples")
    return record


def _through(function: Callable[[Any], Any], values: Iterable[Any]) -> list[Any]:
    with seeded(0):
        return [function(tree.clone(value)) for value in values]


def _restored(invert: Callable[[Any], Any], values: list[Any]) -> list[Any]:
    try:
        return _through(invert, values)
    except NotImplementedError:
        raise NotApplicable("the normalizer has no inverse") from None


def _flat(values: Iterable[Any]) -> Tensor:
    """As one tensor, so that an error is relative to all samples, and not to one that happens to be near zero."""
    return torch.cat([torch.empty(0, dtype=torch.uint8), *(part.flatten() for part in numeric(tuple(values)).values())])


def _is_not_read(lab: Lab, subject: Subject) -> bool:
    section = lab.outline.datasets[subject.dataset]
    included, excluded = section.get("included_properties"), section.get("excluded_properties") or ()
    if subject.key in excluded or not (included is None or subject.key in included):
        return True
    # A split without labels may share the training split's normalizers.
    return subject.key not in lab.pool(subject.dataset).columns and subject.key in lab.pool().columns


def _runs_ahead(lab: Lab, subject: Subject) -> bool:
    """Whether a new dataset runs the chain in its constructor or its first read, so that it can keep the result."""
    split = lab.split(subject.dataset)
    with instances_called(type(split.normalizers[subject.key])) as called:
        dataset = split.new_dataset()
        _ = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
    return any(chain is dataset.normalizers[subject.key] for chain in called)


@check("normalizer", per=each_normalizer, real_data=True)
def applied(lab: Lab, subject: Subject) -> str:
    """Each configured normalizer is applied when a sample is read, and only once.

    Typical cause: a getter without `@with_normalizers`; a key that no property has.
    Cannot see: a second normalisation written by hand.
    """
    pool = lab.pool(subject.dataset)
    record = pool.chains[subject.key]
    if record.repeats:
        summary = f"the normalizer {subject.key!r} is applied to its own output"
        raise Violation(summary, hint="A decorated getter may call another that is decorated too.")
    if record.calls:
        return f"{record.calls} calls for {len(pool)} samples"
    if _is_not_read(lab, subject):
        raise NotApplicable("its property is not read")
    if _runs_ahead(lab, subject):
        return "it is applied once, and the result is kept"
    is_field = subject.key in pool.columns
    hint = "Decorate its getter with @with_normalizers." if is_field else did_you_mean(str(subject.key), pool.columns)
    if getattr(lab.split(subject.dataset).dataset, "compute_statistics", False):
        hint = "The dataset's compute_statistics is still on, which makes its getters return raw values."
    raise Violation(f"the normalizer {subject.key!r} is never applied", hint=hint)


def _require_same_channels(raw: Tensor | None, normal: Tensor | None) -> None:
    if raw is None or normal is None or raw.ndim != normal.ndim:
        return
    if any(before == 1 < after for before, after in zip(raw.shape, normal.shape, strict=True)):
        summary = f"the normalizer turns shape {tuple(raw.shape)} into {tuple(normal.shape)}"
        raise Violation(summary, hint="Its statistics have more channels than the data, which is broadcast.")


@check("normalizer", per=training_only(each_normalizer), real_data=True)
def inverse(lab: Lab, subject: Subject) -> str:
    """`denormalize` undoes the normalizer, and the normalizer keeps the shape of the data.

    Typical cause: the inverse applies its steps in the wrong order, or with another constant.
    Cannot see: values that the normalizer clips, which no inverse can restore. If they are many, it warns.
    """
    chain, inputs = _record(lab, subject).chain, _record(lab, subject).inputs
    normals = _through(chain, inputs)
    _require_same_channels(as_tensor(inputs[0]), as_tensor(normals[0]))
    restored = _restored(lambda value: chain.inverse(chain(value)), inputs)
    raw, normal, back = _flat(inputs), _flat(normals), _flat(restored)
    limit = max(_ROUND_TRIP, tolerance(raw.dtype), tolerance(normal.dtype))
    seen = f"{len(inputs)} round trips"
    if (raw_gap := gap(raw, back)) <= _FINE:
        return seen
    # A lossy normalizer cannot give the raw value back, but must give one that normalises to the same.
    if gap(normal, _flat(_through(chain, restored))) > (limit if raw_gap > limit else max(_PLAINLY_OFF, 2 * limit)):
        raise Violation(
            f"denormalising {subject.key!r} does not give the raw values back",
            found=[f"raw        {brief(raw)}", f"round trip {brief(back)}"],
            hint="Predictions in physical units will be wrong. Undo the steps in the opposite order.",
        )
    # A background or a fill value counts once, however often it occurs.
    clipped = raw[differences(raw, back) > _PLAINLY_OFF] if raw.shape == back.shape else raw[:0]
    if (lost := len(clipped.unique()) / len(raw.unique())) > _MOST_LOST:
        warn(f"the normalizer loses {lost:.0%} of the values of {subject.key!r}. Its limits may be in other units")
    return seen


@check("normalizer", per=training_only(each_normalizer), after=["normalizer::inverse"], real_data=True)
def stateless(lab: Lab, subject: Subject) -> str:
    """What `denormalize` gives does not depend on the sample that was normalised last.

    Typical cause: a scaler that is fitted again on every call, and keeps those statistics for its inverse.
    Cannot see: running statistics that have settled.
    """
    chain, inputs = _record(lab, subject).chain, _record(lab, subject).inputs
    if len(inputs) < 2:
        raise Undecided("only one sample went through the normalizer")
    normal = _through(chain, inputs[:1])
    at_once = _flat(_restored(chain.inverse, normal))
    for other in inputs[1:4]:
        _through(chain, [other])
        later = _flat(_restored(chain.inverse, normal))
        if gap(at_once, later) > _PLAINLY_OFF:
            raise Violation(
                f"denormalising {subject.key!r} gives other values once another sample has been normalised",
                found=[f"at once {brief(at_once)}", f"later   {brief(later)}"],
                hint="Predictions are denormalised long after their sample was read. Fit the statistics once.",
            )
    return f"one sample denormalised after each of {len(inputs[1:4])} others"


@check("normalizer", per=training_only(each_normalizer), real_data=True)
def same_in_splits(lab: Lab, subject: Subject) -> str:
    """Every evaluation split normalises a field as the training split does.

    Typical cause: statistics measured per split, or copied with a slip.
    Cannot see: normalisation inside a dataset's own code, which `dataset::same_scale` compares.
    """
    names, compared = list(filter(lab.outline.is_for_evaluation, lab.outline.datasets)), []
    if not names:
        raise NotApplicable("there is no evaluation split")
    record, key = _record(lab, subject), subject.key
    hint = f"Write `dataset_normalizers: ${{datasets.{subject.dataset}.dataset_normalizers}}`."
    for name in names:
        with probing(f"to read {name}"):  # its own checks say why
            chains, pool = lab.split(name).normalizers, lab.pool(name)
        at = lab.outline.dataset_key(name, "dataset_normalizers", key)
        if key in chains:
            compared.append(name)
            ours, theirs = (_flat(_through(chain, record.inputs)) for chain in (record.chain, chains[key]))
            if gap(ours, theirs) > _SAME_STATISTICS:
                found = [f"{subject.dataset}: {brief(ours)}", f"{name}: {brief(theirs)}"]
                raise Violation(f"{name} normalises {key!r} differently from training", found=found, at=at, hint=hint)
        elif key in pool.columns and lab.outline.same_code(name, subject.dataset):
            raise Violation(f"{name} does not normalise {key!r}, and training does", at=at, hint=hint)
    if not compared:
        raise NotApplicable(f"no evaluation split has a normalizer for {key!r}")
    return f"{len(record.inputs)} samples through the normalizers of {', '.join(compared)}"
