"""The forward pass: that it runs, uses registered parameters only, and repeats."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from noether_base import tree
from noether_base.describe import describe_all
from noether_base.errors import did_you_mean
from pytest_noether.analysis import losses
from pytest_noether.analysis.structure import output_fault
from pytest_noether.engine.findings import Undecided, Violation, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY, Trainable
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import Op
from pytest_noether.recording.randomness import is_dropout
from pytest_noether.recording.values import gap, identical


@check("model", provides="forward")
def output_keys(lab: Lab) -> str:
    """The forward pass runs, and returns the same keys each time, among them every key that the loss reads.

    Typical cause: a layer of the wrong width; an output that was renamed in the model alone.
    Cannot see: wrong values.
    """
    first = passes.evaluate(lab.shared_model(), lab.batch())
    if first is None:
        raise Violation("the forward pass returns None", hint="Return its result.")
    for number in range(1, lab.effort(3, 1)):
        if fault := output_fault(lab, first, passes.evaluate(lab.shared_model(), lab.batch(number=number))):
            raise Violation(f"the output for another batch {fault}")
    run = passes.training_pass(lab)
    if lab.outline.has("trainer") and lab.shared_model().has_loss:
        _require_loss_keys(lab, [key for key in tree.children(run.output) or () if isinstance(key, str)])
    lab.figure("shapes", lambda: {"output": describe_all(first)})
    return describe_all(first)


def _require_loss_keys(lab: Lab, keys: list[str]) -> None:
    try:
        passes.training_step(lab)
    except Exception as error:  # the trainer's own checks say what else is wrong with the loss
        key = error.args[0] if type(error) is KeyError and error.args else None
        if keys and isinstance(key, str) and key not in keys and key not in tree.leaves(lab.batch()):
            summary = f"the loss reads {key!r}, and the model returns {keys}"
            raise Violation(summary, at=MODEL_KEY, hint=did_you_mean(key, keys)) from error


def _strangers(model: Trainable, run: passes.ForwardRecord) -> list[Tensor]:
    """What the output's gradient would end in, other than the model's own tensors and what it is given."""
    given = [*model.module.parameters(), *model.module.buffers(), *run.trace.named.values()]
    known = set(map(id, given)) | run.trace.differentiated_inputs()
    return [leaf for leaf in losses.leaves(tree.tensors(run.output).values()) if id(leaf) not in known]


def _uses(run: passes.ForwardRecord, tensors: Sequence[Tensor]) -> list[str]:
    """For each tensor, its shape and the last operation that read it."""
    users = {id(operand): f", used by {op}" for op in run.trace.ops for operand in op.operands}
    return [f"{tuple(tensor.shape)}{users.get(id(tensor), '')}" for tensor in tensors]


@check("model")
def registered(lab: Lab) -> str:
    """Everything trainable that the forward pass uses is a parameter of the model, and none is made on the way.

    Typical cause: layers in a plain list; `nn.Parameter(...).to(device)`; a layer built inside `forward`.
    Cannot see: layers in a branch that these batches do not take. A fixed filter wrapped in a Parameter only warns.
    """
    model, run = lab.shared_model(), passes.training_pass(lab)
    initial = dict(model.module.named_parameters())
    if late := [name for name in run.parameters if name not in initial]:
        hint = "The optimizer is built before the first forward pass, and will not hold them. Build them in __init__."
        summary = f"{len(late)} parameters come into being during the forward pass"
        raise Violation(summary, found=late, names=late, hint=hint)
    if seen := _strangers(model, run):  # two passes in a row tell those that last from those that are made anew
        built: set[nn.Module] = set()
        with lab.restored():
            first = _strangers(model, passes.traced_forward(model, passes.probe_batch(lab))) or seen
            with register_module_parameter_registration_hook(lambda layer, *_: built.add(layer)):
                second = passes.traced_forward(model, passes.probe_batch(lab))
            _judge_strangers(first, _strangers(model, second), second, built - {*model.module.modules()})
    total, trainable = (sum(map(Tensor.numel, each.values())) for each in (initial, model.trainable))
    return f"{total} parameters, {trainable} of them trainable"


def _is_as_built(layer: nn.Module) -> bool:
    """Whether a layer still has the constants that it starts with. A fixed filter or a copy is given other values."""
    reset = getattr(layer, "reset_parameters", None)
    if reset is None:
        return False
    before = {parameter: parameter.detach().clone() for parameter in layer.parameters()}
    with passes.preserving(before):
        reset()
        return all(identical(parameter, values) for parameter, values in before.items())


def _judge_strangers(
    before: list[Tensor], after: list[Tensor], run: passes.ForwardRecord, built: set[nn.Module]
) -> None:
    if kept := [tensor for tensor in after if any(tensor is other for other in before)]:
        raise Violation(
            f"{len(kept)} trainable tensors are not among the model's parameters",
            found=_uses(run, kept),
            hint="Keep layers in an nn.ModuleList or nn.ModuleDict, and assign an nn.Parameter itself, not a result.",
        )
    fresh = [tensor for tensor in after if isinstance(tensor, nn.Parameter)]
    summary = f"{len(fresh)} parameters are made anew in every forward pass, and never trained"
    is_redrawn = any(not any(identical(tensor, other) for other in before) for tensor in fresh)
    if is_redrawn or any(_is_as_built(layer) for layer in built if not set(fresh).isdisjoint(layer.parameters())):
        hint = "Build the layer in __init__, or call its function in torch.nn.functional if it is not to learn."
        raise Violation(summary, found=_uses(run, fresh), hint=hint)
    if fresh:  # with the same values each time, they may be meant as constants
        warn(summary)


def _is_dropout(op: Op, run: passes.ForwardRecord) -> bool:
    """Whether it is dropout, and no mask of masked modelling, which is also returned or used a second time."""
    if not is_dropout(op, run.trace):
        return False
    if op.name not in traits.RANDOM:
        return True
    mask = {op, *run.trace.after([op], through=lambda each: not each.sources)}
    returned = {run.trace.maker(tensor) for tensor in tree.tensors(run.output).values()}
    return sum(bool(each.sources) or each in returned for each in mask) <= 1


@check("model", after=["model::registered", "model::stateless"])
def repeatable(lab: Lab) -> str:
    """In eval mode, the same batch and the same random numbers give the same output, with no dropout.

    Typical cause: `F.dropout` without `training=self.training`; a hidden state kept from the last batch.
    Cannot see: whether noise is meant. A model that samples, as a VAE does, passes.
    """
    run, rounding = passes.eval_pass(lab), passes.rounding(lab)
    first = passes.outputs_of_the_model_alone(lab, run, seed=1)
    if not first:
        raise Undecided("the output holds no numbers that can be read")

    def varying(seed: int) -> list[str]:
        again = passes.outputs_of_the_model_alone(lab, run, seed)
        return [name for name in first if name in again and gap(first[name], again[name]) > rounding]

    if not (names := varying(seed=2)):
        return "two passes agree"
    summary = f"in eval mode, {names[0]!r} differs between two passes over one batch"
    if dropouts := [str(op) for op in run.inside if _is_dropout(op, run)]:
        raise Violation(f"{summary}: dropout is still on", found=dropouts, hint="Pass training=self.training.")
    draws = [op for op in run.inside if op.name in traits.RANDOM]
    if not draws and varying(seed=1):
        hint = "The model keeps something from one call to the next: look for an attribute assigned in forward."
        raise Violation(f"{summary}, also with the same random numbers", hint=hint)
    return "it samples" + (f": {draws[0]}" if draws else "")
