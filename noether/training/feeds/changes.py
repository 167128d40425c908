"""Notice that a dataset has been changed, which its copies in loader workers would not show."""

import sys
from collections.abc import Collection
from itertools import chain, islice
from logging import Logger
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from noether_base.internals import version_of
from noether_base.ownership import file_of, is_user_file

_DEPTH, _MOST_HOLDERS, _ITEMS = 8, 512, 256
"""Limits on effort, since it is asked after each batch. Of a longer container or array it sees so many items."""
_OPAQUE = (ModuleType, FunctionType, Logger, type)


class Changes:
    """Watches the attributes of an object, of its class and of what it holds, for assignments and writes in place."""

    def __init__(self, root: object) -> None:
        self._containers: list[Collection[Any]] = []
        self._arrays: list[Any] = []
        seen, level = set[int](), [root]
        for _ in range(_DEPTH):
            below: list[Any] = []
            for value in level:
                if id(value) not in seen and len(self._containers) + len(self._arrays) < _MOST_HOLDERS:
                    seen.add(id(value))
                    below += self._watch(value)
            level = below
        self._items, self._contents = self._look()

    def _watch(self, value: Any) -> list[Any]:
        """Returns what it holds."""
        if isinstance(value, Tensor | np.ndarray):
            self._arrays.append(value)
            return []
        held: list[Collection[Any]]
        if isinstance(value, dict | list | tuple | set):
            held = [dict.values(value) if isinstance(value, dict) else value]
        else:
            is_open = type(value).__dictoffset__ and not isinstance(value, _OPAQUE)
            held = [vars(each).values() for each in (value, *filter(_is_users, type(value).__mro__))] if is_open else []
        self._containers += held
        return [item for each in held if len(each) <= _ITEMS for item in each]

    def _look(self) -> tuple[list[Any], list[Any]]:
        items = list(chain.from_iterable(islice(each, _ITEMS) for each in self._containers))
        return items, [*map(len, self._containers), *map(_contents, self._arrays)]

    def __bool__(self) -> bool:
        """Whether there have been any since it was made."""
        items, contents = self._look()
        return contents != self._contents or any(map(is_not, items, self._items))


def _is_users(kind: type) -> bool:
    file = file_of(sys.modules.get(kind.__module__))
    return file is not None and is_user_file(file)


def _contents(array: Any) -> object:
    if isinstance(array, Tensor):
        return version_of(array)
    # A mapped file is left alone: the workers see it too.
    return None if isinstance(array, np.memmap) else array.flat[:: array.size // _ITEMS | 1].tobytes()
