"""How the splits relate to each other, and the order in which training reads its own."""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from noether.adapters.loaders import real_loader
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_dataset, held_back_only, training_only
from pytest_noether.probes import reads
from pytest_noether.probes.passes import stated_roles
from pytest_noether.probes.pool import Pool
from pytest_noether.probes.statistics import correlation, pooled
from pytest_noether.probes.values import numeric, variety
from pytest_noether.registry import check

_ORDER_SAMPLES = 256


def _identities(pool: Pool, names: Sequence[str]) -> list[tuple[bytes, ...]]:
    return list(zip(*(pool.digests[name] for name in names), strict=True))


def _repeat_rate(pool: Pool, identities: list[tuple[bytes, ...]]) -> float:
    """How often a sample equals another by chance. The copies that a wrapper makes of one index do not count."""
    own = [int(each["index"]) if "index" in each and each["index"].ndim == 0 else None for each in pool.fields]
    originals = [
        identity
        for identity, _ in {(i, p if n is None else n) for p, (i, n) in enumerate(zip(identities, own, strict=True))}
    ]
    return sum(count for count in Counter(originals).values() if count > 1) / len(originals)


def _near_twins(train: Pool, held: Pool, name: str) -> list[int]:
    """The held-back samples that are far nearer to a training sample than any two samples of a split are."""
    if len({value.shape for value in train.columns[name] + held.columns[name]}) > 1 or len(held) < 8:
        return []
    known, other = (
        torch.stack([v.flatten()[:2048] for v in p.columns[name]]).float().nan_to_num() for p in (train, held)
    )
    usual = min(torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1).quantile(0.1) for rows in (known, other))
    return (torch.cdist(other, known).amin(1) < 0.4 * usual).nonzero().flatten().tolist() if known.shape[1] >= 8 else []


@check("dataset", per=held_back_only(each_dataset), real_data=True)
def disjoint(lab: Lab, subject: Subject) -> str:
    """No more evaluation samples are also training samples than chance explains.

    Typical cause: ranges that overlap; each split shuffling the source in its own way before it is cut.
    Cannot see: overlap outside the pools, or samples of one patient or scene on both sides.
    """
    train, held = lab.pool(), lab.pool(subject.dataset)
    shared = [name for name in train.columns if name in held.columns]
    inputs = stated_roles(lab, shared).inputs
    if not shared:
        raise NotApplicable("the splits have no numeric field in common")
    for names, what in ((shared, "samples"), (inputs, "inputs")) if inputs else ((shared, "samples"),):
        known, other = _identities(train, names), _identities(held, names)
        seen = set(known)
        twins = [position for position, identity in enumerate(other) if identity in seen]
        chance = max(_repeat_rate(train, known), min(1.0, _repeat_rate(held, other) * len(train) / len(held)))
        expected = chance * len(held)
        if not twins and reads.is_random(lab, lab.training_set):
            twins = _near_twins(train, held, max(names, key=lambda name: train.columns[name][0].numel()))
        is_rich = any(
            train.columns[name][0].is_floating_point() and variety(train.columns[name][0]) > 1 for name in names
        )
        if len(twins) > 3 * expected + max(2 if is_rich else 4, 0.02 * len(held)):
            raise Violation(
                f"{len(twins)} of the {len(held)} {what} read from {held.name} are also in {train.name}",
                found=[held.describe(twins)],
                hint="Its metrics will flatter the model. Cut both splits from one order, without overlap.",
            )
        if twins and not expected:
            warn(f"{held.describe(twins)}: also in {train.name}")
    return f"{len(held)} samples compared with {len(train)}"


def require_same_scale(
    train: Mapping[str, list[Tensor]], held: Mapping[str, list[Tensor]], name: str, targets: list[str]
) -> None:
    """Compares robust and plain measures, and trusts a difference only if both show it."""
    for field in sorted(train.keys() & held.keys()):
        if not (train[field][0].is_floating_point() or held[field][0].is_floating_point()) or len(held[field]) < 8:
            continue
        ours, theirs = pooled(train[field]), pooled(held[field])
        if min(len(ours), len(theirs)) < 16 or variety(ours) < 3 or variety(theirs) < 3:
            continue
        levels = torch.tensor([0.1, 0.5, 0.9], dtype=torch.float64)
        (low, middle, high), (their_low, their_middle, their_high) = ours.quantile(levels), theirs.quantile(levels)
        ratios = [theirs.std() / ours.std()] + ([(their_high - their_low) / (high - low)] if high > low else [])
        factor = min(max(float(ratio), 1 / max(float(ratio), 1e-30)) for ratio in ratios)
        shift = float(min(abs(theirs.mean() - ours.mean()), abs(their_middle - middle) + ours.std() / 2) / ours.std())
        summary = (
            f"{field!r} has mean {theirs.mean():.3g} and deviation {theirs.std():.3g} in {name}, "
            f"but {ours.mean():.3g} and {ours.std():.3g} in the training set"
        )
        # Data drawn from a later time or another site drifts, and targets may extrapolate on purpose.
        is_gross = factor > 8 or shift > 8
        is_large = factor > 3 or shift > 4 or (factor > 1.8 and shift > 0.9)
        if is_gross or (is_large and field not in targets and train[field][0].numel() > 1):
            raise Violation(summary, hint="One of the splits may miss a scaling or a normalisation.")
        if factor > 1.8 or shift > 1.5:
            warn(summary)


@check(
    "dataset",
    per=held_back_only(each_dataset),
    after=["normalizer::same_in_splits", "normalizer::applied"],
    real_data=True,
)
def same_scale(lab: Lab, subject: Subject) -> None:
    """Evaluation data is on the scale of the training data.

    Typical cause: only the training transform divides by 255 or normalises.
    Cannot see: a difference in one channel of many. A moderate shift may be real, and only warns.
    """
    train = lab.pool().columns
    require_same_scale(train, lab.pool(subject.dataset).columns, subject.dataset, stated_roles(lab, train).targets)


@check("dataset", per=training_only(each_dataset), real_data=True)
def shuffled(lab: Lab, subject: Subject) -> str:
    """Training data that is stored in the order of its labels is shuffled before it is batched.

    Typical cause: a `train_dataloader` without `shuffle=True`; a stream that reads one class after the other.
    Cannot see: a loader that the config does not name. Order in a continuous target may be time, and only warns.
    """
    pool, loader = lab.pool(), real_loader(lab.dataset(subject.dataset))
    if pool.is_stream:
        ordered = pool.fields
    elif loader is None or isinstance(loader.sampler, torch.utils.data.RandomSampler):
        return "the loader shuffles"
    else:
        batches = loader.batch_sampler or ()
        order, again = (list(itertools.islice(itertools.chain.from_iterable(batches), _ORDER_SAMPLES)) for _ in "12")
        if order != again:
            return "the loader shuffles"
        read = dict(zip(pool.indices, pool.fields, strict=True))
        ordered = [read.get(index) or numeric(lab.read(subject.dataset, index)) for index in order]
    scalars = [name for name, column in pool.columns.items() if column[0].numel() == 1]
    targets = stated_roles(lab, pool.columns).targets
    for name in (name for name in scalars if len(ordered) >= 32 and (name in targets or not targets)):
        values = torch.stack([each[name].reshape(()) for each in ordered]).double()
        shares = torch.stack(pool.columns[name]).unique(return_counts=True)[1] / len(pool)
        chance, repeats = float(shares.square().sum()), float((values[1:] == values[:-1]).double().mean())
        if chance < 0.8 and 1 - repeats < 0.25 * (1 - chance) and len(shares) <= len(pool) / 4:
            raise Violation(
                f"training reads {name!r} class by class: {repeats:.0%} of the samples have the label of the one before",
                found=[f"shuffled, that would be {chance:.0%}"],
                hint="Pass shuffle=True to the training loader, or mix the stream.",
            )
        if abs(correlation(values, torch.arange(len(values)))) > 0.9:
            warn(f"training reads its samples sorted by {name!r}, in the same order in every epoch")
    return "the order is fixed, and unrelated to the labels"
