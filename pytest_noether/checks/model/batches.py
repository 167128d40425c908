"""That a sample's output does not depend on the other samples of its batch."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from noether_base import tree
from pytest_noether.analysis.influence import agree_exactly, influence
from pytest_noether.analysis.layout import Joined, holds, holds_rows_elsewhere, pieces, unpadded
from pytest_noether.analysis.padding import window_reach
from pytest_noether.analysis.recollation import SteadyBatches
from pytest_noether.analysis.search import Positions
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import Op
from pytest_noether.recording.values import Fields, as_tensor, close, gap, numeric

_JITTER = 0.01
"""Noise on the weights that stands for another order of summation: this share of the tolerance is about one bit."""
_LOOSEST_SOLVER = 0.05
"""The relative error that an adaptive solver may build up: a few steps at a tolerance of a hundredth."""


class _Place(NamedTuple):
    batch: Positions
    slot: int


def _in_batches(batches: Sequence[Positions]) -> list[_Place]:
    return [_Place(batch, slot) for batch in batches for slot in range(len(batch))]


class _Samples:
    """A few training samples, from the smallest to the largest, and what the model gives each in any batch."""

    def __init__(self, lab: Lab) -> None:
        self._lab, self.batches, self._rounding = lab, SteadyBatches(lab, lab.effort(8, 4)), passes.rounding(lab)
        self.positions, first = self.batches.positions, self.batches.positions[0]
        self._remembered = cache(self.outputs)
        under_seed = partial(self.outputs, (first, first))
        pair = under_seed(0)
        self._is_random = any(op.name in traits.RANDOM for op in passes.eval_pass(lab).trace.ops) or (
            not agree_exactly(pair, under_seed(1))
            and bool(influence([1], under_seed, unchanged=0, rounding=self._rounding))
        )
        self.alone = {position: self._remembered((position,)) for position in self.positions}
        twice = Joined(pair, [self.alone[first]] * 2)
        self.axes = {
            name: axis
            for name, axis in twice.axes.items()
            if twice.whole[name].is_floating_point() and all(name in each for each in self.alone.values())
            if twice.whole[name].numel() == 2 * self.alone[first][name].numel()  # unlike one that relates all samples
        }
        """The outputs that have rows for each sample, with the axis of those rows."""

    def outputs(self, batch: Positions, seed: int = 0) -> Fields:
        return passes.outputs(self._lab.shared_model(), self.batches(batch), seed)

    def _rows(self, name: str, whole: Tensor, place: _Place) -> Tensor:
        """A sample's rows of an output, wherever the collate function has sorted or padded them."""
        axis, alone = self.axes[name], [self.alone[position][name] for position in place.batch]
        own = alone[place.slot]
        if whole.ndim != own.ndim or whole.shape[axis] != sum(each.shape[axis] for each in alone):
            raise Undecided(f"the number of rows that {name!r} has for a sample varies with its batch")
        parts = pieces(whole, alone, axis)
        if self._is_random or len(parts) == 1:
            return parts[0]
        cuts = [cut for part in parts for cut in unpadded(part, own.shape) if cut.shape == own.shape]
        nearest = min(cuts, key=lambda cut: gap(cut, own), default=torch.full_like(own, torch.nan))
        is_interleaved = not close(nearest, own, self._rounding) and holds_rows_elsewhere(
            whole, own, axis, self._rounding
        )
        return own if is_interleaved else nearest

    def _rows_of(self, outputs: Callable[[Positions], Fields], places: list[_Place]) -> Fields:
        """For each output, the rows of all places as one tensor, so that a row near zero is rounded like the others."""
        return {
            name: torch.cat([self._rows(name, outputs(place.batch)[name], place).flatten() for place in places])
            for name in self.axes
        }

    def _measure_anew(self, case: tuple[list[_Place], float]) -> Fields:
        places, jitter = case
        with passes.shaken(self._lab.shared_model().trainable.values() if jitter else (), jitter):
            return self._rows_of(cache(self.outputs), places)

    def influenced(self, places: list[_Place]) -> list[tuple[_Place, str, float]]:
        """The places in which a sample gets another output than alone, each with that output and the difference."""
        usual = [_Place((batch[slot],), 0) for batch, slot in places]
        if self._is_random:  # the draws follow the shapes, so a sample comes first, and is compared among its copies
            places = [place for place in places if not place.slot and self._has_shapes_of_copies(place.batch)]
            usual = [_Place(batch[:1] * len(batch), 0) for batch, _ in places]
        if not places:
            raise Undecided("the model is random in eval mode, and its draws follow the sizes of the samples")
        if not influence([places], partial(self._rows_of, self._remembered), unchanged=usual, rounding=self._rounding):
            return []
        # Only a difference is worth the further passes that measure the noise.
        jittered, case, unchanged = (usual, _JITTER * self._rounding), (places, 0.0), (usual, 0.0)
        found = influence([case], self._measure_anew, unchanged=unchanged, alike=[jittered], rounding=self._rounding)
        if not found:
            return []
        name, moved = next(iter(found.moved)), next(iter(found.where.values()), None)
        sizes = [self.alone[batch[slot]][name].numel() for batch, slot in places]
        if moved is None or len(moved) != sum(sizes):
            raise Undecided(f"the shape of {name!r} varies with the batch")
        return [
            (place, name, found.moved[name])
            for place, rows in zip(places, moved.split(sizes), strict=True)
            if rows.any()
        ]

    def _has_shapes_of_copies(self, batch: Positions) -> bool:
        ours, copies = (numeric(self.batches(each)).values() for each in (batch, batch[:1] * len(batch)))
        return [value.shape for value in ours] == [value.shape for value in copies]

    def padding(self, place: _Place) -> int:
        """By how many positions a sample of the batch is padded, along whichever axis."""
        sample = (place.batch[place.slot],)
        whole, own, copies = (numeric(self.batches(each)) for each in (place.batch, sample, sample * len(place.batch)))
        growths = [
            size - single
            for name in whole.keys() & own.keys() & copies.keys()
            for size, single, repeated in zip(whole[name].shape, own[name].shape, copies[name].shape, strict=False)
            if single == repeated
        ]
        return max(growths, default=0)

    def is_collated_alike(self, place: _Place) -> bool:
        """Whether the sample's inputs are in the batch as they are in a batch of its own."""
        whole, own = (numeric(self.batches(each)) for each in (place.batch, (place.batch[place.slot],)))
        stacked = [n for n in passes.input_fields(self._lab) if n in own and n in whole and own[n].shape[:1] == (1,)]
        if any(a < b for name in stacked for a, b in zip(whole[name].shape, own[name].shape, strict=False)):
            return False  # cut to the size of a shorter one
        floats = [name for name in stacked if own[name].is_floating_point() and len(whole[name]) == len(place.batch)]
        return all(any(holds(row, own[name]) for row in whole[name].split(1)) for name in floats)


def _reorders_samples(op: Op, run: passes.ForwardRecord) -> bool:
    """Whether the training step puts the samples in another order, as for mixup or to make negative pairs."""
    if op.layer is not None or not op.sources:
        return False
    if op.name in ("roll", "flip"):
        return op.arguments["dims"] in (0, (0,), [0])
    if op.name not in ("getitem", "index_select"):
        return False
    index = op.arguments["index"]
    index = index[0] if isinstance(index, tuple) and index else index
    order = as_tensor(index)
    if order is None or order.shape != op.input.shape[:1] or run.trace.sources(index):
        return False
    return order.tolist() != list(range(len(order)))


def _step_mixes_samples(run: passes.ForwardRecord) -> bool:
    """Whether it reorders them, or adapts to the whole batch with a gradient before a further call."""
    names = ["model" if op.layer is not None else op.name for op in run.trace.ops]
    adapts = "grad" in names and "model" in names[names.index("grad") :]
    return adapts or any(_reorders_samples(op, run) for op in run.trace.ops)


@check(
    "model",
    after=["pipeline::intact", "pipeline::indices", "model::batch_sizes", "model::repeatable", "model::stateless"],
)
def independence(lab: Lab) -> str:
    """In eval mode a sample gets the same output alone as in any batch, padded or not.

    Typical cause: a softmax or mean over the batch axis; `reshape` for `transpose`; pooling over padding.
    Cannot see: outputs that relate all samples, steps that mix them on purpose, and small errors of a model with an
    adaptive solver. A convolution's border only warns.
    """
    if _step_mixes_samples(passes.eval_pass(lab)):
        raise NotApplicable("the training step mixes the samples before it calls the model")
    if passes.probe_size(lab) == 1:
        raise NotApplicable("its samples cannot share a batch")
    if len(lab.pool()) < 2:
        raise Undecided("it needs two samples")
    with probing("the model on batches of one, two and three"):
        samples = _Samples(lab)
        if not samples.axes:
            raise Undecided("no output has rows for each sample")
        among = samples.positions
        pairs = [(among[-1 - at], among[at]) for at in range(len(among) // 2)]
        triples = [tuple(among[at : at + 3][::-1]) for at in range(0, len(among) - 2, 3)]
        is_doubtful = False
        for batches in filter(None, (pairs, triples)[: lab.effort(2, 1)]):
            found = samples.influenced(_in_batches(batches))
            if len({place.batch for place, *_ in found}) >= min(len(batches), 2):
                return _report(lab, samples, found)
            is_doubtful |= bool(found)
    if is_doubtful:
        raise Undecided("an output changes in one batch only, as when rounding breaks a tie in routing or quantisation")
    return f"{len(among)} samples keep their {', '.join(samples.axes)} in any batch"


def _steps_adaptively(lab: Lab) -> bool:
    """Whether the values of a batch, and not its shapes, decide how often the model applies a weight."""
    model, batch = lab.shared_model(), passes.probe_batch(lab)
    weights = set(model.module.parameters())

    def most_uses(run: passes.ForwardRecord) -> int:
        return max(Counter(each for op in run.inside for each in op.operands if each in weights).values(), default=0)

    usual = most_uses(passes.eval_pass(lab))
    for factor in (0.1, 10) if usual > 1 else ():
        scaled = {name: factor * each for name, each in tree.tensors(batch).items() if each.is_floating_point()}
        with contextlib.suppress(Undecided), probing("scaled inputs"), model.evaluating():
            if most_uses(passes.traced_forward(model, tree.replace(batch, scaled))) != usual:
                return True
    return False


def _report(lab: Lab, samples: _Samples, found: list[tuple[_Place, str, float]]) -> str:
    place, name, size = min(found, key=lambda each: samples.padding(each[0]))
    if not samples.is_collated_alike(place):
        raise Undecided("the pipeline makes a sample's inputs depend on its batch")
    if max(size for *_, size in found) < _LOOSEST_SOLVER and _steps_adaptively(lab):
        raise Undecided(f"an adaptive solver's steps follow the whole batch, and move {name!r} by {size:.2g}")
    evidence = [
        f"off by up to {size:.2g} of its scale, as for sample {place.slot} of {lab.pool().describe(place.batch)}"
    ]
    others = _in_batches([place.batch[::-1], (place.batch[place.slot],) * 2])
    if not samples.padding(place) or not all(samples.padding(each) for each, *_ in samples.influenced(others)):
        hint = "Look for a reduction over the batch axis, a reshape in place of a transpose, or batch_first."
        summary = f"in eval mode, a sample's {name!r} depends on the rest of its batch"
        raise Violation(summary, found=evidence, hint=hint)
    summary = f"a sample's {name!r} depends on how far it is padded"
    if not _is_only_the_border(lab, samples, name):
        raise Violation(
            summary, found=evidence, hint="Mask the padding in attention and pooling, or pack the sequences."
        )
    warn(f"{summary}, but only through a convolution at its end")
    return "padding reaches only the border of a sample"


def _is_only_the_border(lab: Lab, samples: _Samples, name: str) -> bool:
    """Whether padding beyond the reach of the model's convolutions makes no further difference."""
    reach, (shortest, *others) = window_reach(passes.eval_pass(lab).inside), samples.positions
    by_padding = {samples.padding(_Place((shortest, other), 0)): (shortest, other) for other in others}
    far = [by_padding[amount] for amount in sorted(by_padding) if amount >= reach]
    if not reach or len(far) < 2:
        return bool(reach)

    def cuts(batch: Positions) -> list[Tensor]:
        """Each row from either end, since a collate function may sort, and pad on the left."""
        shape = samples.alone[shortest][name].shape
        return [cut for row in samples.outputs(batch)[name].split(1) for cut in unpadded(row, shape)]

    found = influence(far[-1:], cuts, unchanged=far[-2], rounding=passes.rounding(lab))
    return not found or len(found.moved) < len(found.floors)
