import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, WeightedRandomSampler

from tests.checks.data_parts import (
    HELD_BACK,
    Loaders,
    Table,
    accepted,
    cloud,
    config,
    held_back,
    jittered,
    noise,
    only_failure,
    picture,
    row,
    stream,
    table,
    tokens,
)


@pytest.mark.parametrize(
    "read",
    [row, cloud, lambda i: (f"sentence {i}", i % 2), lambda i: {"ids": tokens(i).tolist()}],
    ids=["tuple", "dict", "text", "lists"],
)
def test_ranges_that_overlap(read):
    text = only_failure("dataset::disjoint[val]", config(table(read, 48), table(read, 24, 36)))
    assert "12 of the 24 samples read from val are also in train" in text
    assert not accepted(config(table(read, 48), table(read, 24, 48)))


def test_overlap_behind_an_id_or_another_label():
    numbered = [table(lambda i, s=start: {"x": noise(s + i, 6), "id": i}) for start in (0, 12)]
    assert "12 of the 24 samples" in only_failure("dataset::disjoint[val]", config(*numbered))
    relabelled = table(lambda i: (noise(i, 6), 0.5)), table(lambda i: (noise(i, 6), 1.5))
    assert "24 of the 24 inputs" in only_failure("dataset::disjoint[val]", config(*relabelled))


def test_overlap_behind_augmentation():
    text = only_failure("dataset::disjoint[val]", config(table(lambda i: jittered(picture(i))), table(picture, 16, 16)))
    assert "8 of the 16" in text


def test_large_splits_made_from_the_same_seeds():
    text = only_failure("dataset::disjoint[val]", config(table(row, 10**9), table(row, 10**6)), samples=32)
    assert "are also in train" in text


def test_one_shared_sample_warns():
    assert "index 0 of val: also in train" in accepted(config(table(row), table(row, 16, 23)))


@pytest.mark.parametrize(
    "read",
    [
        lambda i: ((noise(i, 3) > 0).float(), i % 2),
        lambda i: (noise(i, 2) * 2).round(),
        lambda i: {"text": f"sentence {i}", "id": i % HELD_BACK, "label": i % 2},
        lambda i: (torch.arange(16) / 3 + 6 * torch.rand(())).sin(),
    ],
    ids=["few distinct rows", "rounded", "ids from 0", "points on a curve"],
)
def test_samples_that_meet_by_chance(read):
    assert "also in" not in accepted(config(table(read, 96), held_back(read, 64)))


def photo(index):
    return picture(index).sigmoid()


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (photo, lambda i: (photo(i) * 255).byte()),
        (lambda i: (photo(i) - 0.5) / 0.21, photo),
        (lambda i: noise(i) * 50 + 100, lambda i: noise(i)),
        (lambda i: photo(i) + i / 50, lambda i: photo(i) * 255),
    ],
    ids=["not divided", "not standardised", "single number", "beyond any drift"],
)
def test_a_scaling_that_one_split_misses(train, val):
    assert "in the training set" in only_failure("dataset::same_scale[val]", config(table(train), held_back(val)))


SERIES = {"trend": torch.arange(200.0) / 5 + 0.2 * noise(0, 200), "time stamps": torch.arange(200.0)}


@pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)
def test_a_series_that_drifts(series):
    def read(index):
        return series[index : index + 4], series[index + 4]

    assert "in the training set" in accepted(config(table(read, 170), table(read, 16, 176)))


def test_anomalies_among_the_validation_samples():
    val = held_back(lambda i: picture(i) * (12 if i % 2 else 1), 32)
    assert "in the training set" in accepted(config(table(picture, 48), val))


def test_targets_that_extrapolate():
    sections = table(lambda i: (noise(i, 6), noise(i, 4))), held_back(lambda i: (noise(i, 6), noise(i, 4) + 5))
    assert "'1' has mean" in accepted(config(*sections))


def loaders(read, **options):
    return {"datamodule": {"kind": Loaders, "args": {"dataset": Table(read, 64), **options}}}


def by_class(index):
    return noise(index, 6), index // 16


@pytest.mark.parametrize(
    "document",
    [
        loaders(by_class),
        loaders(lambda i: (noise(i, 6), F.one_hot(torch.tensor(i // 16), 4))),
        config(stream(lambda: map(by_class, range(64)))),
    ],
    ids=["loader", "one-hot", "stream"],
)
def test_classes_that_are_read_one_after_the_other(document):
    assert "training reads '1' class by class: 95%" in only_failure("dataset::shuffled[train]", document)


@pytest.mark.parametrize(
    "document",
    [
        loaders(by_class, shuffle=True),
        loaders(by_class, sampler=WeightedRandomSampler([1.0] * 64, 64)),
        loaders(row),
        loaders(lambda i: (noise(i, 6), i // 16, i % 2)),
    ],
    ids=["shuffled", "oversampled", "mixed already", "sorted by site"],
)
def test_orders_that_are_fine(document):
    assert not accepted(document)


@pytest.mark.parametrize("target", [lambda i: i / 10, lambda i: i // 12 % 2], ids=["trend", "state"])
def test_an_order_that_may_be_time_warns(target):
    assert "an order that follows '1'" in accepted(loaders(lambda i: (noise(i, 6), target(i))))


def test_oversampling_before_the_split():
    train = table(lambda i: row(i if i < 64 else i % 16), 128)
    assert "are also in train" in only_failure("dataset::disjoint[val]", config(train, table(row, 12)))
    assert not accepted(config(train, held_back(row)))


class Both(Loaders):
    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=len(self.dataset))

    def val_dataloader(self):
        return DataLoader(Table(row, 20, HELD_BACK), batch_size=8, **self.options)


def test_sorted_data_in_one_batch_and_a_dropped_last_batch():
    def module(**options):
        return {"datamodule": {"kind": Both, "dataset": Table(lambda i: (noise(i, 6), i // 32), 64), **options}}

    assert not accepted(module())
    assert "drops 4 of its 20" in only_failure("dataset::all_evaluated[val]", module(drop_last=True))


def test_a_plain_state_that_recurs_among_measurements():
    def read(index):
        return noise(index, 6) * (index % 3 > 0)

    accepted(config(table(read, 96), held_back(read, 48)))
