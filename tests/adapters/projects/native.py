"""Components that derive from Noether's."""

import torch
from torch import nn

from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.core.models import CompositeModel, Model
from noether.core.schemas import DatasetBaseConfig, ModelBaseConfig, OptimizerConfig
from noether.core.schemas.dataset import PipelineConfig
from noether.data import Dataset, MultiStagePipeline, with_normalizers
from noether.data.pipeline.collators import DefaultCollator
from noether.data.pipeline.sample_processors import PointSamplingSampleProcessor
from noether.training.trainers import BaseTrainer, TrainerResult


class CloudConfig(DatasetBaseConfig):
    points: int = 16
    seed: int = 0


class Cloud(Dataset):
    """The targets are noise."""

    def __init__(self, dataset_config: CloudConfig):
        super().__init__(dataset_config=dataset_config)
        generator = torch.Generator().manual_seed(dataset_config.seed)
        self.x, self.y = torch.randn(2, 48, dataset_config.points, 3, generator=generator)

    def __len__(self):
        return len(self.x)

    def getitem_x(self, idx):
        return self.x[idx]

    @with_normalizers
    def getitem_y(self, idx):
        return self.y[idx]


class ThinningConfig(PipelineConfig):
    keep: int = 8


class Thinning(MultiStagePipeline):
    def __init__(self, config: ThinningConfig):
        thin = PointSamplingSampleProcessor({"x", "y"}, config.keep)
        super().__init__(sample_processors=[thin], collators=[DefaultCollator(["x", "y"])])


class PointwiseConfig(ModelBaseConfig):
    name: str = "pointwise"
    inputs: int = 3
    outputs: int = 3
    fault: str | None = None


class Pointwise(Model):
    def __init__(self, model_config: PointwiseConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        self.first, self.last = nn.Linear(model_config.inputs, 8), nn.Linear(8, model_config.outputs)

    def forward(self, x):
        fault, hidden = self.model_config.fault, self.first(x).tanh()
        if fault == "breakpoint":
            breakpoint()
        if fault == "in place":
            hidden *= 2
        if fault == "nan gradient":
            hidden = hidden + (0 * hidden).sqrt()
        output = self.last(hidden.detach() if fault == "detach" else hidden)
        return output * torch.nan if fault == "nan" else output


class Vague(Model):
    def __init__(self, model_config: PointwiseConfig | None = None, **kwargs):
        super().__init__(model_config=model_config, **kwargs)


class Regression(BaseTrainer):
    def loss_compute(self, forward_output, targets):
        return {"squared": nn.functional.mse_loss(forward_output, targets["y"])}


class Distance(PeriodicDataIteratorCallback):
    def process_data(self, batch, *, trainer_model):
        return {"distance": (trainer_model(x=batch["x"]) - batch["y"]).abs().mean().item()}


class PlayersConfig(ModelBaseConfig):
    each: OptimizerConfig = OptimizerConfig(kind="torch.optim.Adam", lr=2e-3)


class Players(CompositeModel):
    def __init__(self, model_config: PlayersConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        adam = model_config.each
        self.generator = Pointwise(PointwiseConfig(name="generator", optimizer_config=adam))
        self.critic = Pointwise(PointwiseConfig(name="critic", outputs=1, optimizer_config=adam))

    @property
    def submodels(self):
        return {"generator": self.generator, "critic": self.critic}


class Game(BaseTrainer):
    def train_step(self, batch, model):
        softplus, fake = nn.functional.softplus, model.generator(torch.randn_like(batch))
        critic = softplus(-model.critic(batch)).mean() + softplus(model.critic(fake.detach())).mean()
        model.critic.requires_grad_(False)
        generator = softplus(-model.critic(fake)).mean()
        model.critic.requires_grad_(True)
        return TrainerResult(critic + generator, {"critic": critic, "generator": generator})
