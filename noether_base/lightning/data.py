"""What Lightning's trainer reads: a data module over datasets that are already built."""

import copy
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from noether_base.lightning.classes import is_overridden
from noether_base.lightning.loaders import DataModuleSource


def data_module(package: ModuleType, source: DataModuleSource | None, **loaders: Callable[[], Any]) -> Any:
    """The user's data module if there is one, already set up, with these hooks in place of its own."""
    is_own = source is not None and isinstance(source.module, package.LightningDataModule)
    view = copy.copy(source.module) if source and is_own else package.LightningDataModule()
    view.prepare_data = lambda: None
    view.setup = lambda stage: None
    if source is not None and not is_own:
        view.train_dataloader = lambda: source.loaders("train")
        if source.loaders("val") is not None:
            view.val_dataloader = lambda: source.loaders("val")
    for hook, make in loaders.items():
        setattr(view, hook, lambda make=make: make())  # Lightning takes only a function for an override
    return view


def own_loaders(module: Any) -> dict[str, Callable[[], Any]]:
    """The hooks of a LightningModule that makes its loaders itself, and may change its data as it trains."""
    return {
        hook: getattr(module, hook) for hook in ("train_dataloader", "val_dataloader") if is_overridden(module, hook)
    }


def loader_of(dataset: Any, collate: Any, batch_size: int, *, shuffle: bool, workers: int = 0) -> DataLoader[Any]:
    """For a dataset that comes without one."""
    if isinstance(dataset, IterableDataset):  # each worker would yield the whole stream
        return DataLoader(dataset, batch_size, collate_fn=collate)
    return DataLoader(dataset, batch_size, shuffle=shuffle, collate_fn=collate, num_workers=workers)
