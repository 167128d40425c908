"""The splits of a trainer, taken from its real loaders: after its own preparation, and without the unused columns."""

import itertools
from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader

from noether_base.config.splits import names_training
from noether_base.data_errors import NoSuchSplitError
from noether_base.diagnosis import blame
from noether_base.errors import KeyPath
from noether_base.patching import overridden
from noether_base.transformers.settings import TRAINER_KEY
from pytest_noether.adapters.splits import BuiltSplit, Collate, Data
from pytest_noether.adapters.transformers.setup import Session, TrainerSetup


def evaluation_keys(trainer: Any) -> list[str | None]:
    """What `get_eval_dataloader` takes for each of the trainer's evaluation sets."""
    if isinstance(trainer.eval_dataset, Mapping):
        return list(trainer.eval_dataset)
    return [] if trainer.eval_dataset is None else [None]


def _training_loader(trainer: Any) -> Any:
    """Of the first, where sentence-transformers has several datasets: no batch of the run mixes their samples."""
    whole = trainer.train_dataset
    if isinstance(whole, Mapping):
        trainer.train_dataset = type(whole)(itertools.islice(whole.items(), 1))  # type: ignore[call-arg]
    try:
        return trainer.get_train_dataloader()
    finally:
        trainer.train_dataset = whole


class TrainerSplit(BuiltSplit):
    def __init__(self, name: str, setup: TrainerSetup, position: int = 0) -> None:
        super().__init__(name, setup.builds, lambda: self.new_loader().dataset, lambda: self.new_loader().collate_fn)
        self._setup, self._position, source = setup, position, setup.source
        is_further = name in source.datasets and name not in (source.roles.training, source.roles.validation)
        self._evaluated = name if is_further else None
        """A trainer prepares only the data that it is built with, so a further split needs one of its own."""

    def key(self, *keys: str) -> KeyPath:
        return super().key(*keys) if self._setup.source.datasets else TRAINER_KEY

    @property
    def dataset(self) -> Any:
        return self.loader.dataset

    @property
    def collate(self) -> Collate:
        collate: Collate = self.loader.collate_fn
        return collate

    @property
    def loader(self) -> DataLoader[Any]:
        def build() -> DataLoader[Any]:
            return self._loader_of(self._setup.for_data(self._evaluated) if self._evaluated else self._setup.first)

        return self._builds.once(("loader", self.name), build)

    def new_dataset(self) -> Any:
        return self.new_loader().dataset  # outside `downloading`, which would keep the trainer's output folder

    def new_loader(self) -> DataLoader[Any]:
        return self._loader_of(self._setup.for_data(self._evaluated, new_datasets=True))

    def _loader_of(self, session: Session) -> DataLoader[Any]:
        """As the trainer makes it, before accelerate wraps it to move the batches."""
        with session.active() as trainer, blame(TRAINER_KEY), overridden(trainer.accelerator, "prepare", lambda x: x):
            if self.name == self._setup.source.roles.training:
                loader: DataLoader[Any] = _training_loader(trainer)
            elif keys := evaluation_keys(trainer):
                loader = trainer.get_eval_dataloader(keys[self._position])
            else:
                raise NoSuchSplitError("the trainer has no eval_dataset")
        return loader


class TrainerData(Data):
    def __init__(self, setup: TrainerSetup) -> None:
        self._setup, names = setup, list(setup.source.datasets or ("train", "val"))
        super().__init__({name: TrainerSplit(name, setup) for name in names}, setup.source.roles)

    def evaluation_loaders(self, split: str) -> list[str]:
        """One for each of several evaluation sets, but for those whose key names training data."""
        if self._setup.source.datasets:
            return [split]
        if not (keys := evaluation_keys(self._setup.first.trainer)):
            raise NoSuchSplitError("the trainer has no eval_dataset")
        names = [f"{split}[{key}]" if position else split for position, key in enumerate(keys)]
        for position, name in enumerate(names):
            self.splits.setdefault(name, TrainerSplit(name, self._setup, position))
        return [name for name, key in zip(names, keys, strict=True) if not names_training(key)]
