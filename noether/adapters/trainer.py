"""A trainer made of a loss module or function, or of the loss that the model returns."""

from typing import Any

import torch

from noether import tree
from noether.adapters.model import own_module
from noether.adapters.routing import ForwardSignature, input_names, parts_of, pick, pick_target, target_names
from noether.core.schemas.trainers import BaseTrainerConfig
from noether.data.container import DataContainer
from noether.errors import ConfigError
from noether.training.feeds.streams import length_of
from noether.training.trainers import BaseTrainer
from noether.training.trainers.types import TrainerResult, to_result


class NoLossError(ConfigError):
    """Neither the config nor the model provides a loss."""


class PlainTrainerConfig(BaseTrainerConfig):
    loss: Any = None
    shrinks_to_fit: bool = False
    """Nobody chose `effective_batch_size`, so a smaller data set is one batch and no error."""
    is_length_assumed: bool = False
    """The config states no run length, so it is one epoch."""


class PlainTrainer(BaseTrainer):
    def __init__(self, config: PlainTrainerConfig, data_container: DataContainer, **kwargs: Any) -> None:
        if config.shrinks_to_fit and (length := length_of(data_container.datasets["train"])):
            config = config.model_copy(update={"effective_batch_size": min(config.effective_batch_size, length)})
        super().__init__(config=config, data_container=data_container, **kwargs)
        self.loss = None if config.loss is None else config.loss.build()
        if isinstance(self.loss, torch.nn.Module):
            self.loss.to(self.device)
        self._inputs: list[str] | None = None
        self._targets: list[str] | None = None

    def route(self, batch: Any, model: torch.nn.Module) -> tuple[list[str], list[str]]:
        """The names of the inputs and of the targets, worked out from the first batch."""
        if self._inputs is None or self._targets is None:
            self._inputs = input_names(batch, ForwardSignature(own_module(model)), self.forward_properties)
            declared = list(self.target_properties or [])
            self._targets = declared if self.loss is None else target_names(batch, self._inputs, declared)
        return self._inputs, self._targets

    def train_step(self, batch: Any, model: Any) -> TrainerResult:
        inputs, targets = self.route(batch, model)
        output = model(**pick(batch, inputs))
        return to_result(_own_loss(output) if self.loss is None else self.loss(output, pick_target(batch, targets)))


def _own_loss(output: Any) -> Any:
    """A `loss` entry; or the output itself if it holds only scalars; or the one scalar of a tuple."""
    parts = parts_of(output)
    if parts.get("loss") is not None:
        return parts["loss"]
    scalars = {name: part for name, part in parts.items() if isinstance(part, torch.Tensor) and part.ndim == 0}
    if len(scalars) == 1 and (len(parts) == 1 or isinstance(output, tuple | list)):
        return next(iter(scalars.values()))
    if scalars and len(scalars) == len(parts):
        return scalars
    raise NoLossError(
        f"there is no loss: the model returns {list(tree.leaves(output))}, and the config names none",
        at=("trainer",),
        hint="Add `trainer: {loss: {kind: torch.nn.MSELoss}}` or another loss. If the model computes its own from "
        "the labels, list those in `forward_properties`.",
    )
