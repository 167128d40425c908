"""What the forward pass does with its inputs: it reads each, and writes none."""

from typing import Any

import torch
from torch import Tensor

from noether import tree
from noether.adapters.routing import ForwardSignature
from noether.core.utils.seeding import seeded
from noether.development.rig import Rig
from pytest_noether.checks.model import training_pass
from pytest_noether.checks.model_padding import is_blind_to_padding
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import passes
from pytest_noether.probes.calls import Tap
from pytest_noether.probes.ops import Op, tensors_in
from pytest_noether.probes.padding import holds_integers, is_binary, is_uniform
from pytest_noether.probes.values import changed, numeric
from pytest_noether.registry import check

_LEAST_SPREAD = 1e-3
"""The size of the noise for a field that is constant."""


def _memory(tensor: Tensor) -> int | None:
    try:
        return tensor.untyped_storage().data_ptr()
    except (RuntimeError, NotImplementedError):  # it is sparse, or lived inside vmap
        return None


def _writers(run: passes.Pass, field: Tensor) -> list[Op]:
    in_place = [op for op in run.trace.ops if any(op.result is operand for operand in op.operands)]
    return [op for op in in_place if _memory(field) in map(_memory, tensors_in(op.result))]


def _overwritten(lab: Lab, run: passes.Pass) -> dict[str, list[Op]]:
    """The fields that the model changed, with the operations that did it, if they were seen."""
    given = run.trace.named
    names = changed(numeric(tree.tensors(passes.probe_batch(lab))), numeric(given))
    found = {name: [op for op in _writers(run, given[name]) if op.layer is not None] for name in names}
    return {name: ops for name, ops in found.items() if ops or not passes.is_called_by_the_step(lab)}


@check("model")
def leaves_inputs(lab: Lab) -> None:
    """The forward pass does not modify the batch.

    Typical cause: an in-place activation or `+=` as the first operation on an input.
    Cannot see: changes that leave these values as they are. One in training only, that nothing reads, only warns.
    """
    in_eval, in_training = _overwritten(lab, passes.eval_pass(lab)), _overwritten(lab, training_pass(lab)[1])
    for name, writers in (in_training | in_eval).items():
        summary = f"the forward pass changes its input {name!r}"
        if name in in_eval or _is_read_by_the_loss(lab, name):
            hint = "Whoever reads it next, such as a skip connection or the loss, gets the changed values."
            raise Violation(summary, found=[f"by {op}" for op in writers[:1]], hint=hint)
        warn(f"in training mode, {summary}")


def _is_read_by_the_loss(lab: Lab, name: str) -> bool:
    try:
        step = passes.training_step(lab)
    except Exception:  # there is no loss, or the trainer's checks report it
        return False
    memory = _memory(step.trace.named[name])
    return any(memory in map(_memory, op.operands) for op in step.ops if op.layer is None)


def alterations(value: Tensor) -> list[Tensor]:
    """Other values that a field could plausibly have."""
    if is_binary(value):
        flipped = value.logical_not().to(value.dtype)
        return [torch.where(torch.rand(value.shape) < 0.5, flipped, value), flipped]
    if holds_integers(value):
        shuffled = value.flatten()[torch.randperm(value.numel())].reshape(value.shape)
        return [shuffled, torch.full_like(value, int(value.max())), (value - 1).clamp(min=0), value + 1]
    spread = max(float(value.detach().nan_to_num(0, 0, 0).std(correction=0)), _LEAST_SPREAD)
    return [value + scale * spread * torch.randn_like(value) for scale in (1, 10)]


def _inputs_meant_to_be_read(lab: Lab, batch: Any) -> list[str]:
    """Where the model takes a whole batch, a list or `**kwargs`, not all that is inside is meant for it."""
    rig, fields = lab.specimen, tree.tensors(batch)
    names = rig.input_names(batch)
    if names is None:
        names = sorted(passes.handed_over(passes.eval_pass(lab)))
    elif not rig.config.model.forward_properties and (signature := ForwardSignature(rig.module)).any_keyword:
        names = [name for name in names if name in signature.names or name.isdigit()]
    present = [name for name in names if name in fields and name in numeric(batch) and fields[name].numel()]
    # A constant integer or mask, such as a length, may only be there for other batches.
    return [name for name in present if fields[name].is_floating_point() or not is_uniform(fields[name].flatten())]


def _training_output(rig: Rig, batch: Any) -> dict[str, Tensor]:
    with passes.preserving(rig.model.buffers()), seeded(0), Tap(rig, batch):
        return numeric(rig.forward(rig.place(batch)))


def _matters(lab: Lab, batch: Any, name: str, usual: dict[str, Tensor]) -> bool:
    altered = [tree.replace(batch, {name: value}) for value in alterations(tree.tensors(batch)[name])]
    try:
        if any(changed(usual, passes.outputs(lab.specimen, each)) for each in altered):
            return True
        with passes.scratch(lab) as rig:  # teacher forcing and labels may be read in training only
            usual = _training_output(rig, batch)
            return any(changed(usual, _training_output(rig, each)) for each in altered)
    except Exception:  # it was read, and refused
        return True


@check("model", after=["model::leaves_inputs", "model::independence", "model::ignores_padding"])
def inputs_matter(lab: Lab) -> str:
    """Every input that the model is given can change its output.

    Typical cause: one input is fed to two branches by a slip of the pen; a mask is accepted and never used.
    Cannot see: a channel of an input that is ignored. An unused mask of padding that does no harm only warns.
    """
    batch = passes.probe_batch(lab)
    usual, names = passes.outputs(lab.specimen, batch), _inputs_meant_to_be_read(lab, batch)
    if not usual:
        raise NotApplicable("the output holds no numbers that can be read")
    ignored = [name for name in names if not _matters(lab, batch, name, usual)]
    for name in [name for name in ignored if is_blind_to_padding(lab, marker=name)]:
        warn(f"the input {name!r} is never used, but the padding that it marks does not reach the output")
        ignored.remove(name)
    if ignored:
        hint = "Use it, or take it out of the model's inputs. If it is read, a layer after it may be saturated or zero."
        raise Violation(f"changing the input {ignored[0]!r} never changes the output", found=ignored[1:], hint=hint)
    return f"tried {', '.join(names) or 'nothing: no input is handed over on its own'}"
