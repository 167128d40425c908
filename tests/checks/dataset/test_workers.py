import multiprocessing

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from tests.checks.data_parts import (
    Loaders,
    Stream,
    Table,
    config,
    jittered,
    only_failure,
    picture,
    row,
    stream,
    table,
)
from tests.checks.harness import not_applicable, undecided
from tests.checks.pipeline.parts import outcome

DIFFER = "dataset::workers_differ[train]"


class OpensLate(Table):
    def __init__(self):
        super().__init__(picture)
        self.file = self.rng = None
        self.epoch = multiprocessing.Value("i", 0)

    def __getitem__(self, index):
        if self.file is None:
            self.file, self.rng = (line for line in ()), np.random.default_rng(torch.initial_seed())
        return picture(index) + 0.05 * self.rng.normal()


def test_what_each_worker_makes_on_its_first_read():
    assert outcome(DIFFER, config({"kind": OpensLate}, num_workers=2)) == "passed"


def with_own_generator(data, index):
    return jittered(picture(index).flip(-1) if data.random() < 0.5 else picture(index))


def test_a_generator_that_every_worker_copies():
    section = table(with_own_generator, data=np.random.default_rng(0))
    text = only_failure(DIFFER, config(section, num_workers=2))
    assert "the dataset draws the same random numbers in two loader workers" in text
    assert "data\n\nat datasets.train.kind" in text


def in_order():
    return map(row, range(24))


def in_any_order():
    return map(row, torch.randperm(24).tolist())


def shared_out():
    worker = get_worker_info()
    return map(row, range(worker.id, 24, worker.num_workers) if worker else range(24))


@pytest.mark.parametrize("start", [in_order, in_any_order])
def test_a_stream_that_every_worker_repeats(start):
    text = only_failure(DIFFER, config(stream(start), num_workers=2))
    assert "every loader worker yields the same samples" in text


def test_a_stream_that_is_shared_out():
    assert outcome(DIFFER, config(stream(shared_out), num_workers=2)) == "passed"


def test_a_stream_of_objects_is_not_judged():
    assert "no numbers or text" in undecided(
        DIFFER, config(stream(lambda: (object() for _ in range(9))), num_workers=2)
    )


def seed_alike(worker):
    torch.manual_seed(1)


def seed_apart(worker):
    torch.manual_seed(torch.initial_seed() + 1)


def noisy_picture(index):
    return jittered(picture(index))


def test_workers_that_are_seeded_by_hand():
    def module(seed):
        return {
            "datamodule": {"kind": Loaders, "dataset": Table(noisy_picture), "num_workers": 2, "worker_init_fn": seed}
        }

    assert "the global torch stream" in only_failure(DIFFER, module(seed_alike))
    assert outcome(DIFFER, module(seed_apart)) == "passed"


class Scales:
    def __init__(self, is_own):
        self.rng = np.random.default_rng(0) if is_own else None

    def __call__(self, samples):
        return torch.stack(samples) * (self.rng or np.random).uniform(0.8, 1.2)


def test_a_collator_whose_generator_every_worker_copies():
    own, shared = (config(table(picture, pipeline={"kind": Scales, "is_own": o}), num_workers=2) for o in (True, False))
    text = only_failure(DIFFER, own)
    assert "the collate function draws the same random numbers" in text
    assert "rng\n\nat datasets.train.pipeline.kind" in text
    assert outcome(DIFFER, shared) == "passed"


class Reseeding(Loaders):
    def __init__(self):
        super().__init__(Table(with_own_generator, data=np.random.default_rng(0)), num_workers=2)

    def reseed(self, worker):
        self.dataset.data = np.random.default_rng(torch.initial_seed())

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=8, worker_init_fn=self.reseed, **self.options)


def test_a_worker_init_fn_that_reseeds_the_dataset_of_its_module():
    assert outcome(DIFFER, {"datamodule": {"kind": Reseeding}}) == "passed"


def test_a_stream_in_a_data_module():
    module = {"kind": Loaders, "dataset": Stream(in_order), "num_workers": 2}
    assert "the same samples" in only_failure(DIFFER, {"datamodule": module})


def test_no_workers():
    assert "no workers" in not_applicable(DIFFER, config(table(with_own_generator, data=np.random.default_rng(0))))
