"""The normalizers of a data set."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from noether.errors import did_you_mean
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_normalizer, training_only
from pytest_noether.probes.chains import ChainRecord
from pytest_noether.probes.statistics import Moments, histogram, moments
from pytest_noether.probes.values import brief, gap, tolerance
from pytest_noether.registry import check

FAILING_MEAN, _WARNING_MEAN = 0.5, 0.1
_FAILING_FACTOR, _WARNING_FACTOR = 3.0, 1.4


def _record(lab: Lab, subject: Subject) -> ChainRecord:
    return lab.pool(subject.dataset).chains[subject.key]


def _standardised(lab: Lab, subject: Subject) -> Iterator[tuple[Any, Moments, Tensor]]:
    """Each standardising step, the moments of its output, and which of its channels are meant to be standard."""
    record = _record(lab, subject)
    for position, rows in record.steps.items():
        step: Any = record.chain.transforms[position]
        if step.standardizes:
            measured = lab.once(("moments", subject.name, position), lambda rows=rows: moments(rows))  # type: ignore[misc]
            passes_through = (step.mean.flatten() == 0) & (step.std.flatten() == 1) & measured.is_discrete
            yield step, measured, ~passes_through


def _to_paste(step: Any, measured: Moments) -> list[str]:
    mean, std = step.mean.flatten().double(), step.std.flatten().double()
    raw = {
        "mean": mean + std * measured.mean,
        "std": torch.where(measured.deviation > 0, std * measured.deviation, std),
    }
    shaped = {key: [float(f"{v:.5g}") for v in values.tolist()] for key, values in raw.items()}
    lines = [
        f"{key}: {torch.tensor(v, dtype=torch.float64).reshape(step.mean.shape).tolist()}" for key, v in shaped.items()
    ]
    return [f"measured on {measured.samples} samples, the statistics to use are", *lines]


@check("normalizer", per=each_normalizer, gate=True, real_data=True)
def applied(lab: Lab, subject: Subject) -> str:
    """Each configured normalizer is applied when a sample is read, and only once.

    Typical cause: a getter without `@with_normalizers`; a key that no property has.
    Cannot see: a second normalisation written by hand.
    """
    record, pool = _record(lab, subject), lab.pool(subject.dataset)
    if not record.calls:
        config = lab.config.datasets[subject.dataset]
        is_left_out = subject.key in (config.excluded_properties or ()) or (
            config.included_properties is not None and subject.key not in config.included_properties
        )
        if is_left_out or lab.dataset(subject.dataset).compute_statistics or _is_used_elsewhere(lab, subject):
            return "its property is not read"
        hint = "Decorate its getter with @with_normalizers." if subject.key in pool.columns else None
        raise Violation(
            f"the normalizer {subject.key!r} is never applied", hint=hint or did_you_mean(subject.key, pool.columns)
        )
    if record.repeats:
        hint = "A decorated getter may call another that is decorated too."
        raise Violation(f"the normalizer {subject.key!r} is applied to its own output", hint=hint)
    return f"{record.calls} calls for {len(pool)} samples"


def _is_used_elsewhere(lab: Lab, subject: Subject) -> bool:
    """A split without labels may share the training split's normalizers."""
    training = lab.pool().chains.get(subject.key)
    is_absent = subject.key not in lab.pool(subject.dataset).columns and subject.key in lab.pool().columns
    return is_absent and training is not None and training.calls > 0


@check("normalizer", per=each_normalizer, real_data=True)
def means(lab: Lab, subject: Subject) -> str:
    """After a standardising normalizer each channel's mean is 0. Any other stays within the range that it states.

    Typical cause: statistics of other units, other data or another channel order.
    Cannot see: an offset below half a deviation, which warns; so does any offset outside the training split.
    """
    record, seen = _record(lab, subject), []
    for position, rows in record.steps.items():
        step, values = record.chain.transforms[position], torch.cat(rows)
        lab.figure("histograms", lambda s=step, v=values: _histograms(s, v))  # type: ignore[misc]
        if step.output_range is not None:
            seen.append(_require_range(values, *step.output_range))
    for step, measured, counts in _standardised(lab, subject):
        summary = f"{subject.key!r} has mean {brief(measured.mean)} after its normalizer, not 0"
        if (measured.mean_beyond(FAILING_MEAN) & counts).any() and subject.dataset == lab.training_set:
            raise Violation(
                summary, found=_to_paste(step, measured), hint="The configured statistics do not fit this data."
            )
        if (
            measured.mean_beyond(_WARNING_MEAN if subject.dataset == lab.training_set else FAILING_MEAN) & counts
        ).any():
            warn(f"in {subject.dataset}, {summary}")
        seen.append(f"means {brief(measured.mean)}")
    if not seen:
        raise NotApplicable("the normalizer states neither a mean nor a range")
    return "; ".join(seen)


def _require_range(values: Tensor, low: float, high: float) -> str:
    values = values[values.isfinite()]
    seen, slack = f"[{values.min():.4g}, {values.max():.4g}]", 1e-4 * (high - low)
    if values.min() < low - slack or values.max() > high + slack:
        raise Violation(f"the normalised values span {seen}, outside the normalizer's range [{low:g}, {high:g}]")
    if values.max() - values.min() < 0.02 * (high - low):
        warn(f"the normalised values span only {seen} of the range [{low:g}, {high:g}]")
    return f"values in {seen}"


def _histograms(step: Any, rows: Tensor) -> dict[str, Any]:
    shape = step.mean.shape if step.standardizes else rows.shape[1:]
    return {"before": histogram(step.denormalize(rows.reshape(-1, *shape))), "after": histogram(rows)}


@check("normalizer", per=training_only(each_normalizer), after=["normalizer::means"], real_data=True)
def deviations(lab: Lab, subject: Subject) -> str:
    """After a standardising normalizer each channel's deviation is near 1.

    Typical cause: variances given where deviations are expected.
    Cannot see: an error below a factor of 3, which warns, unless the value is the variance.
    """
    seen = []
    for step, measured, counts in _standardised(lab, subject):
        std, varying = step.std.flatten().double(), counts & ~measured.is_discrete
        is_off = measured.deviation_beyond(_WARNING_FACTOR) & varying
        looks_like_variance = ((std * measured.deviation).square() / std).log().abs() < 0.25
        summary = f"{subject.key!r} has deviation {brief(measured.deviation)} after its normalizer, not 1"
        if is_off.any() and looks_like_variance[varying].all():
            raise Violation(summary, found=_to_paste(step, measured), hint="The configured values are the variances.")
        if (measured.deviation_beyond(_FAILING_FACTOR) & varying).any():
            raise Violation(
                summary, found=_to_paste(step, measured), hint="The configured statistics do not fit this data."
            )
        if is_off.any():
            warn(summary)
        seen.append(f"deviations {brief(measured.deviation)}")
    return "; ".join(seen) or "it does not standardise"


@check("normalizer", per=training_only(each_normalizer), real_data=True)
def inverse(lab: Lab, subject: Subject) -> None:
    """`denormalize` undoes the normalizer, and the normalizer keeps the shape of the data.

    Typical cause: the inverse applies its steps in the wrong order, or with another constant.
    Cannot see: values that the normalizer clips, which no inverse can restore.
    """
    record = _record(lab, subject)
    for raw in (value for value in record.inputs if isinstance(value, Tensor)):
        normal = record.chain(raw.clone())
        if normal.ndim == raw.ndim and normal.numel() > raw.numel() and raw.shape[-1:] == (1,):
            raise Violation(f"the normalizer turns shape {tuple(raw.shape)} into {tuple(normal.shape)}")
        try:
            back = record.chain.inverse(normal.clone())
        except NotImplementedError:
            raise NotApplicable("the normalizer has no inverse") from None
        limit = max(1e-3, tolerance(raw.dtype))
        # A lossy normalizer cannot give the raw value back, but must give one that normalises to the same.
        if gap(raw, back) > limit and gap(normal, record.chain(back.clone())) > limit:
            raise Violation(
                f"denormalising {subject.key!r} does not give the raw values back",
                found=[f"raw        {brief(raw)}", f"round trip {brief(back)}"],
                hint="Predictions in physical units will be wrong. Undo the steps in the opposite order.",
            )


@check("normalizer", per=training_only(each_normalizer), real_data=True)
def same_in_splits(lab: Lab, subject: Subject) -> None:
    """Every evaluation split normalises a field as the training split does.

    Typical cause: statistics measured per split, or copied with a slip.
    Cannot see: normalisation inside a data set's own code, which `dataset::same_scale` compares.
    """
    record = _record(lab, subject)
    for name in filter(lab.outline.is_held_back, lab.config.datasets):
        try:
            chains, pool = lab.dataset(name).normalizers, lab.pool(name)
        except Exception:  # its own checks say why
            continue
        at, hint = (
            lab.dataset_key(name, "dataset_normalizers", subject.key),
            (f"Write `dataset_normalizers: ${{datasets.{subject.dataset}.dataset_normalizers}}`."),
        )
        if subject.key not in chains:
            if subject.key in pool.columns and lab.outline.same_code(name, subject.dataset):
                raise Violation(f"{name} does not normalise {subject.key!r}, and training does", at=at, hint=hint)
            continue
        for raw in (value for value in record.inputs[:1] if isinstance(value, Tensor)):
            ours, theirs = record.chain(raw.clone()), chains[subject.key](raw.clone())
            if gap(ours, theirs) > 5e-3:
                found = [f"{subject.dataset}: {brief(ours)}", f"{name}: {brief(theirs)}"]
                raise Violation(
                    f"{name} normalises {subject.key!r} differently from training", found=found, at=at, hint=hint
                )
