"""What Lightning's trainer reads: a data module over the data sets that are already built."""

import copy
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from noether.adapters.loaders import real_loader
from noether.data.container import DataContainer


def validation_split(names: Any) -> str | None:
    """The data set that `validation_step` reads."""
    return "val" if "val" in names else next((name for name in names if not name.startswith("train")), None)


def own_data_module(container: DataContainer) -> Any:
    source = getattr(getattr(container.datasets["train"], "recipe", None), "source", None)
    return source and source.module


def data_module(package: ModuleType, container: DataContainer, batch_size: int, *, with_workers: bool) -> Any:
    """The user's data module if there is one, already set up. A shortened data set gets a loader of ours."""
    own = own_data_module(container)
    view = copy.copy(own) if isinstance(own, package.LightningDataModule) else package.LightningDataModule()
    view.prepare_data = lambda: None
    view.setup = view.teardown = lambda stage: None
    view.train_dataloader = lambda: _loader(container.datasets["train"], batch_size, with_workers, shuffle=True)
    if split := validation_split(container.datasets):
        view.val_dataloader = lambda: _loader(container.datasets[split], batch_size, with_workers, shuffle=False)
    return view


def _loader(dataset: Any, batch_size: int, with_workers: bool, shuffle: bool) -> DataLoader[Any]:
    real = real_loader(dataset)
    is_stream = isinstance(dataset, IterableDataset)
    if real is None:
        return DataLoader(dataset, batch_size, shuffle=shuffle and not is_stream, collate_fn=dataset.pipeline)
    if with_workers or real.num_workers == 0:
        return real
    if is_stream:
        return DataLoader(real.dataset, real.batch_size, collate_fn=real.collate_fn, drop_last=real.drop_last)
    return DataLoader(real.dataset, batch_sampler=real.batch_sampler, collate_fn=real.collate_fn)
