"""Views of any map-style dataset: other samples, another order or fewer properties.

A sample's `index` stays that of the innermost dataset.
"""

import functools
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from noether.core.schemas.dataset import (
    DatasetBaseConfig,
    RepeatWrapperConfig,
    ShuffleWrapperConfig,
    SubsetWrapperConfig,
)
from noether.data.base.dataset import GETTER_PREFIX, assembles_samples
from noether_base.data_errors import DataError, UnknownPropertyError, with_suggestion
from noether_base.errors import NoetherWarning
from noether_base.schemas.strict import build_configured


class DatasetWrapper:
    """Behaves like `dataset`, and forwards to it the attributes that it lacks."""

    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, idx: int) -> Any:
        return self.dataset[int(idx)]

    def __iter__(self) -> Iterator[Any]:
        return (self[idx] for idx in range(len(self)))

    def __getattr__(self, name: str) -> Any:
        # Forwarding `__getitems__` would let a loader bypass the wrapper. `dataset` is absent while unpickling.
        if name == "dataset" or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("pipeline", "normalizers", "compute_statistics"):
            setattr(self.dataset, name, value)
        else:
            super().__setattr__(name, value)


class Subset(DatasetWrapper):
    """The samples at `indices`, in that order."""

    def __init__(self, dataset: Any, indices: Any) -> None:
        super().__init__(dataset)
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, idx: int) -> Any:
        return self.dataset[int(self.indices[idx])]

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        return functools.partial(self._call_getter, found) if name.startswith(GETTER_PREFIX) else found

    def _call_getter(self, getter: Any, idx: int, **kwargs: Any) -> Any:
        return getter(int(self.indices[idx]), **kwargs)


class SubsetWrapper(Subset):
    def __init__(self, config: SubsetWrapperConfig, dataset: Any) -> None:
        everything = range(len(dataset))
        size = len(everything)
        if config.indices is not None:
            if outside := [idx for idx in config.indices if not -size <= idx < size]:
                raise DataError(f"SubsetWrapper lists the index {outside[0]}, but the dataset has {size} samples")
            super().__init__(dataset, [everything[idx] for idx in config.indices])
            return
        start = config.start_index if config.start_percent is None else int(config.start_percent * size)
        end = config.end_index if config.end_percent is None else int(config.end_percent * size)
        super().__init__(dataset, everything[start:end])


@dataclass(frozen=True)
class _Cycle:
    """`0..period-1` over and over, without the memory of a list."""

    period: int
    positions: range

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, idx: int) -> int:
        return self.positions[idx] % self.period


class RepeatWrapper(Subset):
    def __init__(self, config: RepeatWrapperConfig, dataset: Any) -> None:
        super().__init__(dataset, _Cycle(len(dataset), range(len(dataset) * config.repetitions)))


class ShuffleWrapper(Subset):
    """One fixed shuffle."""

    def __init__(self, config: ShuffleWrapperConfig, dataset: Any) -> None:
        source: Any = np.random if config.seed is None else np.random.default_rng(config.seed)
        super().__init__(dataset, source.permutation(len(dataset)))


class PropertySubsetWrapper(DatasetWrapper):
    """Keeps `properties` (all by default) minus `excluded`. The getters of the others are not called."""

    def __init__(self, dataset: Any, properties: Collection[str] | None = None, excluded: Collection[str] = ()) -> None:
        super().__init__(dataset)
        self.excluded = frozenset(excluded)
        self.properties = None if properties is None else frozenset(properties) - self.excluded
        known = _property_names(dataset)
        self._names = None if known is None else frozenset(self._select(known))
        if known is not None:
            for name in sorted(self.excluded - known):
                message = with_suggestion(f"the excluded property {name!r} does not exist", name, known)
                warnings.warn(message, NoetherWarning, stacklevel=1)

    def __getitem__(self, idx: int) -> Any:
        idx = int(idx)
        if self._names is not None:
            source = self.dataset
            while isinstance(source, DatasetWrapper):
                idx = int(source.indices[idx]) if isinstance(source, Subset) else idx
                source = source.dataset
            return source.read_properties(idx, self._names)
        sample = self.dataset[idx]
        if not isinstance(sample, Mapping):
            raise DataError(f"properties can be filtered only in dict samples, not in a {type(sample).__name__}")
        return {name: sample[name] for name in self._select(sample)}

    def get_all_getitem_names(self) -> list[str]:
        return [name for name in self.dataset.get_all_getitem_names() if self._keeps(name.removeprefix(GETTER_PREFIX))]

    def _keeps(self, name: str) -> bool:
        return name not in self.excluded if self.properties is None else name in self.properties

    def _select(self, available: Collection[str]) -> list[str]:
        if unknown := sorted(name for name in self.properties or () if name not in available):
            message = f"the included property {unknown[0]!r} does not exist"
            raise UnknownPropertyError(with_suggestion(message, unknown[0], available))
        return [name for name in available if self._keeps(name)]


def _property_names(dataset: Any) -> frozenset[str] | None:
    """The keys of every sample, or `None` if a custom `__getitem__` means that only reading can tell."""
    if assembles_samples(dataset):
        return frozenset(["index", *(name.removeprefix(GETTER_PREFIX) for name in dataset.get_all_getitem_names())])
    read = getattr(type(dataset), "__getitem__", None)
    if read is PropertySubsetWrapper.__getitem__:
        names: frozenset[str] | None = dataset._names
        return names
    return _property_names(dataset.dataset) if read in (DatasetWrapper.__getitem__, Subset.__getitem__) else None


def wrap_dataset(dataset: Any, config: DatasetBaseConfig) -> Any:
    """Apply the config's property filter, then its wrappers in order."""
    if config.included_properties is not None or config.excluded_properties:
        dataset = PropertySubsetWrapper(dataset, config.included_properties, config.excluded_properties or ())
    for wrapper in config.dataset_wrappers or ():
        dataset = build_configured(wrapper, dataset=dataset)
    return dataset
