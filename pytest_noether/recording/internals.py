"""The private names of torch that the recorder uses."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._device import DeviceContext, _device_constructors
from torch.utils._python_dispatch import TorchDispatchMode

DEFAULT_DEVICE_MODE: Any = DeviceContext
"""The class of the mode behind `torch.set_default_device`."""
PARSE_TO = getattr(torch._C._nn, "_parse_to", None)
"""What `nn.Module.to` reads its arguments with."""
_hooked: set[str] = set()


@functools.cache
def factories() -> set[Any]:
    """The functions that make a tensor on the default device."""
    return set(_device_constructors())


def default_device() -> torch.device | None:
    """The one that was set. `torch.get_default_device` does not tell "cpu" from none."""
    modes = torch.overrides._get_current_function_mode_stack()
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def default_tensor_device() -> str:
    """That of `torch.set_default_tensor_type`."""
    return str(torch._C._get_default_device())


def aten_schemas(name: str) -> list[Any]:
    """The schema of each overload of an aten operator; none if there is no such operator."""
    operator = getattr(torch.ops.aten, name, None)
    return [getattr(operator, overload)._schema for overload in getattr(operator, "overloads", list)()]


@contextlib.contextmanager
def around_kernels(hooks: Mapping[str, Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]]) -> Iterator[None]:
    """Call the hook of an aten operator, by name, in place of each overload: with its kernel and its arguments.

    Unlike a dispatch mode, it costs the other operators nothing, and changes no choice of a kernel. It holds in all
    threads. Blocks may be nested, and an operator then keeps the hook of the outermost.
    """
    later = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def step_in(hook: Callable[..., Any], operator: Any, present: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        with without_modes(), torch._C._DisableTorchDispatch():
            return hook(functools.partial(operator.redispatch, present & later), args, kwargs)

    with contextlib.ExitStack() as stack:
        if new := {name: hook for name, hook in hooks.items() if name not in _hooked}:
            _hooked.update(new)
            stack.callback(_hooked.difference_update, new)
            library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        for name, hook in new.items():
            for operator in _with_own_kernels(name):
                library.impl(operator, functools.partial(step_in, hook, operator), "BackendSelect", with_keyset=True)
        yield


def before_cuda_kernels(
    hooks: Mapping[str, Callable[[Any, tuple[Any, ...], dict[str, Any]], None]],
) -> contextlib.AbstractContextManager[None]:
    """Call the hook of an aten operator with each overload that is about to run on CUDA, and its arguments."""

    def run(hook: Callable[..., None], kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if kernel.args[0].has(torch._C.DispatchKey.CUDA):
            hook(kernel.func.__self__, args, kwargs)
        return kernel(*args, **kwargs)

    return around_kernels({name: functools.partial(run, hook) for name, hook in hooks.items()})


@functools.cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has kernels for this half-precision type here."""
    question = f"_is_mkldnn_{'bf16' if dtype is torch.bfloat16 else 'fp16'}_supported"
    return torch.backends.mkldnn.is_available() and bool(getattr(torch.ops.mkldnn, question)())


@functools.cache
def _with_own_kernels(name: str) -> list[Any]:
    """The overloads of an operator, without those that only call others and those that only TorchScript has."""
    packet = getattr(torch.ops.aten, name)
    known = [
        each for each in (getattr(packet, o) for o in packet.overloads()) if torch._C._dispatch_has_kernel(each.name())
    ]
    has = torch._C._dispatch_has_kernel_for_dispatch_key
    return [each for each in known if has(each.name(), "CPU") or not has(each.name(), "CompositeImplicitAutograd")]


def gradient_hooks(tensor: torch.Tensor) -> list[dict[int, Any]]:
    """The tables that `register_hook` and `register_post_accumulate_grad_hook` add to. Empty for no hooks."""
    return [getattr(tensor, name, None) or {} for name in ("_backward_hooks", "_post_accumulate_grad_hooks")]


def version_rewinder(tensor: torch.Tensor) -> Callable[[], None]:
    """A function that sets a tensor's count of in-place changes back to what it is now."""
    return functools.partial(
        torch.autograd.grad_mode._unsafe_preserve_version_counter(tensor).__exit__, None, None, None
    )


def without_modes() -> Any:
    """A block whose operations no torch function mode sees."""
    return torch._C.DisableTorchFunction()


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What a view is a view of."""
    return tensor._base


class DispatchMode(TorchDispatchMode):
    """Sees each operator, also inside torch's own functions."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled under it, and skipping would import the compiler


def memory_tracker() -> Any:
    """Torch's counter of the bytes in live tensors, without its table by module, which refuses a second call of one."""
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker: Any = MemTracker()
    vars(tracker._mod_tracker).update(dict.fromkeys(("__enter__", "__exit__"), lambda *_: None))
    return tracker
