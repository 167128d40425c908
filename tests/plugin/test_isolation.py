import gc
import os
import subprocess
import sys

import pytest
import torch

from pytest_noether.engine.isolation import ProcessState
from tests.plugin.project import CONFIG, FEW, UNUSED_LAYER, A, B, assert_green, only_failure, parts

MEDDLE = """
import random, numpy
torch.set_default_dtype(torch.float64)
torch.set_num_threads(7)
torch.manual_seed(1), random.seed(1), numpy.random.seed(1)
os.chdir(os.path.dirname(__file__))
os.environ["MEDDLED"] = "yes"
sys.path.append("meddled")
"""
UNTOUCHED = """
assert torch.get_default_dtype() == torch.float32 and torch.get_num_threads() != 7
assert os.path.exists("pytest.ini") and "MEDDLED" not in os.environ and "meddled" not in sys.path
"""


def test_what_a_config_changes_holds_for_it_alone(project):
    project.add("a", top=MEDDLE, forward="assert x.dtype == torch.float64 and os.environ['MEDDLED']")
    project.add("b", top=UNTOUCHED)
    project.write("c/test_other.py", f"import os, sys, torch\ndef test_other(): exec({UNTOUCHED!r})")
    together, alone = project.run("-k", f"{FEW[1]} or test_other"), project.run(B, *FEW)
    assert_green(together)
    assert together.verdicts["c/test_other.py::test_other"] == "passed"
    assert all(together.reports[name].noether == report.noether for name, report in alone.reports.items())


def test_the_random_streams_and_the_path_are_left_as_they_were(project):
    project.add(top=MEDDLE)
    project.write(
        "test_other.py",
        """
        import random, sys, numpy, torch

        def state():
            return random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist(), sys.path[:]

        BEFORE = state()

        def test_other():
            assert state() == BEFORE and "parts" not in sys.modules
        """,
    )
    assert_green(project.run(A, "test_other.py", "-k", f"{FEW[1]} or test_other"))


def test_two_folders_with_a_module_of_one_name_do_not_mix(project):
    for name, width in (("a", 5), ("b", 6)):
        project.write(f"{name}/model.py", parts(net_init=f"assert width == {width}"))
        config = CONFIG.replace("parts.", "model.").replace("width: 4", f"width: {width}")
        project.write(f"{name}/{name}_development.yaml", config)
    project.run(f"{A}::config", f"{B}::model::output_keys", f"{A}::model::output_keys").assert_outcomes(passed=3)


def test_the_rootdir_and_the_working_directory_are_importable(project, monkeypatch):
    project.write("at_root.py", parts())
    project.write("work/at_work.py", parts())
    project.write(A, CONFIG.replace("parts.Data", "at_root.Data").replace("parts.Net", "at_work.Net"))
    monkeypatch.chdir(project.path / "work")
    assert_green(project.run("../a", *FEW))


def test_memory_is_released_between_configs(project):
    """Apart, since pytester keeps every exception. The collector is off, so only the plugin can end the cycles."""
    project.write("seen.py", "import gc, weakref\nBUILT = weakref.WeakSet()\ngc.disable()")
    released = "import gc, seen\nassert not seen.BUILT, list(seen.BUILT)"
    in_a_cycle = "self.cycle = [self]; seen.BUILT.add(self)"
    heavy_import = "sys.modules.update({f'filler_{n}': os for n in range(300)}); gc.collect(0)"
    for name, forward in {"a": "pass", "b": "raise ValueError('stop')", "c": heavy_import, "d": "pass"}.items():
        project.add(name, top=released, data_init=in_a_cycle, net_init=in_a_cycle, forward=forward)
    project.write("test_other.py", "import seen\ndef test_other(): assert not seen.BUILT")
    result = project.run_apart("-k", "output_keys or other")
    result.assert_outcomes(passed=4, failed=1)
    result.stdout.fnmatch_lines([f"FAILED {B}::model::output_keys - ValueError: stop"])


def test_nothing_is_frozen_for_other_tests_or_after_the_run(project):
    project.add("b", top="import gc; assert gc.get_freeze_count()")
    for name in ("a", "c"):
        project.write(f"{name}/test_{name}.py", "import gc\ndef test_thawed(): assert not gc.get_freeze_count()")
    project.run("-k", "valid or thawed").assert_outcomes(passed=3)
    assert_green(project.run(B, "-k", "valid"))
    assert gc.get_freeze_count() == 0


def test_code_that_communicates_gets_a_process_group_of_its_own(project):
    project.add("a", forward="torch.distributed.all_reduce(torch.ones(1))")
    project.add("b", top="assert not torch.distributed.is_initialized()")
    assert_green(project.run(*FEW))
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("scale", ["torch.distributed.get_world_size()", "float(open('scale.txt').read())"])
def test_a_loss_is_built_again_once_it_has_a_process_group_or_its_folder(project, scale):
    loss = f"def loss():\n    scale = {scale}\n    return lambda output, y: scale * (output - y).square().mean()"
    project.add(config=CONFIG.replace("torch.nn.MSELoss", "parts.loss, _partial_: false"), top=loss)
    project.write("a/scale.txt", "2")
    project.run("-k", "output_keys or finite_loss").assert_outcomes(passed=2)


def test_paths_are_shown_from_where_pytest_started_though_the_code_runs_in_its_own_folder(project):
    project.add(config=f"{CONFIG}requires: {{paths: [words.txt]}}", forward="x = torch.nn.functional.dropout(x)")
    project.write("a/words.txt", "")
    assert "dropout at a/parts.py:" in only_failure(project.run("-k", "repeatable"))[1]


def test_code_that_ends_its_process_group_too_early_fails_once(project):
    ending = "if torch.distributed.is_initialized(): torch.distributed.destroy_process_group()"
    project.add(forward=f"{ending}\ntorch.distributed.get_rank()")
    assert "process group has not been initialized" in only_failure(project.run(*FEW))[1]


def test_a_run_leaves_no_files(project, tmp_path, monkeypatch):
    optimizer = "  optimizer_config: {kind: torch.optim.Adam, lr: 0.01}\ntrainer:"
    project.add(config=CONFIG.replace("trainer:", optimizer) + "output_path: outputs\n")
    before = set(project.path.rglob("*"))
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    command = [sys.executable, "-B", "-m", "pytest", "-v", "-p", "no:cacheprovider", "--noether-train-smoke"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert "smoke::trains PASSED" in done.stdout
    assert set(project.path.rglob("*")) == before
    assert not [path for path in tmp_path.rglob("*") if path.is_file() or "noether" in path.name]


def test_random_order_and_timeout_plugins_change_no_result(project):
    project.add("a", net_init=UNUSED_LAYER)
    usual = project.run()
    project.write("pytest.ini", "[pytest]")
    shuffled = project.run("-p", "randomly", "-p", "no:cacheprovider", "--randomly-seed=5", "--timeout=1000")
    assert list(shuffled.reports) != list(usual.reports)
    assert shuffled.verdicts == usual.verdicts
    assert only_failure(shuffled) == only_failure(usual)
    assert all(shuffled.reports[name].noether["saw"] == each.noether["saw"] for name, each in usual.reports.items())


def test_an_earlier_limit_of_pytest_timeout_is_kept(project):
    project.add(data_init="time.sleep(60)")
    [text] = project.run("--timeout=0.5", "-k", "length").failures.values()
    assert "Timeout" in text


def test_coverage_sees_the_users_code(project):
    project.add()
    result = project.run_apart("--cov=a", *FEW)
    assert result.ret == pytest.ExitCode.OK
    result.stdout.fnmatch_lines(["a/parts.py * 100%"])


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no fp32_precision")
def test_the_new_precision_flags_break_no_config(project):
    matmul = "torch.backends.cuda.matmul.fp32_precision"
    project.write("conftest.py", "import torch\ntorch.backends.mkldnn.matmul.fp32_precision = 'bf16'")
    project.add("a", top=f"{matmul} = 'tf32'", forward=f"assert {matmul} == 'tf32'")
    project.add("b", top=f"assert {matmul} != 'tf32'")
    kept = f"{matmul} != 'tf32' and torch.backends.mkldnn.matmul.fp32_precision == 'bf16'"
    project.write("c/test_other.py", f"import torch\ndef test_other(): assert {kept}")
    with ProcessState():
        result = project.run("-k", "valid or output_keys or test_other")
    result.assert_outcomes(passed=5)


@pytest.mark.parametrize(("policy", "spins"), [({}, "1000"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")])
def test_idle_threads_soon_sleep_unless_the_user_has_a_policy(project, monkeypatch, policy, spins):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    for name, value in {"OMP_DISPLAY_ENV": "verbose", **policy}.items():
        monkeypatch.setenv(name, value)
    project.add(data_init="assert 'GOMP_SPINCOUNT' not in os.environ")
    result = project.pytester.runpytest_subprocess("-s", "-k", "dataset and length")
    result.assert_outcomes(passed=1)
    if "GOMP_SPINCOUNT" not in result.stderr.str():
        pytest.skip("this torch does not use GNU's OpenMP")
    assert f"GOMP_SPINCOUNT = '{spins}'" in result.stderr.str()
