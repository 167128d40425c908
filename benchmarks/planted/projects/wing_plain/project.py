"""Predict the pressure on wings, from padded point clouds of varying size, with attention."""

import math

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

from noether.core.callbacks import PeriodicDataIteratorCallback

# Measured on the training split.
ANGLE_MEAN, ANGLE_STD = 3.5, 2.71
POSITION_STD = torch.tensor([0.354, 1.73, 0.106])
PRESSURE_MEAN, PRESSURE_STD = -481.0, 894.0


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
    def __init__(self, size, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.wings = [simulate(generator) for _ in range(size)]
        self.augment = augment

    def __len__(self):
        return len(self.wings)

    def __getitem__(self, index):
        angle, position, pressure = self.wings[index]
        if self.augment:
            keep = torch.randperm(len(position))[: int(0.8 * len(position))]
            position, pressure = position[keep], pressure[keep]
        return {
            "angle": (angle - ANGLE_MEAN) / ANGLE_STD,
            "position": position / POSITION_STD,
            "pressure": (pressure - PRESSURE_MEAN) / PRESSURE_STD,
        }


def collate(samples):
    lengths = torch.tensor([len(sample["position"]) for sample in samples])
    return {
        "angle": torch.stack([sample["angle"] for sample in samples]),
        "position": pad_sequence([sample["position"] for sample in samples], batch_first=True),
        "pressure": pad_sequence([sample["pressure"] for sample in samples], batch_first=True),
        "mask": torch.arange(int(lengths.max())) < lengths[:, None],
    }


class PressureNet(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embed_position = nn.Sequential(nn.Linear(3, width), nn.GELU(), nn.Linear(width, width))
        self.embed_angle = nn.Linear(1, width, bias=False)
        self.norm = nn.LayerNorm(width)
        self.attention = nn.MultiheadAttention(width, 2, batch_first=True)
        self.head = nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, 1))

    def forward(self, position, angle, mask):
        x = self.embed_position(position) + self.embed_angle(angle)[:, None]
        h = self.norm(x)
        x = x + self.attention(h, h, h, key_padding_mask=~mask, need_weights=False)[0]
        return self.head(x).squeeze(-1)


def masked_mse(prediction, target):
    squared_error = (prediction - target["pressure"]).square()
    return squared_error[target["mask"]].mean()


class PressureError(PeriodicDataIteratorCallback):
    """The mean absolute error of a wing, in pascals."""

    def process_data(self, batch, **kwargs):
        predicted = self.model(position=batch["position"], angle=batch["angle"], mask=batch["mask"])
        error = PRESSURE_STD * (predicted - batch["pressure"]).abs()
        return {"pascals": (error * batch["mask"]).sum(dim=1) / batch["mask"].sum(dim=1)}

    def process_results(self, results, **kwargs):
        self.writer.add_scalar("error/val", results["pascals"].mean())
