"""The forward pass: that it runs, repeats, and treats its inputs properly."""

import torch
from torch import Tensor

from noether import tree
from noether.core.utils.seeding import seeded
from noether.development.describe import describe_all
from noether.development.rig import MODEL, Rig
from noether.errors import did_you_mean
from pytest_noether.checks.pipeline import structure_fault
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import passes
from pytest_noether.probes.layout import skeleton
from pytest_noether.probes.ops import RANDOM
from pytest_noether.probes.padding import is_binary
from pytest_noether.probes.randomness import is_dropout
from pytest_noether.probes.values import changed, gap, identical, numeric
from pytest_noether.registry import check


@check("model", gate=True)
def output_keys(lab: Lab) -> str:
    """The forward pass runs, and returns the same keys each time, among them every key that the loss reads.

    Typical cause: a layer of the wrong width; an output that was renamed in the model alone.
    Cannot see: wrong values.
    """
    rig, size = lab.specimen, lab.batch_size
    first = rig.evaluate(lab.batch())
    if first is None:
        raise Violation("the forward pass returns None", hint="Return its result.")
    for number in range(1, lab.effort(3, 1)):
        if fault := structure_fault(skeleton(first, size), skeleton(rig.evaluate(lab.batch(number=number)), size)):
            raise Violation(f"the output for another batch {fault}")
    with passes.scratch(lab) as training:
        output = training.forward(training.place(passes.probe_batch(lab)))
        if lab.outline.has("trainer") and training.has_trainer:
            _require_loss_keys(lab, training, list(tree.children(output) or ()))
    lab.figure("shapes", lambda: {"output": describe_all(first)})
    return describe_all(first)


def _require_loss_keys(lab: Lab, rig: Rig, keys: list[str]) -> None:
    batch = passes.probe_batch(lab)
    try:
        rig.step(rig.place(batch))
    except KeyError as error:
        key = error.args[0] if type(error) is KeyError and error.args else None
        if keys and isinstance(key, str) and key not in keys and key not in tree.leaves(batch):
            summary = f"the loss reads {key!r}, and the model returns {keys}"
            raise Violation(summary, at=MODEL, hint=did_you_mean(key, keys)) from error
    except Exception:  # the trainer's own checks say what else is wrong with the loss
        return


@check("model", gate=True)
def registered(lab: Lab) -> str:
    """Everything trainable that the forward pass uses is a parameter of the model, and none is made on the way.

    Typical cause: layers in a plain list; `nn.Parameter(...).to(device)`; a layer built inside `forward`.
    Cannot see: layers in a branch that these batches do not take.
    """
    rig, first = lab.specimen, passes.eval_pass(lab)
    with rig.evaluating():
        second = passes.traced_forward(rig, passes.probe_batch(lab))
    known = {id(tensor) for tensor in (*rig.model.parameters(), *rig.model.buffers())}
    if late := [name for name in rig.trainable if name not in rig.initial_names]:
        hint = "The optimizer is built before the first forward pass, and will not hold them. Build them in __init__."
        raise Violation(f"{len(late)} parameters come into being during the forward pass", found=late, hint=hint)

    def strangers(run: passes.Pass) -> dict[int, tuple[Tensor, str]]:
        used = ((tensor, op) for op in run.trace.ops if op.layer is not None for tensor in op.operands)
        return {
            id(tensor): (tensor, f"{tuple(tensor.shape)}, used by {op}")
            for tensor, op in used
            if id(tensor) not in known and tensor.requires_grad
            if isinstance(tensor, torch.nn.Parameter) or not (run.trace.maker(tensor) or run.trace.sources(tensor))
        }

    before, after = strangers(first), strangers(second)
    if kept := [text for key, (_, text) in after.items() if key in before]:
        hint = (
            "Keep layers in an nn.ModuleList or nn.ModuleDict, and assign an nn.Parameter itself, not a result of it."
        )
        raise Violation(f"{len(kept)} trainable tensors are not among the model's parameters", found=kept, hint=hint)
    is_drawn = any(op.name in RANDOM or op.name.startswith(("kaiming", "xavier")) for op in second.trace.ops)
    if fresh := [text for tensor, text in after.values() if isinstance(tensor, torch.nn.Parameter)]:
        summary = f"{len(fresh)} parameters are made anew in every forward pass, and never trained"
        if is_drawn:
            raise Violation(summary, found=fresh, hint="Build the layer in __init__.")
        warn(summary)
    return f"{rig.model.param_count} parameters, {rig.model.trainable_param_count} of them trainable"


@check("model", gate=True)
def repeatable(lab: Lab) -> str:
    """In eval mode, the same batch gives the same output.

    Typical cause: `F.dropout` without `training=self.training`; a hidden state kept from the last batch.
    Cannot see: whether noise is meant. A model that samples only warns.
    """
    rig, batch, trace = lab.specimen, passes.probe_batch(lab), passes.eval_pass(lab).trace
    first, other = passes.outputs(rig, batch, 1), passes.outputs(rig, batch, 2)
    limit = passes.rounding(lab)
    varying = [name for name in changed(first, other) if name not in first or gap(first[name], other[name]) > limit]
    if not varying:
        return "two passes agree"
    summary = f"in eval mode, {varying[0]!r} differs between two passes over one batch"
    inside = [op for op in trace.ops if op.layer is not None]
    if dropouts := [str(op) for op in inside if is_dropout(op, trace)]:
        raise Violation(f"{summary}: dropout is still on", found=dropouts, hint="Pass training=self.training.")
    if draws := [op for op in inside if op.name in RANDOM]:
        warn(f"{summary}, since it samples: {draws[0]}")
    elif gap(first[varying[0]], passes.outputs(rig, batch, 1)[varying[0]]) > limit:
        hint = "The model keeps something from one call to the next: look for an attribute assigned in forward."
        raise Violation(f"{summary}, also with the same random numbers", hint=hint)
    return "it is random"


@check("model")
def leaves_inputs(lab: Lab) -> None:
    """The forward pass does not modify the batch.

    Typical cause: an in-place activation or `+=` as the first operation on an input.
    Cannot see: changes that leave these batches' values as they are.
    """
    run, batch = passes.eval_pass(lab), passes.probe_batch(lab)
    given = tree.tensors(run.batch)
    for name in (name for name in changed(numeric(batch), numeric(run.batch)) if name in given):
        memory = given[name].untyped_storage().data_ptr()
        writers = [
            op
            for op in run.trace.ops
            if op.args and op.result is op.args[0] and op.result.untyped_storage().data_ptr() == memory
        ]
        if any(op.layer is not None for op in writers):
            hint = "Whoever reads it next, such as a skip connection or the loss, gets the changed values."
            raise Violation(f"the forward pass changes its input {name!r}", found=[f"by {writers[0]}"], hint=hint)


def alterations(value: Tensor) -> list[Tensor]:
    """Other values that a field could plausibly have."""
    if value.dtype is torch.bool or is_binary(value):
        flipped = value.logical_not().to(value.dtype)
        return [torch.where(torch.rand(value.shape) < 0.5, flipped, value), flipped]
    if value.is_floating_point():
        spread = value.nan_to_num(0, 0, 0).float().std(correction=0).clamp(min=1e-3)
        return [value + (scale * spread * torch.randn(value.shape)).to(value.dtype) for scale in (1, 10)]
    shuffled = value.flatten()[torch.randperm(value.numel())].reshape(value.shape)
    return [shuffled, torch.full_like(value, int(value.max())), (value - 1).clamp(min=0), value + 1]


@check("model", after=["model::leaves_inputs"])
def inputs_matter(lab: Lab) -> str:
    """Every input that the model is given can change its output.

    Typical cause: one input is fed to two branches by a slip of the pen; a mask is accepted and never used.
    Cannot see: a channel of an input that is ignored.
    """
    rig, batch = lab.specimen, passes.probe_batch(lab)
    fields, names = tree.tensors(batch), passes.input_fields(lab)
    usual = passes.outputs(rig, batch)

    def matters(name: str) -> bool:
        altered = [tree.replace(batch, {name: value}) for value in alterations(fields[name])]
        try:
            if any(changed(usual, passes.outputs(rig, each)) for each in altered):
                return True
            with passes.scratch(lab) as training:  # teacher forcing and labels may be read in training only
                results = [_training_output(training, each) for each in (batch, *altered)]
            return any(changed(results[0], result) for result in results[1:])
        except Exception:  # it was read
            return True

    # Where the model takes a whole batch or a list, not all that is inside is meant for it.
    parts = rig.input_names(batch)
    asked = [name for name in names if name in fields and fields[name].numel() and (parts is None or name in parts)]
    telling = [n for n in asked if fields[n].is_floating_point() or not identical(fields[n].min(), fields[n].max())]
    if not usual:
        raise NotApplicable("the output holds no numbers that can be read")
    if ignored := [name for name in telling if not matters(name)]:
        hint = "Use it, or take it out of the model's inputs. If it is read, a layer after it may be saturated or zero."
        raise Violation(f"changing the input {ignored[0]!r} never changes the output", found=ignored[1:], hint=hint)
    return f"tried {', '.join(telling)}"


def _training_output(rig: Rig, batch: object) -> dict[str, Tensor]:
    buffers = [(buffer, buffer.clone()) for buffer in rig.model.buffers()]
    with seeded(0):
        output = numeric(rig.forward(rig.place(batch)))
    for buffer, before in buffers:
        buffer.data.copy_(before)
    return output
