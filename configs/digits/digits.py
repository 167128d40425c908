"""A classifier on real data: 1,797 handwritten digits of 8 by 8 pixels. README.md credits the data."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.core.models import Model
from noether.core.schemas.dataset import DatasetBaseConfig
from noether.core.schemas.models import ModelBaseConfig
from noether.data import Dataset, with_normalizers
from noether.training.trainers import BaseTrainer


class Digits(Dataset):
    """All the digits. The config's wrappers split them."""

    def __init__(self, dataset_config: DatasetBaseConfig):
        super().__init__(dataset_config=dataset_config)
        rows = torch.from_numpy(np.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=","))
        self.images = rows[:, :64].float().reshape(-1, 1, 8, 8)
        self.labels = rows[:, 64].long().tolist()

    def __len__(self) -> int:
        return len(self.labels)

    @with_normalizers
    def getitem_image(self, idx: int) -> torch.Tensor:
        return self.images[idx]

    def getitem_label(self, idx: int) -> torch.Tensor:
        return torch.tensor(self.labels[idx])


class DigitNetConfig(ModelBaseConfig):
    width: int


class DigitNet(Model):
    def __init__(self, model_config: DigitNetConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        width = model_config.width
        self.layers = nn.Sequential(
            nn.Conv2d(1, width, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(width, 2 * width, kernel_size=3, stride=2, padding=1),
            nn.GELU(),
            nn.Flatten(),
            nn.Dropout(0.2),
            nn.Linear(2 * width * 4 * 4, 10),
        )

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.layers(image)}


class Classification(BaseTrainer):
    def loss_compute(self, forward_output: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]):
        return {"cross_entropy": nn.functional.cross_entropy(forward_output["logits"], targets["label"])}


class Accuracy(PeriodicDataIteratorCallback):
    def process_data(self, batch: dict[str, torch.Tensor], **kwargs) -> dict[str, torch.Tensor]:
        # One entry per sample, so that a short last batch counts for no more than its size.
        predicted = self.model(image=batch["image"])["logits"].argmax(dim=1)
        return {"correct": (predicted == batch["label"]).float()}

    def process_results(self, results: dict[str, torch.Tensor], **kwargs) -> None:
        self.writer.add_scalar(f"accuracy/{self.dataset_key}", results["correct"].mean(), logger=self.logger)
