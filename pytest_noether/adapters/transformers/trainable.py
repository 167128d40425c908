"""Single steps of a trainer, which its own `train` has set up as for the configured run."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from noether_base.diagnosis import blame
from noether_base.losses import as_scalar
from noether_base.patching import overridden
from noether_base.progress import length_of
from noether_base.transformers.settings import TRAINER_KEY
from pytest_noether.adapters.trainable import BaseTrainable, NothingToTrainOn
from pytest_noether.adapters.transformers.evaluation import evaluator_of
from pytest_noether.adapters.transformers.setup import Session, callback
from pytest_noether.project import MODEL_KEY, Evaluator, Losses, Schedule
from pytest_noether.runs import RunLength


class _Stop(BaseException):
    """Leaves the trainer's code, past the handlers that it has for errors."""


def trained_module(trainer: Any) -> nn.Module:
    """The model; or the loss around it, where sentence-transformers also trains parameters of that."""
    loss, model = getattr(trainer, "loss", None), trainer.model
    if isinstance(loss, dict):  # one for each dataset, of which the checks read the first
        loss = loss[next(iter(trainer.train_dataset))]
    trains_more = isinstance(loss, nn.Module) and _trainable(loss) > _trainable(model)
    module: nn.Module = loss if trains_more else model  # type: ignore[assignment]
    return module


def _trainable(module: nn.Module) -> set[Tensor]:
    return {parameter for parameter in module.parameters() if parameter.requires_grad}


def torch_optimizer(trainer: Any) -> Optimizer:
    """The one inside accelerate's wrapper."""
    optimizer: Optimizer = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    return optimizer


class TransformersTrainable(BaseTrainable):
    owns_optimizers = True
    optimizer_count = 1

    def __init__(self, session: Session, device: torch.device, validation: str | None) -> None:
        """`validation` is the split that the trainer evaluates."""
        super().__init__(device)
        self.session, self.trainer, self._validation = session, session.trainer, validation
        trainer = self.trainer
        self._start()
        _keep_one_input_hook(trainer.model)
        self.module = trained_module(trainer)
        self.accumulated_batches = trainer.args.gradient_accumulation_steps
        self.loss_owners = {"trainer": trainer}
        self.owns_loop_hooks = not all(_is_transformers(type(each)) for each in trainer.callback_handler.callbacks)
        has_own_loss = trainer.compute_loss_func is not None or not _is_transformers(type(trainer).compute_loss)
        self.loss_key = TRAINER_KEY if has_own_loss else MODEL_KEY
        trainer.current_gradient_accumulation_steps = 1  # the loop sets it, and the step divides the loss by it
        self.train()
        self._note_training_modes()

    def _start(self) -> None:
        """Run `train` up to its first batch."""

        def stop() -> None:
            raise _Stop

        with self.session.active() as trainer, blame(TRAINER_KEY), contextlib.ExitStack() as stack:
            trainer.args.eval_on_start = False
            trainer.add_callback(stopper := callback(on_epoch_begin=stop))
            stack.callback(trainer.remove_callback, stopper)
            with contextlib.suppress(_Stop):
                trainer.train()

    @property
    def optimizers(self) -> list[Optimizer]:
        return [torch_optimizer(self.trainer)]

    @property
    def updates_per_epoch(self) -> float:
        with self.session.active() as trainer:
            batches = length_of(trainer.callback_handler.train_dataloader)
        return math.ceil(batches / self.accumulated_batches) if batches else math.inf

    @property
    def run_length(self) -> RunLength | None:
        return RunLength.of(self.trainer.state.max_steps, self.updates_per_epoch)

    @property
    def schedules(self) -> list[Schedule]:
        scheduler = self.trainer.lr_scheduler
        follows_updates = isinstance(scheduler, LRScheduler) and not isinstance(scheduler, ReduceLROnPlateau)
        return [Schedule(self.optimizers[0], scheduler)] if follows_updates else []

    @property
    def has_schedulers(self) -> bool:
        return True

    def _training_step(self, batch: Any) -> Tensor:
        """The trainer's, in the modes that the model is in."""
        trainer = self.trainer
        (inputs,), items = trainer.get_batch_samples(iter([batch]), 1, self.device)
        if isinstance(items, Tensor):  # the model is handed this count, which must not pass for the labels themselves
            items = torch.tensor(items.tolist(), dtype=items.dtype, device=items.device)
        with overridden(trainer.model, "train", lambda mode=True: trainer.model):
            loss: Tensor = trainer.training_step(trainer.model_wrapped, inputs, items)
        return loss

    def _step(self, batch: Any) -> Losses:
        try:
            with self.session.active(), self._stopping_at_backward():
                self._training_step(batch)
        except _Stop as stop:
            return Losses(as_scalar("total", stop.args[0]))
        raise NothingToTrainOn("training_step runs no backward pass", at=TRAINER_KEY)

    @contextlib.contextmanager
    def _stopping_at_backward(self) -> Iterator[None]:
        """Not at one inside `compute_loss`, as a loss that caches its gradients makes."""
        trainer, backward, compute_loss = self.trainer, torch.autograd.backward, self.trainer.compute_loss

        def stop(loss: Tensor, *_: Any, **__: Any) -> None:
            raise _Stop(loss)

        def computing(*args: Any, **kwargs: Any) -> Any:
            with overridden(torch.autograd, "backward", backward):
                return compute_loss(*args, **kwargs)

        replacements: list[tuple[Any, str, Callable[..., Any]]] = [
            (trainer.accelerator, "backward", stop),
            (torch.autograd, "backward", stop),
            (trainer, "compute_loss", computing),
        ]
        with contextlib.ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(overridden(*replacement))
            yield

    def update(self, batch: Any, samples: int) -> bool:
        with self.session.active() as trainer, blame(self.loss_key):
            is_finite = bool(self._training_step(self.place(batch)).isfinite())
            if is_finite:
                if (most := trainer.args.max_grad_norm) and most > 0:
                    trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), most)
                trainer.optimizer.step()
            self.module.zero_grad()
        return is_finite

    def evaluator(self, position: int | None) -> Evaluator:
        return evaluator_of(self, self.session, self._validation, position)

    def after_step(self, batch: Any) -> None:
        with self.session.active() as trainer:
            for hook in ("on_optimizer_step", "on_step_end"):
                getattr(trainer.callback_handler, hook)(trainer.args, trainer.state, trainer.control)

    def advance(self) -> None:
        self._move(self.trainer.state.global_step + 1)

    def move_to_end(self) -> None:
        self._move(self.trainer.state.max_steps - 1)

    def _move(self, update: int) -> None:
        self.trainer.state.global_step, self.trainer.state.epoch = update, update / self.updates_per_epoch


def _keep_one_input_hook(model: Any) -> None:
    """trl switches activation checkpointing off and on in each step, and transformers then adds another hook.

    They all do the same, and are no fault of the project's.
    """
    for each in (each for each in model.modules() if _is_transformers(type(each))):
        if hasattr(each, "enable_input_require_grads"):
            each.enable_input_require_grads = partial(_renew_input_hook, each)


def _renew_input_hook(model: Any) -> None:
    model.disable_input_require_grads()
    type(model).enable_input_require_grads(model)


def _is_transformers(code: Any) -> bool:
    return bool(code.__module__.startswith("transformers."))
