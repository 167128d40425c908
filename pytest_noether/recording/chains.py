"""Watch a dataset's chains of normalizers, through their lists of `transforms`.

A getter may hold on to its chain, so one that is put in its place in the dataset's table would never run.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from noether_base import tree
from pytest_noether.recording.values import as_tensor

_MOST_INPUTS, _MOST_INPUT_VALUES = 64, 2**12
"""Limits on memory."""

Interceptor = Callable[[str, int, Any, Any], Any]
"""It is called in place of a step, with the chain's key, the step's position, the step and its input."""


class _Proxy:
    def __init__(self, step: Any, call: Callable[[Any], Any]) -> None:
        self._step, self._call = step, call

    def __call__(self, x: Any) -> Any:
        return self._call(x)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_step"), name)


@contextlib.contextmanager
def intercepting(chains: Mapping[str, Any], interceptor: Interceptor) -> Iterator[None]:
    originals = [(key, chain.transforms, list(chain.transforms)) for key, chain in chains.items()]
    for key, transforms, steps in originals:
        transforms[:] = [_Proxy(step, partial(interceptor, key, at, step)) for at, step in enumerate(steps)]
    try:
        yield
    finally:
        for _, transforms, steps in originals:
            transforms[:] = steps


@dataclass
class ChainRecord:
    """The calls of one chain."""

    chain: Any
    calls: int = 0
    repeats: int = 0
    """Calls on what the call before returned."""
    inputs: list[Any] = field(default_factory=list)
    """The first few, whole."""
    _last: Any = None
    _kept_values: int = 0

    def run_step(self, position: int, step: Any, x: Any) -> Any:
        if position == 0:
            self._begin(x)
        result = step(x)
        if result is not x:
            self._last = result
        return result

    def _begin(self, x: Any) -> None:
        self.calls += 1
        self.repeats += x is self._last
        self._last = None
        has_room = len(self.inputs) < (_MOST_INPUTS if self._kept_values < _MOST_INPUT_VALUES else 2)
        if has_room and (values := as_tensor(x)) is not None:
            self.inputs.append(tree.clone(x))
            self._kept_values += values.numel()


@contextlib.contextmanager
def recording_chains(chains: Mapping[str, Any]) -> Iterator[dict[str, ChainRecord]]:
    records = {key: ChainRecord(chain) for key, chain in chains.items()}
    with intercepting(chains, lambda key, *call: records[key].run_step(*call)):
        yield records


@contextlib.contextmanager
def instances_called(kind: type) -> Iterator[list[Any]]:
    """The instances of a class that a block calls. This reaches a chain inside the constructor that makes it."""
    called, code, profiler = list[Any](), kind.__call__.__code__, sys.getprofile()

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == "call" and frame.f_code is code:
            called.append(frame.f_locals[code.co_varnames[0]])

    sys.setprofile(note)
    try:
        yield called
    finally:
        sys.setprofile(profiler)
