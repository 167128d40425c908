"""Keep what a config does to the process away from other configs and from the user's other tests."""

import os
from collections.abc import Callable
from typing import Any, Self

import torch


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


_SETTINGS: tuple[tuple[Callable[[], Any], Callable[[Any], Any]], ...] = (
    (os.getcwd, os.chdir),
    (os.environ.copy, _set_environment),
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_default_device, lambda device: torch.set_default_device(None if device.type == "cpu" else device)),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (lambda: torch.backends.cudnn.benchmark, lambda value: setattr(torch.backends.cudnn, "benchmark", value)),
    (lambda: torch.backends.cudnn.deterministic, lambda value: setattr(torch.backends.cudnn, "deterministic", value)),
)


class Ambience:
    """The process-wide settings of one config.

    What its code sets, such as a default dtype on import, holds again in each later block, and nowhere outside.
    """

    def __init__(self) -> None:
        self._own: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._outer = [get() for get, _ in _SETTINGS]
        for position, value in self._own.items():
            put = _SETTINGS[position][1]
            put({**self._outer[position], **value} if isinstance(value, dict) else value)
        return self

    def __exit__(self, *_: object) -> None:
        self._own = {}
        for position, ((get, put), outer) in enumerate(zip(_SETTINGS, self._outer, strict=True)):
            try:
                value = get()
            except FileNotFoundError:  # the code left us in a folder that it then removed
                put(outer)
                continue
            if value != outer:
                self._own[position] = dict(value.items() - outer.items()) if isinstance(value, dict) else value
                put(outer)


def lacks_process_group(error: BaseException) -> bool:
    return isinstance(error, ValueError | RuntimeError) and "process group has not been initialized" in str(error)


def start_process_group(device: str) -> Callable[[], None]:
    """A group of this one process, for code that communicates. Returns the function that ends it."""
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    return _end_process_group


def _end_process_group() -> None:
    if torch.distributed.is_initialized():  # the code may have ended it
        torch.distributed.destroy_process_group()
