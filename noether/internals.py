"""Every use of a private name of torch, omegaconf, hydra or Lightning. Each has a test.

Import libraries inside the functions: `noether.config` uses this module, and must not import torch.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any


def stop_loader_workers(batches: Any) -> None:
    """End the workers of a DataLoader's iterator now, even those that are stuck or ignore SIGTERM.

    torch ends them only once the iterator is collected, which a traceback can put off for good.
    """
    try:
        batches._shutdown_workers()
    finally:
        for worker in batches._workers:
            worker.kill()
            worker.join()


def hydra_defaults_list(source: Any, config_name: str, overrides: list[Any]) -> Any:
    """Hydra's answer to which files make up a config, in which order and under which keys.

    The public `hydra.compose` reads the files itself, without limits or line numbers, and replaces global resolvers.
    """
    from hydra._internal.config_repository import ConfigRepository
    from hydra._internal.config_search_path_impl import ConfigSearchPathImpl
    from hydra._internal.defaults_list import create_defaults_list

    repository = ConfigRepository(ConfigSearchPathImpl())
    repository.sources = [source]
    return create_defaults_list(repository, config_name, overrides, prepend_hydra=False, skip_missing=False)


class ConversionHook:
    """Mixed in ahead of `nn.Module`, to hear of `.to()`, `.double()` and the like, also when called on a parent."""

    def before_conversion(self, convert: Callable[[Any], Any]) -> None:
        raise NotImplementedError

    def _apply(self, fn: Callable[[Any], Any], recurse: bool = True) -> Any:
        self.before_conversion(fn)
        return super()._apply(fn, recurse)  # type: ignore[misc]


def script_class_name(value: Any) -> str:
    """The qualified name of a TorchScript object's class. Its Python type is `ScriptObject`, whatever it is."""
    return str(value._type())


_DYNAMO = "torch._dynamo"


class _DynamoPostponed(ModuleType):
    """A context in which torch's optimizers do without `torch._dynamo`, whose import takes as long as torch's own.

    They import it only to tell the compiler to keep out, and nothing is being compiled while it is not loaded.
    Asking it for anything else loads the real module. It is no package, so keep other people's code out of the context.
    """

    def __enter__(self) -> None:
        sys.modules.setdefault(_DYNAMO, self)

    def __exit__(self, *_: object) -> None:
        if sys.modules.get(_DYNAMO) is self:
            del sys.modules[_DYNAMO]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.__exit__()
        return getattr(importlib.import_module(_DYNAMO), name)

    def graph_break(self) -> None:
        pass

    def disable(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
        """torch keeps the result for good, so it must take effect once the compiler is loaded."""
        guarded = functools.cache(lambda: sys.modules[_DYNAMO].disable(function, *args, **kwargs))
        return lambda *a, **k: (function if sys.modules.get(_DYNAMO, self) is self else guarded())(*a, **k)


dynamo_postponed = _DynamoPostponed(_DYNAMO)


def set_lightning_step(trainer: Any, step: int) -> None:
    """Make a Lightning trainer's `global_step` say this. It is read-only, and counted by loops that we do not run."""
    loop = trainer.fit_loop.epoch_loop
    loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    loop.manual_optimization.optim_step_progress.total.completed = step


def hook_counts(model: Any) -> dict[str, int]:
    """How many hooks each layer and each parameter of a module has."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    parts = [*model.named_modules(), *model.named_parameters()]
    return {name: sum(len(getattr(part, kind, None) or ()) for kind in kinds) for name, part in parts}
