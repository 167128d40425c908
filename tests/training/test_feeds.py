import contextlib
import multiprocessing
import os
import sys
import weakref
from itertools import count, islice
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from noether.runs.paths import PathProvider
from noether.training.feeds.order import shuffled
from noether_base.errors import NoetherError, NoetherWarning
from noether_base.internals import stop_loader_workers
from tests.training.parts import HERE, Clouds, CloudsConfig, assert_same, build, callback, config, run

can_use_workers = pytest.mark.skipif(
    sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2,
    reason="workers start by themselves on spare Linux cores",
)


@pytest.mark.parametrize("length", [1, 5, 65_536, 65_537, 140_001])
def test_a_shuffle_is_a_permutation_that_can_be_entered_anywhere(length):
    order = list(shuffled(length, seed=1))
    assert sorted(order) == list(range(length))
    assert list(shuffled(length, seed=1, start=length // 3)) == order[length // 3 :]


def test_a_huge_shuffle_is_spread_out_and_depends_on_the_seed():
    first, second = (torch.tensor(list(islice(shuffled(10**12, seed), 4000))) / 10**12 for seed in (0, 1))
    assert first.histc(4, 0, 1).min() > 900
    assert torch.stack([first[1:], first[:-1], second[1:]]).corrcoef().triu(1).abs().max() < 0.06


def test_epochs_have_distinct_samples_in_new_orders():
    seen = run(config(max_epochs=2))[0].callbacks[-1].seen()
    assert len(set(seen[:20])) == len(set(seen[20:])) == 20
    assert seen[:20] != seen[20:]
    assert run(config(max_epochs=2), seed=1)[0].callbacks[-1].seen() != seen


def test_a_billion_samples_cost_nothing():
    assert max(run(config(data={"size": 10**9}))[0].callbacks[-1].seen()) > 10**8


def test_augmentation_is_new_in_every_epoch():
    batches = run(config(data={"size": 4, "noisy": True}))[0].callbacks[-1].batches
    assert len({round(batch["x"].sum().item(), 4) for batch in batches}) == 12


def test_the_number_of_workers_changes_nothing():
    ids = callback("Ids", dataset_key="val", every_n_updates=12, batch_size=2)
    values = config(ids, data={"noisy": True}, model={"stochastic": True}, jitter=True, max_batch_size=2)
    trainer, model = run(values, num_workers=2)
    assert len(set(trainer.callbacks[-1].seen("pid")) - {os.getpid()}) == 2
    assert trainer.callbacks[0].passes == [list(range(1000, 1007))]
    alone, expected = run(values, num_workers=0)
    assert_same(model, expected)
    assert trainer.callbacks[0].draws == alone.callbacks[0].draws
    assert not multiprocessing.active_children()


class Curriculum(Clouds):
    by_class = 0

    def __init__(self, config: CloudsConfig):
        super().__init__(config)
        self.level, self.options, self.array, self.tensor = 0, {"levels": [0]}, np.zeros(10**5), torch.zeros(3)
        self.generator = self.generator if config.own_generator else None
        self.rows = [(torch.zeros(1), np.zeros(1)) for _ in range(200)]
        self.odd = [nn.LazyLinear(1), weakref.proxy(nn.Identity()), np.array(["long" * 9] * 900, dtype="T")]

    def getitem_id(self, idx):
        return self.tensor[:1] + self.level + self.by_class + self.options["levels"][-1] + self.array[idx]


HARDER = {
    "attribute": lambda data: setattr(data, "level", data.level + 1),
    "class": lambda data: setattr(Curriculum, "by_class", Curriculum.by_class + 1),
    "nested": lambda data: data.options["levels"].append(len(data.options["levels"])),
    "array": lambda data: np.add(data.array, 1, out=data.array),
    "tensor": lambda data: data.tensor.add_(1),
}


def changed_in_training(change, every, **data):
    """The level of each batch, the number of workers that have read, and whether this process has."""
    trainer, model = build(config(data={"kind": f"{__name__}.Curriculum", **data}, max_updates=30), num_workers=1)
    dataset, update = trainer.data_container.datasets["train"], trainer.update

    def update_and_change(*arguments):
        if (trainer.update_counter.update + 1) % every == 0:
            change(dataset)
        return update(*arguments)

    trainer.update = update_and_change
    trainer.train(model)
    assert not multiprocessing.active_children()
    levels, readers = ([int(batch[key][0]) for batch in trainer.callbacks[-1].batches] for key in ("id", "pid"))
    return levels, len({*readers} - {os.getpid()}), os.getpid() in readers


STEPS = [0] * 14 + [1] * 14 + [2] * 2


@pytest.mark.parametrize("change", HARDER.values(), ids=HARDER)
def test_workers_start_again_after_a_change_of_the_dataset(change, monkeypatch):
    monkeypatch.setattr(Curriculum, "by_class", 0)
    assert changed_in_training(change, 14) == (STEPS, 3, False)


def test_workers_stay_without_a_change():
    assert changed_in_training(lambda data: data[0], 14) == ([0] * 30, 1, False)


def test_this_process_reads_where_new_workers_would_not_do():
    assert changed_in_training(HARDER["attribute"], 1) == (list(range(30)), 3, True)
    assert changed_in_training(HARDER["attribute"], 14, own_generator=True) == (STEPS, 1, True)


@can_use_workers
def test_new_workers_inherit_no_file_that_a_change_has_opened():
    with contextlib.ExitStack() as files:

        def opens(data):
            data.file, data.level = files.enter_context(Path(__file__).open()), data.level + 1

        assert changed_in_training(opens, 14) == (STEPS, 1, True)


class Slow(Clouds):
    """Its reading is all that moves the clock by which the loader decides."""

    clock = 0.0

    def getitem_id(self, idx):
        Slow.clock += self.config.seconds
        return super().getitem_id(idx)


@pytest.fixture
def readers(monkeypatch):
    """Returns the processes that read the start of a long run, and the model."""
    for module in ("reading", "workers"):
        monkeypatch.setattr(f"noether.training.feeds.{module}.perf_counter", lambda: Slow.clock)

    def read(**data):
        data = {"kind": f"{__name__}.Slow", "noisy": True, **data}
        trainer, model = run(config(data=data, max_updates=10**5), stop_after=16)
        return set(trainer.callbacks[-1].seen("pid")), model

    return read


@can_use_workers
def test_workers_take_over_only_from_slow_reading(readers):
    (slow, model), (quick, expected) = readers(seconds=0.003), readers(seconds=0.0001)
    assert len(slow) > 1
    assert quick == {os.getpid()}
    assert_same(model, expected)


class LazyFile(Slow):
    file = None

    def getitem_y(self, idx):
        self.file = self.file or os.open(__file__, os.O_RDONLY)
        return super().getitem_y(idx)


@can_use_workers
@pytest.mark.parametrize("data", [{"own_generator": True}, {"kind": f"{__name__}.LazyFile"}])
def test_workers_never_inherit_a_generator_or_an_open_file_unasked(readers, data):
    assert readers(seconds=0.003, **data)[0] == {os.getpid()}


def test_a_worker_that_dies():
    with pytest.raises(NoetherError, match="a loader worker died"):
        run(config(data={"kills_worker": True}), num_workers=1)
    assert not multiprocessing.active_children()


def test_workers_can_be_stopped_while_their_iterator_lives():
    batches = iter(DataLoader(range(100), num_workers=1))
    assert multiprocessing.active_children()
    stop_loader_workers(batches)
    assert not multiprocessing.active_children()


class Stream(IterableDataset):
    def __init__(self, size=None):
        self.size, self.clouds = size, Clouds(CloudsConfig(noisy=True))

    def __iter__(self):
        return (self.clouds[index] for index in (count() if self.size is None else range(self.size)))


class Resumable(Stream):
    position = 0

    def __iter__(self):
        while self.position != self.size:
            self.position += 1
            yield self.clouds[self.position - 1]
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Sized(Resumable):
    def __len__(self):
        return self.size


def streamed(name, size, *callbacks, **keys):
    values = config(*callbacks, **keys)
    values["datasets"]["train"] = {"kind": f"{__name__}.{name}", "size": size, "pipeline": {"kind": f"{HERE}.join"}}
    return values


@pytest.mark.parametrize("size", [8, 11])
@pytest.mark.parametrize("name", ["Stream", "Resumable", "Sized"])
def test_an_epoch_is_a_pass_over_the_stream(name, size):
    per_epoch, per_update = callback("Ids", dataset_key="val", every_n_epochs=1), callback("Ids", dataset_key="train")
    trainer, _ = run(streamed(name, size, per_epoch, per_update, max_epochs=3, log_every_n_epochs=1))
    assert trainer.callbacks[-1].seen() == list(range(8)) * 3
    assert len(trainer.callbacks[0].passes) == 3
    assert trainer.callbacks[1].passes == [list(range(size))] * 6
    assert list(trainer.log_writer.history["loss/online/total/E1"]) == [2, 4, 6]


def test_an_endless_stream():
    assert run(streamed("Stream", None))[0].callbacks[-1].seen() == list(range(48))


def test_a_stream_that_fills_no_update():
    with pytest.raises(NoetherError, match="gave 3 samples, and an update needs 4"):
        run(streamed("Stream", 3))


@pytest.mark.filterwarnings("error::noether_base.errors.NoetherWarning")
@pytest.mark.parametrize(
    ("name", "size", "tag"),
    [
        ("Resumable", None, "U3"),
        *(
            (*data, tag)
            for data in [("Resumable", 11), ("Sized", 8), ("Sized", 11)]
            for tag in ["U1", "U2", "U3", "E1"]
        ),
    ],
)
def test_a_stream_with_state_resumes_exactly(tmp_path, name, size, tag):
    interval = "every_n_epochs" if tag == "E1" else "every_n_updates"
    values = streamed(name, size, callback("CheckpointCallback", **{interval: 1}), max_updates=5)
    straight, expected = run(values, tmp_path)
    resumed, model = run(values, resume_from=PathProvider(tmp_path).checkpoint(tag))
    assert_same(model, expected)
    assert resumed.update_counter.state_dict() == straight.update_counter.state_dict()


def test_a_stream_without_state_is_replayed_with_a_warning(tmp_path):
    values = streamed("Stream", 14)
    run(values, tmp_path, stop_after=5)
    with pytest.warns(NoetherWarning, match="8 samples are read again"):
        _, model = run(values, resume_from=tmp_path)
    assert_same(model, run(values)[1])
