"""That a dataset keeps its declared and its recorded contract."""

from functools import partial

from pytest_noether.contracts import observations
from pytest_noether.contracts.sections import Section, earlier_contracts, held_to_contract, value_drift, with_contract
from pytest_noether.engine.findings import Violation, warn
from pytest_noether.engine.outline import Subject, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab

_LEAST, _MOST = 0.8, 1.5
"""Of the recorded length. Files come and go, but these are a filter gone wrong, or samples that are there twice."""


def _is_about_as_long(lab: Lab, before: int | None, now: int | None) -> bool:
    if before is None or now is None or (lab.recorded is not None and lab.recorded.version == 1):
        return before == now
    return _LEAST * before <= now <= _MOST * before


def _length(lab: Lab, name: str) -> int | None:
    """`None` for a stream, whose length is known only where the pool happens to reach its end."""
    return None if lab.pool(name).is_stream else lab.pool(name).length


def _require_length(lab: Lab, name: str, declared: int) -> None:
    pool = lab.pool(name)
    if pool.length is None and len(pool) <= declared:
        warn(f"the length of the stream {name} is not checked: --noether-samples=all reads it to its end")
    elif pool.length != declared:
        actual = f"at least {len(pool)}" if pool.length is None else pool.length
        at = ("contract", "datasets", name, "length")
        raise Violation(f"{name} has {actual} samples, and the contract expects {declared}", at=at)


@check(
    "dataset", per=with_contract(each_dataset, "length", "sample"), after=earlier_contracts("dataset"), real_data=True
)
def contract(lab: Lab, subject: Subject) -> str:
    """The dataset has the length of its contract, and its samples the keys, dtypes, shapes and values.

    Typical cause: a filter that drops samples; a field that was renamed or gained a channel.
    Cannot see: samples outside the pool. A recorded length may fall by a fifth, and grow by half.
    """
    name = subject.dataset
    section = Section(f"a sample of {name}", ("datasets", name, "sample"), partial(observations.samples, name=name))
    rows = section.check(lab)
    drift = value_drift(lab, ("datasets", name, "length"), partial(_length, name=name), partial(_is_about_as_long, lab))
    if (declared := lab.declared.dataset(name).length) is not None:
        _require_length(lab, name, declared)
    return held_to_contract(lab, f"{len(lab.pool(name))} samples", drift + rows)
