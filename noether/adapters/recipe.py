"""How to build any callable from its section: checked when the config is read, and run on demand."""

import functools
import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from noether.config.kinds import import_kind, kind_key
from noether.errors import ConfigError, KeyPath, did_you_mean

_DIRECTIVES = ("_args_", "_partial_", "_recursive_", "_convert_", "args")


@dataclass(frozen=True)
class Recipe:
    """`target(*args, **kwargs)`, where the arguments may hold further recipes. `at` is the key that names it."""

    target: Any
    at: KeyPath
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    partial: bool = False

    @property
    def name(self) -> str:
        return getattr(self.target, "__qualname__", type(self.target).__name__)

    @property
    def product(self) -> type | None:
        """The class of what `build` returns, where that is known without running it."""
        if not _is_buildable(self.target):
            return type(self.target)
        maker = getattr(self.target, "__self__", self.target)  # a class, or the class of a class method
        return maker if isinstance(maker, type) and not self.partial else None

    def build(self) -> Any:
        """Nested recipes are built first. An object that was given ready-made is returned as it is."""
        if not _is_buildable(self.target):
            return self.target
        args, kwargs = _build(self.args), _build(self.kwargs)
        if self.partial:
            return functools.partial(self.target, *args, **kwargs) if args or kwargs else self.target
        return self.target(*args, **kwargs)


def _is_buildable(target: Any) -> bool:
    return isinstance(target, type | functools.partial) or inspect.isroutine(target)


def _build(value: Any) -> Any:
    if isinstance(value, Recipe):
        return value.build()
    if type(value) is dict:
        return {key: _build(item) for key, item in value.items()}
    return [_build(item) for item in value] if type(value) is list else value


def as_section(value: Any) -> Any:
    """A bare dotted path or ready-made object, written as a section."""
    return value if value is None or isinstance(value, dict | list | int | float) else {"kind": value}


def target_of(section: Any, at: KeyPath) -> Any:
    if not isinstance(section, dict):
        raise ConfigError(f"expected a section with a 'kind', found {section!r}", at=at)
    key = kind_key(section)
    if key is None:
        misspelt = next((name for name in section if "Did" in (did_you_mean(name, ["kind", "_target_"]) or "")), None)
        place = at if misspelt is None else (*at, misspelt)
        raise ConfigError("the section has no 'kind'", at=place, hint="Add `kind: module.Class`.")
    kind = section[key]
    is_literal = kind is None or isinstance(kind, str | int | float | list | dict)
    return import_kind(kind, (*at, key)) if is_literal else kind


def read_recipe(section: Any, at: KeyPath, *, ours: Collection[str] = (), bind_functions: bool = False) -> Recipe:
    """Import what a section names and check its arguments.

    Keys in `ours` are not passed on. With `bind_functions`, a function is the product itself, with its keys bound.
    """
    target = target_of(section, at)
    key = kind_key(section) or "kind"
    if isinstance(section[key], str) and not callable(target):
        raise ConfigError(f"{section[key]} is a {type(target).__name__}, not a class or function", at=(*at, key))
    verbatim, positional = section.get("args") or {}, section.get("_args_") or []
    if not isinstance(verbatim, dict):
        raise ConfigError("'args' must map names to values", at=(*at, "args"), hint="Positional ones go in `_args_`.")
    if not isinstance(positional, list):
        raise ConfigError("'_args_' must be a list", at=(*at, "_args_"))

    read = _read_nested if section.get("_recursive_", True) else lambda value, _: value
    named = {name: value for name, value in section.items() if name not in (key, *_DIRECTIVES, *ours)}
    recipe = Recipe(
        target,
        (*at, key),
        read(positional, (*at, "_args_")),
        {name: read(value, (*at, name)) for name, value in named.items()} | verbatim,
        partial=bool(section.get("_partial_")) or (bind_functions and not isinstance(target, type)),
    )
    _check_arguments(recipe, lambda name: (*at, "args", name) if name in verbatim else (*at, name), ours)
    return recipe


def _read_nested(value: Any, at: KeyPath) -> Any:
    if type(value) is list:
        return [_read_nested(item, (*at, position)) for position, item in enumerate(value)]
    if type(value) is not dict:
        return value
    if key := kind_key(value):
        if key == "kind" and isinstance(value[key], str) and "." not in value[key]:
            hint = "Write it as module.Class. To pass a dict with a key called 'kind' as it is, put it under `args:`."
            raise ConfigError(f"{value[key]!r} is not a dotted path", at=(*at, key), hint=hint)
        return read_recipe(value, at)
    return {name: _read_nested(item, (*at, name)) for name, item in value.items()}


def _check_arguments(recipe: Recipe, place: Callable[[str], KeyPath], ours: Collection[str]) -> None:
    if not _is_buildable(recipe.target):
        if extra := next(iter(recipe.kwargs), None):
            raise ConfigError(f"unknown key {extra!r}", at=place(extra), hint=did_you_mean(extra, ours))
        return
    try:
        signature = inspect.signature(recipe.target)
    except ValueError:  # built-ins have no signature, and report wrong arguments when called
        return
    parameters = signature.parameters.values()
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters):
        for name in recipe.kwargs:
            if name not in signature.parameters:
                hint = did_you_mean(name, [*signature.parameters, *ours]) or f"It takes {signature}."
                raise ConfigError(f"{recipe.name} takes no argument {name!r}", at=place(name), hint=hint)
    try:
        (signature.bind_partial if recipe.partial else signature.bind)(*recipe.args, **recipe.kwargs)
    except TypeError as error:
        shadowed = [name for name in ours if f"'{name}'" in str(error)]
        hint = f"Pass {shadowed[0]!r} under `args:`." if shadowed else f"It takes {signature}."
        raise ConfigError(f"cannot call {recipe.name}: {error}", at=recipe.at, hint=hint) from None
