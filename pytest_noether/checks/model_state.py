"""The model's state: what changes it, what saves it and what moves it."""

import io

import torch

from noether import tree
from noether.development.rig import Rig
from pytest_noether.findings import Violation
from pytest_noether.lab import Lab
from pytest_noether.probes import passes
from pytest_noether.probes.devices import loose_tensors, watch_for
from pytest_noether.probes.state import differing, weights
from pytest_noether.probes.values import changed, gap, identical
from pytest_noether.registry import check


@check("model", gate=True)
def stateless(lab: Lab) -> None:
    """A forward pass in eval mode changes no parameter or buffer.

    Typical cause: running statistics or a codebook updated without asking `self.training`.
    Cannot see: state outside the `state_dict`, unless it changes the output.
    """
    rig, batch = lab.specimen, passes.probe_batch(lab)
    rig.evaluate(batch)  # a cache may fill once
    before = weights(rig.model)
    rig.evaluate(batch)
    if moved := differing(before, weights(rig.model)):
        hint = "Validation data then leaks into the model. Update only `if self.training`."
        raise Violation(
            f"a forward pass in eval mode changes {len(moved)} entries of the state", found=moved, hint=hint
        )


@check("model")
def reloads(lab: Lab) -> None:
    """A fresh model that loads the `state_dict` gives the same outputs.

    Typical cause: a random projection or running statistic kept as a plain attribute or a non-persistent buffer.
    Cannot see: state that only a later phase of training sets.
    """
    batch = passes.probe_batch(lab)
    with passes.scratch(lab) as rig:
        rig.forward(rig.place(batch))  # training mode moves running statistics off their defaults
        expected, state = passes.outputs(rig, batch), rig.model.state_dict()
        if not lab.is_heavy:
            torch.save(state, file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        fresh = lab.rig(variant=1)
        fresh.model.load_state_dict(state)
        found = passes.outputs(fresh, batch)
        limit = passes.rounding(lab)
        names = [
            name for name in changed(expected, found) if name in found and gap(expected[name], found[name]) > limit
        ]
        if names and not changed(expected, passes.outputs(rig, batch)):
            raise Violation(
                f"after loading the state_dict, a fresh model gives another {names[0]!r}",
                found=[f"{name} differs and is not saved" for name in _unsaved(rig, fresh)],
                hint="Keep such values in a persistent buffer.",
            )


def _unsaved(one: Rig, other: Rig) -> list[str]:
    ours, theirs = ({**dict(rig.model.named_buffers()), **loose_tensors(rig.model)} for rig in (one, other))
    return [name for name in ours if name in theirs and not identical(ours[name], theirs[name])]


def stranded(lab: Lab) -> list[str]:
    """The tensor attributes that `.to(device)` leaves behind."""

    def find() -> list[str]:
        if not loose_tensors(lab.specimen.model):
            return []
        model = lab.assembly.model(lab.specimen.trainer if lab.specimen.has_trainer else None).to("meta")
        return [name for name, tensor in loose_tensors(model).items() if tensor.is_cpu]

    return lab.once("stranded", find)


def require_one_device(mixups: list[str], what: str) -> None:
    if mixups:
        hint = "Register constant tensors as buffers, and give new ones `device=x.device`."
        raise Violation(f"{what} would fail on a GPU: {mixups[0]}", found=list(dict.fromkeys(mixups))[1:], hint=hint)


@check("model")
def devices(lab: Lab) -> str | None:
    """The forward pass would not mix CPU and GPU tensors. It is found on the CPU, by following where each would be.

    Typical cause: a tensor attribute that is not a buffer; `torch.zeros(...)` without a device.
    Cannot see: tensors that are global, or given a device by name; code that asks `is_cuda`.
    """
    if lab.device.type != "cpu":
        return f"it runs on {lab.device}"
    left_behind = stranded(lab)
    with passes.scratch(lab) as rig:
        for is_training in (True, False):
            rig.model.train(is_training)
            batch = rig.place(passes.probe_batch(lab))
            with watch_for(rig, tree.tensors(batch).values(), left_behind) as watch:
                rig.forward(batch)
            require_one_device(watch.mixups, "the forward pass")
    return None
