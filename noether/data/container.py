"""The datasets of a run, by name."""

from collections.abc import Collection, Mapping
from typing import Any

from noether.core.schemas.dataset import ShuffleWrapperConfig, SubsetWrapperConfig
from noether.data.base.wrappers import DatasetWrapper, PropertySubsetWrapper, ShuffleWrapper, SubsetWrapper
from noether_base.data_errors import DataError, MissingKeyError, with_suggestion


class DataContainer:
    def __init__(self, datasets: Mapping[str, Any], validation_set: str | None = None) -> None:
        self.datasets = dict(datasets)
        self.validation_set = validation_set
        """The name of the one that a `validation_step` reads."""

    def get_dataset(
        self,
        key: str | None = None,
        properties: Collection[str] | None = None,
        max_size: int | None = None,
        shuffle_seed: int | None = None,
    ) -> DatasetWrapper:
        """A view of the named dataset, or of the first: shuffled, then cut to `max_size`, with only `properties`."""
        if not self.datasets:
            raise DataError("there are no datasets")
        if key is None:
            key = next(iter(self.datasets))
        if key not in self.datasets:
            raise MissingKeyError(with_suggestion(f"there is no dataset {key!r}", key, self.datasets))
        dataset = self.datasets[key]
        if properties is not None:
            dataset = PropertySubsetWrapper(dataset, properties)
        if shuffle_seed is not None:
            dataset = ShuffleWrapper(ShuffleWrapperConfig(seed=shuffle_seed), dataset=dataset)
        if max_size is not None:
            dataset = SubsetWrapper(SubsetWrapperConfig(end_index=max_size), dataset=dataset)
        return dataset if isinstance(dataset, DatasetWrapper) else DatasetWrapper(dataset)
