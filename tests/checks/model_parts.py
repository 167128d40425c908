"""Small datasets and models for the checks of the model and trainer stages, each written in a line or two."""

import copy

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from noether.core.models import Model
from noether.training.trainers import BaseTrainer

WORDS = 12


def data(make, size=32, seed=0):
    """A dataset of `make(index)`."""

    def build():
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return [make(index) for index in range(size)]

    return build


def length(index):
    return 5 + index * 7 % 10


def tokens(count):
    return torch.randint(1, WORDS, (count,))


VECTORS = data(lambda _: (torch.randn(4), torch.randn(3)))
NUMBERS = data(lambda _: (torch.randn(4), torch.randn(())))
CLASSES = data(lambda i: (torch.randn(4), i % 3))
FLAGS = data(lambda _: (torch.randn(4), torch.randn(3).gt(0).float()))
SERIES = data(lambda _: (torch.randn(6, 4), torch.randn(3)))
PIXELS = data(lambda _: (torch.randn(2, 6, 6), torch.randint(3, (6, 6))))
RAGGED = data(lambda i: (torch.randn(length(i), 4), torch.randn(3)))
TEXT = data(lambda _: tokens(9))


def padded(rows, value=0):
    return pad_sequence(list(rows), batch_first=True, padding_value=value)


def with_mask(samples):
    rows, targets = zip(*samples, strict=True)
    return padded(rows), padded(torch.ones(len(row), dtype=torch.bool) for row in rows), torch.stack(targets)


def with_lengths(samples):
    rows, targets = zip(*samples, strict=True)
    return padded(rows), torch.tensor([len(row) for row in rows]), torch.stack(targets)


def masked_mean(values, mask):
    return (values * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def linear(inputs=4, outputs=3):
    return lambda: nn.Linear(inputs, outputs)


def attention():
    return nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)


def _fill(module, parts):
    for name, make in ({"a": linear()} | parts).items():
        if make is not None:
            setattr(module, name, make())


def net(forward=lambda m, x: m.a(x), **parts):
    """A module class with this `forward`, and an attribute from each factory. `a` is a linear layer from 4 to 3."""

    def build(self):
        nn.Module.__init__(self)
        _fill(self, parts)

    return type("Net", (nn.Module,), {"__init__": build, "forward": forward})


def lit(step, forward=lambda m, x: m.a(x), hooks=None, **parts):
    """The same as a LightningModule, with `step(module, *batch)` as its training step."""

    def build(self):
        lightning.LightningModule.__init__(self)
        _fill(self, parts)

    methods = {
        "__init__": build,
        "forward": forward,
        "training_step": lambda self, batch, _: step(self, *batch),
        "configure_optimizers": lambda self: torch.optim.SGD(self.parameters(), lr=0.01),
    }
    return type("Lit", (lightning.LightningModule,), methods | (hooks or {}))


def with_copy(model, name="teacher", of="a"):
    """The class with a copy of one part, which nothing freezes."""

    def build(self):
        model.__init__(self)
        setattr(self, name, copy.deepcopy(getattr(self, of)))

    return type(model.__name__, (model,), {"__init__": build})


def config(model, loss=F.mse_loss, samples=VECTORS, collate=None, **trainer):
    """`loss=None` leaves the loss to the model."""
    values = {"datasets": {"train": {"kind": samples, "pipeline": collate}}, "model": {"kind": model}}
    if loss is None or issubclass(model, lightning.LightningModule):
        return values
    return values | {"trainer": {"loss": {"kind": loss}, **trainer}}


class Scaled(Model):
    """Keeps constants in a structured buffer."""

    def __init__(self, model_config, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        self.layer = nn.Linear(4, 3)
        self.register_buffer("statistics", {"scale": torch.full((4,), 2.0)})

    def forward(self, x):
        return {"y": self.layer(x * self.statistics["scale"])}


class Squares(BaseTrainer):
    key = "y"

    def loss_compute(self, forward_output, targets):
        return {"mse": F.mse_loss(forward_output[self.key], targets["y"])}


class Misspelt(Squares):
    key = "ys"


class Weighted(Squares):
    def __init__(self, config, **kwargs):
        super().__init__(config=config, **kwargs)
        self.weights = self.place(torch.tensor([1.0, 2.0, 3.0]))

    def place(self, tensor):
        return tensor

    def loss_compute(self, forward_output, targets):
        return {"mse": (self.weights * (forward_output["y"] - targets["y"]).square()).mean()}


class WeightedOnDevice(Weighted):
    def place(self, tensor):
        return tensor.to(self.device)


def noether_config(trainer):
    return {
        "datasets": {"train": {"kind": data(lambda _: {"x": torch.randn(4), "y": torch.randn(3)})}},
        "model": {"kind": f"{__name__}.Scaled", "name": "scaled", "forward_properties": ["x"]},
        "trainer": {
            "kind": f"{__name__}.{trainer}",
            "effective_batch_size": 8,
            "max_epochs": 1,
            "target_properties": ["y"],
            "callbacks": [],
        },
    }
