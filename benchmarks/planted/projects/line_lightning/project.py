"""Fit a straight line to noisy readings, with Lightning's manual optimization."""

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset


class Readings(L.LightningDataModule):
    def __init__(self, size, batch_size):
        super().__init__()
        self.size, self.batch_size = size, batch_size

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        x = 100 * torch.rand(self.size, 1, generator=generator)
        y = 2 * x + 1 + 4 * torch.randn(self.size, 1, generator=generator)
        order = torch.randperm(self.size, generator=generator)
        cut = int(0.8 * self.size)
        train, val = order[:cut], order[cut:]
        x = (x - x[train].mean()) / x[train].std()
        y = (y - y[train].mean()) / y[train].std()
        self.train_set = TensorDataset(x[train], y[train])
        self.val_set = TensorDataset(x[val], y[val])

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.batch_size)


class Line(L.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.save_hyperparameters()
        self.automatic_optimization = False
        self.linear = nn.Linear(1, 1)

    def forward(self, x):
        return self.linear(x)

    def training_step(self, batch, batch_idx):
        x, y = batch
        optimizer = self.optimizers()
        loss = F.mse_loss(self(x), y)
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()
        self.log("train_loss", loss)
        return loss.detach()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()

    def validation_step(self, batch, batch_idx):
        x, y = batch
        self.log("val_mae", (self(x) - y).abs().mean())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, gamma=0.8)]
