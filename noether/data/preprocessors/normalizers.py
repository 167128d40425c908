"""The built-in normalizers. Each is built as `Class(config, normalization_key=key, statistics=statistics)`."""

from collections.abc import Mapping
from typing import Any, Literal

import torch

from noether.core.schemas.normalizers import (
    FieldNormalizerConfig,
    MeanStdNormalizerConfig,
    PositionNormalizerConfig,
    ShiftAndScaleNormalizerConfig,
)
from noether.data.affine import Affine, as_statistic
from noether.data.preprocessors import PreProcessor
from noether_base.data_errors import DataError, with_suggestion

STD_FLOOR = 1e-6  # as in the published interface


class _AffineNormalizer(PreProcessor):
    _affine: Affine

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self._affine.apply(x, self.normalization_key)

    def denormalize(self, x: torch.Tensor) -> torch.Tensor:
        return self._affine.invert(x, self.normalization_key)


class MeanStdNormalization(_AffineNormalizer):
    """`(x - mean) / max(std, 1e-6)`."""

    standardizes = True

    def __init__(self, normalizer_config: MeanStdNormalizerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.logscale = normalizer_config.logscale
        std = as_statistic(normalizer_config.std).clamp(min=STD_FLOOR)
        self._affine = Affine(normalizer_config.mean, std, logscale=self.logscale)
        self.mean, self.std = self._affine.offset, self._affine.divisor


class ShiftAndScaleNormalizer(_AffineNormalizer):
    """`(x + shift) * scale`."""

    def __init__(self, normalizer_config: ShiftAndScaleNormalizerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.logscale = normalizer_config.logscale
        shift, scale = as_statistic(normalizer_config.shift), as_statistic(normalizer_config.scale)
        self._affine = Affine(-shift, 1 / scale, logscale=self.logscale)
        self.shift, self.scale = shift.float(), scale.float()


class PositionNormalizer(_AffineNormalizer):
    """Maps `[raw_pos_min, raw_pos_max]` to `[0, scale]`, and refuses a position that is outside beyond rounding."""

    def __init__(self, normalizer_config: PositionNormalizerConfig, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._config = normalizer_config
        low, high = as_statistic(normalizer_config.raw_pos_min), as_statistic(normalizer_config.raw_pos_max)
        self.raw_pos_min, self.raw_pos_max, self.scale = low.float(), high.float(), normalizer_config.scale
        self.output_range = (0.0, self.scale)
        self._affine = Affine.from_bounds(low, high, self.scale)
        # The further the bounds lie from 0, the larger a share of the range one rounding step is.
        self._magnification = float((torch.maximum(low.abs(), high.abs()) / (high - low)).max())

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        scaled = super().__call__(x)
        step = torch.finfo(x.dtype if x.is_floating_point() else scaled.dtype).eps
        slack = self.scale * (1e-6 + 2 * step * self._magnification)
        outside = (scaled < -slack) | (scaled > self.scale + slack)
        if outside.any():
            raise DataError(
                f"{self.normalization_key!r} holds {x.expand_as(outside)[outside][0].item():.7g}, which is outside "
                f"the normalizer's bounds {self._config.raw_pos_min} to {self._config.raw_pos_max}"
            )
        return scaled.clamp(0.0, self.scale)


class FieldNormalizer(PreProcessor):
    """A `MeanStdNormalization` or `PositionNormalizer` whose numbers come from the dataset's statistics."""

    def __init__(
        self, normalizer_config: FieldNormalizerConfig, statistics: Mapping[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        key = self.normalization_key

        def statistic(name: Literal["mean", "std", "min", "max"]) -> Any:
            entry = (normalizer_config.stat_keys or {}).get(name, f"{key}_{name}")
            if not statistics:
                raise DataError(f"the FieldNormalizer of {key!r} has no statistics. Set STATS_FILE on the dataset.")
            if entry not in statistics:
                message = f"the FieldNormalizer of {key!r} needs {entry!r}, which is not in the statistics"
                raise DataError(with_suggestion(message, entry, statistics))
            return statistics[entry]

        self.logscale = normalizer_config.logscale
        self.normalizer: MeanStdNormalization | PositionNormalizer
        if normalizer_config.strategy == "position":
            bounds = PositionNormalizerConfig(
                raw_pos_min=statistic("min"), raw_pos_max=statistic("max"), scale=normalizer_config.scale
            )
            self.normalizer = PositionNormalizer(bounds, normalization_key=key)
        else:
            moments = MeanStdNormalizerConfig(mean=statistic("mean"), std=statistic("std"), logscale=self.logscale)
            self.normalizer = MeanStdNormalization(moments, normalization_key=key)
            self.mean, self.std = self.normalizer.mean, self.normalizer.std
        self.standardizes, self.output_range = self.normalizer.standardizes, self.normalizer.output_range

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return self.normalizer(x)

    def denormalize(self, x: torch.Tensor) -> torch.Tensor:
        return self.normalizer.denormalize(x)
