import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import undecided
from tests.checks.model.cases import correct, doubt, each, fault
from tests.checks.model.parts import stack
from tests.checks.model_parts import (
    config,
    linear,
    net,
)


def filled(inputs, outputs, value):
    def make():
        layer = nn.Linear(inputs, outputs)
        for parameter in layer.parameters():
            nn.init.constant_(parameter, value)
        return layer

    return make


def by_hand(m, x):
    return m.a(F.linear(x, m.w).tanh())


def filled_at_first_call(m, x):
    if not hasattr(m, "is_ready"):
        m.is_ready = [nn.init.constant_(each, 0.1) is each for each in m.parameters()]
    return m.a(x)


CASES = {
    "constant weights, from the first call on": fault(
        "distinct_units",
        config(net(filled_at_first_call, a=stack(linear(4, 8), nn.Tanh, linear(8, 3)))),
        "the 8 units of a.0.weight",
    ),
    "constant weights": fault(
        "distinct_units",
        config(net(a=stack(filled(4, 8, 0.1), nn.Tanh, filled(8, 3, 0.1)))),
        "the 8 units of a.0.weight",
    ),
    "zero weights": fault(
        "distinct_units",
        config(net(a=stack(filled(4, 8, 0), nn.Sigmoid, filled(8, 3, 0)))),
        "the 8 units of a.0.weight",
    ),
    "zero head": correct("distinct_units", config(net(a=stack(linear(4, 8), nn.Tanh, filled(8, 3, 0))))),
    "one constant layer": correct("distinct_units", config(net(a=stack(filled(4, 8, 0.1), nn.Tanh, linear(8, 3))))),
    "one block twice": doubt(
        "distinct_blocks",
        config(net(a=lambda: nn.Sequential(*[stack(linear(4, 4), nn.Tanh)()] * 2, nn.Linear(4, 3)))),
        "2 times",
    ),
    "one activation twice": correct(
        "distinct_blocks",
        config(net(a=lambda: nn.Sequential(nn.Linear(4, 8), act := nn.PReLU(), nn.Linear(8, 3), act))),
    ),
    "constant weights, by hand": fault(
        "distinct_units",
        config(net(by_hand, w=lambda: nn.Parameter(torch.ones(8, 4) / 4), a=filled(8, 3, 0.1))),
        "the 8 units of w",
    ),
}


@each(CASES)
def test_case(holds):
    holds()


def test_equal_units_that_nothing_trains_are_not_judged():
    model = net(lambda m, x: m.a(x) + m.b(x).detach(), b=filled(4, 3, 0.1))
    assert "get no gradient" in undecided("model::distinct_units", config(model))
