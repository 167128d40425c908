"""Configs of the normalizers. Statistics are kept as plain numbers, so that a config can be written back to YAML."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, PositiveFloat, model_validator

from noether_base.errors import ConfigError
from noether_base.schemas.strict import StrictConfig

_MODULE = "noether.data.preprocessors.normalizers"


def _finite_numbers(value: Any) -> Any:
    try:
        numbers = np.asarray(value, dtype=np.float64)
    except (TypeError, ValueError):
        raise ConfigError(f"expected a number or a list of numbers, got {value!r}") from None
    if not numbers.size or not np.isfinite(numbers).all():
        raise ConfigError(f"expected one or more finite numbers, got {value!r}")
    return numbers.tolist()


def _positive(value: Any) -> Any:
    if np.min(value) <= 0:
        raise ConfigError(f"every value must be above 0, got {value}", hint="Use 1 for a channel that is constant.")
    return value


Statistic = Annotated[Any, AfterValidator(_finite_numbers)]
PositiveStatistic = Annotated[Statistic, AfterValidator(_positive)]


class NormalizerConfig(StrictConfig):
    kind: str | None = None


class _PerChannelConfig(NormalizerConfig):
    statistic_keys: ClassVar[tuple[str, str]]

    @model_validator(mode="after")
    def _check_shapes(self) -> Self:
        first, second = self.statistic_keys
        one, other = np.shape(getattr(self, first)), np.shape(getattr(self, second))
        if one != other:
            raise ConfigError(
                f"{first} has shape {one}, but {second} has shape {other}",
                at=(second,),
                hint="Give both one value per channel.",
            )
        return self


class MeanStdNormalizerConfig(_PerChannelConfig):
    kind: str | None = f"{_MODULE}.MeanStdNormalization"
    mean: Statistic
    std: PositiveStatistic
    logscale: bool = False
    """Take `sign(x) * ln(1 + |x|)` first. The statistics are then those of the logarithm."""

    statistic_keys = ("mean", "std")


class ShiftAndScaleNormalizerConfig(_PerChannelConfig):
    kind: str | None = f"{_MODULE}.ShiftAndScaleNormalizer"
    shift: Statistic
    scale: PositiveStatistic
    logscale: bool = False

    statistic_keys = ("shift", "scale")


class PositionNormalizerConfig(_PerChannelConfig):
    kind: str | None = f"{_MODULE}.PositionNormalizer"
    raw_pos_min: Statistic
    raw_pos_max: Statistic
    scale: PositiveFloat = 1000.0

    statistic_keys = ("raw_pos_min", "raw_pos_max")

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if np.less_equal(self.raw_pos_max, self.raw_pos_min).any():
            raise ConfigError(
                f"raw_pos_max {self.raw_pos_max} must be above raw_pos_min {self.raw_pos_min} in every channel",
                at=("raw_pos_max",),
            )
        return self


class FieldNormalizerConfig(NormalizerConfig):
    """Takes its numbers from the dataset's `STATS_FILE`."""

    kind: str | None = f"{_MODULE}.FieldNormalizer"
    strategy: Literal["mean_std", "position"] = "mean_std"
    logscale: bool = False
    stat_keys: dict[Literal["mean", "std", "min", "max"], str] | None = None
    """Entries of the file to read in place of `<key>_mean`, `<key>_std`, `<key>_min` and `<key>_max`."""
    scale: PositiveFloat = 1000.0

    @model_validator(mode="after")
    def _check_logscale(self) -> Self:
        if self.logscale and self.strategy == "position":
            raise ConfigError("logscale works only with the strategy 'mean_std'", at=("logscale",))
        return self
