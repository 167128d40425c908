"""`noether-train` for a LightningModule: Lightning's own loop, logs and checkpoints, in our run folder."""

import contextlib
import inspect
import signal
import threading
import warnings
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from noether.adapters.lightning.quiet import mute_logger, quiet, without_checkpoints
from noether.adapters.lightning.rehearsal import through_manual_backward
from noether.adapters.lightning.settings import CONTRIBUTED, package_of
from noether.adapters.recipe import Recipe
from noether.errors import ConfigError, NoetherWarning, did_you_mean
from noether.runs.interrupts import EvaluationAbandoned, Interrupted, SignalWatch
from noether.runs.paths import CheckpointLocation, PathProvider
from noether.training.trainers.types import NonFiniteLoss

if TYPE_CHECKING:
    from noether.adapters.lightning.trainer import LightningTrainer

_SHORT_VALIDATION_BATCHES = 3


class _Signalled(Exception):
    """Leaves Lightning's loop between two batches."""


def fit(trainer: "LightningTrainer", module: Any) -> None:
    package, paths, signals = package_of(type(module)), trainer.path_provider, trainer.signals
    if trainer.config.ignored:
        warnings.warn(
            f"trainer.{', trainer.'.join(trainer.config.ignored)}: not used. The top-level keys accelerator, devices, "
            "output_path and tracker decide where a run happens and is logged.",
            NoetherWarning,
            stacklevel=3,  # Lightning restyles any warning from a path with its name in it
        )
    own = trainer.own_trainer(module, None, **_run_arguments(trainer, package))
    resumption = _resumption(trainer.options.resume_from, own)

    def save() -> None:
        if paths is not None:
            own.save_checkpoint(paths.checkpoint_path / "latest.ckpt")

    def stop_at_nan(_own: Any, _module: Any, loss: Any) -> None:
        if not loss.isfinite().all():
            raise NonFiniteLoss(f"the loss is {loss.item()} in update {own.global_step + 1}", at=("model", "kind"))

    def stop_if_signalled(*_: Any) -> None:
        if signals.received:
            raise _Signalled

    def save_if_signalled(_own: Any, _module: Any, error: BaseException) -> None:
        if _is_stop(error, signals):
            save()

    own.callbacks.append(
        package.callbacks.LambdaCallback(
            on_train_start=lambda *_: _outlive_the_workers(signals),
            on_before_backward=stop_at_nan,
            on_train_batch_end=stop_if_signalled,
            on_validation_batch_end=lambda *_: signals.raise_if_overdue(),
            on_exception=save_if_signalled,
        )
    )
    with signals.installed() if trainer.options.handle_signals else contextlib.nullcontext():
        # The run's folder is new and holds only our own files, so there are no earlier logs to lose.
        warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
        try:
            own.fit(module, datamodule=trainer.data_for(module, trainer.options.num_workers or 0), **resumption)
            save()
        except BaseException as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            if not _is_stop(stop, signals):
                raise
    trainer.update_counter.update, trainer.update_counter.epoch = own.global_step, own.current_epoch
    if signals.received:
        raise Interrupted(signals.received, own.global_step, paths)


def _is_stop(error: BaseException, signals: SignalWatch) -> bool:
    """Whether a signal is all that ended the loop. Lightning answers SIGTERM with an exit, and workers die of it."""
    lost_workers = isinstance(error, RuntimeError) and str(error).startswith("DataLoader worker")
    return bool(signals.received) and (lost_workers or isinstance(error, _Signalled | EvaluationAbandoned | SystemExit))


def _outlive_the_workers(signals: SignalWatch) -> None:
    """A scheduler signals the loader's workers too, and torch would report their death in the middle of an update.

    Lightning puts every handler back when its run ends.
    """
    if hasattr(signal, "SIGCHLD") and threading.current_thread() is threading.main_thread():
        report = signal.getsignal(signal.SIGCHLD)
        if callable(report):
            signal.signal(signal.SIGCHLD, lambda *arguments: signals.received or report(*arguments))


def _run_arguments(trainer: "LightningTrainer", package: ModuleType) -> dict[str, Any]:
    """What we decide for a real run. Without a run folder, only a callback of the user's writes files."""
    paths, callbacks = trainer.path_provider, trainer.config.arguments.get("callbacks") or []
    recipes = callbacks if isinstance(callbacks, list) else [callbacks]

    def has_callback(base: type) -> bool:
        classes = (each.product if isinstance(each, Recipe) else type(each) for each in recipes)
        return any(found is not None and issubclass(found, base) for found in classes)

    arguments: dict[str, Any] = {"max_epochs": 1} if trainer.config.is_length_assumed else {}
    if not trainer.options.progress:
        arguments["enable_progress_bar"] = has_callback(package.callbacks.ProgressBar)
    if paths is None:
        saves = has_callback(package.callbacks.Checkpoint)
        return arguments | {"logger": mute_logger(package, None), "enable_checkpointing": saves}
    kinds = [package.loggers.TensorBoardLogger] if trainer.tracker else []
    loggers = [kind(paths.run_output_path, name="", version="") for kind in (*kinds, package.loggers.CSVLogger)]
    return arguments | {"logger": loggers, "default_root_dir": paths.run_output_path}


def _resumption(source: CheckpointLocation | Path | None, own: Any) -> dict[str, Any]:
    """The arguments of `fit` that continue a run."""
    if source is None:
        return {}
    location = source if isinstance(source, CheckpointLocation) else PathProvider(source).checkpoint()
    files = {file.stem: file for file in location.folder.glob("*.ckpt")}
    if location.tag not in files:
        raise ConfigError(
            f"there is no {location.tag}.ckpt in {location.folder}",
            at=("resume_checkpoint",),
            hint=did_you_mean(location.tag, files),
        )
    # Saved hyperparameters are any objects. Lightning before 2.6 always loads them, and has no such argument.
    unpickle = {"weights_only": False} if "weights_only" in inspect.signature(own.fit).parameters else {}
    return {"ckpt_path": files[location.tag], **unpickle}


def short_fit(trainer: "LightningTrainer", module: Any, **hooks: Any) -> Any:
    """The smoke run, on Lightning's own trainer with these callback hooks. Returns that trainer."""
    with quiet(), without_checkpoints(module), through_manual_backward(module):
        own = trainer.silent_trainer(
            module,
            CONTRIBUTED,
            hooks,
            max_epochs=trainer.config.max_epochs,
            limit_val_batches=_SHORT_VALIDATION_BATCHES,
        )
        own.fit(module, datamodule=trainer.data_for(module, None))
    return own
