"""Find CPU/GPU mix-ups on the CPU, by following where each tensor would be if the model were on a GPU.

A tensor is on the device, on the host or unknown. Only a known host tensor that meets a known device tensor counts.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noether.development.rig import Rig
from noether.diagnosis import short_path
from pytest_noether.probes.ops import name_of, tensors_in, user_line

_DEVICE = ""
"""The place of a tensor that is on the device. That of a host tensor says where it came from."""
_FACTORIES = frozenset(
    "arange as_tensor empty eye full hamming_window hann_window linspace logspace ones rand randint randn randperm "
    "tensor tril_indices triu_indices zeros fft_fftfreq fft_rfftfreq".split()
)
_NEED_ONE_DEVICE = frozenset(
    "add addcmul addmm and baddbmm batch_norm binary_cross_entropy binary_cross_entropy_with_logits bmm cat cdist "
    "concat conv1d conv2d conv3d cosine_similarity cross_entropy div einsum embedding eq gather ge grid_sample gru "
    "gru_cell gt huber_loss index_add index_select kl_div l1_loss layer_norm le lerp linear logical_and logical_or "
    "lstm lstm_cell lt masked_fill matmul maximum minimum mm mse_loss mul multi_head_attention_forward ne nll_loss or "
    "outer pow rnn_relu rnn_tanh rnn_tanh_cell rsub scaled_dot_product_attention scatter scatter_add scatter_reduce "
    "smooth_l1_loss stack stft sub truediv where".split()
)
_MOVES = ("to", "type", "type_as", "cuda")


class DeviceWatch(TorchFunctionMode):
    def __init__(self, on_device: Iterable[Tensor], on_host: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.mixups: list[str] = []
        self._places: dict[int, tuple[Tensor, str | None]] = {id(tensor): (tensor, _DEVICE) for tensor in on_device}
        self._places |= {id(tensor): (tensor, f"the attribute {name}") for name, tensor in on_host.items()}
        self._is_judging = True

    def _place(self, tensor: Tensor) -> str | None:
        if id(tensor) in self._places:
            return self._places[id(tensor)][1]
        is_borrowed = type(tensor) is Tensor and tensor.layout == torch.strided and _borrows_memory(tensor)
        return "a tensor made from a NumPy array" if is_borrowed else None

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, name_of(func)
        result = func(*args, **kwargs)
        operands = tensors_in((args, kwargs))
        places = [self._place(tensor) for tensor in operands]
        if name in ("is_cuda", "is_cpu", "get_device"):  # the code has a branch for each device
            self._is_judging = False
        if name == "device" and places[0]:  # the code knows that it may be elsewhere
            self._places[id(operands[0])] = (operands[0], None)
        self._judge(name, operands, places)
        if not tensors_in(result):
            return result
        place = self._place_of_result(name, args, kwargs, places)
        if (
            operands
            and result is operands[0]
            and place != places[0]
            and (name in _MOVES or name == "cpu" or "device" in kwargs)
        ):
            result = result.view_as(result)  # on the CPU a move returns the tensor itself
        for tensor in tensors_in(result):
            self._places[id(tensor)] = (tensor, place)
        return result

    def _judge(self, name: str, operands: list[Tensor], places: list[str | None]) -> None:
        if not self._is_judging or _DEVICE not in places:
            return
        hosts = [place for tensor, place in zip(operands, places, strict=True) if place and tensor.ndim]
        if name in ("numpy", "array"):
            self.mixups.append(f"a tensor on the device is read by NumPy{_here()} without .cpu()")
        elif hosts and (name in _NEED_ONE_DEVICE or (name == "getitem" and places[0] and operands[1].ndim)):
            self.mixups.append(f"{hosts[0]} stays on the CPU, and meets a tensor on the device in {name}{_here()}")

    def _place_of_result(self, name: str, args: Any, kwargs: dict[str, Any], places: list[str | None]) -> str | None:
        if name == "cpu":
            return f"the result of .cpu(){_here()}"
        names_device = kwargs.get("device") is not None
        if name in _MOVES:
            names_device |= name != "to" or any(not isinstance(a, torch.dtype | bool) for a in args[1:])
        if names_device:
            # `x.to(other)` follows a tensor. A device that is named could be any.
            follows = name in _MOVES and len(args) > 1 and isinstance(args[1], Tensor)
            return places[1] if follows else None
        if name in _FACTORIES and not tensors_in(args[:1]):
            return f"the result of {name}{_here()}"
        if name.endswith("_as") or name in ("copy", "setitem") or (name == "getitem" and places[0] is not None):
            return places[0]
        if name.startswith(("pack_padded", "pad_packed")) or not places:  # they also return lengths, on the host
            return None
        return _DEVICE if _DEVICE in places else None if None in places else places[0]


def _borrows_memory(tensor: Tensor) -> bool:
    try:
        return not tensor.untyped_storage().resizable()
    except (RuntimeError, NotImplementedError):  # a tensor inside vmap or grad has no storage
        return False


def _here() -> str:
    file, _, line = user_line().rpartition(":")
    return f" at {short_path(file)}:{line}" if file else ""


def loose_tensors(model: torch.nn.Module) -> dict[str, Tensor]:
    """Tensors that modules hold as ordinary attributes, alone or in a list or dict."""
    registered = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return {
        f"{prefix}.{name}".lstrip(".") + (f"[{position}]" if tensor is not value else ""): tensor
        for prefix, module in model.named_modules()
        for name, value in vars(module).items()
        for position, tensor in enumerate(tensors_in(value))
        if id(tensor) not in registered and tensor.grad_fn is None
    }


def watch_for(rig: Rig, batch_tensors: Iterable[Tensor], stranded: Iterable[str]) -> DeviceWatch:
    loose = loose_tensors(rig.model)
    on_device = [*rig.model.parameters(), *rig.model.buffers(), *batch_tensors]
    return DeviceWatch(on_device, {name: loose[name] for name in stranded if name in loose})
