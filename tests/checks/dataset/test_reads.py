import random

import numpy as np
import pytest
import torch

from tests.checks.data_parts import (
    Table,
    config,
    jittered,
    maybe_flipped,
    noise,
    only_failure,
    picture,
    row,
    stream,
    table,
    tokens,
)
from tests.checks.harness import not_applicable, undecided
from tests.checks.pipeline.parts import outcome, scans

STABLE = "dataset::stable_index[train]"


def shifts_in_place(data, index):
    data[index] -= 1
    return data[index].clone()


def flips_in_place(data, index):
    data[index] = maybe_flipped(data[index], 0)
    return data[index].clone()


@pytest.mark.parametrize("read", [shifts_in_place, flips_in_place])
@pytest.mark.parametrize("convert", [torch.clone, lambda data: dict(enumerate(data))])
def test_stored_data_that_reading_changes(read, convert):
    text = only_failure("dataset::stateless[train]", config(table(read, data=convert(scans()))))
    assert "changes the dataset" in text
    assert "changed" in text


def test_data_outside_the_object_that_reading_changes():
    outside = scans().numpy()

    def read(index):
        outside[index] *= 0.9
        return outside[index].copy()

    assert "changes the dataset" in only_failure("dataset::stateless[train]", config(table(read)))


def test_a_stored_list_that_grows():
    def read(data, index):
        data[index].append(1)
        return torch.tensor(data[index])

    section = table(read, data={i: tokens(i).tolist() for i in range(24)})
    assert "changes the dataset" in only_failure("dataset::stateless[train]", config(section))


@pytest.mark.parametrize("section", [table, lambda read: stream(lambda: map(read, range(24)))])
def test_a_reused_buffer(section):
    buffer = torch.empty(6)
    text = only_failure("dataset::stateless[train]", config(section(lambda i: buffer.copy_(noise(i, 6)))))
    assert "a sample that was already returned" in text


class Caching(Table):
    """Augments after the cache, with a generator seeded by a count of reads."""

    def __init__(self):
        super().__init__(picture)
        self.cache, self.reads = {}, 0

    def __getitem__(self, index):
        self.reads += 1
        extra = np.random.default_rng([index, self.reads]).normal(0, 0.1, (3, 8, 8))
        return self.cache.setdefault(index, picture(index)).numpy() + extra


def test_a_cache_and_a_count_of_reads():
    assert outcome("dataset::stateless[train]", config({"kind": Caching})) == "passed"


@pytest.mark.parametrize("choose", [random.randrange, np.random.randint, lambda n: int(torch.randint(n, ()))])
def test_a_random_row_in_place_of_the_index(choose):
    text = only_failure(STABLE, config(table(lambda i: row(choose(48)), 48)))
    assert "again gives the sample of index" in text


@pytest.mark.parametrize(
    "read",
    [
        lambda i: maybe_flipped(jittered(picture(i))),
        lambda i: (picture(i), picture(random.randrange(24))),
    ],
    ids=["augmented", "random partner"],
)
def test_random_reads_that_are_meant(read):
    assert outcome(STABLE, config(table(read))) == "passed"


def test_reads_that_cannot_be_compared():
    assert "so few possible values" in undecided(STABLE, config(table(lambda i: torch.randint(5, (2,)))))
    assert "no numbers" in undecided("dataset::stateless[train]", config(table(str)))
    assert "a stream" in not_applicable(STABLE, config(stream(lambda: map(row, range(24)))))
