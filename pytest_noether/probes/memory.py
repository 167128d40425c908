"""What a training run keeps alive: autograd graphs, and tensors that pile up."""

import contextlib
import gc
import re
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from noether import tree
from noether.development.layers import ForwardTap
from pytest_noether.probes.ops import OpTrace
from pytest_noether.probes.state import attributes


class _Marker:
    """Lives exactly as long as the graph that it is put into."""


def _live_tensors() -> dict[int, Tensor]:
    return {
        id(each): each
        for each in gc.get_objects()
        if issubclass(type(each), Tensor) and not torch.nn.parameter.is_lazy(each) and each.numel() > 1
    }


class MemoryWatch(contextlib.ExitStack):
    def __init__(self, model: torch.nn.Module, epochs: int) -> None:
        super().__init__()
        self._tap = ForwardTap(model, self._mark)
        self._markers: list[weakref.ref[_Marker]] = []
        self._marker = _Marker()
        self._epoch, self._moments = 0, (epochs // 3, 2 * epochs // 3)
        self._old: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self._middle: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.steps = self.most_graphs = self.graphs = self.tensors = 0
        """`graphs` are alive after the run, and `tensors` from its middle third."""
        self.holders: list[str] = []
        self.are_read = False

    def __enter__(self) -> Self:
        self.enter_context(self._tap)
        return self

    def _mark(self, _: int, output: Any) -> Any:
        self._tap.calls.clear()
        for tensor in tree.tensors(output).values():
            if tensor.grad_fn is not None:
                tensor.grad_fn.metadata["noether"] = self._marker
        return output

    def _alive(self) -> int:
        return sum(marker() is not None for marker in self._markers)

    def after_step(self) -> None:
        self._tap.calls.clear()
        self._markers.append(weakref.ref(self._marker))
        self._marker, self.steps = _Marker(), self.steps + 1
        self.most_graphs = max(self.most_graphs, self._alive())

    def after_epoch(self) -> None:
        self._epoch += 1
        if self._epoch == self._moments[0]:
            self._old.update(_live_tensors())
        if self._epoch == self._moments[1]:
            self._middle.update({key: tensor for key, tensor in _live_tensors().items() if key not in self._old})

    def finish(self, owners: Sequence[Any], another_step: Callable[[], Any] | None) -> None:
        """Count what is left. It must be called while the trainer and the model are still alive."""
        self._tap.calls.clear()
        if self._alive() > 2 or len(self._middle) > 2:
            gc.collect()
        kept = dict(self._middle)
        bounded = (
            {
                id(t)
                for each in gc.get_objects()
                if type(each) is deque and each.maxlen
                for t in tree.tensors(tuple(each)).values()
            }
            if kept
            else set()
        )
        kept = {key: tensor for key, tensor in kept.items() if key not in bounded}
        self.graphs, self.tensors = self._alive(), len(kept)
        if self.graphs > 2 or kept:
            paths = (
                re.sub(r"\[\d+\]|_modules|\['|'\]", ".", path)
                for owner in owners
                for path, value in attributes(owner, type(owner).__name__)
                if isinstance(value, Tensor) and (value.grad_fn is not None or id(value) in kept)
            )
            self.holders = list(dict.fromkeys(re.sub(r"\.+", ".", path).strip(".") for path in paths))
        if kept and another_step is not None:
            with OpTrace() as trace:
                another_step()
            self.are_read = any(id(tensor) in kept for op in trace.ops for tensor in op.operands)
        del self._tap
