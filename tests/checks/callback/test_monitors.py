import lightning
import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar

from tests.checks.callback.parts import Accuracy
from tests.checks.harness import fails, not_applicable, only_failure, passes, undecided
from tests.checks.small_runs import Error, Lit, Periodic, callback, evaluating, lit, plain

BUILT_IN = "noether.core.callbacks"


class SquaredError(Error):
    def process_data(self, batch, **_):
        return {"mse": self.errors(batch).square()}


def watching(kind, key, direction, source=Error, every=1, **settings):
    watcher = callback(f"{BUILT_IN}.{kind}", id="watcher", metric_key=key, direction=direction, **settings)
    return plain(classes=source is Accuracy, callbacks=[evaluating(source, every_n_epochs=every), watcher])


class LitScores(Lit):
    def validation_step(self, batch, batch_idx):
        self.log("score", -self.loss(batch))


class PlateauOnAScore(LitScores):
    def configure_optimizers(self):
        own = super().configure_optimizers()
        return {"optimizer": own, "lr_scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(own), "monitor": "score"}


def stopping(**settings):
    stopper = {"kind": lightning.pytorch.callbacks.EarlyStopping, "monitor": "score", **settings}
    return lit(LitScores, callbacks=[stopper])


@pytest.mark.parametrize(
    ("subject", "config", "evidence"),
    [
        ("watcher", watching("BestCheckpointCallback", "mae", "max"), "takes the max of 'mae' for the best"),
        ("watcher", watching("MetricEarlyStopper", "mse", "max", SquaredError, tolerance=3), "as the loss falls"),
        ("watcher", watching("BestCheckpointCallback", "accuracy", "min", Accuracy), "Set its direction to max"),
        ("watcher", watching("BestCheckpointCallback", "mae", "min", every=5), "every 8 updates, but logged every 40"),
        ("validation_step", stopping(), "EarlyStopping takes the min of 'score'"),
    ],
)
def test_faulty_monitors(subject, config, evidence):
    assert evidence in fails(f"callback::monitored_metric[{subject}]", config)


@pytest.mark.parametrize(
    ("subject", "config"),
    [
        ("watcher", watching("BestCheckpointCallback", "mae", "min", every_n_epochs=2)),
        ("watcher", watching("BestCheckpointCallback", "accuracy", "max", Accuracy)),
        ("validation_step", stopping(mode="max")),
    ],
)
def test_correct_monitors(subject, config):
    assert passes(f"callback::monitored_metric[{subject}]", config) == []


class Steady(Lit):
    def validation_step(self, batch, batch_idx):
        self.log("score", batch["y"].mean())


class LearnsSlowly(LitScores):
    def forward(self, x):
        return 0.02 * self.net(x)


def test_a_direction_that_does_not_show_is_undecided():
    stopper = {"kind": EarlyStopping, "monitor": "score"}
    assert "which way it gets better" in undecided(TEST, lit(Steady, callbacks=[stopper]))
    assert "takes the min of 'score'" in fails(TEST, lit(LearnsSlowly, callbacks=[stopper]))


def test_a_metric_of_the_averaged_weights():
    def averaging(key):
        inside = [evaluating(Error), best(key)]
        ema = callback(f"{BUILT_IN}.EmaCallback", id="ema", target_factors=[0.9], eval_callbacks=inside)
        return plain(callbacks=[ema])

    assert "monitors 'mea'" in fails("callback::monitored_metric[ema]", averaging("mea"))
    assert passes("callback::monitored_metric[ema]", averaging("mae")) == []


def test_a_plateau_schedule_in_the_wrong_direction():
    assert "ReduceLROnPlateau takes the min of 'score'" in fails(TEST, lit(PlateauOnAScore))
    assert passes(TEST, lit(plateau("val_loss"))) == []


TEST = "callback::monitored_metric[validation_step]"


BEST = "noether.core.callbacks.BestCheckpointCallback"


class Logs(Lit):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("fit", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log_dict({"val_loss": self.loss(batch)})
        return {"returned": self.loss(batch)}

    def on_train_epoch_end(self):
        self.log("ended", 1.0)
        if self.current_epoch % 3 == 2:
            self.log("third", 1.0)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        if batch_idx == 500:
            self.log("rare", 1.0)

    def test_step(self, batch, batch_idx):
        if batch_idx >= 0:
            self.log("test_loss", self.loss(batch))


class Scores(lightning.Callback):
    def on_validation_epoch_end(self, trainer, module):
        module.log("probe", trainer.callback_metrics["val_loss"])


class Crashes(lightning.Callback):
    def on_train_start(self, trainer, module):
        raise OSError("no licence server")


def stop(monitor, **settings):
    return {"kind": EarlyStopping, "monitor": monitor, **settings}


def save(monitor, **settings):
    return {"kind": ModelCheckpoint, "monitor": monitor, **settings}


def bringing(*callbacks):
    return type("Brings", (Logs,), {"configure_callbacks": lambda self: [make() for make in callbacks]})


def plateau(monitor, **settings):
    def configure_optimizers(self):
        own = torch.optim.SGD(self.parameters(), 0.01)
        schedule = {"scheduler": torch.optim.lr_scheduler.ReduceLROnPlateau(own), "monitor": monitor, **settings}
        return {"optimizer": own, "lr_scheduler": schedule}

    return type("Waits", (Logs,), {"configure_optimizers": configure_optimizers})


MISSPELT = {
    "stopper": lit(Logs, callbacks=[stop("val/loss")]),
    "checkpoint": lit(Logs, callbacks=[save("val/loss")]),
    "both, by name": lit(Logs, callbacks={"a": save("val/loss"), "off": None, "b": stop("val/loss")}),
    "alone": lit(Logs, callbacks=stop("val/loss")),
    "from a function": lit(Logs, callbacks={"kind": lambda: [ModelCheckpoint(monitor="val/loss")]}),
    "the module's stopper": lit(bringing(lambda: EarlyStopping("val/loss"))),
    "the module's checkpoint": lit(bringing(lambda: ModelCheckpoint(monitor="val/loss"))),
    "rare validation": lit(Logs, callbacks=[save("val/loss")], max_epochs=500, check_val_every_n_epoch=100),
    "beside a progress bar": lit(Logs, callbacks=[{"kind": TQDMProgressBar}, stop("val/loss")]),
}


@pytest.mark.parametrize("config", MISSPELT.values(), ids=MISSPELT)
def test_a_misspelt_monitor(config):
    text = fails(TEST, config)
    assert "monitors 'val/loss'" in text and "Did you mean 'val_loss'?" in text


def test_a_misspelt_plateau_monitor_is_one_failure():
    text = only_failure(TEST, lit(plateau("val/loss")), "optimizer", "callback", "smoke")
    assert "ReduceLROnPlateau monitors 'val/loss'" in text


NOT_THERE = {
    "only returned": lit(Logs, callbacks=[stop("returned")]),
    "only in testing": lit(Logs, callbacks=[save("test_loss")]),
    "validation is off": lit(Logs, callbacks=[save("val_loss")], limit_val_batches=0),
    "before the first validation": lit(plateau("val_loss"), check_val_every_n_epoch=2),
}


@pytest.mark.parametrize("config", NOT_THERE.values(), ids=NOT_THERE)
def test_a_metric_that_is_not_there_when_it_is_read(config):
    assert "not logged by the time it is read" in fails(TEST, config)


@pytest.mark.parametrize("watcher", [stop, save])
def test_with_no_validation_data(watcher):
    test, config = "callback::monitored_metric[training_step]", lit(Logs, callbacks=[watcher("val_loss")])
    del config["datasets"]["val"]
    assert "no validation has run" in fails(test, config)
    config["trainer"]["callbacks"] = [watcher("fit")]
    assert passes(test, config) == []


class NoValidationLoader(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(lit(Logs)["datasets"]["train"]["kind"](), 8, shuffle=True)


def test_with_no_validation_loader():
    config = lit(Logs, callbacks=[save("val_loss")]) | {"datamodule": {"kind": NoValidationLoader}}
    del config["datasets"]
    assert "no validation has run" in fails(TEST, config)


LOGGED = {
    "every way": lit(Logs, callbacks=[save(key) for key in ("fit", "fit_step", "fit_epoch", "val_loss", "ended")]),
    "stoppers": lit(Logs, callbacks=[stop("fit_epoch"), stop("val_loss"), stop("ended")]),
    "by other callbacks": lit(
        Logs, callbacks=[stop("probe"), save("lr-Adam"), {"kind": Scores}, {"kind": LearningRateMonitor}]
    ),
    "by the module's callback": lit(bringing(Scores), callbacks=[stop("probe")]),
    "replaced by the module's": lit(bringing(lambda: EarlyStopping("val_loss")), callbacks=[stop("none")]),
    "every third epoch": lit(Logs, callbacks=[save("third", every_n_epochs=3)]),
    "rare validation": lit(plateau("val_loss", frequency=50), max_epochs=500, check_val_every_n_epoch=50),
    "validation within the epoch": lit(plateau("val_loss", interval="step", frequency=4), val_check_interval=2),
    "beside a callback that cannot run": lit(Logs, callbacks=[stop("val_loss"), {"kind": Crashes}]),
}


@pytest.mark.parametrize("config", LOGGED.values(), ids=LOGGED)
def test_a_logged_monitor(config):
    assert passes(TEST, config) == []


NEEDLESS = {
    "counters": lit(Logs, callbacks=[save("step", mode="max"), save("epoch", mode="max"), save(None)]),
    "lenient": lit(plateau("none", strict=False), callbacks=[stop("none", strict=False), save("none", save_top_k=0)]),
}


@pytest.mark.parametrize("config", NEEDLESS.values(), ids=NEEDLESS)
def test_monitors_that_do_without_a_logged_metric(config):
    assert "nothing needs a logged metric" in not_applicable(TEST, config)


def test_a_metric_that_a_short_run_does_not_reach_warns():
    (warning,) = passes(TEST, lit(Logs, callbacks=[stop("rare")]))
    assert "under a condition" in warning


def test_a_run_that_stops_for_another_reason_is_undecided():
    assert "no licence server" in undecided(TEST, lit(Logs, callbacks=[stop("probe"), {"kind": Crashes}]))


def test_no_checkpoint_is_saved(tmp_path):
    fails(TEST, lit(Logs, callbacks=[save("val_loss", dirpath=str(tmp_path), save_last=True), save("none")]))
    assert not list(tmp_path.iterdir())


def best(key, **settings):
    return callback(BEST, id="best", metric_key=key, direction="min", **settings)


class Counts(Periodic):
    def periodic_callback(self, update_counter, **_):
        self.writer.add_scalar("count", 1.0)
        if update_counter.update > 1000:
            self.writer.add_scalar("late", 1.0)


@pytest.mark.parametrize(
    ("callbacks", "evidence"),
    [
        ([evaluating(Error), best("mea")], "Did you mean 'mae'?"),
        ([best("mae"), evaluating(Error)], "List it after"),
        ([best("loss/online/totl/E1")], "Did you mean 'loss/online/total/E1'?"),
        ([best("loss/online/total/E2")], "Did you mean 'loss/online/total/E1'?"),
    ],
)
def test_a_metric_key_that_is_not_logged(callbacks, evidence):
    config = plain(callbacks=callbacks, log_every_n_epochs=1)
    assert evidence in only_failure("callback::monitored_metric[best]", config, "callback", "smoke")


@pytest.mark.parametrize(("key", "warnings"), [("loss/online/total/E1", 0), ("count", 0), ("late", 1)])
def test_a_metric_key_that_no_evaluation_logs(key, warnings):
    config = plain(callbacks=[callback(Counts), best(key)], log_every_n_epochs=1)
    assert len(passes("callback::monitored_metric[best]", config)) == warnings
