"""Find random generators that start from the same state every time, and see what they are used for."""

import contextlib
import random
import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from types import ModuleType
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pytest_noether.recording import traits
from pytest_noether.recording.binding import name_of
from pytest_noether.recording.ops import OpTrace, at_line, user_line
from pytest_noether.recording.values import digest

Starts = dict[Hashable, str]
"""The state from which each draw or new generator started, and where in the user's code that was."""


class _Watch(TorchFunctionMode):
    def __init__(self, thawed: Collection[Hashable], seed: int) -> None:
        super().__init__()
        self.starts: Starts = {}
        self._thawed, self._seed = thawed, seed
        self._substitute = torch.Generator().manual_seed(seed)

    def _note(self, source: str, state: Hashable) -> bool:
        """Whether the draw is to get other numbers."""
        self.starts.setdefault(state, source + at_line(user_line()))
        return state in self._thawed

    def seed_for(self, source: str, seed: Any) -> Any:
        """A generator that is given no seed takes a new one from the system."""
        is_stated = isinstance(seed, int | np.integer | str | list | tuple)
        return self._seed if self._note(source, repr((source, seed)) if is_stated else object()) else seed

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        if name not in traits.RANDOM:
            return func(*args, **kwargs)
        generator = kwargs.get("generator") or torch.default_generator
        state = generator.get_state()
        if not self._note(f"torch.{name}", digest(state)) or generator.device.type != "cpu":
            return func(*args, **kwargs)
        generator.set_state(self._substitute.get_state())
        result = func(*args, **kwargs)
        self._substitute.set_state(generator.get_state())
        generator.set_state(state)
        return result


@contextlib.contextmanager
def watching(thawed: Collection[Hashable] = (), seed: int = 0) -> Iterator[Starts]:
    """Record the starts of a block's draws. Those in `thawed` get their numbers from `seed` instead."""
    watch = _Watch(thawed, seed)
    default_rng, legacy, python_seed = np.random.default_rng, np.random.RandomState, random.Random.seed

    class Legacy(type):
        def __call__(cls, seed: Any = None) -> Any:
            return legacy(watch.seed_for("numpy.random.RandomState", seed))

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, legacy)

    def new_generator(seed: Any = None) -> Any:
        return default_rng(watch.seed_for("numpy.random.default_rng", seed))

    def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
        python_seed(self, watch.seed_for("random.Random", a), version)

    stand_ins = {"default_rng": (default_rng, new_generator), "RandomState": (legacy, Legacy("RandomState", (), {}))}
    # A module that did `from numpy.random import default_rng` has its own reference. NumPy's insides keep theirs.
    namespaces = {
        name: names
        for name, module in sys.modules.copy().items()
        if type(module) is ModuleType and ("default_rng" in (names := module.__dict__) or "RandomState" in names)
    }
    with contextlib.ExitStack() as patches:
        patches.enter_context(patch.object(random.Random, "seed", seed_python))
        for name, (real, stand_in) in stand_ins.items():
            for holder in [holder for holder, namespace in namespaces.items() if namespace.get(name) is real]:
                if holder == "numpy.random" or not holder.startswith("numpy."):
                    patches.enter_context(patch.object(sys.modules[holder], name, stand_in))
        with watch:
            yield watch.starts


def starts_of(code: Callable[[], Any]) -> Starts:
    with watching() as starts:
        code()
    return starts


def in_all(first: Starts, *others: Starts) -> Starts:
    return {state: place for state, place in first.items() if all(state in other for other in others)}


def projects(code: Callable[[], Any]) -> bool:
    """Whether the code multiplies by a random matrix. A fixed one is a design, not an augmentation."""
    with OpTrace() as trace:
        code()
    drawn = [op for op in trace.ops if op.name in traits.RANDOM]
    scaled = [reader for op in drawn for reader in trace.readers(op) if reader.name in ("mul", "div", "T")]
    return any(reader.name in traits.PRODUCTS for op in drawn + scaled for reader in trace.readers(op))
