"""The splits of a Lightning data module, taken from its real loaders."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch.utils.data import DataLoader

from noether.adapters.recipe import Recipe
from noether.errors import ConfigError, KeyPath


class NoSuchSplitError(ConfigError):
    """The data module does not offer this split, which only running it can show."""


class DataModuleSource:
    """Builds the data module and each loader once, for all that take a part of them."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self._loaders: dict[str, DataLoader[Any]] = {}

    @cached_property
    def module(self) -> Any:
        module = self.recipe.build()
        module.prepare_data()
        module.setup(stage="fit")
        return module

    def loader(self, split: str) -> DataLoader[Any]:
        if split not in self._loaders:
            self._loaders[split] = self._first_loader(split)
        return self._loaders[split]

    def _first_loader(self, split: str) -> DataLoader[Any]:
        method = getattr(self.module, f"{split}_dataloader", None)
        is_written = method is not None and not method.__module__.endswith("core.hooks")
        loader = method() if method is not None and is_written else None
        if split != "train" and isinstance(loader, list | tuple):
            loader = next(iter(loader), None)
        if loader is None:
            error = ConfigError if split == "train" else NoSuchSplitError
            raise error(f"{self.recipe.name} has no {split}_dataloader", at=self.recipe.at)
        if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
            raise ConfigError(
                f"{split}_dataloader must return one DataLoader that makes batches, not {type(loader).__name__}",
                at=self.recipe.at,
                hint="List the data sets under `datasets:` instead.",
            )
        return loader


@dataclass(frozen=True)
class LoaderPart:
    """A recipe for the data set or the collate function of one loader."""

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
        return getattr(self.source.loader(self.split), self.attribute)


def real_loader(dataset: Any) -> DataLoader[Any] | None:
    """The loader of a data module that a data set was taken from, unless the data set has been wrapped since."""
    recipe = vars(dataset).get("recipe")
    return recipe.source.loader(recipe.split) if isinstance(recipe, LoaderPart) else None
