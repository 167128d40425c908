"""What changes, saves and moves the model's state."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from tests.checks.harness import fails
from tests.checks.model_parts import RAGGED, clean, config, linear, lit, net, noether_config, with_lengths


def buffer(make, persistent=True):
    return lambda: nn.Buffer(make(), persistent=persistent)


def counts(is_guarded):
    def forward(m, x):
        if m.training or not is_guarded:
            m.seen += len(x)
        return m.a(x)

    return net(forward, seen=buffer(lambda: torch.zeros(())))


def keeps_the_last_mean(m, x):
    m.mean = x.mean(0)
    return m.a(x)


def running_mean(m, x):
    if m.training:
        m.mean = 0.5 * m.mean + 0.5 * float(x.mean())
    return m.a(x - m.mean)


def follows_the_student(m, x, y):
    with torch.no_grad():
        m.teacher.weight.lerp_(m.a.weight + 1, 0.1)
        m.centre.lerp_(m.teacher(x).mean(0), 0.1)
    return F.mse_loss(m.a(x), y - m.centre)


def frozen_teacher():
    return nn.Linear(4, 3).requires_grad_(False)


def plus(make):
    return config(net(lambda m, x: m.a(x) + make(x)))


def plus_constant(m, x):
    return m.a(x) + m.constant


def moves_when_needed(m, x):
    if m.constant.device != x.device:
        m.constant = m.constant.to(x.device)
    return plus_constant(m, x)


def move_constant(m):
    m.constant = m.constant.to(m.device)


def packed(m, x, lengths):
    return m.a(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))[1][0]


def weighted_loss(weights):
    return config(net(), lambda output, y: (weights(y) * (output - y).square()).mean())


class Weights(nn.Module):
    def __init__(self, wrap=lambda tensor: tensor):
        super().__init__()
        self.weights = wrap(torch.from_numpy(np.ones(3, np.float32)))

    def forward(self, output, y):
        return (self.weights * (output - y).square()).mean()


FAULTS = {
    "counts in eval": ("model::stateless", config(counts(is_guarded=False)), "seen"),
    "keeps the last batch": (
        "model::stateless",
        config(net(keeps_the_last_mean, mean=buffer(lambda: torch.zeros(4)))),
        "changes 1 entries",
    ),
    "counts in Lightning": (
        "model::stateless",
        config(lit(lambda m, x, y: F.mse_loss(m.a(x), y), a=counts(is_guarded=False))),
        "a.seen",
    ),
    "random and not saved": (
        "model::reloads",
        config(net(plus_constant, constant=buffer(lambda: torch.randn(3), persistent=False))),
        "constant differs and is not saved",
    ),
    "statistic in an attribute": ("model::reloads", config(net(running_mean, mean=float)), "gives another"),
    "attribute": ("model::devices", config(net(plus_constant, constant=lambda: torch.ones(3))), "attribute constant"),
    "zeros": ("model::devices", plus(lambda x: torch.zeros(3)), "the result of zeros at tests/checks/test_model_state"),
    "arange up to a tensor": ("model::devices", plus(lambda x: torch.arange(x.new_tensor(3))), "result of arange"),
    "from NumPy": ("model::devices", plus(lambda x: torch.from_numpy(np.ones(3, np.float32))), "from_numpy"),
    "to NumPy": ("model::devices", plus(lambda x: x.numpy().size), "read by NumPy"),
    "left on the CPU": ("model::devices", plus(lambda x: x.cpu()[:, :3]), "the result of cpu"),
    "indexed from the device": ("model::devices", plus(lambda x: torch.eye(3)[x[:, :3].argmax(1)]), "in getitem"),
    "lengths on the device": (
        "model::devices",
        config(net(packed, a=lambda: nn.GRU(4, 3)), samples=RAGGED, collate=with_lengths),
        "is given lengths on the device",
    ),
    "made in the loss": ("trainer::devices", weighted_loss(lambda y: torch.ones(3)), "the result of ones"),
    "attribute of the loss": ("trainer::devices", config(net(), Weights), "trainer.loss.weights"),
    "attribute of the trainer": ("trainer::devices", noether_config("Weighted"), "trainer.weights"),
}

CORRECT = {
    "counts in training": config(counts(is_guarded=True)),
    "the step updates a teacher": config(
        lit(follows_the_student, teacher=frozen_teacher, centre=buffer(lambda: torch.zeros(3)))
    ),
    "random and saved": config(net(plus_constant, constant=buffer(lambda: torch.randn(3)))),
    "constant and not saved": config(net(plus_constant, constant=buffer(lambda: torch.ones(3), persistent=False))),
    "spectral norm": config(net(a=lambda: nn.utils.parametrizations.spectral_norm(linear()()))),
    "one number": config(net(plus_constant, constant=lambda: torch.tensor(1.0))),
    "placed when built": config(net(plus_constant, constant=lambda: torch.ones(3).to("cpu") * 2)),
    "placed when needed": config(net(moves_when_needed, constant=lambda: torch.ones(3))),
    "placed by a Lightning hook": config(
        lit(
            lambda m, x, y: F.mse_loss(m(x), y),
            plus_constant,
            {"on_fit_start": move_constant},
            constant=lambda: torch.ones(3),
        )
    ),
    "given a device": plus(lambda x: torch.zeros(3, device=x.device) + torch.ones(3).to(x) + x.new_ones(3)),
    "indexed from the host": plus(lambda x: x[:, torch.arange(3)]),
    "asks for a GPU": plus(lambda x: torch.ones(3) * x.is_cuda),
    "asks whether there is a GPU": plus(lambda x: torch.ones(3) * torch.cuda.is_available()),
    "buffer of the loss": config(
        net(), type("Buffered", (Weights,), {"__init__": lambda m: Weights.__init__(m, nn.Buffer)})
    ),
    "placed by the trainer": noether_config("WeightedOnDevice"),
}


@pytest.mark.parametrize(("name", "values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(name, values, evidence):
    assert evidence in fails(name, values)


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []
