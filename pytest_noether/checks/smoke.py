"""A short run of the real training loop."""

import math
import tempfile
from pathlib import Path

import torch

from noether.core.utils.seeding import seeded
from noether.development.rig import Rig
from noether.training.trainers.types import NonFiniteLoss
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import losses, passes, reads
from pytest_noether.probes.gradients import gradient_trial
from pytest_noether.probes.rates import peaks, set_rates
from pytest_noether.probes.short_run import Run, shortened, smoke_lab, smoke_rig, straight_run, train
from pytest_noether.probes.state import differing
from pytest_noether.probes.values import changed
from pytest_noether.registry import check

_RATE = ("model", "optimizer_config", "lr")
_EXPLODED = 100
_DESCENT_UPDATES, _MOST_DESCENT_UPDATES = 12, 100


def _divergence(lab: Lab, run: Run) -> str | None:
    if run.divergence or run.broken_weights:
        return run.divergence or f"the weights {run.broken_weights[0]} are not finite after the run"
    start = max(abs(run.losses[0]), abs(gradient_trial(lab).losses["total"]))
    if min(run.losses[-4:]) > _EXPLODED * start > 0 and not losses.is_adversarial(passes.training_step(lab)):
        return f"the loss grows from {run.losses[0]:.3g} to {run.losses[-1]:.3g}"
    return None


@check("smoke", gate=True)
def trains(lab: Lab) -> str:
    """A short run finishes, its losses, metrics and weights stay finite, the weights move, and every callback fires.

    Typical cause: a rate that is far too high; a callback that reads a metric which nothing logs.
    Cannot see: what happens after a few dozen updates. Divergence that only the shortening causes is a warning.
    """
    assembly, run = shortened(lab), straight_run(lab)
    lab.figure("smoke", lambda: {"losses": run.losses, "rates": run.rates})
    if fault := _divergence(lab, run):
        with tempfile.TemporaryDirectory(prefix="noether-") as folder:
            opening = train(lab, shortened(lab, real_batches=True), Path(folder), compress=False)
        if _divergence(lab, opening):
            found = ["the losses were " + ", ".join(f"{loss:.3g}" for loss in run.losses[:8])]
            raise Violation(f"training diverges: {fault}", found=found, at=_RATE, hint="The rate is probably too high.")
        warn(f"with the schedule compressed and small batches, {fault}; the real run's first updates are stable")
        run = opening
    if gradient_trial(lab).trainable and not differing(run.start, run.end):
        raise Violation(f"{len(run.losses)} steps leave every weight as it was", at=_RATE)
    if run.silent_callbacks:
        raise Violation(f"{run.silent_callbacks[0]} never reached process_results", at=("trainer", "callbacks"))
    if broken := [key for key, value in run.metrics.items() if not math.isfinite(value)]:
        warn(f"the metric {broken[0]!r} is not finite in the short run, which evaluates few samples")
    optimizer = "; the config has no optimizer, so AdamW was used" if assembly.assumes_optimizer else ""
    return f"{assembly.updates} updates, loss {run.losses[0]:.4g} to {run.losses[-1]:.4g}{optimizer}"


def _descent(rig: Rig, batch: object, samples: int, factor: float) -> list[float]:
    """The losses of one batch under repeated updates, each with the same random numbers, until they are clearly lower."""
    rates, is_scheduled = peaks(rig)
    found: list[float] = []
    while len(found) < (_MOST_DESCENT_UPDATES if factor == 1 else _DESCENT_UPDATES):
        set_rates(rig, rates, factor * (min(1, 2 * (len(found) + 1) / _DESCENT_UPDATES) if is_scheduled else 1))
        found.append(passes.loss_value(rig, batch))
        if not math.isfinite(found[-1]) or (len(found) >= _DESCENT_UPDATES and _falls(found)):
            break
        try:
            with seeded(0 if len(found) < _DESCENT_UPDATES else len(found)):
                rig.update(batch, samples)
        except NonFiniteLoss:
            break
    return found


def _falls(found: list[float]) -> bool:
    return len(found) > 1 and min(found[len(found) // 2 :]) < found[0] - 1e-6 * abs(found[0])


@check("smoke")
def learns(lab: Lab) -> str:
    """The configured optimizer and rate lower the loss of one fixed batch.

    Typical cause: a rate so high that every step overshoots; an optimizer that steps uphill.
    Cannot see: whether the model generalises. Adversarial objectives are exempt.
    """
    own, assembly = smoke_lab(lab), shortened(lab)
    if losses.is_adversarial(passes.training_step(lab)) and not _has_one_objective(lab):
        raise NotApplicable("several optimizers may pull against each other")
    size = assembly.config.trainer.effective_batch_size
    batch = own.batch(size=size)
    with tempfile.TemporaryDirectory(prefix="noether-") as folder:

        def attempt(factor: float) -> list[float]:
            return _descent(smoke_rig(lab, assembly, folder), batch, size, factor)

        if not gradient_trial(lab).trainable or not _is_downhill(smoke_rig(lab, assembly, folder), batch):
            raise NotApplicable("the gradient is zero, or is not that of the loss, as in an adversarial objective")
        if _falls(found := attempt(1)):
            return f"{found[0]:.4g} to {min(found):.4g} in {len(found) - 1} updates"
        is_flat = max(found) - min(found) <= 1e-4 * abs(found[0])
        working = next(
            (factor for factor in ((1e2, 1e4) if is_flat else (1e-1, 1e-2, 1e-4)) if _falls(attempt(factor))), None
        )
    if is_flat and working:
        return "the rate is too small to show in a few updates, and a larger one lowers the loss"
    hint = (
        f"At {working:g} times the rate it falls." if working else "No rate lowers it: the optimizer may step uphill."
    )
    raise Violation(
        f"on one fixed batch the loss does not fall: from {found[0]:.4g} to {found[-1]:.4g}", at=_RATE, hint=hint
    )


def _has_one_objective(lab: Lab) -> bool:
    """The parts of a composite model that all descend one loss of torch's are not adversaries."""
    step = passes.training_step(lab)
    return not step.rig.is_lightning and len(losses.summands(step.trace, step.result.total_loss)) == 1


def _is_downhill(rig: Rig, batch: object) -> bool:
    """Whether a small step against the gradient lowers the loss. A loss without any gradient is left to the optimizer."""
    with seeded(0):
        result = rig.step(rig.place(batch))
    start, gradients = float(result.total_loss.detach()), rig.gradients(result)
    norm = math.sqrt(sum(float(gradient.to_dense().square().sum()) for gradient in gradients.values()))
    taken = 0.0
    for length in (1e-4, 1e-3, 1e-2, 1e-1) if norm else ():
        with torch.no_grad():
            for name, gradient in gradients.items():
                rig.trainable[name].sub_(gradient.to_dense(), alpha=(length - taken) / norm)
        taken = length
        if passes.loss_value(rig, batch) < start:
            return True
    return not result.total_loss.requires_grad


@check("smoke")
def resumes(lab: Lab) -> str:
    """A run that is stopped in mid-epoch and resumed from its checkpoint ends with the same weights, bit for bit.

    Typical cause: a counter or a running value in the trainer or the model that no `state_dict` holds.
    Cannot see: Lightning runs. Data with a random state of its own only warns.
    """
    assembly, straight = shortened(lab), straight_run(lab)
    if hasattr(assembly.config.trainer, "arguments"):
        raise NotApplicable("Lightning does its own resuming")
    if straight.divergence:
        raise NotApplicable("the compressed run diverges")
    stop = assembly.updates // 2 - 1
    with tempfile.TemporaryDirectory(prefix="noether-") as folder:
        first, second, third = (Path(folder, name) for name in ("stopped", "resumed", "again"))
        train(lab, assembly, first, stop_after=stop)
        apart = differing(straight.end, train(lab, assembly, second, resume=first).end)
        if not apart:
            return f"stopped after update {stop} of {assembly.updates}"
        summary = f"a run that is resumed after update {stop} ends with other weights than one that never stopped"
        if _has_own_random_state(smoke_lab(lab)) or differing(straight.end, train(lab, assembly, third).end):
            warn(f"{summary}, since the data or the code has a random state of its own")
            return "resuming is not exact"
    hint = "Something that changes during training is missing from the state_dict of the model, trainer or a callback."
    raise Violation(summary, found=apart, hint=hint)


def _has_own_random_state(lab: Lab) -> bool:
    draws = [reads.collator(lab, lab.training_set)]
    draws += [] if lab.pool().is_stream else [reads.reader(lab, lab.training_set)]
    return any(changed(draw(0, 0), draw(0, 0)) for draw in draws)


@check("smoke")
def memory(lab: Lab) -> str:
    """What is kept alive does not grow from update to update.

    Typical cause: `total += loss` without `.detach()`; outputs appended to a list that is never cleared.
    Cannot see: growth outside torch. What is dropped at the end of each epoch, or is read again, only warns.
    """
    watch, per_epoch = straight_run(lab).memory, shortened(lab).updates_per_epoch
    holders = [f"held by {path}" for path in watch.holders]
    if watch.graphs > 0.75 * watch.steps > 2:
        summary = f"the autograd graphs of {watch.graphs} of {watch.steps} steps are still alive after the run"
        raise Violation(summary, found=holders, hint="Store loss.detach() or loss.item() instead of the loss.")
    if watch.tensors >= max(0.25 * watch.steps, 4):
        summary = f"tensors pile up: {watch.tensors} from the middle third of the run are still alive after it"
        if not watch.are_read:
            raise Violation(
                summary, found=holders, hint="Clear the list when it has been used, or bound it with a deque."
            )
        warn(summary)
    if per_epoch > 4 and watch.most_graphs >= per_epoch:
        warn("the autograd graph of every step stays alive until the epoch ends; store detached values")
    return f"{watch.graphs} graphs and {watch.tensors} tensors outlive their step"
