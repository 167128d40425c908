import pytest

from tests.plugin.project import FEW, MODEL_LINE, A, B, assert_green, only_failure

IMPORTS = "from pytest_noether import *\n"


def conftest(project, text, folder="."):
    project.write(f"{folder}/conftest.py", IMPORTS + text)


def test_a_check_can_pass_fail_warn_and_skip(project):
    project.add()
    conftest(
        project,
        """
@check("dataset", per=each_dataset)
def own_pass(lab, subject):
    return f"{len(lab.dataset(subject.dataset))} samples"

@check("model")
def own_fail(lab):
    raise Violation("too small", found=["21 parameters"], hint="Widen it.")

@check("model", after=["model::own_fail"])
def own_later(lab):
    raise AssertionError

@check("model")
def own_skip(lab):
    raise NotApplicable("no attention")

@check("model")
def own_warn(lab):
    warn("looks odd")
""",
    )
    result = project.run("-k", "own_")
    result.assert_outcomes(passed=2, failed=1, skipped=1, warnings=1)
    assert only_failure(result)[1].startswith("too small\n    21 parameters\n")
    assert result.reports[f"{A}::dataset::own_pass[train]"].noether["saw"] == "16 samples"
    assert f"{A}:{MODEL_LINE}: NoetherWarning: looks odd" in result.text
    assert only_failure(project.run("-k", "own_warn", "--noether-strict"))[1].startswith("looks odd")


def test_a_conftest_serves_only_the_configs_beneath_it_and_a_plugin_all(project):
    project.add("a", net_init="assert width == 6")
    project.add("b", net_init="assert width == 5")
    extension = (
        "@check('model')\ndef {}(lab): lab.model()\ndef pytest_noether_overrides(): return {{'model.width': {}}}"
    )
    project.write("house.py", IMPORTS + extension.format("own_everywhere", 5))
    conftest(project, extension.format("own_here", 6), "a")
    project.pytester.syspathinsert()
    assert project.run("-p", "house", "-k", "own_").verdicts == dict.fromkeys(
        [f"{A}::model::own_here", f"{A}::model::own_everywhere", f"{B}::model::own_everywhere"], "passed"
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("@check('model')\ndef output_keys(lab): pass", "two checks are called model::output_keys"),
        ("@check('model', after=['model::output_key'])\ndef mine(lab): pass", "Did you mean 'model::output_keys'"),
        ("@check('model', per=lambda outline: 1 / 0)\ndef mine(lab, subject): pass", "ZeroDivisionError"),
        ("@check('model', per=lambda outline: ['train'])\ndef mine(lab, subject): pass", "'str' object"),
        ("@check('model', when=lambda: True)\ndef mine(lab): pass", "TypeError"),
        ("@check('model')\ndef finite_loss(): pass", "takes 0 positional arguments"),
        ("def pytest_noether_overrides(values): return values['nope']", "KeyError: 'nope'"),
        ("def pytest_noether_containers(): raise OSError('nope')", "OSError: nope"),
    ],
)
def test_a_malformed_extension_is_one_failure(project, text, cause):
    project.add("a")
    project.add("b")
    conftest(project, text, "a")
    result = project.run(*FEW)
    name, failure = only_failure(result)
    assert name.startswith(A)
    assert cause in failure
    assert result.verdicts[f"{B}::trainer::finite_loss"] == "passed"


def test_a_check_may_return_something_that_is_no_text(project):
    project.add()
    conftest(project, "@check('model')\ndef mine(lab): return lab.batch()[0].sum(0)")
    result = project.run("-k", "mine", "-v", "-rP")
    assert_green(result)
    assert "model::mine: tensor([" in result.text


def test_an_unknown_stage_is_a_usage_error(project):
    conftest(project, "@check('modle')\ndef mine(lab): pass")
    result = project.run()
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "Did you mean 'model'" in result.stderr.str()


def test_the_fixture_finds_the_relative_paths_of_its_config(project):
    data = "def lines(path):\n    return open(path).read().split()"
    project.add(config="datasets:\n  train: {kind: parts.lines, path: words.txt}", top=data)
    project.write("a/words.txt", "one two")
    project.write(
        "test_own.py",
        f"""
        import os

        def test_words(noether_lab):
            assert noether_lab({A!r}).dataset("train") == ["one", "two"]

        def test_afterwards():
            assert os.path.exists("test_own.py")
        """,
    )
    project.run("test_own.py").assert_outcomes(passed=2)


def test_no_other_split_of_a_data_module_is_mistaken_for_the_training_set(project):
    module = """
class Loaders:
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Data(16))

    def test_dataloader(self):
        return torch.utils.data.DataLoader(Data(5))
"""
    project.add(config="datamodule: {kind: parts.Loaders}", top=module)
    project.write(
        "test_own.py",
        f"""
        import pytest

        def test_splits(noether_lab):
            lab = noether_lab({A!r})
            assert len(lab.dataset("test")) == 5
            with pytest.raises(Exception, match="there is no dataset 'valid'"):
                lab.dataset("valid")
        """,
    )
    project.run("test_own.py").assert_outcomes(passed=1)


def test_the_fixture_gives_the_built_parts_and_cleans_up(project):
    project.add(top="torch.set_default_dtype(torch.float64)")
    project.write(
        "test_own.py",
        f"""
        import sys, torch

        def test_parts(noether_lab):
            lab = noether_lab({A!r}, "model.width=7")
            model = lab.model()
            assert len(lab.dataset("train")) == 16 and model.first.out_features == 7
            lab.loss(model, lab.batch()).backward()
            assert model.first.weight.grad.any()

        def test_afterwards():
            assert torch.get_default_dtype() == torch.float32 and "parts" not in sys.modules
        """,
    )
    project.run("test_own.py").assert_outcomes(passed=2)
