"""The loaders that a script trained and evaluated with, as splits."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from noether_base import tree
from noether_base.errors import NoetherError
from pytest_noether.engine.findings import Undecided, probing
from pytest_noether.loops import Loader
from pytest_noether.recording.loop.loaders import listed_indices


class LoaderSplit:
    """The script's own objects. There is no way to build them again, so `new_` gives the same."""

    def __init__(self, name: str, noted: Loader, live: DataLoader[Any]) -> None:
        self.name, self.noted, self._live, self.workers = name, noted, live, live.num_workers
        self.collate: Callable[[Any], Any] = live.collate_fn
        self.normalizers: MutableMapping[str, Any] = {}

    @cached_property
    def loader(self) -> DataLoader[Any]:
        live, indices = self._live, listed_indices(self._live)
        if live.batch_sampler is None:
            raise Undecided(f"the loader of {self.name} is handed whole batches, and no single samples")
        if indices is None:
            return live
        part, size = Subset(live.dataset, list(map(int, indices))), getattr(live.batch_sampler, "batch_size", 1)
        return DataLoader(part, size, self.noted.shuffles, collate_fn=self.collate, drop_last=live.drop_last)

    @cached_property
    def dataset(self) -> Any:
        dataset: Any = self.loader.dataset
        # A script that has ended may have closed or removed its files, and may have used up a stream.
        with probing(f"to read {self.name} after the script's run"):
            if isinstance(dataset, IterableDataset):
                for _ in range(2):
                    next(iter(dataset))
            elif not isinstance(index := next(iter(next(iter(self.loader.batch_sampler or ())))), int):
                int(index), len(dataset), dataset[0]
            else:
                len(dataset), dataset[index]
        return dataset

    def new_dataset(self) -> Any:
        return self.dataset

    def new_collate(self) -> Callable[[Sequence[Any]], Any]:
        return self.collate

    def new_loader(self) -> DataLoader[Any]:
        return self.loader


class WholeBatch:
    """Where no loader's samples lead to the model, the one batch of the recorded step stands for all of them."""

    loader, workers = None, 0

    def __init__(self, name: str, batch: Any) -> None:
        self.name, self.dataset = name, [batch]
        self.normalizers: MutableMapping[str, Any] = {}

    @staticmethod
    def collate(samples: Sequence[Any]) -> Any:
        return tree.clone(samples[0])

    def new_dataset(self) -> Any:
        return self.dataset

    def new_collate(self) -> Callable[[Sequence[Any]], Any]:
        return self.collate

    def new_loader(self) -> None:
        return None


class Rows(WholeBatch):
    """The samples of that batch, where the script has gathered them from tensors."""

    collate = staticmethod(default_collate)  # type: ignore[assignment]

    def __init__(self, name: str, batch: dict[str, Tensor], rows: int) -> None:
        super().__init__(name, batch)
        self.dataset = [{key: field[row].detach() for key, field in batch.items()} for row in range(rows)]


class Absent:
    """A split that the run did not show. Each of its parts raises why."""

    def __init__(self, name: str, reason: NoetherError | Undecided) -> None:
        self.name, self._reason = name, reason

    def __getattr__(self, _: str) -> Any:
        raise self._reason


def wrapped(dataset: Any) -> Iterator[Any]:
    """A dataset, and those that it is a `Subset` of."""
    yield dataset
    if isinstance(dataset, Subset):
        yield from wrapped(dataset.dataset)
