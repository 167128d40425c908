import logging
import os
import signal
import subprocess
import sys

import pytest
import torch

from noether_base.errors import NoetherWarning
from tests.adapters.project import SOURCES

FULL = """
datamodule: {kind: lit.Blobs}
model: {kind: lit.Full}
trainer:
  _target_: lightning.Trainer
  max_epochs: 2
  precision: bf16-mixed
  gradient_clip_val: 1.0
  accelerator: gpu
  devices: 8
  logger: {_target_: not_installed.Logger}
  callbacks:
    - {_target_: lightning.pytorch.callbacks.LearningRateMonitor}
"""
STEPS = ["-k", "finite_loss or gradient_coverage or updates or trains or schedule"]


def config(model="{kind: lit.Small}", data="datamodule: {kind: lit.Blobs}", trainer="{max_epochs: 3}"):
    return f"{data}\nmodel: {model}\n" + (f"trainer: {trainer}\n" if trainer else "")


def process_state():
    handlers = [signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM)]
    return handlers, list(logging.root.handlers), logging.root.manager.disable, torch.Tensor.backward


@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_a_module_may_use_all_of_lightning_and_leaves_nothing(project, package):
    project.write(FULL)
    if package == "pytorch_lightning":
        source = (SOURCES / "lit.py").read_text().replace("import lightning", "import pytorch_lightning")
        project.write(FULL.replace("lightning.pytorch", "lightning").replace("lightning", package))
        (project.folder / "lit.py").write_text(source.replace("L.pytorch.", "L."))
    before = project.files(), process_state()
    results = project.green()
    assert {"callback::return_schema[validation_step]", "optimizer::updates"} <= set(results.passed)
    assert "its own resuming" in results.skipped["smoke::resumes"]
    code, output, _ = project.develop()
    assert code == 0
    assert all(f"\n{name}: " in output.partition("CALLBACK OUTPUT")[2] for name in ("val_loss", "f1", "val_accuracy"))
    assert (project.files(), process_state()) == before

    with pytest.warns(NoetherWarning, match="trainer.logger, trainer.devices, trainer.accelerator: not used"):
        assert project.train_command("run_id=a")[0] == 0
    header = (project.folder / "outputs/a/metrics.csv").read_text().splitlines()[0].split(",")
    assert {"accuracy_epoch", "f1", "val_accuracy", "lr-Adam"} <= set(header)


CORRECT = {
    **{
        f"schedule as {form}": config(f"{{kind: lit.Small, schedule: {form}}}")
        for form in ("lists", "dict", "steps", "plateau")
    },
    "datasets": config(data="datasets: {train: {kind: lit.blobs}}", trainer=None),
    "stream": config(data="datamodule: {kind: lit.Blobs, stream: true}"),
    "the module's own loaders, and lazy layers": config("{kind: lit.OwnData}", "datamodule: ${model}"),
    "a skipped batch": config("{kind: lit.Skipping}"),
    "factory": config("{kind: lit.unannotated}"),
    "annotated factory": config("{kind: lit.annotated}", "datasets: {train: {kind: lit.blobs}}"),
    "accumulation in double precision": config(trainer="{max_steps: 4, accumulate_grad_batches: 2, precision: 64}"),
    "backward without Lightning": config("{kind: lit.Gan, by_lightning: false}"),
}


@pytest.mark.parametrize("text", CORRECT.values(), ids=CORRECT)
def test_correct_code_is_green_and_trains(project, text):
    assert "optimizer::updates" in project.write(text).green(*STEPS).passed
    before = project.files()
    assert project.train().counter.update >= 4
    assert project.files() == before


@pytest.mark.parametrize("form", ["list", "dict"])
def test_every_validation_loader_runs(project, form):
    project.write(config("{kind: lit.TwoValidations}", f"datamodule: {{kind: lit.Blobs, validation: {form}}}"))
    assert "callback::return_schema[validation_step]" in project.green("-k", "return_schema or trains").passed
    assert "val_loss/dataloader_idx_1" in project.train().model.module.trainer.callback_metrics


def test_a_correct_gan_is_green(project):
    assert "optimizer::clears_gradients" in project.write(config("{kind: lit.Gan}")).green().passed
    code, output, _ = project.develop()
    assert code == 0
    assert "\ngenerator: " in output
    assert "\ncritic: " in output


BROKEN = {
    "part not optimised": (config("{kind: lit.Small, fault: head}"), "optimizer::covers", "model", "body.0.weight"),
    "no zero_grad": (config("{kind: lit.Gan, clears: false}"), "optimizer::clears_gradients", "model", "zero_grad()"),
    "no return": (config("{kind: lit.Forgetful}"), "trainer::finite_loss", "model", "Return the loss."),
    "argument": (config(trainer="{max_epoch: 3}"), "config::valid", "trainer", "Did you mean 'max_epochs'?"),
    "precision": (config(trainer="{precision: half}"), "model::output_keys", "trainer", "bf16-mixed"),
    "loss": (config(trainer="{loss: torch.nn.MSELoss}"), "config::valid", "trainer", "brings its own loss"),
    "trainer": (config(trainer="{kind: native.Regression}"), "config::valid", "trainer", "Name lightning.Trainer"),
    "optimizer": (
        config("{kind: lit.Small, optimizer_config: {kind: torch.optim.SGD}}"),
        "config::valid",
        "model",
        "brings its own optimizers",
    ),
    "hidden by a factory": (
        config("{kind: lit.unannotated}", "datasets: {train: {kind: lit.blobs}}", None),
        "model::output_keys",
        "model",
        "Add `trainer: {kind: lightning.Trainer}`",
    ),
}


@pytest.mark.parametrize(("text", "test", "line", "fix"), BROKEN.values(), ids=BROKEN)
def test_a_slip_is_one_failure_with_its_line_and_fix(project, text, test, line, fix):
    failure = project.write(text).one_failure(test)
    assert project.line_of(line) in failure
    assert fix in failure


def steps_saved(run):
    return torch.load(f"outputs/{run}/checkpoints/latest.ckpt", weights_only=False)["global_step"]


@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 143)])
def test_a_signal_saves_and_the_run_resumes(project, name, code):
    before = process_state()
    stopped, _, errors = project.write(config(f"{{kind: lit.Small, fault: {name}}}")).train_command("run_id=a")
    assert (stopped, steps_saved("a"), process_state()) == (code, 6, before)
    assert "+resume_run_id=a" in errors
    assert project.train_command("run_id=b", "+resume_run_id=a")[0] == 0
    assert steps_saved("b") == 12


@pytest.mark.slow
def test_a_signal_to_the_workers_too_still_saves(project):
    project.write(
        config("{kind: lit.Small, fault: slow}", "datamodule: {kind: lit.Blobs, workers: 2}", "{max_epochs: 99}")
    )
    command = [sys.executable, "-m", "noether.cli.train", project.config.name, "run_id=a", "accelerator=cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as run:
        next(line for line in run.stdout if "stepping" in line)
        os.killpg(run.pid, signal.SIGTERM)
        run.communicate(timeout=120)
    assert run.returncode == 143
    assert steps_saved("a") >= 1


def test_a_finished_run_can_be_extended(project):
    code, _, errors = project.write(config(trainer=None)).train_command("run_id=a")
    assert (code, steps_saved("a")) == (0, 4)
    assert "one epoch" in errors
    assert project.train_command("run_id=b", "resume_run_id=a", "+trainer={max_epochs: 2}")[0] == 0
    assert steps_saved("b") == 8
    code, _, errors = project.train_command("resume_run_id=a", "resume_checkpoint=lates")
    assert code == 1
    assert "Did you mean 'latest'?" in errors


def test_a_nan_loss_ends_the_run(project):
    code, _, errors = project.write(config("{kind: lit.Small, fault: nan}")).train_command()
    assert code == 1
    assert "the loss is nan in update 1" in errors


BY_NAME = """
datamodule: {kind: lit.Blobs}
model: {kind: lit.Small}
trainer:
  max_epochs: 1
  callbacks:
    rates: {_target_: lightning.pytorch.callbacks.LearningRateMonitor}
    summary: null
    saver: {_target_: lightning.pytorch.callbacks.ModelCheckpoint, monitor: step, mode: max, filename: newest}
"""


def test_callbacks_by_name_are_checked_and_used(project):
    project.write(BY_NAME).one_failure(
        "callback::monitored_metric[validation_step]",
        "-k",
        "monitored",
        "--noether-set=trainer.callbacks.saver.monitor=x",
    )
    assert project.train_command("run_id=a")[0] == 0
    assert list(project.folder.glob("outputs/a/**/newest.ckpt"))


def test_a_named_callback_without_a_kind_is_refused(project):
    project.write(BY_NAME.replace("null", "{max_depth: 2}"))
    text = project.one_failure("config::valid")
    assert "has no 'kind'" in text and project.line_of("summary") in text


def test_a_module_trains_on_the_data_that_it_changes_itself(project):
    trainer = "{max_epochs: 3, reload_dataloaders_every_n_epochs: 1}"
    project.write(config("{kind: lit.Relabelling}", "datamodule: ${model}", trainer)).green()
    assert project.train_command()[0] == 0
