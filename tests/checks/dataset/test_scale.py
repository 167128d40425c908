import pytest
import torch
from torch.utils.data import default_collate

from tests.checks.data_parts import (
    HELD_BACK,
    MEAN,
    STD,
    clouds,
    collated,
    config,
    fine,
    held_back,
    noise,
    only_failure,
    picture,
    steps,
    stream,
    table,
)
from tests.checks.harness import fails, not_applicable, passes


def pascals(index):
    return 20 + 900 * noise(index, 40)


def pixels(index):
    return (255 * noise(index, 3, 8, 8).sigmoid()).round()


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda i: (pascals(i) - 20) / 900**2, "the variances"),
        (lambda i: (pascals(i) + -20) * 900**-2, "the variances"),
        (lambda i: torch.div(input=torch.subtract(pascals(i), other=20), other=900**2), "the variances"),
        (lambda i: torch.tensor([900.0**-2]) * (torch.tensor([-20.0]) + pascals(i)), "the variances"),
        (lambda i: ((pascals(i) - 20) / 900 - 20) / 900, "a second time"),
        (lambda i: (pascals(i) - 900) / 20, "swapped"),
        (lambda i: (pixels(i) / 255 / 255).sub_(0.5).div_(0.25), "scaled down twice"),
        (lambda i: (pixels(i) / 255 / 16 - 0.3) / 0.38, "scaled down twice"),
        (lambda i: (pixels(i) - torch.full((3, 1, 1), 0.45)) / torch.full((3, 1, 1), 0.22), "255 may be missing"),
    ],
)
def test_constants_that_do_not_fit(read, cause):
    assert cause in only_failure("dataset::standardised[train]", config(table(read)))


@pytest.mark.parametrize(
    "read",
    [
        lambda i: (pascals(i) - 20) / 900,
        lambda i: (pascals(i) - -10000) / 20000,
        lambda i: (pixels(i) - 255) / 255,
        lambda i: (100 * noise(i, 40, 3).sigmoid() - 0.5) * 10,
        lambda i: (((pixels(i) / 255 - 0.5) / 0.5 * 0.5 + 0.5) - 0.5) / 0.5,
    ],
    ids=["standard", "wide range", "below a reference", "coordinates", "there and back"],
)
def test_scalings_that_are_meant(read):
    assert not fine("dataset::standardised[train]", config(table(read)))


@pytest.mark.parametrize(
    "read",
    [
        lambda i: ((pascals(i) - 20) / 900**2).mul(900).tanh(),
        lambda i: (pascals(i) - pascals(i).mean()) / pascals(i).norm(),
    ],
    ids=["part of a formula", "by sample"],
)
def test_formulas_that_are_no_standardisation(read):
    not_applicable("dataset::standardised[train]", config(table(read)))


def test_constants_in_a_stream_and_in_a_collate_function():
    def scaled(values):
        return (values - 20) / 900**2

    def in_pairs(samples):
        return scaled(default_collate(samples).unflatten(0, (-1, 2)))

    for document in config(stream(lambda: map(scaled, map(pascals, range(24))))), collated(pascals, in_pairs):
        assert "the variances" in fails("dataset::standardised[train]", document)


@pytest.mark.parametrize("in_batch", [False, True])
def test_the_statistics_of_a_processor(in_batch):
    def document(mean, std):
        return config(clouds(pipeline=steps(mean=mean, std=std, in_batch=in_batch)))

    for mean, std in ((MEAN[::-1], STD), (MEAN, [4.0, 0.25, 9.0])):
        assert "the statistics to use are" in only_failure("dataset::standardised[train]", document(mean, std))
    assert not fine("dataset::standardised[train]", document(MEAN, STD))
    assert not fine("dataset::standardised[train]", document([4.0], [5.3]))


def photo(index):
    return picture(index).sigmoid()


@pytest.mark.parametrize(
    ("train", "val"),
    [
        (photo, lambda i: (photo(i) * 255).byte()),
        (lambda i: (photo(i) - 0.5) / 0.21, photo),
        (lambda i: (photo(i) - 0.5) / 0.5 + 0.1 * noise(i), lambda i: photo(i) + 0.05 * noise(i)),
        (lambda i: noise(i) * 50 + 100, lambda i: noise(i)),
        (lambda i: photo(i) + i / 50, lambda i: photo(i) * 255),
    ],
    ids=["not divided", "not standardised", "not mapped to a range", "single number", "beyond any drift"],
)
def test_a_scaling_that_one_split_misses(train, val):
    assert "The datasets differ" in only_failure("dataset::same_scale[val]", config(table(train), held_back(val)))


SERIES = {"trend": torch.arange(200.0) / 5 + 0.2 * noise(0, 200), "time stamps": torch.arange(200.0)}


@pytest.mark.parametrize("series", SERIES.values(), ids=SERIES)
def test_a_series_that_drifts(series):
    def read(index):
        return series[index : index + 4], series[index + 4]

    assert "in the training set" in fine("dataset::same_scale[val]", config(table(read, 170), table(read, 16, 176)))


def test_anomalies_among_the_validation_samples():
    val = held_back(lambda i: picture(i) * (12 if i % 2 else 1), 32)
    assert "in the training set" in fine("dataset::same_scale[val]", config(table(picture, 48), val))


def test_targets_that_extrapolate():
    sections = table(lambda i: (noise(i, 6), noise(i, 4))), held_back(lambda i: (noise(i, 6), noise(i, 4) + 5))
    assert "'1' has mean" in fine("dataset::same_scale[val]", config(*sections))


def test_a_normalisation_in_the_training_pipeline_only():
    train = clouds(pipeline=steps(mean=MEAN, std=STD, jitter=True))
    text = only_failure("dataset::same_scale[val]", config(train, clouds(start=HELD_BACK, pipeline=steps())))
    assert "one of the two pipelines" in text
    assert "datasets.val.pipeline" in text
    assert not fine(
        "dataset::same_scale[val]", config(train, clouds(start=HELD_BACK, pipeline=steps(mean=MEAN, std=STD)))
    )


def test_a_pipeline_that_makes_up_for_its_dataset():
    val = held_back(lambda i: photo(i) * 255, pipeline={"kind": lambda samples: torch.stack(samples) / 255})
    assert not fine("dataset::same_scale[val]", config(table(photo, pipeline={"kind": default_collate}), val))


@pytest.mark.parametrize("seed", range(6))
def test_random_walks_that_are_split_by_time(seed):
    walk = noise(seed, 400).cumsum(0)
    series = (walk / 8).exp() if seed % 2 else walk

    def read(index):
        return series[index : index + 8], series[index + 8]

    passes("dataset::same_scale[val]", config(table(read, 320), table(read, 60, 330)))
