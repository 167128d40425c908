"""Every use of a private name of torch, omegaconf, hydra or Lightning. Each has a test.

Import libraries inside the functions: `noether_base.config` uses this module, and must not import torch.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def portable_error(where: str) -> Any:
    """The exception at hand as a DataLoader's worker passes it on. It has a method `reraise`."""
    return sys.modules["torch._utils"].ExceptionWrapper(where=where)


def version_of(tensor: Any) -> int:
    """Grows when the tensor is changed in place. One from inference mode keeps no count."""
    return 0 if tensor.is_inference() else int(tensor._version)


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


def omegaconf_evaluate(text: str, look_up: Callable[[str], Any], call: Callable[[str, tuple[Any, ...]], Any]) -> Any:
    """A string's value by OmegaConf's grammar, which asks back for each key and each resolver.

    The public interface resolves a whole config unseen. It cannot stop references that multiply (in 2.3, six short
    lines take over ten seconds, and each further one nine times that), nor tell which keys and variables a value read.
    These modules are undocumented, which is why pyproject.toml has an upper bound for omegaconf.
    """
    from omegaconf import grammar_parser, grammar_visitor

    visitor = grammar_visitor.GrammarVisitor(
        node_interpolation_callback=lambda key, _: look_up(getattr(key, "raw", key)),  # an object from 2.4 on
        resolver_interpolation_callback=lambda name, args, args_str: call(name, args),
        memo=None,
    )
    return visitor.visit(grammar_parser.parse(text))


@contextmanager
def hydra_defaults_of_1_3() -> Iterator[None]:
    """Unless it is told a version, Hydra 1.3 behaves as 1.1 and remembers that. It has no public way to forget."""
    from hydra import __version__, version

    if not __version__.startswith("1.3."):
        yield
        return
    state = version.VersionBase.instance()
    before = state.version_base
    version.setbase("1.3")
    try:
        yield
    finally:
        state.version_base = before


def hydra_defaults_list(source: Any, config_name: str, overrides: list[Any]) -> Any:
    """Hydra's answer to which files make up a config, in which order and under which keys.

    The public `hydra.compose` reads and merges the files itself, without limits or line numbers. The `initialize` that
    it needs replaces the user's resolvers `now` and `hydra` for good, and runs every installed Hydra plugin.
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


def pytree_node(cls: type) -> Any:
    """How torch's pytree registry takes this type apart; `None` if it does not know the type, or has moved."""
    return getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {}).get(cls)


def script_class_name(value: Any) -> str:
    """The qualified name of a TorchScript object's class. Its Python type is `ScriptObject`, whatever it is."""
    return str(value._type())


def buffer_slots(model: Any) -> list[tuple[dict[str, Any], set[str]]]:
    """For each layer, the live dict of its buffers and the names of those that are not persistent.

    Reading these is quick enough for every update, and `named_buffers` is not.
    """
    return [(module._buffers, module._non_persistent_buffers_set) for module in model.modules()]


def end_lightning_restart(trainer: Any) -> None:
    """Tell a resumed Lightning trainer that it is training again. Or it skips the epoch's step of ReduceLROnPlateau."""
    trainer.fit_loop._restarting = False


def combination_mode(loader: Any) -> str:
    """The `mode` that a CombinedLoader of Lightning's was made with."""
    return str(loader._mode)


def hook_counts(model: Any) -> dict[str, int]:
    """How many hooks each layer and each parameter of a module has."""
    kinds = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    parts = [*model.named_modules(), *model.named_parameters()]
    return {name: sum(len(getattr(part, kind, None) or ()) for kind in kinds) for name, part in parts}
