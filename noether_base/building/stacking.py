"""Torch's default collation, extended to every container and with errors that name the key."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.data import default_collate, get_worker_info
from torch.utils.data._utils.collate import collate, default_collate_fn_map  # both are documented

from noether_base import tree
from noether_base.containers import graphs, tensordicts
from noether_base.data_errors import DataError, MissingKeyError

BY_VALUE = 2**16
"""Bytes. A loader worker sends a tensor up to this size through its pipe."""


def stack(values: Sequence[Any], name: str = "") -> Any:
    """Collate one value per sample. `name` is their key, if they are parts of samples."""
    if not values:
        raise DataError("cannot collate an empty list of samples")
    if graphs.is_graph(values[0]):
        return graphs.join(values)
    try:
        return torch.stack(list(values)) if tensordicts.is_tensordict(values[0]) else _collate(list(values))
    except (KeyError, RuntimeError, TypeError) as error:
        if all(value is None for value in values):
            return None
        is_labelled = tree.is_metatensor(values[0], "TensorMap") or tree.is_metatensor(values[0], "TensorBlock")
        if is_labelled or any(tree.children(value) is None for value in values):
            raise DataError(_explain(values, name, error)) from None
    return _stack_parts(values, name)


def _collate(values: list[Any]) -> Any:
    """In a loader worker torch stacks into new shared memory, which takes longer than reading a small batch."""
    if get_worker_info() is None:
        return default_collate(values)
    return collate(values, collate_fn_map=default_collate_fn_map | {torch.Tensor: _stack_tensors})


def _stack_tensors(values: list[torch.Tensor], **options: Any) -> Any:
    first = values[0]
    is_small = first.layout == torch.strided and not first.is_nested and first.nbytes * len(values) <= BY_VALUE
    return torch.stack(values) if is_small else default_collate_fn_map[torch.Tensor](values, **options)


def _stack_parts(values: Sequence[Any], name: str) -> Any:
    records = [tree.children(value) or {} for value in values]
    stacked = {}
    for key in dict.fromkeys(key for record in records for key in record):
        path = f"{name}.{key}" if name else str(key)
        if lacking := [position for position, record in enumerate(records) if key not in record]:
            raise MissingKeyError(f"cannot collate {path!r}: sample {lacking[0]} of the batch lacks it")
        stacked[key] = stack([record[key] for record in records], path)
    return tree.rebuild(values[0], stacked)


def _describe(value: Any) -> str:
    if hasattr(value, "shape"):
        return f"shape {tuple(value.shape)}"
    return f"length {len(value)}" if isinstance(value, list | tuple) else f"type {type(value).__name__}"


def _explain(values: Sequence[Any], name: str, error: Exception) -> str:
    subject = repr(name) if name else "the samples"
    first = _describe(values[0])
    for position, value in enumerate(values):
        if (other := _describe(value)) != first:
            return (
                f"cannot stack {subject}: sample 0 of the batch has {first}, but sample {position} has {other}. "
                "Bring them to one size, or use a collator that pads or concatenates."
            )
    return f"cannot stack {subject}: {error}"
