"""Save checkpoints."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any

import torch

from noether.errors import NoetherError, NoetherWarning
from noether.training.checkpoints.files import file_name, write_set
from noether.training.checkpoints.state import callback_states, iteration_of
from noether.training.finite import non_finite_parameters

if TYPE_CHECKING:
    from noether.core.models import ModelBase
    from noether.training.trainers.base import BaseTrainer


def optimizer_part(position: int) -> str:
    return f"optim{position or ''}"


def state_outside_parts(model: ModelBase) -> dict[str, Any]:
    """The buffers of a composite model that belong to none of its submodels."""
    parts = set(model.get_named_models().values())
    if model in parts:
        return {}
    prefixes = tuple(f"{name}." for name, module in model.named_modules(remove_duplicate=False) if module in parts)
    return {key: value for key, value in model.state_dict().items() if not key.startswith(prefixes)}


class CheckpointWriter:
    """Writes only on rank 0 and only with a `path_provider`, and never weights that training has made non-finite."""

    def __init__(self, trainer: BaseTrainer) -> None:
        self.after_callbacks: list[Callable[[], None]] = []
        """Saves that wait for the update's other callbacks, so as to hold their state too."""
        self.model_config: Any = None
        """The model's section as it may be written to disk. The validated config could hold a resolved secret."""
        self._trainer = trainer
        self._non_finite_by_design: list[str] = []
        self._inspected = False

    def prepare(self, model: ModelBase) -> None:
        callback_states(self._trainer.callbacks)  # a clash of ids should not wait for the first checkpoint
        if self._trainer.path_provider is not None:
            self._non_finite_by_design = non_finite_parameters(model)

    def save(
        self,
        model: ModelBase,
        tag: str,
        *,
        weights: bool = True,
        optim: bool = True,
        model_names: Collection[str] | None = None,
    ) -> None:
        """With both weights and optimizers, the checkpoint can be resumed."""
        if not self._is_writing():
            return
        contents: dict[str, dict[str, Any]] = {}
        for name, part in model.get_named_models().items():
            if model_names is None or name in model_names:
                if weights:
                    contents[file_name(name, tag, "model")] = self._weights(model, part.state_dict(), tag)
                for position, optimizer in enumerate(part.optimizers() if optim else ()):
                    contents[file_name(name, tag, optimizer_part(position))] = optimizer.state_dict()
        if weights and model_names is None and (rest := state_outside_parts(model)):
            contents[file_name(model.name, tag, "model")] = self._weights(model, rest, tag)
        if optim:
            contents[file_name(model.name, tag, "trainer")] = self._trainer.state_dict()
        self._write(model, contents)

    def save_modules(self, model: ModelBase, modules: Mapping[str, torch.nn.Module], tag: str) -> None:
        """Save the weights of parts of the model under names of their own."""
        if self._is_writing():
            self._write(
                model,
                {file_name(n, tag, "model"): self._weights(model, m.state_dict(), tag) for n, m in modules.items()},
            )

    def save_postponed(self) -> None:
        while self.after_callbacks:
            self.after_callbacks.pop(0)()

    def _is_writing(self) -> bool:
        return self._trainer.path_provider is not None and self._trainer.ranks.rank == 0

    def _weights(self, model: ModelBase, state_dict: dict[str, Any], tag: str) -> dict[str, Any]:
        paths, config_class = self._trainer.path_provider, type(model.model_config)
        return {
            "state_dict": state_dict,
            "checkpoint_tag": tag,
            "run_id": paths and paths.run_id,
            "model_config": self.model_config,
            "config_kind": f"{config_class.__module__}.{config_class.__qualname__}",
        }

    def _write(self, model: ModelBase, contents: dict[str, dict[str, Any]]) -> None:
        trainer = self._trainer
        assert trainer.path_provider is not None
        trainer.updater.watch.check()
        if broken := [name for name in non_finite_parameters(model) if name not in self._non_finite_by_design]:
            raise NoetherError(
                f"{broken[0]} is not finite after update {trainer.update_counter.update}, so no checkpoint was saved",
                hint="The loss was finite, so look for a NaN gradient, such as that of sqrt or norm at 0.",
            )
        folder, iteration = trainer.path_provider.checkpoint_path, iteration_of(trainer.update_counter)
        write_set(folder, {name: {**content, "training_iteration": iteration} for name, content in contents.items()})
        if not self._inspected and any(name.endswith("_trainer.th") for name in contents):
            self._inspected = True
            for name in contents:
                if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(folder / name):
                    warnings.warn(
                        f"{name} holds {', '.join(sorted(unsafe))}, which resuming will refuse to load. Keep each "
                        "state_dict to tensors, numbers and strings in dicts, lists and tuples.",
                        NoetherWarning,
                        stacklevel=1,
                    )
