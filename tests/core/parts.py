"""Small models, optimizers and schedules for the tests in this folder."""

import io
import json
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from torch import nn

from noether.core.models import Model
from noether.core.schedules import ScheduleBase
from noether.core.schemas.models import ModelBaseConfig
from noether.core.schemas.schedules import ScheduleBaseConfig
from noether.core.utils.training import UpdateCounter

EXPECTED = json.loads(Path(__file__).with_name("expected.json").read_text())
X = torch.linspace(-1, 1, 24).reshape(8, 3).sin()


class Holder(Model):
    """Holds whatever it is given."""

    def __init__(self, config=None, **attributes):
        super().__init__(ModelBaseConfig.model_validate({"name": "net", **(config or {})}))
        for name, value in attributes.items():
            setattr(self, name, value)


class Net(Holder):
    def __init__(self, config=None, width=4):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            super().__init__(config, body=nn.Linear(3, width), head=nn.Linear(width, 1))

    def forward(self, x):
        return self.head(self.body(x).tanh())


def ready(kind="torch.optim.SGD", counter=None, model=Net, **settings):
    net = model({"optimizer_config": {"kind": kind, **settings}})
    net.update_counter = counter or UpdateCounter(4, 8, 12)
    return net.initialize()


def train(model, updates=1):
    """What the loop does. Returns the losses of all forward passes."""
    losses = []

    def closure():
        model.optimizer_zero_grad()
        loss = (model(X) - X[:, :1]).square().mean()
        if model.optimizer.needs_gradients:
            loss.backward()
        losses.append(loss.item())
        return loss.detach()

    for _ in range(updates):
        model.optimizer_schedule_step()
        model.optimizer.closure, model.optimizer.loss = closure, closure()
        model.optimizer_step(None)
        model.update_counter.advance()
    return losses


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def through_file(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def refusal(config_class, **values):
    """The error of ours behind a failed validation."""
    with pytest.raises(ValidationError) as caught:
        config_class.model_validate(values)
    return caught.value.errors()[0]["ctx"]["error"]


class HalvingConfig(ScheduleBaseConfig):
    first: float


class Halving(ScheduleBase):
    def __init__(self, config: HalvingConfig):
        super().__init__(config)

    def _get_value(self, step, total_steps):
        return self.config.first / 2**step


class Descent(torch.optim.Optimizer):
    """Has no weight decay, and calls its closure once if it is given one."""

    def __init__(self, params, lr=0.1):
        super().__init__(params, {"lr": lr})

    def descend(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.data.sub_(parameter.grad, alpha=group["lr"])

    def step(self, closure=None):
        loss = closure() if closure else None
        self.descend()
        return loss


class Extragradient(Descent):
    """Moves the weights, unseen by autograd, before it first calls the closure."""

    def step(self, closure=None):
        self.descend()
        closure()
        self.descend()


class Forgetful(Descent):
    def step(self, closure):
        self.zero_grad()
        closure()
        self.descend()


class Compass(Descent):
    needs_gradients = False

    @torch.no_grad()
    def step(self, closure=None):
        if closure is None:
            raise ValueError("Compass needs a closure")
        before, group = closure(), self.param_groups[0]
        group["params"][-1].add_(group["lr"])
        if closure() > before:
            group["params"][-1].sub_(2 * group["lr"])


class Ungrouped(torch.optim.SGD):
    def __init__(self, params, **kwargs):
        super().__init__(params, **kwargs)
        if len(self.param_groups) > 1:
            raise ValueError("only one group is supported")


class PassesOn(torch.optim.AdamW):
    def __init__(self, params, **kwargs):
        super().__init__(params, **kwargs)
