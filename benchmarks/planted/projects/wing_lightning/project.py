"""Predict the pressure on wings, from padded point clouds of varying size, with a PointNet in Lightning."""

import math

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset


def simulate(generator):
    """One wing: its angle of attack in degrees, surface points in metres, and their pressure in pascals."""
    count = int(torch.randint(24, 65, (), generator=generator))
    angle = 10 * torch.rand(1, generator=generator) - 2
    around = 2 * math.pi * torch.rand(count, generator=generator)
    along = 2 * torch.rand(count, generator=generator) - 1
    position = torch.stack([0.5 * around.cos(), 3 * along, 0.15 * around.sin()], dim=1)
    local_angle = angle.deg2rad() * (1 - along.square()).sqrt()
    stretch = torch.hypot(0.5 * around.sin(), 0.15 * around.cos())
    speed = 0.65 * ((around - local_angle).sin() + local_angle.sin()) / stretch
    return angle, position, 1500 * (1 - speed.square())


class Wings(Dataset):
    def __init__(self, wings, statistics, jitter):
        self.wings, self.statistics, self.jitter = wings, statistics, jitter

    def __len__(self):
        return len(self.wings)

    def __getitem__(self, index):
        angle, position, pressure = self.wings[index]
        if self.jitter:
            position = position + self.jitter * torch.randn_like(position)
        fields = zip((angle, position, pressure), self.statistics, strict=True)
        return tuple((value - mean) / std for value, (std, mean) in fields)


def collate(samples):
    angles, positions, pressures = zip(*samples, strict=True)
    mask = pad_sequence([torch.ones(len(points), dtype=torch.bool) for points in positions], batch_first=True)
    return {
        "angle": torch.stack(angles),
        "position": pad_sequence(positions, batch_first=True),
        "pressure": pad_sequence(pressures, batch_first=True),
        "mask": mask,
    }


class WingData(L.LightningDataModule):
    def __init__(self, size, batch_size):
        super().__init__()
        self.size, self.batch_size = size, batch_size

    def setup(self, stage):
        generator = torch.Generator().manual_seed(0)
        wings = [simulate(generator) for _ in range(self.size)]
        cut = int(0.8 * self.size)
        statistics = [torch.std_mean(torch.cat(field), dim=0) for field in zip(*wings[:cut], strict=True)]
        self.train_set = Wings(wings[:cut], statistics, jitter=0.002)
        self.val_set = Wings(wings[cut:], statistics, jitter=0)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.batch_size, collate_fn=collate)


class PointNet(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, width), nn.GELU())
        self.decoder = nn.Sequential(nn.Linear(2 * width, width), nn.GELU(), nn.Dropout(0.05), nn.Linear(width, 1))
        self.val_errors = []

    def forward(self, position, angle, mask):
        local = self.encoder(torch.cat([position, angle[:, None].expand(-1, position.shape[1], -1)], dim=-1))
        pooled = (local * mask[..., None]).sum(dim=1) / mask.sum(dim=1, keepdim=True)
        return self.decoder(torch.cat([local, pooled[:, None].expand_as(local)], dim=-1)).squeeze(-1)

    def errors(self, batch):
        prediction = self(batch["position"], batch["angle"], batch["mask"])
        return (prediction - batch["pressure"])[batch["mask"]]

    def training_step(self, batch, batch_idx):
        loss = self.errors(batch).square().mean()
        self.log("train_loss", loss, batch_size=len(batch["mask"]))
        return loss

    def validation_step(self, batch, batch_idx):
        self.val_errors.append(self.errors(batch))

    def on_validation_epoch_end(self):
        self.log("val_rmse", torch.cat(self.val_errors).square().mean().sqrt())
        self.val_errors.clear()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode="min", factor=0.5, patience=2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "val_rmse"}}
