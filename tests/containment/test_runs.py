"""Whole runs of pytest and of `noether-development` over code that saves, logs and uploads."""

import http.server
import os
import sys
import threading

import pytest

from tests.containment.disk import snapshot
from tests.plugin.project import FEW, A, assert_green

SAVING = """
import atexit, logging, shutil
import numpy
from safetensors.numpy import load_file, save_file
logging.getLogger("own").addHandler(logging.FileHandler("train.log", "w"))
atexit.register(lambda: torch.save("at exit", "best.pt"))

class Finalizer:
    def __init__(self):
        self.cycle = self
    def __del__(self):
        torch.save("finalized", "last.pt")

def keep(model):
    shutil.rmtree("checkpoints", ignore_errors=True)
    os.makedirs("checkpoints/latest")
    save_file({"x": numpy.ones(1)}, "checkpoints/latest/model.safetensors")
    torch.save("untrained", "best.pt")
    assert load_file("checkpoints/latest/model.safetensors")["x"] == 1 and torch.load("best.pt") == "untrained"
"""
TRACKING = """
import huggingface_hub, mlflow, wandb
from huggingface_hub import upload_file
server = os.environ["HF_ENDPOINT"]
wandb.init(project="p", mode="online").log({"loss": 1})
mlflow.set_tracking_uri(server)
mlflow.set_experiment("e")
mlflow.log_metric("loss", 1)
mlflow.MlflowClient(server).create_experiment("other")
repository = huggingface_hub.create_repo("team/model").repo_id
upload_file(path_or_fileobj=b"weights", path_in_repo="best.pt", repo_id=repository)
huggingface_hub.HfApi().upload_folder(folder_path="a", repo_id=repository)
huggingface_hub.ModelCard("A private result").push_to_hub(repository)
"""


@pytest.fixture
def trained(project):
    for name in ("best.pt", "last.pt", "train.log", "checkpoints/epoch_90.pt"):
        project.write(name, "a day of training")
    return project


def develop(project):
    return project.pytester.run(sys.executable, "-m", "pytest_noether.development", A)


def files_of(project):
    ours = ("stdout", "stderr", "runpytest-")
    return {name: entry for name, entry in snapshot(project.path).items() if not name.startswith(ours)}


@pytest.mark.parametrize("run", [lambda project: project.run_apart("--noether-train-smoke"), develop])
def test_a_run_leaves_the_folder_as_it_was(trained, run):
    trained.add(top=SAVING, net_init="self.extra = [Finalizer()]", forward="keep(self)")
    before = files_of(trained)
    assert run(trained).ret == 0
    assert files_of(trained) == before


def test_a_killed_run_does_too(trained, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    trained.add(top=SAVING, forward="keep(self)\nos.kill(os.getpid(), 9)")
    before = files_of(trained)
    assert trained.run_apart().ret == -9
    assert files_of(trained) == before


def test_the_cache_of_a_dataset_stays(project):
    build = "if not os.path.exists('cache'):\n    os.mkdir('cache')\n    torch.save(self.x, 'cache/x.pt')"
    project.add(data_init=build, forward="torch.save(0, 'cache/output.pt')")
    assert_green(project.run(*FEW))
    assert os.listdir(project.path / "cache") == ["x.pt"]


def test_other_tests_have_the_real_functions_and_files(trained):
    trained.add(forward="torch.save(0, 'best.pt')")
    trained.write(
        "test_other.py",
        """
        import os, pathlib, types, torch

        def test_valid_after(noether_lab):
            assert type(open) is type(os.remove) is types.BuiltinFunctionType and "WANDB_MODE" not in os.environ
            lab = noether_lab("a/a_development.yaml")
            lab.loss(lab.model(), lab.batch())
            assert pathlib.Path("best.pt").read_text() == "a day of training"
            torch.save(0, "own.pt")
        """,
    )
    trained.run_apart(A, "test_other.py", "-k", "valid or finite_loss").assert_outcomes(passed=3)
    assert (trained.path / "own.pt").exists()


def test_trackers_and_the_hub_hear_nothing(project, monkeypatch):
    requests = []

    class Listener(http.server.BaseHTTPRequestHandler):
        def log_message(self, *_):
            requests.append(self.requestline)

    with http.server.HTTPServer(("127.0.0.1", 0), Listener) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for name in ("HF_ENDPOINT", "WANDB_BASE_URL", "MLFLOW_TRACKING_URI"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        project.add(top=TRACKING)
        before = files_of(project)
        result = project.run_apart(*FEW)
        server.shutdown()
    assert (result.ret, requests) == (0, [])
    assert files_of(project) == before


def test_each_config_finds_the_folders_that_a_shared_module_made_on_import(project, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    project.write("shared.py", "import os, tempfile\nos.makedirs('results/plots')\nTEMPORARY = tempfile.mkdtemp('own')")
    top = "from shared import TEMPORARY\nos.mkdir('made_by_each_import')"
    project.add(top=top, forward="torch.save(0, 'results/plots/x.pt')\ntorch.save(0, TEMPORARY + '/x.pt')")
    project.write("a/second_development.yaml", (project.path / A).read_text())
    before = files_of(project)
    project.run_apart("-k", "finite_loss").assert_outcomes(passed=2)
    assert files_of(project) == before
    assert not [*tmp_path.glob("*own"), *tmp_path.glob("noether-*")]
