"""A config as a pytest module: a generated class per stage, and a real parametrized test function per check."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Collection
from functools import cached_property, partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import pytest

from noether_base.config.document import Document
from noether_base.diagnosis import diagnose
from noether_base.errors import ConfigError, Location, NoetherWarning
from noether_base.ownership import owning
from noether_base.redaction import redacted, redacting
from noether_base.startup import quick_imports, yielding_threads
from pytest_noether.engine.outline import Outline
from pytest_noether.engine.plan import Plan, Test
from pytest_noether.engine.registry import checks_in
from pytest_noether.engine.verdicts import Verdict
from pytest_noether.plugin import opening
from pytest_noether.plugin.garbage import Housekeeper
from pytest_noether.plugin.internals import GeneratedModule
from pytest_noether.plugin.options import script_file
from pytest_noether.plugin.reports.record import STAND_IN_NOTE
from pytest_noether.plugin.reports.redactor import printable

if TYPE_CHECKING:
    from pytest_noether.engine.forks import Forks
    from pytest_noether.engine.runner import Runner
    from pytest_noether.engine.script_runner import ScriptRunner

TEST = pytest.StashKey[Test]()
VERDICT = pytest.StashKey[Verdict]()


def _built_in() -> tuple[ModuleType, ...]:
    with quick_imports(), yielding_threads():
        from pytest_noether.checks import BUILT_IN
    return BUILT_IN


class ConfigFile(GeneratedModule):
    """Holds what is built for its tests from the first of them to the last, and no longer."""

    selected: set[Test]
    """The tests that this run includes."""
    runner: "Runner | ScriptRunner | None" = None
    forks: "Forks | None" = None
    """What runs its script, if it has one."""
    script_files: Collection[str] = ()

    @cached_property
    def loaded(self) -> Document | ConfigError:
        try:
            return opening.load_config(self.config, self.path)
        except ConfigError as error:  # reported by config::valid, since raising here would stop the whole run
            return error

    @cached_property
    def plan(self) -> Plan:
        checks = checks_in([*_built_in(), *opening.plugins_for(self.config, self.path)])
        values = self.loaded.values if isinstance(self.loaded, Document) else {}
        path = None if self.path == script_file(self.config) else self.path
        return Plan(Outline(values, path, opening.settings_of(self.config)), checks)

    def generate(self) -> ModuleType:
        try:
            return self._module()
        except Exception as error:  # the only code of the user's that runs here is a hook or a check's `per` and `when`
            self.loaded = self._blame_extension(error)
            self.plan = Plan(Outline({}), checks_in(_built_in()))
            self.plan.tests[1:] = []  # all but config::valid
            return self._module()

    def _blame_extension(self, error: Exception) -> ConfigError:
        message = f"a hook or check of a conftest.py or plugin is broken: {diagnose(error).summary}"
        blamed = ConfigError(message, location=Location(self.path))
        blamed.__cause__ = error
        return blamed

    def _module(self) -> ModuleType:
        module = ModuleType(self.nodeid)
        module.__file__ = str(self.path)
        grouped: dict[str, dict[str, list[Test]]] = {}
        for test in self.plan.tests:
            self.locate(test)  # a malformed subject fails here, where it is caught
        for test in self.plan.to_run(opening.settings_of(self.config)):
            grouped.setdefault(test.check.stage, {}).setdefault(test.check.name, []).append(test)
        for stage, checks in grouped.items():
            marks = [pytest.mark.noether, getattr(pytest.mark, f"noether_{stage}")]
            functions = {name: _test_function(tests, self._id_of) for name, tests in checks.items()}
            members = {"__test__": True, "__module__": module.__name__, "pytestmark": marks, **functions}
            setattr(module, stage, type(stage, (), members))
        return module

    def _id_of(self, test: Test) -> str:
        """The subject's part of a node id. A name that the config spells out stays, whatever the environment holds."""
        name, hidden = test.subject.name, redacted(test.subject.name)
        files = self.loaded.files if isinstance(self.loaded, Document) else ()
        return name if hidden == name or any(name.encode() in file.read_bytes() for file in files) else hidden

    def setup(self) -> None:
        self._open = contextlib.ExitStack()

    def teardown(self) -> None:
        self.runner = None
        self._open.close()

    def verdict(self, test: Test) -> Verdict:
        housekeeper = opening.housekeeper_of(self.config)
        if self.runner is None:
            self.runner = self._start_runner(housekeeper)
        with housekeeper.freezing_imports():
            return self.runner.verdict(test)

    def _start_runner(self, housekeeper: Housekeeper) -> "Runner | ScriptRunner":
        """Not in `setup`: until a test is called, pytest holds the traceback of the last failure, with all it built."""
        housekeeper.before_config()
        loaded = self.loaded
        try:
            self._open.enter_context(opening.containers_of(self.config, self.path))
        except Exception as error:
            loaded = self._blame_extension(error)
        if not (isinstance(loaded, Document) and self.plan.outline.is_script):
            return self._open.enter_context(contextlib.closing(self._open_runner(loaded)))
        from pytest_noether.engine.script_runner import ScriptRunner

        settings, roots = opening.settings_of(self.config), opening.script_roots(self.config, self.path)
        runner = ScriptRunner(loaded, settings, roots, partial(self._open_runner, loaded), self.forks, self.path)
        self.script_files = runner.files
        return self._open.enter_context(contextlib.closing(runner))

    def _open_runner(self, loaded: Document | ConfigError, script: Any = None) -> "Runner":
        from pytest_noether.engine.runner import Runner

        scope, settings = opening.scope_of(self.config, self.path), opening.settings_of(self.config)
        return Runner(loaded, self.plan, settings, scope, self.selected, script)

    def host_script(self, connection: Connection, folder: Path, request: Any) -> None:
        """In the script's own process."""
        from pytest_noether.engine.isolation import share_threads
        from pytest_noether.engine.script_host import host

        share_threads(opening.settings_of(self.config).workers)
        assert isinstance(self.loaded, Document)
        # pytest's importer takes a file that is named on its command line for a test module, and cannot run one.
        sys.meta_path[:] = [each for each in sys.meta_path if not type(each).__module__.startswith("_pytest.")]
        with opening.containers_of(self.config, self.path), owning(self.loaded.values):
            host(partial(self._open_runner, self.loaded), connection, folder, request)

    def locate(self, test: Test) -> Location:
        place = self.loaded.locate(test.subject.at) if isinstance(self.loaded, Document) else self.loaded.location
        return place or Location(self.path)


def _test_function(tests: list[Test], id_of: Callable[[Test], str]) -> Callable[..., None]:
    def whole(self: Any, request: pytest.FixtureRequest) -> None:
        _run(request.node)

    def each(self: Any, request: pytest.FixtureRequest, noether_subject: int) -> None:
        _run(request.node)

    function: Callable[..., None] = each if tests[0].subject.name else whole
    function.__doc__ = tests[0].check.function.__doc__
    vars(function).update(__test__=True, noether_tests=tests)
    if function is each:
        pytest.mark.parametrize("noether_subject", range(len(tests)), ids=list(map(id_of, tests)))(each)
    return function


def file_of(item: pytest.Item) -> ConfigFile:
    file = item.getparent(ConfigFile)
    assert file is not None
    return file


def observation(verdict: Verdict) -> str:
    """What a check says that it looked at."""
    if verdict.saw is None:
        return ""
    return printable(f"{verdict.saw} ({STAND_IN_NOTE})" if verdict.stand_in else verdict.saw)


def _run(item: pytest.Item) -> None:
    __tracebackhide__ = True
    file, test = file_of(item), item.stash[TEST]
    with redacting():  # for -s and live logs, which no report holds
        verdict = item.stash[VERDICT] = file.verdict(test)
    place = file.locate(test)
    for doubt in verdict.warnings:
        warnings.warn_explicit(printable(doubt), NoetherWarning, str(place.file), place.line or 1)
    item.add_report_section("call", "noether", observation(verdict))
    if verdict.outcome == "n/a":
        pytest.skip(printable(f"n/a: {verdict.reason}"))
    if verdict.outcome == "undecided":
        pytest.skip(printable(verdict.reason))
    if verdict.outcome == "xfailed":
        pytest.xfail(printable(verdict.reason))
    if verdict.error is not None:
        raise verdict.error  # the original, so that --pdb opens in the user's frame
