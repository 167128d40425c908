"""Data that is lost, repeated or leaked on its way to the model, and correct code that looks the same."""

import pytest
import torch
from torch.utils.data import SubsetRandomSampler, WeightedRandomSampler

from noether.core.schemas.normalizers import NormalizerConfig
from noether.data import PreProcessor
from tests.checks.data_parts import (
    MEAN,
    STD,
    Loaders,
    Table,
    accepted,
    clouds,
    collated,
    config,
    held_back,
    learner,
    noise,
    only_failure,
    picture,
    row,
    table,
)


def sampled(sampler):
    return {"datamodule": {"kind": Loaders, "args": {"dataset": Table(row, 128), "sampler": sampler}}}


def test_a_sampler_with_one_weight_per_class():
    assert "only 2 of its 128" in only_failure(
        "dataset::sampler_reach[train]", sampled(WeightedRandomSampler([1, 1], 128))
    )


def test_samplers_that_favour_or_select_samples():
    assert not accepted(sampled(WeightedRandomSampler([30] * 4 + [1] * 124, 128)))
    assert not accepted(sampled(SubsetRandomSampler(range(12))))
    assert "reach only 4" in accepted(sampled(SubsetRandomSampler([3, 40, 77, 120] * 32)))


def test_evaluation_copies_of_unequal_number():
    def copies(size):
        return config(table(picture), held_back(lambda i: picture(500 + i % 8), size))

    assert "copies of only 8" in only_failure("dataset::counted_alike[val]", copies(20))
    assert not accepted(copies(24))


def dialogue(index, cut, is_labelled=True):
    prompt, answer = torch.arange(4 + index % 12) + 3 + index, torch.tensor([90 + index, 2])
    labels = torch.cat([torch.full_like(prompt, -100), answer if is_labelled else torch.full_like(answer, -100)])
    return {"ids": torch.cat([prompt, answer])[cut].tolist(), "labels": labels[cut].tolist()}


def dialogues(read):
    return config(table(read), batch_size=1)


def test_answers_that_are_cut_off():
    assert "greatest length" in only_failure(
        "dataset::answers_kept[train]", dialogues(lambda i: dialogue(i, slice(12)))
    )
    assert not accepted(dialogues(lambda i: dialogue(i, slice(-12, None))))
    assert "teach nothing" in accepted(dialogues(lambda i: dialogue(i, slice(None), i % 3)))


def windows(starts):
    series = noise(0, 140)
    return table(lambda i: (series[starts[i] :][:12].clone(), series[starts[i] + 12][None].clone()), len(starts))


def test_windows_that_are_split_at_random_or_by_time():
    starts = torch.randperm(120, generator=torch.Generator().manual_seed(0)).tolist()
    mixed = config(windows(starts[:96]), windows(starts[96:]), **learner(12, 1))
    assert "an earlier and a later" in only_failure("dataset::windows_apart[val]", mixed)
    accepted(config(windows(range(96)), windows(range(96, 120)), **learner(12, 1)))


def record(index, order=(0, 1, 2)):
    return torch.cat([noise(index, 2), torch.tensor([index % 3 - 1.0])])[list(order)]


def test_a_category_in_the_place_of_a_measurement():
    document = config(table(record, 64), held_back(lambda i: record(i, (0, 2, 1)), 32))
    assert "channel 1 has the values of the training channel 2" in only_failure("dataset::same_channels[val]", document)
    assert not accepted(config(table(record, 64), held_back(record, 32)))


class FrontEnd(torch.nn.Linear):
    def __init__(self, scale):
        super().__init__(6, 2)
        self.scale = scale

    def forward(self, x):
        return super().forward(x / self.scale).tanh()


def test_raw_units_before_a_tanh():
    def document(scale):
        section = table(lambda i: (9000 * noise(i, 6), noise(i + 500, 2)))
        return config(section, **learner(6, 2) | {"model": {"kind": FrontEnd, "scale": scale}})

    assert "saturate" in only_failure("dataset::input_scale[train]", document(1))
    assert not accepted(document(9000))


def copied_into(fill, change=lambda x: x):
    def collate(samples):
        batch = torch.full((len(samples), 6), fill)
        for at, sample in enumerate(samples):
            batch[at] = change(sample["x"])
        return {"x": batch.float()}

    return collated(lambda i: {"x": 3 * noise(i, 6).abs()}, collate)


def test_samples_that_are_copied_into_integers():
    assert "cuts the fractions off 'x'" in only_failure("pipeline::keeps_fractions[train]", copied_into(0))
    assert not accepted(copied_into(0.0))
    assert not accepted(copied_into(0.0, torch.floor))


def test_a_field_that_is_whole_in_some_samples():
    assert not accepted(config(table(lambda i: (noise(i, 6), noise(i + 500, 1) * (0 < i < 47)), 48)))


class ScalerConfig(NormalizerConfig):
    refits: bool = False
    raw_limits: tuple[float, float] = (-1e9, 1e9)
    limit: float = 1e9


class Scaler(PreProcessor):
    def __init__(self, normalizer_config: ScalerConfig, **kwargs):
        super().__init__(**kwargs)
        self.options, self.mean, self.std = normalizer_config, torch.tensor(MEAN), torch.tensor(STD)

    def __call__(self, x):
        if self.options.refits:
            self.mean, self.std = x.mean(0), x.std(0)
        return ((x.clamp(*self.options.raw_limits) - self.mean) / self.std).clamp(
            -self.options.limit, self.options.limit
        )

    def denormalize(self, x):
        return x * self.std + self.mean


def scaled(**options):
    return config(clouds(dataset_normalizers={"x": [{"kind": f"{__name__}.Scaler", **options}]}))


def test_a_scaler_that_is_fitted_on_every_call():
    assert "once another sample" in only_failure("normalizer::stateless[train-x]", scaled(refits=True))


def test_a_limit_in_deviations_on_raw_values():
    assert "to one constant" in only_failure("normalizer::clipping[train-x]", scaled(raw_limits=(-5, 5)))


@pytest.mark.parametrize("options", [{}, {"limit": 1.5}, {"raw_limits": (-3, 14)}])
def test_limits_that_keep_the_centre(options):
    accepted(scaled(**options))
