"""Keep what a config does to the process away from other configs and from the user's other tests."""

import contextlib
import os
import warnings
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any, Self

import torch

from pytest_noether.precision import get_precisions, set_precisions
from pytest_noether.recording.internals import default_device, default_tensor_device

_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _set_environment(wanted: dict[str, str]) -> None:
    for name in os.environ.keys() - wanted.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in wanted.items() if os.environ.get(name) != value})


def _set_default_tensor_device(device: str) -> None:
    dtype = torch.get_default_dtype()
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        torch.set_default_tensor_type("torch.FloatTensor" if device == "cpu" else f"torch.{device}.FloatTensor")
    torch.set_default_dtype(dtype)


def _flag(path: str) -> _Setting:
    """An attribute under `torch`, which this version may lack."""
    owner, _, name = path.rpartition(".")
    return partial(attrgetter(path), torch), lambda value: setattr(attrgetter(owner)(torch), name, value)


def _reduction(dtype: str) -> _Setting:
    """In later versions of torch it is set together with its choice of split-K."""
    matmul, name = torch.backends.cuda.matmul, f"allow_{dtype}_reduced_precision_reduction"
    get, put = _flag(f"backends.cuda.matmul.{name}")
    return (
        (lambda: (get(), getattr(matmul, f"{name}_split_k")), put) if hasattr(matmul, f"{name}_split_k") else (get, put)
    )


_CUDA = torch.backends.cuda
_FLAGS = """
    cudnn.enabled cudnn.benchmark cudnn.benchmark_limit cudnn.deterministic cudnn.depthwise_kernel miopen.immediate
    mkldnn.enabled mkldnn.deterministic cuda.matmul.allow_fp16_accumulation opt_einsum.enabled opt_einsum.strategy
    quantized.engine
"""
_SETTINGS: tuple[_Setting, ...] = (
    (os.getcwd, os.chdir),
    (os.environ.copy, _set_environment),
    (torch.get_default_dtype, torch.set_default_dtype),
    (default_device, lambda device: torch.set_default_device(device)),
    (default_tensor_device, _set_default_tensor_device),
    (lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else 0, torch.cuda.set_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    _flag("utils.deterministic.fill_uninitialized_memory"),
    (get_precisions, set_precisions),
    *(_flag(f"backends.{path}") for path in _FLAGS.split()),
    *map(_reduction, ("fp16", "bf16")),
    (_CUDA.flash_sdp_enabled, _CUDA.enable_flash_sdp),
    (_CUDA.mem_efficient_sdp_enabled, _CUDA.enable_mem_efficient_sdp),
    (_CUDA.math_sdp_enabled, _CUDA.enable_math_sdp),
    (_CUDA.cudnn_sdp_enabled, _CUDA.enable_cudnn_sdp),
    (_CUDA.fp16_bf16_reduction_math_sdp_allowed, _CUDA.allow_fp16_bf16_reduction_math_sdp),
    (_CUDA.preferred_blas_library, _CUDA.preferred_blas_library),
    (_CUDA.preferred_linalg_library, _CUDA.preferred_linalg_library),
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
)


def _read_settings() -> dict[_Setting, Any]:
    """Those that can be read. This torch may lack one, and the working directory may have been removed."""
    values = {}
    for setting in _SETTINGS:
        try:  # noqa: SIM105  it runs twice for each test, where `suppress` would take most of the time
            values[setting] = setting[0]()
        except Exception:
            pass
    return values


class ProcessState:
    """The process-wide settings of one config.

    What its code sets, such as a default dtype on import, holds again in each later block, and nowhere outside.
    """

    def __init__(self) -> None:
        self._own: dict[_Setting, Any] = {}

    def __enter__(self) -> Self:
        self._outer = _read_settings()
        for setting, value in self._own.items():
            setting[1]({**self._outer[setting], **value} if isinstance(value, dict) else value)
        return self

    def __exit__(self, *_: object) -> None:
        self._own, inner = {}, _read_settings()
        with contextlib.ExitStack() as restoring:  # a setter that raises does not stop the others
            for setting, outer in reversed(self._outer.items()):
                if setting not in inner:
                    restoring.callback(setting[1], outer)
                elif (value := inner[setting]) != outer:
                    self._own[setting] = dict(value.items() - outer.items()) if isinstance(value, dict) else value
                    restoring.callback(setting[1], outer)


def share_threads(workers: int) -> None:
    """Take this process's part of the cores, unless the user has said how many threads it gets."""
    if workers > 1 and "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // workers, 1))


def lacks_process_group(error: BaseException) -> bool:
    says_so = isinstance(error, ValueError | RuntimeError) and "process group has not been initialized" in str(error)
    return says_so and not torch.distributed.is_initialized()


def start_process_group(device: str) -> Callable[[], None]:
    """A group of this one process, for code that communicates. Returns the function that ends it."""
    backend = "cpu:gloo,cuda:nccl" if device.startswith("cuda") else "gloo"
    store = torch.distributed.HashStore()  # type: ignore[attr-defined]
    torch.distributed.init_process_group(backend, store=store, rank=0, world_size=1)
    return _end_process_group


def _end_process_group() -> None:
    if torch.distributed.is_initialized():  # the code may have ended it
        torch.distributed.destroy_process_group()
