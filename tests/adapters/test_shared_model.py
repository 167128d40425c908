"""The checks share one build of the model, and none of them sees what another did to it."""

import argparse
import random
from contextlib import closing

import lightning
import pytest
import torch
from torch import nn

from noether_base.config.loading import from_mapping
from noether_base.errors import NoetherError
from pytest_noether.engine.settings import Settings
from pytest_noether.lab import Lab
from pytest_noether.recording.snapshot import Snapshot

BUILDS = []


class Stateful(nn.Module):
    """Keeps state in every way that a plain module can."""

    def __init__(self):
        super().__init__()
        BUILDS.append(1)
        self.body, self.head = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Linear(4, 1)
        nn.init.zeros_(self.head.weight)
        self.calls, self.seen, self.noise = 0, [], random.Random(0)
        self.drift = torch.zeros(1)

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.drift.data.add_(1)
        return self.head(self.body(x)) + self.calls + len(self.seen) + self.drift + self.noise.random()


class Lit(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Stateful()

    def training_step(self, batch):
        return (self.net(batch[0]) - batch[1]).square().mean() + self.global_step

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


def rows():
    return torch.utils.data.TensorDataset(torch.randn(32, 3), torch.randn(32, 1))


PLAIN = {"model": {"kind": Stateful}, "trainer": {"loss": {"kind": nn.MSELoss}}}
CALLBACK = {"kind": "noether.training.callbacks.OfflineLossCallback", "dataset_key": "train", "every_n_epochs": 1}
CONFIGS = {
    "plain": PLAIN,
    "lightning": {"model": {"kind": Lit}},
    "noether": {
        "model": {"kind": Stateful, "optimizer_config": {"kind": "torch.optim.Adam", "lr": 0.1}},
        "trainer": PLAIN["trainer"] | {"callbacks": [CALLBACK]},
    },
}


@pytest.fixture(params=CONFIGS)
def lab(request):
    BUILDS.clear()
    document = from_mapping({"datasets": {"train": {"kind": rows}}, **CONFIGS[request.param]})
    with closing(Lab(document, Settings())) as opened:
        yield opened


def losses_while_training(lab, model):
    losses = []
    for _ in range(3):
        assert model.update(lab.batch(), 8)
        model.advance()
        losses.append(model.step(lab.batch()).values()["total"])
    return losses


def test_training_repeats_exactly_from_one_build(lab):
    with lab.restored() as model:
        first = losses_while_training(lab, model)
        model.module.double().eval().requires_grad_(False).register_forward_hook(lambda *_: 1 / 0)
    with lab.restored() as model:
        assert losses_while_training(lab, model) == first
    assert len(set(first)) == 3
    assert len(BUILDS) == 1


def test_shared_work_starts_from_the_build_and_leaves_the_asking_check_where_it_was(lab):
    def loss():
        return lab.shared_model().step(lab.batch()).values()["total"]

    with lab.restored() as model:
        initial, _ = loss(), losses_while_training(lab, model)
        expected = losses_while_training(lab, model)
    with lab.restored() as model:
        loss(), losses_while_training(lab, model)
        assert lab.once("loss", loss) == initial
        assert losses_while_training(lab, model) == expected


def test_zeros_are_perturbed_unless_the_initial_weights_are_asked_for(lab):
    def head(model):
        return next(p for name, p in model.trainable.items() if name.endswith("head.weight"))

    with lab.restored(perturb_zeros=False) as model:
        assert not head(model).any()
    assert head(lab.shared_model()).all()


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_a_kept_graph_outlives_updates_or_is_made_again(lab, keeps_graph):
    def kept():
        return lab.once("step", lambda: lab.shared_model().step(lab.batch()), per_weights=True)

    first = kept()
    assert kept() is first
    with lab.restored(keeps_graph=keeps_graph) as model:
        losses_while_training(lab, model)
    assert keeps_graph or kept() is first
    assert lab.shared_model().gradients(kept())


class Table(dict):
    reads = 0


def test_state_in_unusual_places_is_put_back():
    model = nn.Embedding(1000, 64)
    model.register_buffer("queue", torch.zeros(100_000))
    model.args, model.table = argparse.Namespace(step=0), Table(a=model)
    start, snapshot = model.weight.detach().clone(), Snapshot(model)

    model.weight.data[0, 1] = model.queue.data[1] = 5
    model.args.step = model.table.reads = model.weight.calls = 1
    model.table["b"] = model.table.pop("a")
    model.weight.register_hook(torch.zeros_like)
    model.weight.register_post_accumulate_grad_hook(lambda weight: 1 / 0)
    snapshot.restore(quickly=True)
    assert not model.queue.any()
    snapshot.restore()

    assert torch.equal(model.weight, start) and not hasattr(model.weight, "calls")
    assert (model.args.step, model.table.reads, list(model.table)) == (0, 0, ["a"])
    model.weight.sum().backward()
    assert model.weight.grad.all()


def test_a_misspelt_dataset_is_not_taken_for_the_training_set(lab):
    with pytest.raises(NoetherError, match="there is no dataset 'trian'"):
        lab.batch("trian")


def test_a_snapshot_looks_into_a_tuple_that_refuses_its_length():
    class Record(tuple):
        def __len__(self):
            raise NotImplementedError

    snapshot = Snapshot(Record([weight := torch.zeros(2)]))
    weight += 1
    snapshot.restore()
    assert not weight.any()
