"""`noether-train` for a LightningModule: Lightning's own loop, logs and checkpoints, in our run folder."""

import contextlib
import inspect
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any

import torch

from noether.adapters.lightning.keeper import is_stop, keeper_class
from noether.adapters.lightning.resume import find_checkpoint
from noether.adapters.trainer import PlainTrainer
from noether.runs.interrupts import Interrupted, SignalWatch
from noether.runs.paths import CheckpointLocation
from noether.runs.ranks import Ranks
from noether_base.building.recipe import Recipe
from noether_base.errors import ConfigError, NoetherWarning
from noether_base.lightning.classes import package_of
from noether_base.lightning.data import data_module, loader_of, own_loaders
from noether_base.lightning.quiet import mute_logger


class LightningTrainer(PlainTrainer):
    def run_loop(self, model: Any) -> None:
        with torch.enable_grad():
            _fit(self, model.module, model.model_config.recipe)

    @contextlib.contextmanager
    def _prepared(self, model: Any) -> Iterator[None]:
        """Lightning builds the optimizers, resumes and logs."""
        if Ranks.current().size > 1:
            hint = "For several devices, start Lightning's trainer from a script of your own."
            raise ConfigError("a LightningModule trains here in one process only", at=("devices",), hint=hint)
        model.initialize_weights()
        yield


def _fit(trainer: PlainTrainer, module: Any, recipe: Recipe) -> None:
    package, paths, signals = package_of(type(module)), trainer.path_provider, trainer.signals
    if ignored := trainer.config.lightning.ignored:
        warnings.warn(
            f"trainer.{', trainer.'.join(ignored)}: not used. The top-level keys accelerator, devices, "
            "output_path and tracker decide where a run happens and is logged.",
            NoetherWarning,
            stacklevel=3,  # Lightning restyles any warning from a path with its name in it
        )
    own = trainer.config.lightning.trainer(module, trainer.device, None, **_run_arguments(trainer, package))
    resumption = _resumption(trainer.options.checkpoint, own)

    keeper = keeper_class(package)(trainer, own)
    own.callbacks.insert(0, keeper)
    own.callbacks.append(package.callbacks.LambdaCallback(on_train_batch_start=_outliving_the_workers(signals)))
    data = _data(trainer, module, recipe)
    data.train_dataloader = lambda make=data.train_dataloader: keeper.order.loader(make())
    with signals.installed() if trainer.options.handle_signals else contextlib.nullcontext():
        # The run's folder is new and holds only our own files, so there are no earlier logs to lose.
        warnings.filterwarnings("ignore", "Experiment logs directory .* exists and is not empty")
        try:
            own.fit(module, datamodule=data, **resumption)
            keeper.save()
        except BaseException as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):
                raise stop.__context__ from None
            if not is_stop(stop, signals):
                raise
    trainer.update_counter.update, trainer.update_counter.epoch = own.global_step, own.current_epoch
    if signals.received:
        raise Interrupted(signals.received, own.global_step, paths)


def _data(trainer: PlainTrainer, module: Any, recipe: Recipe) -> Any:
    """The user's data module, or one with a loader for each dataset that is trained or validated on."""
    container, package = trainer.data_container, package_of(type(module))
    if source := getattr(getattr(container.datasets["train"], "recipe", None), "source", None):
        if source.repeats(recipe):
            return data_module(package, None, **own_loaders(module))
        return data_module(package, source)

    def loader(name: str) -> Any:
        dataset, size = container.datasets[name], trainer.config.effective_batch_size
        workers = trainer.options.num_workers or 0
        return loader_of(dataset, dataset.pipeline, size, shuffle=name == "train", workers=workers)

    names = {"train_dataloader": "train", "val_dataloader": container.validation_set}
    return data_module(package, None, **{hook: partial(loader, name) for hook, name in names.items() if name})


def _outliving_the_workers(signals: SignalWatch) -> Callable[..., None]:
    """A scheduler signals the loader's workers too, and torch would report their death in the middle of an update.

    Returns a hook that mutes the report, once torch has installed it. Lightning puts every handler back at its end.
    """
    is_done = not hasattr(signal, "SIGCHLD") or threading.current_thread() is not threading.main_thread()

    def hook(*_: Any) -> None:
        nonlocal is_done
        if not is_done and callable(report := signal.getsignal(signal.SIGCHLD)):
            signal.signal(signal.SIGCHLD, lambda *arguments: signals.received or report(*arguments))
            is_done = True

    return hook


def _run_arguments(trainer: PlainTrainer, package: ModuleType) -> dict[str, Any]:
    """What we decide for a real run. Without a run folder, only a callback of the user's writes files."""
    paths, callbacks = trainer.path_provider, trainer.config.lightning.arguments.get("callbacks") or []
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


def _resumption(location: CheckpointLocation | None, own: Any) -> dict[str, Any]:
    """The arguments of `fit` that continue a run."""
    if location is None:
        return {}
    # Saved hyperparameters are any objects. Lightning before 2.6 always loads them, and has no such argument.
    unpickle = {"weights_only": False} if "weights_only" in inspect.signature(own.fit).parameters else {}
    return {"ckpt_path": find_checkpoint(location), **unpickle}
