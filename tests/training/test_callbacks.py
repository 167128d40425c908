import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from noether.core.callbacks import CallbackBase, PeriodicCallback
from noether.core.callbacks.periodic import collate_results
from noether.core.schemas.callbacks import CallbacksConfig, CheckpointCallbackConfig, MetricEarlyStopperConfig
from noether.core.schemas.trainers import BaseTrainerConfig
from noether.runs.paths import PathProvider
from noether_base.errors import ConfigError, NoetherError
from tests.training.parts import (
    OFFLINE_LOSS,
    ScriptedConfig,
    add_callback,
    assert_same,
    build,
    callback,
    config,
    join,
    run,
    saved,
    tags,
)

VAL_IDS = list(range(1000, 1007))


class Trace(CallbackBase):
    def note(self, hook, update_counter, **more):
        assert not torch.is_grad_enabled()
        assert not torch.is_autocast_enabled("cpu")
        self.calls.append((hook, update_counter.update, self.model.training, *more.values()))

    def before_training(self, *, update_counter):
        self.calls = []
        self.note("before", update_counter)

    def track_after_accumulation_step(self, *, update_counter, accumulation_step, accumulation_steps, **_):
        self.note("micro", update_counter, step=accumulation_step, steps=accumulation_steps)

    def track_after_update_step(self, *, update_counter, times):
        assert times.keys() == {"data_wait", "getitem", "collate", "forward", "backward", "update"}
        assert min(times.values()) > 0
        self.note("track", update_counter)

    def after_update(self, *, update_counter):
        self.note("update", update_counter)

    def after_epoch(self, *, update_counter):
        self.note("epoch", update_counter)

    def after_training(self, *, update_counter):
        self.note("after", update_counter)


def test_order_of_the_hooks():
    trainer, model = build(config(data={"size": 9}, max_batch_size=2, max_updates=3, precision="bf16"))
    trace = add_callback(trainer, model, Trace)
    trainer.train(model)

    def update(number, step):
        micro = [("micro", number - 1, True, step + position, 2) for position in (0, 1)]
        return [*micro, ("track", number, False), ("update", number, False)]

    expected = [("before", 0, False), *update(1, 0), *update(2, 2), ("epoch", 2, False), *update(3, 0)]
    assert trace.calls == [*expected, ("after", 3, False)]


class Fired(PeriodicCallback):
    def periodic_callback(self, *, interval_type, update_counter, **_):
        self.fired = [*getattr(self, "fired", []), (interval_type, update_counter.update)]


@pytest.mark.parametrize(
    ("unit", "count", "updates"), [("epoch", 2, [10]), ("update", 5, [5, 10]), ("sample", 10, [3, 5, 8, 10])]
)
def test_intervals(unit, count, updates):
    trainer, _ = run(config(callback(f"{__name__}.Fired", **{f"every_n_{unit}s": count})))
    assert trainer.callbacks[0].fired == [(unit, update) for update in updates]


def test_each_consumer_reads_only_its_own_data():
    per_epoch = callback("Ids", dataset_key="val", every_n_epochs=1, batch_size=3)
    per_update = callback("Ids", dataset_key="train", every_n_updates=3)
    trainer, model = run(config(per_epoch, per_update, max_batch_size=2, data={"noisy": True}))
    assert trainer.callbacks[0].passes == [VAL_IDS] * 2
    assert trainer.callbacks[1].passes == [list(range(22))] * 4
    assert_same(model, run(config(max_batch_size=2, data={"noisy": True}))[1])


@pytest.mark.parametrize(("form", "uneven"), [("plain", False), ("masses", True), ("sometimes", True)])
def test_offline_loss_is_that_of_the_whole_dataset(form, uneven):
    loss = callback(OFFLINE_LOSS, dataset_key="val", batch_size=2, every_n_updates=12, output_patterns_to_log=["bi"])
    trainer, model = run(config(loss, form=form, data={"uneven": uneven}))
    whole = trainer.train_step(join(list(trainer.data_container.datasets["val"])), model=model)
    expected = {f"loss/val/{name}": value.item() for name, value in whole.detached().items()}
    if form == "plain":
        expected["bias/val"] = whole.additional_outputs["bias"].item()
    logged = {key: values[12] for key, values in trainer.log_writer.history.items() if "val" in key}
    assert logged == pytest.approx(expected, abs=1e-6)


def test_eval_runs_the_callbacks_on_a_checkpoint(tmp_path):
    values = config(callback(OFFLINE_LOSS, dataset_key="val", every_n_updates=12), callback("CheckpointCallback"))
    trained, _ = run(values, tmp_path)
    trainer, model = build(values, resume_from=PathProvider(tmp_path).checkpoint("U3"))
    trainer.eval(model)
    assert trainer.log_writer.history["loss/val/total"].keys() == {3}
    assert trainer.log_writer.history["loss/val/total"][3] != trained.log_writer.history["loss/val/total"][12]


def test_checkpoint_tags(tmp_path):
    _, model = run(config(callback("CheckpointCallback", every_n_epochs=1)), tmp_path)
    assert tags(tmp_path) == {"E1_U5_S20", "E2_U10_S40", "latest", "last"}
    assert_same(saved(tmp_path, "last")["state_dict"], model)
    assert saved(tmp_path, "E1_U5_S20", "trainer")["training_iteration"] == {"epoch": 1, "update": 5, "sample": 20}
    assert "param_idx_to_name" in saved(tmp_path, part="optim")
    keys = {"state_dict", "checkpoint_tag", "training_iteration", "run_id", "model_config", "config_kind"}
    assert saved(tmp_path).keys() == {*keys, "format_version"}


@pytest.mark.parametrize(("direction", "best", "given_up"), [("min", 2, 4), ("max", 1, 3)])
def test_best_checkpoint(tmp_path, direction, best, given_up):
    metric = callback("Scripted", metric=[3, 1, 1, float("nan"), 2], key="val/mae")
    keeper = callback("BestCheckpointCallback", metric_key="val/mae", direction=direction, tolerances=[1])
    run(config(metric, keeper, max_updates=5), tmp_path)
    assert saved(tmp_path, "best_model.val.mae")["training_iteration"]["update"] == best
    assert saved(tmp_path, "best_model.val.mae.tolerance=1")["training_iteration"]["update"] == given_up


@pytest.mark.parametrize(("key", "direction"), [("loss/val/total", "min"), ("Error", "min"), ("top1_accuracy", "max")])
def test_direction_of_a_clear_name(key, direction):
    assert MetricEarlyStopperConfig(metric_key=key, tolerance=1, every_n_epochs=1).direction == direction


@pytest.mark.parametrize("key", ["val/mae", "loss/val/accuracy", "neg_loss", "glossary"])
def test_direction_is_never_guessed(key):
    with pytest.raises(ConfigError, match="lower or higher"):
        build(config(callback("MetricEarlyStopper", metric_key=key, tolerance=1)))


def test_a_metric_has_to_be_logged_first():
    stopper = callback("MetricEarlyStopper", metric_key="val/loss", tolerance=1)
    with pytest.raises(NoetherError, match="'val/loss', which was not logged"):
        run(config(stopper, callback("Scripted", metric=[1] * 12)))


def test_metric_early_stop_lets_the_other_callbacks_finish(tmp_path):
    stopper = callback("MetricEarlyStopper", metric_key="val/loss", tolerance=2)
    metric = callback("Scripted", metric=[3, 3, 2, 2, 4, 0])
    trainer, _ = run(config(metric, stopper, callback("Ids", dataset_key="val", every_n_epochs=1)), tmp_path)
    assert trainer.update_counter.update == 5
    assert trainer.callbacks[2].passes == [VAL_IDS]
    assert tags(tmp_path) == {"E1_U5_S20.early_exit", "latest"}
    assert trainer.log_writer.get_all_metric_values("val/loss") == [3, 3, 2, 2, 4]


@pytest.mark.parametrize(("key", "count", "update"), [("epoch", 1, 5), ("update", 7, 7), ("sample", 9, 3)])
def test_fixed_early_stop_keeps_the_schedule(key, count, update):
    schedule = {"kind": "noether.core.schedules.LinearDecreasingSchedule", "max_value": 0.11}
    optimizer = {"kind": "torch.optim.SGD", "lr": 1, "schedule_config": schedule}
    trainer, _ = run(config(callback("FixedEarlyStopper", **{f"stop_at_{key}": count}), optimizer=optimizer))
    rates = trainer.log_writer.get_all_metric_values("optim/lr/net/default")
    assert rates == pytest.approx([0.11 - 0.01 * step for step in range(update)])


def test_an_error_in_a_callback_saves_and_is_raised(tmp_path):
    trainer, model = build(config(callback("Scripted", fail_at=2), callback("Ids", dataset_key="val")), tmp_path)
    with pytest.raises(ZeroDivisionError):
        trainer.train(model)
    assert len(trainer.callbacks[1].passes) == 2
    assert tags(tmp_path) == {"E0_U2_S8.error", "latest"}


def test_ema_evaluates_and_saves_the_averages_and_leaves_training_alone(tmp_path):
    loss = callback(OFFLINE_LOSS, dataset_key="val", every_n_epochs=1)
    ema = callback("EmaCallback", target_factors=[0.0, 1.0], every_n_updates=6, eval_callbacks=[loss])
    trainer, model = run(config(ema, loss), tmp_path)
    history = trainer.log_writer.history
    assert history["ema=0.0/loss/val/total"] == history["loss/val/total"]
    assert history["ema=1.0/loss/val/total"][5] == history["ema=1.0/loss/val/total"][10]
    assert_same(model, run(config())[1])
    assert_same(saved(tmp_path, "last", name="net_ema=0.0")["state_dict"], model)
    assert_same(saved(tmp_path, "E1_U6_S24", name="net_ema=1.0")["state_dict"], build(config())[1])


def test_ema_of_a_part(tmp_path):
    trainer, model = run(config(callback("EmaCallback", target_factors=[1.0], model_paths=["layers.0"])), tmp_path)
    assert_same(saved(tmp_path, "last", name="net.layers.0_ema=1.0")["state_dict"], build(config())[1].layers[0])
    assert torch.equal(trainer.callbacks[0].averaged_weights()["layers.2.weight"], model.layers[2].weight)


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([callback("EmaCallback", target_factors=[0.9])] * 2, "two callbacks would save their state"),
        ([callback("Scripted", metric=[1])] * 2, "'val/loss' was logged twice in update 1"),
        ([callback("CheckpointCallback", model_names=["nett"])], "'nett', which is no model's name"),
        ([callback("CheckpointCallback", save_weights=False, save_latest_weights=False)], "would save nothing"),
        ([callback("EmaCallback", target_factors=[0.9], model_paths=["head"])], "'head', which is no submodule"),
        ([callback("Scripted", every_n_epochs=1, every_n_updates=1)], "exclude each other"),
    ],
)
def test_callbacks_that_cannot_work(callbacks, message):
    with pytest.raises(NoetherError, match=message):
        run(config(*callbacks))


def test_default_metrics_are_means_since_last_written():
    trainer, _ = run(config(log_every_n_epochs=1, track_every_n_samples=8))
    losses, history = trainer.callbacks[-1].losses, trainer.log_writer.history
    assert history["loss/online/mse/E1"] == pytest.approx({5: np.mean(losses[:5]), 10: np.mean(losses[5:10])})
    assert history["loss/online/total/S8"][4] == pytest.approx(np.mean(losses[2:4]))
    assert run(config(add_default_callbacks=False))[0].log_writer.history == {}


def test_a_union_with_a_config_of_ones_own():
    class Own(BaseTrainerConfig):
        callbacks: list[CallbacksConfig | ScriptedConfig]

    callbacks = [callback("Scripted"), callback("CheckpointCallback")]
    own = Own(kind="any.Trainer", effective_batch_size=1, max_epochs=1, callbacks=callbacks)
    assert [type(one) for one in own.callbacks] == [ScriptedConfig, CheckpointCallbackConfig]


@settings(derandomize=True, database=None, deadline=None, max_examples=30)
@given(st.lists(st.integers(1, 4), min_size=1, max_size=5))
def test_collation_does_not_depend_on_the_batches(sizes):
    rows = torch.arange(sum(sizes) * 2).view(-1, 2)
    per_batch = [
        {
            "rows": part,
            "inner": {"array": part.numpy(), "names": [str(row) for row in part], "n": len(part)},
            "tag": "a",
        }
        for part in rows.split(sizes)
    ]
    results = collate_results(per_batch)
    assert torch.equal(results["rows"], rows)
    assert torch.equal(results["inner"]["array"], rows)
    assert results["inner"]["names"] == [str(row) for row in rows]
    assert results["inner"]["n"].tolist() == sizes
    assert results["tag"] == ["a"] * len(sizes)


@pytest.mark.parametrize(
    ("per_batch", "message"),
    [
        ([{"a": 1}, {"b": 1}], r"dict of \['a'\] for batch 0, and a dict of \['b'\] for batch 1"),
        ([{"a": 1}, {"a": None}], "'a' of the result is numeric for batch 0, and None"),
        ([torch.ones(1, 2), torch.ones(1, 3)], r"shape \(1, 2\) for batch 0, and \(1, 3\)"),
    ],
)
def test_results_that_cannot_be_joined(per_batch, message):
    with pytest.raises(NoetherError, match=message):
        collate_results(per_batch)
