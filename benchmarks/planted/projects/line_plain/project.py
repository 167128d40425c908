"""Fit a straight line to noisy readings."""

import torch
from torch import nn
from torch.utils.data import Dataset

X_MEAN, X_STD = 50.0, 28.9
Y_MEAN, Y_STD = 101.0, 57.9


class Readings(Dataset):
    def __init__(self, size, seed):
        generator = torch.Generator().manual_seed(seed)
        self.x = 100 * torch.rand(size, 1, generator=generator)
        self.y = 2 * self.x + 1 + 4 * torch.randn(size, 1, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = (self.x[index] - X_MEAN) / X_STD
        y = (self.y[index] - Y_MEAN) / Y_STD
        return x, y


class Line(nn.Module):
    def __init__(self):
        super().__init__()
        self.slope = nn.Parameter(0.1 * torch.randn(1, 1))
        self.intercept = nn.Parameter(torch.zeros(1))

    def forward(self, x):
        return x @ self.slope + self.intercept


def squared_error(prediction, target):
    return (prediction - target).square().mean()
