import pytest
import torch
import yaml

from noether.core.schemas.normalizers import NormalizerConfig
from noether.data import with_normalizers
from noether.data.preprocessors.base import PreProcessor
from tests.checks.data_parts import (
    HELD_BACK,
    MEAN,
    STD,
    Clouds,
    CloudsConfig,
    accepted,
    cloud,
    clouds,
    config,
    held_back,
    noise,
    only_failure,
    picture,
    standardise,
    table,
)
from tests.checks.harness import passes, verdict_of


def normalised(chain, kind=None, key="x", **keys):
    return clouds(dataset_normalizers={key: chain}, **keys) | ({"kind": f"{__name__}.{kind}"} if kind else {})


def plain(read, chain, size=48):
    return config(table(read, size, dataset_normalizers={"value": chain}))


class Twice(Clouds):
    @with_normalizers
    def getitem_x(self, idx):
        return super().getitem_x(idx)


class Preloaded(Clouds):
    def __init__(self, dataset_config: CloudsConfig):
        super().__init__(dataset_config)
        self.kept = [Clouds.getitem_x(self, idx) for idx in range(len(self))]

    def getitem_x(self, idx):
        return self.kept[idx]


class CustomConfig(NormalizerConfig):
    case: str


CUSTOM = {
    "wrong order": (lambda x: (x - 3) / 2, lambda x: (x + 3) * 2),
    "lost scale": (lambda x: (x - 1e5) / 2, lambda x: x + 1e5),
    "broadcast": (lambda x: x - torch.tensor(MEAN), lambda x: x + torch.tensor(MEAN)),
    "clipping": (lambda x: x.clamp(-1, 1) / 2, lambda x: x * 2),
    "epsilon": (lambda x: x / (0.5 + 1e-5), lambda x: x * 0.5),
    "unit range": (lambda x: x, lambda x: x),
    "one way": (torch.tanh, None),
}


class Custom(PreProcessor):
    def __init__(self, normalizer_config: CustomConfig, **kwargs):
        super().__init__(**kwargs)
        self.forward, self.backward = CUSTOM[normalizer_config.case]
        self.output_range = (0, 1) if normalizer_config.case == "unit range" else None

    def __call__(self, x):
        return self.forward(x)

    def denormalize(self, x):
        return self.backward(x) if self.backward else super().denormalize(x)


def custom(case):
    return [{"kind": f"{__name__}.Custom", "case": case}]


def test_right_statistics_in_both_splits():
    assert not accepted(config(normalised(standardise()), normalised(standardise(), start=HELD_BACK)))


@pytest.mark.parametrize(("key", "hint"), [("y", "@with_normalizers"), ("xx", "'x'")])
def test_a_normalizer_that_is_never_applied(key, hint):
    text = only_failure(f"normalizer::applied[train-{key}]", config(normalised(standardise(), key=key)))
    assert f"{key!r} is never applied" in text
    assert hint in text


def test_a_normalizer_that_is_applied_twice():
    assert "its own output" in only_failure("normalizer::applied[train-x]", config(normalised(standardise(), "Twice")))


def test_normalizers_that_reading_need_not_call():
    assert not accepted(config(normalised(standardise(), "Preloaded")))
    assert not accepted(config(normalised(standardise(), excluded_properties=["x"])))
    both = {"x": standardise([0.0], [1.0]), "y": standardise([0.0], [0.6])}
    unlabelled = held_back(lambda i: {"x": cloud(i)["x"]}, dataset_normalizers=both)
    assert not accepted(config(table(cloud, dataset_normalizers=both), unlabelled))


def test_the_statistics_of_a_failure_can_be_pasted():
    text = only_failure("normalizer::means[train-x]", config(normalised(standardise(MEAN[::-1]))))
    lines = [line.strip() for line in text.splitlines() if line.strip().startswith(("mean: [", "std: ["))]
    measured = yaml.safe_load("\n".join(lines))
    assert measured["mean"] == pytest.approx(MEAN, abs=0.2)
    assert not accepted(config(normalised(standardise(**measured))))


def test_other_units_show_in_a_single_sample():
    assert "not 0" in only_failure(
        "normalizer::means[train-value]", plain(lambda i: picture(i) + 120, standardise([0.5], [0.2]), 1)
    )


def test_statistics_for_channels_first():
    mean, std = (torch.tensor(values).reshape(3, 1, 1) for values in (MEAN, STD))
    assert not accepted(plain(lambda i: picture(i) * std + mean, standardise(mean.tolist(), std.tolist())))
    swapped = plain(lambda i: picture(i) * std + mean, standardise(mean.flip(0).tolist(), std.tolist()))
    assert "mean: [[[" in only_failure("normalizer::means[train-value]", swapped)


def test_a_small_offset_and_one_outside_training_warn():
    assert "in train, 'x' has mean [0.2" in accepted(config(normalised(standardise([3.5, -2.0, 10.0]))))
    chain = {"value": standardise([0.0], [1.0])}
    sections = table(picture, dataset_normalizers=chain), held_back(lambda i: picture(i) + 1, dataset_normalizers=chain)
    assert "in val, 'value' has mean" in accepted(config(*sections))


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
    assert not accepted(plain(read, chain, size))


def test_a_stated_range():
    assert "outside the normalizer's range [0, 1]" in only_failure(
        "normalizer::means[train-value]", plain(picture, custom("unit range"))
    )
    assert "span only" in accepted(plain(lambda i: picture(i).sigmoid() / 255, custom("unit range")))


def test_the_report_gets_histograms():
    figures = verdict_of("normalizer::means[train-x]", config(normalised(standardise())), report="unused").figures
    before, after = (figures["histograms"][when]["edges"] for when in ("before", "after"))
    assert before[-1] > 15 > 6 > after[-1]


@pytest.mark.parametrize(("std", "hint"), [([4.0, 0.25, 9.0], "are the variances"), ([2.0, 0.5, 30.0], "do not fit")])
def test_wrong_deviations(std, hint):
    assert hint in only_failure("normalizer::deviations[train-x]", config(normalised(standardise(std=std))))


def test_a_deviation_that_is_off_by_two_warns():
    assert "has deviation" in accepted(config(normalised(standardise(std=[2.0, 1.0, 3.0]))))


@pytest.mark.parametrize(
    ("read", "case", "evidence"),
    [
        (picture, "wrong order", "round trip"),
        (lambda i: picture(i) + 1e5, "lost scale", "round trip"),
        (lambda i: noise(i, 8, 1), "broadcast", "turns shape (8, 1) into (8, 3)"),
    ],
)
def test_a_normalizer_that_cannot_be_undone(read, case, evidence):
    assert evidence in only_failure("normalizer::inverse[train-value]", plain(read, custom(case)))


@pytest.mark.parametrize("case", ["clipping", "epsilon"])
@pytest.mark.parametrize("read", [picture, lambda i: noise(i) * i])
def test_inverses_that_are_good_enough(case, read):
    assert not passes("normalizer::inverse[train-value]", plain(read, custom(case)))


def test_a_normalizer_without_an_inverse_skips():
    assert "no inverse" in verdict_of("normalizer::inverse[train-value]", plain(picture, custom("one way"))).reason


@pytest.mark.parametrize(
    ("val", "evidence"),
    [
        (normalised(standardise([4.3, -2.0, 10.0]), start=HELD_BACK), "val normalises 'x' differently"),
        (clouds(start=HELD_BACK), "val does not normalise 'x'"),
    ],
)
def test_a_split_with_other_statistics(val, evidence):
    assert evidence in only_failure("normalizer::same_in_splits[train-x]", config(normalised(standardise()), val))


def test_statistics_that_are_rounded_differently():
    def read(index):
        return noise(index) if index else torch.tensor(0.0)

    train, val = ({"value": standardise([mean], [1.0])} for mean in (0.0012, 0.001))
    assert not accepted(config(table(read, dataset_normalizers=train), held_back(read, dataset_normalizers=val)))


class Measuring(Clouds):
    compute_statistics = True


def test_statistics_mode_that_is_left_on():
    document = config(clouds(kind=f"{__name__}.Measuring", dataset_normalizers={"x": standardise()}))
    assert "compute_statistics is still on" in only_failure("normalizer::applied[train-x]", document)
