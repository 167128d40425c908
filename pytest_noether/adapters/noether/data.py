"""Noether's datasets as splits, and any split as what its trainers take."""

from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

from torch.utils.data import IterableDataset

from noether.core.factory import DatasetFactory, Factory
from noether.core.schemas.dataset import DatasetBaseConfig
from noether.data import Collator, Dataset, DatasetWrapper, MultiStagePipeline
from noether_base.config.kinds import import_kind
from noether_base.errors import ConfigError
from pytest_noether.adapters.splits import BuiltSplit, Collate, Forwarding
from pytest_noether.builds import Builds
from pytest_noether.project import Split


class NoetherSplit(BuiltSplit):
    def __init__(self, name: str, config: Any, builds: Builds, workers: int) -> None:
        super().__init__(name, builds, lambda: DatasetFactory().create(config), self._pipeline, workers)
        self._config = config

    def _pipeline(self) -> Collate:
        pipeline = MultiStagePipeline() if self._config.pipeline is None else Factory().create(self._config.pipeline)
        if not isinstance(pipeline, Collator):
            at = self.key("pipeline", "kind")
            raise ConfigError(f"{type(pipeline).__name__} is not a Collator or MultiStagePipeline", at=at)
        return pipeline

    @property
    def normalizers(self) -> MutableMapping[str, Any]:
        return getattr(self.dataset, "normalizers", {})

    def normalizing_part(self) -> Any:
        statistics = getattr(import_kind(self._config.kind), "STATS_FILE", None)
        return type("Normalizers", (Dataset,), {"STATS_FILE": statistics})(self._config)


class _Pipeline(Forwarding, Collator):
    def __init__(self, function: Collate) -> None:
        super().__init__()
        self._wrapped = function

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._wrapped(samples)


class _View(Forwarding, Dataset):
    """Any dataset as one of Noether's, with the attributes of its own."""

    def __init__(self, source: Any) -> None:
        super().__init__(DatasetBaseConfig())
        self._wrapped = source
        del self.normalizers

    def __len__(self) -> int:
        return len(self._wrapped)

    def __getitem__(self, idx: int) -> Any:
        return self._wrapped[idx]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name, {}) if name == "normalizers" else super().__getattr__(name)

    def denormalize(self, key: str, data: Any) -> Any:
        return self._wrapped.denormalize(key, data)


class _StreamView(_View, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        yield from self._wrapped


def datasets_for(splits: Mapping[str, Split], training: str) -> dict[str, Any]:
    """Each with its pipeline attached. The key `train` always gives the training set."""
    datasets = {}
    for name, split in splits.items():
        dataset = split.dataset
        if not isinstance(dataset, Dataset | DatasetWrapper):
            dataset = (_StreamView if isinstance(dataset, IterableDataset) else _View)(dataset)
        dataset.pipeline = split.collate if isinstance(split.collate, Collator) else _Pipeline(split.collate)
        datasets[name] = dataset
    return datasets | {"train": datasets[training]}
