import logging

import pytest
import torch

MSE = "{loss: {kind: torch.nn.MSELoss}}"
SMOKE = "--noether-train-smoke"


def config(data="{kind: plain.Rows}", model="{kind: plain.Net}", trainer=MSE):
    return f"datasets:\n  train: {data}\nmodel: {model}\n" + (f"trainer: {trainer}\n" if trainer else "")


def rows(form):
    return f"{{kind: plain.Rows, form: {form}}}"


CORRECT = {
    "a tensor is its own target": config(rows("tensor")),
    "tuple of arrays, tuple out": config(rows("numpy"), "{kind: plain.Net, returns: tuple}", "{loss: plain.error}"),
    "named tuple, mapping out": config(
        rows("named"), "{kind: plain.Net, returns: mapping}", "{loss: {kind: plain.error, power: 1}}"
    ),
    "dataclass in and out": config(rows("dataclass"), "{kind: plain.Net, returns: dataclass}", "{loss: plain.error}"),
    "nested dict, one tensor in a mapping": config(
        rows("nested"),
        "{kind: plain.Net, returns: single}",
        "{loss: torch.nn.functional.mse_loss, target_properties: [y]}",
    ),
    "stream, own loss in a tuple": config("{kind: plain.Stream}", "{kind: plain.OwnLoss, returns: tuple}", None),
    "class method, own loss in a mapping": config(
        "{kind: plain.Rows.of_dicts, size: 32}", "{kind: plain.OwnLoss, returns: mapping}", None
    ),
    "collate function, whole batch": config(
        "{kind: plain.Rows, pipeline: {kind: plain.collate, scale: 2}}",
        "{kind: plain.WholeBatch, forward_properties: ['*']}",
        None,
    ),
    "inputs inside a part": config(rows("grouped"), "{kind: plain.TwoInputs, forward_properties: ['0.0', '0.1']}"),
    "factory of lazy layers": config(model="{kind: plain.lazy_net}"),
    "plain data, Noether model": config(model="{kind: native.Pointwise}"),
    "Noether data, trainer and callback, plain model": config(
        "{kind: native.Cloud, pipeline: {kind: native.Thinning}, dataset_normalizers: {y: {kind: "
        "noether.data.preprocessors.normalizers.MeanStdNormalization, mean: 0, std: 1}}}",
        "{kind: plain.Net, forward_properties: [x], activation: {_target_: torch.nn.GELU, _partial_: true}}",
        "{kind: native.Regression, effective_batch_size: 8, max_epochs: 1, target_properties: [y], "
        "callbacks: [{kind: native.Distance, dataset_key: train, every_n_epochs: 1}]}",
    ),
    "a GAN as a CompositeModel": config(
        rows("tensor"),
        "{kind: native.Players, name: gan}",
        "{kind: native.Game, effective_batch_size: 8, max_epochs: 1}",
    ),
}


@pytest.mark.parametrize("text", CORRECT.values(), ids=CORRECT)
def test_correct_code_is_green_on_every_way_in(project, text):
    assert "trainer::gradient_coverage" in project.write(text).green().passed
    code, output, errors = project.develop()
    assert (code, errors) == (0, "")
    assert "trainable parameters a gradient" in output
    if "Pointwise" not in text:  # a Noether model is given no optimizer
        assert project.train().counter.update in (4, 6)


BROKEN = {
    "argument": (config(model="{kind: plain.Net, widht: 4}"), "config::valid", "model", "Did you mean 'width'?"),
    "parent's argument": (
        config("\n    kind: plain.MoreRows\n    sise: 4"),
        "dataset::length[train]",
        "sise",
        "Did you mean 'size'?",
    ),
    "nested value": (
        config(model="\n  kind: torch.nn.Sequential\n  _args_:\n    - {kind: torch.nn.Dropout, p: 2}"),
        "model::output_keys",
        "Dropout",
        "dropout probability",
    ),
    "several keys": (
        config(trainer="{kind: noether.training.trainers.WeightedLossTrainer}"),
        "config::valid",
        "trainer",
        "needs the keys 'effective_batch_size', 'field_weights'",
    ),
    "not partial": (
        config(model="{kind: plain.Net, activation: {_target_: torch.optim.SGD}}"),
        "config::valid",
        "model",
        "add `_partial_: true`",
    ),
    "package": (config(model="{kind: not_installed.Net}"), "config::valid", "model", "Install its package"),
    "not a dataset": (config("{kind: plain.Net}"), "config::valid", "train:", "Net is not a dataset"),
    "not a module": (config(model="{kind: plain.Rows}"), "config::valid", "model", "is not a torch.nn.Module"),
    "no config class": (config(model="{kind: native.Vague}"), "config::valid", "model", "Annotate the first argument"),
    "keys": (config(rows("renamed")), "model::output_keys", "model", "`forward_properties: ['features']`"),
    "positions": (config(rows("triple")), "model::output_keys", "model", "`forward_properties: ['0']`"),
    "a part to unpack": (
        config(rows("grouped"), "{kind: plain.TwoInputs}"),
        "model::output_keys",
        "model",
        "`forward_properties: ['0.0', '0.1']`",
    ),
    "declared input": (
        config(rows("renamed"), "{kind: plain.Net, forward_properties: [feature]}"),
        "pipeline::shapes[train]",
        "model",
        "Did you mean 'features'?",
    ),
    "target": (
        config(rows("triple"), "{kind: plain.Net, forward_properties: [0]}"),
        "trainer::finite_loss",
        "trainer",
        "`target_properties: ['2']`",
    ),
    "output": (config(model="{kind: plain.Net, returns: tuple}"), "trainer::finite_loss", "trainer", "of your own"),
    "loss": (config(trainer="{max_epochs: 2}"), "trainer::finite_loss", "trainer", "Add `trainer: {loss:"),
}


@pytest.mark.parametrize(("text", "test", "line", "fix"), BROKEN.values(), ids=BROKEN)
def test_a_slip_is_one_failure_with_its_line_and_fix(project, text, test, line, fix):
    failure = project.write(text).one_failure(test, SMOKE)
    code, _, errors = project.develop()
    assert code == 1
    for message in (failure, errors):
        assert project.line_of(line) in message
        assert fix in message


def test_a_package_that_the_module_needs_is_named(project):
    project.write("import not_installed\n", "needy.py").write(config(model="{kind: needy.Net}"))
    assert "Install the package that provides 'not_installed'" in project.one_failure("config::valid")


def test_a_misspelt_argument_that_is_swallowed_warns(project):
    results = project.write(config(model="{kind: plain.Lenient, hiden_width: 4, colour: red}")).pytest(
        "-k", "output_keys"
    )
    assert results.warnings == ["model.hiden_width ends up in the **kwargs of Lenient. Did you mean 'hidden_width'?"]


def test_a_setting_that_is_derived_is_no_key(project):
    project.write(config(trainer="{loss: torch.nn.MSELoss, lightning: 1}"))
    assert "unknown key 'lightning'" in project.one_failure("config::valid")


def test_without_any_loss_the_model_is_still_checked(project):
    results = project.write(config(trainer=None)).pytest()
    assert not results.failed
    assert "model::output_keys" in results.passed
    assert "there is no loss" in results.skipped["trainer::finite_loss"]


def test_five_lines_train_and_say_what_was_assumed(project, caplog):
    with caplog.at_level(logging.WARNING):
        code, _, errors = project.write(config(model="{kind: plain.lazy_net}")).train_command("run_id=a")
    assert code == 0
    assert "AdamW at the learning rate 0.001" in errors
    assert "one epoch" in errors
    saved = torch.load("outputs/a/checkpoints/model_cp=latest_model.th")["state_dict"]
    assert saved["0.weight"].shape == (8, 3)
    assert project.train_command("run_id=b", "resume_run_id=a", "+trainer.max_epochs=2")[0] == 0
    assert not torch.equal(
        torch.load("outputs/b/checkpoints/model_cp=latest_model.th")["state_dict"]["0.weight"], saved["0.weight"]
    )


def test_the_adapter_shows_the_modules_own_attributes(project):
    model = project.write(config()).train().model
    assert model.head is model.module.head
    assert model(torch.ones(2, 3)).shape == model(x=torch.ones(2, 3)).shape == (2, 3)
    assert not hasattr(model, "tail")
