import pytest
import torch
import yaml
from torch.utils.data import default_collate

from noether.core.schemas.normalizers import NormalizerConfig
from noether.data import PreProcessor
from tests.checks.data_parts import (
    MEAN,
    STD,
    Clouds,
    CloudsConfig,
    clouds,
    config,
    fine,
    noise,
    only_failure,
    picture,
    standardise,
    steps,
    table,
)
from tests.checks.harness import fails, verdict_of, warns
from tests.checks.normalizer.parts import custom, normalised, plain


def test_the_statistics_of_a_failure_can_be_pasted():
    text = only_failure("normalizer::means[train-x]", config(normalised(standardise(MEAN[::-1]))))
    lines = [line.strip() for line in text.splitlines() if line.strip().startswith(("mean: [", "std: ["))]
    measured = yaml.safe_load("\n".join(lines))
    assert measured["mean"] == pytest.approx(MEAN, abs=0.2)
    assert not fine("normalizer::means[train-x]", config(normalised(standardise(**measured))))


def test_other_units_show_in_a_single_sample():
    assert "do not fit" in only_failure(
        "normalizer::means[train-value]", plain(lambda i: picture(i) + 120, standardise([0.5], [0.2]), 1)
    )


def test_statistics_for_channels_first():
    mean, std = (torch.tensor(values).reshape(3, 1, 1) for values in (MEAN, STD))
    assert not fine(
        "normalizer::means[train-value]",
        plain(lambda i: picture(i) * std + mean, standardise(mean.tolist(), std.tolist())),
    )
    swapped = plain(lambda i: picture(i) * std + mean, standardise(mean.flip(0).tolist(), std.tolist()))
    assert "mean: [[[" in only_failure("normalizer::means[train-value]", swapped)


def test_a_small_offset_warns():
    assert "'x' has mean [0.2" in warns(
        "normalizer::means[train-x]", config(normalised(standardise([3.5, -2.0, 10.0])))
    )


@pytest.mark.parametrize(
    ("read", "chain", "size"),
    [
        (lambda i: noise(i, 1, 3) + 0.01 * noise(i, 500, 3), standardise([0.0] * 3, [1.0] * 3), 6),
        (lambda i: noise(i, 1, 3) + 0.01 * noise(i, 500, 3), standardise([0.0] * 3, [1.0] * 3), 1),
        (lambda i: torch.stack([noise(i), torch.tensor(1.0)]), standardise([0.0, 0.0], [1.0, 1.0]), 48),
        (lambda i: noise(i, i % 3 * 20, 3), standardise([0.0] * 3, [1.0] * 3), 48),
        (lambda i: noise(i, 32, 3) * torch.tensor([5, 1, 0.1]), standardise([0.0] * 3, [3.0] * 3), 48),
        (lambda i: noise(i, 20 + i).sigmoid(), custom("unit range"), 48),
        (lambda i: noise(i, 3, 20 + i).sigmoid(), custom("unit range"), 48),
    ],
    ids=["correlated", "one sample", "constant", "empty", "one scale for a thin shape", "range", "ragged range"],
)
def test_statistics_that_fit(read, chain, size):
    assert not fine("normalizer::means[train-value]", plain(read, chain, size))


def test_a_stated_range():
    assert "outside the normalizer's range [0, 1]" in only_failure(
        "normalizer::means[train-value]", plain(picture, custom("unit range"))
    )
    assert "span only" in fine(
        "normalizer::means[train-value]", plain(lambda i: picture(i).sigmoid() / 255, custom("unit range"))
    )


def test_the_report_gets_histograms():
    figures = verdict_of("normalizer::means[train-x]", config(normalised(standardise())), report="unused").figures
    before, after = (figures["histograms"][when]["edges"] for when in ("before", "after"))
    assert before[-1] > 15 > 6 > after[-1]


@pytest.mark.parametrize(("std", "hint"), [([4.0, 0.25, 9.0], "are the variances"), ([2.0, 0.5, 30.0], "do not fit")])
def test_wrong_standard_deviations(std, hint):
    assert hint in only_failure("normalizer::means[train-x]", config(normalised(standardise(std=std))))


def test_a_standard_deviation_that_is_off_by_two_warns():
    assert "standard deviation" in fine(
        "normalizer::means[train-x]", config(normalised(standardise(std=[2.0, 1.0, 3.0])))
    )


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
        return 20 + 900 * noise(idx, 40)


def test_a_normalizer_of_ones_own_that_divides_by_the_variance():
    def dividing_by(divisor):
        chain = [{"kind": f"{__name__}.Dividing", "divisor": divisor}]
        return config(clouds(kind=f"{__name__}.Pressures", dataset_normalizers={"x": chain}))

    assert "the variances" in only_failure("normalizer::means[train-x]", dividing_by(900.0**2))
    assert not fine("normalizer::means[train-x]", dividing_by(5000.0))


class ReciprocalConfig(NormalizerConfig):
    mean: list[float]
    std: list[float]


class Reciprocal(PreProcessor):
    """Only its config section says that it standardises."""

    def __init__(self, normalizer_config: ReciprocalConfig, **kwargs):
        super().__init__(**kwargs)
        self.shift, self.scale = -torch.tensor(normalizer_config.mean), 1 / torch.tensor(normalizer_config.std)

    def __call__(self, x):
        return (x + self.shift) * self.scale


def test_a_step_that_is_known_by_its_config_section():
    def document(mean):
        return config(normalised({"kind": f"{__name__}.Reciprocal", "mean": mean, "std": STD}))

    assert "do not fit" in only_failure("normalizer::means[train-x]", document(MEAN[::-1]))
    assert not fine("normalizer::means[train-x]", document(MEAN))


class WithStatistics(Clouds):
    def fetch_statistics(self):
        return {"x_mean": MEAN, "x_std": STD, "other": MEAN[::-1], "x_min": [-20.0] * 3, "x_max": [9000.0] * 3}


def test_statistics_that_the_dataset_holds():
    def document(**keys):
        return config(
            normalised({"kind": "noether.data.preprocessors.normalizers.FieldNormalizer", **keys}, WithStatistics)
        )

    assert "do not fit" in only_failure("normalizer::means[train-x]", document(stat_keys={"mean": "other"}))
    assert not fine("normalizer::means[train-x]", document())
    assert "span only" in warns("normalizer::means[train-x]", document(strategy="position"))


@pytest.mark.parametrize("in_batch", [False, True])
@pytest.mark.parametrize("samplers", [[], [["x", "y"]]], ids=["whole", "sampled"])
def test_the_same_statistics_in_the_dataset_and_the_pipeline(in_batch, samplers):
    section = normalised(standardise(), pipeline=steps(mean=MEAN, std=STD, in_batch=in_batch, samplers=samplers))
    assert "'x' is normalised a second time" in only_failure("normalizer::means[train-x]", config(section))


def test_a_pipeline_that_standardises_another_field_alike():
    def read(index):
        return {"x": 3 + 2 * noise(index, 8), "y": 3 + 2 * noise(index + 500, 8)}

    def collate(samples):
        batch = default_collate(samples)
        return {**batch, "y": (batch["y"] - torch.tensor([3.0])) / torch.tensor([2.0])}

    section = table(read, dataset_normalizers={"x": standardise([3.0], [2.0])}, pipeline={"kind": collate})
    assert not fine("normalizer::means[train-x]", config(section))


def test_wrong_statistics_beside_a_broken_pipeline():
    section = normalised(standardise(MEAN[::-1]), pipeline={"kind": lambda samples: samples["x"]})
    assert "do not fit" in fails("normalizer::means[train-x]", config(section))


class Holding(Clouds):
    def __init__(self, dataset_config: CloudsConfig):
        super().__init__(dataset_config)
        self.chain = self.normalizers["x"]

    def getitem_x(self, idx):
        return self.chain(self.raw(idx))


def test_a_getter_that_holds_on_to_its_chain():
    document = config(normalised(standardise(MEAN[::-1]), Holding))
    assert "do not fit" in only_failure("normalizer::means[train-x]", document)
