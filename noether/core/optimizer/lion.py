"""Lion, from "Symbolic Discovery of Optimization Algorithms" (Chen et al., 2023)."""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, ParamsT


class Lion(Optimizer):
    """Moves every weight by the same amount, against the sign of its smoothed gradient.

    `caution` holds back the weights whose step would go against the current gradient, and scales up the others.
    `foreach` is accepted and changes nothing.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        caution: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        if lr < 0:
            raise ValueError(f"lr must not be negative, and is {lr}")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must be two numbers in [0, 1), and are {betas}")
        defaults = {"lr": lr, "betas": betas, "weight_decay": weight_decay, "caution": caution, "maximize": maximize}
        super().__init__(params, defaults)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._update(parameter, -parameter.grad if group["maximize"] else parameter.grad, group)
        return loss

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["exp_avg"] = torch.zeros_like(parameter)
        beta1, beta2 = group["betas"]
        direction = state["exp_avg"].lerp(gradient, 1 - beta1).sign_()
        if group["caution"]:
            kept = (direction * gradient > 0).to(direction.dtype)
            direction.mul_(kept).div_(kept.mean().clamp_(min=1e-3))
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.sub_(direction, alpha=group["lr"])
        state["exp_avg"].lerp_(gradient, 1 - beta2)
