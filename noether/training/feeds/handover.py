"""Get small batches from a loader worker cheaply: several at a time, and by value.

torch passes each tensor through shared memory of its own, which takes longer than reading a small batch.
"""

import io
import pickle
from collections.abc import Iterator, Sequence
from itertools import islice
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from noether.training.feeds.reading import BatchReader, Loaded, Request
from noether_base.building.stacking import BY_VALUE
from noether_base.internals import portable_error

_GROUP_SECONDS, _LARGEST_GROUP = 0.01, 128
"""Of reading, and in batches."""
_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not Tensor or value.layout != torch.strided or value.is_nested or vars(value):
            return NotImplemented
        is_plain = value.is_cpu and value.dtype in _NUMPY_DTYPES and value.is_contiguous() and not value.requires_grad
        if not (is_plain and 0 < value.nbytes <= BY_VALUE) or value.is_neg():
            return NotImplemented
        return _tensor_of, (bytearray(value.numpy().data), _NUMPY_DTYPES.index(value.dtype), tuple(value.shape))


def _tensor_of(memory: bytearray, dtype: int, shape: tuple[int, ...]) -> Tensor:
    """A copy is aligned as torch does it, which a kernel's rounding may follow."""
    return torch.frombuffer(memory, dtype=_NUMPY_DTYPES[dtype]).view(shape).clone()


class _Parcel:
    """It arrives as its contents."""

    def __init__(self, contents: list[Any]) -> None:
        _Pickler(packed := io.BytesIO()).dump(contents)
        self._bytes = packed.getvalue()

    def __reduce__(self) -> Any:
        return pickle.loads, (self._bytes,)


class Handover(torch.utils.data.Dataset[Any]):
    """A dataset whose indices are the `groups`, and whose results `batches` takes apart."""

    def __init__(self, reader: BatchReader) -> None:
        self._reader, self._size = reader, 1

    def groups(self, requests: Iterator[Request]) -> Iterator[list[Request]]:
        while group := list(islice(requests, self._size)):
            yield group

    def __getitem__(self, group: Sequence[Request]) -> _Parcel:
        results: list[Any] = []
        try:
            results.extend(map(self._reader.__getitem__, group))
        except Exception:  # it is raised in its turn, which the run may never reach
            results.append(portable_error("in a loader worker"))
        return _Parcel(results)

    def batches(self, parcels: Iterator[list[Any]]) -> Iterator[Loaded]:
        for results in parcels:
            for result in results:
                if not isinstance(result, Loaded):
                    result.reraise()
                yield result
            seconds = sum(each.getitem_time + each.collate_time for each in results) / len(results)
            self._size = max(min(int(_GROUP_SECONDS / max(seconds, 1e-9)), _LARGEST_GROUP, 4 * self._size), 1)
