import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import default_collate

from tests.checks.data_parts import (
    HELD_BACK,
    accepted,
    cloud,
    clouds,
    collated,
    config,
    held_back,
    jittered,
    maybe_flipped,
    noise,
    only_failure,
    picture,
    steps,
    table,
)


def each(change):
    return lambda samples: torch.stack([change(sample) for sample in samples])


def test_a_global_stream_that_collating_resets():
    document = collated(picture, each(lambda x: (np.random.seed(0), x)[1]))
    assert "resets the global numpy" in only_failure("pipeline::fresh_randomness[train]", document)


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
def test_an_augmentation_with_a_fixed_seed(change, source):
    text = only_failure("pipeline::fresh_randomness[train]", collated(picture, each(change)))
    assert "every sample gets the same random numbers in every epoch" in text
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
    assert not accepted(collated(picture, each(change)))


def test_draws_seeded_by_the_index_warn():
    assert "a sample gets the same random numbers" in accepted(
        config(clouds(pipeline=steps(samplers=[["x", "y"]], seed=0)))
    )


class Scales:
    def __init__(self, is_own):
        self.rng = np.random.default_rng(0) if is_own else None

    def __call__(self, samples):
        return torch.stack(samples) * (self.rng or np.random).uniform(0.8, 1.2)


def test_a_generator_that_every_worker_copies():
    own, shared = (config(table(picture, pipeline={"kind": Scales, "is_own": o}), num_workers=2) for o in (True, False))
    assert "from rng" in only_failure("pipeline::workers_differ[train]", own)
    assert not accepted(shared)


def validated_with(collate, read=picture):
    return config(table(read, pipeline={"kind": collate}), held_back(read, pipeline={"kind": collate}))


def labelled(index):
    return picture(index), index % 5


def mixup(samples, labels_by="the same"):
    x, y = default_collate(samples)
    weight, partners = 0.6 + 0.3 * random.random(), torch.randperm(len(x))
    soft = F.one_hot(y, 5) * 0.9 + 0.02
    targets = {
        "the same": (weight * soft + (1 - weight) * soft[partners],),
        "another": (weight * soft + (1 - weight) * soft[torch.randperm(len(x))],),
        "the strongest": (y,),
        "the weakest": (y[partners],),
        "both": (y, y[partners], weight),
    }
    return weight * x + (1 - weight) * x[partners], *targets[labels_by]


@pytest.mark.parametrize(
    ("document", "evidence"),
    [
        (validated_with(each(jittered)), "gets new values"),
        (validated_with(each(maybe_flipped)), "mirrored"),
        (
            validated_with(lambda s: (each(jittered)([c["x"] for c in s]), default_collate(s)["y"]), cloud),
            "'0' gets new",
        ),
        (validated_with(mixup, labelled), "gets new values"),
        (config(clouds(), clouds(start=HELD_BACK, pipeline=steps(samplers=[["x", "y"]], jitter=True))), "'x' gets new"),
    ],
    ids=["jitter", "flip", "renamed", "mixup", "behind point sampling"],
)
def test_an_augmenting_validation_pipeline(document, evidence):
    assert evidence in only_failure("pipeline::not_augmented[val]", document)


def diffusion(samples):
    x = torch.stack(samples)
    extra = torch.randn_like(x)
    return x + 0.2 * extra, extra


def centred_subset(x):
    rows = x[:, torch.randperm(8)[:4]]
    return rows - rows.mean()


@pytest.mark.parametrize(
    "document",
    [
        validated_with(each(centred_subset)),
        validated_with(lambda s: (each(jittered)(s), torch.stack(s))),
        validated_with(lambda s: tuple(each(jittered)([x for x, _ in s]) for _ in range(2)), labelled),
        validated_with(diffusion),
        config(clouds(), clouds(start=HELD_BACK, pipeline=steps(samplers=[["x", "y"]]))),
    ],
    ids=["centred subset", "denoising", "two views", "diffusion", "point sampling"],
)
def test_random_validation_pipelines_that_are_meant(document):
    assert "is drawn anew on every pass" in accepted(document)


@pytest.mark.parametrize("labels_by", ["another", "the weakest"])
def test_labels_that_are_blended_in_another_way(labels_by):
    text = only_failure("pipeline::mixed_together[train]", collated(labelled, lambda s: mixup(s, labels_by)))
    assert "'0' is blended or shuffled in one way, and the target '1' in another" in text


@pytest.mark.parametrize("labels_by", ["the same", "the strongest", "both"])
def test_blends_that_agree(labels_by):
    assert not accepted(collated(labelled, lambda s: mixup(s, labels_by)))


def test_a_shuffle_of_the_inputs_alone():
    def collate(samples):
        x, y = default_collate(samples)
        return x[torch.randperm(len(x))], y

    assert "blended or shuffled" in only_failure("pipeline::mixed_together[train]", collated(labelled, collate))


def test_a_flip_of_the_picture_alone():
    def collate(samples):
        x = torch.stack(samples)
        return maybe_flipped(x), (x[:, 0] > 0).long()

    assert "the target '1' is unchanged" in only_failure("pipeline::mixed_together[train]", collated(picture, collate))


class Brightening:
    def __init__(self, is_drawn_once):
        self.factor = 1 + torch.rand(()) / 4 if is_drawn_once else None

    def __call__(self, samples):
        return torch.stack(samples) * (self.factor or 1 + torch.rand(()) / 4)


def test_an_augmentation_that_is_drawn_in_the_constructor():
    def train(is_drawn_once):
        return table(lambda i: noise(i, 6), pipeline={"kind": Brightening, "is_drawn_once": is_drawn_once})

    val = held_back(lambda i: noise(i, 6), pipeline={"kind": lambda samples: torch.stack(samples)})
    assert "drawn when the pipeline is built" in only_failure(
        "pipeline::drawn_each_time[train]", config(train(True), val)
    )
    assert "drawn when the pipeline is built" in accepted(config(train(True)))
    assert not accepted(config(train(False), val))


def test_vectors_that_are_not_turned_with_their_points():
    def turning(*, both):
        def read(index):
            turn, vectors = torch.linalg.qr(torch.randn(3, 3)).Q, noise(index + 500, 32, 3)
            return cloud(index)["x"] @ turn, vectors @ turn if both else vectors

        return config(table(read))

    assert "Vectors must turn with it" in accepted(turning(both=False))
    assert not accepted(turning(both=True))


def test_a_fixed_choice_of_features_is_no_frozen_crop():
    def choosing(choose):
        return collated(lambda i: noise(i, 16), each(lambda x: choose(x, np.random.default_rng(0))))

    assert not accepted(choosing(lambda x, generator: x[generator.permutation(16)[:8]]))
    frozen = choosing(lambda x, generator: x[generator.integers(8) :][:8])
    assert "the same random numbers" in only_failure("pipeline::fresh_randomness[train]", frozen)
