"""Watch the passes over each `DataLoader`, and shorten them."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler
from torch.utils.weak import WeakIdKeyDictionary

from pytest_noether.loops import Epoch, Loader, Site
from pytest_noether.recording.loop.journal import Journal, site, variable_for

_NOTED_INDICES = 64
_RANDOM_SAMPLERS = (RandomSampler, SubsetRandomSampler, WeightedRandomSampler)


class Shortening(Protocol):
    def batches(self, length: int | None) -> int | None:
        """To how many a loader of this length is cut, if at all."""

    def samples(self, loader: DataLoader[Any], indices: Sequence[Any]) -> int:
        """How many of a batch's indices it keeps."""


@dataclass(eq=False)
class Draw:
    """A batch that a loader handed out."""

    epoch: Epoch
    position: int
    indices: Sequence[Any] | None
    updates_before: int
    is_followed: bool = False
    """Whether its tensors were seen to reach a model."""


def sampler_of(loader: DataLoader[Any]) -> Any:
    """What draws the indices, also inside a batch sampler and the wrappers that libraries put around one."""
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    return getattr(batches, "sampler", batches if batches is not None else loader.sampler)


def listed_indices(loader: DataLoader[Any]) -> Any:
    """Those of a loader that reads only a stated part of its dataset, as for one fold."""
    sampler = sampler_of(loader)
    indices = getattr(sampler, "indices", sampler)
    return indices if isinstance(indices, list | tuple | range | np.ndarray | Tensor) else None


def _length(sized: Callable[[Any], int], value: Any) -> int | None:
    try:
        return sized(value)
    except (TypeError, NotImplementedError):
        return None


class LoaderWatch:
    def __init__(self, journal: Journal, shortening: Shortening | None, on_draw: Callable[[Draw, Any], None]) -> None:
        self._journal, self._shortening, self._on_draw = journal, shortening, on_draw
        self._real_length = DataLoader.__len__
        self._sites = WeakIdKeyDictionary()
        self._known = WeakIdKeyDictionary()
        self._by_samples: dict[tuple[Any, ...], Loader] = {}
        self.live: dict[Loader, DataLoader[Any]] = {}
        self.is_drawing = False

    def install(self) -> None:
        self._journal.wrap(DataLoader, "__init__", self._build)
        self._journal.wrap(DataLoader, "__len__", self._measure)
        self._journal.wrap(DataLoader, "__iter__", self._iterate)

    def _build(self, original: Callable[..., None], loader: DataLoader[Any], /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._sites[loader] = site()

    @property
    def has_unread(self) -> bool:
        """Whether a line has built one that is still there, and none that was read."""
        return bool(set(self._sites.values()) - {each.loader.site for each in self._journal.record.epochs})

    def _noted(self, loader: DataLoader[Any]) -> Loader:
        if loader not in self._known:
            built_at: Site = self._sites.get(loader) or site()
            length = _length(self._real_length, loader)
            key = built_at, id(loader.dataset), id(listed_indices(loader)), length
            if key not in self._by_samples:
                sampler = sampler_of(loader)
                shuffles = isinstance(sampler, _RANDOM_SAMPLERS) or getattr(sampler, "shuffle", None) is True
                counts = _length(len, sampler), _length(len, loader.dataset)
                noted = Loader(built_at, length, *counts, key[1:3], shuffles, hasattr(sampler, "set_epoch"))
                noted.cut_to = self._shortening.batches(length) if self._shortening else None
                self._journal.record.loaders.append(noted)
                self._by_samples[key], self.live[noted] = noted, loader  # which keeps those ids taken
            self._known[loader] = self._by_samples[key]
        known: Loader = self._known[loader]
        return known

    def _measure(self, original: Callable[[Any], int], loader: DataLoader[Any]) -> int:
        length, noted = original(loader), self._noted(loader)
        if noted.measured_at is None:
            noted.measured_at = self._journal.now()
        return min(length, noted.cut_to or length)

    def _iterate(self, original: Callable[[Any], Iterator[Any]], loader: DataLoader[Any]) -> Iterator[Any]:
        if self.is_drawing:  # a dataset that is made of loaders
            return original(loader)
        epoch = Epoch(self._noted(loader), site(), self._journal.now(), variable_for(loader))
        self._journal.record.epochs.append(epoch)
        drawn: list[Sequence[Any]] = []
        if self._shortening is not None or not loader.num_workers:
            # On a copy, since torch refuses these changes, and the project's code may read them.
            real, loader = loader, copy.copy(loader)
            vars(loader).update(num_workers=0, timeout=0, pin_memory=False)
            if real.batch_sampler is not None:
                vars(loader)["batch_sampler"] = self._indices(real, epoch, real.batch_sampler, drawn)
        return _Batches(self, original(loader), epoch, drawn)

    def _indices(
        self, loader: DataLoader[Any], epoch: Epoch, batches: Iterable[Any], drawn: list[Sequence[Any]]
    ) -> Iterator[Any]:
        for indices in batches:
            if isinstance(indices, list) and self._shortening is not None:
                kept = self._shortening.samples(loader, indices)
                epoch.loader.has_smaller_batches |= kept < len(indices)
                indices = indices[:kept]
            drawn[:] = [indices]
            if isinstance(indices, list):
                epoch.indices += map(repr, itertools.islice(indices, max(_NOTED_INDICES - len(epoch.indices), 0)))
            yield indices

    def draw(self, batches: Iterator[Any], epoch: Epoch, drawn: list[Sequence[Any]]) -> Any:
        if self._journal.is_closed:
            return next(batches)
        self.is_drawing = True
        try:
            if epoch.batches == epoch.loader.cut_to:
                raise StopIteration
            batch = next(batches)
        except StopIteration:
            epoch.is_finished = True
            raise
        finally:
            self.is_drawing = False
        epoch.batches += 1
        with self._journal:
            self._on_draw(
                Draw(epoch, epoch.batches - 1, drawn[0] if drawn else None, len(self._journal.record.updates)), batch
            )
        return batch


class _Batches:
    """Stands for a loader's iterator. With slots, the record stays out of the snapshot of a model that holds it."""

    __slots__ = ("_batches", "_drawn", "_epoch", "_watch")

    def __init__(self, watch: LoaderWatch, batches: Any, epoch: Epoch, drawn: list[Sequence[Any]]) -> None:
        self._watch, self._batches, self._epoch, self._drawn = watch, batches, epoch, drawn

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._watch.draw(self._batches, self._epoch, self._drawn)

    def __len__(self) -> int:
        loader = self._epoch.loader
        if loader.length is None:
            raise TypeError("the dataset has no length")
        return min(loader.length, loader.cut_to or loader.length)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batches"), name)
