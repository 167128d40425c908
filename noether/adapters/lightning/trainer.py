"""Single steps of a LightningModule for the checks, and whole runs on Lightning's own trainer."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from noether.adapters.lightning import settings
from noether.adapters.lightning.data import data_module, own_data_module
from noether.adapters.lightning.rehearsal import Rehearsal, rehearsing
from noether.adapters.lightning.run import SILENT, fit, quiet
from noether.adapters.recipe import Recipe
from noether.adapters.trainer import PlainTrainer, PlainTrainerConfig
from noether.errors import NoetherError
from noether.training.trainers.types import TrainerResult, to_result
from noether.training.update import Window


class LightningTrainerConfig(PlainTrainerConfig):
    arguments: dict[str, Any]
    """Those of Lightning's trainer."""


class _Attached(Exception):
    """Ends `fit` once everything is set up."""


class LightningTrainer(PlainTrainer):
    config: LightningTrainerConfig

    def __init__(self, config: LightningTrainerConfig, **kwargs: Any) -> None:
        super().__init__(config=config, **kwargs)
        self.autocast_context = contextlib.nullcontext()  # Lightning's precision plugin does it
        self.grad_scaler = None
        self.logged: dict[str, Any] = {}
        """What the module passed to `self.log` since the last step began."""

    def own_trainer(self, module: Any, keys: tuple[str, ...] | None, **arguments: Any) -> Any:
        """Lightning's trainer on our device, with the config's arguments (those in `keys`, if given) and these."""
        configured = {key: value for key, value in self.config.arguments.items() if keys is None or key in keys}
        place = {
            "accelerator": self.device.type,
            "devices": 1 if self.device.type != "cuda" else [self.device.index or 0],
        }
        target = settings.package_of(type(module)).Trainer
        return Recipe(target, ("trainer",), kwargs=configured | place | arguments).build()

    def data_for(self, module: Any, *, with_workers: bool) -> Any:
        package, size = settings.package_of(type(module)), self.config.effective_batch_size
        return data_module(package, self.data_container, size, with_workers=with_workers)

    def attach(self, model: Any) -> None:
        """Let Lightning set the module up as for the configured run, and stop it before the first batch."""
        module = model.module

        def stop(*_: Any) -> None:
            raise _Attached

        with quiet(), contextlib.suppress(_Attached):
            stopper = settings.package_of(type(module)).callbacks.LambdaCallback(on_train_epoch_start=stop)
            trainer = self.own_trainer(
                module, settings.CONTRIBUTED + settings.RUN_LENGTH, callbacks=[stopper], **SILENT
            )
            trainer.fit(module, datamodule=self.data_for(module, with_workers=False))
        model.to(self.device)
        module.log = lambda name, value, *_, **__: self.logged.update({name: value})
        module.trainer.training = True
        module.on_train_epoch_start()

    def call_step(self, module: Any, name: str, batch: Any, position: int) -> Any:
        """`training_step` or `validation_step`, with the hooks and the precision that Lightning puts around it."""
        self.logged.clear()
        plugin, data = module.trainer.precision_plugin, module.trainer.datamodule
        batch = plugin.convert_input(batch)
        for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
            is_the_datas = own_data_module(self.data_container) and not getattr(data, hook).__module__.endswith(
                "core.hooks"
            )
            batch = getattr(data if is_the_datas else module, hook)(batch, 0)
        step = getattr(module, name)
        arguments = [batch, position] if step.__code__.co_argcount != 2 else [batch]
        with plugin.forward_context():
            return step(*arguments)

    def train_step(self, batch: Any, model: Any) -> TrainerResult:
        module, position = model.module, self.update_counter.update
        if module.automatic_optimization:
            output = self.call_step(module, "training_step", batch, position)
            loss = output.get("loss") if isinstance(output, Mapping) else output
            if loss is None:
                raise NoetherError("training_step returns no loss", at=("model", "kind"), hint="Return the loss.")
            return to_result((loss, dict(self.logged)))
        with rehearsing(module) as passes:
            self.call_step(module, "training_step", batch, position)
        if not passes:
            raise NoetherError("training_step never calls manual_backward", at=("model", "kind"))
        names = {id(value): name for name, value in self.logged.items()}
        result = to_result({names.get(id(p.loss), f"backward_{i}"): p.loss for i, p in enumerate(passes)})
        return Rehearsal(result.total_loss, result.losses_to_log, dict(self.logged), passes=passes)

    def update(self, model: Any, window: Window) -> dict[str, Tensor]:
        module, ((batch, _),) = model.module, window
        if not module.automatic_optimization:
            self.call_step(module, "training_step", batch, self.update_counter.update)
            return {}
        (optimizer,) = module.trainer.optimizers
        results: list[dict[str, Tensor]] = []

        def closure() -> Tensor:
            optimizer.zero_grad()
            result = self.train_step(batch, model)
            module.backward(result.total_loss)
            results.append(result.detached())
            return result.total_loss

        module.optimizer_step(0, self.update_counter.update, module.optimizers(), closure)
        optimizer.zero_grad()
        return results[0]

    def run_loop(self, model: Any) -> None:
        with torch.enable_grad():
            fit(self, model.module)
