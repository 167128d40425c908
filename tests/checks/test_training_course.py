"""Faults that show only as a run goes on: stale rates and copies, extra or missing steps, and kept graphs."""

import copy

import lightning
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler as torchs

from tests.checks.small_runs import (
    SCHEDULES,
    Error,
    Lit,
    Manual,
    Net,
    NoetherNet,
    evaluating,
    fails,
    lit,
    noether,
    optimizer,
    passes,
    plain,
    warning,
)

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of", "ignore:Found unsupported keys")
COSINE = {"kind": f"{SCHEDULES}.CosineDecreasingSchedule", "max_value": 1e-2}


class RateInMomentum(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.0):
        super().__init__(params, {"lr": lr})

    def rate(self, group):
        return group["lr"]

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                p.sub_(velocity.mul_(0.9).add_(p.grad, alpha=self.rate(group)))


class FirstRate(RateInMomentum):
    def rate(self, group):
        return group.setdefault("first", group["lr"])


def test_an_optimizer_that_keeps_its_first_rate():
    test = "optimizer::group_rates"
    assert "keeps the rate of its first step" in fails(test, plain(optimizer(FirstRate, schedule_config=COSINE)))
    assert "no schedule would" in warning(test, plain(optimizer(FirstRate)))
    assert passes(test, plain(optimizer(RateInMomentum, schedule_config=COSINE))) == []


class NewHeadAfter(NoetherNet):
    def initialize(self):
        super().initialize()
        self.net.head = nn.Linear(16, 1)
        return self


class NewHeadBefore(NoetherNet):
    def initialize(self):
        self.net.head = nn.Linear(16, 1)
        self.net.body.requires_grad_(False)
        return super().initialize()


def test_a_head_that_is_replaced_in_initialize():
    assert "net.head.weight" in fails("optimizer::covers", noether(model=NewHeadAfter))
    assert passes("optimizer::covers", noether(model=NewHeadBefore)) == []


def test_epsilon():
    assert "makes the steps vanish" in fails("optimizer::epsilon", plain(optimizer(eps=1e8)))
    assert passes("optimizer::epsilon", plain(optimizer(eps=1.0))) == []


class OnACopy(Error):
    def prepare(self):
        self.twin = copy.deepcopy(self.model.net)

    def errors(self, batch):
        return (self.twin(batch["x"]) - batch["y"]).abs().mean(1)


class OnALateAverage(OnACopy):
    def track_after_update_step(self, *, update_counter, **_):
        if update_counter.update > 50:
            self.twin.load_state_dict(self.model.net.state_dict())


def test_a_copy_that_is_never_updated():
    test = "callback::depends_on_model[it]"
    assert "evaluates twin, a copy" in fails(test, noether(callbacks=[evaluating(OnACopy)]))
    assert "depends on the model" in warning(test, noether(callbacks=[evaluating(OnALateAverage)]))


class Centred(Net):
    def __init__(self, detach):
        super().__init__()
        self.detach, self.centre = detach, 0.0

    def forward(self, x):
        hidden = self.body(x)
        self.centre = 0.9 * self.centre + 0.1 * (hidden.detach() if self.detach else hidden).mean(0)
        return self.head(hidden)


def test_a_graph_that_is_kept_through_an_inner_activation():
    assert "centre" in fails("smoke::memory", plain(model={"kind": Centred, "detach": False}))
    assert passes("smoke::memory", plain(model={"kind": Centred, "detach": True})) == []


class GentleDecay(NoetherNet):
    factor = 0.99

    def optimizer_step(self, grad_scaler):
        super().optimizer_step(grad_scaler)
        for group in self.optimizer.torch_optim.param_groups:
            group["lr"] *= self.factor


class SuddenDecay(GentleDecay):
    factor = 0.01


def test_a_rate_that_the_model_decays_by_hand():
    assert "within 12 updates, and stays there" in fails("smoke::trains", noether(model=SuddenDecay))
    assert passes("smoke::trains", noether(model=GentleDecay)) == []


@pytest.mark.parametrize("option", [{"overfit_batches": 2}, {"limit_train_batches": 1}])
def test_debugging_options_warn(option):
    assert next(iter(option)) in warning("smoke::trains", lit(Lit, **option))


class Decaying(Lit):
    key, gamma = "lr_scheduler", 0.99

    def configure_optimizers(self):
        own = torch.optim.Adam(self.parameters(), 1e-2)
        return {"optimizer": own, self.key: {"scheduler": torchs.ExponentialLR(own, self.gamma), "interval": "step"}}


class StepsAgain(Decaying):
    def on_train_batch_end(self, *_):
        self.lr_schedulers().step()


class StepsForLightning(Decaying):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()


class WrongKey(Decaying):
    key = "schedule"


class PerBatch(StepsAgain, Manual):
    pass


class PerBatchForEpochs(PerBatch):
    gamma = 0.5


@pytest.mark.parametrize(
    ("module", "evidence"),
    [(StepsAgain, "twice its pace"), (WrongKey, "under 'schedule'"), (PerBatchForEpochs, "below a thousandth")],
)
def test_faulty_scheduler_steps(module, evidence):
    assert evidence in fails("optimizer::scheduler_steps", lit(module))


@pytest.mark.parametrize("module", [Decaying, StepsForLightning, PerBatch])
def test_correct_scheduler_steps(module):
    assert passes("optimizer::scheduler_steps", lit(module)) == []


class Rebuilds(Manual):
    def optimizers(self, *_, **__):
        return self.configure_optimizers()


class InnerLoop(Manual):
    def training_step(self, batch, batch_idx):
        inner = self.configure_optimizers()
        for _ in range(2):
            inner.zero_grad()
            self.manual_backward(self.loss(batch))
            inner.step()


def test_an_optimizer_that_is_rebuilt():
    assert "a new optimizer in place of optimizer 0" in fails("optimizer::persists", lit(Rebuilds))
    assert passes("optimizer::persists", lit(InnerLoop)) == []


class MisspeltHook(Lit):
    def on_training_epoch_end(self):
        pass


class CallsItsHelper(MisspeltHook):
    def on_train_end(self):
        self.on_training_epoch_end()


class MisnamedStep(Lit):
    def valid_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


def test_hook_names():
    assert "does not define on_train_epoch_end" in fails("callback::hook_names", lit(MisspeltHook))
    assert "does not define validation_step" in fails("callback::hook_names", lit(MisnamedStep))
    assert passes("callback::hook_names", lit(CallsItsHelper)) == []


class Averaging(Lit):
    def prepare(self):
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def blend(self, average, weight):
        average.lerp_(weight, 0.1)

    @torch.no_grad()
    def on_train_batch_end(self, *_):
        for pair in zip(self.average.parameters(), self.net.parameters(), strict=True):
            self.blend(*pair)

    def validation_step(self, batch, batch_idx):
        self.log("loss", F.mse_loss(self.average(batch["x"]), batch["y"]))


class Backwards(Averaging):
    def blend(self, average, weight):
        weight.lerp_(average, 0.1)


class Anchored(Backwards):
    def validation_step(self, batch, batch_idx):
        self.log("loss", self.loss(batch))


def test_an_average_the_wrong_way_round():
    test = "callback::follows_training[validation_step]"
    assert "to a frozen copy" in fails(test, lit(Backwards))
    assert passes(test, lit(Averaging)) == passes(test, lit(Anchored)) == []


def padded(samples):
    parts = zip(*((x, x.sum(1, keepdim=True), torch.ones(len(x), 1)) for x in samples), strict=True)
    values = (nn.utils.rnn.pad_sequence(list(part), batch_first=True) for part in parts)
    return dict(zip(("x", "y", "mask"), values, strict=True))


class Ragged(lightning.LightningDataModule):
    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        samples = [torch.randn(2 + number % 7, 3, generator=generator) for number in range(32)]
        return torch.utils.data.DataLoader(samples, batch_size=8, collate_fn=padded)

    def val_dataloader(self):
        return self.train_dataloader()


class RealLength(Lit):
    def divisor(self, mask):
        return mask.sum()

    def validation_step(self, batch, batch_idx):
        errors = (self(batch["x"]) - batch["y"]).abs() * batch["mask"]
        self.log_dict({"mae": errors.sum() / self.divisor(batch["mask"]), "filled": batch["mask"].mean()})


class PaddedLength(RealLength):
    def divisor(self, mask):
        return mask.numel()


def test_a_metric_that_divides_by_the_padded_length():
    test, config = "callback::padded_length[validation_step]", {"datamodule": {"kind": Ragged}, "trainer": {}}
    assert "'mae' counts the padding" in fails(test, {**config, "model": {"kind": PaddedLength}})
    assert passes(test, {**config, "model": {"kind": RealLength}}) == []


class Pooling(Error):
    def prepare(self):
        self.seen = []

    def process_results(self, results, **_):
        self.seen.append(results["mae"])
        self.writer.add_scalar("mae", torch.cat(self.seen).mean())


def test_pooled_evaluations_of_a_model_with_weights_that_start_at_zero():
    test, model = "callback::starts_afresh[it]", {"norm": True}
    assert "still counts the previous" in fails(test, plain(model=model, callbacks=[evaluating(Pooling)]))
    assert passes(test, plain(model=model, callbacks=[evaluating(Error)])) == []
