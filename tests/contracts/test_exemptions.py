import warnings

import pytest

from pytest_noether import NoetherWarning, warn
from tests.contracts.parts import BUILT
from tests.contracts.runs import CLOUDS, changed

COVERAGE = "trainer::gradient_coverage"
BROKEN = changed(CLOUDS, model__unused=True)
TRAIN = CLOUDS["datasets"]["train"]
DATA = {"datasets": {"train": TRAIN, "other": TRAIN | {"size": 30, "start": 100}}}
DOUBTFUL = changed(DATA, datasets__train__size=200, contract__datasets__train__sample__x={"mean": 0.35})


@pytest.mark.parametrize("name", [COVERAGE, "trainer"])
def test_an_expected_failure_keeps_its_reason_and_blocks_nothing(folder, name):
    outcome = folder.run(changed(BROKEN, expected_failures={name: "phase two"})).passed("optimizer::covers")
    assert (outcome[COVERAGE].outcome, outcome[COVERAGE].reason) == ("xfailed", "phase two")


def test_an_exemption_of_one_subject_leaves_the_others(folder):
    config = changed(DATA, contract__datasets={"train": {"length": 1}, "other": {"length": 1}})
    outcome = folder.run(changed(config, expected_failures={"dataset::contract[train]": "grows"}), "::contract")
    assert "has 30 samples" in outcome.only_failure("dataset::contract[other]")


def test_an_exemption_of_several_subjects_is_needed_while_one_fails(folder):
    config = changed(DATA, contract__datasets={"train": {"length": 24}, "other": {"length": 1}})
    folder.run(changed(config, expected_failures={"dataset::contract": "grows"})).passed("dataset::contract[train]")


@pytest.mark.parametrize(("only", "test"), [("", "dataset::finite[train]"), ("[other]", "dataset::finite[other]")])
def test_a_stale_exemption_fails_once_at_its_line(folder, only, test):
    text = folder.run(changed(DATA, expected_failures={"dataset::finite": "had gaps"}), only).only_failure(test)
    assert "no longer fails" in text and "|   dataset::finite: had gaps" in text


@pytest.mark.parametrize("key", ["expected_failures", "skip"])
@pytest.mark.parametrize(
    ("reasons", "text"),
    [
        ({"trainer::gradient_coverag": "why"}, f"Did you mean '{COVERAGE}'?"),
        ({"gradient_coverage": "why"}, f"Did you mean '{COVERAGE}'?"),
        ({"model::gradient_coverage": "why"}, f"Did you mean '{COVERAGE}'?"),
        ({"dataset::length[val]": "why"}, "Did you mean 'dataset::length"),
        ({"config::valid": "why"}, "no check 'config::valid' to exempt"),
        ({COVERAGE: " "}, "gives no reason"),
        ([COVERAGE], "must map each check to a reason"),
    ],
)
def test_a_bad_exemption_is_a_config_error(folder, key, reasons, text):
    assert text in folder.run(changed(CLOUDS, **{key: reasons})).only_failure("config::valid")


def test_a_skipped_check_or_stage_does_not_run(folder):
    outcome = folder.run(changed(BROKEN, skip={COVERAGE: "later"})).passed("trainer::finite_loss")
    assert (outcome[COVERAGE].outcome, outcome[COVERAGE].reason) == ("undecided", "later")
    unbuildable = changed(CLOUDS, model__width=-1, skip=dict.fromkeys(["model", "trainer", "optimizer"], "needs 80 GB"))
    assert folder.run(unbuildable).passed("pipeline::shapes[train]")["model::output_keys"].reason == "needs 80 GB"


def test_a_project_wide_exemption_holds_where_needed_and_is_never_stale(folder):
    project = {"expected_failures": {COVERAGE: "phase two"}}
    assert folder.run(BROKEN, COVERAGE, **project)[COVERAGE].outcome == "xfailed"
    folder.run(CLOUDS, COVERAGE, **project).passed(COVERAGE)
    assert folder.run(BROKEN, COVERAGE, skip={"trainer": "later"})[COVERAGE].outcome == "undecided"


def test_warnings_have_their_own_category():
    with warnings.catch_warnings(record=True, action="always") as caught:
        warn("a doubt")
    assert [each.category for each in caught] == [NoetherWarning]


def test_strict_fails_on_a_warning_unless_it_is_exempted(folder):
    test = "dataset::contract[train]"
    assert folder.run(DOUBTFUL, test).passed(test)[test].warnings
    assert "fails on warnings" in folder.run(DOUBTFUL, test, strict=True).only_failure(test)
    assert (
        folder.run(changed(DOUBTFUL, expected_failures={test: "known"}), test, strict=True)[test].outcome == "xfailed"
    )


@pytest.mark.parametrize(
    ("requires", "reason", "running"),
    [
        ({"paths": ["absent-folder"]}, "requires the path absent-folder", {"config"}),
        ({"cuda": True}, "requires CUDA", {"config", "dataset", "pipeline"}),
        ({"packages": ["absent-package"]}, "requires the package absent-package", {"config", "dataset", "pipeline"}),
    ],
)
def test_an_unmet_requirement_skips_what_needs_it_and_fails_once_if_strict(folder, requires, reason, running):
    BUILT.clear()
    outcome = folder.run(changed(CLOUDS, requires=requires)).passed()
    assert {name.partition("::")[0] for name, each in outcome.items() if each.outcome == "passed"} == running
    assert outcome[COVERAGE].unmet and outcome[COVERAGE].reason.startswith(reason)
    assert bool(BUILT) == ("dataset" in running)
    (text,) = folder.run(changed(CLOUDS, requires=requires), strict=True).failures.values()
    assert reason in text


def test_met_requirements_skip_nothing(folder):
    (folder.path / "beside").mkdir()
    requires = {"paths": ["beside", str(folder.path)], "packages": ["PyYAML", "yaml"]}
    folder.run(changed(CLOUDS, requires=requires), COVERAGE, strict=True).passed(COVERAGE)


def test_a_kind_from_a_missing_package_skips_only_if_the_package_is_required(folder):
    config = changed(CLOUDS, model__kind="absent_package.Net")
    assert folder.run(config).only_failure("config::valid")
    outcome = folder.run(changed(config, requires={"packages": ["absent-package"]}))
    assert {each.outcome for each in outcome.values()} == {"undecided"}


def test_a_folder_that_is_named_like_a_required_package_is_not_that_package(folder):
    (folder.path / "absent_tracker").mkdir()
    (folder.path / "needy.py").write_text("from absent_tracker import init")
    outcome = folder.run(changed(CLOUDS, model__kind="needy.Net", requires={"packages": ["absent_tracker"]}))
    assert outcome["config::valid"].reason == "requires the package absent_tracker, which is not installed"


def test_an_exemption_is_not_stale_where_its_check_could_not_run(folder):
    folder.run(changed(CLOUDS, requires={"cuda": True}, expected_failures={COVERAGE: "phase two"})).passed()


def test_a_misspelt_requirement_is_a_config_error(folder):
    assert "Did you mean 'paths'?" in folder.run(changed(CLOUDS, requires={"path": []})).only_failure("config::valid")


@pytest.mark.parametrize(
    ("package", "statement", "is_explained"),
    [
        ("absent-package", "import absent_package.ops", True),
        ("absent-toolkit-python", "import abskit2", True),
        ("absent-package", "raise ImportError('this layer needs absent_package')", True),
        ("absent-package", "import misspelt_module", False),
        ("absent-package", "from json import misspelt_name", False),
    ],
)
def test_a_missing_package_explains_only_its_own_imports(folder, package, statement, is_explained):
    (folder.path / "needy.py").write_text(statement)
    outcome = folder.run(changed(CLOUDS, model__kind="needy.Net", requires={"packages": [package]}), "config::valid")
    assert outcome["config::valid"].outcome == ("undecided" if is_explained else "failed")


def test_a_missing_package_does_not_explain_a_misspelt_kind(folder):
    config = changed(CLOUDS, model__kind="misspelt_module.Net", requires={"packages": ["absent-package"]})
    assert "there is no module 'misspelt_module'" in folder.run(config).only_failure("config::valid")
