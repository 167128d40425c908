"""Regression on point clouds: the pressure on the surface of a wing, given its angle of attack."""

import math
from typing import Literal

import torch
from torch import nn

from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.core.models import Model
from noether.core.schemas.dataset import DatasetBaseConfig, PipelineConfig
from noether.core.schemas.models import ModelBaseConfig
from noether.data import Dataset, MultiStagePipeline, with_normalizers
from noether.data.pipeline.collators import DefaultCollator
from noether.data.pipeline.sample_processors import PointSamplingSampleProcessor
from noether.training.trainers import BaseTrainer

HALF_CHORD, HALF_THICKNESS, HALF_SPAN = 0.5, 0.15, 3.0  # metres
DYNAMIC_PRESSURE = 1500.0  # pascals


class WingsConfig(DatasetBaseConfig):
    split: Literal["train", "val"]
    num_samples: int
    num_points: int = 256


class Wings(Dataset):
    """Synthetic data: potential flow around an elliptic section, with lift that fades towards the tips."""

    def __init__(self, dataset_config: WingsConfig):
        super().__init__(dataset_config=dataset_config)
        generator = torch.Generator().manual_seed({"train": 0, "val": 1}[dataset_config.split])
        shape = (dataset_config.num_samples, dataset_config.num_points)
        self.angle = 10 * torch.rand(shape[0], 1, generator=generator) - 2  # degrees
        self.around = 2 * math.pi * torch.rand(shape, generator=generator)  # 0 at the trailing edge
        self.along = 2 * torch.rand(shape, generator=generator) - 1  # from tip to tip

    def __len__(self) -> int:
        return len(self.angle)

    @with_normalizers
    def getitem_angle(self, idx: int) -> torch.Tensor:
        return self.angle[idx]

    @with_normalizers
    def getitem_position(self, idx: int) -> torch.Tensor:
        around, along = self.around[idx], self.along[idx]
        return torch.stack([HALF_CHORD * around.cos(), HALF_SPAN * along, HALF_THICKNESS * around.sin()], dim=1)

    @with_normalizers
    def getitem_pressure(self, idx: int) -> torch.Tensor:
        around = self.around[idx]
        angle = self.angle[idx].deg2rad() * (1 - self.along[idx].square()).sqrt()
        stretch = torch.hypot(HALF_CHORD * around.sin(), HALF_THICKNESS * around.cos())
        speed = (HALF_CHORD + HALF_THICKNESS) * ((around - angle).sin() + angle.sin()) / stretch
        return DYNAMIC_PRESSURE * (1 - speed.square()).unsqueeze(1)


class SurfaceSamplingConfig(PipelineConfig):
    num_points: int
    seed: int | None = None


class SurfaceSampling(MultiStagePipeline):
    def __init__(self, config: SurfaceSamplingConfig):
        # One processor for both items, so that each point keeps its own pressure.
        sampling = PointSamplingSampleProcessor(["position", "pressure"], config.num_points, seed=config.seed)
        super().__init__(sample_processors=[sampling], collators=[DefaultCollator(["angle", "position", "pressure"])])


class PressureNetConfig(ModelBaseConfig):
    width: int


class PressureNet(Model):
    def __init__(self, model_config: PressureNetConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        width = model_config.width
        self.embed_position = nn.Linear(3, width)
        self.embed_angle = nn.Linear(1, width, bias=False)
        self.head = nn.Sequential(nn.GELU(), nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, position: torch.Tensor, angle: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"pressure": self.head(self.embed_position(position) + self.embed_angle(angle).unsqueeze(1))}


class PressureTrainer(BaseTrainer):
    def loss_compute(self, forward_output: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]):
        return {"mse": nn.functional.mse_loss(forward_output["pressure"], targets["pressure"])}


class PressureError(PeriodicDataIteratorCallback):
    """Logs the mean absolute error in pascals."""

    def process_data(self, batch: dict[str, torch.Tensor], **kwargs) -> dict[str, torch.Tensor]:
        wings = self.data_container.get_dataset(self.dataset_key)
        predicted = self.model(position=batch["position"], angle=batch["angle"])["pressure"]
        error = wings.denormalize("pressure", predicted) - wings.denormalize("pressure", batch["pressure"])
        return {"pascals": error.abs().mean(dim=(1, 2))}

    def process_results(self, results: dict[str, torch.Tensor], **kwargs) -> None:
        self.writer.add_scalar(f"error/{self.dataset_key}/pascals", results["pascals"].mean(), logger=self.logger)
