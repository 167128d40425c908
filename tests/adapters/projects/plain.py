"""Plain PyTorch in many forms."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset


class Pair(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor


@dataclass
class Record:
    x: torch.Tensor
    y: torch.Tensor
    name: str


@dataclass
class Prediction:
    value: torch.Tensor
    hidden: torch.Tensor


FORMS = {
    "tensor": lambda x, y, i: x,
    "tuple": lambda x, y, i: (x, y),
    "numpy": lambda x, y, i: (x.numpy(), y.numpy()),
    "named": lambda x, y, i: Pair(x, y),
    "dataclass": lambda x, y, i: Record(x, y, f"row {i}"),
    "dict": lambda x, y, i: {"x": x, "y": y},
    "nested": lambda x, y, i: {"x": x, "y": y.numpy(), "meta": {"row": i, "weight": i / 7, "name": f"row {i}"}},
    "renamed": lambda x, y, i: {"features": x, "y": y},
    "grouped": lambda x, y, i: ((x, x.flip(0).square()), y),
    "triple": lambda x, y, i: (x, torch.ones(1), y),
}


class Rows(Dataset):
    def __init__(self, form="tuple", size=32, seed=0):
        self.form = form
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        x = self.x[index]
        return FORMS[self.form](x, x.roll(1) * 0.5, index)

    @classmethod
    def of_dicts(cls, size):
        return cls("dict", size)


class MoreRows(Rows):
    def __init__(self, copies=1, **kwargs):
        super().__init__(**kwargs)
        self.x = self.x.repeat(copies, 1)


class Stream(IterableDataset):
    def __init__(self, form="tuple"):
        self.rows = Rows(form)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


class Net(nn.Module):
    def __init__(self, returns="tensor", width=8, activation=nn.Tanh):
        super().__init__()
        self.returns = returns
        self.body, self.head = nn.Sequential(nn.Linear(3, width), activation()), nn.Linear(width, 3)

    def forward(self, x):
        hidden = self.body(x)
        value = self.head(hidden)
        return {
            "tensor": value,
            "tuple": (value, hidden),
            "mapping": {"value": value, "hidden": hidden},
            "single": {"value": value},
            "dataclass": Prediction(value, hidden),
        }[self.returns]


class OwnLoss(Net):
    def forward(self, x, y):
        value = self.head(self.body(x))
        loss = nn.functional.mse_loss(value, y)
        return {"tensor": loss, "tuple": (value, loss), "mapping": {"value": value, "loss": loss}}[self.returns]


class TwoInputs(Net):
    def forward(self, first, second):
        return super().forward(first) + self.body(second)[:, :3]


class WholeBatch(Net):
    def forward(self, batch):
        return {"loss": nn.functional.mse_loss(super().forward(batch["x"]), batch["y"])}


class Lenient(Net):
    def __init__(self, hidden_width=8, **ignored):
        super().__init__(width=hidden_width)


def lazy_net():
    return nn.Sequential(nn.LazyLinear(8), nn.LayerNorm(8), nn.Tanh(), nn.LazyLinear(3))


def error(output, target, power=2):
    value = output[0] if isinstance(output, tuple) else output["value"] if isinstance(output, dict) else output.value
    return (value - target).abs().pow(power).mean()


def collate(samples, scale):
    return {"x": scale * torch.stack([x for x, _ in samples]), "y": torch.stack([y for _, y in samples])}
