"""Plain code as people have it, under pytest and `noether-train`."""

import pytest
import torch
import yaml

ADAM = {"kind": "torch.optim.Adam", "lr": 0.01}
WARM_THEN_HALVED = {
    "kind": "torch.optim.lr_scheduler.SequentialLR",
    "milestones": [4],
    "schedulers": [
        {"kind": "torch.optim.lr_scheduler.LinearLR", "total_iters": 4},
        {"kind": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
    ],
}


def write(project, train="habits.Words", optimizer=ADAM, model=None, name=None, **trainer):
    values = {
        "datasets": {"train": train},
        "model": {"kind": "habits.Net", "optimizer_config": optimizer} | (model or {}),
        "trainer": {"loss": "torch.nn.CrossEntropyLoss", "target_properties": ["label"], "max_epochs": 2} | trainer,
    }
    return project.write(yaml.safe_dump(values), name)


def rates(result):
    return [group["lr"] for each in result.model.optimizers() for group in each.torch_optim.param_groups]


def test_objects_at_module_level_are_components_and_options_keep_their_defaults(project, monkeypatch):
    monkeypatch.setattr("sys.argv", ["pytest", "--no-option-of-theirs"])
    write(project, "habits.WORDS", model={"kind": "habits.NET"}).green()
    assert project.train_command()[0] == 0


@pytest.mark.parametrize(
    ("optimizer", "last_rates"),
    [
        ({"kind": "habits.grouped", "lr": 0.01}, [0.01, 0.01]),
        ({"kind": "habits.Net.configure", "lr": 0.01}, [0.01, 0.01 * 0.9**7]),
        ([{"kind": "torch.optim.SGD", "lr": 0.1, "parameters": ["embedding.*"]}, ADAM], [0.1, 0.01, 0.01]),
        (ADAM | {"schedule_config": {"kind": "habits.Halving", "every": 3}}, [0.0025] * 2),
        (ADAM | {"schedule_config": {"kind": "habits.Counted", "every": 1}}, [0.005] * 2),
        (
            ADAM
            | {
                "schedule_config": {
                    "kind": "transformers.get_scheduler",
                    "name": "linear",
                    "num_warmup_steps": 0,
                    "num_training_steps": 8,
                }
            },
            [0.00125] * 2,
        ),
        ({"kind": "habits.from_settings", "settings": {"kind": "argparse.Namespace", "lr": 0.02}}, [0.02]),
        (ADAM | {"schedule_config": WARM_THEN_HALVED}, [0.01 * 0.5**3] * 2),
    ],
    ids=["function", "method", "list", "own scheduler", "counted scheduler", "scheduler factory", "nested", "chain"],
)
def test_optimizers_and_schedulers_from_anywhere_train_and_resume(project, optimizer, last_rates):
    assert {"optimizer::covers", "smoke::resumes"} <= set(write(project, optimizer=optimizer).green().passed)
    assert rates(project.train()) == pytest.approx(last_rates)


@pytest.mark.parametrize("optimizer", [{"kind": "habits.head_only"}, ADAM | {"parameters": ["head.*"]}])
def test_a_parameter_that_no_optimizer_holds_is_found(project, optimizer):
    assert "embedding.weight" in write(project, optimizer=optimizer).one_failure("optimizer::covers")


def test_a_pattern_that_matches_nothing_is_refused(project):
    (text,) = write(project, optimizer=[ADAM | {"parameters": ["haed.*"]}]).pytest(project.config.name).failed.values()
    assert "'haed.*'" in text


def test_components_are_handed_the_built_dataset_and_model(project):
    size = {"kind": "builtins.len", "_args_": [{"_built_": "datasets.train.vocabulary"}]}
    train = {"kind": "habits.Words", "pipeline": {"kind": "habits.collate", "model": {"_built_": "model"}}}
    loss = {"kind": "habits.Penalised", "model": {"_built_": "model"}}
    write(project, train, model={"size": size}, loss=loss).green()
    assert project.develop()[0] == 0
    result = project.train()
    assert result.trainer.step.loss.model is result.model.module


@pytest.mark.parametrize(
    ("path", "told"),
    [("datasets.train.vocabulry", "vocabulary"), ("model.size", "needed to build itself"), ("data", "no component")],
)
def test_a_component_that_cannot_be_handed_over_is_one_failure(project, path, told):
    (text,) = write(project, model={"size": {"_built_": path}}).pytest(project.config.name).failed.values()
    assert told in text


@pytest.mark.parametrize(
    "keys",
    [
        {"target_properties": []},
        {"target_properties": ["label", "weight"]},
        {"target_properties": [], "loss_arguments": ["output", "batch.label", "batch.weight"]},
        {"loss_arguments": {"weight": "batch.weight", "logits": "output", "target": "batch.label"}},
    ],
)
def test_a_loss_takes_more_than_an_output_and_a_target(project, keys):
    assert "trainer::uses_targets" in write(project, loss="habits.weighted", **keys).green().passed
    assert project.train().counter.update == 8


def test_a_loss_whose_arguments_are_in_doubt_says_what_to_write(project):
    write(project, loss="torch.nn.CTCLoss")
    assert "loss_arguments" in project.one_failure("trainer::finite_loss")


@pytest.mark.parametrize(
    "train",
    [
        {"kind": "habits.Words", "path": "data/words.txt"},
        {"kind": "habits.every_file", "root": "data"},
        "habits.fixed_file",
    ],
    ids=["file", "folder", "in the code"],
)
def test_relative_paths_work_from_any_folder(project, monkeypatch, train):
    write(project, train).write("a b c d e f", "data/words.txt").write("", "elsewhere/notes")
    monkeypatch.chdir(project.folder / "elsewhere")
    results = project.pytest(str(project.config))
    assert not results.failed
    assert "trainer::finite_loss" in results.passed
    if isinstance(train, dict):
        assert isinstance(project.train().model.module, torch.nn.Module)
        assert project.command("noether-development", str(project.config))[0] == 0


POLICY = {"kind": "habits.Policy"}
EVALUATION = {"kind": "noether.training.callbacks.OfflineLossCallback", "dataset_key": "train", "every_n_epochs": 1}


@pytest.mark.parametrize(
    "trainer",
    [
        {"loss": "habits.Policy.compute_loss"},
        {"loss": "habits.by_name", "callbacks": [EVALUATION]},
        {"loss": "habits.by_name", "loss_arguments": ["model", "batch.words", "batch.label"]},
    ],
    ids=["method", "by name", "listed"],
)
def test_a_loss_may_call_the_model_itself(project, trainer):
    passed = write(project, model=POLICY, target_properties=[], **trainer).green().passed
    assert {"model::inputs_matter", "trainer::uses_targets", "smoke::resumes"} <= set(passed)
    assert project.develop()[0] == 0
    assert project.train().counter.update == 8


def test_a_slip_in_such_a_loss_is_found(project):
    assert "softmax" in write(project, model=POLICY, loss="habits.softmax_twice").one_failure("trainer::activations")


def test_a_model_without_forward_is_told_of_that_way(project):
    assert "loss(model, batch)" in write(project, model=POLICY).one_failure("model::output_keys")
