"""Notice that a dataset has been changed, which its copies in loader workers would not show."""

import random
import sys
from collections import deque
from collections.abc import Collection
from itertools import chain, islice
from logging import Logger
from operator import is_not
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn import UninitializedBuffer, UninitializedParameter

from noether_base.internals import version_of
from noether_base.ownership import file_of, is_user_file

_DEPTH, _MOST_HOLDERS, _ITEMS = 8, 512, 256
"""Limits on effort, since it is asked after each batch. Of a longer container or array it sees so many items."""
_PARTS = 32
"""A longer container holds data, which is not looked into."""
_OPAQUE = (ModuleType, FunctionType, Logger, type, UninitializedParameter, UninitializedBuffer)
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


class Changes:
    """Watches the attributes of an object, of its class and of what it holds, for assignments and writes in place."""

    def __init__(self, root: object) -> None:
        self.has_generator = False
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
        kind = type(value)  # a proxy may raise when it is asked for its class
        self.has_generator |= issubclass(kind, _GENERATORS)
        if issubclass(kind, _OPAQUE):
            return []
        if issubclass(kind, torch.Tensor | np.ndarray):
            self._arrays.append(value)
            return []
        if issubclass(kind, dict | list | tuple | set | deque):
            self._containers.append(items := dict.values(value) if issubclass(kind, dict) else value)
            return list(items) if len(items) <= _PARTS else []
        owners = (value, *filter(_is_users, kind.__mro__)) if kind.__dictoffset__ else ()
        self._containers += (attributes := [vars(each).values() for each in owners])
        return list(chain.from_iterable(attributes))

    def _look(self) -> tuple[list[Any], object]:
        try:
            items = list(chain.from_iterable(islice(each, _ITEMS) for each in self._containers))
        except RuntimeError:  # a thread is changing one just now
            return [], object()
        return items, [*map(len, self._containers), *map(_contents, self._arrays)]

    def __bool__(self) -> bool:
        """Whether there have been any since it was made."""
        items, contents = self._look()
        return contents != self._contents or any(map(is_not, items, self._items))


def _is_users(kind: type) -> bool:
    file = file_of(sys.modules.get(kind.__module__))
    return file is not None and is_user_file(file)


def _contents(array: Any) -> object:
    if isinstance(array, torch.Tensor):
        return version_of(array)
    if isinstance(array, np.memmap) or array.dtype.kind in "TV":  # workers see a file; these have no steady bytes
        return None
    return array.flat[:: array.size // _ITEMS | 1].tobytes()
