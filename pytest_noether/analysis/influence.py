"""Whether one thing moves when another is changed, by more than rounding and noise."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from noether_base.seeding import seeded
from pytest_noether.engine.findings import Undecided, probing
from pytest_noether.recording.values import ABOVE_NOISE, Fields, changed, differences, gap, numeric, tolerance

T = TypeVar("T")
_REPEATS = 6


@dataclass(frozen=True)
class Influence:
    """The answer of `influence`. As a condition it is true for yes and false for no; unknown raises `Undecided`."""

    answer: Literal["yes", "no", "unknown"]
    reason: str = ""
    """Why it is unknown."""
    moved: dict[str, float] = field(default_factory=dict)
    """The values that the first effective change moved, each with its largest difference relative to its scale."""
    where: Fields = field(default_factory=dict)
    """For each of those that kept its shape, a mask of the elements that moved."""
    floors: dict[str, float] = field(default_factory=dict)
    """For each observed value, the largest relative difference that does not count."""
    is_faint: bool = False
    """Whether a value differed without getting above its floor."""

    def __bool__(self) -> bool:
        if self.answer == "unknown":
            raise Undecided(self.reason)
        return self.answer == "yes"


def influence(
    changes: Iterable[T],
    observe: Callable[[T], Any],
    *,
    unchanged: T,
    rounding: float | None = None,
    alike: Iterable[T] = (),
    what: str = "a changed input",
) -> Influence:
    """Whether `observe` gives other numbers for any of the `changes` than for `unchanged`. The first that does ends it.

    A case is whatever `observe` takes: a batch, replacements for its fields, a strength of noise on the weights.
    `observe` returns numbers in any container, and undoes what it changes. Each call gets the same random numbers.
    An exception for `unchanged` is passed on; one for a change makes the answer unknown, with `what` in the reason.

    `rounding` is the relative difference that does not count in floats. The default follows each value's dtype. Give
    more where a lower precision lies on the way, and 0 where any difference at all shows that something is read.
    Cases that are `alike` differ from `unchanged` in their last bits only, and show how far the code magnifies those.
    """

    def look(case: T) -> Fields:
        with seeded(0):
            return {name: value.clone() for name, value in numeric(observe(case)).items() if value.numel()}

    usual = look(unchanged)
    if not any(value.isfinite().any() for value in usual.values()):
        return Influence("unknown", "there is no finite number to compare")
    noise = _gaps(usual, look(unchanged))
    for _ in range(_REPEATS - 1 if any(noise.values()) else 0):
        noise = {name: max(noise[name], size) for name, size in _gaps(usual, look(unchanged)).items()}
    allowed = {
        name: rounding if rounding is not None and value.is_floating_point() else tolerance(value.dtype)
        for name, value in usual.items()
    }
    for case in alike:
        allowed = {name: max(allowed[name], ABOVE_NOISE * size) for name, size in _gaps(usual, look(case)).items()}
    floors = {name: max(allowed[name], ABOVE_NOISE * noise[name]) for name in usual}
    doubts = [
        f"{name!r} varies by {size:.2g} of its scale when nothing is changed, also with the same seed"
        for name, size in noise.items()
        if size > allowed[name]
    ]
    sizes = None
    is_faint = False
    for change in changes:
        try:
            with probing(what):
                found = look(change)
        except Undecided as refusal:
            doubts.append(str(refusal))
            continue
        sizes = _gaps(usual, found)
        if moved := {name: size for name, size in sizes.items() if size > floors[name]}:
            shaped = [name for name in moved if name in found and found[name].shape == usual[name].shape]
            where = {name: differences(usual[name], found[name]) > floors[name] for name in shaped}
            return Influence("yes", moved=moved, where=where, floors=floors)
        is_faint |= any(sizes.values())
    if doubts or sizes is None:
        return Influence("unknown", doubts[0] if doubts else f"there is no way to make {what}", floors=floors)
    return Influence("no", floors=floors, is_faint=is_faint)


def agree_exactly(one: Fields, other: Fields) -> bool:
    """Whether two results are the same numbers, which spares the passes in which `influence` measures noise."""
    return not changed(one, other) and any(value.isfinite().any() for value in one.values())


def _gaps(usual: Fields, other: Fields) -> dict[str, float]:
    """The relative difference of each usual value; infinite for one that is gone or has another shape."""
    return {name: gap(value, other[name]) if name in other else torch.inf for name, value in usual.items()}
