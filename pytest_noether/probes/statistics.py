"""Moments of data, with errors estimated across samples, since the points of one sample are correlated."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

_SIGNIFICANT = 4.0
_MOST_VALUES = 2**16
_BINS = 30


@dataclass(frozen=True)
class Moments:
    """One entry per channel."""

    samples: int
    mean: Tensor
    deviation: Tensor
    mean_error: Tensor
    variance_error: Tensor
    is_discrete: Tensor
    """The channel has at most two values, as a constant or a one-hot one does."""

    @property
    def _errors(self) -> float:
        """How many standard errors are significant. An error estimated from few samples is itself uncertain."""
        return _SIGNIFICANT * (1 + 12 / max(self.samples - 1, 0.01))

    def mean_beyond(self, limit: float) -> Tensor:
        return (self.mean.abs() > limit) & (self.mean.abs() > self._errors * self.mean_error)

    def deviation_beyond(self, factor: float) -> Tensor:
        """Off from 1 by more than the factor. On the log scale, so that heavy tails do not hide a gross error."""
        variance = self.deviation.square().clamp(min=1e-300)
        is_significant = variance.log().abs() > self._errors * self.variance_error / variance
        return ((self.deviation > factor) | (self.deviation < 1 / factor)) & is_significant & (self.deviation > 0)


def moments(per_sample: Sequence[Tensor]) -> Moments:
    """From one tensor of rows by channels for each sample. Values that are not finite are left out."""
    rows = torch.cat(list(per_sample)).double()
    owner = torch.repeat_interleave(torch.tensor([len(each) for each in per_sample]))
    known = rows.isfinite()

    def by_sample(values: Tensor) -> Tensor:
        return rows.new_zeros(len(per_sample), rows.shape[1]).index_add_(0, owner, values.where(known, 0))

    counts = by_sample(torch.ones_like(rows))
    total = counts.sum(0).clamp(min=1)

    def estimate(values: Tensor) -> tuple[Tensor, Tensor]:
        sums = by_sample(values)
        mean = sums.sum(0) / total
        return mean, (sums - mean * counts).square().sum(0).sqrt() / total

    mean, mean_error = estimate(rows)
    variance, variance_error = estimate((rows - mean).square())
    low, high = rows.where(known, torch.inf).amin(0), rows.where(known, -torch.inf).amax(0)
    is_discrete = ((rows == low) | (rows == high) | ~known).all(0)
    deviation = variance.sqrt().where(low < high, 0)
    return Moments(len(per_sample), mean, deviation, mean_error, variance_error, is_discrete)


def pooled(column: Sequence[Tensor]) -> Tensor:
    """A bounded number of the finite values of a field, from all of its samples."""
    share = max(1, _MOST_VALUES // len(column))
    draws = torch.Generator().manual_seed(0)
    flat = [value.reshape(-1) for value in column]
    parts = [v if len(v) <= share else v[torch.randint(len(v), (share,), generator=draws)] for v in flat]
    values = torch.cat(parts).double()
    return values[values.isfinite()]


def histogram(values: Tensor) -> dict[str, list[float]]:
    finite = values[values.isfinite()].double()
    counts, edges = torch.histogram(finite, _BINS)
    return {"counts": counts.tolist(), "edges": edges.tolist()}


def correlation(one: Tensor, other: Tensor) -> float:
    one, other = (values.flatten().double().nan_to_num(0, 0, 0) for values in (one, other))
    one, other = one - one.mean(), other - other.mean()
    return float(one @ other / (one.norm() * other.norm()).clamp(min=1e-300))
