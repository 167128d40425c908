"""The ways to recognise one sample in two splits, and the digests of many more samples than a pool holds."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from noether_base import tree
from pytest_noether.analysis import reads
from pytest_noether.analysis.augmentation import is_cropped, is_mirrored_or_shifted
from pytest_noether.analysis.statistics import RICH, are_measurements, features
from pytest_noether.engine.guards import restart_timer
from pytest_noether.lab import Lab
from pytest_noether.recording.paging import scanning
from pytest_noether.recording.passes import stated_roles
from pytest_noether.recording.samples import Pool, describe_indices, is_text, original_index
from pytest_noether.recording.values import as_array, as_tensor, changed, digest, variety

_NEAR, NEAR_BY_CHANCE = 0.4, 0.05
"""A twin is within this share of the distance between close neighbours, as some are by chance on a curve."""
_FEWEST_FEATURES = 8
"""With fewer values or samples, near neighbours are chance."""
CONFIRMING_READS = 16
"""So many pairs of samples are read to confirm a claim."""
_TIMES_THE_POOL, _MOST_BYTES = 16, 2**30
"""Limits on effort."""
_MEETINGS = 500
"""How many samples the two readings would have in common if one split were a part of the other. An overlap of a few
percent is then still seen a few dozen times."""
_PLAIN, _GLANCE = 2, 8
"""The most different values in a plain state, such as all zeros or a mask. Most others show more in their first few."""


class Digests:
    """What identifies each sample that was read, in a few dozen bytes for each field."""

    def __init__(self, pool: Pool, *, is_empty: bool = False) -> None:
        self.name, self.length, self.reads = pool.name, pool.length, 0 if is_empty else pool.reads
        self.indices: list[int] = []
        self._names = [*pool.columns, *pool.texts]
        self._rows: list[dict[str, Hashable]] = []
        self._varied: list[set[str]] = []
        self._originals: dict[int, int] = {}
        for index, leaves in () if is_empty else zip(pool.indices, scanning(pool.leaves), strict=True):
            self.add(index, leaves)

    def __len__(self) -> int:
        return len(self.indices)

    def add(self, index: int, leaves: Mapping[str, Any]) -> None:
        self._originals[original_index(leaves, len(self))] = len(self)
        self.indices.append(index)
        self._rows.append(identify(leaves, self._names))
        self._varied.append({name for name in self._names if _is_varied(leaves.get(name))})

    @property
    def coverage(self) -> float | None:
        """The share of the split that was read. `None` for a stream that did not end."""
        return None if self.length is None else self.reads / self.length

    def identities(self, names: Sequence[str]) -> list[Hashable]:
        """For each sample, a value that is equal for samples that agree in these fields."""
        return [tuple(row[name] for name in names) for row in self._rows]

    def repeats(self, names: Sequence[str]) -> float:
        """How many samples equal another. The copies that a wrapper makes of one index do not count."""
        identities = self.identities(names)
        counts = Counter(identities[position] for position in self._originals.values())
        return sum(count for count in counts.values() if count > 1) * len(self) / len(self._originals)

    def telling(self, names: Sequence[str], positions: Iterable[int]) -> list[int]:
        """One of each different sample, without plain states, which recur even among measurements."""
        identities = self.identities(names)
        distinct = {identities[position]: position for position in positions}.values()
        return [position for position in distinct if not self._varied[position].isdisjoint(names)]

    def describe(self, positions: Iterable[int]) -> str:
        return describe_indices([self.indices[position] for position in positions], self.name)


def identify(leaves: Mapping[str, Any], names: Collection[str]) -> dict[str, Hashable]:
    """The digest of each named field. One that is missing, or neither numbers nor text, equals no other."""

    def identity(leaf: Any) -> Hashable:
        tensor = as_tensor(leaf)
        return digest(tensor) if tensor is not None else hash(repr(leaf)) if is_text(leaf) else object()

    return {name: identity(leaves.get(name)) for name in names}


def _is_varied(leaf: Any) -> bool:
    tensor = as_tensor(leaf)
    if tensor is None or tensor.numel() <= _PLAIN:
        return False
    return len(set(as_array(tensor).flat[:_GLANCE].tolist())) > _PLAIN or variety(tensor) > _PLAIN


def of_pool(lab: Lab, pool: Pool) -> Digests:
    return lab.once(("digests", pool.name), lambda: Digests(pool))


def _affordable(lab: Lab, pool: Pool) -> int:
    """A stated number of samples lifts the limit on size, as it does for the pool."""
    size = sum(value.nbytes for fields in pool.fields for value in fields.values())
    times = _TIMES_THE_POOL if lab.settings.samples else min(_TIMES_THE_POOL, _MOST_BYTES / max(size, 1))
    count = pool.reads if pool.ran_out_of_time else int(max(times, 1) * pool.reads)
    return min(count, pool.length or count)


def read_further(lab: Lab, train: Pool, held: Pool) -> tuple[Digests, Digests]:
    """The digests of as few samples of both splits as show a small overlap, or else of as many as are affordable."""
    ours, theirs = _affordable(lab, train), _affordable(lab, held)
    if train.length is not None:
        pairs = _MEETINGS * train.length
        ours = min(ours, max(math.isqrt(pairs), pairs // theirs))
        theirs = min(theirs, pairs // ours)
    return _extended(lab, train, ours), _extended(lab, held, theirs)


def _extended(lab: Lab, pool: Pool, count: int) -> Digests:
    def read() -> Digests:
        found = Digests(pool, is_empty=pool.is_stream)  # another pass over a stream may have another order
        for index, sample in itertools.islice(pool.read_from(found.reads), count - found.reads):
            found.reads += 1
            if sample is not None:
                found.add(index, tree.leaves(sample))
            if found.reads % pool.reads == 0:
                restart_timer()
        if found.reads < count:
            found.length = found.reads
        return found

    return of_pool(lab, pool) if count <= pool.reads else lab.once(("digests", pool.name, count), read)


@dataclass
class Comparison:
    """Two splits, and the fields by which a sample is recognised."""

    lab: Lab
    train: Pool
    held: Pool
    what: str
    names: list[str]

    @cached_property
    def is_random(self) -> bool:
        """Whether training gives other values in these fields on every read, so that no digest of them recurs."""
        redraws = [] if self.train.is_stream else reads.reading(self.lab, self.train.name).redraws
        return any(name in changed(first, other) for _, first, other in redraws for name in self.names)

    @cached_property
    def chance(self) -> float:
        """How often two training samples are equal."""
        identities = self.train.identities(self.names)
        counts = Counter(identities[position] for position in self.train.originals)
        return sum(count * (count - 1) for count in counts.values()) / max(counts.total() * (counts.total() - 1), 1)

    @cached_property
    def columns(self) -> list[str]:
        return [name for name in self.names if name in self.train.columns]

    @property
    def is_whole(self) -> bool:
        """Whether the fields are all that a sample has."""
        content = {*self.train.content, *self.train.texts}
        return content <= set(self.names) and not self.train.has_unseen_parts

    @cached_property
    def recognised(self) -> float:
        """The share of training samples that are recognised when they are read again."""
        if not self.is_random:
            return 1.0
        firsts = list(zip(self.train.samples, self.train.indices, strict=True))[:CONFIRMING_READS]
        pairs = ((sample, self.lab.read(self.train.name, index)) for sample, index in firsts)
        return sum(self.is_same(*pair, mirrored=False) for pair in pairs) / len(firsts)

    @cached_property
    def largest(self) -> str:
        return max(self.columns, key=lambda name: self.train.columns[name][0].numel())

    @cached_property
    def vectors(self) -> tuple[torch.Tensor, torch.Tensor, float] | None:
        """Some values of each sample in both pools, and the distance within which two samples are twins."""
        if self.columns != self.names:
            return None
        columns = [pool.columns[self.largest] for pool in (self.train, self.held)]
        is_comparable = len({value.shape for column in columns for value in column}) == 1
        if not is_comparable or min(*map(len, columns), columns[0][0].numel()) < _FEWEST_FEATURES:
            return None
        known, other = map(features, columns)
        usual = min(torch.cdist(rows, rows).fill_diagonal_(torch.inf).amin(1).quantile(0.1) for rows in (known, other))
        return known, other, _NEAR * float(usual)

    def near_twins(self) -> list[int]:
        """The evaluation samples that are far nearer to a training sample than any two samples of a split are."""
        assert self.vectors is not None
        known, other, near = self.vectors
        return (torch.cdist(other, known).amin(1) < near).nonzero().flatten().tolist()

    def is_same(self, held: Any, train: Any, *, mirrored: bool = True) -> bool:
        """Whether two reads are of one sample, which training may have augmented."""
        leaves = [tree.leaves(sample) for sample in (held, train)]
        if identify(leaves[0], self.names) == identify(leaves[1], self.names):
            return True
        if not (self.is_random and self.columns):
            return False
        one, other = (as_tensor(each.get(self.largest)) for each in leaves)
        if one is None or other is None:
            return False
        if mirrored and is_cropped(one, other):
            return True
        if one.shape != other.shape:
            return False
        is_near = self.vectors is not None and float(torch.dist(*features([one, other]))) < self.vectors[2]
        return is_near or (mirrored and variety(one) >= RICH and is_mirrored_or_shifted(one, other))

    @cached_property
    def has_copies(self) -> bool:
        """Whether repeats are made on purpose, as by oversampling: many samples occur once, no measurement recurs."""
        identities = self.train.identities(self.names)
        counts, positions = Counter(identities), {identity: at for at, identity in enumerate(identities)}.values()
        if sum(count == 1 for count in counts.values()) < len(counts) / 2 or not RICH <= len(counts) < len(identities):
            return False
        return any(are_measurements([self.train.columns[name][at] for at in positions]) for name in self.columns)


def comparisons(lab: Lab, train: Pool, held: Pool) -> Iterator[Comparison]:
    """Names and numbers may differ for one and the same sample, so there are several ways to recognise it."""
    numbers = [name for name in train.content if name in held.content]
    texts = [name for name in train.texts if name in held.texts]
    inputs = stated_roles(lab, train.leaves[0]).inputs
    is_all_seen = not (train.has_unseen_parts or held.has_unseen_parts)
    if numbers and (train.largest > 1 or (is_all_seen and not texts)):
        yield Comparison(lab, train, held, "samples", numbers)
    if texts and is_all_seen:
        yield Comparison(lab, train, held, "samples", numbers + texts)
    if inputs and set(inputs) <= set(numbers):
        yield Comparison(lab, train, held, "inputs", inputs)
