"""`{_built_: datasets.train.vocab}` and `{_built_: model}`: one component as an argument of another."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from noether_base.errors import ConfigError, KeyPath, did_you_mean

BUILT_KEY = "_built_"


@dataclass
class Components:
    """Where the datasets and the model come from."""

    dataset: Callable[[str], Any]
    new_model: Callable[[], Any]
    early_model: Any = None
    """One that was asked for before its turn. It is the next model to be built, so that it is the one that trains."""


_components: ContextVar[Components | None] = ContextVar("components", default=None)
_waiting: ContextVar[tuple["Built", ...]] = ContextVar("waiting", default=())


@contextlib.contextmanager
def providing(components: Components | None) -> Iterator[None]:
    token = _components.set(components)
    try:
        yield
    finally:
        _components.reset(token)


def take_early_model() -> Any:
    """The model that another component has been given, if any."""
    if (components := _components.get()) is None:
        return None
    model, components.early_model = components.early_model, None
    return model


@dataclass(frozen=True)
class Built:
    path: str
    at: KeyPath

    @classmethod
    def read(cls, section: Mapping[str, Any], at: KeyPath) -> "Built":
        path, at = section[BUILT_KEY], (*at, BUILT_KEY)
        first, _, rest = str(path).partition(".")
        if len(section) > 1 or not (first == "model" or (first == "datasets" and rest)):
            hint = f"Write `{{{BUILT_KEY}: model}}` or `{{{BUILT_KEY}: datasets.train}}`, with any attributes after it."
            raise ConfigError(f"{dict(section)} names no component", at=at, hint=hint)
        return cls(path, at)

    def build(self) -> Any:
        if (components := _components.get()) is None:
            raise ConfigError(f"{self.path} is not at hand where this is built", at=self.at)
        if self in _waiting.get():
            raise ConfigError(f"{self.path} is needed to build itself", at=self.at)
        first, *names = self.path.split(".")
        token = _waiting.set((*_waiting.get(), self))
        try:
            if first == "model" and components.early_model is None:
                components.early_model = components.new_model()
            found = components.early_model if first == "model" else components.dataset(names.pop(0))
        finally:
            _waiting.reset(token)
        for name in names:
            found = self._part(found, name)
        return found

    def _part(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Mapping) and name in owner:
            return owner[name]
        try:
            return getattr(owner, name)
        except AttributeError as error:
            if type(error) is not AttributeError:  # a stand-in's, which says that this needs the real data
                raise
            hint = did_you_mean(name, [each for each in dir(owner) if not each.startswith("_")])
            raise ConfigError(f"the {type(owner).__name__} has no {name!r}", at=self.at, hint=hint) from None
