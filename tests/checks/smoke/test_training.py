import collections
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from noether.core.callbacks import EarlyStopIteration
from noether.core.models import CompositeModel
from noether.core.schemas.models import ModelBaseConfig
from noether_base.config.loading import from_mapping
from pytest_noether.checks.smoke.memory import memory
from pytest_noether.checks.smoke.training import learns, trains
from pytest_noether.engine.settings import Settings
from pytest_noether.lab import Lab
from tests.checks.harness import fails, only_failure, passes, undecided, verdict_of, verdicts, warns
from tests.checks.small_runs import (
    SCHEDULES,
    Gan,
    Lit,
    Manual,
    Net,
    NoetherNet,
    Periodic,
    Points,
    Regression,
    callback,
    lit,
    noether,
    optimizer,
    path,
    plain,
)
from tests.checks.smoke.parts import SavesItsCount, is_clean, on


class Matrices(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 8, bias=False), nn.Tanh(), nn.Linear(8, 1, bias=False))


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(2, 1, sparse=True)

    def forward(self, x):
        return self.table((x[:, 0] > 0).long())


@pytest.mark.parametrize(
    "name",
    [name for name, each in vars(torch.optim).items() if torch.optim.Optimizer in getattr(each, "__mro__", ())[1:]],
)
def test_every_optimizer_of_torch_learns_at_its_defaults(name):
    model = {"Muon": Matrices, "SparseAdam": Table}.get(name, Net)
    settings = {"line_search_fn": "strong_wolfe", "max_iter": 3} if name == "LBFGS" else {}  # or it does diverge
    assert passes("smoke::learns", plain({"kind": f"torch.optim.{name}", **settings}, model={"kind": model})) == []


def reward(output, target):
    return -F.mse_loss(output, target)


def test_a_reward_may_be_maximised():
    assert passes("smoke::learns", plain(optimizer(maximize=True), loss={"kind": reward})) == []


class GentleDecay(NoetherNet):
    factor = 0.99

    def optimizer_step(self, grad_scaler):
        super().optimizer_step(grad_scaler)
        for group in self.optimizer.torch_optim.param_groups:
            group["lr"] *= self.factor


class SuddenDecay(GentleDecay):
    factor = 0.01


def test_a_rate_that_the_model_decays_by_hand():
    assert "within 12 updates" in fails("smoke::trains", noether(model=SuddenDecay))
    assert passes("smoke::trains", noether(model=GentleDecay)) == []


@pytest.mark.parametrize("option", [{"overfit_batches": 2}, {"limit_train_batches": 1}])
def test_debugging_options_warn(option):
    assert next(iter(option)) in warns("smoke::trains", lit(Lit, **option))


def sgd(lr, **settings):
    return optimizer("torch.optim.SGD", lr=lr, **settings)


def warm_up(peak, steps):
    return {"kind": f"{SCHEDULES}.LinearWarmupCosineDecaySchedule", "max_value": peak, "warmup_steps": steps}


class Counting(Net):
    sizes = collections.Counter()  # noqa: RUF012

    def forward(self, x):
        self.sizes[len(x)] += self.training
        return super().forward(x)


class CountedPoints(Points):
    reads = collections.Counter()  # noqa: RUF012

    def __getitem__(self, idx):
        self.reads[self.size] += 1
        return super().__getitem__(idx)


def test_the_run_is_short_small_and_not_compiled(monkeypatch):
    monkeypatch.setattr(nn.Module, "compile", lambda _: pytest.fail("compiled"))
    config = plain(model={"kind": Counting}, effective_batch_size=32, use_torch_compile=True)
    lab = Lab(from_mapping({**config, "batch_size": 4}), Settings())
    Counting.sizes.clear()
    assert trains.function(lab).startswith("24 batches, loss") and +Counting.sizes == {4: 24}
    lab.close()


def test_a_huge_dataset_and_a_long_run_cost_no_more():
    costs = []
    for size, epochs in [(2000, 10), (10**9, 10_000)]:
        Counting.sizes.clear()
        config = plain(model={"kind": Counting}, max_epochs=epochs)
        config["datasets"] = {"train": {"kind": CountedPoints, "size": size}}
        assert is_clean(config)
        costs.append((CountedPoints.reads[size], Counting.sizes.total()))
    assert costs[0] == costs[1]


@pytest.mark.parametrize("config", [plain(), lit(Lit)], ids=["plain", "lightning"])
def test_the_stage_needs_nothing_but_the_cpu(config):
    """On this device nothing can be computed, so any use of it would raise."""
    lab = Lab(from_mapping(config), Settings(device="meta"))
    assert "24 batches" in trains.function(lab)
    assert "in 12 updates" in learns.function(lab)
    assert "0 tensors" in memory.function(lab)
    lab.close()


def test_a_config_that_requires_cuda_is_not_run():
    verdict = verdict_of("smoke::trains", {**plain(), "requires": {"cuda": True}})
    assert verdict.outcome in ("n/a", "undecided") and "CUDA" in verdict.reason.upper()


def test_the_smoke_overrides_apply_to_this_stage_alone():
    config = {**plain(), "smoke": {"model.optimizer_config.lr": 1e6}}
    assert passes("optimizer::updates", config) == []
    assert "training diverges" in fails("smoke::trains", config)


class PairConfig(ModelBaseConfig):
    first: ModelBaseConfig
    second: ModelBaseConfig


class Pair(CompositeModel):
    def __init__(self, model_config: PairConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        self.first, self.second = NoetherNet(model_config.first), NoetherNet(model_config.second)

    @property
    def submodels(self):
        return {"first": self.first, "second": self.second}

    def forward(self, x):
        return self.first(x) + self.second(x)


@pytest.mark.parametrize("config", [plain(), noether(), noether(model=Pair)], ids=["plain", "noether", "composite"])
def test_a_config_without_an_optimizer_is_tried_with_adamw(config):
    del config["model"]["optimizer_config"]
    if config["model"]["kind"] == path(Pair):
        config["model"] |= {part: {"kind": path(NoetherNet), "name": part} for part in ("first", "second")}
    found_by_id = verdicts(config, "smoke")
    assert all(found.outcome == "passed" for found in found_by_id.values()), found_by_id
    assert "AdamW was used" in found_by_id["smoke::trains"].saw and "AdamW was used" in found_by_id["smoke::learns"].saw


@pytest.mark.parametrize(
    "schedule",
    [warm_up(1e-2, 10_000), {"kind": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 1e-2, "total_steps": 8000}],
    ids=["ours", "torch's"],
)
def test_the_schedule_is_compressed(schedule):
    config = plain(optimizer(schedule_config=schedule), max_epochs=1000 if "total_steps" in schedule else 10_000)
    rates = verdict_of("smoke::trains", config, report="report.html").figures["smoke"]["rates"]
    assert max(rates) > 9e-3 and rates[0] < 1e-3 and rates[-1] < 1e-4


class LitWarmUp(Lit):
    warm_up_share = 0.01

    def configure_optimizers(self):
        own = torch.optim.SGD(self.parameters(), 30)
        steps = int(self.warm_up_share * self.trainer.estimated_stepping_batches)
        scheduler = torch.optim.lr_scheduler.LambdaLR(own, lambda step: min(1, step / steps))
        return [own], [{"scheduler": scheduler, "interval": "step"}]


@pytest.mark.parametrize(
    "config",
    [plain(sgd(30, schedule_config=warm_up(30, 10**5)), max_epochs=10**5), lit(LitWarmUp, max_epochs=10**5)],
    ids=["ours", "lightning"],
)
def test_divergence_that_only_the_compression_causes_warns(config):
    found_by_id = verdicts(config, "smoke")
    assert "the real run's first 24 batches are stable" in found_by_id["smoke::trains"].warnings[0]
    assert all(found.outcome != "failed" for found in found_by_id.values()), found_by_id


@pytest.mark.parametrize(
    ("config", "evidence"),
    [
        (plain(sgd(5)), "the loss is not finite"),
        (plain(sgd(30, schedule_config=warm_up(30, 100)), max_epochs=100), "training diverges"),
        (lit(LitWarmUp, max_epochs=100), "the loss is"),
        (plain(optimizer(lr=10), model={"width": 64}), "the loss jumps from"),
        (plain(optimizer(lr=10), classes=True, model={"width": 64}), "the loss jumps from"),
        (plain(optimizer(lr=1), model={"width": 64}), "the loss"),
    ],
    ids=["sgd", "after a warm-up", "lightning", "adam at 10", "a classifier", "adam at 1"],
)
def test_divergence(config, evidence):
    text = fails("smoke::trains", config)
    assert "training diverges" in text and evidence in text and "losses were" in text


class Undoes(Periodic):
    def before_training(self, **_):
        self.start = {name: value.clone() for name, value in self.model.state_dict().items()}

    def track_after_update_step(self, **_):
        self.model.load_state_dict(self.start)


class AccumulatesLong(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(self.loss(batch))
        if batch_idx % 16 == 15:
            self.optimizers().step()
            self.optimizers().zero_grad()


def test_weights_that_do_not_move():
    assert "24 updates leave every weight as it was" in fails("smoke::trains", plain(callbacks=[callback(Undoes)]))
    assert "no optimizer stepped" in warns("smoke::trains", lit(AccumulatesLong))


class Uphill(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.add_(parameter.grad.sign(), alpha=group["lr"])


class Langevin(Uphill):
    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter.sub_(parameter.grad + 0.3 * torch.randn_like(parameter), alpha=group["lr"])


class Bounded(Net):
    def forward(self, x):
        return 3 * super().forward(x).tanh()


class Solved(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.load_state_dict({"weight": torch.tensor([[0.8, -0.6, 1e-3]]), "bias": torch.zeros(1)})


def test_an_optimizer_that_steps_uphill_fails_once():
    only_failure("optimizer::descends", plain(optimizer(Uphill, lr=1e-3)), "optimizer", "smoke")
    assert "No learning rate lowers it" in fails("smoke::learns", plain(optimizer(Uphill, lr=1e-7)))


def test_steps_that_vanish_fail_once():
    only_failure("optimizer::updates", plain(optimizer("torch.optim.Adam", eps=1e8)), "optimizer", "smoke")


def test_a_rate_that_overshoots():
    text = fails("smoke::learns", {**plain(sgd(10), model={"kind": Bounded}), "skip": {"smoke::trains": "the same"}})
    assert "the loss does not fall" in text and "times the learning rate it falls" in text


def test_weights_near_the_optimum_only_warn():
    assert "near an optimum" in warns("smoke::learns", plain(optimizer(Langevin), model={"kind": Solved}))


class Noise(Points):
    def __getitem__(self, idx):
        return {**super().__getitem__(idx), "y": super().__getitem__(idx + 500)["y"]}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return map(Points().__getitem__, itertools.count())


def negative(output, target):
    return F.mse_loss(output, target) - 5


class WarmsUpATerm(Regression):
    def loss_compute(self, forward_output, targets):
        weight = min(1, self.update_counter.update / 10)
        return {
            "fit": F.mse_loss(forward_output, targets["y"]),
            "prior": weight * (forward_output.square().mean() + 500),
        }


class TableOfSamples(Regression):
    def prepare(self):
        self.latest = torch.zeros(len(self.data_container.get_dataset("train")))

    def train_step(self, batch, model):
        self.latest[batch["index"]] = 1
        return super().train_step(batch, model)


class OwnInitialisation(NoetherNet):
    def initialize_weights(self):
        nn.init.normal_(self.net.head.weight, std=0.1)
        return self


class StopsEarly(Periodic):
    def periodic_callback(self, **_):
        raise EarlyStopIteration


LEGITIMATE = {
    "noise targets": on(plain(), Noise),
    "a tiny rate": plain(sgd(1e-7)),
    "a large rate": plain(optimizer(lr=0.2), model={"width": 128}),
    "a negative loss": plain(loss={"kind": negative}),
    "a stream": on(plain(max_updates=10**6), Stream),
    "a stream in epochs": on(plain(), Stream),
    "one batch": on(plain(), Points, size=8),
    "accumulation": plain(effective_batch_size=32, max_batch_size=4, model={"dropout": 0.1, "norm": True}),
    "a term that warms up": noether(WarmsUpATerm),
    "a table of all samples": on(noether(TableOfSamples), Points, size=500),
    "its own initialisation": noether(model=OwnInitialisation),
    "an early stop": plain(callbacks=[callback(StopsEarly)]),
    "lazy layers": plain(model={"kind": lambda: nn.LazyLinear(1)}),
    "a run shorter than ours": plain(
        optimizer(schedule_config={"kind": "torch.optim.lr_scheduler.OneCycleLR", "max_lr": 1e-2, "total_steps": 8}),
        max_epochs=1,
    ),
}


@pytest.mark.parametrize("name", LEGITIMATE)
def test_legitimate_runs(name):
    assert is_clean(LEGITIMATE[name])


def test_lightning_runs():
    assert is_clean(lit(Lit, accumulate_grad_batches=2), skipped=["resumes"])
    assert is_clean(on(lit(Manual), Stream), skipped=["resumes"])


def test_an_adversarial_objective_is_exempt():
    assert is_clean(lit(Gan), skipped=["resumes", "learns"])


class ReversesTheGradient(Net):
    def forward(self, x):
        output = super().forward(x)
        return 2 * output.detach() - output


def test_a_loss_that_need_not_fall_is_not_judged():
    assert "not that of the loss" in undecided(
        "smoke::learns", plain(optimizer(lr=1e-3), model={"kind": ReversesTheGradient})
    )
    assert "changes even while the weights do not" in undecided("smoke::learns", noether(SavesItsCount))


class StartsDead(NoetherNet):
    """Only the weights that it loads last let a gradient through."""

    def initialize_weights(self):
        self.pretrained = {name: weight.clone() for name, weight in self.state_dict().items()}
        for weight in self.parameters():
            nn.init.zeros_(weight)
        self.net.head.bias.requires_grad_(False)
        return self

    def apply_initializers(self):
        self.load_state_dict(self.pretrained)
        return self


def test_learning_starts_from_the_weights_that_the_initializers_load():
    assert passes("smoke::learns", noether(model=StartsDead)) == []
