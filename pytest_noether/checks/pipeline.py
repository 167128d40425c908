"""That a pipeline makes usable batches."""

from typing import Any

from torch import Tensor

from noether import tree
from noether.adapters.routing import pick
from noether.data import MultiStagePipeline
from noether.development.describe import describe, describe_all, dtype_name
from pytest_noether.checks.dataset_reads import require_picklable
from pytest_noether.checks.dataset_splits import require_same_scale
from pytest_noether.checks.normalizer import FAILING_MEAN
from pytest_noether.findings import Violation
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_pipeline, held_back_only, training_only
from pytest_noether.probes import reads
from pytest_noether.probes.chains import channel_rows
from pytest_noether.probes.layout import skeleton
from pytest_noether.probes.passes import stated_roles
from pytest_noether.probes.search import Positions, smallest_batch
from pytest_noether.probes.statistics import moments
from pytest_noether.probes.values import brief, changed, close, numeric
from pytest_noether.registry import check

_LARGE_SAMPLE = 2**16
_STATISTICS_SAMPLES = 64


def structure_fault(usual: dict[str, Any], other: dict[str, Any]) -> str | None:
    """How two skeletons differ in keys, dtypes or ranks. `None` may stand in for a value."""
    if odd := sorted(usual.keys() ^ other.keys()):
        return f"{'lacks' if odd[0] in usual else 'gains'} the key {odd[0]!r}"
    for name, value in other.items():
        expected = usual[name]
        if isinstance(value, Tensor) and isinstance(expected, Tensor):
            if (value.ndim, dtype_name(value)) != (expected.ndim, dtype_name(expected)):
                return f"has {name!r} as {describe(value)}, where a full batch has {describe(expected)}"
    return None


class _Collation:
    """Tries batches of a pool against the first one that collated."""

    def __init__(self, lab: Lab, name: str) -> None:
        self._lab, self.pool = lab, lab.pool(name)
        self._usual: dict[str, Any] | None = None
        self._faults: dict[Positions, Exception] = {}

    def fails(self, positions: Positions) -> bool:
        try:
            found = skeleton(self._lab.batch_of(self.pool.name, positions), len(positions))
        except Exception as error:
            self._faults[positions] = error
            return True
        self._usual = self._usual or found
        is_list_of_samples = all(name.isdigit() for name in found) and len(found) == len(positions) != len(self._usual)
        if fault := None if is_list_of_samples else structure_fault(self._usual, found):
            hint = "A bare squeeze() also removes the batch axis." if len(positions) == 1 else None
            self._faults[positions] = Violation(f"a batch of {len(positions)} {fault}", hint=hint)
        return bool(fault)

    def require(self, first: list[Positions], examples: int) -> None:
        sizes = range(1, max(self._lab.batch_size, 2) + 1)
        worst = smallest_batch(range(len(self.pool)), sizes, self.fails, examples=examples, first=first)
        if worst is not None:
            self._faults[worst].add_note(f"the smallest such batch is {self.pool.describe(worst)}")
            raise self._faults[worst]


@check("pipeline", per=each_pipeline, gate=True, real_data=True)
def shapes(lab: Lab, subject: Subject) -> str:
    """Batches of any size collate to the same keys, dtypes and ranks, and hold what the model and the loss ask for.

    Typical cause: a bare `squeeze()`; samples of unequal size with no padding; a key that is not collated.
    Cannot see: wrong values in the right shapes.
    """
    lab.pipeline(subject.dataset)
    collation = _Collation(lab, subject.dataset)
    pool, size = collation.pool, min(lab.batch_size, len(collation.pool))
    last = min((pool.length or 0) % lab.batch_size or max(size - 1, 1), size)
    first = [tuple(range(count)) for count in (size, 1, last)]
    collation.require(first, examples=3 if pool.largest > _LARGE_SAMPLE else 8)
    batch = lab.batch(subject.dataset, size)
    if subject.dataset == lab.training_set:
        for section, key in (
            ("model", "forward_properties"),
            ("trainer", "forward_properties"),
            ("trainer", "target_properties"),
        ):
            pick(batch, getattr(getattr(lab.config, section), key, None) or [], (section, key))
    lab.figure("shapes", lambda: {"sample": describe_all(pool.samples[0]), "batch": describe_all(batch)})
    return describe_all(batch)


@check("pipeline", per=each_pipeline, gate=True, real_data=True)
def every_sample(lab: Lab, subject: Subject) -> str:
    """Every sample of the pool collates with the others, the rare ones too.

    Typical cause: one scan has fewer points than the sampler keeps.
    Cannot see: samples outside the pool.
    """
    collation = _Collation(lab, subject.dataset)
    count, size = len(collation.pool), max(lab.batch_size, 2)
    size *= 1 if collation.pool.largest > _LARGE_SAMPLE else 4
    # Each batch shares its first sample with the one before, so that an odd sample always has company.
    collation.require(
        [tuple(range(start, min(start + size, count))) for start in range(0, max(count - 1, 1), size - 1)], 0
    )
    return f"{count} samples collated"


@check("pipeline", per=each_pipeline, real_data=True)
def leaves_samples(lab: Lab, subject: Subject) -> None:
    """Collating does not change the data that the data set stores.

    Typical cause: a collate function that pads a list or scales a tensor in place.
    Cannot see: streams.
    """
    name, read = subject.dataset, reads.reader(lab, subject.dataset)
    before, again = read(0, 0), read(0, 0)
    lab.pipeline(name)([lab.read(name, index) for index in lab.pool(name).indices[: lab.batch_size]])
    if not changed(before, again) and (spoilt := changed(before, read(0, 0))):
        hint = "The change adds up from epoch to epoch. Build new values instead of editing the samples."
        raise Violation(f"collating a sample changes {spoilt[0]!r} inside the data set", hint=hint)


@check("pipeline", per=each_pipeline, real_data=True)
def picklable(lab: Lab, subject: Subject) -> str:
    """A pipeline for which loader workers are configured can be sent to them.

    Typical cause: a lambda as a processor or collate function.
    Cannot see: workers that the config does not ask for.
    """
    return require_picklable(lab, subject.dataset, lab.pipeline(subject.dataset), "pipeline")


@check("pipeline", per=training_only(each_pipeline), after=["normalizer::means"], real_data=True)
def normalised_once(lab: Lab, subject: Subject) -> None:
    """The pipeline does not repeat a data set's normalizer, and its own standardisation fits the data.

    Typical cause: the same statistics in `dataset_normalizers` and in a processor.
    Cannot see: a handwritten normalisation with other statistics.
    """
    pool, pipeline = lab.pool(), lab.pipeline(subject.dataset)
    alone = numeric(lab.batch_of(subject.dataset, [0]))
    for key, record in pool.chains.items():
        if key in alone and key in pool.columns and alone[key].numel() == (given := pool.columns[key][0]).numel():
            made = alone[key].reshape(given.shape)
            is_repeated = all(step.output_range is None for step in record.chain.transforms) and not close(made, given)
            if is_repeated and close(made, record.chain(given.clone())):
                found = [f"the data set gives {brief(given)}", f"the batch holds   {brief(made)}"]
                raise Violation(
                    f"the pipeline normalises {key!r} a second time", found=found, hint="Keep one of the two."
                )
    if not isinstance(pipeline, MultiStagePipeline):
        return
    last_steps = [*pipeline.sample_processors, *pipeline.batch_processors]
    items = [item for step in last_steps if getattr(step, "standardizes", False) for item in step.items]  # type: ignore[attr-defined]
    for item in (item for item in items if item in alone):
        column = _collated_alone(lab, subject.dataset)[item]
        measured = moments([channel_rows(value, tuple(value.shape[-1:])) for value in column])
        if (measured.mean_beyond(FAILING_MEAN) & ~measured.is_discrete).any():
            summary = f"{item!r} has mean {brief(measured.mean)} after the pipeline standardises it, not 0"
            raise Violation(summary, hint="Its statistics do not fit what reaches it.")


def _collated_alone(lab: Lab, name: str) -> dict[str, list[Tensor]]:
    def collate() -> dict[str, list[Tensor]]:
        pool = lab.pool(name)
        count = min(len(pool), _STATISTICS_SAMPLES if pool.largest < _LARGE_SAMPLE else lab.batch_size)
        batches = [numeric(lab.collate(name, [sample])) for sample in pool.samples[:count]]
        return {key: [batch[key] for batch in batches] for key in batches[0] if all(key in batch for batch in batches)}

    return lab.once(("collated alone", name), collate)


@check(
    "pipeline",
    per=held_back_only(each_pipeline),
    after=["dataset::same_scale", "pipeline::normalised_once"],
    real_data=True,
)
def same_scale(lab: Lab, subject: Subject) -> str | None:
    """An evaluation split with a pipeline of its own still reaches the model on the training data's scale.

    Typical cause: the normalisation sits in the training pipeline, beside the augmentations.
    Cannot see: a difference in one channel of many.
    """
    sections = [lab.outline.datasets[name].get("pipeline") for name in (lab.training_set, subject.dataset)]
    if sections[0] == sections[1] and not lab.outline.has_datamodule:
        return "it shares the training pipeline"
    train = _collated_alone(lab, lab.training_set)
    targets = stated_roles(lab, tree.leaves(lab.batch())).targets
    require_same_scale(train, _collated_alone(lab, subject.dataset), subject.dataset, targets)
    return None
