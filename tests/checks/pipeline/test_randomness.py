import random

import numpy as np
import pytest
import torch
from numpy.random import default_rng

from tests.checks.data_parts import (
    Table,
    clouds,
    collated,
    config,
    held_back,
    jittered,
    maybe_flipped,
    noise,
    only_failure,
    picture,
    row,
    standardise,
    steps,
    stream,
    table,
    verdicts,
)
from tests.checks.harness import undecided
from tests.checks.pipeline.parts import each, outcome, scans, warning

FRESH = "pipeline::fresh_randomness[train]"


@pytest.mark.parametrize(
    ("seed", "name"), [(torch.manual_seed, "torch"), (np.random.seed, "numpy"), (random.seed, "random")]
)
def test_a_global_stream_that_is_reset(seed, name):
    text = only_failure(FRESH, config(table(lambda i: (seed(0), row(i))[1])))
    assert f"resets the global {name} random stream" in text
    assert f"reseeds the global {name}" in warning(FRESH, config(table(lambda i: (seed(i), row(i))[1])))


FROZEN = {
    "torch.randn": lambda: noise(10**4, 16, 3),
    "default_rng": lambda: torch.tensor(np.random.default_rng(7).normal(size=(16, 3))).float(),
    "numpy.random.default_rng": lambda: torch.tensor(default_rng(seed=7).normal(size=(16, 3))).float(),
    "RandomState": lambda: torch.tensor(np.random.RandomState(7).randn(16, 3)).float(),
    "random.Random": lambda: random.Random(7).gauss(0, 1),
}


@pytest.mark.parametrize("source", FROZEN)
@pytest.mark.parametrize("is_stored", [True, False])
def test_an_augmentation_with_a_fixed_seed(source, is_stored):
    def read(data, index):
        return (data[index] if is_stored else noise(index, 16, 3)) + 0.05 * FROZEN[source]()

    text = only_failure(FRESH, config(table(read, data=scans())))
    assert "the dataset draws the same random numbers for every sample" in text
    assert "at datasets.train.kind" in text
    assert source in text


def test_a_crop_with_a_fixed_seed():
    def read(data, index):
        start = np.random.RandomState(0).randint(8)
        return data[index, start : start + 8]

    assert "RandomState" in only_failure(FRESH, config(table(read, data=scans())))


@pytest.mark.parametrize(
    "section",
    [
        table(
            lambda i: np.random.default_rng(0).normal(size=(24, 3))[i],
            dataset_normalizers={"value": standardise([0.0], [1.0])},
        ),
        table(lambda i: 0.5 * noise(10**4, 3, 32)[i % 3] + noise(i, 32)),
        table(lambda data, i: (data[i], (data[i] * noise(9, 3)).sum()), data=scans()),
        table(lambda data, i: data[i] @ noise(9, 3, 3), data=scans()),
        table(lambda data, i: data[i][np.random.default_rng(0).permutation(16)], data=scans()),
    ],
    ids=["table made on each read", "class templates", "teacher", "projection", "permutation"],
)
def test_fixed_seeds_that_make_the_task(section):
    assert outcome(FRESH, config(section)) == "passed"


class CachesLate(Table):
    def __init__(self, is_stored):
        super().__init__(None, data=scans() if is_stored else None)
        self.cache = {}

    def __getitem__(self, index):
        if index not in self.cache:
            self.cache[index] = torch.randn(16, 3) if self.data is None else jittered(self.data[index])
        return self.cache[index]


def test_an_augmentation_that_is_cached():
    text = only_failure(FRESH, config({"kind": CachesLate, "is_stored": True}))
    assert "the dataset draws its augmentation once" in text
    assert outcome(FRESH, config({"kind": CachesLate, "is_stored": False})) == "passed"


def test_a_cached_augmentation_of_data_that_is_not_stored():
    def cached(cache, index):
        return cache[index] if index in cache else cache.setdefault(index, jittered(picture(index)))

    class Caching(Table):
        def __getitem__(self, index):
            return (
                self.read(vars(self).setdefault("cache", {}), index) if self.start == 0 else picture(self.start + index)
            )

    train, val = ({**section, "kind": Caching} for section in (table(cached), held_back(cached)))
    assert "the dataset draws its augmentation once" in only_failure(FRESH, config(train, val))


def test_a_global_stream_that_collating_resets():
    document = collated(picture, each(lambda x: (np.random.seed(0), x)[1]))
    assert "resets the global numpy" in only_failure(FRESH, document)


@pytest.mark.parametrize(
    ("change", "source"),
    [
        (lambda x: x + 0.1 * noise(10**4, 3, 8, 8), "torch.randn"),
        (lambda x: maybe_flipped(x) + 0.1 * noise(10**4, 3, 8, 8), "torch.randn"),
        (lambda x: x * np.random.RandomState(0).uniform(0.8, 1.2), "RandomState"),
        (lambda x: x.flip(-1) if random.Random(0).random() < 0.5 else x, "random.Random"),
        (lambda x: x[:, np.random.default_rng(0).permutation(8)[:4]], "default_rng"),
    ],
)
def test_a_collator_with_a_fixed_seed(change, source):
    text = only_failure(FRESH, collated(picture, each(change)))
    assert "the collate function draws the same random numbers for every sample" in text
    assert "at datasets.train.pipeline.kind" in text
    assert source in text


@pytest.mark.parametrize(
    "change",
    [
        jittered,
        lambda x: x * np.random.default_rng().uniform(0.8, 1.2),
        lambda x: x * np.random.default_rng(np.random.randint(2**31)).uniform(0.8, 1.2),
        lambda x: x.flatten()[np.random.RandomState(0).permutation(192)],
        lambda x: (x @ (3 * noise(0, 8, 16))).sin(),
    ],
    ids=["global", "unseeded", "seeded from the global", "fixed permutation", "fixed projection"],
)
def test_draws_that_are_fine(change):
    assert outcome(FRESH, collated(picture, each(change))) == "passed"


def test_draws_seeded_by_the_index_warn():
    assert "a sample gets the same random numbers" in warning(
        FRESH, config(clouds(pipeline=steps(samplers=[["x", "y"]], seed=0)))
    )


class Brightening:
    def __init__(self, is_drawn_once):
        self.factor = 1 + torch.rand(()) / 4 if is_drawn_once else None

    def __call__(self, samples):
        return torch.stack(samples) * (self.factor or 1 + torch.rand(()) / 4)


def test_an_augmentation_that_is_drawn_in_the_constructor():
    def train(is_drawn_once):
        return table(lambda i: noise(i, 6), pipeline={"kind": Brightening, "is_drawn_once": is_drawn_once})

    val = held_back(lambda i: noise(i, 6), pipeline={"kind": lambda samples: torch.stack(samples)})
    assert "the collate function draws its augmentation once" in only_failure(FRESH, config(train(True), val))
    assert "the collate function draws its augmentation once" in warning(FRESH, config(train(True)))
    assert outcome(FRESH, config(train(False), val)) == "passed"


def test_a_fixed_choice_of_features_is_no_frozen_crop():
    def choosing(choose):
        return collated(lambda i: noise(i, 16), each(lambda x: choose(x, np.random.default_rng(0))))

    assert outcome(FRESH, choosing(lambda x, generator: x[generator.permutation(16)[:8]])) == "passed"
    frozen = choosing(lambda x, generator: x[generator.integers(8) :][:8])
    assert "the same random numbers" in only_failure(FRESH, frozen)


def test_a_collator_that_cannot_run_hides_no_fault_in_reading():
    found = verdicts(collated(lambda i: (random.seed(0), row(i))[1], lambda samples: samples["x"]))
    assert set(found.failures) == {FRESH, "pipeline::shapes[train]"}


def test_a_stream_is_judged_by_its_collator_alone():
    def document(change):
        return config(stream(lambda: map(picture, range(24)), pipeline={"kind": each(change)}))

    assert "the collate function" in only_failure(FRESH, document(lambda x: x + 0.1 * noise(10**4, 3, 8, 8)))
    assert "a stream has no indices" in undecided(FRESH, document(jittered))
