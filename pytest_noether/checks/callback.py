"""Callbacks that evaluate the model."""

import math
from typing import Any

import torch

from noether import tree
from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.development.describe import describe_all
from noether.development.layers import ForwardTap
from pytest_noether.checks.model_state import require_one_device, stranded
from pytest_noether.checks.pipeline import structure_fault
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab, awaken
from pytest_noether.outline import Subject, each_callback, each_evaluating_callback
from pytest_noether.probes.callbacks import Driver, Evaluation, Groups
from pytest_noether.probes.devices import watch_for
from pytest_noether.probes.layout import recollator, skeleton
from pytest_noether.probes.state import differing, weights
from pytest_noether.probes.values import changed, is_finite, numeric
from pytest_noether.registry import check

# A loss that is broken would break a callback that evaluates it.
_AFTER = ["trainer::finite_loss", "trainer::every_sample"]


def _driver(lab: Lab, subject: Subject) -> Driver:
    return Driver(lab, subject, awaken(lab.rig()))


@check("callback", per=each_callback, after=_AFTER, gate=True)
def return_schema(lab: Lab, subject: Subject) -> str:
    """`process_data` returns the same keys and types for every batch, `process_results` accepts them, and the metrics are finite.

    Typical cause: a key that is returned for some batches only; a division by a count that is zero.
    Cannot see: batches outside the pool.
    """
    rig = awaken(lab.rig())
    if not isinstance(rig.callback(subject.key), PeriodicDataIteratorCallback):
        return "it builds, and reads no data"
    driver = Driver(lab, subject, rig)
    groups = driver.groups(lab.effort(32, 1))
    per_batch = driver.process(groups)
    shapes = [skeleton(result, -1) for result in per_batch]
    for group, shape in zip(groups, shapes, strict=True):
        kinds = [{name: isinstance(v, torch.Tensor) for name, v in each.items()} for each in (shapes[0], shape)]
        fault = structure_fault(shapes[0], shape) or (None if kinds[0] == kinds[1] else "has other types")
        if fault and not rig.is_lightning:  # Lightning averages each logged key on its own
            raise Violation(
                f"the result for a batch of {len(group)} {fault}",
                found=[f"the batch is {driver.pool.describe(group)}"],
                hint="Results are joined key by key. Return every key each time, if need be as an empty tensor.",
            )
    if any(shape.keys() != shapes[0].keys() for shape in shapes):
        per_batch = per_batch[:1]
    logged = driver.finish(per_batch).logged
    bad_results = [name for result in per_batch for name, value in numeric(result).items() if not is_finite(value)]
    bad_logs = [key for key, value in logged.items() if not math.isfinite(value)]
    is_whole = sum(map(len, groups)) == driver.pool.length
    if (bad_logs and (bad_results or is_whole)) or (bad_results and not logged):
        raise Violation(
            f"the metric {(bad_logs or bad_results)[0]!r} is not finite",
            hint="Look for a division by zero, or an unmasked NaN.",
        )
    if bad_logs:
        warn(f"the metric {bad_logs[0]!r} is not finite on the {sum(map(len, groups))} samples tried")
    return f"{describe_all(per_batch[0])}; logs {', '.join(f'{k} {v:.4g}' for k, v in logged.items()) or 'nothing'}"


@check("callback", per=each_evaluating_callback, gate=True)
def leaves_model(lab: Lab, subject: Subject) -> None:
    """An evaluation leaves the weights, the buffers and the mode of the model as they were.

    Typical cause: `model.train()` to sample dropout, which also updates the batch statistics.
    Cannot see: callbacks that read no data set, which may change the model on purpose.
    """
    driver = _driver(lab, subject)
    model, groups = driver.rig.model.eval(), driver.groups(1)
    before, trainable = weights(model), set(driver.rig.trainable)
    modes: set[str] = set()
    tap = ForwardTap(model, lambda _, output: modes.update(n for n, m in model.named_modules() if m.training) or output)
    with tap:
        per_batch = driver.process(groups)
    left_training = [name or "the model" for name, module in model.named_modules() if module.training]
    driver.finish(per_batch)
    if moved := differing(before, weights(model)):
        hint = "Evaluation data leaks into the model." + (" It ran in training mode." if modes else "")
        raise Violation(f"the callback changes {len(moved)} of the model's weights and buffers", found=moved, hint=hint)
    if switched := sorted(trainable ^ set(driver.rig.trainable)):
        raise Violation("the callback changes which parameters are trainable", found=switched)
    if left_training:
        hint = "Later batches and callbacks are then evaluated with dropout on. The loop restores the mode itself."
        raise Violation(f"the callback leaves {left_training[0]} in training mode", hint=hint)


@check("callback", per=each_evaluating_callback)
def short_batch(lab: Lab, subject: Subject) -> None:
    """A last batch that is shorter than the others is handled, and does not dilute an average.

    Typical cause: the configured batch size used in a `view` or as a divisor.
    Cannot see: averages of per-batch averages, which are only slightly off.
    """
    driver = _driver(lab, subject)
    size, collate = driver.size, recollator(lab, driver.pool.name)
    short = driver.remainder or max(size // 2, 2)
    if short >= size:
        return
    try:
        driver.run([range(size), range(size, size + short)])
    except Exception as error:
        error.add_note(f"for a last batch of {short} after one of {size}")
        raise
    # Copies of one sample have the same average in batches of any size.
    one, two, mixed = (
        driver.finish(driver.process_batches([(collate([0] * n), n) for n in sizes])).logged
        for sizes in ([size], [size, size], [size, short])
    )
    for key in (
        key
        for key in mixed
        if key in one and key in two and one[key] and math.isclose(one[key], two[key], rel_tol=1e-4)
    ):
        if math.isclose(mixed[key] / one[key], (size + short) / (2 * size), rel_tol=1e-3):
            summary = f"{key!r} counts a last batch of {short} as if it held {size} samples"
            raise Violation(summary, hint="Divide by the number of samples seen, not by the batch size.")


def _shake(driver: Driver, strength: float) -> None:
    with torch.no_grad():
        for parameter in (p for p in driver.rig.model.parameters() if p.is_floating_point()):
            parameter.add_(strength * (parameter.abs().mean() + 0.05) * torch.randn_like(parameter))


def _numbers(evaluation: Evaluation) -> dict[str, Any]:
    return numeric({"results": tuple(evaluation.per_batch), "logged": evaluation.logged})


@check("callback", per=each_evaluating_callback)
def depends_on_model(lab: Lab, subject: Subject) -> str:
    """A callback that runs the model gives other results for other weights.

    Typical cause: the target is compared with itself.
    Cannot see: one metric among several that ignores the model, which only warns.
    """
    driver = _driver(lab, subject)
    # A metric of a rare class moves only on the few batches that hold one.
    for count, attempts in ((lab.effort(2, 1), 2), (lab.effort(128, 2), lab.effort(6, 1))):
        groups = driver.groups(count)
        with ForwardTap(driver.rig.model) as tap:
            first = driver.run(groups)
        if not _numbers(first):
            raise NotApplicable("the callback returns and logs no numbers")
        others = _under_other_weights(driver, groups, attempts)
        if others is None or any(other.logged != first.logged for other in others):
            return "its results follow the weights"
        results_move = any(changed(_numbers(first), _numbers(other)) for other in others)
        if results_move and not first.logged:
            return "its results follow the weights"
    is_nil = any(value.is_floating_point() and not value.any() for value in _numbers(first).values())
    if not results_move and (tap.calls or is_nil) and sum(map(len, groups)) >= min(len(driver.pool), 256):
        raise Violation(
            "the callback's results are the same for any weights", hint="It may compare the target with itself."
        )
    warn("nothing that the callback logs depends on the model's weights")
    return "it describes the data"


def _under_other_weights(driver: Driver, groups: Groups, attempts: int) -> list[Evaluation] | None:
    """`None` if the callback refuses what such weights give, which shows that it reads it."""
    found = []
    for attempt in range(attempts):
        _shake(driver, 0.5 * (1 + attempt))
        try:
            found.append(driver.run(groups))
        except Exception:
            return None
    return found


@check("callback", per=each_evaluating_callback, after=["callback::depends_on_model"])
def starts_afresh(lab: Lab, subject: Subject) -> None:
    """A second evaluation is not mixed with the first.

    Typical cause: a running sum or a metric object that is never reset.
    Cannot see: a callback that also logs a fresh value, beside one that it tracks over time on purpose.
    """
    used = _driver(lab, subject)
    groups = used.groups(lab.effort(2, 1))
    before = used.run(groups).logged
    _shake(used, 0.3)
    second = used.run(groups).logged
    fresh = _driver(lab, subject)
    fresh.rig.model.load_state_dict(used.rig.model.state_dict())
    expected = fresh.run(groups).logged
    moving = [
        key
        for key in expected
        if key in second and key in before and math.isfinite(expected[key]) and expected[key] != before[key]
    ]
    # The best value so far is one of the two, and a blend of both is not.
    blended = [
        key
        for key in moving
        if not any(math.isclose(second[key], each[key], rel_tol=1e-3) for each in (expected, before))
    ]
    if blended and len(blended) == len(moving):
        key = blended[0]
        raise Violation(
            f"{key!r} still counts the previous evaluation",
            found=[
                f"{second[key]:.4g} in a second pass, and {expected[key]:.4g} from a new callback with the same weights"
            ],
            hint="Reset the accumulator when a pass ends.",
        )


@check("callback", per=each_evaluating_callback, after=["model::devices", "trainer::devices"])
def devices(lab: Lab, subject: Subject) -> str | None:
    """`process_data` would not mix CPU and GPU tensors.

    Typical cause: `.numpy()` without `.cpu()`.
    Cannot see: `process_results`.
    """
    if lab.device.type != "cpu":
        return f"it runs on {lab.device}"
    driver, left_behind = _driver(lab, subject), stranded(lab)
    batch = lab.batch(driver.pool.name, driver.size)
    with driver.rig.as_for_callbacks(), watch_for(driver.rig, tree.tensors(batch).values(), left_behind) as watch:
        driver.callback.evaluate([(batch, driver.size)], driver.rig.model)
    require_one_device(watch.mixups, "the callback")
    return None
