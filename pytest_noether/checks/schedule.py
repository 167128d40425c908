"""The learning rate over the whole configured run."""

import math

from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.probes.rates import MOST_TICKS, Curve, curves
from pytest_noether.registry import check

_NEGLIGIBLE = 1e-3


def _curves(lab: Lab) -> list[Curve]:
    return lab.once("curves", lambda: curves(lab.rig()))


@check("optimizer", gate=True)
def pace(lab: Lab) -> str:
    """One of torch's schedulers is stepped as often as it was written for: per update, or per epoch.

    Typical cause: a warm-up counted in updates is returned to Lightning without `"interval": "step"`.
    Cannot see: runs of unknown length or of over 20,000 updates, and schedulers that are stepped by hand.
    """
    paced = [curve for curve in _curves(lab) if curve.interval and curve.is_whole]
    for position, curve in enumerate(_curves(lab)):
        if curve not in paced or not 2 <= curve.epochs <= curve.steps / 4:
            continue
        rates, epochs = curve.top, curve.epochs
        if curve.interval == "step" and len(rates) > epochs + 1:
            has_ended = rates[epochs] <= min(rates) + 1e-6 * max(rates) and rates[epochs - 1] > rates[epochs]
            if has_ended and rates[epochs] < 0.1 * max(rates):
                summary = (
                    f"the schedule runs its course in {epochs} of {curve.steps} updates, which is the number of epochs"
                )
                raise Violation(summary, hint="Step it once per epoch, or give it the number of updates.")
        if curve.interval == "epoch" and curve.steps <= MOST_TICKS:
            per_update = curves(lab.rig(), lambda _, __, steps: steps)[position]
            full, peak = per_update.top, max(per_update.top)
            ends_with_the_run = per_update.error is None and full[-1] < 0.03 * peak < 0.25 * peak < full[len(full) // 2]
            ends_with_the_run = ends_with_the_run and full[-1] < full[int(0.95 * len(full)) - 1]
            is_warming = epochs >= 3 and rates[-1] > rates[-2] and rates[-1] < 0.25 * peak and full[-1] <= full[-2]
            if ends_with_the_run or is_warming:
                raise Violation(
                    f"the schedule is written for {curve.steps} updates, but is stepped once in each of {epochs} epochs",
                    found=[f"the rate goes from {rates[0]:.3g} to {rates[-1]:.3g}; its peak is {peak:.3g}"],
                    hint='Step it per update: in Lightning, return {"scheduler": scheduler, "interval": "step"}.',
                )
    return f"stepped per {paced[0].interval}" if paced else "no scheduler of torch's with a known run length"


@check("optimizer", gate=True)
def schedule(lab: Lab) -> str:
    """The scheduled rate is finite and not negative, lasts to the end of the run, and is not nil for most of it.

    Typical cause: a decay per epoch applied per update; a schedule shorter than the run.
    Cannot see: schedules that follow a metric. A warm-up that outlasts the run only warns.
    """
    if not _curves(lab):
        return "the rate is constant"
    whole = [curve for curve in _curves(lab) if curve.is_whole]
    if not whole:
        raise NotApplicable("the length of the run is unknown, or too great to step through")
    for curve in whole:
        rates = curve.top
        if curve.error is not None:
            curve.error.add_note(f"at step {len(rates)} of the schedule, before the run's end")
            raise curve.error
        lowest = min(map(min, curve.rates))
        if not all(math.isfinite(rate) for each in curve.rates for rate in each) or lowest < -1e-9 * max(rates):
            raise Violation(
                f"the scheduled rate reaches {lowest if lowest < 0 else math.nan:.3g}",
                hint="A negative rate climbs the loss.",
            )
        idle = sum(rate <= _NEGLIGIBLE * max(rates) for rate in rates) / len(rates)
        if idle > 0.5:
            raise Violation(
                f"the rate is below a thousandth of its peak of {max(rates):.3g} for {idle:.0%} of the run",
                hint="The schedule may count in epochs and be stepped per update, or end before the run does.",
            )
        if len(rates) > 2 and rates[-1] > rates[-2] and rates[-1] == max(rates):
            warn("the rate is still rising when the run ends")
    lab.figure("rates", lambda: whole[0].top[:: max(1, len(whole[0].rates) // 200)])
    return f"from {whole[0].top[0]:.3g} over {max(whole[0].top):.3g} to {whole[0].top[-1]:.3g}"
