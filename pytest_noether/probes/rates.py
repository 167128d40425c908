"""The learning rates that a configured run would go through."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from noether.development.rig import Rig

_POINTS, MOST_TICKS, _TICKS_IF_UNKNOWN = 200, 20_000, 500


@dataclass
class Curve:
    """One optimizer's schedule. `rates` has the groups' rates at even intervals over the run."""

    optimizer: int
    rates: list[list[float]]
    is_whole: bool = True
    """False if the run is too long to step through, or its length is unknown."""
    interval: str = ""
    """`epoch` or `step`, for one of torch's schedulers."""
    epochs: int = 0
    steps: int = 0
    error: Exception | None = None

    @property
    def top(self) -> list[float]:
        return [max(rates) for rates in self.rates]


def _rates(optimizer: Optimizer) -> list[float]:
    return [float(group.get("lr") or 0) for group in optimizer.param_groups]


def _schedulers(rig: Rig) -> Iterator[tuple[Any, str, int]]:
    """torch's schedulers, each with its interval and how many of those pass between its steps."""
    if rig.is_lightning:
        configs = rig.module.trainer.lr_scheduler_configs  # type: ignore[union-attr]
        interval = None if rig.module.automatic_optimization else "manual"
        yield from ((each.scheduler, interval or each.interval, each.frequency) for each in configs)
    for wrapper in rig.model.optimizers():
        if isinstance(wrapper.schedule, LRScheduler) and wrapper.config.schedule_config:
            yield wrapper.schedule, "epoch" if wrapper.config.schedule_config.interval == "epoch" else "step", 1


def run_length(rig: Rig) -> tuple[int, int] | None:
    """The epochs and the updates of the configured run."""
    if not rig.is_lightning:
        counter = rig.trainer.update_counter
        is_stated = not getattr(rig.config.trainer, "is_length_assumed", False)
        total, per_epoch = counter.total_updates or 0, counter.updates_per_epoch or 1
        return (-(-total // per_epoch), total) if is_stated else None
    own: Any = rig.module.trainer
    arguments = rig.config.trainer.arguments
    if not (
        arguments.get("max_epochs") or arguments.get("max_steps")
    ) or not 0 < own.estimated_stepping_batches < float("inf"):
        return None
    per_epoch = max(1, -(-own.num_training_batches // own.accumulate_grad_batches))
    return int(-(-own.estimated_stepping_batches // per_epoch)), int(own.estimated_stepping_batches)


def curves(rig: Rig, ticks: Callable[[str, int, int], int] | None = None) -> list[Curve]:
    """Uses up the rig's schedulers. `ticks(interval, epochs, steps)` overrides how often one is stepped."""
    optimizers, length, found = rig.optimizers, run_length(rig), []
    epochs, steps = length or (0, 0)
    for wrapper in rig.model.optimizers():
        total = rig.trainer.update_counter.total_updates or 1
        if wrapper.rate_at(0) is not None:
            updates = sorted({round(point * (total - 1) / _POINTS) for point in range(_POINTS + 1)})
            scales = [group.get("lr_scale", 1.0) for group in wrapper.torch_optim.param_groups]
            rates = [[(wrapper.rate_at(update) or 0.0) * scale for scale in scales] for update in updates]
            found.append(Curve(optimizers.index(wrapper.torch_optim), rates, length is not None))
    for scheduler, interval, frequency in _schedulers(rig):
        if isinstance(scheduler, ReduceLROnPlateau) or not isinstance(scheduler, LRScheduler):
            continue
        due = (ticks(interval, epochs, steps) if ticks else epochs if interval == "epoch" else steps) // frequency
        is_whole = length is not None and due <= MOST_TICKS and interval != "manual"
        curve = Curve(
            optimizers.index(scheduler.optimizer), [_rates(scheduler.optimizer)], is_whole, interval, epochs, steps
        )
        with warnings.catch_warnings(action="ignore"):  # about a scheduler that steps without its optimizer
            try:
                for _ in range(min(due, MOST_TICKS) - 1 if length and interval != "manual" else _TICKS_IF_UNKNOWN):
                    scheduler.step()
                    curve.rates.append(_rates(scheduler.optimizer))
            except Exception as error:
                curve.error = error if is_whole else None
        found.append(curve)
    return found


def peaks(rig: Rig) -> tuple[list[list[float]], bool]:
    """The highest rate of each group of each optimizer, and whether any is scheduled. Uses up the schedulers."""
    highest, scheduled = [_rates(optimizer) for optimizer in rig.optimizers], curves(rig)
    for curve in scheduled:
        highest[curve.optimizer] = [max(rates) for rates in zip(*curve.rates, strict=True)]
    return highest, bool(scheduled)


def set_rates(rig: Rig, rates: list[list[float]], factor: float = 1.0) -> None:
    for optimizer, own in zip(rig.optimizers, rates, strict=True):
        for group, rate in zip(optimizer.param_groups, own, strict=True):
            if isinstance(group.get("lr"), torch.Tensor):
                group["lr"].fill_(rate * factor)
            elif group.get("lr") is not None:
                group["lr"] = rate * factor


def at_peak(rig: Rig) -> Rig:
    set_rates(rig, peaks(rig)[0])
    return rig
