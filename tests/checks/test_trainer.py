"""Finite losses, gradients and rare samples."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails
from tests.checks.model_parts import CLASSES, VECTORS, clean, config, data, linear, lit, net, with_copy


def two_layers(between):
    return net(lambda m, x: m.b(between(m.a(x))), b=linear(3))


def zeroed():
    layer = nn.Linear(3, 3)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return layer


def experts():
    return nn.ModuleList(nn.Linear(4, 3) for _ in range(3))


def routed(m, x):
    choice, output = (m.a(x) - m.handicap).argmax(1), m.a(x).clone()
    for number, expert in enumerate(m.experts):
        if (chosen := choice == number).any():
            output[chosen] += expert(x[chosen])
    return output


def sometimes(m, x):
    return m.a(x) + sum(m.experts[n](x) for n, odds in enumerate((0.4, 1e-9)) if m.training and torch.rand(()) < odds)


def distils(m, x, y):
    with torch.no_grad():
        wanted = m.teacher(x).softmax(1)
    return F.cross_entropy(m.a(x), y) + F.kl_div(m.a(x).log_softmax(1), wanted, reduction="batchmean")


def encoder_without_autograd(m, x):
    with torch.no_grad():
        hidden = m.a(x)
    return m.b(hidden)


def warms_up(weight):
    return config(lit(lambda m, x, y: F.mse_loss(m(x), y) + weight(m) * F.mse_loss(m.b(x), y), b=linear()))


def with_val(make):
    values = config(net(), F.cross_entropy, CLASSES)
    values["datasets"]["val"] = {"kind": data(make, seed=1)}
    return values


def rare(odd, usual, size=400):
    return data(lambda i: (torch.randn(4), odd if i == 237 else usual(i)), size)


FAULTS = {
    "logarithm of zero": (
        "finite_loss",
        config(two_layers(lambda h: h.relu().log())),
        "it is first made by log",
    ),
    "logarithm in place": ("finite_loss", config(two_layers(lambda h: (1 * h).log_())), "it is first made by log"),
    "infinite weight": (
        "finite_loss",
        config(net(lambda m, x: m.a(x) * m.w, w=lambda: nn.Buffer(torch.full((3,), torch.inf)))),
        "is given values that are not finite",
    ),
    "not reduced": ("finite_loss", config(net(), lambda out, y: (out - y).square()), "is not one number"),
    "unused layer": ("gradient_coverage", config(net(head=linear())), "head.weight"),
    "last of a list unused": (
        "gradient_coverage",
        config(net(lambda m, x: m.experts[0](x) + m.experts[1](x), a=None, experts=experts)),
        "experts.2.weight",
    ),
    "detached": ("gradient_coverage", config(two_layers(torch.detach)), "2 of 4 parameters get no gradient"),
    "encoder under no_grad": ("gradient_coverage", config(net(encoder_without_autograd, b=linear(3))), "a.weight"),
    "loss without a graph": (
        "gradient_coverage",
        config(net(), lambda out, y: F.mse_loss(out, y).detach().requires_grad_()),
        "2 of 2",
    ),
    "root of zero": (
        "gradient_coverage",
        config(net(), lambda out, y: F.mse_loss(out, y) + (out - out).square().sum().sqrt()),
        "the derivative of sqrt",
    ),
    "rounded": ("nonzero_gradients", config(two_layers(torch.round)), "a.weight"),
    "rounded threshold": (
        "nonzero_gradients",
        config(net(lambda m, x: m.a(x) + (9 * m.w).round(), w=lambda: nn.Parameter(torch.ones(3)))),
        "1 of 3 parameters are zero",
    ),
    "compared with itself": ("nonzero_gradients", config(net(), lambda out, y: F.mse_loss(out, out)), "all gradients"),
    "weight of zero": ("nonzero_gradients", warms_up(lambda m: 0), "b.weight"),
    "label beyond the classes": (
        "every_sample[train]",
        config(net(), F.cross_entropy, rare(3, lambda i: i % 3)),
        "caused by index 237 of train",
    ),
    "target of zero": (
        "every_sample[train]",
        config(net(), lambda out, y: ((out[:, 0] - y) / y).abs().mean(), rare(0.0, lambda i: 1.0 + i)),
        "it is first made by div",
    ),
    "label in validation": (
        "every_sample[val]",
        with_val(lambda i: (torch.randn(4), 3 if i == 5 else i % 3)),
        "caused by index 5 of val",
    ),
}

WARNINGS = {
    "expert that is never chosen": (
        config(net(routed, experts=experts, handicap=lambda: nn.Buffer(torch.tensor([0, 0, 99.0])))),
        "such as experts.2.weight, were not chosen",
    ),
    "rare branch": (config(net(sometimes, experts=lambda: experts()[:2])), "such as experts.1.weight"),
    "teacher": (config(with_copy(net(distils)), None, CLASSES), "look like a teacher's"),
    "copy kept in eval mode": (
        config(lit(lambda m, x, y: F.mse_loss(m(x), y), average=lambda: nn.Linear(4, 3).eval())),
        "such as average.weight",
    ),
    "weight that warms up": (warms_up(lambda m: min(m.current_epoch / 5, 1)), "only later in the run"),
    "term that starts late": (warms_up(lambda m: m.global_step > 500), "only later in the run"),
    "validation with other classes": (with_val(lambda i: (torch.randn(4), 3 + i % 3)), "takes no sample of val"),
}

CORRECT = {
    "zero head": config(net(lambda m, x: m.c(m.b(m.a(x))), b=linear(3), c=zeroed)),
    "straight through": config(two_layers(lambda h: h + (h.round() - h).detach())),
    "bias that cancels": config(
        net(lambda m, x: m.a(x) + (m.w - m.w), w=lambda: nn.Parameter(torch.ones(3))), samples=VECTORS
    ),
    "masked logits": config(net(lambda m, x: F.pad(m.a(x), (0, 1), value=-torch.inf)), F.cross_entropy, CLASSES),
    "ignored label": config(net(), F.cross_entropy, rare(-100, lambda i: i % 3)),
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
