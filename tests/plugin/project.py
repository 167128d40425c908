"""A small user's project in pytester's folder, and the results of running pytest on it."""

import textwrap
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
EXAMPLES = REPOSITORY / "configs"
PARTS = """\
import os, sys, time
import torch
{top}

class Data(torch.utils.data.Dataset):
    def __init__(self, size=16):
        self.x = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
        {data_init}

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        {getitem}
        return self.x[index].clone(), self.x[index, :1] * 2 + self.x[index, 1:2]

class Net(torch.nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.first, self.last = torch.nn.Linear(3, width), torch.nn.Linear(width, 1)
        {net_init}

    def forward(self, x):
        {forward}
        return self.last(self.first(x).tanh())
"""
CONFIG = """\
datasets:
  train: {kind: parts.Data, size: 16}
model:
  kind: parts.Net
  width: 4
trainer:
  loss: {kind: torch.nn.MSELoss}
"""
MODEL_LINE = 4
A = "a/a_development.yaml"
B = "b/b_development.yaml"
FEW = ("-k", "valid or length or output_keys or finite_loss")
"""One check of each stage, for tests that are not about the others."""
UNUSED_LAYER = "self.spare = torch.nn.Linear(1, 1)"
SEGFAULT = "__import__('ctypes').string_at(0)"


def parts(top="", **lines):
    """The source of a dataset and a model, with more code at the named places."""
    places = dict.fromkeys(("data_init", "getitem", "net_init", "forward"), "pass") | lines
    indented = {name: textwrap.indent(code, " " * 8).lstrip() for name, code in places.items()}
    return PARTS.format(top=top, **indented)


class Project:
    def __init__(self, pytester):
        self.pytester, self.path = pytester, pytester.path
        self.ini()

    def write(self, name, text):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    def ini(self, *lines):
        self.write("pytest.ini", "\n".join(["[pytest]", "addopts = -p no:randomly", *lines, ""]))

    def add(self, name="a", config=CONFIG, **code):
        """A folder with a config and its `parts.py`."""
        self.write(f"{name}/parts.py", parts(**code))
        return self.write(f"{name}/{name}_development.yaml", config)

    def run(self, *arguments):
        """In this process. The result also has `reports`, by node id, and `failures`, the text of each."""
        recorder = _Recorder()
        result = self.pytester.runpytest_inprocess(*arguments, plugins=[recorder])
        result.reports, result.text = recorder.reports, result.stdout.str()
        result.failures = {name: str(report.longrepr) for name, report in recorder.reports.items() if report.failed}
        result.verdicts = {name: report.outcome for name, report in recorder.reports.items()}
        return result

    def run_apart(self, *arguments):
        return self.pytester.runpytest_subprocess(*arguments, timeout=180)


class _Recorder:
    def __init__(self):
        self.reports = {}

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.reports[report.nodeid] = report


def only_failure(result):
    """The id and text of a run's one failure, which shows none of the plugin's frames."""
    assert result.ret == pytest.ExitCode.TESTS_FAILED
    [(name, text)] = result.failures.items()
    assert_no_traceback(text)
    return name, text


def assert_no_traceback(text):
    for sign in ("Traceback", "pytest_noether/", "/noether/", "pluggy/"):
        assert sign not in text


def assert_green(result):
    assert result.ret == pytest.ExitCode.OK, result.failures
    assert "passed" in result.verdicts.values()
