"""Record the fingerprints of a model's outputs and losses, and hold later code to them."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from noether_base.seeding import seeded
from pytest_noether.contracts import fingerprints
from pytest_noether.contracts.fingerprints import Fingerprint, Fingerprints, distance
from pytest_noether.contracts.generation import Generator
from pytest_noether.contracts.schema import Behaviour, Recorded, shapes_in
from pytest_noether.contracts.sections import drift, earlier_contracts, put
from pytest_noether.contracts.stand_in import NeedsRealData
from pytest_noether.devices.switch import using
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.lab import Lab
from pytest_noether.project import Trainable
from pytest_noether.recording import passes
from pytest_noether.recording.snapshot import Snapshot
from pytest_noether.recording.values import changed, numeric, tolerance

AFTER = [*earlier_contracts("model"), "pipeline::meaning", "normalizer::contract", "model", "trainer"]
"""The checks and stages whose cause of failure may also move a fingerprint."""
_OBSERVERS: dict[str, Callable[[Trainable, Any], Fingerprints]] = {
    "outputs": fingerprints.of_outputs,
    "losses": fingerprints.of_losses,
}
_SAMPLES, _GAINS = 4, (2.0, 0.1)
"""The first gain carries a signal through many layers. The second is for a model that overflows or turns chaotic."""
_JITTER, _SAFETY, _LOOSEST = 1e-6, 10, 0.1
"""The tolerance is so many times what weights that are off by ten roundings do. A wider one would pass anything."""
_TIGHT = 1e-3
"""With a wider tolerance, the other gain is tried too."""
_NOT_FINITE, _UNSTEADY = "it is not finite with made-up weights", "rounding alone moves it too far"
_DIGITS = 6


def _transforms_batches(lab: Lab) -> bool:
    with contextlib.suppress(NotApplicable, Undecided), probing("the transfer hooks"), lab.restored() as model:
        return bool(changed(numeric(lab.batch()), numeric(model.received(lab.batch(), is_training=True))))
    return False


def _portable(lab: Lab, contract: Recorded) -> Lab:
    """On the CPU, and without a data module's transfer hooks, which a run without the data could not apply."""
    if lab.requirements.rules_out_the_cpu:
        raise Undecided("the config requires CUDA, and only the CPU gives the same numbers everywhere")
    if lab.device.type != "cpu" and lab.outline.is_script:
        raise Undecided("the script has built its model on a GPU, and only the CPU gives the same numbers everywhere")
    if lab.device.type != "cpu":
        lab = lab.once("on the cpu", partial(lab.variant, lab.document, replace(lab.settings, device="cpu")))
    if lab.outline.has_datamodule and not lab.stands_in and _transforms_batches(lab):
        return lab.once("without hooks", partial(lab.standing_in, contract))
    return lab


def _batch(contract: Recorded, name: str, samples: int) -> Any:
    if (recipe := contract.stand_in.get(name)) is None or recipe.unavailable:
        raise Undecided(f"no batch can be made up: {recipe.unavailable if recipe else 'its layout is not recorded'}")
    generator = Generator(shapes_in(contract.dataset(name).batch), recipe, seed=0)
    with probing("a made-up batch"):
        return generator.collate([generator.sample(index) for index in range(samples)])


def _observe(model: Trainable, part: str, batch: Any, gain: float, jitter: float = 0.0) -> Fingerprints:
    with using(model.device), probing("made-up weights on a made-up batch"):
        weights = fingerprints.made_up_weights(model, gain)
        with passes.swapped(weights), seeded(0), passes.shaken(weights if jitter else (), jitter):
            return _OBSERVERS[part](model, batch)


def _observe_shared(lab: Lab, part: str, batch: Any, gain: float, jitter: float = 0.0) -> Fingerprints:
    with lab.restored() as model:
        return _observe(model, part, batch, gain, jitter)


@contextlib.contextmanager
def _another_build(lab: Lab, contract: Recorded) -> Iterator[Trainable]:
    """From other random numbers and, where it can do without, not from the real data. A script has one build only."""
    if lab.outline.is_script:
        with lab.restored() as model:
            yield model
        return
    with contextlib.closing(lab.standing_in(contract)) as generated:
        try:
            with probing("a build without the data"):
                other = generated.fresh_model(variant=1)
        except (Undecided, NotApplicable, Violation):
            other = lab.fresh_model(variant=1)
        yield other


def _rounded(numbers: Fingerprint) -> Fingerprint:
    return [float(f"{each:.{_DIGITS}g}") for each in numbers]


def _attempt(lab: Lab, other: Trainable, part: str, contract: Recorded, samples: int, gain: float) -> dict[str, Any]:
    """A `Behaviour` as plain values, with only what is seen to repeat."""
    batch, before = _batch(contract, lab.training_set, samples), Snapshot(other)
    usual, jittered = (_observe_shared(lab, part, batch, gain, jitter) for jitter in (0, _JITTER))
    try:
        rebuilt = _observe(other, part, batch, gain)
    except NeedsRealData:
        rebuilt = usual
    finally:
        before.restore()
    limit = max(map(tolerance, {torch.float32, *(each.dtype for each in other.module.parameters())}))
    kept, left_out = {}, usual.left_out
    for name, numbers in usual.values.items():
        noise, apart = (distance(numbers, each.values.get(name, [math.nan])) for each in (jittered, rebuilt))
        if not all(map(math.isfinite, numbers)):
            left_out[name] = _NOT_FINITE
        elif _SAFETY * noise > _LOOSEST:
            left_out[name] = _UNSTEADY
        elif apart > max(limit, _SAFETY * noise):
            left_out[name] = "it depends on the data, or on random numbers from when the model was built"
        else:
            kept[name], limit = _rounded(numbers), max(limit, 10 ** math.ceil(math.log10(_SAFETY * noise or 1e-30)))
    modules = {name: _rounded(numbers[:2]) for name, numbers in usual.modules.items() if math.isfinite(numbers[0])}
    found = {"samples": samples, "gain": gain, "tolerance": limit, "values": kept, "modules": kept and modules}
    found["left_out"] = left_out
    return {key: value for key, value in found.items() if value}


def _record_part(lab: Lab, other: Trainable, part: str, contract: Recorded) -> dict[str, Any]:
    attempts, reasons = [], []
    for samples in dict.fromkeys([_SAMPLES, lab.batch_size] if lab.project.has_samples else [1]):
        for gain in _GAINS:
            try:
                attempts.append(_attempt(lab, other, part, contract, samples, gain))
            except (Undecided, NotApplicable, Violation) as error:
                # The text of an exception may hold a path of this machine.
                cause = error.__cause__
                reasons.append(f"made-up weights and batches raise {type(cause).__name__}" if cause else str(error))
                continue
            is_steady = not {_NOT_FINITE, _UNSTEADY} & {*attempts[-1].get("left_out", {}).values()}
            if is_steady and attempts[-1]["tolerance"] <= _TIGHT:
                break
        if attempts:
            return max(attempts, key=lambda each: (len(each.get("values", ())), -each["tolerance"]))
    return {"left_out": {"*": reasons[0]}}


def record(lab: Lab, parts: Sequence[str], contract: Recorded, before: Recorded | None) -> dict[str, Any]:
    """The section `behaviour` of a contract. A part that still holds stays as it is, to its last digit."""
    section: dict[str, Any] = {}
    kept: dict[str, Any] = {}
    try:
        _batch(contract, lab.training_set, 1)
        if before and not lab.requirements.rules_out_the_cpu:  # a later run on the CPU tells whether they still hold
            kept = {part: old.model_dump(exclude_unset=True) for part, old in before.behaviour.items()}
        lab = _portable(lab, contract)
    except Undecided as error:
        return {part: kept.get(part) or {"left_out": {"*": str(error)}} for part in parts}
    with _another_build(lab, contract) as other:
        for part in parts:
            new, old = _record_part(lab, other, part, contract), before and before.behaviour.get(part)
            holds = old and _is_alike(old, Behaviour.model_validate(new))
            section[part] = old.model_dump(exclude_unset=True) if old and holds else new
    return section


def _moved(before: Mapping[str, Fingerprint], now: Mapping[str, Fingerprint], limit: float) -> dict[str, float]:
    """In the order of `now`."""
    sizes = {name: distance(before[name], now[name][: len(before[name])]) for name in now if name in before}
    return {name: size for name, size in sizes.items() if size > limit}


def _is_alike(old: Behaviour, new: Behaviour) -> bool:
    pairs = [(old.values, new.values), (old.modules, new.modules)]
    is_same_probe = (old.samples, old.gain, old.left_out) == (new.samples, new.gain, new.left_out)
    return is_same_probe and all(a.keys() == b.keys() and not _moved(a, b, old.tolerance) for a, b in pairs)


def _first_moved_module(lab: Lab, contract: Recorded) -> list[str]:
    """Modules only tell where a change is. A refactor may move their outputs, and leave the model's as they are."""
    if (before := contract.behaviour.get("outputs")) is None or not before.modules:
        return []
    now = _observe_shared(lab, "outputs", _batch(contract, lab.training_set, before.samples), before.gain).modules
    if (first := next(iter(_moved(before.modules, now, before.tolerance)), None)) is None:
        return ["no layer's output has moved in eval mode, so look at the code after the last layer"]
    names = [name for name in now if name in before.modules]
    last = f"after {names[names.index(first) - 1]}" if names[0] != first else "before it"
    kind = type(lab.shared_model().module.get_submodule(first)).__name__
    return [f"the first module whose output moved is {first} ({kind})", f"look at it, and at the code that runs {last}"]


def check(lab: Lab, part: str) -> str:
    """Compare `outputs` or `losses` with the recorded ones. A recording run only notes that the part is wanted."""
    lab.require_full_depth()
    if lab.is_recording:
        put(lab.draft, ("behaviour", part), {})
        return f"the {part}, to be recorded"
    contract = lab.recorded
    assert contract is not None
    if (before := contract.behaviour.get(part)) is None:
        raise NotApplicable("the contract holds no fingerprint, which --noether-record adds")
    left_out = "; ".join(why if name == "*" else f"{name}: {why}" for name, why in before.left_out.items())
    if not before.values:
        raise Undecided(f"the contract leaves out the {part}: {left_out or 'they hold no numbers'}")
    lab = _portable(lab, contract)
    try:
        now = _observe_shared(lab, part, _batch(contract, lab.training_set, before.samples), before.gain).values
        if not before.values.keys() & now.keys():
            raise Undecided(f"it was recorded for other {part}")
    except Undecided as error:  # it could when it was recorded, so the code has changed
        warn(f"the recorded {part} can no longer be compared, so record them again: {error}")
        raise
    if moved := _moved(before.values, now, before.tolerance):
        name, size = next(iter(moved.items()))
        what = f"the {'output' if part == 'outputs' else 'loss'} {name!r}"
        summary = f"with the same weights and batch, {what} has moved by {size:.2g} of its size"
        consequence = "Checkpoints from before this change load, and predict something else. " * (part == "outputs")
        raise drift(lab, summary, _first_moved_module(lab, contract), consequence)
    return f"{', '.join(before.values)} within {before.tolerance:g}" + (f"; left out {left_out}" if left_out else "")
