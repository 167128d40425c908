"""Whose code a file is. The user's code is all that is not installed, and what their config names, wherever it lies."""

import contextlib
import functools
import importlib.metadata
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

PACKAGES = Path(__file__).resolve().parent.parent
"""The folder that holds our own packages."""
_OURS = ("noether", "noether_base", "pytest_noether")
FRAMEWORK_FOLDER = "pytest-noether-framework"
"""Where the wheel puts our `noether`, as pyproject.toml lays it out."""
MODEL_ZOOS = ("torchaudio", "torchvision", "transformers")
LIBRARIES = {*_OURS, *MODEL_ZOOS, "lightning", "lightning_fabric", "numpy", "pytorch_lightning", "torch"}
"""They stay libraries though a config names them."""
_DOTTED_PATH = re.compile(r"(\w+)(?:\.\w+)+|-m\s+(\w+).*")
"""A `kind`, or a script that is named as a module."""

# Layered environments add another's packages to the path, through a .pth file or PYTHONPATH.
_BORROWED_SITES = [folder for folder in sys.path if Path(folder).name in ("site-packages", "dist-packages")]
_SITES = {f"{Path(each)}{os.sep}" for each in (*site.getsitepackages(), site.getusersitepackages(), *_BORROWED_SITES)}
_OUR_FOLDERS = [f"{PACKAGES / name}{os.sep}" for name in (*_OURS, FRAMEWORK_FOLDER)]
_INSTALLED = (*_OUR_FOLDERS, sysconfig.get_path("stdlib") + os.sep, *_SITES, "<")

_users_installed: tuple[str, ...] = ()
"""How the paths begin of the installed files that the present config names."""


def installed_paths(names: Iterable[str]) -> tuple[str, ...]:
    """How the paths begin of the files of these top-level packages or modules, if they are installed."""
    return tuple(folder + name + end for name in names for folder in _SITES for end in (os.sep, ".py"))


@functools.cache
def is_installed(filename: str) -> bool:
    return filename.startswith(_INSTALLED)


def is_user_file(filename: str) -> bool:
    return not is_installed(filename) or filename.startswith(_users_installed)


def file_of(module: object) -> str | None:
    file = getattr(module, "__dict__", {}).get("__file__")  # a lazy module would import on any other access
    # torch.ops claims to be `_ops.py`. pathlib is too slow for every loaded module.
    return file if isinstance(file, str) and os.path.isabs(file) else None  # noqa: PTH117


def user_module_files() -> set[str]:
    """Those that have been imported."""
    return {file for file in map(file_of, list(sys.modules.values())) if file and is_user_file(file)}


def _named_packages(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _named_packages(each)
    elif isinstance(value, str) and (match := _DOTTED_PATH.fullmatch(value)):
        yield match[1] or match[2]


@functools.cache
def _installed_with(names: frozenset[str]) -> tuple[str, ...]:
    """The paths of those that are installed, and of the other packages of their distributions."""
    installed = {name for name in names if any(map(os.path.exists, installed_paths([name])))}
    if not installed:
        return ()
    owners = importlib.metadata.packages_distributions()
    named = {distribution for name in installed for distribution in owners.get(name, ())}
    return installed_paths({*installed, *(name for name in owners if named & set(owners[name]))} - LIBRARIES)


@contextlib.contextmanager
def owning(values: dict[str, Any]) -> Iterator[None]:
    """In this block, the installed packages that these values of a config name are the user's code."""
    global _users_installed
    before, _users_installed = _users_installed, _installed_with(frozenset(_named_packages(values)) - LIBRARIES)
    try:
        yield
    finally:
        _users_installed = before
