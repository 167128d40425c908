"""Faults in one part of a training step: a rare label, a column, a term, an axis, a backward."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails, passes
from tests.checks.model_parts import FLAGS, PIXELS, RAGGED, clean, config, data, linear, lit, net

BCE = F.binary_cross_entropy_with_logits
ONE = net(a=linear(4, 1))
SOFTMAX = net(lambda m, x: m.a(x).softmax(1))
TAGS = data(lambda _: (torch.randn(4), torch.tensor([1.0, 1.0, 0.0])[torch.randperm(3)]))
SHARES = data(lambda i: (torch.randn(4), torch.randn(3).softmax(0) * (i % 4 > 0)))


def through(forward, backward):
    """A model with this custom activation. `backward` takes the gradient and the input."""

    class Custom(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return forward(x)

        @staticmethod
        def backward(ctx, gradient):
            return backward(gradient, *ctx.saved_tensors)

    apply = Custom.apply
    return config(net(lambda m, x: m.b(apply(m.a(x))), b=linear(3, 3)))


def by_column(combine):
    def loss(out, y):
        total = 0
        for column in range(3):
            total = combine(total, F.mse_loss(out[:, column], y[:, column]))
        return total

    return config(net(), loss)


def segmenting(term, axis=1):
    """Cross-entropy and a term of the Dice score, on masks with unlabelled pixels."""

    def loss(scores, y):
        is_labelled = (y != 255)[:, None]
        given = scores.softmax(axis) * is_labelled
        wanted = F.one_hot(y.clamp(max=2), 3).movedim(-1, 1) * is_labelled
        return F.cross_entropy(scores, y, ignore_index=255) + term(2 * (given * wanted).sum() / (given + wanted).sum())

    masks = data(lambda _: (torch.randn(2, 6, 6), torch.randint(3, (6, 6)).masked_fill(torch.rand(6, 6) < 0.1, 255)))
    return config(net(a=lambda: nn.Conv2d(2, 3, 1)), loss, masks)


def accumulating(act, batches=2):
    def step(module, x, y):
        loss = F.mse_loss(module(x), y)
        act(module, loss)
        return loss

    return config(lit(step)) | {"trainer": {"accumulate_grad_batches": batches}}


def with_price(_):
    features = torch.randn(3)
    price = features[:1] + 0.5 * torch.randn(1)
    return torch.cat([features, 2 * price + 1]), price


def with_powers(_):
    x = torch.rand(1)
    return torch.cat([x, x**2, x**3, x.cos()]), 2 * x + 1


def pictures(noise):
    def make(index):
        image = torch.randn(1, 4, 4) + index % 3
        image[0, -1, -1] = index % 3 / 16
        return image + noise * torch.randn_like(image), index % 3

    return {"kind": data(make, size=128, seed=int(noise > 0))}


def classifying(**datasets):
    return config(net(lambda m, x: m.a(x.flatten(1)), a=linear(16, 3)), F.cross_entropy) | {"datasets": datasets}


def taught(rate):
    class Taught(nn.Module):
        def __init__(self):
            super().__init__()
            self.student = nn.Linear(4, 3)
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

        def forward(self, x):
            if self.training:
                self.teacher.weight.data.lerp_(self.student.weight.data, rate)
            return self.student(x), self.teacher(x)

    values = config(Taught, lambda out, y: F.mse_loss(out[0], y) + F.mse_loss(*out))
    values["model"]["optimizer_config"] = {"kind": "torch.optim.SGD", "lr": 0.1}
    return values


FAULTS = {
    "rare mask of 255": (
        "output_range",
        config(net(), BCE, data(lambda i: (torch.randn(4), torch.eye(3)[i % 3] * (255 if i == 77 else 1)), size=200)),
        "targets from 0 to 255",
    ),
    "softmax for several tags": ("output_range", config(SOFTMAX, F.binary_cross_entropy, TAGS), "sums to 1"),
    "scaled target among the features": ("target_leak", config(ONE, samples=data(with_price, 128)), "a scaled copy"),
    "label as a pixel": ("target_leak", classifying(train=pictures(0.1), val=pictures(0)), "entry 15 of the input"),
    "half of the product rule": (
        "custom_backward",
        through(lambda x: x * x.sin(), lambda g, x: g * x.sin()),
        "Custom.backward does not give the derivative",
    ),
    "loss overwritten": ("trains_all_outputs", by_column(lambda _, term: term), "index 0, 1 of axis 1"),
    "overlap minimised": ("prefers_truth", segmenting(lambda dice: dice), "the loss term made by"),
    "softmax over the width": ("class_axis", segmenting(lambda dice: 1 - dice, axis=-1), "runs over axis 3"),
    "step clears": ("keeps_gradients", accumulating(lambda m, _: m.zero_grad()), "clears the gradients"),
    "step adds": (
        "keeps_gradients",
        accumulating(lambda _, loss: loss.requires_grad and loss.backward(retain_graph=True)),
        "changes the gradients",
    ),
}

WARNINGS = {
    "line among its powers": (config(ONE, samples=data(with_powers, 128)), "a scaled copy"),
    "derivative off by a factor": (through(torch.square, lambda g, x: g * x), "a multiple of it"),
    "loss on some columns": (config(net(), lambda out, y: F.mse_loss(out[:, :2], y[:, :2])), "index 2 of axis 1"),
    "worst column only": (
        config(
            net(),
            lambda out, y: max(F.mse_loss(out[:, at], y[:, at]) for at in range(3)),
            data(lambda _: (torch.randn(4), torch.randn(3) + torch.tensor([9, 0, 0]))),
        ),
        "index 1, 2 of axis 1",
    ),
}

CORRECT = {
    "ragged samples, one at a time": config(net(lambda m, x: m.a(x).mean(1)), samples=RAGGED) | {"batch_size": 1},
    "rare label that is masked": config(
        net(),
        lambda out, y: (BCE(out, y, reduction="none") * (y <= 1)).mean(),
        data(lambda i: (torch.randn(4), torch.eye(3)[i % 3] * (255 if i == 7 else 1))),
    ),
    "softmax for shares": config(SOFTMAX, samples=SHARES),
    "sigmoid for several tags": config(net(lambda m, x: m.a(x).sigmoid()), F.binary_cross_entropy, FLAGS),
    "right backward": through(lambda x: x * x.sin(), lambda g, x: g * (x.sin() + x * x.cos())),
    "reversal": through(torch.clone, lambda g, x: -0.3 * g),
    "straight through": through(torch.tanh, lambda g, x: g),
    "surrogate": through(lambda x: (x > 0).to(x), lambda g, x: g / (1 + x.abs()) ** 2),
    "scaled signs": through(lambda x: x.sign() * x.abs().mean(1, keepdim=True), lambda g, x: g * (1 - x.tanh() ** 2)),
    "clipped gradient": through(torch.sin, lambda g, x: (g * x.cos()).clamp(-0.01, 0.01)),
    "bounded derivative": through(torch.exp, lambda g, x: g * x.clamp(max=1).exp()),
    "loss added up": by_column(lambda total, term: total + term),
    "column that is seldom labelled": config(
        net(),
        lambda out, y: ((out - y).square() * (y > -5)).mean(),
        data(lambda i: (torch.randn(4), torch.randn(3) - torch.tensor([0, 0, 20 * (i != 7)]))),
    ),
    "warm-up steps left out": config(
        net(), lambda out, y: F.mse_loss(out[:, 2:], y[:, 2:]), data(lambda _: (torch.randn(6, 4), torch.randn(6, 3)))
    ),
    "dice": segmenting(lambda dice: 1 - dice),
    "heat map for each class": config(
        net(a=lambda: nn.Conv2d(2, 3, 1)),
        lambda out, y: -(out.flatten(2).log_softmax(2) * F.one_hot(y[:, 0, :3], 36)).mean(),
        PIXELS,
    ),
    "step clears, without accumulation": accumulating(lambda m, _: m.zero_grad(), batches=1),
    "step takes a gradient of its own": accumulating(
        lambda m, loss: loss.requires_grad and torch.autograd.grad(loss, m.a.weight, retain_graph=True)
    ),
}


@pytest.mark.parametrize(("name", "values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(name, values, evidence):
    assert evidence in fails(f"trainer::{name}", values)


@pytest.mark.parametrize(("values", "text"), WARNINGS.values(), ids=WARNINGS)
def test_doubt_only_warns(values, text):
    (warning,) = clean(values)
    assert text in warning


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []


def test_teacher_that_stands_still_warns():
    (warning,) = passes("trainer::teacher_follows", taught(0.0))
    assert "teacher.weight starts as a copy of" in warning
    assert passes("trainer::teacher_follows", taught(0.1)) == []
