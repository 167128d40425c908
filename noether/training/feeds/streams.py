"""Iterable datasets. Every rank reads all of one, in its main process, so the order is always the same."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from typing import Any

from noether_base.errors import NoetherError, NoetherWarning
from noether_base.progress import length_of
from noether_base.seeding import derive_seed, seed_all


def position_of(dataset: Any) -> Any:
    """A copy of the stream's state, or `None` if it offers none."""
    is_stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
    return copy.deepcopy(dataset.state_dict()) if is_stateful else None


@contextmanager
def rewound(dataset: Any, start: Any) -> Iterator[None]:
    """Put a stream at an earlier position for a block, without disturbing whoever is in the middle of reading it."""
    if start is None:
        yield
        return
    position = position_of(dataset)
    dataset.load_state_dict(copy.deepcopy(start))
    try:
        yield
    finally:
        dataset.load_state_dict(position)


class TrainingStream:
    """Hands out the samples of one update after another. What is left of a pass and fills no update is dropped."""

    def __init__(self, dataset: Any, size: int, seed: int) -> None:
        self._dataset, self._size, self._seed = dataset, size, seed
        self._length = length_of(dataset)
        self._samples: Iterator[Any] = iter(())
        self._pass_began: int | None = None
        self._taken_for: int | None = None
        self._last_state = self._state_at(None)
        self._passes_ended = 0
        """Since `_last_state` was taken."""

    def take(self, position: int) -> list[Any]:
        """The samples of that update. Without a length, an empty list says once that a pass has ended."""
        if self._last_state["position"] is None:
            self._last_state["position"] = position
        self._taken_for = position
        if self._pass_began is not None:
            seed_all(derive_seed(self._seed, position))
            wanted = self._size
            if self._length is not None:
                left = self._length - (position - self._pass_began) * self._size
                # Asking for one more than is left lets the dataset's own code notice that the pass is over.
                wanted = self._size if left >= self._size else max(left, 0) + 1
            samples = list(islice(self._samples, wanted))
            if len(samples) == self._size and (self._length is None or left >= self._size):
                return samples
            self._pass_began = None
            if self._length is None:
                self._taken_for, self._passes_ended = None, self._passes_ended + 1
                return []
        seed_all(derive_seed(self._seed, position))
        self._samples, self._pass_began = iter(self._dataset), position
        samples = list(islice(self._samples, self._size))
        if len(samples) < self._size:
            raise NoetherError(
                f"a new pass over the training data gave {len(samples)} samples, and an update needs {self._size}",
                at=("datasets",),
                hint="Lower effective_batch_size, or make __iter__ start again once it has run to its end.",
            )
        return samples

    def state_dict(self, position: int) -> dict[str, Any]:
        """After an update that failed, the dataset is ahead of `position`. Then the last state is the way back."""
        if self._taken_for != position or self._last_state["dataset"] is None:
            self._last_state, self._passes_ended = self._state_at(position), 0
        return self._last_state | {"takes_since": position - self._last_state["position"] + self._passes_ended}

    def _state_at(self, position: int | None) -> dict[str, Any]:
        return {"position": position, "pass_began": self._pass_began, "dataset": position_of(self._dataset)}

    def load_state_dict(self, state: dict[str, Any], position: int) -> None:
        began = state["pass_began"]
        if state["dataset"] is not None:
            self._dataset.load_state_dict(state["dataset"])
            if began is not None:
                self._samples, self._pass_began = iter(self._dataset), began
            earlier = state.get("position", position)
            self._last_state = {"position": earlier, "pass_began": began, "dataset": copy.deepcopy(state["dataset"])}
            for _ in range(state.get("takes_since", 0)):
                earlier += bool(self.take(earlier))
            return
        replayed = range(position if began is None else began, position)
        warnings.warn(
            f"the training data has no state_dict and load_state_dict, so {len(replayed) * self._size} samples are "
            "read again and dropped. The resumed run is exact only if the data comes in the same order again.",
            NoetherWarning,
            stacklevel=1,
        )
        for earlier in replayed:
            self.take(earlier)
