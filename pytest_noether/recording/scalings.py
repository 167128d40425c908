"""Record each `(x - mean) / std` that some code computes with torch, also where it is spelled `(x + shift) * scale`."""

import math
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pytest_noether.analysis.statistics import RICH, some_values
from pytest_noether.recording.binding import bind, name_of
from pytest_noether.recording.ops import user_line
from pytest_noether.recording.values import as_array, as_tensor

_MOST_CHANNELS = 2**16
"""A limit on memory."""


@dataclass(eq=False)
class Scaling:
    """One shift and the division that follows it."""

    mean: NDArray[Any]
    std: NDArray[Any]
    """Both have the same shape."""
    given: NDArray[Any]
    """Some of the values that went in."""
    result: Tensor
    line: str
    chain: str | None
    """The key of the normalizer that it ran in."""

    def repeats(self, earlier: "Scaling") -> bool:
        """Whether it has the constants of an earlier one, and moves values that are the result of that."""
        ours, theirs = (np.append(each.mean, each.std) for each in (self, earlier))
        is_same = len(ours) == len(theirs) and np.allclose(ours, theirs)
        is_fed = is_same and np.isin(self.given, as_array(earlier.result)).all()
        return bool(is_fed) and not np.allclose(self.given, some_values(self.result, RICH))


@dataclass
class _Shift:
    result: Tensor
    mean: NDArray[Any]
    given: NDArray[Any]


class ScalingWatch(TorchFunctionMode):
    """`found` names each scaling by its constants, and by how many with the same constants came before it."""

    def __init__(self) -> None:
        super().__init__()
        self.found: dict[tuple[Hashable, int], Scaling] = {}
        self._shifts: dict[int, _Shift] = {}
        self._counts = Counter[Hashable]()
        self._chain: str | None = None

    def run_step(self, key: str, position: int, step: Any, x: Any) -> Any:
        """Run a step of a normalizer, and put its scalings down to that."""
        outer, self._chain = self._chain, key
        try:
            return step(x)
        finally:
            self._chain = outer

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        operands = _operands(name, bind(func, args, kwargs)) if name in ("add", "sub", "mul", "div") else None
        if operands is None:
            return func(*args, **kwargs)
        x, values, constant = operands
        given = some_values(values, RICH).copy()  # before the operation may overwrite them
        result, shift = func(*args, **kwargs), self._shifts.pop(id(x), None)
        if not isinstance(result, Tensor) or result.shape != x.shape:
            return result
        if name in ("add", "sub"):
            self._shifts[id(result)] = _Shift(result, constant if name == "sub" else 0 - constant, given)
        elif shift is not None and result.is_floating_point() and (constant > 0).all():
            self._add(shift, constant if name == "div" else 1 / constant, result)
        return result

    def _add(self, shift: _Shift, divisor: NDArray[Any], result: Tensor) -> None:
        mean, std = (
            (shift.mean, divisor) if shift.mean.shape == divisor.shape else np.broadcast_arrays(shift.mean, divisor)
        )
        if mean.size <= _MOST_CHANNELS and math.isfinite(mean.sum() + std.sum()):
            constants = mean.shape, mean.tobytes(), std.tobytes()
            scaling = Scaling(mean, std, shift.given, result.detach().cpu().clone(), user_line(), self._chain)
            self.found[constants, self._counts[constants]] = scaling
            self._counts[constants] += 1


def _operands(name: str, arguments: dict[str, Any]) -> tuple[Tensor, Tensor, NDArray[Any]] | None:
    """The data as it is and as plain numbers, and the constant. Where the order is free, the data is the larger."""
    x, other = arguments.get("input"), arguments.get("other")
    if name in ("add", "mul") and isinstance(x, Tensor) and isinstance(other, Tensor) and other.numel() > x.numel():
        x, other = other, x
    values, constant = as_tensor(x), as_tensor(other)
    if not isinstance(x, Tensor) or x.is_complex() or values is None or constant is None:
        return None
    return (x, values, as_array(constant).astype(float)) if 0 < constant.numel() <= _MOST_CHANNELS else None
