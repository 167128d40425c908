"""Read and collate a sample again, under chosen random numbers, and compare."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from noether_base import tree
from noether_base.diagnosis import blame
from noether_base.errors import KeyPath
from noether_base.seeding import derive_seed, seeded
from pytest_noether.engine.findings import NotApplicable, Undecided, probing
from pytest_noether.engine.outline import Subject
from pytest_noether.lab import Lab
from pytest_noether.recording.samples import Pool
from pytest_noether.recording.state import attributes
from pytest_noether.recording.values import Fields, changed, numeric

Draw = Callable[[int, int], Fields]
"""The numbers of the sample at a position of the pool, under a seed."""
Redraw = tuple[int, Fields, Fields]
"""A position of the pool, and two different results for it."""
SAMPLES, SEEDS = 3, 4
"""Nine redraws in all, so that a flip with probability one half goes unseen once in 512 tries."""
_STEPS = 5
_STEP_TOLERANCE = 1e-2
"""Far above rounding in float32, and far below what noise gives."""


@dataclass(frozen=True)
class DataStep:
    """One of the two steps from an index to a batch: reading a sample, or collating one that has been read."""

    lab: Lab
    split: str
    is_reading: bool

    def __str__(self) -> str:
        return f"the {'dataset' if self.is_reading else 'collate function'}"

    @property
    def pool(self) -> Pool:
        return self.lab.pool(self.split)

    @property
    def component(self) -> Any:
        split = self.lab.split(self.split)
        return split.dataset if self.is_reading else split.collate

    def new_component(self) -> Any:
        """Another instance. The shared one has opened files and filled caches, as only a worker's copy would."""
        split = self.lab.split(self.split)
        return split.new_dataset() if self.is_reading else split.new_collate()

    def run(self, position: int, component: Any = None) -> Any:
        """The sample at a position of the pool, or a batch of it alone, with the random numbers of the moment."""
        component, at = self.component if component is None else component, position % len(self.pool)
        if not self.is_reading:
            with probing("a batch of one"), blame(self.key):
                return component([tree.clone(self.pool.samples[at])])
        if self.pool.is_stream:
            raise Undecided("a stream has no indices to read again")
        with blame(self.key, f"reading {self.pool.describe([at])}"):
            return tree.clone(component[self.pool.indices[at]])

    def draw(self, position: int, seed: int, component: Any = None) -> Fields:
        with seeded(derive_seed(self.lab.seed, position, seed)):
            return numeric(self.run(position, component))

    @property
    def redraws(self) -> list[Redraw]:
        """There are none if the step repeats exactly."""
        return self.lab.once(("redraws", self.split, self.is_reading), lambda: list(_redraws(self.draw)))

    @property
    def key(self) -> KeyPath:
        """Where the config names it."""
        return self.lab.outline.dataset_key(self.split, *(() if self.is_reading else ("pipeline",)), "kind")


def reading(lab: Lab, split: str) -> DataStep:
    return DataStep(lab, split, is_reading=True)


def collating(lab: Lab, split: str) -> DataStep:
    return DataStep(lab, split, is_reading=False)


def data_steps(lab: Lab, split: str) -> list[DataStep]:
    """Reading, and then collating if the config makes batches of this split."""
    return [reading(lab, split), *([collating(lab, split)] if lab.outline.has_batches(split) else [])]


def on_each_step(judge: Callable[[DataStep], str]) -> Callable[[Lab, Subject], str]:
    """Make a check of a split from one of a step. A failure points at its step, and an undecided step hides none."""

    @functools.wraps(judge)
    def on_each(lab: Lab, subject: Subject) -> str:
        seen, undecided, absent = [], [], []
        for step in data_steps(lab, subject.dataset):
            try:
                with blame(step.key):
                    seen.append(f"{step} {judge(step)}")
            except Undecided as reason:
                undecided.append(reason)
            except NotApplicable as reason:
                absent.append(reason)
        if undecided or not seen:
            raise (undecided or absent)[0]
        return "; ".join(seen)

    return on_each


def _redraws(draw: Draw) -> Iterator[Redraw]:
    for position in range(SAMPLES):
        first = draw(position, 0)
        for seed in range(1, SEEDS):
            if changed(first, other := draw(position, seed)):
                yield position, first, other


def drifting(read: Draw) -> list[str]:
    """The fields of the first sample that differ between reads under the same global random numbers."""
    # Several seeds, since an edit may happen at random.
    return next(filter(None, (changed(read(0, seed), read(0, seed)) for seed in range(2 * SEEDS))), [])


def accumulates(read: Draw, name: str) -> bool:
    """Whether each read takes a field one more step of the same kind: longer, shifted or scaled."""
    values = [read(0, 0).get(name, torch.empty(0)) for _ in range(_STEPS)]
    sizes = torch.tensor([value.numel() for value in values]).diff()
    if len({value.shape for value in values}) > 1:
        return bool((sizes == sizes[0]).all() and sizes[0] != 0)
    steps = torch.stack(values).double().nan_to_num(0, 0, 0).diff(dim=0)
    if not (steps[0] + steps[1]).any():  # there and back, as a random flip may go
        return False
    # Repeating x = a * x + b makes the steps a geometric series.
    squares, products = steps[1:-1].square(), steps[:-2] * steps[2:]
    return bool((squares - products).norm() < _STEP_TOLERANCE * squares.norm())


def holds_data(dataset: object) -> bool:
    """Whether a dataset keeps arrays of its own, apart from the statistics of its normalizers and pipeline."""
    ours = [getattr(dataset, name, None) for name in ("normalizers", "pipeline")]
    statistics = {id(value) for part in ours for _, value in attributes(part)}
    return any(getattr(value, "ndim", 0) and id(value) not in statistics for _, value in attributes(dataset))
