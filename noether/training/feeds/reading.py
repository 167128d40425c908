"""Read and collate batches of a map-style dataset, with random streams that follow from the position in the data."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from noether.data import MultiStagePipeline
from noether_base import tree
from noether_base.seeding import derive_seed, seed_all

_SAMPLES_TO_PROBE = 4  # more than one, since an augmentation may draw only for some


class Request(NamedTuple):
    position: int
    """How many samples the whole run, over all ranks, reads before this batch."""
    indices: Sequence[int]
    read_twice: bool = False


@dataclass
class Loaded:
    batch: Any
    samples: int
    getitem_time: float
    collate_time: float
    repeatable: bool = True
    """False if a second reading differed, so that the data has a random state of its own."""

    def pin_memory(self) -> Self:
        self.batch = tree.map_tensors(torch.Tensor.pin_memory, self.batch)
        return self


def _seed_numpy(seed: int) -> None:
    np.random.seed(seed % 2**32)


def _seed_torch(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def _next_draws() -> dict[Callable[[int], None], float]:
    """The next number of each global stream, by the function that seeds it."""
    return {
        random.seed: random.random(),
        _seed_numpy: np.random.random(),
        _seed_torch: torch.rand((), dtype=torch.float64).item(),
    }


class _PerSample:
    """A step of the loading that draws the same numbers for a sample whichever batch or rank holds it.

    Seeding costs more than reading a small sample, so a probe first finds out which streams the step draws from.
    """

    def __init__(self, step: Callable[[Any], Any], seed: int) -> None:
        self.stands_for = step
        self.position: int | None = None
        self.seeders: list[Callable[[int], None]] = []
        self._seed = seed

    def __call__(self, value: Any) -> Any:
        if self.position is None:
            return self._probe(value)
        seed = derive_seed(self._seed, self.position)
        self.position += 1
        for seeder in self.seeders:
            seeder(seed)
        return self.stands_for(value)

    def _probe(self, value: Any) -> Any:
        self._seed = derive_seed(self._seed)
        seed_all(self._seed)
        untouched = _next_draws()
        seed_all(self._seed)
        result = self.stands_for(value)
        self.seeders += [s for s, draw in _next_draws().items() if draw != untouched[s] and s not in self.seeders]
        return result


class BatchReader(torch.utils.data.Dataset[Loaded]):
    """With `per_sample`, randomness in the dataset and in sample processors does not depend on the batch's bounds."""

    def __init__(self, dataset: Any, seed: int, *, per_sample: bool) -> None:
        self.dataset, self._pipeline, self._seed = dataset, dataset.pipeline, seed
        self._read_one: _PerSample | None = None
        # The probe waits for the first request, so that files which a dataset opens lazily are opened in the worker.
        self._random_steps: list[_PerSample] | None = None if per_sample else []

    def __getitem__(self, request: Request) -> Loaded:
        loaded = self._read(request)
        if request.read_twice:
            first = tree.tensors(tree.clone(loaded.batch))
            again = tree.tensors(self._read(request).batch)
            loaded.repeatable = first.keys() == again.keys() and all(_same(first[name], again[name]) for name in first)
        return loaded

    def _read(self, request: Request) -> Loaded:
        if self._random_steps is None:
            self._random_steps = self._find_random_steps()
        dataset, start = self.dataset, perf_counter()
        seed_all(derive_seed(self._seed, request.position))
        for step in self._random_steps:
            step.position = request.position
        if self._read_one:
            samples = [self._read_one(index) for index in request.indices]
        elif getattr(type(dataset), "__getitems__", None):
            samples = dataset.__getitems__(list(request.indices))
        else:
            samples = [dataset[index] for index in request.indices]
        read = perf_counter()
        batch = self._pipeline(samples)
        return Loaded(batch, len(request.indices), read - start, perf_counter() - read)

    def _find_random_steps(self) -> list[_PerSample]:
        read_one = _PerSample(self.dataset.__getitem__, derive_seed(self._seed, "read"))
        samples = [read_one(index) for index in range(min(_SAMPLES_TO_PROBE, len(self.dataset)))]
        self._read_one = read_one if read_one.seeders else None
        steps: list[_PerSample] = []
        if type(self._pipeline).__call__ is MultiStagePipeline.__call__:
            processors = enumerate(self._pipeline.sample_processors)
            steps = [_PerSample(step, derive_seed(self._seed, n, "step")) for n, step in processors]
            MultiStagePipeline(sample_processors=steps, collators=[len])(samples)
        if any(step.seeders for step in steps):
            self._pipeline = copy.copy(self._pipeline)
            self._pipeline.sample_processors = [step if step.seeders else step.stands_for for step in steps]
        return [step for step in (read_one, *steps) if step.seeders]


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    return first.shape == second.shape and bool(((first == second) | (first.isnan() & second.isnan())).all())
