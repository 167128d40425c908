"""The last layers before a value, and a step in which their results are chosen freely."""

from collections import Counter
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

from noether_base.seeding import seeded
from pytest_noether.engine.findings import probing
from pytest_noether.lab import Lab
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import Op, tensors_in


def is_layer(op: Op) -> bool:
    """Whether it applies a matrix of weights, be they trained or frozen."""
    return op.name in traits.WEIGHTED or any(isinstance(each, nn.Parameter) and each.ndim > 1 for each in op.operands)


def has_graph(op: Op) -> bool:
    return op.has_autograd and any(each.requires_grad for each in tensors_in(op.result))


def tail_of(last: Iterable[Op | None]) -> tuple[set[Op], set[Op]]:
    """The operations that lead to these with no layer between; and the heads, which are the layers before those."""
    tail, heads, pending = set[Op](), set[Op](), list(filter(None, last))
    while pending:
        if is_layer(op := pending.pop()):
            heads.add(op)
        elif op not in tail:
            tail.add(op)
            pending += op.makers.values()
    return tail, heads


def tail_of_the_loss(step: passes.StepRecord) -> tuple[list[Op], list[Op]]:
    """The same for the total loss, in the order in which they ran."""
    tail, heads = tail_of([step.trace.maker(step.losses.total_loss)])
    return [op for op in step.ops if op in tail], [op for op in step.ops if op in heads]


def reads_data(step: passes.StepRecord, op: Op) -> bool:
    """Whether an operand comes from the batch, and takes no gradient."""
    return any(step.trace.sources(each) and not each.requires_grad for each in op.operands)


def _place(ops: list[Op], op: Op) -> tuple[str, int]:
    return op.name, sum(each.name == op.name for each in ops[: ops.index(op)])


def counterpart(usual: passes.StepRecord, op: Op, other: passes.StepRecord) -> Op | None:
    """The same operation in another step."""
    name, rank = _place(usual.trace.ops, op)
    return next(iter([each for each in other.trace.ops if each.name == name][rank:]), None)


def step_with(lab: Lab, results: Mapping[Op, Tensor]) -> passes.StepRecord:
    """The shared step made again, with these results in place of those of some of its operations."""
    usual = passes.training_step(lab).trace.ops
    wanted, seen = {_place(usual, op): value.detach() for op, value in results.items()}, Counter[str]()

    def alter(op: Op) -> object:
        value = wanted.get((op.name, seen[op.name]))
        seen[op.name] += 1
        # The graph stays, for a step that differentiates.
        return op.result if value is None else value + 0 * op.result.nan_to_num(0, 0, 0)

    with lab.restored(keeps_graph=True) as model, seeded(0), probing("made-up results of its layers"):
        return passes.traced_step(model, passes.probe_batch(lab), alter=alter)
