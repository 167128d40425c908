"""Watch a data set's normalizers while its samples are read."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from noether.data import ComposePreProcess

_WHOLE_INPUTS, _ROWS_PER_CALL = 4, 512


@dataclass
class ChainRecord:
    chain: ComposePreProcess
    calls: int = 0
    repeats: int = 0
    """Calls on what an earlier call returned."""
    inputs: list[Any] = field(default_factory=list)
    """The first few, whole."""
    steps: dict[int, list[Tensor]] = field(default_factory=dict)
    """For each step that describes its output: that output in every call, as rows by channels."""


def channel_rows(value: Tensor, statistic_shape: tuple[int, ...]) -> Tensor:
    """A bounded number of rows, with one column for each entry of a statistic that broadcasts over the value."""
    axes = [value.ndim - len(statistic_shape) + axis for axis, size in enumerate(statistic_shape) if size > 1]
    last = list(range(value.ndim - len(axes), value.ndim))
    moved = value if axes == last else value.movedim(axes, last)
    rows = moved.reshape(-1, int(torch.Size(statistic_shape).numel()))
    if len(rows) > _ROWS_PER_CALL:  # at random, since a stride could follow the columns of an image
        rows = rows[torch.randint(len(rows), (_ROWS_PER_CALL,), generator=torch.Generator().manual_seed(len(rows)))]
    return rows.detach().clone()


class _Recorder(ComposePreProcess):
    def __init__(self, record: ChainRecord) -> None:
        super().__init__(record.chain.transforms, record.chain.normalization_key)
        self._record = record
        self._last: Any = None

    def __call__(self, x: Any) -> Any:
        record = self._record
        record.calls += 1
        record.repeats += x is self._last
        if len(record.inputs) < _WHOLE_INPUTS:
            record.inputs.append(x.detach().clone() if isinstance(x, Tensor) else x)
        given = x
        for position, step in enumerate(self.transforms):
            x = step(x)
            if isinstance(x, Tensor) and (getattr(step, "standardizes", False) or getattr(step, "output_range", None)):
                shape = tuple(step.mean.shape) if step.standardizes else tuple(x.shape[-1:])  # type: ignore[attr-defined]
                record.steps.setdefault(position, []).append(
                    channel_rows(x, shape if step.standardizes or x.ndim > 1 else ())
                )
        self._last = None if x is given else x
        return x


@contextlib.contextmanager
def recording_chains(dataset: Any) -> Iterator[dict[str, ChainRecord]]:
    chains = getattr(dataset, "normalizers", {})
    records = {key: ChainRecord(chain) for key, chain in chains.items()}
    chains.update({key: _Recorder(record) for key, record in records.items()})
    try:
        yield records
    finally:
        chains.update({key: record.chain for key, record in records.items()})
