"""Keep large arrays in a temporary file, so that they take memory only while they are read."""

import contextlib
import ctypes
import mmap
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
from torch import Tensor

from noether_base import tree

T = TypeVar("T")
_SMALLEST, _ALIGNMENT = 2**14, 64
"""Bytes. A smaller array is mostly its Python object."""
_mapped = weakref.WeakSet[mmap.mmap]()


def _is_worth_it(leaf: Any) -> TypeGuard[Any]:
    if isinstance(leaf, Tensor):
        is_dense = leaf.is_cpu and leaf.layout == torch.strided and not (leaf.is_nested or leaf.is_quantized)
        return is_dense and type(leaf).__torch_dispatch__ is Tensor.__torch_dispatch__ and leaf.nbytes >= _SMALLEST
    return type(leaf) is np.ndarray and leaf.flags.forc and leaf.dtype.kind in "biufc" and leaf.nbytes >= _SMALLEST


def _memory_of(array: Any) -> Any:
    if isinstance(array, Tensor):
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage()).numpy().data
    return array.ravel("K").view(np.uint8).data


def _moved(array: Any, pages: memoryview) -> Any:
    """A tensor stays the same object, and so keeps its class and attributes."""
    if not isinstance(array, Tensor):
        return np.ndarray(array.shape, array.dtype, pages, strides=array.strides)
    stored = torch.frombuffer(pages, dtype=array.dtype)
    array.data = stored.as_strided(array.shape, array.stride(), array.storage_offset())
    return array


def paged_out(copies: Sequence[Any]) -> list[Any]:
    """These results of `tree.clone` with their large arrays in a file. Without room for one, they stay in memory."""
    arrays = [{name: leaf for name, leaf in tree.leaves(each).items() if _is_worth_it(leaf)} for each in copies]
    places: dict[int, slice] = {}
    if not any(arrays):
        return list(copies)
    try:
        with tempfile.TemporaryFile() as file:
            for array in (array for named in arrays for array in named.values()):
                start = file.seek(-file.tell() % _ALIGNMENT, 1)
                places[id(array)] = slice(start, start + file.write(_memory_of(array)))
            file.flush()
            _mapped.add(mapping := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError:
        return list(copies)
    pages = memoryview(mapping)
    moved = ({name: _moved(array, pages[places[id(array)]]) for name, array in named.items()} for named in arrays)
    return [tree.replace(each, named) if named else each for each, named in zip(copies, moved, strict=True)]


def release() -> None:
    """Hand back the pages that have been read. The next reader gets them from the file again."""
    for mapping in _mapped if _mapped and sys.platform != "win32" else ():
        mapping.madvise(mmap.MADV_DONTNEED)


def scanning(items: Iterable[T]) -> Iterator[T]:
    """For a pass over all samples, which then never holds more than a few."""
    for item in items:
        yield item
        release()


def trim_heap() -> None:
    """glibc cannot fit an aligned array into the gap that an equal one has left, and so keeps a gap for each sample."""
    if _mapped and sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)
