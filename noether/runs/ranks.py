"""The processes that train one model together."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. With a size of 1, nothing needs a process group."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Ranks":
        return cls(dist.get_rank(), dist.get_world_size()) if dist.is_available() and dist.is_initialized() else cls()

    def gather(self, value: T) -> list[T]:
        """The value of every rank, in order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def sum(self, tensor: torch.Tensor) -> None:
        dist.all_reduce(tensor)

    def share(self, count: int) -> range:
        """This rank's part of `range(count)`."""
        return range(count * self.rank // self.size, count * (self.rank + 1) // self.size)


def launched_size() -> int:
    """How many processes `torchrun` started."""
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def local_size() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def process_group(device: torch.device) -> Iterator[Ranks]:
    """Join the other processes of a `torchrun` launch, unless the caller has."""
    if launched_size() == 1 or dist.is_initialized():
        yield Ranks.current()
        return
    # Names and flags go over gloo, so that agreeing on them never waits for the GPU.
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks.current()
    finally:
        dist.destroy_process_group()
