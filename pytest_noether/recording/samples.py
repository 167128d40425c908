"""One pool of samples per dataset, read once for all checks: both ends, then a seeded spread."""

import contextlib
import itertools
import random
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import PurePath
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import IterableDataset

from noether_base import tree
from noether_base.diagnosis import blame
from noether_base.errors import KeyPath
from noether_base.seeding import derive_seed
from pytest_noether.engine.findings import Violation, probing, warn
from pytest_noether.project import Split
from pytest_noether.recording import paging
from pytest_noether.recording.chains import ChainRecord, recording_chains
from pytest_noether.recording.randomness import global_states
from pytest_noether.recording.values import Fields, as_tensor, digest, numbers_among

MAX_SAMPLES, MAX_BYTES, MAX_SECONDS = 1024, 256 * 2**20, 30
"""Limits on the effort for one dataset."""
_HELD, _HELD_AT_THE_END = 2**26, 2**22
"""Bytes of samples that stay in memory while a pool is read, and afterwards."""
_LARGE_SAMPLE = 2**16
"""Numbers in one field: an image of 256 by 256 pixels."""
OWN_INDEX = "index"
"""The field in which a sample may give its index in the innermost dataset."""
_TELLING_RUN = 8
"""With fewer samples, a label may equal the index by chance."""


@dataclass
class Pool:
    name: str
    read_from: Callable[[int], Iterator[tuple[int, Any]]]
    """It reads indices and samples anew, in the order of the pool, and leaves out so many at the start."""
    length: int | None
    """`None` for a stream that did not end."""
    is_stream: bool
    indices: list[int] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)
    leaves: list[dict[str, Any]] = field(default_factory=list)
    fields: list[Fields] = field(default_factory=list)
    """The numbers of each sample, as tensors."""
    gaps: list[int] = field(default_factory=list)
    """The indices that gave `None`, which a collate function may filter out. They are not among the samples."""
    chains: dict[str, ChainRecord] = field(default_factory=dict)
    """What went through each normalizer while the samples were read."""
    drew_random_numbers: bool = False
    ran_out_of_time: bool = False

    def __len__(self) -> int:
        return len(self.samples)

    def add(self, index: int, sample: Any) -> int:
        """Keeps a copy, and returns the bytes that its numbers take."""
        if sample is None:
            self.gaps.append(index)
            return 0
        self.indices.append(index)
        self.samples.append(tree.clone(sample))
        self.leaves.append(tree.leaves(self.samples[-1]))
        self.fields.append(numbers_among(self.leaves[-1]))
        return sum(value.nbytes for value in self.fields[-1].values())

    def page_out(self, start: int) -> None:
        """Move the large arrays of the samples from this position on to a file."""
        self.samples[start:] = paging.paged_out(self.samples[start:])
        self.leaves[start:] = map(tree.leaves, self.samples[start:])
        self.fields[start:] = map(numbers_among, self.leaves[start:])
        paging.trim_heap()

    def batching(self, positions: Sequence[int]) -> contextlib.AbstractContextManager[None]:
        """A block that collates these samples. If one is there twice without need, an exception is no evidence."""
        repeats = len({position % len(self) for position in positions}) < min(len(positions), len(self))
        return probing("a repeated sample") if repeats else contextlib.nullcontext()

    @property
    def reads(self) -> int:
        return len(self) + len(self.gaps)

    @property
    def is_complete(self) -> bool:
        return self.reads == self.length

    @cached_property
    def columns(self) -> dict[str, list[Tensor]]:
        """The numeric fields that every sample has, other than its own index."""
        shared = set.intersection(*map(set, self.fields)) - {OWN_INDEX} if self.fields else set()
        return {name: [each[name] for each in self.fields] for name in sorted(shared)}

    @cached_property
    def counters(self) -> set[str]:
        """The columns that only repeat the index, and so say nothing of a sample's content."""
        candidates = self.columns if len(self) >= _TELLING_RUN else {}
        return {name for name in candidates if all(map(_is_number, candidates[name], self.indices))}

    @cached_property
    def content(self) -> list[str]:
        """The columns that are no counters."""
        return [name for name in self.columns if name not in self.counters]

    @cached_property
    def scalars(self) -> list[str]:
        """The content with one number per sample, as a label has."""
        return [name for name in self.content if all(value.numel() == 1 for value in self.columns[name])]

    @cached_property
    def digests(self) -> dict[str, list[bytes]]:
        return {name: [digest(value) for value in paging.scanning(column)] for name, column in self.columns.items()}

    @cached_property
    def texts(self) -> dict[str, list[Hashable]]:
        """The strings, and lists of strings, that every sample has."""
        names = [name for name in self.leaves[0] if all(is_text(each.get(name)) for each in self.leaves)]
        return {name: [repr(each[name]) for each in self.leaves] for name in names}

    @cached_property
    def has_unseen_parts(self) -> bool:
        """Whether samples hold something that is neither in `columns` nor in `texts`, such as an object."""
        seen = {OWN_INDEX, *self.columns, *self.texts}
        return any(leaf is not None and name not in seen for each in self.leaves for name, leaf in each.items())

    def identities(self, names: Collection[str]) -> list[tuple[Hashable, ...]]:
        """For each sample, a value that is equal for samples that agree in these columns and texts."""
        parts = [self.digests[name] if name in self.columns else self.texts[name] for name in names]
        return list(zip(*parts, strict=True)) if parts else [()] * len(self)

    @cached_property
    def originals(self) -> list[int]:
        """One position for each sample of the innermost dataset, which a wrapper may repeat."""
        return list({original_index(leaves, at): at for at, leaves in enumerate(self.leaves)}.values())

    @cached_property
    def largest(self) -> int:
        """The most numbers in one field of one sample."""
        return max((value.numel() for each in self.fields for value in each.values()), default=0)

    @property
    def is_heavy(self) -> bool:
        """Whether its samples are so large that checks try fewer batches."""
        return self.largest > _LARGE_SAMPLE

    @cached_property
    def by_size(self) -> list[int]:
        """The positions, from the smallest sample to the largest."""
        return sorted(range(len(self)), key=lambda at: sum(value.numel() for value in self.fields[at].values()))

    def describe(self, positions: Iterable[int]) -> str:
        return describe_indices([self.indices[position % len(self)] for position in positions], self.name)


def describe_indices(indices: Sequence[int], split: str) -> str:
    shown = ", ".join(map(str, indices[:8])) + (f" and {len(indices) - 8} more" if len(indices) > 8 else "")
    return f"{'index' if len(indices) == 1 else 'indices'} {shown} of {split}"


def original_index(leaves: Mapping[str, Any], position: int) -> int:
    """A sample's own index. One that gives none gets a negative number, which no other position has."""
    index = as_tensor(leaves.get(OWN_INDEX))
    return int(index) if index is not None and index.ndim == 0 else -1 - position


def _is_number(value: Tensor, number: int) -> bool:
    return value.numel() == 1 and not value.is_floating_point() and int(value) == number


def is_text(leaf: Any) -> bool:
    if isinstance(leaf, list | tuple):
        return all(isinstance(item, str) for item in leaf)
    return isinstance(leaf, str | bytes | PurePath)


def spread(length: int, seed: int) -> Iterator[int]:
    """Every index once: the first, the last, then the rest in a seeded order that costs nothing per index left out."""
    yield from dict.fromkeys([0, length - 1][:length])
    draw, moved = random.Random(seed), dict[int, int]()
    for position in range(1, length - 1):
        other = draw.randrange(position, length - 1)
        yield moved.get(other, other)
        moved[other] = moved.pop(position, position) if other != position else position


def read_pool(split: Split, at: KeyPath, seed: int, batch_size: int, wanted: int | Literal["all"] | None) -> Pool:
    """The pool of a split that is written `at` this key. A stated number of samples lifts the limits."""
    name, is_stream = split.name, isinstance(split.dataset, IterableDataset)
    pool = Pool(name, partial(_read_from, split, at, seed), None if is_stream else len(split.dataset), is_stream)
    limit = MAX_SAMPLES if wanted is None else None if wanted == "all" else wanted
    size, start, streams = 0, time.monotonic(), global_states()
    paged_samples = paged_size = 0
    with recording_chains(split.normalizers) as pool.chains:
        for index, sample in pool.read_from(0):
            size += pool.add(index, sample)
            if size - paged_size > max(_HELD, paged_size // 16):  # each file stays open, so they must be few
                pool.page_out(paged_samples)
                paged_samples, paged_size = len(pool), size
            if pool.reads == limit or (wanted is None and size > MAX_BYTES and len(pool) >= batch_size):
                break
            if wanted is None and time.monotonic() - start > MAX_SECONDS and not pool.is_complete:
                warn(
                    f"reading {name} is slow: stopped after {pool.reads} samples in {MAX_SECONDS} s. "
                    f"Pass --noether-samples={pool.reads} to get the same samples on every machine."
                )
                pool.ran_out_of_time = True
                break
        else:
            pool.length = pool.reads
    if not pool.samples:
        raise Violation(f"none of the {pool.reads} reads of {name} gave a sample", hint="Look for a missing `return`.")
    if size - paged_size > _HELD_AT_THE_END:
        pool.page_out(paged_samples)
    pool.drew_random_numbers = global_states() != streams
    return pool


def _read_from(split: Split, at: KeyPath, seed: int, start: int) -> Iterator[tuple[int, Any]]:
    dataset = split.dataset
    if isinstance(dataset, IterableDataset):
        with blame(at, f"iterating over {split.name}"):
            yield from itertools.islice(enumerate(dataset), start, None)
        return
    for index in itertools.islice(spread(len(dataset), derive_seed(seed, "spread")), start, None):
        with blame(at, f"reading index {index} of {split.name}"):
            sample = dataset[index]
        yield index, sample
