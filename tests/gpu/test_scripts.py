import pytest

from tests.scripts.project import HELD_OUT, script

STEP = """\
inputs, targets = inputs.to(device), targets.to(device)
optimizer.zero_grad()
with torch.autocast(device, torch.float16, enabled=scaler.is_enabled()):
    loss = mse_loss(model(inputs), targets)
scaler.scale(loss).backward()
scaler.step(optimizer)
scaler.update()"""
CHOOSE = """\
device = "cuda" if torch.cuda.is_available() else "cpu"
model.to(device)
scaler = torch.GradScaler(device, enabled={half})
"""
EVALUATE = """\
model.eval()
with torch.no_grad():
    print("val loss", sum(mse_loss(model(x.to(device)), y.to(device)).item() for x, y in held_out))
model.train()"""
DROPOUT = "nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))"
FORKS = """\
import multiprocessing
with multiprocessing.Pool(1) as pool:
    pool.apply(torch.cuda.init if device == "cuda" else int)"""


def on_its_device(step=STEP, before="", *, half=False, **parts):
    return script(step, EVALUATE, model=DROPOUT, before=f"{HELD_OUT}\n{CHOOSE.format(half=half)}{before}", **parts)


@pytest.fixture(scope="module")
def run(shared):
    shared.add("correct", on_its_device(after="assert next(model.parameters()).is_cuda"))
    shared.add("half", on_its_device(half=True, epochs=4))
    shared.add("required", on_its_device(), keys="requires: {cuda: true}")
    other_card = 'import os\nos.environ["CUDA_VISIBLE_DEVICES"] = "3"\nassert os.environ["CUDA_VISIBLE_DEVICES"] != "3"'
    shared.add("other_card", on_its_device(before=other_card))
    shared.add("never_clears", on_its_device(STEP.replace("optimizer.zero_grad()\n", "")))
    shared.add("forgets_targets", on_its_device(STEP.replace("targets.to(device)", "targets")))
    shared.add("bad_index", on_its_device(before="torch.zeros(2, device=device)[torch.tensor([2], device=device)]"))
    shared.add("forks", on_its_device(before=FORKS))
    shared.add("ranks", on_its_device(), keys="ranks: 2")
    shared.write(
        "test_first.py", "import torch\nHAS_A_GPU = torch.cuda.is_available()\ndef test_cuda(): torch.cuda.init()"
    )
    return shared.run("test_first.py", *sorted(shared.path.glob("*.yaml")), "--noether-device=cuda")


@pytest.mark.parametrize("name", ["correct", "half", "required", "other_card"])
def test_a_correct_script_and_its_step_run_there(run, name):
    assert "updates" in run.found(name)
    assert {run.of(name)[check].outcome for check in ("trainer::gradient_coverage", "optimizer::updates")} == {"passed"}


def test_what_needs_a_fork_is_undecided(run):
    assert "needs a fork" in run.of("correct")["loop::metrics_follow"].reason


def test_faults(run):
    assert "an earlier one has applied" in run.only_failure("never_clears", "loop::clears_gradients")
    assert "same device" in run.only_failure("forgets_targets", "loop::runs")
    assert "index 2 is out of bounds" in run.only_failure("bad_index", "loop::runs")


@pytest.mark.parametrize(("name", "reason"), [("forks", "a fork of a process"), ("ranks", "a GPU for each rank")])
def test_one_that_cannot_be_watched_there_is_checked_on_the_cpu_and_says_so(run, name, reason):
    assert not run.failures(name)
    assert f"it was run on the CPU, since it needs {reason}" in run.of(name)["loop::runs"].reason
    assert run.of(name)["loop::clears_gradients"].outcome == "passed"


def test_fingerprints_are_undecided_there_and_a_recording_keeps_them(project):
    project.add("train", on_its_device())
    project.run("--noether-record")
    recorded = (contract := project.path / "train_development.contract.yaml").read_text().partition("behaviour:")[2]
    run = project.run("--noether-device=cuda", "--noether-strict", "-k", "behaviour")
    assert "only the CPU gives the same numbers" in run.of("train")["model::behaviour"].reason
    assert not run.failures("train")
    project.run("--noether-device=cuda", "--noether-record")
    assert "values" in recorded
    assert contract.read_text().partition("behaviour:")[2] == recorded
