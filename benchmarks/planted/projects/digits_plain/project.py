"""Classify handwritten digits with a small residual network."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from noether.core.callbacks import PeriodicDataIteratorCallback

MEAN, STD = 0.305, 0.376  # of the training split, on a scale of 0 to 1


class Digits(Dataset):
    def __init__(self, path, split, augment):
        rows = np.loadtxt(path, delimiter=",", dtype=np.float32)
        rows = rows[np.random.default_rng(0).permutation(len(rows))]
        cut = int(0.8 * len(rows))
        rows = rows[:cut] if split == "train" else rows[cut:]
        self.images = torch.from_numpy(rows[:, :64]).reshape(-1, 1, 8, 8)
        self.labels = torch.from_numpy(rows[:, 64]).long()
        self.augment = augment

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        image = self.images[index] / 16
        if self.augment:
            top, left = torch.randint(3, (2,)).tolist()
            image = F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
            image = image + 0.02 * torch.randn_like(image)
        return {"image": (image - MEAN) / STD, "label": self.labels[index]}


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x):
        return x + F.relu(self.norm(self.conv(x)))


class DigitNet(nn.Module):
    def __init__(self, width, depth, dropout):
        super().__init__()
        self.stem = nn.Conv2d(1, width, 3, padding=1)
        self.blocks = nn.ModuleList([Block(width) for _ in range(depth)])
        self.head = nn.Linear(width * 4 * 4, 10)
        self.dropout = dropout

    def forward(self, image):
        x = self.stem(image)
        for block in self.blocks:
            x = block(x)
        x = F.max_pool2d(x, 2).flatten(1)
        x = F.dropout(x, self.dropout, training=self.training)
        return self.head(x)


class Accuracy(PeriodicDataIteratorCallback):
    def process_data(self, batch, **kwargs):
        predicted = self.model(image=batch["image"]).argmax(dim=1)
        return {"correct": (predicted == batch["label"]).float()}

    def process_results(self, results, **kwargs):
        self.writer.add_scalar("accuracy/val", results["correct"].mean())
