"""Any PyTorch data set and collate function, as a `Dataset` and a `Collator`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

from noether import tree
from noether.core.schemas.dataset import DatasetBaseConfig, PipelineConfig
from noether.core.schemas.lib import ConfiguredBy
from noether.data import Collator, Dataset
from noether.errors import ConfigError


class PlainDatasetConfig(DatasetBaseConfig):
    recipe: Any


class PlainPipelineConfig(PipelineConfig):
    kind: str = "noether.adapters.data.PlainPipeline"
    recipe: Any = None


class PlainDataset(Dataset):
    """Gives the samples of `source` as they are, except that a normalizer applies to the field it is named after."""

    def __init__(self, dataset_config: PlainDatasetConfig, source: Any) -> None:
        super().__init__(dataset_config=dataset_config.model_copy(update={"recipe": None}))
        self.source = source

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, idx: int) -> Any:
        return self._normalize(self.source[idx])

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def _normalize(self, sample: Any) -> Any:
        if not self.normalizers or self.compute_statistics:
            return sample
        chains = self.normalizers
        return tree.map_named(lambda name, x: chains[name](torch.as_tensor(x)) if name in chains else x, sample)


class PlainStream(PlainDataset, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(self._normalize, self.source)


def is_dataset_class(candidate: type) -> bool:
    is_readable = hasattr(candidate, "__getitem__") or hasattr(candidate, "__iter__")
    return is_readable and not issubclass(candidate, torch.nn.Module | str | dict)


@ConfiguredBy(PlainDatasetConfig)
def build_dataset(config: PlainDatasetConfig) -> PlainDataset:
    source, at = config.recipe.build(), config.recipe.at
    if isinstance(source, torch.utils.data.DataLoader):
        raise ConfigError("this is a DataLoader, not a data set", at=at, hint="Name the data set that it wraps.")
    if not is_dataset_class(type(source)):
        raise ConfigError(f"{config.recipe.name} gives a {type(source).__name__}, which is not a data set", at=at)
    if isinstance(source, Iterator) and not isinstance(source, IterableDataset):
        raise ConfigError("an iterator can be read only once", at=at, hint="Wrap it in an IterableDataset.")
    is_stream = isinstance(source, IterableDataset) or not hasattr(source, "__getitem__")
    return (PlainStream if is_stream else PlainDataset)(config, source)


def collate(samples: Sequence[Any]) -> Any:
    """torch's default collation, extended to dataclasses, registered containers and fields that are `None`."""
    first = samples[0]
    inside = tree.children(first)
    if inside is None:
        return None if all(sample is None for sample in samples) else default_collate(list(samples))
    parts = [tree.children(sample) or {} for sample in samples]
    if any(part.keys() != inside.keys() for part in parts):
        raise ValueError(f"the samples of a batch have different fields: {sorted({str(list(p)) for p in parts})}")
    return tree.rebuild(first, {key: collate([part[key] for part in parts]) for key in inside})


class PlainPipeline(Collator):
    def __init__(self, config: PlainPipelineConfig) -> None:
        super().__init__()
        self.function = collate if config.recipe is None else config.recipe.build()
        if not callable(self.function):
            raise ConfigError(f"{config.recipe.name} cannot be called on a list of samples", at=config.recipe.at)

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.function(samples)
