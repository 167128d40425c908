"""That collating makes usable batches of all samples, and leaves the samples alone."""

import traceback
from collections.abc import Iterable
from typing import Any

from noether_base.building.routing import pick
from noether_base.describe import describe_all
from pytest_noether.analysis import reads
from pytest_noether.analysis.pictures import pictures_of
from pytest_noether.analysis.search import Positions, smallest_batch
from pytest_noether.analysis.structure import skeleton, structure_fault
from pytest_noether.engine.findings import Undecided, Violation, warn
from pytest_noether.engine.outline import Subject, each_pipeline
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.values import Fields, changed

_WATCHED = 4
"""Samples that are read again after each collation."""


def _origin(error: BaseException) -> traceback.FrameSummary | None:
    return next(reversed(traceback.extract_tb(error.__traceback__)), None)


class _Collation:
    """Tries batches of a split's samples against a full one."""

    def __init__(self, lab: Lab, name: str) -> None:
        self._lab, self.pool = lab, lab.pool(name)
        size = min(len(self.pool), lab.batch_size_of(name))
        self.size = size if lab.makes_batch(name, size) else lab.batch_size_of(name)
        self._usual: tuple[dict[str, Any], bool] | None = None
        self._faults: dict[Positions, BaseException] = {}

    def _fault(self, positions: Positions) -> BaseException | None:
        try:
            batch = self._lab.batch_of(self.pool.name, positions)
        except Undecided as refusal:
            error = refusal.__cause__  # it counts only as a smaller example of what a real batch has raised
            return error if error and _origin(error) in map(_origin, self._faults.values()) else None
        except Exception as error:
            return error
        # A list as long as the batch may hold its samples, or by chance as many fields.
        found, lists_samples = skeleton(batch), isinstance(batch, list | tuple) and len(batch) == len(positions)
        usual, usually_lists = self._usual = self._usual or (found, lists_samples)
        fault = structure_fault(usual, found)
        if fault is None or (lists_samples and usually_lists and usual.keys() != found.keys()):
            return None
        hint = "A bare squeeze() also removes the batch axis." if len(positions) == 1 else None
        return Violation(f"a batch of {len(positions)} {fault}", hint=hint)

    def _fails(self, positions: Positions) -> bool:
        if fault := self._fault(positions):
            self._faults[positions] = fault
        return fault is not None

    def require(self, batches: Iterable[Positions], examples: int = 0) -> None:
        """Raise the fault of the smallest batch that has one. `examples` more batches are drawn at random."""
        first, sizes = [tuple(range(self.size)), *batches], range(1, self.size + 1)
        worst = smallest_batch(range(len(self.pool)), sizes, self._fails, examples=examples, first=first)
        if worst is not None:
            self._faults[worst].add_note(f"the smallest such batch is {self.pool.describe(worst)}")
            raise self._faults[worst]


@check("pipeline", per=each_pipeline, real_data=True, provides="batches", after=["dataset::dtypes", "dataset::sizes"])
def shapes(lab: Lab, subject: Subject) -> str:
    """Batches up to the configured size have the same keys, dtypes and ranks, and what the model and loss ask for.

    Typical cause: a bare `squeeze()`; samples of unequal size with no padding; a key that is not collated.
    Cannot see: wrong values in the right shapes. An exception on a size that the run never makes does not count.
    """
    collation = _Collation(lab, subject.dataset)
    pool, size = collation.pool, collation.size
    short = [tuple(range(count)) for count in range(1, size) if count == 1 or lab.makes_batch(pool.name, count)]
    collation.require(short[:1] + short[1:][-1:], examples=3 if pool.is_heavy else 8)
    batch = lab.batch(subject.dataset, size)
    if subject.dataset == lab.training_set:
        section = "model" if "forward_properties" in (lab.outline.values.get("model") or ()) else "trainer"
        pick(batch, lab.project.declared_inputs, (section, "forward_properties"))
        pick(batch, lab.project.declared_targets, ("trainer", "target_properties"))
    lab.figure("shapes", lambda: {"sample": describe_all(pool.samples[0]), "batch": describe_all(batch)})
    if lab.settings.report_samples:
        lab.figure("samples", lambda: pictures_of(lab, subject.dataset, batch, size))
    return describe_all(batch)


@check("pipeline", per=each_pipeline, after=["pipeline::shapes", "dataset::dtypes", "dataset::sizes"], real_data=True)
def every_sample(lab: Lab, subject: Subject) -> str:
    """Every sample that was read collates with the others, the rare ones too.

    Typical cause: one scan has fewer points than the sampler keeps.
    Cannot see: samples beyond `--noether-samples`.
    """
    collation = _Collation(lab, subject.dataset)
    count, size = len(collation.pool), collation.size
    # Each batch shares a sample with the one before, so that a run of odd samples also meets the usual ones.
    collation.require(tuple(range(start, start + size)) for start in range(0, count, max(size - 1, 1)))
    return f"{count} samples collated"


@check("pipeline", per=each_pipeline, after=["dataset::stateless"], real_data=True)
def leaves_samples(lab: Lab, subject: Subject) -> str:
    """Collating does not change the data that the dataset stores.

    Typical cause: a collate function that pads a list or scales a tensor in place.
    Cannot see: streams. A change that happens only once, such as a cut or a clamp, only warns.
    """
    step, collate = reads.reading(lab, subject.dataset), lab.split(subject.dataset).collate
    indices = step.pool.indices[: lab.batch_size_of(subject.dataset)]

    def stored() -> list[Fields]:
        return [step.draw(position, 0) for position in range(min(len(indices), _WATCHED))]

    def after_collating() -> list[Fields]:
        samples = [lab.read(subject.dataset, index) for index in indices]
        with lab.collating(subject.dataset, len(indices)):
            collate(samples)
        return stored()

    before, once = stored(), after_collating()
    if not any(before):
        raise Undecided("a sample holds no numbers to compare")
    spoilt = [(at, name) for at, old in enumerate(before) for name in changed(old, once[at]) if name in old]
    if not spoilt:
        return f"{len(before)} samples read the same after collating"
    if any(any(map(changed, once, stored())) for _ in range(reads.SEEDS)):
        raise Undecided("two reads of a sample differ anyway, also under the same seed")
    lasting = [name for at, name in spoilt if name not in once[at] or once[at][name].numel() > before[at][name].numel()]
    lasting = lasting or [name for names in map(changed, once, after_collating()) for name in names]
    summary = f"collating a sample changes {lasting[0] if lasting else spoilt[0][1]!r} inside the dataset"
    if lasting:
        hint = "The change carries over to later epochs. Build new values instead of editing the samples."
        raise Violation(summary, hint=hint)
    warn(summary)
    return "a second collation changes nothing more"
