"""That no frozen weights should move: those of a teacher, or of a new head."""

from collections.abc import Iterable

import torch

from pytest_noether.analysis import heads
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.outline import has_components
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY, Trainable
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import Op, OpTrace, tensors_in
from pytest_noether.recording.updates import train

_UPDATES = 12
"""A teacher may be updated only every tenth step."""


def _frozen_copies(lab: Lab, model: Trainable) -> dict[str, str]:
    """The frozen weights that feed the loss, each with the trainable one that it starts equal to."""
    frozen = {name: p for name, p in model.module.named_parameters() if not p.requires_grad and p.ndim > 1}
    copies = {
        name: other
        for other, original in model.trainable.items()
        for name, copy in frozen.items()
        if copy.dtype == original.dtype and torch.equal(copy, original)
    }
    ops = passes.traced_step(model, passes.probe_batch(lab)).ops if copies else []
    used = {operand for op in ops for operand in op.operands}
    return {name: other for name, other in copies.items() if frozen[name] in used}


def _blend(trace: OpTrace, copies: dict[str, str]) -> Op | None:
    """An average of a weight and its copy, which shows that one is meant to follow the other."""
    for op in (op for op in trace.ops if op.name.removeprefix("foreach_") in ("add", "lerp")):
        pairs = (name for name, other in copies.items() if {name, other} <= op.sources)
        if any(pairs) and not any(each.name in traits.WEIGHTED for each in trace.behind(tensors_in(op.result)[0])):
            return op
    return None


@check("trainer", when=has_components, needs=("gradients",))
def teacher_follows(lab: Lab) -> str:
    """A frozen copy of the model that feeds the loss moves when the model does.

    Typical cause: a moving average that rebinds a name instead of writing to the teacher, or has the two swapped.
    Cannot see: whether a copy that nothing averages is a fixed reference, or is moved by a callback. That is undecided.
    """
    if all(parameter.requires_grad for parameter in lab.shared_model().module.parameters()):
        raise NotApplicable("the model has no frozen weights")
    with lab.restored(perturb_zeros=False) as model:
        if not (copies := _frozen_copies(lab, model)):
            raise NotApplicable("no frozen copy of trainable weights feeds the loss")
        weights = {name: model.module.get_parameter(name) for pair in copies.items() for name in pair}
        start = {name: weight.detach().clone() for name, weight in weights.items()}

        def have_moved(names: Iterable[str]) -> bool:
            return not all(torch.equal(weights[name], start[name]) for name in names)

        batches = (lab.batch(number=number) for number in range(lab.effort(_UPDATES, 3)))
        updates, blend = train(model, batches, samples=lab.batch_size), None
        model.before_epoch()
        with probing("a few updates"):  # the optimizer's own checks report why not
            while True:
                with OpTrace(weights) as trace:
                    if (update := next(updates, None)) is None:
                        break
                    model.after_step(model.place(update.batch))
                if have_moved(copies):
                    return f"{len(copies)} frozen weights move in update {update.number + 1}"
                blend = blend or _blend(trace, copies)
        if not have_moved(copies.values()):
            raise Undecided("the first updates move neither the model nor its frozen copy")
        copy, original = next(iter(copies.items()))
        doubt = f"{copy} starts as a copy of {original} and feeds the loss, but the first updates do not move it"
        if blend:
            hint = "Write the average into the teacher, in place: teacher.lerp_(student, 1 - momentum)."
            raise Violation(doubt, found=[f"the two are averaged by {blend}"], at=MODEL_KEY, hint=hint)
        if not model.owns_loop_hooks:
            warn(doubt)
        raise Undecided(doubt)


@check("trainer", when=has_components)
def head_trains(lab: Lab) -> str:
    """On a model that was loaded, a last layer that is new is not frozen.

    Typical cause: everything is frozen after the head is replaced; LoRA without a task type or `modules_to_save`.
    Cannot see: new weights before the last layer, which may be random features on purpose.
    """
    step, own = passes.training_step(lab), dict(lab.shared_model().module.named_parameters())
    layers = [op for op in heads.tail_of_the_loss(step)[1] if op.name in traits.WEIGHTED and heads.has_graph(op)]
    frozen = [name for name, each in own.items() if not each.requires_grad and each.ndim > 1]
    last = [name for name in frozen if any(op.arguments["weight"] is own[name] for op in layers)]
    # An adapter beside a frozen layer trains in its place.
    if not last or len(last) < len({op.arguments["weight"] for op in layers}):
        raise NotApplicable("a last layer trains")
    other = dict(lab.fresh_model(variant=1).module.named_parameters())
    drawn = [name for name in frozen if not torch.equal(own[name], other[name])]
    if (new := [name for name in last if name in drawn]) and 2 * len(drawn) < len(frozen):
        raise Violation(
            f"the last layer is frozen with random weights, which came from no checkpoint: {new[0]}",
            found=[f"{len(frozen) - len(drawn)} other frozen weights are the same in every build"],
            at=MODEL_KEY,
            hint="Set its requires_grad. With peft, give the task_type or list it in modules_to_save.",
        )
    return f"{', '.join(last)} in two builds"
