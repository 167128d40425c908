"""Splits cut down to the few samples of a short run."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset

from noether_base import tree
from pytest_noether.adapters.splits import Collate, Data, Forwarding
from pytest_noether.runs import ShortRun


class Excerpt(Forwarding, Dataset[Any]):
    """A dataset with another length and another way to read a sample."""

    def __init__(self, dataset: Any, length: Callable[[], int], read: Callable[[int], Any]) -> None:
        self._wrapped, self._length, self._read = dataset, length, read

    def __len__(self) -> int:
        return self._length()

    def __getitem__(self, index: int) -> Any:
        return self._read(index)


def at_indices(dataset: Any, indices: Sequence[int]) -> Any:
    return Excerpt(dataset, indices.__len__, lambda index: dataset[indices[index]])


@dataclass
class ShortSplit:
    dataset: Any
    collate: Collate
    loader: None = None


def short_splits(data: Data, run: ShortRun, subset: Callable[[Any, Sequence[int]], Any] = at_indices) -> dict[str, Any]:
    """Those that a run is given, with as much of a `Split` as a loop reads."""

    def cut(name: str, dataset: Any) -> Any:
        if (samples := run.streamed.get(name)) is None:
            return subset(dataset, run.indices[name])
        return Excerpt(dataset, samples.__len__, lambda index: tree.clone(samples[index]))

    return {name: ShortSplit(cut(name, split.dataset), split.collate) for name, split in data.present().items()}
