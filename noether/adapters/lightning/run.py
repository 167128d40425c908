"""`noether-train` for a LightningModule: Lightning's own loop, logs and checkpoints, in our run folder."""

import contextlib
import logging
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from noether.adapters.lightning.settings import CONTRIBUTED, package_of
from noether.errors import ConfigError
from noether.training.trainers.types import NonFiniteLoss

if TYPE_CHECKING:
    from noether.adapters.lightning.trainer import LightningTrainer


SILENT = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Keep Lightning's advice about a run that the user did not start out of their output."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"(lightning|pytorch_lightning)\.")
        level = logging.root.manager.disable
        logging.disable(logging.WARNING)
        try:
            yield
        finally:
            logging.disable(level)


def fit(trainer: "LightningTrainer", module: Any) -> None:
    package, arguments, paths = package_of(type(module)), trainer.config.arguments, trainer.path_provider
    if arguments.get("max_epochs") is None and arguments.get("max_steps", -1) == -1 and "max_time" not in arguments:
        raise ConfigError("the run has no length", at=("trainer",), hint="Add `trainer: {max_epochs: 10}`.")

    def stop_at_nan(own: Any, _: Any, loss: Any) -> None:
        if not loss.isfinite().all():
            raise NonFiniteLoss(f"the loss is {loss.item()} in update {own.global_step + 1}")

    own = trainer.own_trainer(
        module,
        None,
        logger=paths is not None and package.loggers.CSVLogger(paths.run_output_path, name="", version=""),
        default_root_dir=paths and paths.run_output_path,
        enable_checkpointing=paths is not None and arguments.get("enable_checkpointing", True),
        enable_progress_bar=trainer.options.progress and arguments.get("enable_progress_bar", True),
    )
    own.callbacks.append(package.callbacks.LambdaCallback(on_before_backward=stop_at_nan))
    own.fit(module, datamodule=trainer.data_for(module, with_workers=True))
    trainer.update_counter.update, trainer.update_counter.epoch = own.global_step, own.current_epoch


def short_fit(trainer: "LightningTrainer", module: Any, **hooks: Any) -> Any:
    """The smoke run, on Lightning's own trainer with these callback hooks. Returns that trainer."""
    watcher = package_of(type(module)).callbacks.LambdaCallback(**hooks)
    arguments = {
        "max_epochs": trainer.config.max_epochs,
        "default_root_dir": trainer.path_provider and trainer.path_provider.run_output_path,
    }
    with quiet():
        own = trainer.own_trainer(module, CONTRIBUTED, callbacks=[watcher], **SILENT, **arguments)
        own.fit(module, datamodule=trainer.data_for(module, with_workers=False))
    return own
