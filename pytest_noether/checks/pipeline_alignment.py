"""That each sample keeps its values, its place and its partner fields on the way into a batch."""

import itertools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from noether.core.utils.seeding import seeded
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_pipeline, training_only
from pytest_noether.probes.layout import (
    Recollator,
    holds,
    holds_rows_elsewhere,
    joining_axis,
    pieces,
    recollator,
    unpadded,
)
from pytest_noether.probes.padding import is_binary, is_uniform
from pytest_noether.probes.passes import borrowing_the_model, stated_roles, traced_forward
from pytest_noether.probes.search import Positions, smallest_batch
from pytest_noether.probes.values import changed, identical, numeric
from pytest_noether.registry import check

_INDEXING = {"getitem": 1, "index_select": 2, "index_add": 2, "scatter_add": 2, "scatter_reduce": 2, "gather": 2}


class _Joined:
    """A batch beside each of its samples collated alone."""

    def __init__(self, collate: Recollator, positions: Sequence[int]) -> None:
        self.batch = collate(positions)
        self.whole = numeric(self.batch)
        singles = [numeric(collate([position])) for position in positions]
        self.alone = {
            name: [one[name] for one in singles] for name in self.whole if all(name in one for one in singles)
        }
        axes = {name: joining_axis(self.whole[name], parts) for name, parts in self.alone.items()}
        self.axes = {name: axis for name, axis in axes.items() if axis is not None}

    def pieces(self, name: str, order: Sequence[int] | None = None) -> Iterator[tuple[Tensor, Tensor]]:
        parts = self.alone[name] if order is None else [self.alone[name][i] for i in order]
        return zip(pieces(self.whole[name], parts, self.axes[name]), parts, strict=True)


def _steady(lab: Lab, subject: Subject) -> Recollator:
    collate = recollator(lab, subject.dataset)
    if collate.is_random:
        raise NotApplicable("collation draws random numbers, as mixup and masking do")
    return collate


def _arrived(piece: Tensor, alone: Tensor) -> bool:
    """Integers may be shifted, as indices are; a piece cut to the shortest sample is compared as far as it goes."""
    if any(size < own for size, own in zip(piece.shape, alone.shape, strict=True)):
        warn("the pipeline cuts samples to the size of others in their batch")
        return True
    if holds(piece, alone):
        return True
    if piece.is_floating_point() or piece.dtype is torch.bool or piece.shape != alone.shape or piece.shape[:1] == (1,):
        return False
    shift = piece - alone
    return is_uniform(shift) or is_uniform(shift.movedim(-1, 0))


def _fault(collate: Recollator, positions: Positions) -> Violation | None:
    joined = _Joined(collate, positions)
    telling = [name for name in joined.axes if not all(identical(p, joined.alone[name][0]) for p in joined.alone[name])]
    orders = list(itertools.permutations(range(len(positions))))
    fits = {name: {o for o in orders if all(_arrived(*pair) for pair in joined.pieces(name, o))} for name in telling}
    for name in (name for name in telling if not fits[name]):
        if not all(holds_rows_elsewhere(joined.whole[name], part, joined.axes[name]) for part in joined.alone[name]):
            hint = "Look for a reshape in place of a transpose, or a statistic taken over the batch."
            return Violation(f"in a batch, a sample's {name!r} is not what it is when collated alone", hint=hint)
    placed = {name: orders for name, orders in fits.items() if orders}
    for one, other in itertools.combinations(placed, 2):
        if not placed[one] & placed[other]:
            hint = "One of them is sorted or shuffled without the other."
            return Violation(f"{one!r} and {other!r} list the samples of a batch in different orders", hint=hint)
    return None


@check("pipeline", per=each_pipeline, gate=True, real_data=True)
def intact(lab: Lab, subject: Subject) -> None:
    """Each sample of a batch arrives whole, with its fields in the same place.

    Typical cause: a loop that stops one short; `reshape` for `transpose`; sorting the inputs without the labels.
    Cannot see: random collation, and fields that are neither stacked nor concatenated.
    """
    collate, pool = _steady(lab, subject), lab.pool(subject.dataset)
    group = tuple(range(min(len(pool), max(lab.batch_size, 3))))
    whole = numeric(collate(group))
    for slot in group if len(group) > 2 else ():
        other = group[slot - 1]
        is_news = changed(numeric(collate([slot])), numeric(collate([other])))
        if is_news and not changed(whole, numeric(collate([other if p == slot else p for p in group]))):
            hint = "Look at the bounds of the collator's loop."
            raise Violation(
                f"sample {slot} of a batch of {len(group)} is left out: replacing it changes nothing", hint=hint
            )
    first = [group[:3], group[:3][::-1]] if len(group) > 1 else []
    worst = smallest_batch(range(len(pool)), range(2, 4), lambda p: _fault(collate, p), examples=4, first=first)
    if worst is not None and (fault := _fault(collate, worst)):
        fault.add_note(f"the smallest such batch is {pool.describe(worst)}")
        raise fault


def _indexed_sizes(lab: Lab, batch: object, names: Sequence[str]) -> dict[str, set[int]]:
    """For each of these fields, the lengths of the axes that the model indexes with it, as it is."""
    with borrowing_the_model(lab, "model"):
        lab.specimen.evaluate(batch)
        with lab.specimen.evaluating():
            trace = traced_forward(lab.specimen, batch).trace
    sizes: dict[str, set[int]] = {name: set() for name in names}
    for op in (op for op in trace.ops if op.name in _INDEXING):
        index = op.argument(_INDEXING[op.name], "index")
        index = index[0] if isinstance(index, tuple) and index else index
        if isinstance(index, Tensor) and index.dtype is not torch.bool and len(origin := trace.sources(index)) == 1:
            axis = 0 if op.name == "getitem" else op.argument(1, "dim")
            is_computed = op.maker(index, through=frozenset({"getitem", "unbind", "t", "T", "view", "long", "to"}))
            if min(origin) in sizes and is_computed is None:
                sizes[min(origin)].add(op.args[0].shape[axis])
    return sizes


@check("pipeline", per=training_only(each_pipeline), gate=True, real_data=True)
def indices(lab: Lab, subject: Subject) -> str:
    """In a concatenated batch, the indices that the model follows point into their own sample.

    Typical cause: edge or supernode indices joined without an offset, or with the offset of another field.
    Cannot see: indices that the model shifts itself; `model::independence` covers those.
    """
    collate, count = _steady(lab, subject), len(lab.pool())
    batches = [_Joined(collate, [p % count for p in group]) for group in ((0, 1, 2), (3, 4))]
    names = [n for n, axis in batches[0].axes.items() if batches[0].whole[n].dtype in (torch.int32, torch.int64)]
    names = [
        n for n in names if n in batches[1].axes and max(p.shape[batches[0].axes[n]] for p in batches[0].alone[n]) > 1
    ]
    if not names:
        return "no concatenated indices"
    used = [_indexed_sizes(lab, joined.batch, names) for joined in batches]
    for name in names:
        # The fields whose total length is that of the indexed axis in both batches.
        into = [
            f
            for f in batches[0].axes
            if all(f in j.axes and j.whole[f].shape[j.axes[f]] in u[name] for j, u in zip(batches, used, strict=True))
        ]
        strays = [_stray(batches[0], name, field) for field in into]
        if strays and all(strays):
            hint = f"Add to each sample's {name!r} the number of rows of {into[0]!r} before it."
            raise Violation(f"{name!r} points into other samples of the batch", found=[str(strays[0])], hint=hint)
    return f"followed {', '.join(names)}"


def _stray(joined: _Joined, name: str, field: str) -> str | None:
    orders = itertools.permutations(range(len(joined.alone[name])))
    fitting = (o for o in orders if all(_arrived(*pair) for pair in joined.pieces(field, o)))
    order, start = next(fitting, None), 0
    for number, ((piece, _), (rows, _)) in enumerate(
        zip(joined.pieces(name, order), joined.pieces(field, order), strict=True)
    ):
        end, piece = start + rows.shape[joined.axes[field]], piece[piece >= 0]
        if len(piece) and (piece.min() < start or piece.max() >= end):
            return f"sample {number} has rows {start} to {end - 1} of {field!r}, and indices {piece.min()} to {piece.max()}"
        start = end
    return None


def _row_numbers(raw: Tensor, made: Tensor) -> tuple[int, ...] | None:
    """For each row of `made`, the row of `raw` that it holds, judged by one column whose values are all different."""
    raw, made = raw.reshape(len(raw), -1), made.reshape(len(made), -1)
    keys, order = raw[:, 0].double().sort()
    if (keys[1:] == keys[:-1]).double().mean() > 0.01:
        return None
    for column in made.double().T[:16]:
        places = torch.searchsorted(keys, column.contiguous()).clamp(max=len(keys) - 1)
        if (keys[places] == column).all():
            return tuple(order[places][:16].tolist())
    return None


@check("pipeline", per=training_only(each_pipeline), real_data=True)
def rows_aligned(lab: Lab, subject: Subject) -> None:
    """Where points are sampled or shuffled, the target keeps the same rows as an input.

    Typical cause: one point sampler for the inputs and another for the targets.
    Cannot see: rows whose values were changed as well, or are not all different.
    """
    raw = {
        name: value for name, value in lab.pool().fields[0].items() if value.ndim and len(value) >= 4 and value.numel()
    }
    with seeded(0):
        batch = numeric(lab.batch_of(subject.dataset, [0]))
    traced = {}
    for name, value in batch.items():
        made = value[0] if value.ndim > 1 and len(value) == 1 else value
        found = {
            source: _row_numbers(raw[source], made)
            for source in raw
            if made.ndim and 4 <= len(made) <= len(raw[source])
        }
        traced[name] = {(source, len(raw[source]), len(made), rows) for source, rows in found.items() if rows}
    roles = stated_roles(lab, batch)
    inputs = [each for name in roles.inputs for each in traced[name]]
    for target in roles.targets:
        for source, total, count, rows in traced[target]:
            partners = [each for each in inputs if each[1:3] == (total, count)]
            is_own_input = any(each[0] == source for each in partners)
            is_stored_apart = all(list(r) == sorted(r) for r in (rows, *(each[3] for each in partners)))
            if partners and not is_own_input and not is_stored_apart and all(each[3] != rows for each in partners):
                raise Violation(
                    f"the rows of the target {target!r} do not belong to those of the input",
                    found=[
                        f"{source} keeps rows {list(rows[:6])}",
                        f"{partners[0][0]} keeps rows {list(partners[0][3][:6])}",
                    ],
                    hint="Give all fields of a point cloud to one sampler.",
                )


@check("pipeline", per=each_pipeline, gate=True, real_data=True)
def masks(lab: Lab, subject: Subject) -> str:
    """A mask that the collator makes marks the padding exactly, and no real token's label is treated as padding.

    Typical cause: `mask = ids != pad_id` where the pad id is also a real token, such as the end of text.
    Cannot see: padding that is already in the samples, and a mask whose meaning is inverted.
    """
    collate, pool = _steady(lab, subject), lab.pool(subject.dataset)
    by_size = sorted(range(len(pool)), key=lambda p: sum(value.numel() for value in pool.fields[p].values()))
    group = [by_size[0], by_size[len(pool) // 2], by_size[-1]]
    joined, given = _Joined(collate, group), numeric(collate.sample(group[0]))
    rows = {}
    for name, axis in joined.axes.items():
        own = joined.alone[name][0]
        padded = [piece for piece in joined.whole[name].split(1) if axis == 0 and len(own) == 1 and own.ndim >= 2]
        matching = [p for p in padded if p.shape[1] > own.shape[1] and identical(unpadded(p, own.shape)[0], own)]
        if matching:
            rows[name] = (own[0], matching[0][0, own.shape[1] :])
    sources = [n for n, (own, _) in rows.items() if any(identical(own, value) for value in given.values())]
    for name, (own, fill) in rows.items():
        if name in sources or own.ndim != 1 or not is_uniform(fill) or not (mistaken := own == fill[0]).any():
            continue
        for source in (s for s in sources if len(rows[s][0]) == len(own)):
            values, source_fill = rows[source]
            looks_padded = (values == source_fill[0]).reshape(len(own), -1).all(1)
            is_off_by_one = is_binary(own) and bool(mistaken[-1]) and int(mistaken.sum()) == 1 and len(own) > 2
            if identical(mistaken, looks_padded) or (is_off_by_one and len(rows) == len(sources) + 1):
                raise Violation(
                    f"{name!r} treats position {int(mistaken.nonzero()[-1])} of a sample as padding, but it is real",
                    found=[f"{source} has {len(own)} positions there, at {pool.describe(group[:1])}"],
                    hint="Derive the padding from the lengths, not from the values.",
                )
    return f"padded: {', '.join(rows)}" if rows else "the pipeline adds no padding"
