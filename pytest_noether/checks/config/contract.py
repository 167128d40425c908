"""The recorded file as a whole: that it can be read, and writing it."""

import contextlib
import copy
from pathlib import Path
from typing import Any

from noether_base.diagnosis import short_path
from noether_base.errors import KeyPath, dotted
from noether_base.redaction import redacted_data, with_references, with_values
from pytest_noether.analysis.gradients import gradient_trial
from pytest_noether.contracts import behaviour, data_code
from pytest_noether.contracts import recorded as files
from pytest_noether.contracts.schema import Recorded, validated
from pytest_noether.contracts.sections import NOTHING, held_to_contract, put, reference
from pytest_noether.contracts.stand_in import NeedsRealData
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.outline import Outline, each_callback, each_normalizer
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab


@check("config", when=lambda outline: outline.is_recorded)
def recorded(lab: Lab) -> str:
    """The recorded contract has a known format, and the config still has all that it speaks of.

    Typical cause: a merge conflict; a file from a newer release; a dataset or a callback that was removed.
    Cannot see: a recorded file whose config is gone.
    """
    path = lab.outline.recorded_path
    assert path is not None
    if lab.recorded is None and not lab.stands_in:
        return f"it is {'of a known format' if files.read_unless_damaged(path) else 'damaged'}, and is being replaced"
    assert lab.stored is not None
    gone = [(dotted(at), "present", NOTHING) for at in _gone(lab.stored, lab.outline) if not lab.is_recording]
    return held_to_contract(lab, f"the sections of format version {lab.stored.version}", gone)


@check("config", when=lambda outline: outline.is_recorded and outline.may_stand_in, after=["config::recorded"])
def data_unchanged(lab: Lab) -> str:
    """Where batches stand in for the data, its sections and their code are those with which it was last checked.

    Typical cause: an edit to a dataset, a transform or a collate function that no run with the data has recorded.
    Cannot see: the data's files, installed packages, and code that a constructor picks at random. It only warns.
    """
    if not lab.stands_in:
        raise NotApplicable("the data is here, so its own stages check it")
    if lab.stored is None or (digests := lab.stored.digests) is None:
        raise Undecided("the contract has no digest of the data's code, which --noether-record adds where the data is")
    if changed := data_code.changed(lab, digests.sections, digests.code):
        listed = ", ".join(changed[:6]) + (f" and {len(changed) - 6} more" if len(changed) > 6 else "")
        warn(f"the data stages are stale and unchecked: {listed} changed. Run --noether-record where the data is")
        raise Undecided("the data stages are stale: their sections or their code changed since they were recorded")
    return f"{len(digests.sections)} sections, and {sum(map(len, digests.code.values()))} names of the project's code"


def _gone(before: Recorded, outline: Outline) -> list[KeyPath]:
    """The recorded parts that the config no longer has."""
    callbacks = {subject.name for subject in each_callback(outline)}
    callbacks |= {"validation_step"} if outline.may_train_itself else set()  # it goes with its split, which is named
    gone: list[KeyPath] = [("datasets", name) for name in before.datasets if name not in outline.datasets]
    batched = [name for name, dataset in before.datasets.items() if dataset.batch and name in outline.datasets]
    gone += [("datasets", name, "batch") for name in batched if not outline.has_batches(name)]
    gone += [("callbacks", name) for name in before.callbacks if name not in callbacks]
    gone += [("output",)] if before.output and not outline.has_model else []
    gone += [("losses",)] if before.losses and not outline.has("trainer") else []
    return gone


@check("config", when=lambda outline: outline.is_to_be_recorded, concludes=True)
def record(lab: Lab) -> str:
    """With `--noether-record`, the contract is written beside the config, once no other check of it fails.

    Typical cause: a folder that cannot be written to.
    Cannot see: the parts of a config whose checks are skipped, which stay as they were recorded.
    """
    path = lab.outline.recorded_path
    assert path is not None
    unmet = next((each.reason for each in lab.results.values() if each.unmet), None)
    if unmet and not (lab.stands_in and lab.draft):
        warn(f"config::record did not run: it {unmet}")
        raise Undecided(unmet)
    if "stand_in" in lab.draft and "losses" in lab.draft and (fault := _stand_in_fault(lab)):
        lab.draft["stand_in"] = {name: {"unavailable": fault} for name in lab.draft["stand_in"]}
    if "stand_in" in lab.draft and not lab.outline.is_script:
        lab.draft["digests"] = data_code.to_record(lab)
    before = files.read_unless_damaged(path) if path.exists() else None
    observed = {key: value for key, value in lab.draft.items() if key != "behaviour"}
    public = lab.document.dump()

    def shown(sections: dict[str, Any]) -> dict[str, Any]:
        """A name may come from the environment."""
        return redacted_data(sections, lambda text: with_references(text, public)) if "oc.env" in public else sections

    sections = shown(observed)
    if before is not None:
        sections = _with_unobserved(sections, before, path, lab.outline)
    contract = validated(Recorded, {**redacted_data(sections, with_values), "version": files.VERSION})
    if fingerprints := _fingerprints(lab, contract, before):
        sections["behaviour"] = shown(fingerprints)
    return f"{short_path(path)} is {'written' if lab.write_side_file(path, files.text_of(sections)) else 'unchanged'}"


def _fingerprints(lab: Lab, contract: Recorded, before: Recorded | None) -> dict[str, Any]:
    """Those of checks that were skipped stay, as long as the batch that they are for does."""
    parts, name = list(lab.draft.get("behaviour", ())), lab.training_set
    found = behaviour.record(lab, parts, contract, before) if parts else {}
    batches = [(each.stand_in.get(name), each.dataset(name).batch) for each in (before or contract, contract)]
    if before is None or batches[0] != batches[1]:
        return found
    wanted = {"outputs": contract.output, "losses": contract.losses}
    return {part: old.model_dump(exclude_unset=True) for part, old in before.behaviour.items() if wanted[part]} | found


def _with_unobserved(observed: dict[str, Any], before: Recorded, path: Path, outline: Outline) -> dict[str, Any]:
    """The observed sections, and those of the old file whose checks were skipped."""
    old, gone, merged = files.as_written(path), _gone(before, outline), copy.deepcopy(observed)

    def keep(witness: KeyPath, *parts: KeyPath) -> None:
        """A check that ran has noted its `witness`. The other parts go with that."""
        if _at(observed, witness) is None and not any(witness[: len(each)] == each for each in gone):
            for at in (witness, *parts):
                if (value := _at(old, at)) is not None:
                    put(merged, at, value)

    keep(("output",), ("parameters",))
    keep(("losses",))
    keep(("digests",))
    for name in old.get("datasets", {}):
        keep(("datasets", name, "sample"), ("datasets", name, "length"))
        keep(("datasets", name, "batch"), ("stand_in", name))
        keep(("datasets", name, "statistics"))
        for subject in (each for each in each_normalizer(outline) if each.dataset == name):
            keep(("datasets", name, "normalizers", subject.key))
    for name in old.get("callbacks", {}):
        keep(("callbacks", name))
    return merged


def _at(sections: Any, at: KeyPath) -> Any:
    for key in at:
        sections = (sections or {}).get(key)
    return sections


def _stand_in_fault(lab: Lab) -> str | None:
    """Why generated batches will not do. The code works now, so a failure on them would later be a false alarm."""
    if lab.outline.is_script:
        return None
    draft = validated(Recorded, {"version": files.VERSION, **lab.draft})
    with contextlib.closing(reference(lab).standing_in(draft)) as generated:
        try:
            with probing("generated batches"):
                trial = gradient_trial(generated)
        except NeedsRealData:
            return None  # it will say so itself
        except (Undecided, NotApplicable, Violation) as error:
            return f"generated batches make the training step raise {type(error.__cause__ or error).__name__}"
    return "generated batches give no finite loss or gradient" if trial.bad_losses or trial.bad_gradients else None
