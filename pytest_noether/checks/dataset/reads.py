"""What happens when a sample is read again."""

import itertools
from collections.abc import Hashable
from typing import Any

from noether_base import tree
from pytest_noether.analysis import reads
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation
from pytest_noether.engine.outline import Subject, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import seeds
from pytest_noether.recording.state import differing, generator_states, stored
from pytest_noether.recording.values import changed, digest, numeric, variety

_IN_PLACE = "Copy the stored value before changing it: `x = x - offset`, not `x -= offset`."
_CHANCES = 12
"""Reads in which an edit that happens at random can show: at probability one half, all but once in 4,096 tries."""
_REREADS = list(itertools.product(range(8), range(3)))
"""Positions and seeds."""


def _require_kept(earlier: Any, copy: Any) -> None:
    if spoilt := changed(numeric(copy), numeric(earlier)):
        raise Violation(f"a later read changed {spoilt[0]!r} in a sample that was already returned", hint=_IN_PLACE)


def _require_stateless_stream(dataset: Any) -> None:
    stream = iter(dataset)
    first = list(itertools.islice(stream, 1))
    if not first:
        raise Violation("the stream is empty on its second pass", hint="Make a new iterator in each __iter__.")
    copy = tree.clone(first[0])
    next(stream, None)
    _require_kept(first[0], copy)


def _require_unchanged_data(step: reads.DataStep, field: str) -> None:
    """For a dataset whose reads differ even under the same global random numbers."""
    dataset = step.component
    before, generators, moved = stored(dataset), generator_states(dataset), dict[str, Any]()
    for seed in range(_CHANCES):
        step.draw(0, seed)
        moved |= {path: before[path] for path in differing(before, stored(dataset))}
    is_random = bool(seeds.starts_of(lambda: step.run(0)) or differing(generators, generator_states(dataset)))
    # A count of reads may seed an augmentation.
    paths = [path for path, value in moved.items() if not (is_random and isinstance(value, int))]
    if paths or reads.accumulates(step.draw, field):
        summary = f"each read of index {step.pool.indices[0]} gives another {field!r}, and changes the dataset"
        raise Violation(summary, found=[f"{path} changed" for path in paths], hint=_IN_PLACE)


@check("dataset", per=each_dataset, after=["dataset::length"], real_data=True)
def stateless(lab: Lab, subject: Subject) -> str:
    """Reading changes neither the stored data nor a sample that was returned earlier, and a stream starts anew.

    Typical cause: `x -= mean` on a view of the stored array; one buffer reused for every sample.
    Cannot see: changes to files, and changes that a second read does not repeat.
    """
    step = reads.reading(lab, subject.dataset)
    if step.pool.is_stream:
        _require_stateless_stream(step.component)
        return "a second pass over the stream"
    earlier = lab.read(subject.dataset, step.pool.indices[0])
    copy = tree.clone(earlier)
    drifting = reads.drifting(step.draw)
    step.run(-1)
    _require_kept(earlier, copy)
    if drifting:
        _require_unchanged_data(step, drifting[0])
    if not step.pool.fields[0]:
        raise Undecided("a sample holds no numbers to compare")
    return f"{step.pool.describe([0])} was read again"


@check("dataset", per=each_dataset, after=["dataset::stateless"], real_data=True)
def stable_index(lab: Lab, subject: Subject) -> str:
    """An index means the same sample on every read, apart from augmentation.

    Typical cause: `__getitem__` draws a random row instead of using its argument.
    Cannot see: a random choice among more samples than are read, or one that is augmented too.
    """
    step, pool = reads.reading(lab, subject.dataset), lab.pool(subject.dataset)
    if pool.is_stream:
        raise NotApplicable("a stream has no indices")
    if not pool.columns:
        raise Undecided("the samples share no numbers to compare")
    if not step.redraws:
        return "reads repeat exactly"
    identities = pool.identities(pool.content)
    owners: dict[Hashable, int] = {identity: position for position, identity in enumerate(identities)}
    has_measurements = any(value.is_floating_point() and variety(value) > 2 for value in pool.fields[0].values())
    if not (has_measurements or reads.holds_data(step.component)) or len(owners) <= len(pool.originals) / 2:
        raise Undecided("reads are random, and have so few possible values that two may meet by chance")
    strangers = []
    for position, seed in _REREADS:
        fields = step.draw(position, seed)
        identity = tuple(digest(fields[name]) for name in pool.content if name in fields)
        if identity in owners and identity != identities[position % len(pool)]:
            strangers.append((position, owners[identity]))
    # Reading n random rows of n meets 63% of them, so about that share of the rereads is a known sample.
    if len(strangers) > len(_REREADS) / 3:
        own, other = strangers[0]
        raise Violation(
            f"reading {pool.describe([own])} again gives the sample of index {pool.indices[other]}",
            hint="An epoch then repeats some samples and misses others. Use the index that is passed in.",
        )
    return "random reads stay with their index"
