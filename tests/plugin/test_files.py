"""Files as people save them, and broken ones, through pytest and both command lines."""

import gc
import os
import re
import sys
import warnings

import pytest

from noether.cli import train
from pytest_noether.development import command as development
from pytest_noether.engine.isolation import ProcessState
from tests.plugin.project import CONFIG, A, assert_no_traceback, only_failure, parts

NOT_AS_ROOT = pytest.mark.skipif(os.geteuid() == 0, reason="root can read every file")
CLEAN = CONFIG.replace("trainer:", "  optimizer_config: {kind: torch.optim.SGD, lr: 0.001}\ntrainer:") + (
    "  max_updates: 2\n  effective_batch_size: 8\n"
)
MERGED = "small: &small {kind: parts.Data, size: 4}\n" + CLEAN.replace("kind: parts.Data,", "<<: *small,")
SAVED = {
    "bom/x_development.yaml": b"\xef\xbb\xbf" + CLEAN.encode(),
    "crlf/x_development.yaml": CLEAN.replace("\n", "\r\n").encode(),
    "comments/x_development.yaml": "# Größe, 翼\n" + CLEAN.replace("width: 4", "width: 4  # ½"),
    "merge/x_development.yaml": MERGED,
    "exponent/x_development.yaml": CLEAN.replace("0.001", "1e-3"),
    "suffix/x_development.yml": CLEAN,
    "marker/x_development.yaml": "---\n" + CLEAN,
    "my runs [2]/x (ö)_development.yaml": CLEAN,
}
BROKEN = {
    "empty": ("", None, "empty"),
    "list": ("- a\n- b\n", 1, "a list"),
    "word": ("hello\n", 1, "hello"),
    "tabs": ("datasets:\n\ttrain: {}\n", 2, "tab"),
    "duplicate": (CLEAN.replace("  width: 4", "  width: 4\n  width: 5"), 6, "width"),
    "documents": ("seed: 1\n---\nseed: 2\n", 2, "document"),
    "tag": ("seed: !!python/object/apply:os.mkdir [executed]\n" + CLEAN, 1, "python/object"),
    "missing": (CLEAN.replace("width: 4", "width: ???"), 5, "???"),
    "cycle": ("seed: ${seed}\n" + CLEAN, 1, "seed"),
    "reference": (CLEAN.replace("width: 4", "width: ${nowhere}"), 5, "nowhere"),
    "type": ("seed: many\n" + CLEAN, 1, "integer"),
    "no_data": ("datasets: {}\n", 1, "dataset"),
    "import": (CLEAN.replace("parts.Net", "raises.Net"), 4, "RuntimeError: at import"),
    "sort": (CLEAN.replace("parts.Net", "parts.Data").replace("  width: 4\n", ""), 4, "Module"),
    "bytes": (b"seed: \xff\xfe\n", None, "UTF-8"),
}


@pytest.fixture(params=[development, train], ids=["development", "train"])
def command(request, project, capsys, monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)

    def run(path):
        monkeypatch.setattr(sys, "argv", ["noether", "--hp", path])
        with pytest.raises(SystemExit) as ended, ProcessState():
            request.param.main()
        return ended.value.code, capsys.readouterr()

    yield run
    gc.unfreeze()


def write_saved(project):
    for name, text in {"clean/x_development.yaml": CLEAN, **SAVED}.items():
        project.write(name, text).with_name("parts.py").write_text(parts())


def write_broken(project):
    project.write("parts.py", parts())
    project.write("raises.py", "raise RuntimeError('at import')")
    for name, (text, _, _) in BROKEN.items():
        project.write(f"{name}_development.yaml", text)


def assert_explained(name, text):
    _, line, cause = BROKEN[name]
    assert f"{name}_development.yaml" + (f":{line}\n" if line else "") in text
    assert cause in text.partition(f"{name}_development.yaml")[0]
    assert_no_traceback(text)


def test_saved_files_give_the_same_results_in_pytest(project):
    write_saved(project)
    result = project.run("-k", "finite_loss or optimizer")
    by_file = {}
    for name, report in result.reports.items():
        by_file.setdefault(name.partition("::")[0], []).append((report.outcome, report.noether["saw"]))
    assert result.ret == pytest.ExitCode.OK
    clean = by_file.pop("clean/x_development.yaml")
    assert by_file == dict.fromkeys(SAVED, clean)


def test_saved_files_give_the_same_results_on_the_command_lines(project, command):
    write_saved(project)

    def losses(name):
        status, output = command(name)
        assert status == 0, output.err
        return re.findall(r"(?:loss|total)\b[^\n/]*?(\d\.\d{3,})", output.out + output.err)

    clean = losses("clean/x_development.yaml")
    assert clean
    assert {name: losses(name) for name in SAVED} == dict.fromkeys(SAVED, clean)


def test_each_broken_config_is_one_failure_in_pytest(project):
    write_broken(project)
    project.write("whole_development.yaml", CLEAN)
    result = project.run()
    assert sorted(name.partition("_development")[0] for name in result.failures) == sorted(BROKEN)
    for name, text in result.failures.items():
        assert_explained(name.partition("_development")[0], text)
    assert result.verdicts["whole_development.yaml::trainer::finite_loss"] == "passed"
    assert not (project.path / "executed").exists()


def test_each_broken_config_is_one_message_on_the_command_lines(project, command):
    write_broken(project)
    for name in BROKEN:
        status, output = command(f"{name}_development.yaml")
        assert status == 1
        assert_explained(name, output.err)
    assert not (project.path / "executed").exists()


@pytest.mark.parametrize("fault", [pytest.param("chmod(0)", marks=NOT_AS_ROOT), "unlink()"])
def test_an_unreadable_file_in_pytest(project, fault):
    project.add("a")
    project.add("b")
    hook = f"def pytest_collectstart(collector):\n    if collector.name.endswith('.yaml'): collector.path.{fault}"
    project.write("a/conftest.py", hook)
    name, text = only_failure(project.run("-m", "noether_config"))
    assert name == f"{A}::config::valid"
    assert text.startswith("cannot read the file")


@pytest.mark.parametrize("name", [pytest.param("locked.yaml", marks=NOT_AS_ROOT), "folder.yaml", "missing.yaml"])
def test_an_unreadable_file_on_the_command_lines(project, command, name):
    project.write("locked.yaml", CLEAN).chmod(0)
    (project.path / "folder.yaml").mkdir()
    status, output = command(name)
    assert status == 1
    assert "cannot read the file" in output.err
    assert name in output.err
