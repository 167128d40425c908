"""The controller runs in this process, and the workers are real."""

from xml.etree import ElementTree

import pytest

from tests.plugin.project import CONFIG, EXAMPLES, FEW, MODEL_LINE, SEGFAULT, UNUSED_LAYER, A, B, only_failure


def workers(result, prefix):
    return {report.worker_id for name, report in result.reports.items() if name.startswith(prefix)}


def table(result):
    start = next(number for number, line in enumerate(result.outlines) if "= noether =" in line)
    return result.outlines[start + 1 : start + 5]


def test_each_config_has_one_worker_and_the_results_are_the_serial_ones(project):
    project.add("a", net_init=UNUSED_LAYER)
    project.add("b")
    project.add("c", getitem="os._exit(0)")
    project.write(
        "test_other.py",
        "import time, pytest\n@pytest.mark.parametrize('n', range(40))\ndef test_n(n): time.sleep(0.02)",
    )
    serial = project.run("--noether-report=serial.html", "-m", "noether")
    parallel = project.run("--noether-report=parallel.html", "-n", "2")
    assert [len(workers(parallel, f"{name}/")) for name in "abc"] == [1, 1, 1]
    assert workers(parallel, A) != workers(parallel, B)
    assert [parallel.verdicts[f"test_other.py::test_n[{n}]"] for n in range(40)] == ["passed"] * 40
    assert parallel.failures == serial.failures
    for name, report in serial.reports.items():
        assert parallel.reports[name].noether == report.noether
    assert table(parallel) == table(serial)
    assert (project.path / "parallel.html").read_bytes() == (project.path / "serial.html").read_bytes()


def test_a_segfault_costs_one_failure(project):
    project.add("b")
    project.add("a", forward=f"os.system('echo crash >> crashes'); {SEGFAULT}")
    result = project.run("-n", "2", "--junitxml=junit.xml")
    name, text = only_failure(result)
    assert name == f"{A}::model::output_keys"
    assert f"{A}:{MODEL_LINE}" in text
    assert (project.path / "crashes").read_text() == "crash\n"
    assert "crashed in model::output_keys" in result.reports[f"{A}::trainer::finite_loss"].longreprtext
    assert result.verdicts[f"{B}::trainer::finite_loss"] == "passed"
    assert len(workers(result, B)) == 1
    result.stdout.re_match_lines([r"a ok +ok +ok +FAIL +skip", r"b ok +ok +ok +ok +ok"])
    [case] = [case for case in ElementTree.parse("junit.xml").iter("testcase") if case.find("failure") is not None]
    assert {each.get("name"): each.get("value") for each in case.iter("property")} == {"file": A, "line": "4"}


@pytest.mark.slow
def test_after_a_crash_the_independent_stages_run_and_a_second_crash_is_no_second_failure(project):
    for name in "ab":
        project.write(f"{name}/parts.py", (EXAMPLES / "wing" / "wing.py").read_text())
        config = (EXAMPLES / "wing" / "wing_development.yaml").read_text()
        project.write(f"{name}/{name}_development.yaml", config.replace("wing.", "parts."))
    crash = f"from pytest_noether import check\n@check('trainer')\ndef crashes(lab): {SEGFAULT}\n"
    project.write("a/conftest.py", crash)
    project.write("b/conftest.py", crash + f"@check('callback')\ndef too(lab): {SEGFAULT}\n")
    result = project.run("-n", "2")
    assert sorted(result.failures) == [f"{A}::trainer::crashes", f"{B}::trainer::crashes"]
    assert "passed" in {outcome for name, outcome in result.verdicts.items() if name.startswith(f"{A}::callback")}
    assert "crashes as trainer::crashes does" in result.reports[f"{B}::callback::too"].longreprtext


@pytest.mark.slow
def test_a_hang_in_c_costs_one_failure(project):
    project.add("a", forward="sum(range(10**15))")
    project.add("b")
    result = project.run("-n", "2", "--noether-timeout=5", *FEW)
    assert only_failure(result)[0] == f"{A}::model::output_keys"
    assert result.verdicts[f"{B}::trainer::finite_loss"] == "passed"


def test_other_tests_are_spread_and_may_crash_as_usual(project):
    project.write(
        "test_other.py",
        "import os, pytest\n@pytest.mark.parametrize('n', range(8))\ndef test_n(n): n == 7 and os._exit(1)",
    )
    result = project.run("-n", "2")
    result.assert_outcomes(passed=7, failed=1)
    assert len({report.worker_id for report in result.reports.values() if report.passed}) > 1


@pytest.mark.slow
def test_a_run_in_which_nothing_ran_is_no_pass(project):
    project.add(config=CONFIG + "requires: {paths: [no/such/data]}\n")
    result = project.run("-n", "2")
    assert (result.ret, result.failures) == (pytest.ExitCode.TESTS_FAILED, {})
    assert "No check beyond `config` ran" in result.text


@pytest.mark.slow
def test_a_usage_error_that_the_workers_find_is_one(project):
    project.add()
    project.ini("noether_skip = trainer::finite_los: why")
    result = project.run("-n", "2")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'trainer::finite_loss'" in result.stderr.str()


def test_workers_share_the_cores_and_other_tests_keep_them(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    project.write("conftest.py", "import torch\ntorch.set_num_threads(6)")
    project.add(data_init="assert torch.get_num_threads() == 3")
    project.write("a/test_other.py", "import torch\ndef test_length(): assert torch.get_num_threads() == 6")
    project.run("-n", "2", "-k", "dataset and length or test_length").assert_outcomes(passed=2)
