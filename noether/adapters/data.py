"""Any PyTorch dataset and collate function, as a `Dataset` and a `Collator`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from noether.core.schemas.dataset import DatasetBaseConfig, PipelineConfig
from noether.data import Collator, Dataset
from noether_base import tree
from noether_base.building.plain import as_dataset, build_collate
from noether_base.errors import KeyPath
from noether_base.lightning.loaders import DataModuleSource
from noether_base.schemas.strict import ConfiguredBy
from noether_base.transformers.columns import without_text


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
        self.recipe = dataset_config.recipe

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "recipe": None}  # a worker needs the dataset, not how it was built

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, idx: int) -> Any:
        return self._normalized(self.source[idx])

    def __getattr__(self, name: str) -> Any:
        if name == "source" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.source, name)

    def _normalized(self, sample: Any) -> Any:
        if not self.normalizers or self.compute_statistics:
            return sample
        chains = self.normalizers
        return tree.map_named(lambda name, x: chains[name](torch.as_tensor(x)) if name in chains else x, sample)


class PlainStream(PlainDataset, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(self._normalized, self.source)


@ConfiguredBy(PlainDatasetConfig)
def build_dataset(config: PlainDatasetConfig) -> PlainDataset:
    source = as_dataset(config.recipe.build(), config.recipe)
    return (PlainStream if isinstance(source, IterableDataset) else PlainDataset)(config, source)


class PlainPipeline(Collator):
    def __init__(self, config: PlainPipelineConfig) -> None:
        super().__init__()
        self.function = without_text(build_collate(config.recipe))

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self.function(samples)


@dataclass(frozen=True)
class LoaderPart:
    """A recipe for the dataset or the collate function of a data module's loader."""

    source: DataModuleSource
    split: str
    attribute: str

    @property
    def at(self) -> KeyPath:
        return self.source.recipe.at

    @property
    def name(self) -> str:
        return f"{self.source.recipe.name}.{self.split}_dataloader"

    def build(self) -> Any:
        loader = self.source.loader(self.split)  # Lightning reads the loaders themselves, so one stands for all
        return getattr(loader if isinstance(loader, DataLoader) else DataLoader(loader), self.attribute)
