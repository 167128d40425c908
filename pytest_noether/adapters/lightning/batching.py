"""Whatever a data module's hook returns, as a dataset and a collate function."""

import copy
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from noether_base import tree
from noether_base.lightning.classes import package_of
from noether_base.lightning.loaders import arranged_like, listed
from noether_base.progress import length_of
from pytest_noether.engine.findings import NotApplicable

_MOST_BATCHES, _MOST_BYTES = 64, 256 * 2**20
"""Limits on what is read from a loader that shows no samples."""


def collates(loader: Any) -> bool:
    """Whether it is a DataLoader that makes batches out of single samples."""
    return isinstance(loader, DataLoader) and loader.batch_sampler is not None


def go_in_step(loaders: Any) -> bool:
    """Whether each of several loaders puts the same number of indexed samples into a batch."""
    if (parts := listed(loaders)) == [loaders] or not all(
        collates(each) and not isinstance(each.dataset, IterableDataset) for each in parts
    ):
        return False
    return len({each.batch_size for each in parts}) == 1 and all(each.batch_size for each in parts)


def without_workers(loaders: Any) -> Any:
    """Loaders that give the same batches in this process."""

    def in_process(real: Any) -> Any:
        if not isinstance(real, DataLoader) or real.num_workers == 0:
            return real
        loader = copy.copy(real)
        # Through `vars`, since a DataLoader refuses such changes.
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, prefetch_factor=None)
        return loader

    return arranged_like(loaders, [in_process(each) for each in listed(loaders)])


class SideBySide(Dataset[Any]):
    """Several training loaders. A sample holds one of each, arranged as Lightning arranges their batches."""

    def __init__(self, loaders: Any) -> None:
        self.datasets = [each.dataset for each in listed(loaders)]
        self._layout = _layout(loaders)

    def __len__(self) -> int:
        return min(length_of(each) or 0 for each in self.datasets)

    def __getitem__(self, index: int) -> Any:
        index = range(len(self))[index]
        # Spread over the longer ones, which may be sorted.
        return arranged_like(self._layout, [each[index * len(each) // len(self)] for each in self.datasets])


class CollateEach:
    def __init__(self, loaders: Any) -> None:
        self.functions = [each.collate_fn for each in listed(loaders)]
        self._layout = _layout(loaders)

    def __call__(self, samples: Sequence[Any]) -> Any:
        columns = zip(*(_parts(self._layout, sample) for sample in samples), strict=True)
        return arranged_like(self._layout, [f(list(each)) for f, each in zip(self.functions, columns, strict=True)])


def _layout(loaders: Any) -> Any:
    return arranged_like(getattr(loaders, "iterables", loaders), ["loader"] * len(listed(loaders)))


def _parts(layout: Any, sample: Any) -> list[Any]:
    if isinstance(layout, str):
        return [sample]
    keys = layout if isinstance(layout, dict) else range(len(layout))
    return [part for key in keys for part in _parts(layout[key], sample[key])]


def batches_of(loaders: Any) -> Iterable[Any]:
    """Those that training gets from one loader or from several."""
    if not hasattr(loaders, "iterables"):
        if not isinstance(loaders, Mapping | list | tuple):
            return loaders  # type: ignore[no-any-return]
        loaders = package_of(None).utilities.CombinedLoader(loaders, "max_size_cycle")
    return (batch for batch, _, _ in loaders)


def first_batches(loader: Any, count: int = _MOST_BATCHES) -> list[Any]:
    """Where a loader shows no samples, each of these stands for one."""
    batches, size = [], 0
    for batch in itertools.islice(loader, count):
        batches.append(tree.clone(batch))
        size += sum(tensor.numel() * tensor.element_size() for tensor in tree.tensors(batch).values())
        if size > _MOST_BYTES:
            break
    return batches


def whole_batch(samples: Sequence[Any]) -> Any:
    if len(samples) != 1:
        raise NotApplicable("the loader gives whole batches, and no single samples")
    return samples[0]
