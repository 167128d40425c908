"""That an evaluation runs, and gives the right numbers for short and for padded batches."""

import contextlib
import itertools
import math
import re

import torch
from torch import Tensor

from noether_base import tree
from noether_base.describe import describe_all
from pytest_noether.analysis.padding import find_padding
from pytest_noether.analysis.recollation import recollator
from pytest_noether.analysis.structure import skeleton, structure_fault
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, fail, probing, warn
from pytest_noether.engine.outline import Subject, each_callback, each_evaluating_callback
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import Batches, Evaluation
from pytest_noether.recording.callbacks import STRENGTHS, EvaluationLoop, Groups, evaluation_loop, started
from pytest_noether.recording.updates import stepping, train
from pytest_noether.recording.values import is_finite, numeric

_SAME, _NEAR = 1e-4, 1e-2
"""Relative differences: that of rounding in float32, and one within which two formulas cannot be told apart."""
_LEARNING_RATE, _UPDATES = 1e-2, 64
"""With these, Adam fits a small model to a few batches."""


@check(
    "callback",
    per=each_callback,
    after=["model::contract", "trainer::finite_loss", "trainer::every_sample"],
    provides="evaluation",
)
def return_schema(lab: Lab, subject: Subject) -> str:
    """`process_data` returns the same keys and types for every batch, and `process_results` makes finite metrics.

    Typical cause: a key that is returned for some batches only; a division by a count that is zero.
    Cannot see: batches beyond the samples that are read.
    """
    for count in (lab.effort(32, 1), None):  # a rare class may be missing from the first batches
        with started(lab, subject) as (model, evaluator):
            if evaluator.split is None and subject.key is not None:
                return "it builds, and reads no data"
            loop = EvaluationLoop(lab, model, evaluator)
            groups = loop.groups(count or len(loop.pool))
            found = loop.run(loop.batches(groups))
            if (found.error or _not_finite(found)) and sum(map(len, groups)) < len(loop.pool):
                continue
            _judge(loop, groups, found)
            break
    logs = ", ".join(f"{key} {value:.4g}" for key, value in found.logged.items()) or "nothing"
    return "; ".join([*map(describe_all, found.per_batch[:1]), f"logs {logs}"])


def _judge(loop: EvaluationLoop, groups: Groups, found: Evaluation) -> None:
    if found.error is not None:
        if not loop.evaluator.averages_batches:  # without an error, a callback has joined them in a way of its own
            _require_one_structure(loop, groups, found)
        raise found.error
    if key := _not_finite(found):
        summary, batches = f"the metric {key!r} is not finite", loop.batches(groups)
        others = (loop.run(batches, strength) for strength in STRENGTHS[: loop.lab.effort(len(STRENGTHS), 1)])
        if not loop.pool.is_complete and not _broken_results(found):
            warn(f"{summary} on the {len(loop.pool)} samples tried")
        elif any(not (other.error or _not_finite(other)) for other in others) or _is_finite_once_fitted(loop, batches):
            warn(f"{summary} for the untrained model, as a precision is while nothing is predicted")
        else:
            raise Violation(summary, hint="Look for a division by zero, or an unmasked NaN.")
    for key in found.converted[:1]:
        warn(f"{key!r} is a Python number, at which training with the installed Noether stops. Return a tensor.")
    training_set = loop.lab.training_set
    for key in found.logged if loop.pool.name == training_set else ():
        named = set(re.split(r"[\W_]+", key)) & set(loop.lab.outline.datasets)
        if named and training_set not in named:
            warn(f"{key!r} is named after the dataset {min(named)}, but dataset_key is {training_set}")


def _is_finite_once_fitted(loop: EvaluationLoop, batches: Batches) -> bool:
    """Whether the metrics are, once the model has learned these very batches. Some need answers that are right."""
    model = loop.model
    if loop.lab.is_heavy or model.optimizes_by_hand:
        return False
    with contextlib.suppress(Undecided), probing("training on the evaluation batches"):
        rule = stepping(model, torch.optim.Adam(model.trainable.values(), _LEARNING_RATE))
        model.train()
        list(train(model, itertools.islice(itertools.cycle(batch for batch, _ in batches), _UPDATES), rule))
        found = loop.run(batches)
        return not (found.error or _not_finite(found))
    return False


def _require_one_structure(loop: EvaluationLoop, groups: Groups, found: Evaluation) -> None:
    shapes = [skeleton(result) for result in found.per_batch]
    for group, shape in zip(groups, shapes, strict=False):
        kinds = [{name: isinstance(value, Tensor) for name, value in each.items()} for each in (shapes[0], shape)]
        if fault := structure_fault(shapes[0], shape) or (None if kinds[0] == kinds[1] else "has other types"):
            raise Violation(
                f"the result for a batch of {len(group)} {fault}",
                found=[f"the batch is {loop.pool.describe(group)}"],
                hint="Results are joined key by key. Return every key each time, if need be as an empty tensor.",
            )


def _broken_results(found: Evaluation) -> list[str]:
    return [name for result in found.per_batch for name, value in numeric(result).items() if not is_finite(value)]


def _not_finite(found: Evaluation) -> str | None:
    """A logged metric, or a result if nothing is logged. A NaN that `process_results` masks is fine."""
    logs = [key for key, value in found.logged.items() if not math.isfinite(value)]
    return next(iter(logs if found.logged else _broken_results(found)), None)


@check("callback", per=each_evaluating_callback, after=["model::batch_sizes", "callback::return_schema"])
def short_batch(lab: Lab, subject: Subject) -> str:
    """A last batch that is shorter than the others is handled, and does not dilute an average.

    Typical cause: the configured batch size used in a `view` or as a divisor.
    Cannot see: averages of per-batch averages, which are only slightly off.
    """
    with evaluation_loop(lab, subject) as loop:
        size, short = loop.batch_size, loop.remainder or max(loop.batch_size // 2, 2)
        if short >= size:
            raise NotApplicable(f"its batches hold {size}")
        if loop.run(loop.batches([range(size), range(size)])).error:
            raise Undecided("the callback does not finish a pass over two batches")
        if error := loop.run(loop.batches([range(size), range(short)])).error:
            error.add_note(f"for a last batch of {short} after one of {size}")
            raise error
    with evaluation_loop(lab, subject) as loop:
        # Copies of one sample have the same average in batches of any size.
        copies = {count: (recollator(lab, loop.pool.name)([0] * count), count) for count in (size, short)}
        one, two, mixed = (loop.run([copies[n] for n in sizes]) for sizes in ([size], [size, size], [size, short]))
    of_batches = [numeric(result) for result in mixed.per_batch] if loop.evaluator.averages_batches else []
    for key, full in of_batches[0].items() if len(of_batches) == 2 else ():
        is_a_count = not full.is_floating_point()
        if full and not is_a_count and math.isclose(of_batches[1].get(key, 0), full * short / size, rel_tol=_SAME):
            summary = f"{key!r} counts a last batch of {short} as if it held {size} samples"
            warn(f"{summary}, unless it is meant as a sum over the batch")
    for key, value in one.logged.items():
        is_average = value and math.isclose(two.logged.get(key, math.nan), value, rel_tol=_SAME)
        is_the_frameworks = any(key.startswith(name) for result in of_batches for name in result)
        is_diluted = math.isclose(mixed.logged.get(key, 0), value * (size + short) / (2 * size), rel_tol=_SAME)
        if is_average and is_diluted and not is_the_frameworks:
            summary = f"{key!r} counts a last batch of {short} as if it held {size} samples"
            fail(key, Violation(summary, hint="Divide by the number of samples seen, not by the batch size."))
    return f"a batch of {short} after one of {size}"


@check("callback", per=each_evaluating_callback, after=["trainer::ignores_padding"])
def padded_length(lab: Lab, subject: Subject) -> str:
    """A metric that masks the padding divides by the real length, and not by the padded one.

    Typical cause: `(error * mask).mean()`.
    Cannot see: data that is always padded to one length, and metrics that are not means.
    """
    padding = find_padding(tree.tensors(lab.batch(subject.dataset))) if subject.dataset else None
    if padding is None or len(padding.real) != lab.batch_size:
        raise NotApplicable("it reads no padded batches")
    lengths = padding.real.sum(1)
    short, long, filled = int(lengths.argmin()), int(lengths.argmax()), float(lengths.min() / lengths.max())
    with evaluation_loop(lab, subject) as loop:
        runs = [loop.run(loop.batches([pair])) for pair in ([short, short], [long, long], [short, long])]
    if any(run.error for run in runs):
        raise Undecided("the callback does not finish a pass over two samples")
    of_short, of_long, of_both = (run.logged for run in runs)
    if not (keys := [key for key in of_both if key in of_short and key in of_long]):
        raise NotApplicable("it logs no metric")
    for key in keys:
        a, b, both = of_short[key], of_long[key], of_both[key]
        # With equal values it may measure the padding itself.
        is_innocent = math.isclose(a, b, rel_tol=_NEAR) or any(
            math.isclose(both, mean, rel_tol=_NEAR) for mean in ((a + b) / 2, (filled * a + b) / (filled + 1))
        )
        if not is_innocent and math.isclose(both, (filled * a + b) / 2, rel_tol=_SAME):
            summary = f"{key!r} counts the padding as positions with a value of zero"
            found = [f"a short sample gives {a:.4g} and a long one {b:.4g}, but both together {both:.4g}"]
            hint = f"Divide by the number of real positions, which {padding.marker} gives."
            fail(key, Violation(summary, found=found, hint=hint))
    return f"{', '.join(keys)} of a short and a long sample, apart and together"
