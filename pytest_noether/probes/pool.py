"""One pool of samples per data set, read once for all checks: both ends, then a seeded spread."""

import random
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from torch import Tensor
from torch.utils.data import IterableDataset

from noether import tree
from noether.core.utils.seeding import derive_seed
from noether.development.bench import Bench
from noether.diagnosis import blame
from pytest_noether.findings import warn
from pytest_noether.probes.chains import ChainRecord, recording_chains
from pytest_noether.probes.values import digest, numeric

MAX_SAMPLES, MAX_BYTES, MAX_SECONDS = 1024, 256 * 2**20, 30


@dataclass
class Pool:
    name: str
    length: int | None
    """`None` for a stream that did not end."""
    is_stream: bool
    indices: list[int] = field(default_factory=list)
    samples: list[Any] = field(default_factory=list)
    fields: list[dict[str, Tensor]] = field(default_factory=list)
    """The numbers of each sample, as tensors."""
    chains: dict[str, ChainRecord] = field(default_factory=dict)
    """What went through each normalizer while the samples were read."""

    def __len__(self) -> int:
        return len(self.samples)

    @property
    def is_complete(self) -> bool:
        return len(self) == self.length

    @cached_property
    def columns(self) -> dict[str, list[Tensor]]:
        """The numeric fields that every sample has, other than its own index."""
        shared = set.intersection(*(set(each) for each in self.fields)) - {"index"} if self.fields else set()
        return {name: [each[name] for each in self.fields] for name in sorted(shared)}

    @cached_property
    def digests(self) -> dict[str, list[bytes]]:
        return {name: [digest(value) for value in column] for name, column in self.columns.items()}

    @cached_property
    def largest(self) -> int:
        """The most numbers in one field of one sample."""
        return max((value.numel() for column in self.columns.values() for value in column), default=0)

    def describe(self, positions: Any) -> str:
        indices = [self.indices[position % len(self)] for position in positions]
        shown = ", ".join(map(str, indices[:8])) + (f" and {len(indices) - 8} more" if len(indices) > 8 else "")
        return f"{'index' if len(indices) == 1 else 'indices'} {shown} of {self.name}"


def spread(length: int, seed: int) -> Iterator[int]:
    """Every index once: the first, the last, then the rest in a seeded order that costs nothing per index left out."""
    yield from dict.fromkeys([0, length - 1][:length])
    draw, moved = random.Random(seed), dict[int, int]()
    for position in range(1, length - 1):
        other = draw.randrange(position, length - 1)
        yield moved.get(other, other)
        moved[other] = moved.pop(position, position) if other != position else position


def read_pool(bench: Bench, name: str, wanted: int | Literal["all"] | None) -> Pool:
    """A stated number of samples lifts the limits on size and time."""
    dataset = bench.dataset(name)
    is_stream = isinstance(dataset, IterableDataset)
    pool = Pool(name, None if is_stream else len(dataset), is_stream)
    limit = MAX_SAMPLES if wanted is None else None if wanted == "all" else wanted
    size, start = 0, time.monotonic()
    with recording_chains(dataset) as pool.chains:
        for index, sample in _read(bench, pool):
            pool.indices.append(index)
            pool.samples.append(tree.clone(sample))
            pool.fields.append(numeric(pool.samples[-1]))
            size += sum(value.nbytes for value in pool.fields[-1].values())
            if len(pool) == limit or (wanted is None and size > MAX_BYTES and len(pool) >= bench.batch_size):
                break
            if wanted is None and time.monotonic() - start > MAX_SECONDS and not pool.is_complete:
                warn(
                    f"reading {name} is slow: stopped after {len(pool)} samples in {MAX_SECONDS} s. "
                    f"Pass --noether-samples={len(pool)} to get the same samples on every machine."
                )
                break
        else:
            pool.length = len(pool)
    return pool


def _read(bench: Bench, pool: Pool) -> Iterator[tuple[int, Any]]:
    if pool.length is not None:
        for index in spread(pool.length, derive_seed(bench.config.seed, "spread")):
            yield index, bench.read(pool.name, index)
        return
    with blame(bench.dataset_key(pool.name, "kind"), f"iterating over {pool.name}"):
        yield from enumerate(bench.dataset(pool.name))
