"""A config as a pytest module: a generated class per stage, and a real parametrized test function per check."""

import contextlib
import shlex
import warnings
from collections.abc import Callable, Generator
from functools import cached_property
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from noether.config.document import Document
from noether.diagnosis import short_path
from noether.errors import ConfigError, Location, NoetherError, NoetherWarning
from noether.startup import quick_imports, refuse_second_noether
from pytest_noether import project
from pytest_noether.exemptions import check_project_exemptions
from pytest_noether.internals import GeneratedModule
from pytest_noether.outline import Outline
from pytest_noether.plan import Plan, Test
from pytest_noether.registry import checks_in
from pytest_noether.verdicts import Verdict

if TYPE_CHECKING:
    from pytest_noether.runner import Runner

_TEST = pytest.StashKey[Test]()
_VERDICT = pytest.StashKey[Verdict]()


def collect_config(path: Path, parent: pytest.Collector) -> pytest.Collector:
    if not parent.config.pluginmanager.has_plugin("noether-items"):
        parent.config.pluginmanager.register(_ItemHooks(), "noether-items")
    return ConfigFile.from_parent(parent, path=path)


class ConfigFile(GeneratedModule):
    """Holds what is built for its tests from the first of them to the last, and no longer."""

    runner: "Runner"

    @cached_property
    def loaded(self) -> Document | ConfigError:
        try:
            return project.load_config(self.config, self.path)
        except ConfigError as error:  # reported by config::valid, since raising here would stop the whole run
            return error

    @cached_property
    def plan(self) -> Plan:
        with quick_imports():
            from pytest_noether.checks import BUILT_IN

        checks = checks_in([*BUILT_IN, *project.plugins_for(self.config, self.path)])
        values = self.loaded.values if isinstance(self.loaded, Document) else {}
        return Plan(Outline(values, project.scope_of(self.config, self.path).roots), checks)

    def generate(self) -> ModuleType:
        module = ModuleType(self.nodeid)
        module.__file__ = str(self.path)
        grouped: dict[str, dict[str, list[Test]]] = {}
        for test in self.plan.tests:
            if test.check.stage != "smoke" or project.settings_of(self.config).train_smoke:
                grouped.setdefault(test.check.stage, {}).setdefault(test.check.name, []).append(test)
        for stage, checks in grouped.items():
            marks = [pytest.mark.noether, getattr(pytest.mark, f"noether_{stage}")]
            functions = {name: _test_function(tests) for name, tests in checks.items()}
            setattr(module, stage, type(stage, (), {"__test__": True, "pytestmark": marks, **functions}))
        return module

    def setup(self) -> None:
        from pytest_noether.runner import Runner

        items = self.session.stash[_ItemHooks.SELECTED][self]
        scope, settings = project.scope_of(self.config, self.path), project.settings_of(self.config)
        self._open = contextlib.ExitStack()
        self._open.enter_context(project.containers_of(self.config, self.path))
        self.runner = Runner(self.loaded, self.plan, settings, scope, selected={item.stash[_TEST] for item in items})
        self._open.callback(self.runner.close)

    def teardown(self) -> None:
        self._open.close()

    def locate(self, test: Test) -> Location:
        place = self.loaded.locate(test.subject.at) if isinstance(self.loaded, Document) else self.loaded.location
        return place or Location(self.path)


def _test_function(tests: list[Test]) -> Callable[..., None]:
    def whole(self: Any, request: pytest.FixtureRequest) -> None:
        _run(request.node)

    def each(self: Any, request: pytest.FixtureRequest, noether_subject: int) -> None:
        _run(request.node)

    function: Any = each if tests[0].subject.name else whole
    function.__test__, function.__doc__, function.noether_tests = True, tests[0].check.function.__doc__, tests
    if function is whole:
        return whole
    ids = [test.subject.name for test in tests]
    return pytest.mark.parametrize("noether_subject", range(len(tests)), ids=ids)(each)


def _file_of(item: pytest.Item) -> ConfigFile:
    file = item.getparent(ConfigFile)
    assert file is not None
    return file


def _run(item: pytest.Item) -> None:
    __tracebackhide__ = True
    file, test = _file_of(item), item.stash[_TEST]
    verdict = item.stash[_VERDICT] = file.runner.verdict(test)
    place = file.locate(test)
    for doubt in verdict.warnings:
        warnings.warn_explicit(doubt, NoetherWarning, str(place.file), place.line or 1)
    if verdict.saw:
        item.add_report_section("call", "noether", verdict.saw)
    if verdict.outcome == "skipped":
        pytest.skip(verdict.reason)
    if verdict.outcome == "xfailed":
        pytest.xfail(verdict.reason)
    if verdict.error is not None:
        raise verdict.error  # the original, so that --pdb opens in the user's frame


class _ItemHooks:
    SELECTED = pytest.StashKey[dict[ConfigFile, list[pytest.Item]]]()

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        file = item.getparent(ConfigFile)
        if file is None or not isinstance(item, pytest.Function):
            return
        position = item.callspec.params.get("noether_subject", 0) if hasattr(item, "callspec") else 0
        test = item.stash[_TEST] = item.function.noether_tests[position]
        place = file.locate(test)
        line = place.line - 1 if place.line and place.file == file.path else 0
        usual_failure = item.repr_failure

        def failure(excinfo: pytest.ExceptionInfo[BaseException]) -> Any:
            verdict = item.stash.get(_VERDICT, None)
            if verdict is None or verdict.diagnosis is None or item.config.getoption("fulltrace"):
                return usual_failure(excinfo)
            flags = project.settings_of(item.config).rerun_flags(test.check.stage)
            node = f"{short_path(file.path)}::{item.nodeid.partition('::')[2]}"
            return f"{verdict.diagnosis.render()}\nRerun: {shlex.join(['pytest', node, *flags])}"

        vars(item).update(reportinfo=lambda: (file.path, line, f"{file.path.name}::{test.id}"), repr_failure=failure)

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        selected = session.stash[self.SELECTED] = {}
        for item in session.items:
            if _TEST in item.stash:
                selected.setdefault(_file_of(item), []).append(item)
        if selected:
            checks = [check for file in selected for check in file.plan.checks]
            try:
                refuse_second_noether()
                check_project_exemptions(project.settings_of(session.config), checks)
            except NoetherError as error:
                raise pytest.UsageError(f"{error.message}. {error.hint or ''}".strip()) from None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _TEST not in item.stash or (report.when != "call" and report.passed):
            return report
        file, test = _file_of(item), item.stash[_TEST]
        verdict = item.stash.get(_VERDICT, None) or Verdict(report.outcome)
        place = (verdict.diagnosis and verdict.diagnosis.location) or file.locate(test)
        if report.skipped and isinstance(report.longrepr, tuple):
            report.longrepr = (str(file.path), place.line or 1, report.longrepr[2])
        vars(report)["noether"] = verdict.as_record(test, place)
        if _VERDICT in item.stash:
            del item.stash[_VERDICT]
        return report

    def pytest_enter_pdb(self) -> None:
        from pytest_noether.guards import cancel_timer

        cancel_timer()
