"""Callbacks that fire every so many epochs, updates or samples."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any, Literal, Protocol

import numpy as np
import torch

from noether.core.callbacks.base import CallbackBase
from noether.core.schemas.callbacks import CallBackBaseConfig, PeriodicDataIteratorCallbackConfig
from noether_base import tree
from noether_base.errors import ConfigError, NoetherError, did_you_mean
from noether_base.progress import UpdateCounter

IntervalType = Literal["epoch", "update", "sample", "eval"]


class Periodic(Protocol):
    every_n_epochs: int | None
    every_n_updates: int | None
    every_n_samples: int | None


def elapsed_interval(periodic: Periodic, counter: UpdateCounter) -> IntervalType | None:
    """The type of the interval that the last update completed, if it did."""
    if periodic.every_n_updates:
        return None if counter.update % periodic.every_n_updates else "update"
    if periodic.every_n_epochs:
        return "epoch" if counter.is_full_epoch and counter.epoch % periodic.every_n_epochs == 0 else None
    if periodic.every_n_samples and counter.sample % periodic.every_n_samples < counter.effective_batch_size:
        return "sample"
    return None


class PeriodicCallback(CallbackBase):
    """Subclasses define `periodic_callback`."""

    def __init__(self, callback_config: CallBackBaseConfig, **kwargs: Any) -> None:
        super().__init__(**{"name": callback_config.id, **kwargs})
        self.every_n_epochs = callback_config.every_n_epochs
        self.every_n_updates = callback_config.every_n_updates
        self.every_n_samples = callback_config.every_n_samples
        self.batch_size = callback_config.batch_size

    def periodic_callback(self, *, interval_type: IntervalType, update_counter: UpdateCounter, **kwargs: Any) -> None:
        """Called when the interval has elapsed, with the model in eval mode."""

    def is_due(self, update_counter: UpdateCounter) -> bool:
        return elapsed_interval(self, update_counter) is not None

    def after_update(self, *, update_counter: UpdateCounter) -> None:
        interval_type = elapsed_interval(self, update_counter)
        if interval_type in ("update", "sample"):
            self._fire(interval_type, update_counter)

    def after_epoch(self, *, update_counter: UpdateCounter) -> None:
        if elapsed_interval(self, update_counter) == "epoch":
            self._fire("epoch", update_counter)

    def at_eval(self, *, update_counter: UpdateCounter) -> None:
        self._fire("eval", update_counter)

    def _fire(self, interval_type: IntervalType, update_counter: UpdateCounter) -> None:
        self.periodic_callback(interval_type=interval_type, update_counter=update_counter)


class _Batches(Iterator[Any]):
    """Batches alone for an overridden `periodic_callback`, and with their sample counts for the built-in one."""

    def __init__(self, counted: Iterator[tuple[Any, int]]) -> None:
        self.counted = counted

    def __next__(self) -> Any:
        return next(self.counted)[0]


class PeriodicDataIteratorCallback(PeriodicCallback):
    """Passes over one dataset. Subclasses define `process_data`, and usually `process_results`."""

    def __init__(
        self, callback_config: PeriodicDataIteratorCallbackConfig, development: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(callback_config, **kwargs)
        self.dataset_key = callback_config.dataset_key
        self.development = development
        self.batch_samples = self.batch_size or 1
        """How many samples are in the batch that `process_data` is given."""
        if self.data_container is not None and self.dataset_key not in self.data_container.datasets:
            raise ConfigError(
                f"{type(self).__name__} reads the dataset {self.dataset_key!r}, which the config does not have",
                hint=did_you_mean(self.dataset_key, self.data_container.datasets),
            )

    def process_data(self, batch: Any, *, trainer_model: Any) -> Any:
        """Compute something from one batch, which is already on the device."""
        raise NotImplementedError(f"{type(self).__name__} does not define process_data")

    def process_results(self, results: Any, *, interval_type: IntervalType, update_counter: UpdateCounter) -> None:
        """Receives what `process_data` returned, joined over all batches of all ranks."""

    def join_results(self, per_batch: list[Any]) -> Any:
        """What `process_results` receives."""
        return collate_results(per_batch)

    def periodic_callback(self, *, interval_type: IntervalType, update_counter: UpdateCounter, **kwargs: Any) -> None:
        @torch.no_grad()
        def evaluate() -> list[Any]:
            per_batch = []
            for batch, samples in kwargs["data_iter"].counted:
                self.batch_samples = samples
                per_batch.append(self.process_data(batch, trainer_model=kwargs["trainer_model"]))
            return per_batch

        results = self.join_results(self.trainer.feeds.gather_results(evaluate))
        self.process_results(results, interval_type=interval_type, update_counter=update_counter)

    def _fire(self, interval_type: IntervalType, update_counter: UpdateCounter) -> None:
        batch_size = self.batch_size or self.trainer.micro_batch_size
        with closing(self.trainer.feeds.evaluation(self.dataset_key, batch_size)) as counted:
            self.periodic_callback(
                interval_type=interval_type,
                update_counter=update_counter,
                data_iter=_Batches(counted),
                trainer_model=self.model,
                batch_size=batch_size,
            )


def collate_results(per_batch: Sequence[Any]) -> Any:
    """Stack numbers and 0-d tensors, join other tensors along axis 0, and gather anything else in a list."""
    return _collate(per_batch, "") if per_batch else None


def _collate(values: Sequence[Any], path: str) -> Any:
    what = f"{path!r} of the result" if path else "the result"
    forms = [_form(value) for value in values]
    for position, form in enumerate(forms):
        if form != forms[0]:
            raise NoetherError(
                f"process_data: {what} is {forms[0]} for batch 0, and {form} for batch {position}",
                hint="Return the same structure for every batch.",
            )
    first = values[0]
    if first is None:
        return None
    if forms[0] == "numeric":
        return _join(values, what)
    inside = [tree.children(value) or {} for value in values]
    if tree.children(first) is None:
        return [item for value in values for item in value] if isinstance(first, list) else list(values)
    joined = {key: _collate([of[key] for of in inside], f"{path}.{key}".lstrip(".")) for key in inside[0]}
    return list(joined.values()) if type(first) in (list, tuple) else tree.rebuild(first, joined)


def _form(value: Any) -> str:
    if value is None:
        return "None"
    is_array = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
    if is_array or isinstance(value, torch.Tensor | int | float):
        return "numeric"
    inside = tree.children(value)
    name = f"a {type(value).__name__}"
    if inside is None:
        return name
    return f"{name} of {len(inside)}" if type(value) in (list, tuple) else f"{name} of {sorted(map(str, inside))}"


def _join(values: Sequence[Any], what: str) -> torch.Tensor:
    if all(isinstance(value, int | float) for value in values):
        return torch.tensor(values)
    device = next((value.device for value in values if isinstance(value, torch.Tensor)), None)
    tensors = [torch.atleast_1d(torch.as_tensor(value, device=device)) for value in values]
    for position, tensor in enumerate(tensors):
        if tensor.shape[1:] != tensors[0].shape[1:]:
            raise NoetherError(
                f"process_data: {what} has shape {tuple(tensors[0].shape)} for batch 0, and {tuple(tensor.shape)} "
                f"for batch {position}",
                hint="Results are joined along axis 0, so reduce or flatten the axes whose size varies.",
            )
    return torch.cat(tensors)
