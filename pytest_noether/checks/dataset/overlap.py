"""That evaluation samples are not training samples: by what the splits say of themselves, and by their digests."""

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

from noether_base import tree
from noether_base.seeding import derive_seed
from pytest_noether.analysis import recognition
from pytest_noether.analysis.evaluation_loaders import on_every_loader
from pytest_noether.analysis.holding_out import holds_out_the_end
from pytest_noether.analysis.origins import Claim, Origins
from pytest_noether.analysis.recognition import CONFIRMING_READS, NEAR_BY_CHANCE, Comparison, Digests, identify
from pytest_noether.analysis.statistics import RICH
from pytest_noether.engine.findings import Undecided, Violation, probing, warn
from pytest_noether.engine.outline import Subject, beside_training, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.samples import Pool, describe_indices, spread
from pytest_noether.recording.values import variety

_TOLERATED_SHARE = 0.02
"""Public datasets have about this many duplicates across their splits."""
_TOLERATED_COUNT = 2
"""Splits that are cut by rounded shares may meet in a sample at each end."""
_MOST_LOOKED_UP, _MOST_CONFIRMED = 2**14, 32
"""Indices of an evaluation split, and claims about them."""
_BY_CHANCE = 1e-6
"""A probability: about that of `SIGNIFICANT` standard errors."""
_HINT = "Its metrics will flatter the model. Cut both splits from one order, without overlap."

Outcome = tuple[str | None, str | None]
"""What was compared, if that could have shown an overlap, and any doubt."""


def _agree(way: Comparison, claim: Claim, pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether the two reads of each pair are of the same sample, and not by chance."""
    # Where samples repeat, as made-up patterns do, only whole samples from a selection say enough.
    is_beyond_chance = way.is_whole and _is_selection(way.held, claim) and way.chance ** len(pairs) < _BY_CHANCE
    if way.chance and not (claim.has_one_source or is_beyond_chance):
        return False
    agreeing = [way.is_same(*pair) for pair in pairs]
    return 2 * sum(agreeing) >= len(pairs) if way.is_random and not way.chance else all(agreeing)


def _is_selection(held: Pool, claim: Claim) -> bool:
    """Whether a split takes some samples of a source that is like the training split's."""
    return claim.sources is not None and claim.may_be_of_copies and len(claim.sources[0]) != held.length


def _share_a_field(train: Pool, pairs: Sequence[tuple[Any, Any]]) -> bool:
    """Whether some field, such as the label, varies between pairs and is the same within each."""
    names = [*train.content, *train.texts]
    ours, theirs = ([identify(tree.leaves(pair[side]), names) for pair in pairs] for side in (0, 1))
    columns = (([row[name] for row in ours], [row[name] for row in theirs]) for name in names)
    return any(one == other and len(set(one)) > 1 for one, other in columns)


def _confirmation(lab: Lab, ways: Sequence[Comparison], claim: Claim) -> str | None:
    """What reading shows to be the same, as the claim says: the samples, their inputs, or nothing."""
    train, held = ways[0].train, ways[0].held
    pairs = [
        (tree.clone(lab.read(held.name, ours)), tree.clone(lab.read(train.name, theirs)))
        for ours, theirs in itertools.islice(claim.pairs.items(), CONFIRMING_READS)
    ]
    if way := next((way for way in ways if _agree(way, claim, pairs)), None):
        return way.what
    # Each split may transform the samples of one source in its own way.
    return (
        "samples" if _is_selection(held, claim) and claim.has_equal_sources and _share_a_field(train, pairs) else None
    )


def _is_doubtful(ways: Sequence[Comparison], claim: Claim) -> bool:
    """Whether an unconfirmed claim may still be true. Splits may also read different parts of the same records."""
    is_random = all(way.is_random for way in ways)
    return (claim.has_equal_sources and _is_selection(ways[0].held, claim)) or (claim.is_of_files and is_random)


def _overlap(summary: str, found: list[str], share: float) -> Violation:
    """Each step of its size is a finding, so that an accepted overlap cannot grow unseen."""
    names = ["overlap", *(f"overlap above {step}%" for step in (5, 10, 25, 50) if 100 * share > step)]
    return Violation(summary, found=found, names=names, hint=_HINT)


def _by_origins(lab: Lab, ways: Sequence[Comparison]) -> Outcome:
    """Hold the splits to what they say about themselves, which does not fade with their size."""
    train, held = ways[0].train, ways[0].held
    if train.is_stream or held.is_stream or held.length is None:
        return None, None
    indices = list(itertools.islice(spread(held.length, derive_seed(lab.seed, "origins")), _MOST_LOOKED_UP))
    origins = Origins(lab.split(train.name).dataset, lab.split(held.name).dataset, indices)
    claims = sorted((claim for claim in origins.claims if claim.pairs), key=lambda claim: -len(claim.pairs))
    doubt, shared, confirmed = None, set[int](), []
    for claim in claims[:_MOST_CONFIRMED]:
        # A list may hold the samples themselves, such as sentences, and a few of those recur by nature.
        is_natural = claim.sources is None and not claim.is_of_files
        if is_natural and len(claim.pairs) <= _TOLERATED_SHARE * len(claim.indices):
            continue
        if what := _confirmation(lab, ways, claim):
            shared |= claim.pairs.keys()
            confirmed.append((what, claim.basis))
        elif _is_doubtful(ways, claim):
            doubt = (
                f"{held.name} and {train.name} have {claim.basis}, but reading cannot confirm that the samples are the "
                f"same: {describe_indices(sorted(claim.pairs), held.name)}"
            )
    if len(shared) > _TOLERATED_COUNT:
        what, basis = confirmed[0]
        summary = f"{len(shared)} of the {len(indices)} {what} looked up in {held.name} are also in {train.name}"
        where = describe_indices(sorted(shared), held.name)
        raise _overlap(summary, [where, f"both have {basis}, and reading them confirms it"], len(shared) / len(indices))
    if shared:
        doubt = f"{describe_indices(sorted(shared), held.name)}: also in {train.name}"
    if origins.are_covered_by([claim for claim in origins.claims if not claim.pairs and _could_have_met(ways, claim)]):
        return f"{len(indices)} samples looked up by index or name, and none is in {train.name}", doubt
    return None, doubt


def _could_have_met(ways: Sequence[Comparison], claim: Claim) -> bool:
    """Whether equal samples would have had equal indices or entries. Not so in sources that are shuffled apart."""
    if claim.sources is None or claim.has_equal_sources:
        return True
    if not claim.may_be_of_copies:
        return False
    indices = itertools.islice(claim.indices.values(), CONFIRMING_READS)
    with contextlib.suppress(Undecided):
        with probing("indices that no run reads from the training split's source"):
            pairs = [(tree.clone(claim.sources[0][index]), tree.clone(claim.sources[1][index])) for index in indices]
        return any(_agree(way, claim, pairs) for way in ways)
    return False


def _by_digests(way: Comparison, train: Digests, held: Digests) -> Outcome:
    """Count the samples that both splits gave, against those that chance explains."""
    names, seen = way.names, set(train.identities(way.names))
    twins = [position for position, identity in enumerate(held.identities(names)) if identity in seen]
    firsts = (way.train.columns[name][0] for name in way.columns)
    richness = max((variety(first) for first in firsts if first.is_floating_point()), default=0)
    # Among few possible samples, finding no repeat inside a split is itself chance.
    unseen = 0 if richness > 2 else 1
    rate = max(train.repeats(names) / len(train), held.repeats(names) * len(train) / len(held) ** 2)
    expected = (rate + unseen / len(train)) * len(held)
    if rate and way.has_copies:
        twins, expected = held.telling(names, twins), 0
    chance_meetings = expected - unseen * len(held) / len(train)
    if not twins and way.is_random and way.vectors:
        twins = way.near_twins()
        expected += NEAR_BY_CHANCE * len(held) * (train.coverage or 1)
    if_all_shared = len(held) * (train.coverage or 1) * way.recognised
    if len(twins) > 3 * expected + max(_TOLERATED_COUNT + 2 * unseen, _TOLERATED_SHARE * if_all_shared):
        summary = f"{len(twins)} of the {len(held)} {way.what} read from {held.name} are also in {train.name}"
        raise _overlap(summary, [held.describe(twins)], len(twins) / len(held))
    is_beyond_chance = richness >= RICH or (not rate and (not unseen or len(train) == len(way.train)))
    is_doubtful = twins and is_beyond_chance and not way.is_random
    doubt = f"{held.describe(twins)}: also in {train.name}" if is_doubtful else None
    # Where only a part of training was read, the number of meetings scatters as a Poisson count does.
    surely_met = (
        if_all_shared if train.coverage == 1 else if_all_shared - 3 * math.sqrt(if_all_shared) - 2 * (1 + unseen)
    )
    if train.coverage is not None and surely_met > 3 * max(chance_meetings, 0):
        return f"{len(held)} samples compared with {len(train)}", doubt
    return None, doubt


def _why_undecided(ways: Sequence[Comparison], train: Digests, held: Digests) -> str:
    if not any(way.recognised for way in ways):
        return f"{train.name} gives other values on every read, so its samples cannot be recognised in {held.name}"
    if train.coverage == 1:
        return f"samples of {train.name} repeat so often that an overlap with {held.name} cannot be told from chance"
    part = f"the first {len(train)}" if train.length is None else f"{len(train)} of the {train.length}"
    return (
        f"{part} samples of {train.name} and {len(held)} of {held.name} are too few to show an overlap. "
        f"Read more with --noether-samples={4 * ways[0].train.reads}"
    )


@check("dataset", per=beside_training(each_dataset), after=["dataset::variety"], real_data=True)
@on_every_loader
def disjoint(lab: Lab, subject: Subject) -> str:
    """No more evaluation samples are also training samples than chance explains.

    It goes by what the splits say of themselves (indices into one source, lists of files), confirmed by reading, and
    by the digests of up to 16 times as many samples as the pool holds. It skips if neither could have shown an overlap.

    Typical cause: ranges that overlap; each split shuffling the source in its own way before it is cut.
    Cannot see: samples of one patient or scene on both sides; a small overlap between very large splits that say
    nothing of themselves. Shared indices or files only warn where transforms keep the reads from confirming them.
    It skips if a LightningModule cuts the end off each series itself.
    """
    train, held = lab.pool(lab.project.training_set_beside(subject.dataset)), lab.pool(subject.dataset)
    if not (ways := list(recognition.comparisons(lab, train, held))):
        raise Undecided("the splits have too little in common to recognise a sample by")
    try:
        found = [_by_origins(lab, ways)]
        for way in sorted(ways, key=lambda way: not way.is_random):  # the cheapest first
            pooled = recognition.of_pool(lab, train), recognition.of_pool(lab, held)
            read = pooled if way.is_random else recognition.read_further(lab, train, held)
            found.append(_by_digests(way, *read))
    except Violation:
        if lab.outline.has_datamodule and holds_out_the_end(lab, held.name):
            raise Undecided("the splits share their samples, of which only validation reads the end") from None
        raise
    if doubts := [doubt for _, doubt in found if doubt]:
        warn(doubts[0])
    if not any(seen for seen, _ in found):
        raise Undecided(_why_undecided(ways, *read))
    return "; ".join(dict.fromkeys(seen for seen, _ in found if seen))
