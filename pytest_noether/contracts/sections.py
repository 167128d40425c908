"""One part of a contract, such as a dataset's samples: declared, recorded, and being recorded.

Recordings are made with seed 0 and the default pool. A run with another seed or pool may see what they did not, so
a difference counts as drift only if it also shows under those conditions.
"""

import operator
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from noether_base.diagnosis import short_path
from noether_base.errors import KeyPath
from pytest_noether.contracts import declared, observations
from pytest_noether.contracts.inference import infer
from pytest_noether.contracts.matching import mismatches, names_under, unexpected
from pytest_noether.contracts.observations import Observation
from pytest_noether.contracts.recorded import natural
from pytest_noether.contracts.schema import Contract, shapes_in
from pytest_noether.contracts.shapes import Shape
from pytest_noether.engine.findings import Drift
from pytest_noether.engine.outline import Subjects
from pytest_noether.lab import Lab
from pytest_noether.recording.values import brief

Row = tuple[str, str, str]
"""A key, what is recorded for it, and what it is now."""
NOTHING = "-"
_STAGES = ("dataset", "pipeline", "model", "trainer", "callback")


def with_contract(subjects: Subjects, *keys: str) -> Subjects:
    """The splits for which one of these keys is declared or recorded."""
    return lambda outline: (
        subject
        for subject in subjects(outline)
        if any(outline.has_contract("datasets", subject.dataset, key) for key in keys)
    )


def earlier_contracts(stage: str) -> list[str]:
    """The checks whose drift flows on into this stage."""
    return ["config::recorded", *(f"{each}::contract" for each in _STAGES[: _STAGES.index(stage)])]


def reference(lab: Lab) -> Lab:
    """The lab that recordings are made with."""
    if lab.seed == 0 and lab.settings.samples is None:
        return lab
    settings = replace(lab.settings, samples=None)
    return lab.once("reference", lambda: lab.variant(lab.document.with_overrides({"seed": 0}), settings))


def put(section: dict[str, Any], at: KeyPath, value: Any) -> None:
    """Set a nested value, as of `lab.draft`, which `config::record` writes."""
    for key in at[:-1]:
        section = section.setdefault(str(key), {})
    section[str(at[-1])] = value


def record(lab: Lab, at: KeyPath, observe: Callable[[Lab], Any]) -> None:
    """If this run records, note what is observed, unless that is `None`."""
    if lab.is_recording and (value := observe(reference(lab))) is not None:
        put(lab.draft, at, value)


def value_drift(
    lab: Lab, at: KeyPath, observe: Callable[[Lab], Any], is_alike: Callable[[Any, Any], bool] = operator.eq
) -> list[Row]:
    """Record a length or a list of names, or return how it differs from the recorded one. A declared one overrides."""
    record(lab, at, observe)
    if lab.recorded is None or lab.declared.part(at) is not None:
        return []
    before = lab.recorded.part(at)
    if is_alike(before, observe(lab)) or is_alike(before, now := observe(reference(lab))):
        return []
    texts = [", ".join(each) if isinstance(each, list) else each for each in (before, now)]
    return [(str(at[-1]), str(texts[0] or NOTHING), str(texts[1] or NOTHING))]


def batch_shapes(lab: Lab, name: str) -> dict[str, Shape]:
    if lab.stands_in and lab.stored is not None:
        return shapes_in(lab.stored.dataset(name).batch)
    return lab.once(("batch shapes", name), lambda: infer(observations.batches(lab, name), {}))


def drift(lab: Lab, change: str, found: Sequence[str], consequence: str = "") -> Drift:
    """The failure for a difference from the recorded contract, with the command that accepts it."""
    assert lab.outline.recorded_path is not None
    flags = [flag for flag in lab.settings.rerun_flags() if flag.startswith(("--noether-set", "--noether-dev"))]
    flags += ["--noether-stand-in"] if lab.stands_in else []
    command = shlex.join(["pytest", short_path(lab.document.path or ""), "--noether-record", *flags])
    hint = f"{consequence}If the change is meant, run: {command}"
    return Drift(f"drift from {lab.outline.recorded_path.name}: {change}", found=found, hint=hint)


def listed(numbers: Sequence[float]) -> str:
    return brief(torch.tensor(numbers, dtype=torch.float64).squeeze(0))


def held_to_contract(lab: Lab, what: str, rows: Sequence[Row], consequence: str = "") -> str:
    """What a contract check saw. It fails if there are rows of drift."""
    if not rows:
        return f"{what}, {'to be recorded' if lab.is_recording else 'as recorded' if lab.recorded else 'as declared'}"
    key, before, now = rows[0]
    change = "is new" if before == NOTHING else "is gone" if now == NOTHING else f"was {before} and is {now}"
    more = f", and {len(rows) - 1} more" if len(rows) > 1 else ""
    raise drift(lab, f"{key} {change}{more}", declared.side_by_side(("recorded", "now"), rows), consequence)


@dataclass(frozen=True)
class Section:
    """Keys with their shapes."""

    what: str
    at: KeyPath
    """Its place in a recorded file."""
    observe: Callable[[Lab], list[Observation]]
    source: str | None = None
    """The dataset whose batches it is computed from."""
    declared_at: KeyPath | None = None
    """Its place under `contract:`, if that is another."""

    def check(self, lab: Lab) -> list[Row]:
        """Hold the code to what is declared, and return how it differs from what is recorded."""
        at = ("contract", *(self.declared_at or self.at))
        own = lab.declared.entries(at[1:])
        record(lab, self.at, lambda each: {key: str(shape) for key, shape in self._to_record(each).items()})
        if own:
            seen = self.observe(lab)
            declared.require_shapes(own, seen, self._source_shapes(lab.declared), self.what, at)
            if not lab.stands_in:
                declared.require_values(own, seen, self.what, at)
        if lab.recorded is None or not self._drifted(lab, lab.recorded):
            return []
        return self._drift(reference(lab), lab.recorded)

    def _source_shapes(self, contract: Contract) -> dict[str, Shape]:
        return {} if self.source is None else shapes_in(contract.dataset(self.source).batch)

    def _to_record(self, lab: Lab) -> dict[str, Shape]:
        """Generated batches vary less than real ones, so with them an entry stays as long as it fits."""
        now = self._inferred(lab)
        if not lab.stands_in or lab.stored is None:
            return now
        before = shapes_in(lab.stored.entries(self.at))
        unfit = mismatches(before, self.observe(lab), self._source_shapes(lab.stored))
        return now | {key: shape for key, shape in before.items() if key not in unfit}

    def _inferred(self, lab: Lab) -> dict[str, Shape]:
        if self.source is None:
            return infer(self.observe(lab), {})
        shapes = infer(self.observe(lab), batch_shapes(lab, self.source))
        if lab.project.is_full_precision:
            return shapes
        # Which results autocast leaves in float32 depends on the device.
        return {key: replace(each, kind="float") if "float" in each.kind else each for key, each in shapes.items()}

    def _drifted(self, lab: Lab, recorded: Contract) -> set[str]:
        """The recorded keys that no longer fit, and the leaves that are new. A declared key overrides both."""
        seen, own = self.observe(lab), lab.declared.entries(self.declared_at or self.at)
        expected = {key: shape for key, shape in shapes_in(recorded.entries(self.at)).items() if key not in own}
        return {*mismatches(expected, seen, self._source_shapes(recorded)), *unexpected([*expected, *own], seen)}

    def _drift(self, lab: Lab, recorded: Contract) -> list[Row]:
        drifted = self._drifted(lab, recorded)
        before, now = shapes_in(recorded.entries(self.at)), self._inferred(lab) if drifted else {}
        keys = [key for key in {**before, **now} if key in drifted or names_under(key, drifted)]
        return [
            (f"{self.at[-1]}.{key}", str(before.get(key, NOTHING)), str(now.get(key, NOTHING)))
            for key in sorted(keys, key=natural)
        ]
