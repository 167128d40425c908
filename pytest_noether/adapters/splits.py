"""What the splits of every kind of project have in common."""

import contextlib
from collections.abc import Callable, MutableMapping
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from noether_base.config.splits import SplitRoles
from noether_base.containment import downloading
from noether_base.data_errors import NoSuchSplitError
from noether_base.diagnosis import blame
from noether_base.errors import KeyPath
from noether_base.seeding import derive_seed, seeded
from pytest_noether.builds import Builds, with_own_time_limit
from pytest_noether.project import Split

Collate = Callable[[Any], Any]


class Forwarding:
    """Has the attributes of the object that it wraps, beside its own."""

    _wrapped: Any

    def __getattr__(self, name: str) -> Any:
        # `__getitems__` would let a loader bypass the wrapper, and `_wrapped` is absent while it is copied.
        if name == "_wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self._wrapped, name)


class BuiltSplit:
    """A `Split` over two functions that build its parts."""

    def __init__(
        self, name: str, builds: Builds, dataset: Callable[[], Any], collate: Callable[[], Collate], workers: int = 0
    ) -> None:
        self.name, self._builds, self._workers = name, builds, workers
        self._build_dataset, self._build_collate = dataset, collate

    def key(self, *keys: str) -> KeyPath:
        return ("datasets", self.name, *keys)

    @property
    def dataset(self) -> Any:
        return self._builds.once(("dataset", self.name), partial(with_own_time_limit, self._seeded_dataset))

    @property
    def collate(self) -> Collate:
        return self._builds.once(("pipeline", self.name), partial(with_own_time_limit, self.new_collate))

    @property
    def loader(self) -> DataLoader[Any] | None:
        return None

    @property
    def workers(self) -> int:
        return self._workers if self.loader is None else self.loader.num_workers

    @property
    def normalizers(self) -> MutableMapping[str, Any]:
        return {}

    def normalizing_part(self) -> Any:
        """An object with the dataset's `normalizers` and `denormalize` that needs no data; `None` if it has none."""
        return None

    def new_dataset(self) -> Any:
        return self._seeded_dataset()

    def new_loader(self) -> DataLoader[Any] | None:
        return None

    def new_collate(self) -> Collate:
        with blame(self.key("pipeline", "kind")):
            return self._build_collate()

    def _seeded_dataset(self) -> Any:
        # The stream that `noether-train` builds it with, so that a random split is the same there.
        with blame(self.key("kind")), downloading(), seeded(derive_seed(self._builds.seed, "dataset", self.name)):
            return self._build_dataset()


class Data:
    """A config's splits, with their roles."""

    def __init__(self, splits: dict[str, BuiltSplit], roles: SplitRoles) -> None:
        self.splits, self.roles = splits, roles
        self.named = list(splits)
        """Those that the config itself names, and that a run is given."""

    def present(self) -> dict[str, Split]:
        """The named splits that exist, all built: a broken one is to blame, and not the model that is handed it."""
        found: dict[str, Split] = {}
        for split in map(self.splits.__getitem__, self.named):
            with contextlib.suppress(NoSuchSplitError):
                split.dataset, split.collate  # noqa: B018
                found[split.name] = split
        return found

    def has_samples(self, name: str) -> bool:
        """False if a split shows only whole batches, each of which then is one of its samples."""
        return True

    def evaluation_loaders(self, split: str) -> list[str]:
        return [split]

    def training_set_beside(self, name: str) -> str:
        return self.roles.training
