"""The sections that name plain code, once their `kind` has become a recipe."""

from typing import Any, Self

from pydantic import Field

from noether_base.schemas.optimizers import OptimizerConfig, OptimizerConfigs
from noether_base.schemas.strict import StrictConfig
from noether_base.schemas.trainers import TrainerSettings


def assumed_optimizer() -> OptimizerConfig:
    """For a plain model whose config names none."""
    return OptimizerConfig(kind="torch.optim.AdamW", lr=1e-3)


class ModelSettings(StrictConfig):
    optimizer_config: OptimizerConfigs | None = None
    forward_properties: list[str] | None = Field(default_factory=list)
    """The batch keys that `forward` is given, as keywords."""
    is_frozen: bool | None = False


class PlainModelSettings(ModelSettings):
    recipe: Any


class PlainTrainerSettings(TrainerSettings):
    loss: Any = None
    loss_arguments: list[str] | dict[str, str] | None = Field(default=None, min_length=1)
    """What the loss is given in place of the output and the target."""
    lightning: Any = None
    """The `LightningSettings` of a LightningModule, which stand for all of the other keys."""
    shrinks_to_fit: bool = False
    """Nobody chose `effective_batch_size`, so a smaller dataset is one batch and no error."""
    is_length_assumed: bool = False
    """The config states no run length, so it is one epoch."""

    def fitted_to(self, samples: int | None) -> Self:
        if not (self.shrinks_to_fit and samples):
            return self
        return self.model_copy(update={"effective_batch_size": min(self.effective_batch_size, samples)})
