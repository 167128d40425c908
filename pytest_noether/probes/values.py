"""The numbers inside samples, batches and outputs, and how to compare them."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from noether import tree

_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}
_NUMBERS = (bool, int, float, np.number, np.bool_)


def as_tensor(leaf: Any) -> Tensor | None:
    """A tensor, array, number or list of numbers as a dense, real tensor on the CPU."""
    if isinstance(leaf, _NUMBERS) or (isinstance(leaf, list) and leaf and all(isinstance(v, _NUMBERS) for v in leaf)):
        leaf = np.asarray(leaf)
    if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
        is_unsigned = leaf.dtype.kind == "u" and leaf.itemsize > 1  # torch computes little with these
        leaf = torch.from_numpy(np.require(leaf, np.int64 if is_unsigned else leaf.dtype.newbyteorder("="), "CW"))
    if not isinstance(leaf, Tensor) or leaf.layout != torch.strided or leaf.is_nested or leaf.is_meta:
        return None
    if leaf.is_complex():
        leaf = torch.view_as_real(leaf.resolve_conj())
    return leaf.detach().cpu() if leaf.requires_grad or not leaf.is_cpu else leaf


def numeric(values: Any) -> dict[str, Tensor]:
    converted = {name: as_tensor(leaf) for name, leaf in tree.leaves(values).items()}
    return {name: tensor for name, tensor in converted.items() if tensor is not None}


def digest(tensor: Tensor) -> bytes:
    """Equal for tensors of the same shape and bits."""
    dense = tensor.detach().cpu().contiguous()
    array = (dense.view(torch.int16) if dense.dtype is torch.bfloat16 else dense).numpy()
    return hashlib.sha1(array.data if array.size else b"", usedforsecurity=False).digest() + repr(array.shape).encode()


def tolerance(dtype: torch.dtype) -> float:
    """The relative difference that rounding can explain."""
    return _TOLERANCES.get(dtype, 0.0)


def identical(one: Tensor, other: Tensor) -> bool:
    """Equal in shape and in every value, where NaN equals NaN."""
    if one.shape != other.shape:
        return False
    return torch.equal(one, other) or (
        one.is_floating_point() and bool(((one == other) | (one.isnan() & other.isnan())).all())
    )


def differences(one: Tensor, other: Tensor) -> Tensor:
    """The difference of each value, relative to the largest finite one. A NaN against a number is infinite."""
    one, other = one.double(), other.double()
    both = torch.stack([one, other]).abs()
    # Fill values for masked positions say nothing of the scale of the rest.
    scale = both.where(both < 1e8, 0).max().clamp(min=1e-30) if bool((both < 1e8).any()) else both.nan_to_num().max()
    same = (one == other) | (one.isnan() & other.isnan())
    return ((one - other).abs() / scale).nan_to_num(nan=torch.inf, posinf=torch.inf).where(~same, 0)


def gap(one: Tensor, other: Tensor) -> float:
    """The largest of `differences`; infinite if the shapes differ."""
    if one.shape != other.shape:
        return float("inf")
    return 0.0 if torch.equal(one, other) else float(differences(one, other).max())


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
    return bool(tensor.sum().isfinite()) or bool(tensor.isfinite().all())


def variety(tensor: Tensor) -> int:
    """How many different values are among the first few thousand."""
    return len(tensor.flatten()[:4096].unique())


def brief(tensor: Tensor, limit: int = 6) -> str:
    values = [f"{value:.4g}" for value in tensor.flatten()[:limit].double().tolist()]
    return values[0] if tensor.ndim == 0 else f"[{', '.join(values)}{', ...' if tensor.numel() > limit else ''}]"
