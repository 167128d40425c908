"""What the numbers of a split mean: their units and channels, as statistics, and their order, as digests."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_noether.analysis.statistics import Moments, channel_rows, is_significant
from pytest_noether.contracts.schema import FieldStatistics
from pytest_noether.engine.findings import Undecided, probing
from pytest_noether.lab import Lab
from pytest_noether.recording.randomness import draws_random_numbers
from pytest_noether.recording.samples import OWN_INDEX
from pytest_noether.recording.values import Fields, as_array, numeric

FEWEST_SAMPLES, _MOST_SAMPLES = 8, 256
"""The statistics of fewer would give samples away."""
_MOST_CHANNELS, _MOST_WHOLE_CHANNELS = 64, 4
"""A longer axis holds positions. Whole numbers with more than a colour's channels are tokens or labels."""
_NOTABLE = 0.2
"""A shift in spreads, or the logarithm of a factor, that a change of the data's files may explain."""
_WELL_KNOWN = 0.1
"""A spread with so small a relative error is from too many samples to be missing from others by chance."""
_ROUNDING = 1e-5
_AT_EACH_END = 3
"""The samples whose order is recorded. New files leave one end of a dataset as it was, unless it is shuffled."""
_COARSE, _FINE, _FEWEST_COARSE = 10, 20, 8
"""The bits of a value that count in a checksum. Few let rounding through, but could be guessed for a short sample."""


def slack(lab: Lab, name: str) -> float:
    """The change that is no drift, even if chance does not explain it. New samples need not be like the old."""
    before, now = lab.recorded and lab.recorded.dataset(name).length, lab.pool(name).length
    return _NOTABLE + (2 * abs(now - before) / before if before and now else 0)


def _columns(lab: Lab, name: str, samples: Sequence[Any]) -> dict[str, list[Tensor]]:
    """Their fields after the pipeline, if that makes batches of one, which have no padding."""
    rows = list[Fields]()
    if lab.outline.has_batches(name):
        with contextlib.suppress(Undecided), probing("a batch of one"):
            rows = [numeric(lab.collate(name, [sample])) for sample in samples]
    rows = rows or list(map(numeric, samples))
    counters = (OWN_INDEX, *lab.pool(name).counters)
    names = [key for key in rows[0] if key not in counters and all(key in row for row in rows)]
    return {key: [row[key] for row in rows] for key in names if any(row[key].numel() for row in rows)}


def received(lab: Lab, name: str) -> dict[str, list[Tensor]]:
    pool = lab.pool(name)
    return _columns(lab, name, [pool.samples[position] for position in pool.originals[:_MOST_SAMPLES]])


def _ends(lab: Lab, name: str) -> dict[str, list[Tensor]]:
    """The same for the first and the last samples. Nothing, if a sample may come in another order each time."""
    if _is_random(lab, name):
        return {}
    indices = range(len(lab.dataset(name)))
    samples = [lab.read(name, index) for index in (*indices[:_AT_EACH_END], *indices[-_AT_EACH_END:])]
    return _columns(lab, name, [each for each in samples if each is not None] or lab.pool(name).samples[:1])


def _channel_shape(column: Sequence[Tensor]) -> tuple[int, ...]:
    """That of a statistic which broadcasts over the values: along the shortest axis that all of them share."""
    most = _MOST_CHANNELS if column[0].is_floating_point() else _MOST_WHOLE_CHANNELS
    axes = enumerate(zip(*(reversed(value.shape) for value in column), strict=False))
    shared = [(sizes[0], axis) for axis, sizes in axes if len(set(sizes)) == 1 and 1 < sizes[0] <= most]
    size, after = min(shared, default=(1, 0))
    return (size, *[1] * after)


def _checksum(values: NDArray[Any], size: int) -> int:
    return int.from_bytes(hashlib.blake2b(values.tobytes(), digest_size=size).digest())


def _rounded(value: Tensor) -> NDArray[Any]:
    values = np.nan_to_num(as_array(value).astype(float).ravel(), posinf=0, neginf=0)
    exponent = np.frexp(np.abs(values).max())[1]
    bits = _COARSE if len(values) >= _FEWEST_COARSE and value.is_floating_point() else _FINE
    return np.asarray(np.ldexp(np.rint(np.ldexp(values, bits - exponent)), exponent) + 0, dtype="<f8")


def _digests(column: Sequence[Tensor]) -> dict[int, int]:
    """One byte for each sample's values in their order, by three for the same values sorted."""
    arrays = [_rounded(value) for value in column if value.numel() > 1]
    return dict(sorted((_checksum(np.sort(each), 3), _checksum(each, 1)) for each in arrays))


def _is_random(lab: Lab, name: str) -> bool:
    pool, split = lab.pool(name), lab.split(name)
    if pool.is_stream or pool.drew_random_numbers:
        return True
    indices = [pool.indices[at % len(pool)] for at in range(lab.batch_size_of(name))]
    if not lab.outline.has_batches(name):
        return draws_random_numbers(lambda: lab.read(name, indices[0]), split.dataset)
    with probing("a batch of the first samples"):
        owners = (split.dataset, split.collate)
        return draws_random_numbers(lambda: lab.collate(name, [lab.read(name, at) for at in indices]), owners)


def _log_distances(one: Tensor, other: Tensor) -> Tensor:
    """Between values of two samples from other places. It is NaN where they are equal but for rounding."""
    count = min(len(one), len(other))
    distances = (one[:count] - other.flip(0)[:count]).abs()
    return distances.log().where(distances > _ROUNDING * one[:count].abs(), torch.nan)


def measure(column: Sequence[Tensor]) -> FieldStatistics:
    """The spread is the geometric mean of the distances between values, since one outlier can decide a variance."""
    shape = _channel_shape(column)
    rows = [channel_rows(value, shape).double() for value in column]
    pairs = list(itertools.starmap(_log_distances, itertools.pairwise(rows)))
    centre, logs = Moments(rows, len(rows)), Moments(pairs, len(pairs) // 2)  # each sample is in two pairs
    differing = np.sum([each.isfinite().any(0).numpy() for each in pairs], axis=0)
    return FieldStatistics.model_construct(
        samples=len(rows),
        mean=centre.mean.tolist(),
        mean_error=np.where(differing, centre.mean_error, 0).tolist(),
        spread=np.where(differing, np.exp(logs.mean), 0).tolist(),
        # The error that a few rare values show says little.
        spread_error=np.where(differing, np.maximum(logs.mean_error, 2 / np.maximum(differing, 1)), 0).tolist(),
        order={},
    )


def to_precision(numbers: Sequence[float], spreads: Sequence[float]) -> list[float]:
    """Each to the second digit of its spread, or to six digits if it has none."""
    return [
        round(number, 1 - math.floor(math.log10(spread))) + 0 if 0 < spread < math.inf else float(f"{number:.6g}")
        for number, spread in zip(numbers, spreads, strict=True)
    ]


def to_record(lab: Lab, name: str) -> dict[str, Any] | None:
    if len(lab.pool(name).originals) < FEWEST_SAMPLES:
        return None
    recorded, ends = {}, _ends(lab, name)
    for key, column in received(lab, name).items():
        found = measure(column)
        values = {each: to_precision(getattr(found, each), found.spread) for each in ("mean", "spread")}
        errors = {
            "mean_error": to_precision(found.mean_error, [spread / 10 for spread in found.spread]),
            "spread_error": [round(each, 3) for each in found.spread_error],
        }
        # Where two samples have the same values, as one-hot rows do, a checksum does not tell which it is from.
        order = _digests(ends.get(key, ())) if len(_digests(column)) == len(column) else {}
        recorded[key] = values | errors | {"samples": found.samples} | ({"order": order} if order else {})
    return recorded or None


def changes(before: FieldStatistics, now: FieldStatistics, allowed: float) -> Iterator[tuple[str, int]]:
    """The statistics that have moved by more than chance explains and than is `allowed`, each with its channel."""
    if len(before.mean) != len(now.mean):
        return
    count = min(before.samples, now.samples)
    # A channel that holds nothing but the rounding errors of the others is constant.
    floor = _ROUNDING * max(*map(abs, before.mean), *before.spread)
    for channel, (old, new) in enumerate(zip(before.spread, now.spread, strict=True)):
        error = math.hypot(before.spread_error[channel], now.spread_error[channel])
        if min(old, new) > floor:
            has_moved = abs(math.log(new / old)) > allowed and is_significant(math.log(new / old), error, count)
        else:
            has_moved = max(old, new) > 2 * floor and error < _WELL_KNOWN
        if has_moved:
            yield "spread", channel
        shift = now.mean[channel] - before.mean[channel]
        error = math.hypot(before.mean_error[channel], now.mean_error[channel])
        if abs(shift) > max(allowed * old, floor) and is_significant(shift, error, count):
            yield "mean", channel


def keeps_order(lab: Lab, name: str, columns: Mapping[str, list[Tensor]]) -> dict[str, bool | None]:
    """For each field with recorded checksums, whether its samples keep their order. `None` if too few are left."""
    assert lab.recorded is not None
    recorded = {key: each.order for key, each in lab.recorded.dataset(name).statistics.items() if each.order}
    ends, found = recorded and _ends(lab, name), dict[str, bool | None]()
    for key in (key for key in recorded if key in columns):
        now = _digests([*columns[key], *ends[key]]) if key in ends else {}
        kept = [now[values] == order for values, order in recorded[key].items() if values in now]
        found[key] = kept.count(False) <= kept.count(True) if len(kept) > 1 else None
    return found
