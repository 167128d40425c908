"""A short run on Lightning's own trainer."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler

from noether_base.lightning.classes import package_of
from noether_base.lightning.loaders import listed
from noether_base.lightning.quiet import quiet, without_checkpoints
from noether_base.lightning.settings import CONTRIBUTED
from noether_base.patching import overridden
from pytest_noether.adapters.lightning.callbacks import suits_a_short_run
from pytest_noether.adapters.lightning.pretending import pretending
from pytest_noether.adapters.lightning.setup import LightningSetup
from pytest_noether.adapters.shortening import Excerpt, short_splits
from pytest_noether.adapters.splits import Collate
from pytest_noether.recording.recorder import Recorder
from pytest_noether.recording.values import numeric
from pytest_noether.runs import UNKNOWN_LENGTH, RunRecord, ShortRun

_FEWEST_VALIDATION_BATCHES = 3
"""Of a data module's further loaders, which are not cut: as many as a cut split has."""


def run_lightning(setup: LightningSetup, lengths: Mapping[str, Any], run: ShortRun) -> RunRecord:
    """`lengths` are the attributes in which the configured trainer tells the length of its run."""
    module, recorder, splits = setup.module(), Recorder(run), short_splits(setup.data, run)
    splits |= _own_splits(setup, module, splits, run)
    kinds, given = package_of(type(module)).callbacks, setup.settings.arguments
    callbacks = setup.callbacks(partial(suits_a_short_run, kinds=kinds))
    longest = max(
        (len(split.dataset) for name, split in splits.items() if name == setup.data.roles.validation), default=0
    )
    with recorder.recording() as record, quiet(), without_checkpoints(module), contextlib.ExitStack() as stack:
        hooks = {
            "setup": lambda *_, **__: stack.enter_context(_for_the_real_run(setup, module, lengths, record)),
            "on_train_start": partial(_start, stack, recorder, lengths),
        }
        last = kinds.LambdaCallback(on_train_start=_supply_monitors, on_train_batch_end=lambda *_: recorder.end_batch())
        trainer = setup.trainer(
            module,
            (*CONTRIBUTED, "reload_dataloaders_every_n_epochs"),
            [kinds.LambdaCallback(**hooks), *callbacks, last],
            enable_checkpointing=bool(callbacks) and given.get("enable_checkpointing") is not False,
            min_epochs=run.epochs,  # no callback ends it early
            max_epochs=run.epochs,
            limit_val_batches=max(math.ceil(longest / run.batch_size), _FEWEST_VALIDATION_BATCHES),
        )
        trainer.fit(module, datamodule=setup.data_module(module, splits, run.batch_size))
        record.metrics = {key: float(value.sum()) for key, value in numeric(dict(trainer.callback_metrics)).items()}
    record.doubts = list(_debugging_options(given))
    return record


class _OwnSplit:
    """Some samples of whatever dataset a module's own hook gives, each time that Lightning asks for a loader."""

    def __init__(self, hook: Callable[[], Any], indices: Sequence[int], collate: Collate) -> None:
        self.collate = collate
        self._whole = whole = cache(lambda: listed(hook())[0].dataset)  # not before `fit` has set the module up
        self._excerpt = Excerpt(None, indices.__len__, lambda at: whole()[indices[at] % len(whole())])

    @property
    def dataset(self) -> Any:
        self._whole.cache_clear()
        return self._excerpt


def _own_splits(setup: LightningSetup, module: Any, splits: Mapping[str, Any], run: ShortRun) -> dict[str, Any]:
    """A module that makes its own loaders may change their data as it trains, which a second instance would miss."""
    if setup.source is None or not setup.source.repeats(setup.model.recipe):
        return {}
    return {
        name: _OwnSplit(getattr(module, f"{name}_dataloader"), run.indices[name], split.collate)
        for name, split in splits.items()
        if name in ("train", "val") and name not in run.streamed and setup.data.splits[name].loader is not None
    }


def _for_the_real_run(
    setup: LightningSetup, module: Any, lengths: Mapping[str, Any], record: RunRecord
) -> contextlib.AbstractContextManager[None]:
    """A block in which `configure_optimizers` sees the whole data, and the length of the configured run."""
    configure = module.configure_optimizers

    def configure_optimizers() -> Any:
        data = setup.data_module(module)
        data.trainer = module.trainer
        with pretending(module, datamodule=data, **lengths):
            returned = configure()
        record.ignored_scheduler_keys = list(_ignored_scheduler_keys(returned))
        return returned

    return overridden(module, "configure_optimizers", configure_optimizers)


def _ignored_scheduler_keys(returned: Any) -> Iterator[str]:
    for section in returned if isinstance(returned, list | tuple) else [returned]:
        for key, value in section.items() if isinstance(section, dict) else ():
            scheduler = value.get("scheduler") if isinstance(value, dict) else value
            if key != "lr_scheduler" and isinstance(scheduler, LRScheduler):
                yield key


def _start(
    stack: contextlib.ExitStack, recorder: Recorder, lengths: Mapping[str, Any], trainer: Any, module: Any
) -> None:
    record, fetch = recorder.record, module.lr_schedulers

    def fetch_schedulers() -> Any:
        record.fetches_schedulers = True
        return fetch()

    stack.enter_context(overridden(module, "lr_schedulers", fetch_schedulers))
    stack.enter_context(overridden(module, "lr_scheduler_step", recorder.inside("the loop")(module.lr_scheduler_step)))
    if record.run.part != "whole":
        length = record.run.real_length or UNKNOWN_LENGTH
        end = (
            {"current_epoch": length.epochs - 1, "global_step": length.updates - 1} if record.run.part == "end" else {}
        )
        stack.enter_context(
            pretending(module, **{**lengths, **end, "num_training_batches": trainer.num_training_batches})
        )
    recorder.start(module, trainer.optimizers, [each.scheduler for each in trainer.lr_scheduler_configs])


def _supply_monitors(trainer: Any, _module: Any) -> None:
    """Whether a monitor is logged in time has a check of its own, which knows the real run's pace."""
    for each in trainer.checkpoint_callbacks:
        if getattr(each, "monitor", None):
            trainer.callback_metrics.setdefault(each.monitor, torch.zeros(()))


def _debugging_options(arguments: Mapping[str, Any]) -> Iterator[str]:
    for key in filter(arguments.get, ("fast_dev_run", "overfit_batches")):
        yield f"trainer.{key} is an option for debugging, under which the run sees only a part of the data"
    if type(limit := arguments.get("limit_train_batches")) is int and limit == 1:
        yield "trainer.limit_train_batches: 1 means one batch in each epoch; all of them would be 1.0"
