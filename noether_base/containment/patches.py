"""Replace functions of Python and of libraries, under every name that modules hold them by.

A replacement calls `handler(overlay, original, *args, **kwargs)` under containment, and the original anywhere else.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from noether_base.containment.state import current

Handler = Callable[..., Any]
Handlers = Mapping[str, Handler]
"""By `module:attribute` or `module:Class.method`."""

_INTERPRETER = ("posix", "nt", "_io", "_frozen_importlib_external")
_HOLDING_IN_CLASSES = ("glob", "tempfile")
"""Modules of Python's whose classes hold functions of `os`, as attributes or as default arguments."""


class _StandIn:
    """Looks like the built-in function or class that it stands for. Unlike a function, it never becomes a method."""

    def __init__(self, original: Any, call: Callable[..., Any]) -> None:
        object.__setattr__(self, "parts", (original, call))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return object.__getattribute__(self, "parts")[1](*args, **kwargs)

    def __getattribute__(self, name: str) -> Any:
        original = _original_of(self)
        if name == "__mro_entries__":
            return lambda _: (original,)
        return original if name == "__wrapped__" else getattr(original, name)

    def __instancecheck__(self, value: object) -> bool:
        return isinstance(value, _original_of(self))

    def __subclasscheck__(self, subclass: type) -> bool:
        return issubclass(subclass, _original_of(self))

    def __or__(self, other: Any) -> Any:
        return _original_of(self) | other

    def __ror__(self, other: Any) -> Any:
        return other | _original_of(self)

    def __eq__(self, other: object) -> bool:  # for `os.stat in os.supports_fd`
        return other is self or other is _original_of(self)

    def __hash__(self) -> int:
        return hash(_original_of(self))


def _original_of(stand_in: _StandIn) -> Any:
    return object.__getattribute__(stand_in, "parts")[0]


def _replacement(original: Any, handler: Handler) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        overlay = current.get()
        return original(*args, **kwargs) if overlay is None else handler(overlay, original, *args, **kwargs)

    return functools.wraps(original)(call) if hasattr(type(original), "__get__") else _StandIn(original, call)


def _namespace(owner: Any) -> Mapping[str, Any]:
    """Without `vars`, which would load a lazy module."""
    namespace: Mapping[str, Any] = (type if isinstance(owner, type) else object).__getattribute__(owner, "__dict__")
    return namespace


class Patches:
    """While installed, it is also a finder on `sys.meta_path`, to patch a library as soon as it has been imported."""

    def __init__(self, handlers: Handlers) -> None:
        self._handlers: dict[str, dict[str, Handler]] = {}
        for target, handler in handlers.items():
            module, _, attribute = target.partition(":")
            self._handlers.setdefault(module, {})[attribute] = handler
        self._seen: weakref.WeakSet[ModuleType] = weakref.WeakSet()
        self._replacements: dict[int, tuple[Any, Any]] = {}
        """Each original with its replacement, by the original's id."""
        self._holders: weakref.WeakKeyDictionary[Any, dict[str, tuple[Any, Any]]] = weakref.WeakKeyDictionary()
        """For each module or class, the names under which it holds an original."""

    def install(self) -> None:
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
            self._patch()

    def uninstall(self) -> None:
        """A module that was imported meanwhile may keep a replacement, which then only calls the original."""
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._swap(1, 0)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._handlers:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Announcing(spec, self._patch)  # type: ignore[assignment]
        return spec

    def _patch(self) -> None:
        modules = {name: each for name, each in sys.modules.copy().items() if issubclass(type(each), ModuleType)}
        new = {
            name: module
            for name, module in modules.items()
            if module not in self._seen and name not in _INTERPRETER and not _is_loading(module)
        }
        for name in new.keys() & self._handlers.keys():
            self._find_originals(new[name], self._handlers[name])
            package = f"{name.partition('.')[0]}."  # its other modules were seen before these were known
            new |= {other: each for other, each in modules.items() if other.startswith(package) and each in self._seen}
        members = [member for name in _HOLDING_IN_CLASSES if name in new for member in _namespace(new[name]).values()]
        holders = [module for module in new.values() if self._is_held_by(module)] if self._replacements else []
        for owner in (*holders, *(member for member in members if isinstance(member, type))):
            for name, value in list(_namespace(owner).items()):
                if pair := self._replacements.get(id(value.__func__ if type(value) is staticmethod else value)):
                    self._holders.setdefault(owner, {})[name] = (value, pair[1])
                elif isinstance(owner, type) and type(value) is FunctionType and (defaults := value.__defaults__):
                    value.__defaults__ = tuple(self._replacements.get(id(each), (0, each))[1] for each in defaults)
        self._seen.update(new.values())
        self._swap(0, 1)

    def _is_held_by(self, module: ModuleType) -> bool:
        return not self._replacements.keys().isdisjoint(map(id, list(_namespace(module).values())))

    def _find_originals(self, module: ModuleType, handlers: Mapping[str, Handler]) -> None:
        for attribute, handler in handlers.items():
            class_name, _, name = attribute.rpartition(".")
            owner = _namespace(module).get(class_name) if class_name else module
            if owner is not None and name in _namespace(owner):  # some exist only in other versions or systems
                original = getattr(owner, name)
                pair = self._replacements.setdefault(id(original), (original, _replacement(original, handler)))
                self._holders.setdefault(owner, {})[name] = (_namespace(owner)[name], pair[1])

    def _swap(self, old: int, new: int) -> None:
        for owner, names in list(self._holders.items()):
            for name, pair in names.items():
                if _namespace(owner).get(name) is pair[old]:  # else somebody has patched it since
                    setattr(owner, name, pair[new])


class _Announcing:
    """A loader that calls back once the real one has run the module."""

    def __init__(self, spec: ModuleSpec, callback: Callable[[], None]) -> None:
        self._spec, self._loader, self._callback = spec, spec.loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert self._loader is not None
        module.__loader__ = self._loader
        try:
            self._loader.exec_module(module)
        finally:
            self._spec.loader = self._loader
        self._callback()


def _is_loading(module: ModuleType) -> bool:
    return isinstance(getattr(_namespace(module).get("__spec__"), "loader", None), _Announcing)
