"""The smallest complete project: learn the line y = 2x + 1."""

import torch

from noether import Mean
from noether.core.models import Model
from noether.core.schemas.models import ModelBaseConfig
from noether.data import Dataset
from noether.training.trainers import BaseTrainer

POINTS = torch.linspace(-1, 1, 32).unsqueeze(1)


class Points(Dataset):
    """Each `getitem_<name>` method provides one property of a sample."""

    def __len__(self) -> int:
        return len(POINTS)

    def getitem_x(self, idx: int) -> torch.Tensor:
        return POINTS[idx].clone()

    def getitem_y(self, idx: int) -> torch.Tensor:
        return 2 * POINTS[idx] + 1


class Line(Model):
    def __init__(self, model_config: ModelBaseConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        self.linear = torch.nn.Linear(1, 1)

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"y": self.linear(x)}


class LeastSquares(BaseTrainer):
    def loss_compute(self, forward_output: dict[str, torch.Tensor], targets: dict[str, torch.Tensor]):
        squared_error = (forward_output["y"] - targets["y"]).square()
        # A total and its mass, so that the mean stays exact however a batch is split.
        return {"mse": Mean(squared_error.sum(), squared_error.numel())}
