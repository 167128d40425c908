"""Find the padding in a batch from its values alone."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Padding:
    marker: str
    """The mask or the lengths that tell it."""
    real: Tensor
    """Samples by positions."""
    padded: list[str]
    """The fields that hold one fill value wherever `real` is false, and data elsewhere."""
    along: list[str]
    """Every field that has these positions."""


def is_binary(values: Tensor) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def is_uniform(rows: Tensor) -> bool:
    return (
        bool((rows.nan_to_num() == rows[:1].nan_to_num()).all())
        if rows.is_floating_point()
        else bool((rows == rows[:1]).all())
    )


def _candidates(fields: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    widths = {value.shape[1] for value in fields.values() if value.ndim >= 2}
    for name, value in fields.items():
        mask = value.squeeze(-1) if value.ndim == 3 else value
        if mask.ndim == 2 and is_binary(mask) and (mask[:, 1:] != mask[:, :-1]).sum(1).le(1).all():
            yield name, mask.bool()
            yield name, ~mask.bool()
        elif value.ndim == 1 and not value.is_floating_point() and len(value) and value.min() > 0:
            yield from ((name, torch.arange(width) < value[:, None]) for width in widths if value.max() <= width)


def find_padding(fields: Mapping[str, Tensor]) -> Padding | None:
    for marker, real in _candidates(fields):
        along = [name for name, value in fields.items() if value.shape[:2] == real.shape]
        if (~real).sum() < 3 or not real.any(1).all():
            continue
        data = [name for name in along if name != marker and not is_binary(fields[name])]
        # Position numbers run on through the padding, and are the same in every sample.
        data = [name for name in data if not is_uniform(fields[name])]
        if data and all(is_uniform(fields[name][~real]) for name in data):
            if padded := [name for name in data if not is_uniform(fields[name][real])]:
                return Padding(marker, real, padded, along)
    return None
