"""That data reaches the model on a fitting scale, and on the same one in every split."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pytest_noether.analysis import arrivals
from pytest_noether.analysis.evaluation_loaders import on_every_loader
from pytest_noether.analysis.evaluations import evaluations
from pytest_noether.analysis.roles import roles_of
from pytest_noether.analysis.standardising import standardisations
from pytest_noether.analysis.statistics import RICH, correlation, is_significant, some_values
from pytest_noether.checks.normalizer.statistics import require_fit
from pytest_noether.engine.findings import NotApplicable, Violation, warn
from pytest_noether.engine.outline import Subject, beside_training, each_dataset, training_only
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.samples import Pool

_NOTABLE, _LARGE = 2.5, 4.0
"""Sizes of a `_Difference`. Leaving out the mildest usual standardisation, that of MNIST, gives 4.6."""
_OTHER_UNITS = 8.0
"""A factor or a shift that no other site or season gives."""
_FEWEST_IDS = 8
"""Fewer labels may all differ by chance."""
_USUAL_RANGE, _USUAL_SHARE = (0.02, 0.98), 1 / 3
"""A missing scaling changes every sample. If this share is in the range of training, the rest are outliers."""


@check("dataset", per=training_only(each_dataset), after=["normalizer::applied"], real_data=True)
def standardised(lab: Lab, subject: Subject) -> str:
    """Where a dataset's own code or its pipeline computes `(x - mean) / std`, these constants fit the data.

    A field that has a normalizer is left to `normalizer::means`.

    Typical cause: the variance in place of the standard deviation; the two swapped; dividing by 255 twice, or never.
    Cannot see: NumPy arithmetic, and handwritten constants that are merely off, since they may map to a range.
    """
    name = subject.dataset
    steps = [step for step in standardisations(lab, name) if step.name not in lab.split(name).normalizers]
    if not steps:
        raise NotApplicable("nothing but a normalizer computes (x - mean) / std with torch")
    for step in steps:
        require_fit(step)
    return "; ".join(map(str, steps))


class _Scale:
    """The level and the spread of each sample of a field, in the order of their indices."""

    def __init__(self, column: Sequence[Tensor]) -> None:
        drawn = (some_values(value, arrivals.VALUES_PER_SAMPLE).astype(float) for value in column)
        parts = [finite for part in drawn if len(finite := part[np.isfinite(part)])]
        values = np.concatenate([np.empty(0), *parts])
        self.is_measured = len(values) >= RICH and len(np.unique(values)) > 2
        if not self.is_measured:
            return
        self.mean, self.std = float(values.mean()), float(values.std())
        self.levels = np.array([part.mean() for part in parts])
        spreads = np.array([np.ptp(part) and part.std() for part in parts])
        self.is_scalar = not np.median(spreads)
        self.spreads = np.abs(self.levels - np.median(self.levels)) if self.is_scalar else spreads
        successive = max(correlation(*map(torch.from_numpy, (self.levels[1:], self.levels[:-1]))), 0)
        self.independent = (1 - successive) / (1 + successive)
        """The share of its samples that count, since those of a drifting series repeat each other."""


@dataclass(frozen=True)
class _Difference:
    """The significant part of how two scales differ."""

    factor: float
    shift: float
    """In standard deviations of the training data."""
    is_narrower: bool

    @property
    def size(self) -> float:
        """1 for equal scales. It is the same whichever of the two splits lacks a standardisation."""
        return self.factor * (1 + self.shift * (self.factor if self.is_narrower else 1))


def _significant_gap(ours: NDArray[Any], theirs: NDArray[Any], shares: tuple[float, float]) -> float:
    if not (len(ours) and len(theirs)):
        return 0.0
    counts = [max(len(values) * share, 1) for values, share in zip((ours, theirs), shares, strict=True)]
    # Were both on one scale, evaluation samples would scatter no less than training samples do.
    error = math.sqrt(ours.var() / counts[0] + max(ours.var(), theirs.var()) / counts[1])
    gap = float(theirs.mean() - ours.mean())
    return gap if is_significant(gap, error, len(ours) + len(theirs) - 1) else 0.0


def _difference(train: _Scale, held: _Scale, *, allow_drift: bool) -> _Difference:
    shares = (train.independent, held.independent) if allow_drift else (1.0, 1.0)
    ours, theirs = (np.log(scale.spreads[scale.spreads > 0]) for scale in (train, held))
    spread = _significant_gap(ours, theirs, shares)
    level = _significant_gap(train.levels, held.levels, shares)
    return _Difference(math.exp(abs(spread)), abs(level) / train.std, spread < 0)


def _has_usual_samples(train: _Scale, held: _Scale) -> bool:
    """Whether many evaluation samples have the level and the spread of training samples."""
    is_usual = np.ones(len(held.levels), dtype=bool)
    for ours, theirs in ((train.levels, held.levels), (train.spreads, held.spreads)):
        low, high = np.quantile(ours, _USUAL_RANGE)
        is_usual &= (low <= theirs) & (theirs <= high)
    return bool(is_usual.mean() > _USUAL_SHARE)


def _are_ids(pool: Pool, name: str) -> bool:
    """Whether each sample has an integer of its own, as a split without labels may have in their place."""
    return not pool.columns[name][0].is_floating_point() and len(set(pool.digests[name])) == len(pool) >= _FEWEST_IDS


def _scales(lab: Lab, name: str, *, collated: bool) -> dict[str, tuple[_Scale, _Scale]]:
    """Those of the measured fields that a split shares with training, with the training split's first."""
    train, held = lab.pool(), lab.pool(name)
    ids = {key for key in held.scalars if _are_ids(held, key)}
    ours, theirs = (arrivals.columns(lab, pool.name, collated=collated) for pool in (train, held))
    shared = (key for key in ours if key in theirs and key not in ids)
    # One tuple may start with an index, and the other with an image.
    shared = (key for key in shared if (ours[key][0].numel() == 1) == (theirs[key][0].numel() == 1))
    floats = (key for key in shared if ours[key][0].is_floating_point() or theirs[key][0].is_floating_point())
    pairs = {key: (_Scale(ours[key]), _Scale(theirs[key])) for key in floats}
    return {key: pair for key, pair in pairs.items() if pair[0].is_measured and pair[1].is_measured}


def _is_unscaled(lab: Lab, key: str, names: Collection[str], train: _Scale, held: _Scale) -> bool:
    """Whether neither drift nor outliers nor a task of extrapolation explain how two scales differ."""
    found = _difference(train, held, allow_drift=True)
    if found.size < _LARGE or _has_usual_samples(train, held):
        return False
    if max(found.factor, found.shift) > _OTHER_UNITS:
        return True
    # Targets and single parameters may extrapolate on purpose.
    return not (train.is_scalar or key in roles_of(lab, names).targets)


@check(
    "dataset",
    per=beside_training(each_dataset),
    after=[
        "dataset::fill_values",
        "pipeline::not_augmented",
        "dataset::standardised",
        "normalizer::applied",
        "normalizer::means",
        "normalizer::same_in_splits",
    ],
    real_data=True,
)
@on_every_loader
def same_scale(lab: Lab, subject: Subject) -> str:
    """Evaluation data reaches the model on the scale of the training data.

    Typical cause: only the training transform or the training pipeline divides by 255 or normalises.
    Cannot see: a difference in one channel of many. A moderate shift, a drift in time and outliers only warn.
    """
    name = subject.dataset
    collated = all(arrivals.collator(lab, split) for split in (lab.training_set, name))
    found = _scales(lab, name, collated=collated)
    if not found:
        raise NotApplicable("the splits share no field of measurements")
    for key, (train, held) in found.items():
        summary = (
            f"{key!r} has mean {held.mean:.3g} and standard deviation {held.std:.3g} in {name}, "
            f"but {train.mean:.3g} and {train.std:.3g} in the training set"
        )
        if _is_unscaled(lab, key, names := found.keys() | lab.pool().leaves[0], train, held):
            if _decodes_outputs(lab) and key not in roles_of(lab, names).inputs:
                continue
            as_read = _scales(lab, name, collated=False).values()
            if any(_difference(*pair, allow_drift=True).size > _NOTABLE for pair in as_read):
                raise Violation(summary, hint="The datasets differ: one may miss a scaling or a normalisation.")
            hint = "The datasets agree, so one of the two pipelines may miss a scaling or a normalisation."
            raise Violation(summary, at=lab.outline.dataset_key(name, "pipeline"), hint=hint)
        if _difference(train, held, allow_drift=False).size > _NOTABLE:
            warn(summary)
    return f"the scales of {', '.join(found)} in {'batches' if collated else 'samples'}"


def _decodes_outputs(lab: Lab) -> bool:
    """Whether a script's evaluations may bring the outputs back to the units of raw targets, in torch or outside."""
    scored = [each for made in evaluations(lab.script.record) for each in made.forwards] if lab.script else []
    return bool(scored) and all(each.is_rescaled or not each.scores for each in scored)


def difference_in_scale(
    lab: Lab, key: str, names: Collection[str], ours: Sequence[Tensor], theirs: Sequence[Tensor]
) -> str | None:
    """How a field's samples in training and in validation differ, if only a missing scaling explains it."""
    if not (ours[0].is_floating_point() or theirs[0].is_floating_point()):
        return None
    train, held = _Scale(ours), _Scale(theirs)
    if not (train.is_measured and held.is_measured and _is_unscaled(lab, key, names, train, held)):
        return None
    return (
        f"has mean {held.mean:.3g} and standard deviation {held.std:.3g} in validation, "
        f"but {train.mean:.3g} and {train.std:.3g} in training"
    )
