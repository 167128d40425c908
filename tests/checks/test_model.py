"""The forward pass: its keys, parameters, randomness and inputs."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails, passes
from tests.checks.model_parts import (
    RAGGED,
    clean,
    config,
    data,
    linear,
    lit,
    masked_mean,
    net,
    noether_config,
    with_mask,
)

PAIRS = data(lambda _: (torch.randn(4), torch.randn(4), torch.randn(3)))


def mse_step(m, x, y):
    return F.mse_loss(m(x), y)


def fixed_filter(m, x):
    layer = nn.Linear(3, 3, bias=False)
    layer.weight.data = torch.ones(3, 3).tril()
    return layer(m.a(x))


def built_late(m, x):
    if not hasattr(m, "late"):
        m.late = nn.Linear(3, 3)
    return m.late(m.a(x))


def carries_state(m, x):
    m.state = m.state + 1
    return m.a(x) + m.state


def masks_and_restores(m, x):
    hidden = torch.rand_like(x) < 0.5
    return ((m.a(x.masked_fill(hidden, 0)) - x).square() * hidden).mean()


def corrupts(m, x):
    if m.training:
        x += 0.1 * torch.randn_like(x)
    return m.a(x)


def derivative_at_fixed_points(m, x):
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(m.a(m.points).tanh().sum(), m.points, create_graph=True)
    return m.a(x) + slope.mean()


def hidden_teacher(m, x):
    with torch.no_grad():
        shift = m.hidden[0](x) * 0
    return m.a(x) + shift


def rewrites_the_dict(m, batch):
    batch["x"] = m.a(batch["x"])
    batch["loss"] = F.mse_loss(batch["x"], batch.pop("y"))
    return batch["loss"]


def through_numpy(m, x):
    np.maximum(x.cpu().numpy(), 0, out=x.cpu().numpy())
    return m.a(x)


FAULTS = {
    "wrong width": ("output_keys", config(net(a=linear(5))), "a expects 5 features"),
    "no result": ("output_keys", config(net(lambda m, x: None)), "returns None"),
    "keys vary": (
        "output_keys",
        config(net(lambda m, x: {f"y{float(x[0, 0]):.3f}": m.a(x)})),
        "the output for another batch",
    ),
    "renamed key": ("output_keys", noether_config("Misspelt"), "the loss reads 'ys', and the model returns ['y']"),
    "plain list": (
        "registered",
        config(net(lambda m, x: m.more[0](m.a(x)), more=lambda: [nn.Linear(3, 3)])),
        "2 trainable tensors are not among",
    ),
    "plain list in training only": (
        "registered",
        config(net(lambda m, x: m.more[0](m.a(x)) if m.training else m.a(x), more=lambda: [nn.Linear(3, 3)])),
        "(3, 3), used by linear",
    ),
    "result of a parameter": (
        "registered",
        config(net(lambda m, x: m.a(x) + m.b, b=lambda: nn.Parameter(torch.ones(3)) + 1)),
        "1 trainable tensors are not among",
    ),
    "plain list in Lightning": (
        "registered",
        config(lit(mse_step, lambda m, x: m.more[0](m.a(x)), more=lambda: [nn.Linear(3, 3)])),
        "2 trainable tensors",
    ),
    "built on first use": ("registered", config(net(built_late)), "late.weight"),
    "built every time": ("registered", config(net(lambda m, x: nn.Linear(3, 3)(m.a(x)))), "made anew"),
    "constant layer built every time": ("registered", config(net(lambda m, x: nn.PReLU(3)(m.a(x)))), "made anew"),
    "functional dropout": ("repeatable", config(net(lambda m, x: m.a(F.dropout(x)))), "dropout is still on"),
    "dropout by hand": (
        "repeatable",
        config(net(lambda m, x: m.a(x * (torch.rand_like(x) > 0.5) / 0.5))),
        "rand_like",
    ),
    "dropout behind self.forward": (
        "repeatable",
        config(lit(lambda m, x, y: F.mse_loss(m.forward(x), y), lambda m, x: m.a(F.dropout(x)))),
        "dropout is still on",
    ),
    "hidden state": ("repeatable", config(net(carries_state, state=lambda: 0)), "also with the same random numbers"),
    "relu in place": ("leaves_inputs", config(net(lambda m, x: m.a(x.relu_()))), "by relu"),
    "out argument": ("leaves_inputs", config(net(lambda m, x: m.a(torch.abs(x, out=x)))), "by abs"),
    "written by NumPy": ("leaves_inputs", config(net(through_numpy)), "changes its input '0'"),
    "noise on the target": (
        "leaves_inputs",
        config(net(corrupts, a=linear(4, 4)), samples=data(lambda _: torch.randn(4))),
        "by add",
    ),
    "input read twice": (
        "inputs_matter",
        config(net(lambda m, x, z: m.a(x) + m.b(x), b=linear()), samples=PAIRS),
        "the input '1' never changes",
    ),
    "input ignored in Lightning": (
        "inputs_matter",
        config(lit(lambda m, x, z, y: F.mse_loss(m(x, z), y), lambda m, x, z: m.a(x)), samples=PAIRS),
        "the input '1' never changes",
    ),
}

WARNINGS = {
    "fixed filter in a parameter": (config(net(lambda m, x: m.a(x) * nn.Parameter(torch.ones(3)))), "made anew"),
    "fixed filter in a layer": (config(net(fixed_filter)), "made anew"),
    "samples": (config(net(lambda m, x: m.a(x) + torch.randn_like(x[:, :3]))), "since it samples: randn_like"),
    "samples with NumPy": (config(net(lambda m, x: m.a(x) + np.random.randn())), "since it samples"),
    "samples from its own generator": (
        config(net(lambda m, x: m.a(x) + torch.randn((), generator=m.draws), draws=torch.Generator)),
        "since it samples",
    ),
    "masked modelling": (
        config(net(masks_and_restores, a=linear(4, 4)), None, data(lambda _: torch.randn(4))),
        "since it samples",
    ),
    "noise on an input that nothing else reads": (config(net(corrupts)), "in training mode"),
    "harmless mask": (
        config(net(lambda m, x, mask: m.a(x[:, 0])), samples=RAGGED, collate=with_mask),
        "the input '1' is never used",
    ),
}

CORRECT = {
    "noether": noether_config("Squares"),
    "module list": config(net(lambda m, x: m.more[0](m.a(x)), more=lambda: nn.ModuleList([nn.Linear(3, 3)]))),
    "points to differentiate by": config(
        net(derivative_at_fixed_points, points=lambda: torch.ones(2, 4, device="cpu", requires_grad=True))
    ),
    "teacher hidden in a list": config(net(hidden_teacher, hidden=lambda: [nn.Linear(4, 3)])),
    "dropout in training": config(net(lambda m, x: m.a(F.dropout(x, training=m.training)))),
    "dropout in the step": config(lit(lambda m, x, y: F.mse_loss(m(F.dropout(x)), y))),
    "in place on its own tensor": config(net(lambda m, x: m.a((2 * x).relu_()))),
    "in place in the step": config(lit(lambda m, x, y: F.mse_loss(m(x.mul_(2)), y))),
    "read in training only": config(net(lambda m, x, z: m.a(x + z if m.training else x)), samples=PAIRS),
    "zero gate": config(
        net(lambda m, x, z: m.a(x + m.gate * z), gate=lambda: nn.Parameter(torch.zeros(()))), samples=PAIRS
    ),
    "whole batch as keywords": config(
        net(lambda m, **batch: F.mse_loss(m.a(batch["x"]), batch["y"])),
        None,
        data(lambda i: {"x": torch.randn(4), "y": torch.randn(3), "id": i}),
    ),
    "entries of a dict replaced": config(
        net(rewrites_the_dict), None, data(lambda _: ({"x": torch.randn(4), "y": torch.randn(3)},))
    ),
    "entries of a dict replaced in Lightning": config(lit(lambda m, x, y: m({"x": x, "y": y}), rewrites_the_dict)),
    "mask in use": config(net(lambda m, x, mask: masked_mean(m.a(x), mask)), samples=RAGGED, collate=with_mask),
}


@pytest.mark.parametrize(("name", "values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(name, values, evidence):
    assert evidence in fails(f"model::{name}", values)


@pytest.mark.parametrize(("values", "text"), WARNINGS.values(), ids=WARNINGS)
def test_doubt_only_warns(values, text):
    (warning,) = clean(values)
    assert text in warning


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []


def test_model_without_a_loss_is_checked():
    assert passes("model::inputs_matter", config(net(), None)) == []
