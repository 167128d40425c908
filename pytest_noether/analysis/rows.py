"""Follow the rows of a sample's fields through point sampling and shuffling."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from noether_base import tree
from pytest_noether.analysis.influence import influence
from pytest_noether.analysis.reads import Redraw
from pytest_noether.lab import Lab
from pytest_noether.recording.passes import Roles, borrowing_the_model, preserving
from pytest_noether.recording.values import Fields, as_array, changed, identical

Origins = dict[str, tuple[int, list[int]]]
"""The fields of a sample that some rows were taken from, each with its length and the rows taken."""
Recurring = dict[tuple[str, str], list[bool]]
"""For two fields, whether each row of the first that returns in another draw has the same row of the second."""
_FEWEST_ROWS, _FEWEST_MATCHES = 4, 8
"""Shorter axes are channels, and fewer rows may agree by chance."""
_MOST_ROWS, _MOST_COLUMNS, _SHOWN = 2**12, 16, 6
"""They bound the work and the message."""
_DISAGREEING = 0.2
"""The share of rows with another target. Unrelated labels of two classes differ in half."""
_SAME_SUM = 1e-5
"""What another order of summation explains in float32. An untrained model's loss moves little more for a shuffle."""


@dataclass(frozen=True)
class Mismatch:
    inputs: list[str]
    target: str
    rows: int
    evidence: list[str]


def _as_rows(value: Tensor, count: int | None = None) -> Tensor | None:
    """Rows by channels, along the axis of that length, or else the longest."""
    count = count or max(value.shape, default=0)
    if count < _FEWEST_ROWS or count not in value.shape or not value.numel():
        return None
    return value.movedim(value.shape.index(count), 0).reshape(count, -1)


def _all_as_rows(fields: Fields) -> Fields:
    return {name: rows for name, value in fields.items() if (rows := _as_rows(value)) is not None}


def _row_numbers(raw: Tensor, made: Tensor) -> list[int] | None:
    """For each row of `made`, the row of `raw` that it holds, judged by one column whose values are all different."""
    column = as_array(raw[:, 0])
    order = np.argsort(column)
    keys = column[order]
    if len(made) > len(raw) or np.mean(keys[1:] == keys[:-1]) > 0.01:
        return None
    for values in as_array(made[:_MOST_ROWS, :_MOST_COLUMNS]).T:
        places = np.searchsorted(keys, values).clip(max=len(keys) - 1)
        if (keys[places] == values).all():
            numbers: list[int] = order[places].tolist()
            return numbers
    return None


def _origins(sample: Fields, made: Tensor) -> Origins:
    raws = _all_as_rows(sample)
    numbers = {name: _row_numbers(raw, made) for name, raw in raws.items()}
    return {name: (len(raws[name]), rows) for name, rows in numbers.items() if rows}


def _agree(one: Sequence[int], other: Sequence[int]) -> bool:
    """Mostly, since a repeated value may be traced to its twin."""
    return sum(a != b for a, b in zip(one, other, strict=True)) <= _DISAGREEING * len(one)


def reordered_rows(sample: Fields, batch: Fields) -> dict[str, Origins]:
    """Where the rows of each field of a batch of one lay in its sample. Empty if all keep their order."""
    if all(any(identical(made.flatten(), raw.flatten()) for raw in sample.values()) for made in batch.values()):
        return {}
    origins = {name: _origins(sample, rows) for name, rows in _all_as_rows(batch).items()}
    # Windows and strides keep the order, and may lie apart on purpose.
    return origins if any(rows != sorted(rows) for each in origins.values() for _, rows in each.values()) else {}


def traced_mismatch(origins: dict[str, Origins], batch: Fields, roles: Roles) -> Mismatch | None:
    """Compares the `reordered_rows` of inputs and targets. This needs rows that keep their values."""
    made = _all_as_rows(batch)
    for target in (name for name in roles.targets if name in made):
        inputs = [name for name in roles.inputs if name in made and len(made[name]) == len(made[target])]
        # An input that cannot be traced may be the query positions of the target.
        if not all(origins[name] for name in inputs if made[name].is_floating_point()):
            continue
        for source, (total, rows) in origins[target].items():
            kept = {key: taken for name in inputs for key, (length, taken) in origins[name].items() if length == total}
            if kept and source not in kept and not any(_agree(rows, taken) for taken in kept.values()):
                shown = {source: rows, min(kept): kept[min(kept)]}
                evidence = [f"{name} keeps rows {taken[:_SHOWN]}" for name, taken in shown.items()]
                return Mismatch(inputs, target, len(made[target]), evidence)
    return None


def _keys(value: Tensor, count: int) -> list[bytes]:
    rows = _as_rows(value, count)
    if rows is None:
        return []
    array = np.ascontiguousarray(as_array(rows[:_MOST_ROWS]))
    keys: list[bytes] = array.view(f"V{array[0].nbytes}").ravel().tolist()
    return keys


def _recurring(found: Sequence[Redraw], source: str, target: str) -> Iterator[bool]:
    """For each input row that returns in another place in a second draw, whether its target row came with it."""
    for _, first, other in found:
        if not all(name in each and each[name].ndim for name in (source, target) for each in (first, other)):
            continue
        count = max(first[source].shape)
        before, after, wanted, given = (
            _keys(each[name], count) for name in (source, target) for each in (first, other)
        )
        places = {row: place for place, row in enumerate(before)}
        if not (after and wanted and given) or len(places) < len(before) / 2 or places.keys() & {*wanted, *given}:
            continue  # the input's rows cannot be told apart, or the target is another view of them
        moves = [(places[row], place) for place, row in enumerate(after) if places.get(row, place) != place]
        keeps_order = sum(abs(a[0] - b[0]) == 1 for a, b in itertools.pairwise(moves)) > len(moves) / 2
        has_fresh_noise = sum(map(set(wanted).__contains__, given)) < len(moves) / 2
        if not has_fresh_noise and not (keeps_order and wanted == given):
            yield from (wanted[old] == given[new] for old, new in moves)


def recurring_rows(found: Sequence[Redraw]) -> Recurring:
    """Compares two draws of a sample. This sees through any fixed arithmetic, and needs draws that overlap."""
    fields = found[0][1] if found else {}
    pairs = [pair for pair in itertools.permutations(fields, 2) if fields[pair[0]].is_floating_point()]
    return {pair: came for pair in pairs if len(came := list(_recurring(found, *pair))) >= _FEWEST_MATCHES}


def redrawn_mismatch(found: Sequence[Redraw], recurring: Recurring, roles: Callable[[], Roles]) -> Mismatch | None:
    """A target whose rows come with those of no input that is redrawn."""
    apart = {pair: came for pair, came in recurring.items() if came.count(False) > _DISAGREEING * len(came)}
    for (source, target), came in apart.items():
        if source in roles().inputs and target in roles().targets:
            count = max(found[0][1][source].shape)
            alike = [name for name, value in found[0][1].items() if value.is_floating_point() and count in value.shape]
            inputs = [name for name in roles().inputs if name in alike]
            moving = {name for _, first, other in found for name in changed(first, other) if name in inputs}
            if all((name, target) in apart for name in moving):
                shared = f"{came.count(False)} of the {len(came)} rows of {source} that two draws share"
                return Mismatch(inputs, target, count, [f"{shared} have another {target}"])
    return None


def order_matters(lab: Lab, mismatch: Mismatch) -> bool:
    """Whether the loss follows the order of the rows, unlike one that compares sets, or pools the model's input."""
    if not lab.outline.has("trainer"):
        return True
    shuffle = torch.randperm(mismatch.rows)
    with borrowing_the_model(lab, "trainer"), lab.restored() as model:
        batch = lab.batch_of(None, [0, 0][: lab.batch_size])
        fields = tree.tensors(batch)

        def loss(shuffled: list[str]) -> Tensor:
            moved = {n: fields[n].index_select(fields[n].shape.index(mismatch.rows), shuffle) for n in shuffled}
            with preserving(model.module.buffers()):
                return model.step(model.place(tree.replace(batch, moved))).total_loss

        return all(
            influence([names], loss, unchanged=[], rounding=_SAME_SUM, what="shuffled rows")
            for names in ([mismatch.target], mismatch.inputs)
        )
