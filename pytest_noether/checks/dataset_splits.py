"""How the splits relate to each other, and the order in which training reads its own."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler

from noether.adapters.loaders import real_loader
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_dataset, held_back_only, training_only
from pytest_noether.probes import reads
from pytest_noether.probes.passes import stated_roles
from pytest_noether.probes.pool import Pool
from pytest_noether.probes.roles import roles_of
from pytest_noether.probes.scales import Columns, require_same_scale
from pytest_noether.probes.statistics import are_measurements, correlation, some_values
from pytest_noether.probes.values import Fields, digest, numeric, variety
from pytest_noether.registry import check

_TOLERATED_SHARE = 0.02
"""Public data sets have about this many duplicates across their splits."""
_NEAR, _NEAR_BY_CHANCE = 0.4, 0.05
"""A twin is within this share of the distance between close neighbours, as some are by chance on a curve."""
_FEWEST_FEATURES, _MOST_FEATURES = 8, 256
_SAME_INDICES = 16
_RICH = 16
"""A sample with this many different measurements does not repeat by chance."""
_FEWEST_IN_ORDER, _MOST_IN_ORDER = 32, 256
_SORTED, _DOMINANT = 0.9, 0.8
"""A correlation with the position; the chance of a repeat where one class is nearly all there is."""
_CLUMPED = 0.25
"""Labels are clumped if they change this much less often than shuffled ones would."""


def _repeats(pool: Pool, names: Sequence[str]) -> float:
    """How many samples equal another. The copies that a wrapper makes of one index do not count."""
    identities = pool.identities(names)
    counts = Counter(identities[position] for position in pool.originals)
    return sum(count for count in counts.values() if count > 1) * len(pool) / len(pool.originals)


def _are_copies(pool: Pool, names: Sequence[str]) -> bool:
    """Whether repeats were made on purpose, as by oversampling: many samples occur once, and no measurement recurs."""
    identities = pool.identities(names)
    counts, positions = Counter(identities), {identity: at for at, identity in enumerate(identities)}.values()
    if sum(count == 1 for count in counts.values()) < len(counts) / 2 or len(counts) < _RICH:
        return False
    columns = [pool.columns[name] for name in names if name in pool.columns]
    return any(are_measurements([column[at] for at in positions]) for column in columns)


def _telling(pool: Pool, names: Sequence[str], positions: list[int]) -> list[int]:
    """One of each different sample, without plain states such as all zeros, which recur even among measurements."""
    identities, columns = pool.identities(names), [pool.columns[name] for name in names if name in pool.columns]
    distinct = {identities[position]: position for position in positions}.values()
    return [position for position in distinct if any(variety(column[position]) > 2 for column in columns)]


def _near_twins(train: Pool, held: Pool, name: str) -> list[int]:
    """The held-back samples that are far nearer to a training sample than any two samples of a split are."""
    is_comparable = len({value.shape for value in train.columns[name] + held.columns[name]}) == 1
    if not is_comparable or min(len(train), len(held), train.columns[name][0].numel()) < _FEWEST_FEATURES:
        return []
    rows = (np.stack([some_values(value, _MOST_FEATURES) for value in pool.columns[name]]) for pool in (train, held))
    known, other = (torch.from_numpy(each).double().nan_to_num(0, 0, 0) for each in rows)
    usual = min(torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1).quantile(0.1) for rows in (known, other))
    return (torch.cdist(other, known).amin(1) < _NEAR * usual).nonzero().flatten().tolist()


def _comparisons(lab: Lab, train: Pool, held: Pool) -> Iterator[tuple[str, list[str]]]:
    """The sets of fields by which a sample may be recognised. Names and numbers may differ for one and the same."""
    numbers = [name for name in train.columns if name in held.columns and name not in train.counters | held.counters]
    texts = [name for name in train.texts if name in held.texts]
    inputs = stated_roles(lab, train.leaves[0]).inputs
    is_all_seen = not (train.has_unseen_parts or held.has_unseen_parts)
    if numbers and (train.largest > 1 or (is_all_seen and not texts)):
        yield "samples", numbers
    if texts and is_all_seen:
        yield "samples", numbers + texts
    if inputs and set(inputs) <= set(numbers):
        yield "inputs", inputs


def _same_at_same_index(lab: Lab, train: Pool, held: Pool, names: Sequence[str]) -> list[int]:
    """Splits made from the same seeds or the same start agree index by index, which two sparse pools would miss."""
    if train.is_complete or train.is_stream or train.length is None or not set(names) <= held.columns.keys():
        return []
    positions = [at for at, index in enumerate(held.indices) if index < train.length][:_SAME_INDICES]
    twins = []
    for position in positions:
        fields = numeric(lab.read(train.name, held.indices[position]))
        if not all(name in fields and digest(fields[name]) == held.digests[name][position] for name in names):
            return []
        twins.append(position)
    return twins


def _require_few_twins(lab: Lab, train: Pool, held: Pool, what: str, names: list[str]) -> None:
    seen = set(train.identities(names))
    twins = [position for position, identity in enumerate(held.identities(names)) if identity in seen]
    floats = [
        train.columns[name][0] for name in names if name in train.columns and train.columns[name][0].is_floating_point()
    ]
    richness = max(map(variety, floats), default=0)
    # Among few possible samples, finding no repeat inside a split is itself chance.
    unseen = 0 if richness > 2 else 1
    rate = max(_repeats(train, names) / len(train), _repeats(held, names) * len(train) / len(held) ** 2)
    expected = (rate + unseen / len(train)) * len(held)
    if rate and _are_copies(train, names):
        twins, expected = _telling(held, names, twins), 0
    if not rate:
        twins = sorted({*twins, *_same_at_same_index(lab, train, held, names)})
    if not twins and reads.is_random(lab, train.name) and set(names) <= train.columns.keys():
        twins = _near_twins(train, held, max(names, key=lambda name: train.columns[name][0].numel()))
        expected += _NEAR_BY_CHANCE * len(held)
    coverage = len(train) / (train.length or len(train))
    if len(twins) > 3 * expected + max(2 + 2 * unseen, _TOLERATED_SHARE * len(held) * coverage):
        raise Violation(
            f"{len(twins)} of the {len(held)} {what} read from {held.name} are also in {train.name}",
            found=[held.describe(twins)],
            hint="Its metrics will flatter the model. Cut both splits from one order, without overlap.",
        )
    if twins and (not rate or richness >= _RICH) and not reads.is_random(lab, train.name):
        warn(f"{held.describe(twins)}: also in {train.name}")


@check("dataset", per=held_back_only(each_dataset), real_data=True)
def disjoint(lab: Lab, subject: Subject) -> str:
    """No more evaluation samples are also training samples than chance explains.

    Typical cause: ranges that overlap; each split shuffling the source in its own way before it is cut.
    Cannot see: overlap outside the pools, or samples of one patient or scene on both sides.
    """
    train, held = lab.pool(), lab.pool(subject.dataset)
    comparisons = list(_comparisons(lab, train, held))
    if not comparisons:
        raise NotApplicable("the splits have too little in common to recognise a sample by")
    for what, names in comparisons:
        _require_few_twins(lab, train, held, what, names)
    return f"{len(held)} samples compared with {len(train)}"


def _by_index(pool: Pool) -> Columns:
    order = sorted(range(len(pool)), key=pool.indices.__getitem__)
    return {name: [column[position] for position in order] for name, column in pool.columns.items()}


@check(
    "dataset",
    per=held_back_only(each_dataset),
    after=["normalizer::same_in_splits", "normalizer::applied", "dataset::not_augmented", "dataset::fill_values"],
    real_data=True,
)
def same_scale(lab: Lab, subject: Subject) -> None:
    """Evaluation data is on the scale of the training data.

    Typical cause: only the training transform divides by 255 or normalises.
    Cannot see: a difference in one channel of many. A moderate shift, a drift in time and outliers only warn.
    """
    train, held = lab.pool(), lab.pool(subject.dataset)
    require_same_scale(
        _by_index(train), _by_index(held), held.name, lambda name: name in roles_of(lab, train.leaves[0]).targets
    )


@check("dataset", per=held_back_only(each_dataset), real_data=True)
def all_evaluated(lab: Lab, subject: Subject) -> None:
    """The loader of an evaluation split does not drop its short last batch.

    Typical cause: `drop_last=True` in arguments that it shares with the training loader.
    Cannot see: samplers that leave samples out. Without targets the loss may need full batches, so it only warns.
    """
    pool, loader = lab.pool(subject.dataset), real_loader(lab.dataset(subject.dataset))
    if loader is None or not (loader.drop_last and loader.batch_size and pool.length):
        return
    if dropped := pool.length % loader.batch_size:
        summary = f"the loader of {pool.name} drops {dropped} of its {pool.length} samples, which no metric then counts"
        if roles_of(lab, pool.leaves[0]).targets:
            raise Violation(summary, hint="Pass drop_last=True to the training loader only.")
        warn(summary)


def _fixed_order(lab: Lab, pool: Pool, loader: DataLoader[object]) -> list[Fields] | None:
    """The first samples that a loader reads, if they are the same in every epoch."""
    if isinstance(loader.sampler, RandomSampler):
        return None
    epochs = (itertools.chain.from_iterable(loader.batch_sampler or ()) for _ in range(2))
    order, again = (list(itertools.islice(epoch, _MOST_IN_ORDER)) for epoch in epochs)
    if order != again:
        return None
    read = dict(zip(pool.indices, pool.fields, strict=True))
    # Only the labels count, and whole samples may be large.
    samples = (read.get(index) or numeric(lab.read(pool.name, index)) for index in order)
    return [{name: value for name, value in each.items() if value.ndim <= 1} for each in samples]


def _is_clumped(labels: Sequence[Hashable], all_labels: Sequence[Hashable]) -> tuple[bool, float, float]:
    """Also gives the share of labels that equal the one before, as read and if shuffled."""
    counts = Counter(all_labels)
    chance = sum((count / len(all_labels)) ** 2 for count in counts.values())
    repeats = sum(one == other for one, other in itertools.pairwise(labels)) / (len(labels) - 1)
    are_classes = len(counts) <= len(all_labels) / 4 and chance < _DOMINANT
    return are_classes and 1 - repeats < _CLUMPED * (1 - chance), repeats, chance


def _is_sorted(values: list[torch.Tensor]) -> bool:
    if any(value.numel() != 1 for value in values):
        return False
    return abs(correlation(torch.tensor(list(map(float, values))), torch.arange(len(values)))) > _SORTED


def _require_mixed(lab: Lab, pool: Pool, name: str, values: list[torch.Tensor]) -> None:
    labels = [digest(value) for value in values]
    is_clumped, repeats, chance = _is_clumped(labels, pool.digests[name])
    if not (is_clumped or _is_sorted(values)):
        return
    targets = roles_of(lab, pool.leaves[0]).targets
    scalars = [key for key, column in pool.columns.items() if column[0].numel() == 1 and key not in pool.counters]
    if name not in targets and (targets or scalars != [name]):
        return
    # A label that comes back again and again is a state in time, which a recurrent model reads in order.
    if is_clumped and len(list(itertools.groupby(labels))) <= 2 * len(set(labels)):
        raise Violation(
            f"training reads {name!r} class by class: {repeats:.0%} of the samples have the label of the one before",
            found=[f"shuffled, that would be {chance:.0%}"],
            hint="Pass shuffle=True to the training loader, or mix the stream.",
        )
    warn(f"training reads its samples in an order that follows {name!r}, the same in every epoch")


@check("dataset", per=training_only(each_dataset), real_data=True)
def shuffled(lab: Lab, subject: Subject) -> str:
    """Training data that is stored in the order of its labels is shuffled before it is batched.

    Typical cause: a `train_dataloader` without `shuffle=True`; a stream that reads one class after the other.
    Cannot see: a loader that the config does not name. Order that may be time only warns.
    """
    pool, loader = lab.pool(), real_loader(lab.dataset(subject.dataset))
    if pool.length is not None and pool.length <= (lab.batch_size if loader is None else loader.batch_size or 1):
        return "one batch holds all samples"
    ordered = pool.fields if pool.is_stream else None if loader is None else _fixed_order(lab, pool, loader)
    if ordered is None:
        return "the loader shuffles"
    if len(ordered) < _FEWEST_IN_ORDER:
        raise NotApplicable("there are too few samples to tell their order from chance")
    for name in pool.columns:
        if name not in pool.counters and all(name in each for each in ordered):
            _require_mixed(lab, pool, name, [each[name] for each in ordered])
    return "the order is fixed"
