"""Reversible transforms that a dataset applies to single properties."""

from collections.abc import Iterable
from typing import Any


class PreProcessor:
    """A normalizer. Subclasses define `__call__` and `denormalize`, and may describe their output for the checks."""

    standardizes: bool = False
    """Whether the output should have mean 0 and standard deviation 1. `mean`, `std` and `logscale` then say how."""
    output_range: tuple[float, float] | None = None
    """The bounds that the output stays within, if it has any."""

    def __init__(self, normalization_key: str, **kwargs: Any) -> None:
        self.normalization_key = normalization_key

    def __call__(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define __call__")

    def denormalize(self, x: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not define denormalize")


class ComposePreProcess:
    """Runs normalizers in order, and undoes them backwards."""

    def __init__(self, transforms: Iterable[PreProcessor], normalization_key: str | None = None) -> None:
        self.transforms = list(transforms)
        self.normalization_key = normalization_key

    def __call__(self, x: Any) -> Any:
        for transform in self.transforms:
            x = transform(x)
        return x

    def inverse(self, x: Any) -> Any:
        for transform in reversed(self.transforms):
            x = transform.denormalize(x)
        return x
