"""A point-cloud regression of the size of the published tutorial, which runs on both implementations of `noether`."""

from typing import Annotated, Any

import torch
from torch import nn

from noether.core.callbacks.periodic import PeriodicDataIteratorCallback
from noether.core.models import Model
from noether.core.schemas.callbacks import PeriodicDataIteratorCallbackConfig
from noether.core.schemas.dataset import PipelineConfig, StandardDatasetConfig
from noether.core.schemas.lib import Discriminated
from noether.core.schemas.models import ModelBaseConfig
from noether.core.schemas.schema import ConfigSchema
from noether.core.schemas.trainers import BaseTrainerConfig
from noether.data import Dataset, with_normalizers
from noether.data.pipeline import MultiStagePipeline
from noether.data.pipeline.collators import DefaultCollator
from noether.data.pipeline.sample_processors import ConcatTensorSampleProcessor, PointSamplingSampleProcessor
from noether.training.trainers import BaseTrainer


class Schema(ConfigSchema):
    development_batch_size: int = 8
    model: Annotated[Any, Discriminated(ModelBaseConfig)] = None
    trainer: Annotated[Any, Discriminated(BaseTrainerConfig)] = None


class CloudsConfig(StandardDatasetConfig):
    root: str | None = None
    length: int
    points: int


class Clouds(Dataset):
    def __init__(self, settings: CloudsConfig) -> None:
        super().__init__(dataset_config=settings)
        self.length, self.points = settings.length, settings.points

    def __len__(self) -> int:
        return self.length

    @with_normalizers
    def getitem_position(self, idx: int) -> torch.Tensor:
        return torch.randn(self.points, 3)

    @with_normalizers
    def getitem_density(self, idx: int) -> torch.Tensor:
        return torch.randn(self.points, 1)

    @with_normalizers
    def getitem_flow(self, idx: int) -> torch.Tensor:
        return torch.randn(self.points, 2)


class SamplingConfig(PipelineConfig):
    kept: int


class Sampling(MultiStagePipeline):
    def __init__(self, settings: SamplingConfig) -> None:
        sampler = PointSamplingSampleProcessor(items=["position", "density", "flow"], num_points=settings.kept)
        joiner = ConcatTensorSampleProcessor(items=["position", "density"], target_key="features", dim=1)
        super().__init__([DefaultCollator(items=["features", "flow"])], [sampler, joiner], [])


def layers(width: int, depth: int, activation: str = "ReLU") -> nn.Sequential:
    hidden = [nn.Linear(width if level else 4, width) for level in range(depth)]
    return nn.Sequential(*(part for each in hidden for part in (each, getattr(nn, activation)())), nn.Linear(width, 2))


class NetConfig(ModelBaseConfig):
    name: str = "net"
    width: int
    depth: int
    activation: str


class Net(Model):
    def __init__(self, model_config: NetConfig, **kwargs: Any) -> None:
        super().__init__(model_config=model_config, **kwargs)
        self.layers = layers(model_config.width, model_config.depth, model_config.activation)

    def forward(self, features: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"flow": self.layers(features)}


class Regression(BaseTrainer):
    def loss_compute(self, forward_output: Any, targets: Any) -> dict[str, torch.Tensor]:
        return {"mse": nn.functional.mse_loss(forward_output["flow"], targets["flow"])}


class ErrorConfig(PeriodicDataIteratorCallbackConfig):
    name: str = "error"


class Error(PeriodicDataIteratorCallback):
    def __init__(self, callback_config: ErrorConfig, **kwargs: Any) -> None:
        super().__init__(callback_config=callback_config, **kwargs)

    def process_data(self, batch: Any, **_: Any) -> torch.Tensor:
        return nn.functional.mse_loss(self.model(features=batch["features"])["flow"], batch["flow"])
