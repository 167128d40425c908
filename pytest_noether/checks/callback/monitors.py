"""Callbacks and schedules that act on a logged metric."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.outline import Outline, Subject, each_callback
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import Batches, Monitor
from pytest_noether.recording.callbacks import EvaluationLoop, evaluation_loop, started
from pytest_noether.recording.short_run import shortened
from pytest_noether.recording.updates import stepping, train

_BATCHES = 3
"""Few enough for a small model to fit them."""
_MOST_EPOCHS = 16
"""A run that validates or reads more rarely is made to do so by then."""
_LEARNING_RATE, _UPDATES_PER_POINT, _POINTS = 1e-2, 4, 16
"""With these, Adam fits most small models to a few batches."""
_MOST_POINTS = 64
"""For one that takes longer."""
_BETTER = 0.05
"""A metric that improves by this part of its size has shown its direction."""
_LEARNED = 0.5
"""The part by which the loss must fall before the opposite counts."""
_WORSE = 0.15
"""The part by which the metric must worsen meanwhile. It may take back that part of its way at any point."""
_FEWEST_VALUES = 3
"""One jump may be a threshold that a class crosses."""


def _names_a_metric(section: Any) -> bool:
    """Whether a callback's section does, or that of a callback inside it."""
    if isinstance(section, list):
        return any(map(_names_a_metric, section))
    return isinstance(section, dict) and ("metric_key" in section or _names_a_metric(section.get("eval_callbacks")))


def _monitoring_callbacks(outline: Outline) -> Iterator[Subject]:
    subjects = list(each_callback(outline))
    yield from (each for each in subjects if each.key is not None and _names_a_metric(outline.callbacks[each.key]))
    if outline.may_train_itself:  # with no dataset, since a monitor is also checked where nothing validates
        validates = any(each.key is None for each in subjects)
        yield Subject("validation_step" if validates else "training_step", ("model", "kind"))


@check("callback", per=_monitoring_callbacks, after=["callback::return_schema"])
def monitored_metric(lab: Lab, subject: Subject) -> str:
    """A best checkpoint, an early stopper or a plateau schedule finds its metric, and knows which way is better.

    Typical cause: `val/loss` for `val_loss`; `direction: max` on an error; the default `mode="min"` on an accuracy.
    Cannot see: the direction of a training metric, or with a large model. A name logged under a condition only warns.
    """
    with lab.restored() as model:
        watcher = model.evaluator(subject.key)
        monitors, keys = watcher.monitors, watcher.needed_metrics
        can_fit = not (lab.is_heavy or model.optimizes_by_hand)
    sources = [each for each in list(each_callback(lab.outline))[: subject.key] if each.dataset]
    pairs = [pair for source in sources if monitors for pair in _logged_by(lab, source, monitors, watcher.interval)]
    if keys and not (pairs and watcher.interval):  # or else the intervals have shown that it is logged in time
        _require_logged(lab, subject)
    doubts = []
    for source, monitor in pairs if can_fit else ():
        with evaluation_loop(lab, source) as loop:
            if not _shows_its_direction(loop, monitor, loop.batches(loop.groups(_BATCHES))):
                doubts.append(f"{monitor.key!r} is logged, but a short fit does not show which way it gets better")
    if doubts:
        raise Undecided(doubts[0])
    if not (keys or pairs):
        raise NotApplicable("nothing needs a logged metric")
    wishes = ", ".join(f"{each.who} wants the {each.direction} of {each.key}" for each in monitors)
    return wishes or f"{', '.join(keys)} is watched"


def _logged_by(
    lab: Lab, source: Subject, monitors: Sequence[Monitor], interval: float | None
) -> list[tuple[Subject, Monitor]]:
    """The monitors whose metric an evaluation logs. They read it once in `interval` updates."""
    with started(lab, source) as (model, evaluator):
        if evaluator.split is None:
            return []
        loop = EvaluationLoop(lab, model, evaluator)
        logged = loop.run(loop.batches(loop.groups(lab.effort(_BATCHES, 1)))).logged
    served = [monitor for monitor in monitors if monitor.key in logged]
    if served and interval and evaluator.interval and interval % evaluator.interval:
        summary = f"{served[0].key!r} is read every {interval:g} updates, but logged every {evaluator.interval:g}"
        raise Violation(summary, hint="Give both callbacks the same interval.")
    return [(source, monitor) for monitor in served]


def _require_logged(lab: Lab, subject: Subject) -> None:
    with lab.restored() as model, probing("the short run that shows what is logged"):
        run = replace(shortened(lab, first_samples=True), epochs=lab.effort(_MOST_EPOCHS, 2))
        missing = model.evaluator(subject.key).missing_metrics(lab.project, run)
    if certain := [each for each in missing if not each.is_conditional]:
        first, *others = certain
        found = [f"{other.who} monitors {other.key!r}, which is not logged either" for other in others]
        summary = f"{first.who} monitors {first.key!r}, which is not logged by the time it is read"
        raise Violation(summary, found=[*found, *first.evidence], hint=first.hint)
    for each in missing:
        warn(f"{each.who} monitors {each.key!r}, which is logged under a condition that a short run does not meet")


def _shows_its_direction(loop: EvaluationLoop, monitor: Monitor, batches: Batches) -> bool:
    """Fit the model to the very batches that are evaluated. It fails if the metric then steadily gets 'worse'."""
    model, sign = loop.model, 1 if monitor.direction == "min" else -1
    rule = stepping(model, torch.optim.Adam(model.trainable.values(), _LEARNING_RATE))
    # The model stays in eval mode, so that the loss is that of the evaluated model.
    updates = train(model, itertools.cycle(batch for batch, _ in batches), rule, seed=lambda _: 0, advance=False)
    losses: list[float] = []
    values: list[float] = []
    on_the_way: set[float] = set()

    def measure() -> float:
        return sign * loop.run(batches).logged.get(monitor.key, math.nan)

    def has_learned() -> bool:
        return losses[0] - losses[-1] > _LEARNED * abs(losses[0])

    for point in range(_MOST_POINTS):
        if point >= _POINTS and has_learned():
            break
        values.append(measure())
        if not math.isfinite(values[-1]) or values[0] - values[-1] > _BETTER * abs(values[0]):
            return math.isfinite(values[-1])
        totals = []
        with probing("training on the evaluation batches"):
            for update in itertools.islice(updates, _UPDATES_PER_POINT):
                if not update.is_finite:
                    return False
                totals.append(update.losses["total"])
                if point == 0:  # on easy data, these updates make all the difference
                    on_the_way.add(measure())
        losses.append(statistics.fmean(totals))
    first, last = values[0], values[-1]
    # A rare class's recall drops to zero while a model learns that the class is rare.
    is_worse = last - first > _WORSE * max(abs(first), abs(last)) and last != 0
    is_steady = all(max(values[: at + 1]) - value <= _WORSE * (last - first) for at, value in enumerate(values))
    if not (has_learned() and is_worse and is_steady and len({*values, *on_the_way}) >= _FEWEST_VALUES):
        return False
    course = f"from {sign * first:.3g} to {sign * last:.3g}"
    raise Violation(
        f"{monitor.who} takes the {monitor.direction} of {monitor.key!r} for the best, which is the worst",
        found=[f"as the loss falls from {losses[0]:.3g} to {losses[-1]:.3g}, it goes {course}"],
        hint=monitor.remedy,
    )
