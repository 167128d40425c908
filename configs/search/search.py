"""An optimizer of your own that uses no gradients, fitting a decay curve to noisy readings."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.utils.data import TensorDataset


class RandomSearch(torch.optim.Optimizer):
    """Takes a Gaussian step of deviation `lr`, and keeps it only if the loss on this batch falls."""

    needs_gradients = False  # the closure then only evaluates the loss

    def __init__(self, params: Iterable, lr: float = 0.05):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: Callable[[], torch.Tensor]) -> torch.Tensor:
        loss = closure()
        previous = {}
        for group in self.param_groups:
            for parameter in group["params"]:
                previous[parameter] = parameter.clone()
                # Checkpoints hold torch's global generator, so a resumed run draws the same steps.
                parameter.add_(torch.randn_like(parameter), alpha=group["lr"])
        if not closure() < loss:  # also refuses a step to NaN
            for parameter, value in previous.items():
                parameter.copy_(value)
        return loss


def readings(size: int) -> TensorDataset:
    """Pairs of a time and a noisy reading of 2 exp(-1.5 t) + 0.5."""
    time = torch.linspace(0, 3, size).unsqueeze(1)
    noise = 0.02 * torch.randn(size, 1, generator=torch.Generator().manual_seed(0))
    return TensorDataset(time, 2 * torch.exp(-1.5 * time) + 0.5 + noise)


class Decay(nn.Module):
    def __init__(self):
        super().__init__()
        self.amplitude = nn.Parameter(torch.ones(1))
        self.rate = nn.Parameter(torch.ones(1))
        self.floor = nn.Parameter(torch.zeros(1))

    def forward(self, time: torch.Tensor) -> torch.Tensor:
        return self.amplitude * torch.exp(-self.rate * time) + self.floor
