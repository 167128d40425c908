import pytest
import torch
import torch.nn.functional as F

from noether.core.schemas.normalizers import NormalizerConfig
from noether.data import PreProcessor
from tests.checks.data_parts import (
    Clouds,
    accepted,
    clouds,
    config,
    held_back,
    learner,
    noise,
    only_failure,
    table,
)
from tests.checks.harness import fails


def masked_mse(prediction, target):
    return ((prediction - target) * (target > -900)).square().mean()


def with_gaps(index, fill):
    return noise(index, 6), noise(index + 500, 2).masked_fill(torch.tensor([index % 7 == 3, False]), fill)


@pytest.mark.parametrize("fill", [-999.0, 1e20])
def test_a_fill_value_that_reaches_the_loss(fill):
    document = config(table(lambda i: with_gaps(i, fill)), **learner(6, 2))
    assert f"is {fill:g} at" in only_failure("dataset::fill_values[train]", document)


def test_a_fill_value_that_is_masked_or_cannot_be_tried():
    section = table(lambda i: with_gaps(i, -999.0))
    assert not accepted(config(section, **learner(6, 2, masked_mse)))
    assert "is -999 at" in accepted(config(section))


def test_a_large_constant_column_is_no_fill_value():
    section = table(lambda i: (torch.cat([noise(i, 5), torch.tensor([2020.0])]), noise(i + 500, 2)))
    assert not accepted(config(section, **learner(6, 2)))


def test_gaps_that_the_loss_masks_too_late_are_its_fault():
    def loss(prediction, target):
        return torch.where(target.isfinite(), (prediction - target).square(), 0).mean()

    document = config(table(lambda i: with_gaps(i, torch.nan)), **learner(6, 2, loss))
    accepted(document)
    assert "the loss is finite" in fails("trainer::gradient_coverage", document)


def pascals(index):
    return 20 + 900 * noise(index, 40)


def pixels(index):
    return (255 * noise(index, 3, 8, 8).sigmoid()).round()


@pytest.mark.parametrize(
    ("read", "cause"),
    [
        (lambda i: (pascals(i) - 20) / 900**2, "its variance"),
        (lambda i: (pascals(i) - 900) / 20, "swapped"),
        (lambda i: (pixels(i) / 255 / 255).sub_(0.5).div_(0.25), "scaled down twice"),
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
        lambda i: ((pascals(i) - 20) / 900**2).mul(900).tanh(),
        lambda i: (pascals(i) - pascals(i).mean()) / pascals(i).norm(),
    ],
    ids=["standard", "wide range", "below a reference", "part of a formula", "by sample"],
)
def test_scalings_that_are_meant(read):
    assert not accepted(config(table(read)))


class DividingConfig(NormalizerConfig):
    divisor: float


class Dividing(PreProcessor):
    def __init__(self, normalizer_config: DividingConfig, **kwargs):
        super().__init__(**kwargs)
        self.divisor = normalizer_config.divisor

    def __call__(self, x):
        return (x - 20) / self.divisor

    def denormalize(self, x):
        return x * self.divisor + 20


class Pressures(Clouds):
    def raw(self, idx):
        return pascals(idx)


def test_a_normalizer_of_ones_own_that_divides_by_the_variance():
    def dividing_by(divisor):
        chain = [{"kind": f"{__name__}.Dividing", "divisor": divisor}]
        return config(clouds(kind=f"{__name__}.Pressures", dataset_normalizers={"x": chain}))

    assert "its variance" in only_failure("normalizer::deviations[train-x]", dividing_by(900.0**2))
    assert not accepted(dividing_by(5000.0))


def photo(index):
    """Smooth, with its channels last."""
    return F.interpolate(noise(index, 1, 3, 3, 3), size=16, mode="bilinear")[0].permute(1, 2, 0).contiguous()


def test_channels_moved_by_a_reshape():
    document = config(table(lambda i: photo(i).reshape(3, 16, 16)))
    assert "channels last" in only_failure("dataset::channel_layout[train]", document)


@pytest.mark.parametrize(
    "read",
    [
        lambda i: photo(i).permute(2, 0, 1),
        lambda i: noise(i, 3, 1).repeat(6, 18).expand(3, 18, 18) + 0.05 * noise(i, 3, 18, 18),
    ],
    ids=["permuted", "stripes three rows apart"],
)
def test_pictures_with_their_channels_first(read):
    assert not accepted(config(table(read), held_back(read)))


def test_columns_in_another_order():
    def read(index, levels=(0.0, 8.0, 20.0, 0.0)):
        return noise(index, 4) + torch.tensor(levels)

    swapped = config(table(read, 64), held_back(lambda i: read(i)[[0, 2, 1, 3]], 32))
    assert "channel 1 has the values of the training channel 2" in only_failure("dataset::same_channels[val]", swapped)
    accepted(config(table(read, 64), held_back(lambda i: read(i, (4.0, 12.0, 20.0, 0.0)), 32)))
