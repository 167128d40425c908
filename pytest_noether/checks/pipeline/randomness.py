"""That training gets new random numbers for each sample and in each epoch."""

from functools import partial

import torch

from noether_base.seeding import seeded
from pytest_noether.analysis import reads
from pytest_noether.analysis.augmentation import (
    altered,
    augmentation,
    is_mirrored_or_shifted,
    is_nearest,
    is_reordered,
    redrawn,
)
from pytest_noether.engine.findings import Undecided, Violation, probing, warn
from pytest_noether.engine.outline import each_dataset, has_training_data, training_only
from pytest_noether.engine.registry import check
from pytest_noether.recording import seeds
from pytest_noether.recording.randomness import draws_random_numbers, streams_reset_by
from pytest_noether.recording.values import Fields, close

_TRIED = range(8)
"""Positions in the pool: enough to meet more than one class."""
_SAME_NOISE = 1e-2
"""Noise that is found by a subtraction has the rounding of the larger data."""


def _require_running_streams(step: reads.DataStep) -> None:
    first, last = (streams_reset_by(partial(step.run, position)) for position in step.pool.originals[:2])
    # A seed that follows the index may make the data. It cannot once the sample has been read.
    if frozen := [stream for stream in first if not step.is_reading or first[stream] == last.get(stream)]:
        raise Violation(
            f"{step} resets the global {frozen[0]} random stream on every call",
            hint="Each sample, and whatever draws after it, gets the same numbers in every epoch. Seed once, outside.",
        )
    if first:
        warn(f"reading {step.split} reseeds the global {next(iter(first))} stream; use a generator of its own")


def _picks_features(given: Fields, name: str, made: Fields) -> bool:
    """Whether a field is some entries of the sample's vector, and not neighbouring ones as in a crop."""
    if name not in given.keys() & made.keys() or given[name].ndim != 1 or made[name].numel() >= len(given[name]):
        return False
    picked = made[name].flatten()
    is_crop = (given[name].unfold(0, len(picked), 1) == picked).all(1).any()
    return bool(torch.isin(picked, given[name]).all() and not is_crop)


def _is_augmentation(step: reads.DataStep, frozen: seeds.Starts, *, is_only_source: bool) -> bool:
    """Whether frozen draws augment the samples, judged by giving them other numbers."""
    pool, found = step.pool, []
    # While reading, the smaller fields may be labels that a fixed random teacher gives.
    largest = max(pool.columns, key=lambda name: pool.columns[name][0].numel()) if step.is_reading else None
    for at in _TRIED:
        usual, given = step.draw(at, 0), pool.fields[at % len(pool)]
        for seed in (1, at + 2):
            with seeds.watching(frozen, seed):
                thawed = step.draw(at, 0)
            names = [name for name in redrawn(usual, thawed) if largest in (None, name)]
            found += [(at, seed, name, usual, thawed) for name in names if not _picks_features(given, name, usual)]
    is_shuffle = all(is_reordered(name, a, b) for *_, name, a, b in found)
    if is_shuffle:  # one order for all samples is a design, as in permuted MNIST
        return bool(found) and all(is_mirrored_or_shifted(a[name], b[name]) for *_, name, a, b in found)
    if step.is_reading:  # the draws may make the data, and then other numbers change it wholly
        is_sure = all(augmentation(a, b, partial(is_nearest, pool, at)) for at, _, _, a, b in found)
        if not is_only_source:  # the other draws may be the noise, on a fixed pattern that differs by class
            same_seed = [(a[name], b[name]) for _, seed, name, a, b in found if seed == found[0][1]]
            added = [two.float() - one.float() for one, two in same_seed if one.shape == two.shape]
            return is_sure and all(close(added[0], noise, _SAME_NOISE) for noise in added)
        if is_sure or not reads.holds_data(step.component):
            return is_sure
    return not seeds.projects(partial(step.draw, 0, 0))


def _require_new_seeds(step: reads.DataStep) -> None:
    if not (first := seeds.starts_of(partial(step.run, 0))):
        return
    again, *others = (seeds.starts_of(partial(step.run, at)) for at in (0, *step.pool.originals[1:3]))
    frozen = seeds.in_all(first, again, *others)
    if frozen and _is_augmentation(step, frozen, is_only_source=frozen == first):
        raise Violation(
            f"{step} draws the same random numbers for every sample, from {next(iter(frozen.values()))}",
            hint="A generator made from a fixed seed on each call repeats itself. Use the global one.",
        )
    if not step.is_reading and (own := [at for state, at in seeds.in_all(first, again).items() if state not in frozen]):
        warn(f"a sample gets the same random numbers in every epoch, from {own[0]}")


def _is_random(step: reads.DataStep) -> bool:
    run = partial(step.run, 0)
    if step.redraws or draws_random_numbers(run, step.component):
        return True
    return bool(starts := seeds.starts_of(run)) and starts.keys() != seeds.starts_of(run).keys()


def _drawn_once(step: reads.DataStep) -> str | None:
    """How the samples of a step that repeats itself differ in another instance, which has other random numbers."""
    if step.is_reading and not step.pool.drew_random_numbers:
        return None
    with seeded(1):
        other = step.new_component()
    found = []
    for at in _TRIED:
        usual, anew = step.draw(at, 0), step.draw(at, 0, other)
        if step.is_reading and redrawn(usual, anew):
            found.append(augmentation(usual, anew, partial(is_nearest, step.pool, at)))
        elif names := [name for name in altered(usual, anew) if not is_reordered(name, usual, anew)]:
            found.append(f"{names[0]!r} gets other values")
    sure = list(filter(None, found))
    return sure[0] if len(sure) > len(found) / 2 else None


def _goes_without(step: reads.DataStep, split: str) -> bool:
    """Whether the same step involves no chance in another split."""
    lab, other = step.lab, reads.DataStep(step.lab, split, step.is_reading)
    if not (lab.outline.same_code(split, step.split) if step.is_reading else lab.outline.has_batches(split)):
        return False
    with probing(f"the split {split}"):
        return not _is_random(other) and not _drawn_once(other)


def _require_drawn_each_time(step: reads.DataStep) -> None:
    if not (change := _drawn_once(step)):
        return
    summary, lab = f"{step} draws its augmentation once, and repeats it in every epoch", step.lab
    is_stored = step.is_reading and reads.holds_data(step.new_component())
    if is_stored or any(_goes_without(step, name) for name in lab.outline.roles.evaluation):
        hint = "Cache a sample before it is augmented, and draw the numbers on each call, not in a constructor."
        raise Violation(summary, found=[f"in another instance, {change}"], hint=hint)
    if not step.is_reading:  # while reading, the draws may be the data
        warn(summary)


@check(
    "pipeline",
    per=training_only(each_dataset),
    when=has_training_data,
    needs=["samples"],
    after=["dataset::stateless"],
    real_data=True,
)
@reads.on_each_step
def fresh_randomness(step: reads.DataStep) -> str:
    """Reading and collating do not reset the global random streams, and an augmentation draws anew each time.

    Typical cause: `np.random.seed(0)` or a generator with a fixed seed inside `__getitem__` or a transform; caching
    after augmenting; a processor that draws its angle in `__init__`.
    Cannot see: streams, generators of other libraries, what a dataset or a data module draws when it is built, and
    whether numbers seeded by the index make the data.
    """
    if len(step.pool.originals) < 2 or (step.is_reading and not step.pool.columns):
        raise Undecided("it needs two samples with numbers to compare")
    _require_running_streams(step)
    _require_new_seeds(step)
    if _is_random(step):
        return "draws new random numbers"
    _require_drawn_each_time(step)
    return "repeats no random augmentation"
