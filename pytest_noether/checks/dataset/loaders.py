"""That loaders read their datasets whole, and training in a mixed order."""

import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from noether_base.progress import length_of
from pytest_noether.analysis.evaluation_loaders import on_every_loader
from pytest_noether.analysis.roles import roles_of
from pytest_noether.analysis.statistics import correlation
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, warn
from pytest_noether.engine.outline import Subject, each_dataset, evaluation_only, has_training_data, training_only
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.samples import MAX_SAMPLES, Pool
from pytest_noether.recording.values import Fields, digest, numeric

_FEW = 1 / 8
"""Uniform draws with replacement reach 63% of the samples, and balanced ones about as many as the classes allow."""
_FEWEST_IN_ORDER, _MOST_IN_ORDER = 32, 256
"""Fewer samples may be in order by chance, and more would only cost time."""
_SORTED, _DOMINANT = 0.9, 0.8
"""A correlation with the position; the chance of a repeat where one class is nearly all there is."""
_CLUMPED = 0.25
"""Labels are clumped if they change this much less often than shuffled ones would."""


def _loader(lab: Lab, name: str) -> DataLoader[Any]:
    loader = lab.split(name).loader
    if loader is None or lab.pool(name).is_stream:
        raise NotApplicable("the project has no loader of its own that draws indices")
    return loader


def _epoch(loader: DataLoader[Any], count: int) -> list[Any]:
    """The first indices that the batches of a new epoch hold."""
    return list(itertools.islice(itertools.chain.from_iterable(loader.batch_sampler or ()), count))


@check("dataset", per=training_only(each_dataset), real_data=True)
def sampler_reach(lab: Lab, subject: Subject) -> str:
    """The sampler of the training loader does not draw the same few samples over and over.

    Typical cause: a `WeightedRandomSampler` with one weight per class instead of one per sample.
    Cannot see: a loader that the config does not name. Unless the sampler has no weight for the others, it only warns.
    """
    loader = _loader(lab, subject.dataset)
    drawn, length = _epoch(loader, MAX_SAMPLES), lab.pool().length or 0
    reached = len(set(map(repr, drawn)))
    summary = f"{len(drawn)} draws of the training loader reach {reached} of its {length} samples"
    if reached <= _FEW * min(len(drawn), length):
        weights = getattr(loader.sampler, "weights", None)
        if isinstance(weights, Tensor) and len(weights) <= _FEW * length:
            hint = "A weighted sampler takes one weight for each sample, such as class_weights[labels]."
            raise Violation(summary, found=[f"its sampler has only {len(weights)} weights"], hint=hint)
        warn(summary)
    return summary


@check("dataset", per=evaluation_only(each_dataset), real_data=True)
@on_every_loader
def all_evaluated(lab: Lab, subject: Subject) -> str:
    """The batches of an evaluation loader hold each sample that its sampler draws, and each once.

    Typical cause: `drop_last=True` or a weighted sampler, in arguments that it shares with the training loader.
    Cannot see: samplers that leave samples out. Repeats only warn, and so does a dropped batch without targets.
    """
    loader, name = _loader(lab, subject.dataset), subject.dataset
    drawn = _epoch(loader, MAX_SAMPLES)
    if repeats := len(drawn) - len(set(map(repr, drawn))):
        warn(f"{repeats} of {len(drawn)} draws of the loader of {name} are repeats, which its metrics count again")
    batches = loader.batch_sampler
    if not isinstance(batches, BatchSampler) or not batches.drop_last:
        return f"{len(drawn)} draws"
    length = length_of(batches.sampler) or 0
    if dropped := length % batches.batch_size:
        summary = f"the loader of {name} drops {dropped} of its {length} samples, which no metric then counts"
        if roles_of(lab, lab.pool(name).leaves[0]).targets:
            raise Violation(summary, hint="Pass drop_last=True to the training loader only.")
        warn(summary)  # a contrastive loss may need full batches
    return f"{len(drawn)} draws"


def _fixed_order(lab: Lab, pool: Pool, loader: DataLoader[object]) -> list[Fields] | None:
    """The first samples that a loader reads, if they are the same in every epoch."""
    if isinstance(loader.sampler, RandomSampler):
        return None
    order = _epoch(loader, _MOST_IN_ORDER)
    if order != _epoch(loader, _MOST_IN_ORDER):
        return None
    read = dict(zip(pool.indices, pool.fields, strict=True))
    # Only the labels count, and whole samples may be large.
    samples = (read.get(index) or numeric(lab.read(pool.name, index)) for index in order)
    return [{name: value for name, value in each.items() if value.ndim <= 1} for each in samples]


def _is_sorted(values: list[Tensor]) -> bool:
    if any(value.numel() != 1 for value in values):
        return False
    return abs(correlation(torch.tensor(list(map(float, values))), torch.arange(len(values)))) > _SORTED


def _require_mixed(lab: Lab, pool: Pool, name: str, values: list[Tensor]) -> None:
    labels, counts = [digest(value) for value in values], Counter(pool.digests[name])
    repeats = sum(one == other for one, other in itertools.pairwise(labels)) / (len(labels) - 1)
    chance = sum((count / len(pool)) ** 2 for count in counts.values())
    are_classes = len(counts) <= len(pool) / 4 and chance < _DOMINANT
    is_clumped = are_classes and 1 - repeats < _CLUMPED * (1 - chance)
    if not (is_clumped or _is_sorted(values)):
        return
    targets = roles_of(lab, pool.leaves[0]).targets
    if name not in targets and (targets or pool.scalars != [name]):
        return
    # A label that comes back again and again is a state in time, which a recurrent model reads in order.
    if is_clumped and len(list(itertools.groupby(labels))) <= 2 * len(set(labels)):
        raise Violation(
            f"training reads {name!r} class by class: {repeats:.0%} of the samples have the label of the one before",
            found=[f"shuffled, that would be {chance:.0%}"],
            hint="Pass shuffle=True to the training loader, or mix the stream.",
        )
    warn(f"training reads its samples in an order that follows {name!r}, the same in every epoch")


@check("dataset", per=training_only(each_dataset), when=has_training_data, real_data=True)
def shuffled(lab: Lab, subject: Subject) -> str:
    """Training data that is stored in the order of its labels is shuffled before it is batched.

    Typical cause: a `train_dataloader` without `shuffle=True`; a stream that reads one class after the other.
    Cannot see: a loader that the config does not name. Order that may be time only warns.
    """
    pool, loader = lab.pool(), lab.split(subject.dataset).loader
    if pool.length is not None and pool.length <= (lab.batch_size if loader is None else loader.batch_size or 1):
        raise NotApplicable("one batch holds all samples")
    if loader is None and not pool.is_stream:
        raise NotApplicable("the project has no loader of its own")
    ordered = pool.fields if pool.is_stream or loader is None else _fixed_order(lab, pool, loader)
    if ordered is None:
        return "the loader shuffles"
    if len(ordered) < _FEWEST_IN_ORDER:
        raise Undecided("there are too few samples to tell their order from chance")
    for name in pool.content:
        if all(name in each for each in ordered):
            _require_mixed(lab, pool, name, [each[name] for each in ordered])
    return f"the first {len(ordered)} samples of a fixed order"
