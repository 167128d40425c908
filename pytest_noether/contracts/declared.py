"""Hold the code to the `contract:` section of its config."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from noether_base.errors import ConfigError, KeyPath, did_you_mean
from pytest_noether.analysis.statistics import margin
from pytest_noether.contracts.matching import Mismatch, Shapes, mismatches, names_under
from pytest_noether.contracts.observations import Observation
from pytest_noether.contracts.schema import Entry, shapes_in
from pytest_noether.contracts.shapes import Shape
from pytest_noether.engine.findings import Violation, warn
from pytest_noether.engine.outline import Subject, each_callback
from pytest_noether.lab import Lab
from pytest_noether.recording.values import as_tensor

_LARGE, _NOTABLE = 0.5, 0.2
"""The offsets of a mean that fail and that warn, in standard deviations: Cohen's medium and small effects."""
_ROUNDING = 1e-6
"""Relative to the expected mean: a few units in the last place of a float32."""


def side_by_side(heads: tuple[str, str], rows: Iterable[tuple[str, str, str]]) -> list[str]:
    table = [("", *heads), *rows]
    first, second = (max(len(row[column]) for row in table) for column in (0, 1))
    return [f"{key:{first}}  {expected:{second}}  {actual}" for key, expected, actual in table]


def callback_names(lab: Lab, subject: Subject) -> set[str]:
    """What a contract may call a callback: its test's name, its `id`, its `name` or its class."""
    return {subject.name, *(() if subject.key is None else lab.project.callback_names(subject.key))}


def check_names(lab: Lab) -> None:
    """Refuse what the config's text already shows to be unreal."""
    declared, outline = lab.declared, lab.outline
    for name, dataset in declared.datasets.items():
        at = ("contract", "datasets", name)
        if name not in outline.datasets:
            raise ConfigError(f"there is no dataset {name!r}", at=at, hint=did_you_mean(name, outline.datasets))
        if dataset.batch and not outline.has_batches(name):
            raise ConfigError(f"{name} has no pipeline, and so no batches", at=(*at, "batch"))
    stages = dict.fromkeys(("output", "parameters", "symmetries", "exports", "budget"), "model") | {"losses": "trainer"}
    for key, stage in stages.items():
        if getattr(declared, key) and not outline.has(stage):
            raise ConfigError(f"the contract has `{key}`, and the config has no {stage}", at=("contract", key))
    for name in declared.callbacks:
        known = {each for subject in each_callback(outline) for each in callback_names(lab, subject)}
        if name not in known:
            at = ("contract", "callbacks", name)
            raise ConfigError(f"there is no callback {name!r}", at=at, hint=did_you_mean(name, known))


def require_key(key: str, names: Iterable[str], what: str, at: KeyPath) -> None:
    options = list(names)
    if not names_under(key, options):
        listed = ", ".join(options[:12]) + (f" and {len(options) - 12} more" if len(options) > 12 else "")
        raise ConfigError(f"{what} has no {key!r}\nit has {listed}", at=at, hint=did_you_mean(key, options))


def require_shapes(
    entries: Mapping[str, Entry], observations: Sequence[Observation], of_source: Shapes, what: str, at: KeyPath
) -> None:
    names = dict.fromkeys(name for seen in observations for name in seen.shapes)
    for key in (key for key, entry in entries.items() if not entry.shape.optional):
        require_key(key, names, what, (*at, key))
    if faults := mismatches(shapes_in(entries), observations, of_source):
        rows = [
            (key, _expectation(entries[key].shape, each), str(each.actual or "missing")) for key, each in faults.items()
        ]
        (key, expected, actual), seen = rows[0], next(iter(faults.values())).seen
        raise Violation(
            f"in {what}, {key!r} is {actual}, and the contract expects {expected}",
            found=[*side_by_side(("expected", "actual"), rows), f"seen in {seen.label}"],
            at=(*at, key),
        )


def _expectation(shape: Shape, fault: Mismatch) -> str:
    known = [f"{name} = {fault.sizes[name]}" for name in dict.fromkeys(shape.names) if name in fault.sizes]
    return f"{shape} with {', '.join(known)}" if known else str(shape)


def require_values(entries: Mapping[str, Entry], observations: Sequence[Observation], what: str, at: KeyPath) -> None:
    for key, entry in entries.items():
        if entry.range is None and entry.mean is None:
            continue
        leaves = ((seen, seen.leaves[name]) for seen in observations for name in names_under(key, seen.leaves))
        values = [(seen, as_tensor(leaf)) for seen, leaf in leaves if leaf is not None]
        numbers = [(seen, value) for seen, value in values if value is not None]
        if len(numbers) < len(values):
            raise ConfigError(f"in {what}, {key!r} holds no numbers, so it has no range or mean", at=(*at, key))
        if entry.range is not None:
            _require_range(entry.range, numbers, f"in {what}, {key!r}", (*at, key, "range"))
        if entry.mean is not None:
            _require_mean(entry, [value for _, value in numbers], f"in {what}, {key!r}", (*at, key, "mean"))


def _require_range(
    limits: tuple[float | None, float | None], numbers: list[tuple[Observation, Tensor]], what: str, at: KeyPath
) -> None:
    low, high = -math.inf if limits[0] is None else limits[0], math.inf if limits[1] is None else limits[1]
    for seen, value in numbers:
        # Floats are compared in their own dtype, in which a value of 0.1 does not exceed a limit of 0.1.
        flat = value.flatten() if value.is_floating_point() else value.flatten().double()
        if len(outside := flat[(flat < low) | (flat > high)]):
            raise Violation(
                f"{what} holds {float(outside[0]):.7g}, and the contract expects {low:g} to {high:g}",
                found=[f"{len(outside)} of {len(flat)} values lie outside, in {seen.label}"],
                at=at,
            )


def _require_mean(entry: Entry, values: list[Tensor], what: str, at: KeyPath) -> None:
    expected = torch.tensor(entry.mean, dtype=torch.float64).reshape(-1)
    if len(expected) != 1 and any(value.shape[-1:] != expected.shape for value in values):
        raise ConfigError(f"{what} does not have {len(expected)} channels on its last axis", at=at)
    tables = (value.double().reshape(-1, len(expected)) for value in values if value.numel())
    moments = [torch.stack([table.nanmean(0), table.square().nanmean(0)]) for table in tables]
    if not moments:
        return
    means, squares = torch.stack(moments, dim=1)
    mean = means.nanmean(0)
    std = (squares.nanmean(0) - mean.square()).clamp(min=0).sqrt()
    # Samples are the independent draws: the values within one are often correlated.
    error = ((means - mean).square().nanmean(0) / (len(means) - 1)).sqrt() if len(means) > 1 else std
    offset = (mean - expected).abs()
    is_significant = offset > margin(error) + _ROUNDING * expected.abs()
    found, wanted = (", ".join(f"{number:.3g}" for number in each.tolist()) for each in (mean, expected))
    summary = f"{what} has a mean of {found}, and the contract expects {wanted}"
    if (is_significant & (offset > (entry.tolerance or _LARGE * std))).any():
        raise Violation(summary, at=at, hint="If the field is normalised, measure its statistics again.")
    if entry.tolerance is None and (is_significant & (offset > _NOTABLE * std)).any():
        warn(summary)


def require_budget(lab: Lab, key: str, found: int, what: str, show: Callable[[int], str] = "{:,}".format) -> str:
    limit = getattr(lab.declared.budget, key)
    summary = f"{what.format(show(found))}, and the budget is {show(limit)}"
    if found > limit:
        raise Violation(summary, at=("contract", "budget", key), names=[f"at {show(found)}"])
    return summary
