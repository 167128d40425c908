"""Callbacks that evaluate the model, keep copies of it, or watch its metrics."""

import contextlib
import difflib
import math
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from noether import tree
from noether.core.callbacks import PeriodicCallback
from noether.development.describe import describe_all
from noether.development.layers import ForwardTap
from pytest_noether.checks.model_state import require_one_device, stranded
from pytest_noether.checks.pipeline import structure_fault
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab, awaken
from pytest_noether.outline import Outline, Subject, each_callback, each_evaluating_callback
from pytest_noether.probes.callbacks import Batches, Caller, Driver, Evaluation, Groups
from pytest_noether.probes.devices import watch_for
from pytest_noether.probes.firing import period
from pytest_noether.probes.inspection import blend_with_itself, driver_for, inspection, play_round, views_of_weights
from pytest_noether.probes.layout import recollator, skeleton
from pytest_noether.probes.monitors import Monitor, monitors, wrong_way
from pytest_noether.probes.rates import run_length
from pytest_noether.probes.state import fingerprint
from pytest_noether.probes.values import changed, is_finite, numeric
from pytest_noether.registry import check

# A loss that is broken would break a callback that evaluates it.
_AFTER = ["trainer::finite_loss", "trainer::every_sample"]
_STRENGTHS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
"""Of the noise that makes other weights. A coarse metric needs several tries to move."""
_ENOUGH_SAMPLES = 256
_MISSPELT = 0.9
"""How alike a method's name must be to a hook's."""


def _noether_callbacks(outline: Outline) -> Iterator[Subject]:
    return (subject for subject in each_callback(outline) if subject.key is not None)


def _own_callbacks(outline: Outline) -> Iterator[Subject]:
    return (subject for subject in _noether_callbacks(outline) if not outline.is_built_in(subject.key))


def _monitoring_callbacks(outline: Outline) -> Iterator[Subject]:
    return (each for each in each_callback(outline) if each.key is None or "metric_key" in outline.callbacks[each.key])


@check("callback", per=each_callback, after=_AFTER, gate=True)
def return_schema(lab: Lab, subject: Subject) -> str:
    """`process_data` returns the same keys and types for every batch, and `process_results` makes finite metrics.

    Typical cause: a key that is returned for some batches only; a division by a count that is zero.
    Cannot see: batches outside the pool.
    """
    try:
        driver = driver_for(lab, subject)
    except NotApplicable:
        return "it builds, and reads no data"
    groups = driver.groups(lab.effort(32, 1))
    found = _checked_run(driver, groups)
    if (found.error or _not_finite(found)) and sum(map(len, groups)) < len(driver.pool):
        driver = driver_for(lab, subject)  # a rare class may be missing from the first batches
        found = _checked_run(driver, groups := driver.groups(len(driver.pool)))
    if found.error is not None:
        raise found.error
    if bad := _not_finite(found):
        _judge_not_finite(driver, groups, found, bad)
    _warn_of_another_split(lab, driver, found)
    logs = ", ".join(f"{key} {value:.4g}" for key, value in found.logged.items()) or "nothing"
    return "; ".join([*map(describe_all, found.per_batch[:1]), f"logs {logs}"])


def _checked_run(driver: Driver, groups: Groups) -> Evaluation:
    found = driver.run(driver.batches(groups))
    shapes = [] if driver.rig.is_lightning else [skeleton(result, -1) for result in found.per_batch]
    for group, shape in zip(groups, shapes, strict=False):
        kinds = [{name: isinstance(value, Tensor) for name, value in each.items()} for each in (shapes[0], shape)]
        fault = structure_fault(shapes[0], shape) or (None if kinds[0] == kinds[1] else "has other types")
        if fault and found.error is not None:  # a callback may join its results in a way of its own
            raise Violation(
                f"the result for a batch of {len(group)} {fault}",
                found=[f"the batch is {driver.pool.describe(group)}"],
                hint="Results are joined key by key. Return every key each time, if need be as an empty tensor.",
            )
    return found


def _broken_results(found: Evaluation) -> list[str]:
    return [name for result in found.per_batch for name, value in numeric(result).items() if not is_finite(value)]


def _not_finite(found: Evaluation) -> str | None:
    """A logged metric, or a result if nothing is logged. A NaN that `process_results` masks is fine."""
    logs = [key for key, value in found.logged.items() if not math.isfinite(value)]
    return next(iter(logs if found.logged else _broken_results(found)), None)


def _judge_not_finite(driver: Driver, groups: Groups, found: Evaluation, key: str) -> None:
    summary = f"the metric {key!r} is not finite"
    if not driver.pool.is_complete and not _broken_results(found):
        warn(f"{summary} on the {len(driver.pool)} samples tried")
    elif any(
        not (other.error or _not_finite(other)) for other, _ in _under_other_weights(driver, driver.batches(groups))
    ):
        warn(f"{summary} for the untrained model, as a precision is while nothing is predicted")
    else:
        raise Violation(summary, hint="Look for a division by zero, or an unmasked NaN.")


def _warn_of_another_split(lab: Lab, driver: Driver, found: Evaluation) -> None:
    for key in found.logged if driver.pool.name == lab.training_set else ():
        named = set(re.split(r"[\W_]+", key)) & set(lab.config.datasets)
        if named and lab.training_set not in named:
            warn(f"{key!r} is named after the data set {min(named)}, but dataset_key is {lab.training_set}")


@check("callback", per=_noether_callbacks, gate=True)
def fires(lab: Lab, subject: Subject) -> None:
    """The callback defines a hook that the loop calls, and its interval ends within the run.

    Typical cause: a misspelt `periodic_callback`.
    Cannot see: conditions inside the hooks. An interval that is longer than the run only warns.
    """
    rig = lab.rig()
    callback, length = rig.callback(subject.key), run_length(rig)
    every = period(callback, rig.trainer.update_counter) if isinstance(callback, PeriodicCallback) else None
    if every and length and every > length.updates:
        warn(f"{subject.name} is due every {every:.0f} updates, and the run ends after {length.updates}")
    ours = next(base for base in type(callback).__mro__ if base.__module__.startswith("noether."))
    hooks = {name for name in dir(ours) if not name.startswith("_")}
    written = {name for name in dir(type(callback)) if getattr(type(callback), name) is not getattr(ours, name, None)}
    for name in sorted(written - hooks):
        for hook in difflib.get_close_matches(name, hooks - written, 1, _MISSPELT):
            summary = f"the loop never calls {name}, and {type(callback).__name__} does not define {hook}"
            if not written & hooks:
                raise Violation(summary, hint="Rename the method.")
            if not name.startswith("_"):
                warn(summary)


@check("callback", per=each_evaluating_callback, gate=True)
def leaves_model(lab: Lab, subject: Subject) -> None:
    """An evaluation leaves the weights, the buffers and the mode of the model as they were.

    Typical cause: `model.train()` to sample dropout, which also updates the batch statistics.
    Cannot see: callbacks that read no data set, or report nothing about the training set. They may mean to change it.
    """
    found = inspection(lab, subject)
    if found.moved:
        summary = f"the callback changes {len(found.moved)} of the model's weights and buffers"
        if not (found.is_silent and subject.dataset == lab.training_set):
            hint = "Evaluation data leaks into the model." + (" It ran in training mode." if found.ran_training else "")
            raise Violation(summary, found=found.moved, hint=hint)
        warn(f"{summary}, which is right only if it is there to calibrate them")
    if found.switched:
        raise Violation("the callback changes which parameters are trainable", found=found.switched)
    if found.left_training:
        hint = "Later batches and callbacks are then evaluated with dropout on. The loop restores the mode itself."
        raise Violation(f"the callback leaves {found.left_training[0]} in training mode", hint=hint)


@check("callback", per=each_evaluating_callback, gate=True)
def eval_mode(lab: Lab, subject: Subject) -> None:
    """Metrics are not computed from a single pass with dropout on.

    Typical cause: `model.train()` before the forward pass, and `model.eval()` after it.
    Cannot see: a callback that makes several passes, as Monte Carlo dropout does.
    """
    if where := inspection(lab, subject).lone_dropout:
        hint = "The loop has put the model in eval mode. Leave it there, or average several passes."
        raise Violation("the callback evaluates the model in training mode", found=[f"with {where}"], hint=hint)


@check("callback", per=each_evaluating_callback, gate=True)
def comparisons(lab: Lab, subject: Subject) -> None:
    """A metric compares each prediction with its own target, and picks a class along the class axis.

    Typical cause: `(n, 1)` predictions against `(n,)` labels; an argmax over the one logit of a binary classifier.
    Cannot see: metrics that are computed in NumPy, and axes that are swapped and have the same length.
    """
    for slip, where in inspection(lab, subject).slips:
        raise Violation(f"the metric {slip}", found=[where], hint="Check the shapes and axes on both sides.")


@check("callback", per=each_evaluating_callback)
def leaves_randomness(lab: Lab, subject: Subject) -> None:
    """An evaluation does not leave a global generator at a fixed seed.

    Typical cause: `torch.manual_seed(0)` for repeatable validation noise.
    Cannot see: callbacks that read no data set. It only warns in our loop, which seeds every update itself.
    """
    for name in inspection(lab, subject).reseeded[:1]:
        summary = f"the evaluation leaves the global generator of {name} at a fixed seed"
        hint = "Use a generator of its own, or torch.random.fork_rng()."
        if subject.key is None:
            raise Violation(summary, found=["every later epoch then draws the same random numbers"], hint=hint)
        warn(f"{summary}. {hint}")


@check("callback", per=each_evaluating_callback)
def short_batch(lab: Lab, subject: Subject) -> None:
    """A last batch that is shorter than the others is handled, and does not dilute an average.

    Typical cause: the configured batch size used in a `view` or as a divisor.
    Cannot see: averages of per-batch averages, which are only slightly off.
    """
    driver = driver_for(lab, subject)
    size, short = driver.size, driver.remainder or max(driver.size // 2, 2)
    if short >= size:
        return
    if error := driver.run(driver.batches([range(size), range(short)])).error:
        driver = driver_for(lab, subject)
        if driver.run(driver.batches([range(size), range(size)])).error:
            raise NotApplicable("the callback needs more than two batches")
        error.add_note(f"for a last batch of {short} after one of {size}")
        raise error
    # Copies of one sample have the same average in batches of any size.
    copies = {count: (recollator(lab, driver.pool.name)([0] * count), count) for count in (size, short)}
    one, two, mixed = (driver.run([copies[n] for n in sizes]) for sizes in ([size], [size, size], [size, short]))
    for key, value in one.logged.items():
        is_average = value and math.isclose(two.logged.get(key, math.nan), value, rel_tol=1e-4)
        if is_average and math.isclose(mixed.logged.get(key, 0), value * (size + short) / (2 * size), rel_tol=1e-3):
            summary = f"{key!r} counts a last batch of {short} as if it held {size} samples"
            if not (driver.rig.is_lightning and key in (one.per_batch[0] or ())):
                raise Violation(summary, hint="Divide by the number of samples seen, not by the batch size.")
            warn(f"{summary}, unless it is meant as a sum over the batch")


def _watched_run(driver: Driver, batches: Batches) -> tuple[Evaluation, list[object]]:
    """An evaluation, and fingerprints of what the model gave in it."""
    with ForwardTap(driver.rig.model) as tap:
        found = driver.run(batches)
    return found, [fingerprint(output) for call in tap.calls[:1] for output in numeric(call.output).values()]


def _under_other_weights(
    driver: Driver, batches: Batches, tries: int = len(_STRENGTHS)
) -> Iterator[tuple[Evaluation, list[object]]]:
    for strength in _STRENGTHS[: driver.lab.effort(tries, 1)]:
        with driver.shaken(strength):
            watched = _watched_run(driver, batches)
        yield watched


def _numbers(found: Evaluation) -> dict[str, Tensor]:
    return numeric({"results": tuple(found.per_batch), "logged": found.logged})


@check("callback", per=each_evaluating_callback, gate=True)
def depends_on_model(lab: Lab, subject: Subject) -> str:
    """A callback that runs the model gives other results for other weights.

    Typical cause: the target is compared with itself; predictions are cached from the first evaluation.
    Cannot see: one metric among several that ignores the model. A callback that never runs it, or counts, only warns.
    """
    driver = driver_for(lab, subject)
    # A metric of a rare class moves only on the few batches that hold one.
    for count, tries in ((lab.effort(2, 1), 2), (lab.effort(128, 2), len(_STRENGTHS))):
        batches = driver.batches(driver.groups(count))
        (first, outputs), results_move, outputs_move = _watched_run(driver, batches), False, False
        if not (first.error or _numbers(first)):
            raise NotApplicable("the callback returns and logs no numbers")
        for other, other_outputs in _under_other_weights(driver, batches, tries):
            results_move |= bool(changed(_numbers(first), _numbers(other)))
            outputs_move |= other_outputs != outputs
            if changed(numeric(first.logged), numeric(other.logged)) or (results_move and not first.logged):
                return "its results follow the weights"
    is_enough = sum(samples for _, samples in batches) >= min(len(driver.pool), _ENOUGH_SAMPLES)
    if outputs_move and not results_move and is_enough and not _has_another_purpose(driver, batches, first):
        hint = "It may compare the target with itself."
        raise Violation("the callback's results are the same for any weights", hint=hint)
    warn("nothing that the callback logs depends on the model's weights")
    return "it describes the data"


def _has_another_purpose(driver: Driver, batches: Batches, found: Evaluation) -> bool:
    """It draws the outputs, counts those that it saves, or watches them for a NaN."""
    is_count = all(value > 1 and value.is_integer() for value in found.logged.values()) and (
        bool(found.logged) or not any(numbers.is_floating_point() for numbers in _numbers(found).values())
    )
    if found.error or found.logs_more or is_count:
        return True
    with driver.shaken(math.nan):
        return bool(changed(_numbers(found), _numbers(driver.run(batches))))


@check("callback", per=each_evaluating_callback)
def starts_afresh(lab: Lab, subject: Subject) -> None:
    """A second evaluation is not pooled with the first.

    Typical cause: a running sum, a list or a metric object that is never reset.
    Cannot see: state that weighs the evaluations unequally, since a moving average does that on purpose.
    """

    def twice(*strengths: float) -> Iterator[tuple[dict[str, float], list[object]]]:
        driver = driver_for(lab, subject)
        batches = driver.batches(driver.groups(lab.effort(4, 1)))
        for strength in strengths:
            with driver.shaken(strength):
                found, outputs = _watched_run(driver, batches)
            yield {} if found.error else found.logged, outputs

    (a, _), (b_after_a, later_outputs) = twice(0, 1)
    (b, outputs), (a_after_b, _) = twice(1, 0)
    if not outputs or (outputs != later_outputs and lab.device.type == "cpu"):
        raise NotApplicable("it evaluates other weights than the model's, such as their average")
    for key in (key for key in a if key in b and key in b_after_a and key in a_after_b):
        # The best value so far is one of the two. Only a pool of both is neither, and the same in either order.
        is_neither = not any(math.isclose(b_after_a[key], alone[key], rel_tol=1e-4) for alone in (a, b))
        if a[key] != b[key] and is_neither and math.isclose(b_after_a[key], a_after_b[key], rel_tol=1e-5):
            raise Violation(
                f"{key!r} still counts the previous evaluation",
                found=[f"{b_after_a[key]:.4g} in a second pass, and {b[key]:.4g} in a first with the same weights"],
                hint="Reset the accumulator when a pass ends.",
            )


@check("callback", per=_own_callbacks)
def copies_weights(lab: Lab, subject: Subject) -> None:
    """A callback that keeps an average or a snapshot of the weights keeps a copy, and not the weights themselves.

    Typical cause: `p.detach()`, `p.data` or `state_dict()` without a clone.
    Cannot see: a snapshot that is taken only on another callback's metric. One that is merely kept only warns.
    """
    caller = driver_for(lab, subject) if subject.dataset else Caller(lab, subject, awaken(lab.rig()))
    if not subject.dataset:
        caller.start()
    play_round(caller)
    if not (views := views_of_weights(caller)):
        return
    summary = f"{next(iter(views))} shares its memory with the model's weights, and changes with them"
    if blend := blend_with_itself(caller, views):
        raise Violation(summary, found=[f"a weight meets itself in {blend}"], hint="Clone each tensor.")
    if not all(isinstance(view, torch.nn.Parameter) for view in views.values()):
        warn(f"{summary}; clone it if it is meant as a snapshot")


@check("callback", per=_monitoring_callbacks, after=_AFTER)
def monitored_metric(lab: Lab, subject: Subject) -> str:
    """A best checkpoint, an early stopper or a plateau schedule finds its metric, and knows which way is better.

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
    try:
        driver = driver_for(lab, source)
        batches = driver.batches(driver.groups(lab.effort(3, 1)))
        if monitor.key not in driver.run(batches).logged:
            return
        is_fit = not lab.is_heavy and (not driver.rig.is_lightning or driver.rig.module.automatic_optimization)
        evidence = wrong_way(driver, monitor, batches) if is_fit else None
    except Exception as error:
        raise NotApplicable("the source's own checks report that, or its batches have no loss") from error
    if subject.key is not None:
        configs, counter = driver.rig.config.trainer.callbacks, driver.rig.trainer.update_counter
        wanted, logged = (period(configs[each.key], counter) for each in (subject, source))
        if wanted and logged and wanted % logged:
            summary = f"{monitor.key!r} is read every {wanted:g} updates, but logged every {logged:g}"
            raise Violation(summary, hint="Give both callbacks the same interval.")
    if evidence:
        raise Violation(
            f"{monitor.who} takes the {monitor.direction} of {monitor.key!r} for the best, which is the worst",
            found=[evidence],
            hint=f"Set its direction to {'max' if monitor.direction == 'min' else 'min'}.",
        )


@check("callback", per=each_evaluating_callback, after=["model::devices", "trainer::devices"])
def devices(lab: Lab, subject: Subject) -> str | None:
    """`process_data` would not mix CPU and GPU tensors.

    Typical cause: `.numpy()` without `.cpu()`.
    Cannot see: `process_results`.
    """
    if lab.device.type != "cpu":
        return f"it runs on {lab.device}"
    driver, left_behind = driver_for(lab, subject), stranded(lab)
    batch = lab.batch(driver.pool.name, driver.size)
    with (
        driver.rig.as_for_callbacks(),
        watch_for(driver.rig, tree.tensors(batch).values(), left_behind) as watch,
        contextlib.suppress(Exception),  # it may rely on what its own periodic_callback sets up
    ):
        driver.callback.evaluate([(batch, driver.size)], driver.rig.model)
    require_one_device(watch.mixups, "the callback")
    return None
