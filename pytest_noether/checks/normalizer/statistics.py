"""That normalised data has the statistics that its normalizer promises."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pytest_noether.analysis.standardising import Standardisation, declared_range, declared_statistics, standardisations
from pytest_noether.analysis.statistics import histogram, is_significant, margin, pooled
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, warn
from pytest_noether.engine.outline import Subject, each_normalizer, training_only
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.values import as_tensor

_FAILING_MEAN, _WARNING_MEAN = 0.5, 0.1
_FAILING_FACTOR, _WARNING_FACTOR = 3.0, 1.4
"""Statistics that are borrowed from a similar dataset are off by less than the first of each pair."""
_OWN, _BORROWED = 1.2, 8.0
"""The factors within which statistics fit: those of this very data, and those of any other images."""
_PIXEL_STATISTICS = 0.01, 255
"""The range of the means and standard deviations of images, whether in units of 1 or of 255."""
_RANGE_SLACK, _NARROW = 1e-4, 0.02
"""As shares of a stated range: what rounding explains, and a span that wastes nearly all of it."""


def _fits(mean: NDArray[Any], std: NDArray[Any], given_mean: Any, given_std: Any, factor: float) -> bool:
    is_alike = (given_std < factor * std) & (std < factor * given_std)
    return bool((is_alike & (np.abs(mean - given_mean) < factor * given_std)).all())


def _is_beyond(step: Standardisation, offset: float, factor: float) -> bool:
    result = step.result
    # Standard values have no larger error than this, however few the samples are.
    chance = np.minimum(margin(result.mean_error, result.samples), margin(result.samples**-0.5))
    passes_through = (step.scaling.mean == 0).ravel() & (step.scaling.std == 1).ravel() & result.is_discrete
    is_off = (np.abs(result.mean) > np.maximum(offset, chance)) & ~passes_through
    return bool(is_off.any()) or _is_std_beyond(step, factor)


def _is_std_beyond(step: Standardisation, factor: float) -> bool:
    """Whether one is off from 1 by more than a factor. On the log scale, so that heavy tails hide nothing."""
    result = step.result
    variance, error = np.square(result.std[~result.is_discrete]), result.variance_error[~result.is_discrete]
    # One divisor for all channels keeps the shape of a vector, and fits the largest or their average.
    is_shared = len(variance) > 1 and np.ptp(step.scaling.std) == 0
    if is_shared and factor**-2 <= variance.max() and variance.mean() <= factor**2:
        return False
    off = np.abs(np.log(variance))
    return bool(((off > 2 * math.log(factor)) & is_significant(off, error / variance, result.samples)).any())


def _slip(step: Standardisation) -> str | None:
    """The slip whose correction makes the constants fit, if the result is far enough off to rule out chance."""
    measured = ~step.result.is_discrete
    mean, std = step.scaling.mean.ravel()[measured], step.scaling.std.ravel()[measured]
    raw = mean + std * step.result.mean[measured], std * step.result.std[measured]
    least = _WARNING_FACTOR if step.is_declared else _FAILING_FACTOR * _OWN
    if _is_std_beyond(step, least) and _fits(*raw, mean, np.sqrt(std), _OWN):
        return "The divisors are the variances. Take their root."
    if _is_std_beyond(step, least) and _fits(*raw, std, mean, _OWN):
        return "The mean and the standard deviation are swapped."
    constants, (low, high) = np.concatenate([mean, std]), _PIXEL_STATISTICS
    if not (_is_std_beyond(step, _BORROWED) and low < constants.min() and constants.max() < high):
        return None
    unit = raw[0].mean() / mean.mean()
    if all((rows < 0).all() for rows in step.rows) and _fits(*raw, unit * mean, unit * std, _BORROWED):
        return "All values lie far below the mean that is subtracted. They may have been scaled down twice."
    # Coordinates that are mapped to [0, 1000] have constants below 1 too.
    is_image = sum(side > 4 for side in step.scaling.result.shape) > 1 or not (step.scaling.given % 1).any()
    if is_image and constants.max() < 1 and _fits(*raw, high * mean, high * std, _BORROWED):
        return "The statistics are those of values between 0 and 1. The division by 255 may be missing."
    return None


def _to_paste(step: Standardisation) -> list[str]:
    result = step.result
    shape, mean, std = step.scaling.mean.shape, step.scaling.mean.ravel(), step.scaling.std.ravel()
    measured = {"mean": mean + std * result.mean, "std": std * np.where(result.std > 0, result.std, 1)}
    lines = (f"{key}: {np.reshape([float(f'{v:.5g}') for v in x], shape).tolist()}" for key, x in measured.items())
    return [f"measured on {result.samples} samples, the statistics to use are", *lines]


def require_fit(step: Standardisation) -> None:
    """One that the config declares must give mean 0 and standard deviation 1.

    The same formula may also map to a range or to other units, so another is wrong only if undoing a slip makes it fit.
    """
    first = step.repeats
    if first and (first.scaling.chain or _fits(first.result.mean, first.result.std, 0, 1, _WARNING_FACTOR)):
        summary = f"{step.name!r} is normalised a second time, with the same statistics"
        raise Violation(summary, found=[str(step)], hint="Keep one of the two.")
    if (slip := _slip(step)) or (step.is_declared and _is_beyond(step, _FAILING_MEAN, _FAILING_FACTOR)):
        raise Violation(str(step), found=_to_paste(step), hint=slip or "The statistics do not fit this data.")
    if step.is_declared and _is_beyond(step, _WARNING_MEAN, _WARNING_FACTOR):
        warn(str(step))


def _require_range(values: Tensor, low: float, high: float) -> str:
    least, most, width = float(values.min()), float(values.max()), high - low
    seen = f"[{least:.4g}, {most:.4g}]"
    if least < low - _RANGE_SLACK * width or most > high + _RANGE_SLACK * width:
        raise Violation(f"the normalised values span {seen}, outside the normalizer's range [{low:g}, {high:g}]")
    if most - least < _NARROW * width:
        warn(f"the normalised values span only {seen} of the range [{low:g}, {high:g}]")
    return f"values in {seen}"


@check("normalizer", per=training_only(each_normalizer), after=["normalizer::applied"], real_data=True)
def means(lab: Lab, subject: Subject) -> str:
    """A field that is standardised, by its normalizer or later by the pipeline, has mean 0 and standard deviation 1.

    A normalizer that states a range stays within it, and uses it.

    Typical cause: statistics of other units or another channel order; variances for `std`; normalising twice.
    Cannot see: an offset below half a standard deviation and an error below a factor of 3, which warn.
    """
    name, key = subject.dataset, subject.key
    pool, seen = lab.pool(name), []
    if key in pool.columns and len(values := pooled(pool.columns[key])):
        if raw := [each for each in map(as_tensor, pool.chains[key].inputs) if each is not None]:
            lab.figure("histograms", lambda: {"before": histogram(raw), "after": histogram([values])})
        if pool.chains[key].calls and (bounds := declared_range(lab, name, key)):
            seen.append(_require_range(values, *bounds))
    steps = [step for step in standardisations(lab, name) if step.name == key]
    for step in steps:
        require_fit(step)
    if seen or steps:
        return "; ".join([*seen, *map(str, steps)])
    if key in pool.columns and declared_statistics(lab, name, key):
        raise Undecided("reading a sample does not compute (x - mean) / std with torch")
    raise NotApplicable("the normalizer neither standardises what is read nor states a range")
