"""The numbers inside samples, batches and outputs, and how to compare them."""

import cmath
import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from noether_base import tree

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
"""About a thousand roundings in float32, and ten in half precision, whose sums are accumulated in float32."""
ABOVE_NOISE = 10
"""One Gaussian number exceeds this many times the largest of six others less than once in 10,000 tries."""
_FILL = 1e8
"""Larger numbers, such as -1e9, fill masked positions, and say nothing of the scale of the rest."""
_NUMBERS = (bool, int, float, np.number, np.bool_)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
"""Torch computes little with these."""

Fields = dict[str, Tensor]


def as_tensor(leaf: Any) -> Tensor | None:
    """A tensor, array, image, number or list of numbers as a dense, real tensor on the CPU."""
    if not isinstance(leaf, Tensor):
        is_list = isinstance(leaf, list) and leaf and all(isinstance(item, _NUMBERS) for item in leaf)
        if not (is_list or isinstance(leaf, _NUMBERS) or hasattr(type(leaf), "__array_interface__")):
            return None
        array = np.asarray(leaf)
        if array.dtype.kind not in "biufc" or array.dtype.type in (np.longdouble, np.clongdouble):
            return None
        if not (array.flags.carray and array.dtype.isnative) or min(array.strides, default=0) < 0:
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        leaf = torch.from_numpy(array)
    # A subclass may do more than arithmetic: MONAI's MetaTensor also slices its records of transforms, or raises.
    tensor: Tensor = leaf.as_subclass(Tensor) if _has_metadata(leaf) else leaf
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta or tensor.is_quantized:
        return None
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    elif tensor.dtype in _WIDE_UNSIGNED:
        tensor = tensor.long()
    elif tensor.itemsize == 1 and tensor.is_floating_point():
        tensor = tensor.float()
    return tensor.detach().cpu() if tensor.requires_grad or not tensor.is_cpu else tensor


def _has_metadata(tensor: Tensor) -> bool:
    kind: Any = type(tensor)
    return kind not in (Tensor, torch.nn.Parameter) and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def numeric(values: Any) -> Fields:
    return numbers_among(tree.leaves(values))


def numbers_among(leaves: Mapping[str, Any]) -> Fields:
    return {name: tensor for name, leaf in leaves.items() if (tensor := as_tensor(leaf)) is not None}


def as_array(tensor: Tensor) -> NDArray[Any]:
    """For arithmetic on small data, where torch's threads cost far more than they save on a busy machine."""
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy(force=True)


def digest(tensor: Tensor) -> bytes:
    """Equal for tensors of the same shape and bits."""
    array = as_array(tensor.contiguous())
    return hashlib.sha1(array.data if array.size else b"", usedforsecurity=False).digest() + repr(array.shape).encode()


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding can explain."""
    return _TOLERANCES.get(dtype, 0.0)


def identical(one: Tensor, other: Tensor) -> bool:
    """Equal in shape and in every value, where NaN equals NaN."""
    if one.shape != other.shape:
        return False
    if torch.equal(one, other):
        return True
    return one.is_floating_point() and bool(((one == other) | (one.isnan() & other.isnan())).all())


def differences(one: Tensor, other: Tensor) -> Tensor:
    """The difference of each value, relative to the largest finite one. A NaN against a number is infinite."""
    one, other = one.double(), other.double()
    both = torch.stack([one, other]).abs()
    scale = both.where(both < _FILL, 0).max().clamp(min=1e-30) if (both < _FILL).any() else both.nan_to_num().max()
    same = (one == other) | (one.isnan() & other.isnan())
    return ((one - other).abs() / scale).nan_to_num(nan=torch.inf, posinf=torch.inf).where(~same, 0)


def gap(one: Tensor, other: Tensor) -> float:
    """The largest of `differences`; infinite if the shapes differ."""
    if one.shape != other.shape:
        return float("inf")
    if torch.equal(one, other):
        return 0.0
    one, other = one.detach().double(), other.detach().double()
    scales = [largest(one), largest(other)]
    if all(scale < _FILL for scale in scales):  # then there is no NaN either, and a fifth of the work will do
        return largest(one - other) / max(*scales, 1e-30)
    return float(differences(one, other).max())


def close(one: Tensor, other: Tensor, at_least: float = 0.0) -> bool:
    return gap(one, other) <= max(tolerance(one.dtype), at_least if one.is_floating_point() else 0)


def changed(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> list[str]:
    """The names whose values differ at all, or are only in one of the two."""
    names = dict.fromkeys([*before, *after])
    return [
        name for name in names if name not in before or name not in after or not identical(before[name], after[name])
    ]


def is_finite(tensor: Tensor) -> bool:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values()
    return cmath.isfinite(tensor.detach().sum().item()) or bool(tensor.isfinite().all())


def largest(values: Tensor) -> float:
    """In magnitude, and without a copy of what may be a model's largest matrix."""
    if not values.numel():
        return 0.0
    low, high = (values.abs() if values.is_complex() else values).detach().aminmax()
    return float(torch.maximum(-low, high))


def is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def holds_integers(values: Tensor) -> bool:
    return not (values.is_floating_point() or values.is_complex() or values.dtype is torch.bool)


def is_uniform(rows: Tensor) -> bool:
    rows = rows.nan_to_num()
    return bool((rows == rows[:1]).all())


def variety(tensor: Tensor) -> int:
    """How many different values are among the first few thousand."""
    return len(tensor.flatten()[:4096].unique())


def same_values(one: Tensor, other: Tensor) -> bool:
    """Whether both hold the same values, in any order."""
    return identical(one.flatten().sort().values, other.flatten().sort().values)


def brief(tensor: Tensor, limit: int = 6) -> str:
    values = [f"{value:.4g}" for value in tensor.flatten()[:limit].double().tolist()]
    return values[0] if tensor.ndim == 0 else f"[{', '.join(values)}{', ...' if tensor.numel() > limit else ''}]"
