"""Read a sample again, under chosen random numbers, and compare."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from noether import tree
from noether.adapters.loaders import real_loader
from noether.core.utils.seeding import seeded
from pytest_noether.findings import NotApplicable
from pytest_noether.lab import Lab
from pytest_noether.probes.statistics import correlation
from pytest_noether.probes.values import changed, identical, numeric

Fields = dict[str, Tensor]
Draw = Callable[[int, int], Fields]
"""The numbers of the sample at a position of the pool, under a seed."""
SAMPLES, SEEDS = 3, 4


def reader(lab: Lab, name: str) -> Draw:
    pool = lab.pool(name)
    if pool.is_stream:
        raise NotApplicable("a stream has no indices to read again")

    def read(position: int, seed: int) -> Fields:
        with seeded(seed * 1009 + position):
            return numeric(tree.clone(lab.read(name, pool.indices[position % len(pool)])))

    return read


def collator(lab: Lab, name: str) -> Draw:
    return lambda position, seed: numeric(lab.batch_of(name, [position], seed))


def redraws(draw: Draw) -> Iterator[tuple[int, Fields, Fields]]:
    """Pairs of different results for one sample."""
    for position in range(SAMPLES):
        first = draw(position, 0)
        for seed in range(1, SEEDS):
            if changed(first, other := draw(position, seed)):
                yield position, first, other


def is_random(lab: Lab, name: str) -> bool:
    return not lab.pool(name).is_stream and lab.once(("random", name), lambda: any(redraws(reader(lab, name))))


def workers(lab: Lab, name: str) -> int:
    """How many loader workers the config or its data module asks for."""
    loader = real_loader(lab.dataset(name))
    return (lab.config.num_workers or 0) if loader is None else loader.num_workers


def flips(tensor: Tensor, axes: Sequence[int]) -> dict[str, Tensor]:
    """The mirror images and quarter turns over two axes."""
    rows, columns = axes
    mirrored = {
        "unchanged": tensor,
        "mirrored left to right": tensor.flip(columns),
        "mirrored top to bottom": tensor.flip(rows),
    }
    mirrored["turned by half"] = tensor.flip(rows, columns)
    if tensor.shape[rows] != tensor.shape[columns]:
        return mirrored
    return mirrored | {f"transposed and {name}": value.transpose(rows, columns) for name, value in mirrored.items()}


def how_flipped(before: Tensor, after: Tensor, axes: Sequence[int]) -> set[str]:
    """The flips that turn one picture into the other: exactly, or else the best one by far if noise was added."""
    if before.shape != after.shape:
        return set()
    options = flips(before, axes)
    if exact := {name for name, option in options.items() if identical(option, after)}:
        return exact
    fits = {name: correlation(option, after) for name, option in options.items()}
    best = max(fits.values())
    return {name for name, fit in fits.items() if fit > best - 0.15} if best > 0.9 else set()


def augmentation_in(first: Fields, other: Fields, original: Fields | None = None) -> tuple[str, bool]:
    """What differs between two draws of one sample, and whether that is surely an augmentation."""
    names = [name for name in changed(first, other) if name in first and name in other]
    for name in names:
        one, two = first[name], other[name]
        if one.shape != two.shape or not one.is_floating_point():
            continue
        mirrors = [one.flip(axis) for axis in range(one.ndim) if one.shape[axis] > 3]
        if any(identical(mirror, two) for mirror in mirrors):
            return f"{name!r} is mirrored at random", True
        known = torch.cat([value.flatten().to(one.dtype) for value in (original or {name: one}).values()])
        if torch.isin(two.flatten()[:4096], known).double().mean() > 0.999:
            continue  # a choice among the sample's own values, such as a subset of its points
        is_related = (
            original is not None or correlation(one, two) > 0.5 + 2 / max(one.numel(), 1) ** 0.5 or _is_near(one, two)
        )
        if is_related:
            return f"{name!r} gets new values on every pass, off by up to {float((one - two).abs().max()):.3g}", True
    return f"{', '.join(map(repr, names)) or 'the set of fields'} is drawn anew on every pass", False


def _is_near(one: Tensor, two: Tensor) -> bool:
    return one.numel() > 2 and bool((one - two).norm() < 0.25 * one.norm() and (one - two).std() < 0.5 * one.std())


def keep(samples: list[Any]) -> list[Any]:
    """A collate function for a loader that should not collate."""
    return samples
