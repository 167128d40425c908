"""Hold observations to the shapes that a contract expects."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from pytest_noether.contracts.observations import Observation
from pytest_noether.contracts.shapes import ABSENT, BATCH, EACH, Shape, Sizes

Shapes = Mapping[str, Shape]


@dataclass(frozen=True)
class Mismatch:
    actual: Shape | None
    """`None` if the key is missing."""
    seen: Observation
    sizes: Sizes
    """What the named dimensions had been found to be."""


def names_under(key: str, names: Collection[str]) -> list[str]:
    """The leaves that a key of a contract speaks of."""
    if EACH not in key:
        return [key] if key in names else []
    pattern = r"\.".join(r"\d+" if part == EACH else re.escape(part) for part in key.split("."))
    return [name for name in names if re.fullmatch(pattern, name)]


def match(expected: Shapes, seen: Observation, of_source: Shapes) -> tuple[Sizes, dict[str, Mismatch]]:
    """The sizes of the named dimensions, which start as those of the source batch, and the keys that do not fit."""
    sizes = {} if seen.count is None else {BATCH: seen.count}
    if seen.source is not None:
        sizes = match(of_source, seen.source, {})[0]
    faults = {}
    for key, shape in expected.items():
        names = names_under(key, seen.shapes)
        if not names and not shape.optional:
            faults[key] = Mismatch(None, seen, sizes)
        for name in names:
            bound = shape.bind(seen.shapes[name], sizes)
            if bound is None:
                faults.setdefault(key, Mismatch(seen.shapes[name], seen, sizes))
            elif name == key:  # the entries of a list each have sizes of their own
                sizes = bound
    return sizes, faults


def mismatches(expected: Shapes, observations: Sequence[Observation], of_source: Shapes) -> dict[str, Mismatch]:
    """For each key, the first observation that does not fit."""
    found: dict[str, Mismatch] = {}
    for seen in observations:
        for key, fault in match(expected, seen, of_source)[1].items():
            found.setdefault(key, fault)
    return found


def unexpected(keys: Collection[str], observations: Sequence[Observation]) -> set[str]:
    """The leaves that none of the keys speaks of."""
    names = {name for seen in observations for name, shape in seen.shapes.items() if shape != ABSENT}
    return names.difference(*(names_under(key, names) for key in keys))
