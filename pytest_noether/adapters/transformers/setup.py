"""The config's trainer as the checks build it: on their device, silent, and with no effect on other trainers."""

import contextlib
import copy
import io
import logging
import warnings
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from noether_base.containment import downloading
from noether_base.seeding import derive_seed, seeded
from noether_base.transformers.settings import TrainerSource, adjusting_arguments
from pytest_noether.adapters.transformers.internals import accelerate_state, use_one_gpu
from pytest_noether.builds import Builds, with_own_time_limit
from pytest_noether.engine.findings import Undecided

_OFF: dict[str, Any] = {
    "report_to": "none",
    "push_to_hub": False,
    "deepspeed": None,
    "fsdp": None,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
}
"""What publishes, needs other processes, or only costs time."""
_built_with: weakref.WeakKeyDictionary[Any, tuple[torch.device, list[dict[str, Any]]]] = weakref.WeakKeyDictionary()
"""The device of each trainer, and accelerate's state after it was built."""


class Session:
    """One trainer, with the state that accelerate keeps for a whole process."""

    def __init__(self) -> None:
        self.trainer: Any = None
        self.state = [dict(each) for each in accelerate_state()]
        self._is_active = False

    def copied(self) -> "Session":
        with self.active() as trainer:
            other = Session()
            other.trainer = copy.deepcopy(trainer)
        return other

    @contextlib.contextmanager
    def active(self) -> Iterator[Any]:
        """A block in which the trainer may be used. Its advice stays out of the output."""
        if self._is_active:
            yield self.trainer
            return
        outside, self._is_active = _exchange(self.state), True
        try:
            with _quiet():
                yield self.trainer
        finally:
            self.state, self._is_active = _exchange(outside), False


def _exchange(state: list[dict[str, Any]]) -> list[dict[str, Any]]:
    before = [dict(each) for each in accelerate_state()]
    for shared, values in zip(accelerate_state(), state, strict=True):
        shared.clear()
        shared.update(values)
    return before


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    library = logging.getLogger("transformers")
    level, disabled = library.level, logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"(accelerate|sentence_transformers|transformers|trl)\.")
            yield
    finally:
        logging.disable(disabled)
        library.setLevel(level)


class TrainerSetup:
    # With slots it stays out of the model's snapshot.
    __slots__ = ("builds", "device", "source")

    def __init__(self, source: TrainerSource, device: torch.device, builds: Builds) -> None:
        self.source, self.device, self.builds = source, device, builds

    @property
    def first(self) -> Session:
        """The one that lends its loaders and its arguments, and never trains."""
        return self.builds.once("trainer", partial(with_own_time_limit, self.for_data))

    def for_data(self, evaluated: str | None = None, *, new_datasets: bool = False) -> Session:
        """Built with the same random numbers each time, so that a random split is the same."""
        with seeded(derive_seed(self.builds.seed, "trainer")):
            return self._build(self._new_dataset if new_datasets else self._dataset, evaluated)

    def new(self) -> Session:
        """One with a model of its own, built with the random numbers of the moment."""
        first, session = self.first, self._build(self._dataset)
        return session.copied() if session.trainer.model is first.trainer.model else session

    def _dataset(self, name: str) -> Any:
        return self.builds.once(("given dataset", name), partial(self._new_dataset, name))

    def _new_dataset(self, name: str) -> Any:
        with downloading():
            return self.source.new_dataset(name)

    def _build(self, dataset: Callable[[str], Any], evaluated: str | None = None) -> Session:
        session = Session()
        # Progress bars go to stderr.
        with session.active(), adjusting_arguments(self._adjust), contextlib.redirect_stderr(io.StringIO()):
            session.trainer = trainer = self.source.build(dataset, evaluated)
        if "trainer" in self.builds and trainer is self.first.trainer:  # the function keeps it, or its module does
            return self.first
        device, session.state = _built_with.setdefault(trainer, (self.device, session.state))  # by a config's variant
        if device != self.device:
            raise Undecided(f"the project keeps one trainer, which is on {device} and cannot move to {self.device}")
        with session.active():
            use_one_gpu(trainer.args)
        trainer.args.push_to_hub = False  # in arguments that were made on import
        for callback in list(filter(_only_reports, trainer.callback_handler.callbacks)):
            trainer.remove_callback(callback)
        return session

    def _adjust(self, arguments: Any) -> None:
        vars(arguments).update(_OFF, use_cpu=self.device.type == "cpu", tf32=None)


def _only_reports(callback: Any) -> bool:
    from transformers import PrinterCallback, ProgressCallback

    is_a_logger = type(callback).__module__.startswith(("transformers.integrations", "transformers.utils.notebook"))
    return is_a_logger or isinstance(callback, PrinterCallback | ProgressCallback)


def callback(**hooks: Callable[[], object]) -> Any:
    """A `TrainerCallback` whose hooks call these functions."""
    from transformers import TrainerCallback

    def as_hook(function: Callable[[], object]) -> Callable[..., None]:
        def hook(*_: Any, **__: Any) -> None:
            function()

        return hook

    built = TrainerCallback()
    vars(built).update({name: as_hook(function) for name, function in hooks.items()})
    return built
