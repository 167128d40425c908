import numpy as np
import pytest
import torch

from tests.data.parts import NORMALIZERS, Ramp, mean_std, ramp

SHIFT = {"kind": f"{NORMALIZERS}.ShiftAndScaleNormalizer", "shift": [0.1, 0.2], "scale": [0.3, 3]}
FIELD = {"kind": f"{NORMALIZERS}.FieldNormalizer"}


def position(low, high):
    return {"kind": f"{NORMALIZERS}.PositionNormalizer", "raw_pos_min": low, "raw_pos_max": high}


def build(config):
    return ramp(dataset_normalizers={"x": config}).normalizers["x"].transforms[0]


each_normalizer = pytest.mark.parametrize(
    "config", [mean_std([0.1, 0.2], [0.3, 3]), mean_std([0, 1], [1, 2], logscale=True), SHIFT, position([0, 0], [3, 7])]
)


@each_normalizer
def test_float64_keeps_its_precision(config):
    normalizer, x = build(config), torch.tensor([[0.1, 2 / 3]], dtype=torch.float64)
    assert normalizer(x).dtype is torch.float64
    assert (normalizer.denormalize(normalizer(x)) - x).abs().max() < 1e-14


def test_float64_statistics_are_not_rounded():
    assert build(mean_std(1e9 + 1, 1))(torch.tensor(1e9 + 2, dtype=torch.float64)) == 1


@each_normalizer
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.bfloat16])
def test_other_dtypes_become_float32(config, dtype):
    normalizer, x = build(config), torch.tensor([[1.0, 2.0]])
    assert torch.equal(normalizer(x.to(dtype)), normalizer(x))


@each_normalizer
def test_denormalize_follows_the_device(config):
    assert build(config).denormalize(torch.ones(3, 2, device="meta")).device.type == "meta"


@each_normalizer
@pytest.mark.parametrize(("shape", "found"), [((5, 1), 1), ((5, 3), 3), ((), 1)])
def test_wrong_channel_count_names_the_key_and_both_sizes(config, shape, found):
    normalizer = build(config)
    for direction in (normalizer, normalizer.denormalize):
        with pytest.raises(ValueError, match=rf"'x' have 2 channels, .* has {found} on"):
            direction(torch.ones(shape))


def test_nested_statistics_address_an_earlier_axis():
    normalizer = build(mean_std([[[1]], [[2]]], [[[1]], [[1]]]))
    assert normalizer(torch.zeros(2, 4, 5))[:, 0, 0].tolist() == [-1, -2]
    with pytest.raises(ValueError, match="has 1 on axis -3"):
        normalizer(torch.zeros(1, 4, 5))


@each_normalizer
def test_only_tensors_are_taken(config):
    with pytest.raises(TypeError, match="'x' is of type ndarray"):
        build(config)(np.ones(2))


def test_position_accepts_the_extremes_of_its_own_data():
    generator = torch.Generator().manual_seed(0)
    for exponent in torch.linspace(-3, 4, 200):
        cloud = torch.randn(20, 3, generator=generator) + 10**exponent
        scaled = build(position(cloud.amin(dim=0), cloud.amax(dim=0)))(cloud)
        assert 0 <= scaled.min() < 1 and 999 < scaled.max() <= 1000


@pytest.mark.parametrize("value", [-0.001, 1.001])
def test_position_refuses_what_is_outside(value):
    with pytest.raises(ValueError, match=f"'x' holds {value}, which is outside"):
        build(position(0, 1))(torch.tensor([float("nan"), 0.5, value]))


@pytest.fixture
def statistics(tmp_path, monkeypatch):
    monkeypatch.setattr(Ramp, "STATS_FILE", tmp_path / "statistics.yaml")
    Ramp.STATS_FILE.write_text("{x_mean: [1], x_std: [2], x_min: [0], x_max: [4]}")


def test_normalizers_describe_their_output(statistics):
    for normalizer in (build(mean_std([1], [2])), build(FIELD)):
        assert (normalizer.standardizes, normalizer.output_range, normalizer.logscale) == (True, None, False)
        assert (normalizer.mean.tolist(), normalizer.std.tolist()) == ([1], [2])
    for normalizer in (build(position(0, 1)), build({**FIELD, "strategy": "position"})):
        assert (normalizer.standardizes, normalizer.output_range) == (False, (0, 1000))
    assert (build(SHIFT).standardizes, build(SHIFT).output_range) == (False, None)


def test_field_normalizer_names_the_missing_statistic(statistics):
    with pytest.raises(ValueError, match=r"needs 'x_maen'.*Did you mean 'x_mean'"):
        build({**FIELD, "stat_keys": {"mean": "x_maen"}})


def test_field_normalizer_needs_a_statistics_file():
    with pytest.raises(ValueError, match="Set STATS_FILE"):
        build(FIELD)
