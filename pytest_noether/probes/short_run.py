"""The real training loop on a shortened config, with what it did written down."""

import contextlib
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from noether.adapters.loaders import NoSuchSplitError
from noether.assembly.builder import Assembly
from noether.core.callbacks import CallbackBase, PeriodicDataIteratorCallback
from noether.core.utils.seeding import derive_seed, seeded
from noether.data import Subset
from noether.development.rig import Rig
from noether.development.shortening import EVALUATION_BATCHES, UPDATES_PER_EPOCH, Listed, ShortAssembly
from noether.runs.paths import PathProvider
from noether.training.trainers.types import NonFiniteLoss
from pytest_noether.findings import NotApplicable
from pytest_noether.lab import Lab
from pytest_noether.probes.memory import MemoryWatch
from pytest_noether.probes.state import weights
from pytest_noether.probes.values import is_finite, numeric

CPU = torch.device("cpu")
_LARGEST_REAL_BATCH = 1024


@dataclass
class Run:
    start: dict[str, Any]
    memory: MemoryWatch
    end: dict[str, Any] = field(default_factory=dict)
    losses: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    silent_callbacks: list[str] = field(default_factory=list)
    broken_weights: list[str] = field(default_factory=list)
    divergence: str | None = None


def smoke_lab(lab: Lab) -> Lab:
    """The lab of the config with its `smoke` overrides."""
    if lab.requirements.rules_out_the_cpu:
        raise NotApplicable("the config requires CUDA, and the smoke run is on the CPU")
    if not lab.config.smoke:
        return lab
    return lab.once("smoke lab", lambda: lab.variant(lab.document.with_overrides(lab.document.public_values["smoke"])))


def shortened(lab: Lab, *, real_batches: bool = False) -> ShortAssembly:
    own, views = smoke_lab(lab), {}
    wanted = min(own.config.trainer.effective_batch_size, _LARGEST_REAL_BATCH if real_batches else own.batch_size)
    size = min(wanted, len(own.pool()))
    for name in own.config.datasets:
        with contextlib.suppress(NoSuchSplitError):
            pool, dataset = own.pool(name), own.dataset(name)
            count = (
                UPDATES_PER_EPOCH * size
                if name == own.training_set
                else EVALUATION_BATCHES * size + (pool.length or 0) % size
            )
            views[name] = (
                Listed(dataset, pool.samples[:count]) if pool.is_stream else Subset(dataset, pool.indices[:count])
            )
    return ShortAssembly(own.assembly, views, size)


def smoke_rig(lab: Lab, assembly: Assembly, folder: Path | str) -> Rig:
    with seeded(derive_seed(lab.seed, "smoke")):
        return Rig(assembly, CPU, smoke_lab(lab).example, PathProvider(folder))


class _Observer(CallbackBase):
    def __init__(self, run: Run, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._run = run

    def before_training(self, **_: Any) -> None:
        for callback in self.trainer.callbacks:
            if (
                isinstance(callback, PeriodicDataIteratorCallback)
                and type(callback).periodic_callback is PeriodicDataIteratorCallback.periodic_callback
            ):
                self._expect(callback, type(callback).__name__)

    def _expect(self, callback: Any, name: str) -> None:
        process_results, silent = callback.process_results, self._run.silent_callbacks
        silent.append(name)

        def noting(*args: Any, **kwargs: Any) -> None:
            callback.process_results = process_results
            silent.remove(name)
            process_results(*args, **kwargs)

        callback.process_results = noting

    def track_after_accumulation_step(self, *, losses: dict[str, torch.Tensor], **_: Any) -> None:
        self._run.losses.append(float(losses["total"]))
        self._run.rates += [
            float(each.torch_optim.param_groups[0].get("lr") or 0) for each in self.model.optimizers()[:1]
        ]
        self._run.memory.after_step()

    def after_epoch(self, **_: Any) -> None:
        self._run.memory.after_epoch()


def train(
    lab: Lab,
    assembly: ShortAssembly,
    folder: Path,
    *,
    compress: bool = True,
    stop_after: int | None = None,
    resume: Path | None = None,
) -> Run:
    """With `compress`, schedules trace the whole run's curve. Without, the run is the opening of the real one."""
    if hasattr(assembly.config.trainer, "arguments"):
        return _train_lightning(lab, assembly, folder)
    rig = smoke_rig(lab, assembly, folder)
    trainer, real = rig.trainer, smoke_lab(lab).assembly.trainer(CPU).update_counter
    counter, options = trainer.update_counter, trainer.options
    options.seed, options.num_workers, options.stop_after, options.resume_from = lab.seed, 0, stop_after, resume
    if compress:
        counter.schedule_span = (max(real.total_updates or 1, 1), real.updates_per_epoch or 1)
    else:
        counter.total_updates, options.stop_after = max(real.total_updates or 0, assembly.updates), assembly.updates
    run = Run(weights(rig.model), MemoryWatch(rig.model, assembly.epochs))
    trainer.extra_callbacks.append(_Observer(run, **trainer.callback_arguments(rig.model)))
    with _recording(run, rig.model):
        trainer.train(rig.model)
    run.metrics = {key: list(values.values())[-1] for key, values in trainer.log_writer.history.items()}
    run.memory.finish([rig.model, trainer], lambda: rig.step(rig.place(smoke_lab(lab).example())))
    return run


def _train_lightning(lab: Lab, assembly: ShortAssembly, folder: Path) -> Run:
    from noether.adapters.lightning.run import short_fit

    with seeded(derive_seed(lab.seed, "smoke")):
        trainer: Any = assembly.trainer(CPU, PathProvider(folder))
        model = assembly.model(trainer)
    run = Run({}, MemoryWatch(model, assembly.epochs))

    def before_backward(own: Any, _: Any, loss: torch.Tensor) -> None:
        run.start = run.start or weights(model)
        run.losses.append(float(loss.detach()) * own.accumulate_grad_batches)
        run.rates.append(float(own.optimizers[0].param_groups[0].get("lr") or 0))
        if not is_finite(loss):
            raise NonFiniteLoss(f"the loss is {float(loss.detach())} in update {own.global_step + 1}")

    with _recording(run, model):
        own = short_fit(
            trainer,
            model.module,
            on_before_backward=before_backward,
            on_train_batch_end=lambda *_: run.memory.after_step(),
            on_train_epoch_end=lambda *_: run.memory.after_epoch(),
        )
        run.metrics = {key: float(value) for key, value in own.callback_metrics.items()}
    run.memory.finish([model], None)
    return run


@contextlib.contextmanager
def _recording(run: Run, model: torch.nn.Module) -> Any:
    try:
        with run.memory:
            yield
    except NonFiniteLoss as error:
        run.divergence = error.message.splitlines()[0]
    run.end = weights(model)
    run.broken_weights = [
        name for name, value in numeric(dict(model.named_parameters())).items() if not is_finite(value)
    ]


def straight_run(lab: Lab) -> Run:
    def run() -> Run:
        with tempfile.TemporaryDirectory(prefix="noether-") as folder:
            return train(lab, shortened(lab), Path(folder))

    return lab.once("smoke run", run)
