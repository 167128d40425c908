"""The state of an object and of all that it holds, to put back in place."""

import argparse
import logging
import operator
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from pytest_noether.recording.internals import gradient_hooks, version_rewinder

_LARGE = 4096
"""A container of more items is data, such as a vocabulary."""
_GLANCE = 512
"""A quick look at a parameter of more than `_LARGE` values compares so many, each of which is a cache miss."""
_NOT_STATE = (type, Dataset, DataLoader, BaseModel, logging.Logger)
_NAMESPACES = (SimpleNamespace, argparse.Namespace)
_ATOMS = frozenset({str, bytes, int, float, bool, type(None)})


class _SavedTensor:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._data, self.values = tensor, tensor.data, tensor.detach().clone()
        self._requires_grad = tensor.requires_grad
        self._version, self._rewind = tensor._version, version_rewinder(tensor)
        self._grad = None if tensor.grad is None else tensor.grad.clone()
        self._hooks = [dict(hooks) for hooks in gradient_hooks(tensor)]

    def _is_unchanged(self, *, quickly: bool) -> bool:
        """A write through `.data` leaves the version alone, so the values are compared too."""
        now, saved = self._data, self.values
        if self.tensor._version != self._version or now.layout != torch.strided:
            return False
        return torch.equal(*self._glance) if quickly else torch.equal(*_as_words(now, saved))

    @cached_property
    def _glance(self) -> tuple[Tensor, Tensor]:
        now, saved = self._data, self.values
        if not isinstance(self.tensor, nn.Parameter) or now.numel() <= _LARGE or not now.is_contiguous():
            return now, saved
        stride = now.numel() // _GLANCE | 1
        return now.view(-1)[::stride], saved.view(-1)[::stride].clone()

    def restore(self, *, quickly: bool, rewinding: bool) -> None:
        tensor = self.tensor
        if not self._is_unchanged(quickly=quickly):  # an expanded or a read-only tensor cannot be written to
            self._data.copy_(self.values)
            if rewinding:
                self._rewind()
            self._version, self._rewind = tensor._version, version_rewinder(tensor)
        for hooks, saved in zip(gradient_hooks(tensor), self._hooks, strict=True):
            if hooks or saved:
                _refill(hooks, saved)
        tensor.data = self._data
        tensor.grad = None if self._grad is None else self._grad.clone()
        tensor.requires_grad = self._requires_grad


class Snapshot:
    """Covers attributes, lists, dicts, sets, tensors, small arrays and random generators.

    Datasets and objects with slots are left out.
    """

    def __init__(self, root: Any, spared: Iterable[Any] = ()) -> None:
        self._tensors: list[_SavedTensor] = []
        self._containers: list[tuple[Any, Any]] = []
        self._others: list[Callable[[], object]] = []
        seen, pending = {id(each): each for each in spared}, [root]
        while pending:
            if type(value := pending.pop()) not in _ATOMS and id(value) not in seen:
                seen[id(value)] = value
                pending += self._save(value)

    def _save(self, value: Any) -> Iterable[Any]:
        """Returns what the value holds."""
        if isinstance(value, Tensor):
            if value.is_leaf and not torch.nn.parameter.is_lazy(value) and not value.is_inference():
                self._tensors.append(_SavedTensor(value))
            return _attributes(value)
        if isinstance(value, dict | list | set | deque | tuple):
            if (tuple.__len__(value) if isinstance(value, tuple) else len(value)) > _LARGE:  # a record may refuse len()
                return ()
            saved = dict(dict.items(value)) if isinstance(value, dict) else list(iter(value))
            self._containers += [] if isinstance(value, tuple) else [(value, saved)]
            return [*(saved.values() if isinstance(saved, dict) else saved), *_attributes(value)]
        if restore := _restorer_of(value):
            self._others.append(restore)
            return ()
        is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
        if isinstance(value, _NOT_STATE) or (is_pythons and not isinstance(value, _NAMESPACES)):
            return ()
        if isinstance(value, torch.jit.ScriptModule):  # its tensors are held in compiled code
            return [*value.parameters(), *value.buffers()]
        return _attributes(value)

    @property
    def values(self) -> dict[Tensor, Tensor]:
        """The saved copy of each tensor."""
        return {each.tensor: each.values for each in self._tensors}

    @property
    def version(self) -> int:
        """Grows when a saved tensor of floats is changed in place, after which the graphs that used it are spent."""
        return sum(each.tensor._version for each in self._tensors if each.tensor.is_floating_point())

    def restore(self, *, quickly: bool = False, rewinding: bool = False) -> None:
        """With `quickly`, a write through `.data` to a few values of a large parameter may stay.

        With `rewinding`, the graphs from before the changes can be used again, in place of those from after them.
        """
        for container, saved in self._containers:
            if container or saved:
                _refill(container, saved)
        for tensor in self._tensors:
            tensor.restore(quickly=quickly, rewinding=rewinding)
        for restore in self._others:
            restore()


def _as_words(*tensors: Tensor) -> Sequence[Tensor]:
    """Large tensors of floats are compared several times as fast so."""
    fit = all(
        type(each) is Tensor
        and each.is_floating_point()
        and each.is_contiguous()
        and not each.is_neg()
        and each.numel() > _LARGE
        and not each.nbytes % 8
        and not each.storage_offset()
        for each in tensors
    )
    return [each.view(-1).view(torch.int64) for each in tensors] if fit else tensors


def _attributes(value: Any) -> list[dict[str, Any]]:
    return [vars(value)] if type(value).__dictoffset__ else []


def _holds_the_same(container: Any, saved: Any) -> bool:
    if len(container) != len(saved) or any(map(operator.is_not, container, saved)):
        return False
    return not (isinstance(saved, dict) and any(map(operator.is_not, container.values(), saved.values())))


def _refill(container: Any, saved: Any) -> None:
    if not _holds_the_same(container, saved):
        if isinstance(container, dict):  # a subclass may refuse changes, as a frozen config does
            kind: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            kind.clear(container)
            for key, value in saved.items():
                kind.__setitem__(container, key, value)
        else:
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(saved)


def _restorer_of(value: Any) -> Callable[[], object] | None:
    if isinstance(value, np.ndarray) and value.flags.writeable and value.size <= _LARGE:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, torch.Generator | np.random.RandomState):
        return partial(value.set_state, value.get_state())  # type: ignore[arg-type]
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    return partial(value.setstate, value.getstate()) if type(value) is random.Random else None
