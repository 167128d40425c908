"""`noether-development`, and the slips of a first project under it and under pytest."""

import re
import subprocess
import sys

import pytest

DATA = """
batch_size: 4
datasets:
  train: &clouds
    kind: native.Cloud
    points: 16
    dataset_normalizers:
      y: {kind: noether.data.preprocessors.normalizers.MeanStdNormalization, mean: 0, std: 1}
"""
PIPELINE = "    pipeline: {kind: native.Thinning, keep: 8}\n"
MODEL = """\
model:
  kind: native.Pointwise
  inputs: 3
  forward_properties: [x]
  optimizer_config: {kind: torch.optim.AdamW, lr: 1.0e-3}
"""
TRAINER = """\
trainer:
  kind: native.Regression
  effective_batch_size: ${development_batch_size}
  max_epochs: 2
  target_properties: [y]
"""
CALLBACKS = "  callbacks:\n    - {kind: native.Distance, dataset_key: train, every_n_epochs: 1}\n"
STAGES = [DATA, PIPELINE, MODEL, TRAINER, CALLBACKS]
WHOLE = "".join(STAGES)
HEADINGS = ["RAW BATCH SAMPLE", "COLLATED BATCH", "MODEL OUTPUT", "TRAINER OUTPUT", "CALLBACK OUTPUT"]


def sections(output):
    """The text under each heading."""
    _, *parts = re.split(r"\n={60}\n", output)
    return list(zip(parts[::2], parts[1::2], strict=True))


@pytest.mark.parametrize("count", range(1, 6))
def test_it_stops_at_the_first_stage_that_is_lacking(project, count):
    before = project.write("".join(STAGES[:count])).files()
    code, output, errors = project.develop()
    assert (code, errors, project.files()) == (0, "", before)
    assert [heading.partition(" CONTENTS")[0] for heading, _ in sections(output)] == HEADINGS[:count]


def test_it_prints_shapes_values_and_losses_the_same_every_time(project):
    output = project.write(WHOLE).develop()[1]
    sample, batch, model, trainer, callback = (text for _, text in sections(output))
    assert "index: int" in sample
    assert "shape: (4, 8, 3), dtype: torch.float32, device: cpu\n    first 10 values" in batch
    assert "shape: (4, 8, 3)" in model
    assert re.search(r"total_loss: (\d\.\d{6})\nsquared: \1\n", trainer)
    assert "distance: float" in callback
    assert output == project.develop()[1] != project.develop("seed=1")[1]


def test_several_datasets_and_callbacks(project):
    val = "  val: {<<: *clouds, seed: 1, pipeline: {kind: native.Thinning, keep: 5}}\n"
    more = (
        "    - {kind: noether.training.callbacks.OfflineLossCallback, dataset_key: val, every_n_epochs: 1}\n"
        "    - {kind: noether.core.callbacks.CheckpointCallback, every_n_epochs: 1}\n"
    )
    code, output, _ = project.write(DATA + PIPELINE + val + MODEL + TRAINER + CALLBACKS + more).develop()
    found = dict(sections(output))
    assert (code, len(found)) == (0, 9)
    assert "shape: (4, 5, 3)" in found["COLLATED BATCH CONTENTS (val)"]
    assert "squared" in found["CALLBACK OUTPUT CONTENTS (OfflineLossCallback)"]
    assert "reads no data" in found["CALLBACK OUTPUT CONTENTS (CheckpointCallback)"]


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("nan", "the loss 'squared' is not finite"),
        ("in place", "while running the backward pass"),
        ("nan gradient", "2 gradients are not finite"),
        ("detach", "2 of 4 parameters get no gradient\n    first.weight\n    first.bias"),
    ],
)
def test_a_broken_step_exits_with_1(project, fault, words):
    code, output, errors = project.write(WHOLE).develop(f"+model.fault={fault}")
    assert code == 1
    assert words in errors
    assert "TRAINER OUTPUT" in output


@pytest.mark.parametrize(("arguments", "words"), [([], "name a config file"), (["missing.yaml"], "missing.yaml")])
def test_wrong_arguments_exit_with_1(project, arguments, words):
    code, _, errors = project.command("noether-development", *arguments)
    assert code == 1
    assert words in errors


def test_breakpoint_stops_in_the_users_code(project, monkeypatch):
    project.write(WHOLE)
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    command = [
        sys.executable,
        "-m",
        "pytest_noether.development",
        project.config.name,
        "+model.fault=breakpoint",
    ]
    typed = "p tuple(hidden.shape)\ncontinue\nquit\n"
    run = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)
    assert "(Pdb) (4, 8, 8)" in run.stdout
    assert "MODEL OUTPUT" in run.stdout
    assert (run.returncode, run.stderr) == (1, "")


def test_noise_for_targets_floats_from_a_callback_and_no_output_path_are_fine(project):
    project.write(WHOLE).green()
    assert project.train_command()[0] == 0


@pytest.mark.parametrize(
    ("old", "new", "test", "words"),
    [
        ("native.Cloud", "native.Clou", "config::valid", "Did you mean 'Cloud'?"),
        ("inputs: 3", "inputs: 5", "model::output_keys", "first expects 5 features, and its input has 3."),
    ],
)
def test_a_slip_reads_the_same_in_both(project, old, new, test, words):
    assert words in project.write(WHOLE.replace(old, new)).one_failure(test, "--noether-train-smoke")
    code, _, errors = project.develop()
    assert code == 1
    assert words in errors


def test_too_few_points_warn(project):
    results = project.write(WHOLE.replace("points: 16", "points: 5")).pytest()
    assert not results.failed
    assert any("only 5 points exist" in warning for warning in results.warnings)
    with pytest.warns(UserWarning, match="only 5 points exist"):
        assert project.develop()[0] == 0


def test_wrong_statistics_fail_the_check_and_both_commands_still_run(project):
    assert "mean: " in project.write(WHOLE.replace("mean: 0", "mean: 2")).one_failure("normalizer::means[train-y]")
    assert project.develop()[0] == project.train_command()[0] == 0
