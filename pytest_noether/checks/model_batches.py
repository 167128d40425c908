"""That a sample's output does not depend on the batch around it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from noether import tree
from noether.development.describe import describe
from pytest_noether.checks.pipeline import structure_fault
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes import passes
from pytest_noether.probes.layout import (
    SteadyBatches,
    holds,
    holds_rows_elsewhere,
    joining_axis,
    pieces,
    skeleton,
    unpadded,
)
from pytest_noether.probes.ops import RANDOM
from pytest_noether.probes.padding import Padding, find_padding
from pytest_noether.probes.search import Positions, smallest_batch
from pytest_noether.probes.values import gap, numeric
from pytest_noether.registry import check


@check("model", gate=True)
def batch_sizes(lab: Lab) -> str:
    """In eval mode the model takes a batch of any size, and its output follows that size.

    Typical cause: a literal batch size in a `view`; a bare `squeeze()` that also removes the batch axis.
    Cannot see: training mode, where batch statistics may need more than one sample.
    """
    rig, size = lab.specimen, lab.batch_size
    usual = skeleton(rig.evaluate(lab.batch()), size)
    rows = {name: value for name, value in usual.items() if isinstance(value, Tensor) and value.shape[:1] == (size,)}
    sizes = [other for other in (1, 2, 3, size + 1)[: lab.effort(4, 2)] if other != size]
    for other in sizes:
        try:
            found = skeleton(rig.evaluate(lab.batch(size=other)), other)
        except Exception as error:
            error.add_note(f"for a batch of {other}; one of {size} works")
            raise
        if fault := structure_fault(usual, found):
            raise Violation(f"the output for a batch of {other} {fault}", hint="Give squeeze() its axis.")
        stuck = [name for name in rows if found[name].shape[:1] == (size,)]
        follows = any(isinstance(v, Tensor) and v.shape != usual[n].shape and n not in stuck for n, v in found.items())
        # An axis of that length may be something else, such as time or the experts, if the samples show elsewhere.
        is_elsewhere = [
            n
            for n in stuck
            if any(a == size and b == other for a, b in zip(rows[n].shape, found[n].shape, strict=True))
        ]
        for name in (n for n in stuck if n not in is_elsewhere and size > 1):
            if found[name].shape != rows[name].shape or not follows:
                raise Violation(
                    f"for a batch of {other}, the output {name!r} still has {size} rows: {describe(found[name])}",
                    hint="Take the batch size from the input's shape.",
                )
    return f"tried {sorted([*sizes, size])}"


class _Company:
    """Compares what the model gives a sample alone with what it gives it in a batch."""

    def __init__(self, lab: Lab) -> None:
        self.batches = SteadyBatches(lab, lab.effort(8, 4))
        self._limit = passes.rounding(lab)
        self._is_random = any(op.name in RANDOM for op in passes.eval_pass(lab).trace.ops)
        self.output = cache(lambda positions: passes.outputs(lab.specimen, self.batches(positions)))
        self.compared = False

    def influenced(self, positions: Positions) -> tuple[str, int, float] | None:
        """The first output and slot that depend on the company, with the size of the difference."""
        whole, singles = self.output(positions), [self.output((position,)) for position in positions]
        for name in (n for n, v in whole.items() if v.is_floating_point() and all(n in single for single in singles)):
            alone = [single[name] for single in singles]
            axis = joining_axis(whole[name], alone)
            if axis is None:
                continue
            parts = pieces(whole[name], alone, axis)
            if self._is_random:  # the draws depend on the shapes, so only a change of company can be compared
                twin = self.output((positions[0],) * len(positions))[name]
                if twin.shape != whole[name].shape or alone[0].shape[axis] > 1:
                    continue
                parts, alone = parts[:1], [twin.narrow(axis, 0, 1)]
            self.compared = True
            for slot, (part, own) in enumerate(zip(parts, alone, strict=True)):
                # Collators may sort, so the sample counts as found in any slot.
                is_found = any(holds(other, own, self._limit) for other in (part, *parts))
                if not is_found and not holds_rows_elsewhere(whole[name], own, axis, self._limit):
                    return name, slot, min(gap(each, own) for each in unpadded(part, own.shape))
        return None

    def is_padded(self, positions: Positions, slot: int) -> bool:
        whole, own = numeric(self.batches(positions)), numeric(self.batches(positions[slot : slot + 1]))
        return any(
            name in own
            and len(value) == len(positions)
            and own[name].shape[:1] == (1,)
            and value.shape[1:] != own[name].shape[1:]
            for name, value in whole.items()
            if value.ndim
        )


@check("model")
def independence(lab: Lab) -> str:
    """In eval mode a sample gets the same output alone as in any batch, padded or not.

    Typical cause: a softmax or mean over the batch axis; `reshape` for `transpose`; pooling over padding.
    Cannot see: outputs that relate all samples, such as a similarity matrix. A convolution's rim only warns.
    """
    company = _Company(lab)
    among = company.batches.positions
    if len(among) < 2:
        raise NotApplicable("it needs two samples")
    pairs = [(among[i], among[-1 - i]) for i in range(len(among) // 2)]
    worst = smallest_batch(among, range(2, 4), company.influenced, examples=lab.effort(4, 0), first=pairs[:2])
    if not company.compared:
        raise NotApplicable("no output has a part for each sample")
    # One difference may be a tie that rounding broke, as in routing or quantisation.
    if worst is None or sum(bool(company.influenced(pair)) for pair in {*pairs, worst}) < min(2, len(pairs)):
        return "each sample's output is its own"
    name, slot, size = company.influenced(worst) or ("", 0, 0.0)
    found = [f"off by {size:.2g} of its scale, for sample {slot} of the batch of {lab.pool().describe(worst)}"]
    twice = (worst[slot], worst[slot])
    if not company.is_padded(worst, slot) or company.influenced(twice) or _longest_is_influenced(company, pairs[0]):
        hint = "Look for a reduction over the batch axis, a reshape in place of a transpose, or batch_first."
        raise Violation(f"in eval mode, a sample's {name!r} depends on the rest of its batch", found=found, hint=hint)
    summary = f"a sample's {name!r} depends on how far it is padded"
    if passes.has_convolution(lab) and _saturates(company, name, among, passes.rounding(lab)):
        warn(f"{summary}, but only through a convolution at its end")
        return "padding reaches a sample's rim"
    raise Violation(summary, found=found, hint="Mask the padding in attention and pooling, or pack the sequences.")


def _longest_is_influenced(company: _Company, pair: Positions) -> bool:
    found = company.influenced(pair[::-1])
    return found is not None and not company.is_padded(pair[::-1], found[1])


def _saturates(company: _Company, name: str, among: list[int], limit: float) -> bool:
    """Whether more padding makes no further difference."""
    own = company.output((among[0],))[name]
    more, most = (
        unpadded(company.output((among[0], other))[name][:1], own.shape)[0]
        for other in (among[len(among) // 2], among[-1])
    )
    return gap(more, most) <= limit


def _one_row(batch: Any, padding: Padding, row: int, positions: Tensor | slice) -> Any:
    def cut(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != padding.real.shape[:1]:
            return leaf
        return leaf[row : row + 1, positions] if name in padding.along else leaf[row : row + 1]

    return tree.map_named(cut, batch)


@check("model", after=["model::independence"])
def ignores_padding(lab: Lab) -> str:
    """What a batch marks as padding does not reach the outputs of real positions.

    Typical cause: a mask of the wrong polarity; a mean or a last step taken over the padded length.
    Cannot see: padding that no mask or length marks, and models that accept one length only.
    """
    rig, batch, inputs = lab.specimen, lab.batch(), passes.input_fields(lab)
    fields = tree.tensors(batch)
    padding = find_padding(fields)
    if padding is None or not (filled := [name for name in padding.padded if name in inputs]):
        return "the batch marks no padding"
    row = int(padding.real.sum(1).argmin())
    real, whole = padding.real[row], _one_row(batch, padding, row, slice(None))
    spots = (~real).nonzero().flatten()
    if passes.has_convolution(lab):  # which rightly sees the padding next to the data
        spots = spots[-1:] if real[0] else spots[:1]
    scribbled = {name: fields[name][row : row + 1].clone() for name in filled}
    for name, value in scribbled.items():
        known = fields[name][padding.real]
        value[0, spots] = known[torch.randint(len(known), (len(spots),))]
    try:
        short, altered = (
            passes.outputs(rig, _one_row(batch, padding, row, real)),
            passes.outputs(rig, tree.replace(whole, scribbled)),
        )
    except Exception:
        raise NotApplicable("the model does not take a batch without its padding") from None
    usual, limit = passes.outputs(rig, whole), passes.rounding(lab)
    for name in (
        n for n, v in usual.items() if v.is_floating_point() and v.ndim and n in short and short[n].ndim == v.ndim
    ):
        side = 0 if real[0] else -1
        part, other = (unpadded(each[name], short[name].shape)[side] for each in (usual, altered))
        # Either alone is innocent: a model may rely on zeros there, or count positions from the left.
        if gap(part, short[name]) > limit and gap(part, other) > limit:
            raise Violation(
                f"the padding that {padding.marker!r} marks changes {name!r} at real positions",
                found=[f"removing it changes the output by {gap(part, short[name]):.2g} of its scale"],
                hint="Check that the mask is used, and its polarity: in torch's key_padding_mask, True means padding.",
            )
    return f"{padding.marker} marks the padding"
