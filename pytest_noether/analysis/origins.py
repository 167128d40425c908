"""Where two splits say that their samples come from: indices into a source, or entries of a list such as of files.

Nothing here reads a sample, so all that it finds is a claim for the caller to confirm.
"""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from noether_base.progress import length_of
from pytest_noether.analysis.statistics import RICH, scattered
from pytest_noether.recording.values import as_tensor, digest

_SEQUENCES = (list, tuple, range, np.ndarray, Tensor)
_MOST_COPIES = 16
"""Pairs of sources that may be copies of each other. Shards of one length would otherwise pair up in their squares."""
_DEEPEST = 32
"""Wrappers around a source. It ends the descent where two datasets hold each other."""


@dataclass(eq=False)
class Claim:
    """That samples of an evaluation split are training samples. It may also say that none of them is."""

    basis: str
    """What says so, in words."""
    sources: tuple[Any, Any] | None = None
    """The evaluation split's and the training split's, if it rests on indices into them."""
    indices: dict[int, int] = field(default_factory=dict)
    """For each index of the evaluation split that it speaks of, the index into its source."""
    pairs: dict[int, int] = field(default_factory=dict)
    """For each of those that it says are shared, the index in the training split."""
    is_of_names: bool = False
    """Whether it rests on names, which unlike numbers mean the same in every list."""
    is_of_files: bool = False

    @property
    def has_one_source(self) -> bool:
        return self.sources is not None and self.sources[0] is self.sources[1]

    @property
    def may_be_of_copies(self) -> bool:
        return self.sources is not None and _outline(self.sources[0]) == _outline(self.sources[1])

    @property
    def has_equal_sources(self) -> bool:
        """Whether its sources are one, or have the same settings and store the same. Their transforms may differ."""
        if self.sources is None or self.has_one_source or not self.may_be_of_copies:
            return self.has_one_source
        indices = list(itertools.islice(self.indices.values(), RICH))
        ours, theirs = (
            {name: [_record(stored[index]) for index in indices] for name, stored in _stored(source).items()}
            for source in self.sources
        )
        is_telling = any(len(set(records)) == len(records) > 1 for records in ours.values())
        return is_telling and ours == theirs and _settings(self.sources[0]) == _settings(self.sources[1])


def _settings(source: Any) -> dict[str, Any]:
    own = _attributes(source)
    values = {**own, **_attributes(own.get("config"))}
    return {name: x for name, x in values.items() if isinstance(x, str | PurePath | int | float)}


def _record(value: Any) -> Hashable:
    tensor = as_tensor(value)
    return _entry(value) if tensor is None else digest(tensor)


def _outline(source: Any) -> tuple[type, int]:
    return type(source), len(source)


def _attributes(owner: Any) -> Mapping[str, Any]:
    return getattr(owner, "__dict__", {})


def _is_indexed(value: Any) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, Mapping | str)


def _is_cycle(indices: Any, period: int) -> bool:
    """Whether these indices go through all samples in order, several times, and so need not be searched."""
    places = scattered(len(indices), RICH).tolist()
    return len(indices) > period and all(indices[place] == place % period for place in places)


def _wrapped(dataset: Any) -> tuple[Any, Any] | None:
    """The dataset inside a wrapper, and the indices that it takes from it, which are `None` for all."""
    own = _attributes(dataset)
    # Noether's wrappers forward attributes. Neither they nor a plain dataset inside them need be a `Dataset`.
    is_wrapper = ("indices" in own or hasattr(type(dataset), "__getattr__")) and _is_indexed(own.get("dataset"))
    inner: list[Any] = [own["dataset"]] if is_wrapper else [x for x in own.values() if isinstance(x, Dataset)]
    if len(inner) != 1 or isinstance(inner[0], IterableDataset) or not length_of(inner[0]):
        return None
    indices: Any = own.get("indices")
    if _is_indexed(indices) and length_of(indices) == len(dataset) > 0 and _is_integer(indices[0]):
        return inner[0], None if _is_cycle(indices, len(inner[0])) else indices
    return (inner[0], None) if indices is None and len(inner[0]) == len(dataset) else None


def _is_integer(value: Any) -> bool:
    if isinstance(value, Tensor):
        value = value.item() if value.ndim == 0 else None
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def _parts(dataset: Any) -> list[tuple[Any, int]]:
    """The datasets that a `ConcatDataset` joins, each with its first index."""
    is_joined = isinstance(dataset, ConcatDataset) and len(dataset) == dataset.cumulative_sizes[-1]
    return list(zip(dataset.datasets, [0, *dataset.cumulative_sizes], strict=False)) if is_joined else []


def _traced(dataset: Any, indices: dict[int, int], depth: int = 0) -> Iterator[tuple[Any, dict[int, int]]]:
    """Each source beneath a dataset, with those values of `indices` that lead to it, as indices of its own."""
    if parts := _parts(dataset):
        shares = defaultdict[int, dict[int, int]](dict)
        numbers = np.searchsorted(dataset.cumulative_sizes, list(indices.values()), side="right").tolist()
        for (key, index), number in zip(indices.items(), numbers, strict=True):
            shares[number][key] = index - parts[number][1]
        for number, share in shares.items():
            yield from _traced(parts[number][0], share, depth + 1)
    elif depth < _DEEPEST and (wrapped := _wrapped(dataset)):
        inner, taken = wrapped
        length = len(inner)
        moved = {key: int(index if taken is None else taken[index]) % length for key, index in indices.items()}
        yield from _traced(inner, moved, depth + 1)
    else:
        yield dataset, indices


def sources_of(dataset: Any) -> list[Any]:
    """The datasets beneath all wrappers that hold its first sample."""
    return [source for source, _ in _traced(dataset, {0: 0})] if length_of(dataset) else [dataset]


def _located(dataset: Any, look_up: Callable[[Any], dict[Any, int]], depth: int = 0) -> dict[Any, int]:
    """What `look_up` finds in the sources beneath a dataset, as its own indices and without what it leaves out."""
    if parts := _parts(dataset):
        found = ((_located(part, look_up, depth + 1), start) for part, start in parts)
        return {key: start + index for indices, start in found for key, index in indices.items()}
    if depth >= _DEEPEST or not (wrapped := _wrapped(dataset)):
        return look_up(dataset)
    inner, taken = wrapped
    indices = _located(inner, look_up, depth + 1)
    if taken is None or not indices:
        return indices
    length = len(inner)
    places = _places(taken, {index - back for index in indices.values() for back in (0, length)})
    places = {index % length: place for index, place in places.items()}
    return {key: places[index] for key, index in indices.items() if index in places}


def _entry(value: Any) -> Hashable:
    """What identifies a sample in a list: a name, a number, or the name that a record such as `(path, label)` has."""
    if isinstance(value, list | tuple | dict):
        parts = value.values() if isinstance(value, dict) else value
        value = next((part for part in parts if isinstance(part, str | PurePath)), None)
    return str(value) if isinstance(value, str | PurePath) else int(value) if _is_integer(value) else None


def _places(entries: Any, wanted: Collection[Any]) -> dict[Any, int]:
    """Where in a list each wanted entry is. This passes once over what the dataset already holds in memory."""
    if isinstance(entries, range):
        return {entry: entries.index(entry) for entry in wanted if isinstance(entry, int) and entry in entries}
    if isinstance(entries, np.ndarray | Tensor) and _is_integer(entries[0]):
        array = entries.numpy(force=True) if isinstance(entries, Tensor) else entries
        places = np.isin(array, [entry for entry in wanted if isinstance(entry, int)]).nonzero()[0]
        return dict(zip(array[places].tolist(), places.tolist(), strict=True))
    keys = entries if type(entries[0]) in (int, str) and isinstance(entries, list) else map(_entry, entries)
    return {key: place for place, key in enumerate(keys) if isinstance(key, int | str) and key in wanted}


def _lists(source: Any) -> dict[str, Any]:
    """Those of its stores whose entries may identify a sample."""
    return {name: entries for name, entries in _stored(source).items() if _entry(entries[0]) is not None}


def _stored(source: Any) -> dict[str, Any]:
    """What a source holds with one entry for each sample, the columns of a data frame too."""
    found = dict(_attributes(source))
    for name, frame in _attributes(source).items():
        if hasattr(type(frame), "iloc") and frame.ndim == 2:
            found |= {f"{name}.{column}": values.to_numpy() for column, values in frame.items()}
    return {name: x for name, x in found.items() if isinstance(x, _SEQUENCES) and length_of(x) == len(source) > 0}


class Origins:
    """The claims about some indices of an evaluation split."""

    def __init__(self, train: Any, held: Any, indices: Collection[int]) -> None:
        self.claims: list[Claim] = []
        self._held: dict[int, tuple[Any, dict[int, int]]] = {}
        for source, share in _traced(held, {index: index for index in indices}):
            self._held.setdefault(id(source), (source, {}))[1].update(share)
        self._entries = self._distinct_entries()
        self._training_sources: dict[int, Any] = {}
        self._copies = 0
        for (claim, index), place in _located(train, self._look_up).items():
            claim.pairs[index] = place

    def _distinct_entries(self) -> dict[str, tuple[Claim, dict[Hashable, int]]]:
        """By the name of each list. One in which entries repeat, as labels do, identifies nothing."""
        lists = defaultdict[str, dict[int, tuple[int, Hashable]]](dict)
        for source, share in self._held.values():
            for name, entries in _lists(source).items():
                lists[name] |= {index: (inner, _entry(entries[inner])) for index, inner in share.items()}
        found = {}
        for name, rows in lists.items():
            owners = {entry: index for index, (_, entry) in rows.items() if entry is not None}
            if len(owners) == len(set(rows.values())):
                indices = {index: rows[index][0] for index in owners.values()}
                are_names = all(isinstance(entry, str) for entry in owners)
                are_files = are_names and os.path.isfile(str(min(owners, key=str)))  # noqa: PTH113  any text
                claim = Claim(f"the same entries in {name!r}", None, indices, {}, are_names, are_files)
                found[name] = claim, owners
        return found

    def _look_up(self, source: Any) -> dict[tuple[Claim, int], int]:
        self._training_sources[id(source)] = source
        found, length = dict[tuple[Claim, int], int](), len(source)
        for other, share in self._counterparts(source):
            basis = f"the same indices into {'one' if other is source else 'each copy of a'} {type(source).__name__}"
            self.claims.append(claim := Claim(basis, (other, source), share))
            found |= {(claim, index): inner for index, inner in share.items() if inner < length}
        for name, entries in _lists(source).items():
            if name in self._entries:
                claim, owners = self._entries[name]
                self.claims += [] if claim in self.claims else [claim]
                found |= {(claim, owners[entry]): place for entry, place in _places(entries, owners).items()}
        return found

    def _counterparts(self, source: Any) -> list[tuple[Any, dict[int, int]]]:
        """The evaluation split's sources that this one is, or may be a copy of, whole or from its start."""
        if id(source) in self._held:
            return [self._held[id(source)]]
        held = self._held.values()
        alike = (each for each in held if len(held) == 1 or _outline(each[0]) == _outline(source))
        found = list(itertools.islice(alike, _MOST_COPIES - self._copies))
        self._copies += len(found)
        return found

    def are_covered_by(self, claims: Collection[Claim]) -> bool:
        """Whether these claims speak of all the indices, against all that the training split draws from."""
        indices = {index for _, share in self._held.values() for index in share}
        names = [name for name, (claim, _) in self._entries.items() if claim in claims and claim.is_of_names]
        sources = self._training_sources.values()
        spoken = {index for claim in claims if claim.sources for index in claim.indices}
        if spoken == indices and {id(c.sources[1]) for c in claims if c.sources} == self._training_sources.keys():
            return True
        is_listed = (name for name in names if all(name in _lists(source) for source in sources))
        return any(len(self._entries[name][0].indices) == len(indices) for name in is_listed)
