"""Any `torch.nn.Module`, as a `Model` whose parameters and checkpoints keep the module's own names."""

from collections.abc import Iterator
from typing import Any

import torch

from noether.adapters.routing import WHOLE_BATCH, ForwardSignature
from noether.core.models import Model
from noether.core.schemas.models import ModelBaseConfig
from noether.errors import ConfigError


class PlainModelConfig(ModelBaseConfig):
    name: str = "model"
    recipe: Any


class PlainModel(Model):
    def __init__(self, model_config: PlainModelConfig, **kwargs: Any) -> None:
        super().__init__(model_config=model_config, **kwargs)
        recipe = model_config.recipe
        module = recipe.build()
        if not isinstance(module, torch.nn.Module):
            raise ConfigError(f"{recipe.name} gives a {type(module).__name__}, not a torch.nn.Module", at=recipe.at)
        self.module = module
        self.signature = ForwardSignature(module)

    def forward(self, *args: Any, **inputs: Any) -> Any:
        """Inputs go by keyword where the module has parameters of those names, and otherwise in order."""
        if WHOLE_BATCH not in inputs and self.signature.takes_keywords(inputs):
            return self.module(*args, **inputs)
        return self.module(*args, *inputs.values())

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        yield from self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.load_state_dict(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        self.module.to(*args, **kwargs)  # the module may override it
        return super().to(*args, **kwargs)


def own_module(model: torch.nn.Module) -> torch.nn.Module:
    """The module that the user wrote."""
    return model.module if isinstance(model, PlainModel) else model
