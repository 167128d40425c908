import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails, only_failure, passes
from tests.checks.model.cases import correct, doubt, each, fault
from tests.checks.model.parts import mse
from tests.checks.model_parts import (
    config,
    data,
    linear,
    lit,
    net,
    noether_config,
)


def mse_step(m, x, y):
    return F.mse_loss(m(x), y)


def fixed_filter(m, x):
    layer = nn.Linear(3, 3, bias=False, device=x.device)
    layer.weight.data = x.new_ones(3, 3).tril()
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


def derivative_at_fixed_points(m, x):
    with torch.enable_grad():
        (slope,) = torch.autograd.grad(m.a(m.points).tanh().sum(), m.points, create_graph=True)
    return m.a(x) + slope.mean()


def hidden_teacher(m, x):
    with torch.no_grad():
        shift = m.hidden[0](x) * 0
    return m.a(x) + shift


def sharpness_aware(m, x, y):
    m.optimizers().zero_grad()
    m.manual_backward(mse(m, x, y))
    start = m.a.weight.detach().clone()
    m.a.weight.data = start + 0.05 * m.a.weight.grad.sign()
    m.optimizers().zero_grad()
    m.manual_backward(mse(m, x, y))
    m.a.weight.data = start
    m.optimizers().step()


CASES = {
    "wrong width": fault("output_keys", config(net(a=linear(5))), "a expects 5 features"),
    "no result": fault("output_keys", config(net(lambda m, x: None)), "returns None"),
    "keys vary": fault(
        "output_keys", config(net(lambda m, x: {f"y{float(x[0, 0]):.3f}": m.a(x)})), "the output for another batch"
    ),
    "renamed key": fault("output_keys", noether_config("Misspelt"), "the loss reads 'ys', and the model returns ['y']"),
    "noether": correct("output_keys", noether_config("Squares")),
    "reads its gradients": correct("output_keys", config(lit(sharpness_aware, automatic_optimization=lambda: False))),
    "plain list": fault(
        "registered",
        config(net(lambda m, x: m.more[0](m.a(x)), more=lambda: [nn.Linear(3, 3)])),
        "2 trainable tensors are not among",
    ),
    "plain list in training only": fault(
        "registered",
        config(net(lambda m, x: m.more[0](m.a(x)) if m.training else m.a(x), more=lambda: [nn.Linear(3, 3)])),
        "(3, 3), used by linear",
    ),
    "result of a parameter": fault(
        "registered",
        config(net(lambda m, x: m.a(x) + m.b, b=lambda: nn.Parameter(torch.ones(3)) + 1)),
        "1 trainable tensors are not among",
    ),
    "plain list in Lightning": fault(
        "registered",
        config(lit(mse_step, lambda m, x: m.more[0](m.a(x)), more=lambda: [nn.Linear(3, 3)])),
        "2 trainable tensors",
    ),
    "built on first use": fault("registered", config(net(built_late)), "late.weight"),
    "built every time": fault("registered", config(net(lambda m, x: nn.Linear(3, 3)(m.a(x)))), "made anew"),
    "constant layer built every time": fault("registered", config(net(lambda m, x: nn.PReLU(3)(m.a(x)))), "made anew"),
    "fixed filter in a parameter": doubt(
        "registered", config(net(lambda m, x: m.a(x) * nn.Parameter(torch.ones(3)))), "made anew"
    ),
    "fixed filter in a layer": doubt("registered", config(net(fixed_filter)), "made anew"),
    "module list": correct(
        "registered", config(net(lambda m, x: m.more[0](m.a(x)), more=lambda: nn.ModuleList([nn.Linear(3, 3)])))
    ),
    "points to differentiate by": correct(
        "registered",
        config(net(derivative_at_fixed_points, points=lambda: torch.ones(2, 4, device="cpu", requires_grad=True))),
    ),
    "teacher hidden in a list": correct("registered", config(net(hidden_teacher, hidden=lambda: [nn.Linear(4, 3)]))),
    "functional dropout": fault("repeatable", config(net(lambda m, x: m.a(F.dropout(x)))), "dropout is still on"),
    "dropout by hand": fault(
        "repeatable", config(net(lambda m, x: m.a(x * (torch.rand_like(x) > 0.5) / 0.5))), "rand_like"
    ),
    "dropout behind self.forward": fault(
        "repeatable",
        config(lit(lambda m, x, y: F.mse_loss(m.forward(x), y), lambda m, x: m.a(F.dropout(x)))),
        "dropout is still on",
    ),
    "hidden state": fault(
        "repeatable", config(net(carries_state, state=lambda: 0)), "also with the same random numbers"
    ),
    "samples": correct("repeatable", config(net(lambda m, x: m.a(x) + torch.randn_like(x[:, :3])))),
    "samples with NumPy": correct("repeatable", config(net(lambda m, x: m.a(x) + np.random.randn()))),
    "samples from its own generator": correct(
        "repeatable",
        config(net(lambda m, x: m.a(x) + torch.randn((), generator=m.draws), draws=torch.Generator)),
    ),
    "masked modelling": correct(
        "repeatable",
        config(net(masks_and_restores, a=linear(4, 4)), None, data(lambda _: torch.randn(4))),
    ),
    "dropout in training": correct("repeatable", config(net(lambda m, x: m.a(F.dropout(x, training=m.training))))),
    "dropout in the step": correct("repeatable", config(lit(lambda m, x, y: F.mse_loss(m(F.dropout(x)), y)))),
}


@each(CASES)
def test_case(holds):
    holds()


def test_a_renamed_output_is_one_failure():
    assert "the loss reads 'ys'" in only_failure("model::output_keys", noether_config("Misspelt"), "model", "trainer")


def test_a_step_without_a_loss_has_a_forward_pass():
    assert "returns no loss" in fails(
        "trainer::finite_loss", config(lit(lambda m, x, y: m.log("loss", mse_step(m, x, y))))
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_fixed_filter_in_a_random_branch_is_no_fault(seed):
    def blurs_at_times(m, x):
        return m.a(x @ nn.Parameter(torch.eye(4).to(x) / 2) if m.training and torch.rand(()) < 0.5 else x)

    passes("model::registered", config(net(blurs_at_times)) | {"seed": seed})
