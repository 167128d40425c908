"""Callbacks that act on a logged metric."""

import contextlib
from collections.abc import Iterator

from pytest_noether.checks.callback import AFTER_THE_LOSS
from pytest_noether.findings import NotApplicable, Violation
from pytest_noether.lab import Lab
from pytest_noether.outline import Outline, Subject, each_callback
from pytest_noether.probes.firing import period
from pytest_noether.probes.monitors import Monitor, against_the_metric, monitors
from pytest_noether.registry import check


def _monitoring_callbacks(outline: Outline) -> Iterator[Subject]:
    return (each for each in each_callback(outline) if each.key is None or "metric_key" in outline.callbacks[each.key])


@check("callback", per=_monitoring_callbacks, after=AFTER_THE_LOSS)
def monitored_metric(lab: Lab, subject: Subject) -> str:
    """A best checkpoint or an early stopper finds its metric, and knows which way is better.

    Typical cause: `direction: max` on an error; Lightning's default `mode="min"` on an accuracy.
    Cannot see: metrics of the training step, and the direction where the model is large or slow to fit a batch.
    """
    watching = monitors(lab.specimen, subject)
    for monitor in watching:
        earlier = [subject] if subject.key is None else list(each_callback(lab.outline))[: subject.key]
        for source in (each for each in earlier if each.dataset):
            with contextlib.suppress(NotApplicable):
                _judge_monitor(lab, subject, monitor, source)
    return (
        ", ".join(f"{each.who} wants the {each.direction} of {each.key}" for each in watching) or "nothing is watched"
    )


def _judge_monitor(lab: Lab, subject: Subject, monitor: Monitor, source: Subject) -> None:
    evidence = against_the_metric(lab, monitor, source)
    if subject.key is not None:
        configs, counter = lab.specimen.config.trainer.callbacks, lab.specimen.trainer.update_counter
        wanted, logged = (period(configs[each.key], counter) for each in (subject, source))
        if wanted and logged and wanted % logged:
            summary = f"{monitor.key!r} is read every {wanted:g} updates, but logged every {logged:g}"
            raise Violation(summary, hint="Give both callbacks the same interval.")
    if evidence:
        raise monitor.reversed(evidence)
