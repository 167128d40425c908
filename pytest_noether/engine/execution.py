"""Call a check under every guard, and sort what it returns or raises into an outcome."""

import bdb
import contextlib
import os
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from noether_base.building.components import providing
from noether_base.building.step import NoLossError
from noether_base.config.document import Document
from noether_base.config.folders import folder_with_missing_file, working_folder
from noether_base.config.scope import ImportScope
from noether_base.data_errors import NoSuchSplitError
from noether_base.diagnosis import diagnose, showing_paths_as_now
from noether_base.errors import ConfigError, NoetherWarning
from noether_base.ownership import is_installed
from noether_base.redaction import redacted
from noether_base.seeding import derive_seed, seeded
from pytest_noether.contracts.stand_in import NeedsRealData
from pytest_noether.devices.asserts import has_ended
from pytest_noether.devices.switch import importing_for, using
from pytest_noether.engine.causes import internal_error, is_internal
from pytest_noether.engine.findings import Drift, NotApplicable, Undecided, Violation, finding_in, going_on_after
from pytest_noether.engine.guards import guarded
from pytest_noether.engine.isolation import ProcessState, lacks_process_group, share_threads, start_process_group
from pytest_noether.engine.needs import ATTEMPTS
from pytest_noether.engine.outline import Subject
from pytest_noether.engine.plan import Need, Test
from pytest_noether.engine.verdicts import Verdict
from pytest_noether.lab import Lab
from pytest_noether.recording.ops import uncompiled

_ended_in: dict[object, str] = {}
"""The test in which a device stopped working."""


def failure(test: Test, error: BaseException, document: Document | None) -> Verdict:
    diagnosis = diagnose(error, document, test.subject.at)
    findings = () if isinstance(error, Drift | ConfigError) else _names(error) or (finding_in(diagnosis.summary),)
    return Verdict("failed", error=error, diagnosis=diagnosis, findings=findings)


def _names(error: object) -> tuple[str, ...]:
    return tuple(map(redacted, getattr(error, "names", ()))) if isinstance(error, Violation | NoetherWarning) else ()


class Executor:
    def __init__(self, lab: Lab, scope: ImportScope) -> None:
        self.lab, self._scope = lab, scope
        self._process_state, self._cleanup = ProcessState(), contextlib.ExitStack()
        self._attempts: dict[Need, Verdict] = {}
        self._stages: dict[str, Verdict] = {}
        self._foreign_warnings: set[str] = set()
        self._has_searched = lab.outline.is_script  # a script has a working directory of its own
        self._folder: Path | None = None if self._has_searched else working_folder(lab.document)
        if not lab.outline.is_script:  # whose process has taken its share
            with self._process_state:
                share_threads(lab.settings.workers)

    def close(self) -> None:
        self._cleanup.close()
        self._attempts.clear()
        self.lab.close()

    def run(self, test: Test, is_exempt: Callable[[str], bool]) -> Verdict:
        """The check's own result with its warnings."""
        with warnings.catch_warnings(record=True) as caught, going_on_after(is_exempt) as passed_over:
            warnings.simplefilter("always", NoetherWarning)
            result = self._call(test, test.id, test.check.function, *([test.subject] if test.check.per else []))
        if passed_over:
            # Any other exception may follow from going on.
            result = result if isinstance(result.error, Violation) else failure(test, passed_over[0], self.lab.document)
            names = (name for each in passed_over for name in _names(each))
            result = replace(result, findings=tuple(dict.fromkeys([*names, *result.findings])))
        ours = {str(each.message): _names(each.message) for each in caught if issubclass(each.category, NoetherWarning)}
        self._show([each for each in caught if str(each.message) not in ours])
        return replace(result, warnings=tuple(ours), warned_of=ours, figures=self.lab.take_figures())

    def _show(self, caught: list[warnings.WarningMessage]) -> None:
        """Pass on, once for a config, those that point at the project's code. The rest are a library's own affair."""
        for each in caught:
            is_relevant = issubclass(each.category, NoetherWarning) or not is_installed(each.filename)
            if is_relevant and str(each.message) not in self._foreign_warnings:
                self._foreign_warnings.add(str(each.message))
                warnings.showwarning(each.message, each.category, each.filename, each.lineno)

    def attempt(self, need: Need, test: Test) -> Verdict:
        """The result of trying to have a need, which is tried once. A failure points to the key of this test."""
        if need not in self._attempts:
            with warnings.catch_warnings(record=True) as caught:
                self._attempts[need] = replace(self._call(test, need.name, ATTEMPTS[need.name], need.subject), saw=None)
            self._show(caught)
        attempt = self._attempts[need]
        return failure(test, attempt.error, self.lab.document) if attempt.error and attempt.diagnosis else attempt

    def absence_of(self, test: Test) -> Verdict | None:
        """The result of a test whose stage the script has nothing for."""
        if (stage := test.check.stage) not in self._stages:
            self._stages[stage] = self._call(test, stage, lambda lab: lab.project.require_stage(stage))
        return None if self._stages[stage].outcome == "passed" else self._stages[stage]

    def is_shared(self, error: BaseException) -> bool:
        """Whether a cached step raised it, and will raise it again for every test that asks."""
        return any(error is attempt.error for attempt in self._attempts.values()) or self.lab.builds.remembers(error)

    def _enter_folder(self) -> None:
        """Once entered, it is a part of the config's process state, which its code may change again."""
        folder, self._folder = self._folder, None
        if folder is not None:
            os.chdir(folder)

    def _call(self, test: Test, name: str, function: Callable[..., Any], *subject: Subject) -> Verdict:
        """If a kernel of the project's own ends CUDA, that is one failure, and no fault of what comes after it."""
        device = self.lab.device
        if device in _ended_in:
            return Verdict("undecided", reason=f"needs {device}, which ended in {_ended_in[device]}", unavailable=True)
        verdict = self._try(test, name, function, *subject)
        if device.type != "cuda" or not has_ended(device):
            return verdict
        _ended_in[device] = f"{self.lab.document.path or ''}::{test.id}".rpartition(os.sep)[2]
        found = [verdict.diagnosis.summary if verdict.diagnosis else verdict.reason]
        hint = "Look for an index or a label out of range. CUDA_LAUNCH_BLOCKING=1, or a run on the CPU, shows the line."
        error = Violation("a kernel has failed, which ends CUDA for the process", found=filter(None, found), hint=hint)
        return replace(failure(test, error, self.lab.document), findings=())

    def _try(
        self, test: Test, name: str, function: Callable[..., Any], *subject: Subject, has_group: bool = False
    ) -> Verdict:
        """It is tried again if the code has only lacked a process group, or the folder with its files."""
        lab = self.lab
        try:
            with (
                showing_paths_as_now(),
                importing_for(lab.device),
                self._scope,
                lab.sandbox.containing(),
                lab.reductions.applied(),
                self._process_state,
                using(lab.device),
                seeded(derive_seed(lab.seed, name)),
                uncompiled(),
                guarded(lab.settings.timeout),
            ):
                try:
                    self._enter_folder()
                    with providing(lab.builds.components()):
                        return Verdict("passed", saw=function(lab, *subject))
                except Exception as error:
                    # The search is from the config's working directory, so it is made before that is left.
                    self._folder = None if self._has_searched else folder_with_missing_file(lab.document, error)
                    raise
                finally:
                    lab.put_back()
        except BaseException as error:
            if lacks_process_group(error) and not has_group:
                self._cleanup.callback(start_process_group(lab.device.type))
                lab.start_over()
                return self._try(test, name, function, *subject, has_group=True)
            if self._folder is not None and isinstance(error, Exception):
                self._has_searched = True
                lab.start_over()
                return self._try(test, name, function, *subject, has_group=has_group)
            if _ends_the_run(error):
                raise
            return _stated_outcome(error) or self._excuse(error) or failure(test, error, lab.document)

    def _excuse(self, error: BaseException) -> Verdict | None:
        """The outcome for an exception that is no fault of the project's code."""
        if isinstance(error, NoLossError) and self.lab.document.values.get("trainer") is None:
            return Verdict("undecided", reason=str(error), unavailable=True, error=error)
        if isinstance(error, NoSuchSplitError):
            return Verdict("n/a", reason=str(error), unavailable=True)
        if unmet := self.lab.unmet_requirement_behind(error):
            return Verdict("undecided", reason=unmet, unavailable=True, unmet=True)
        if self.lab.reductions.explain(error):
            return Verdict("undecided", reason=f"may need a layer that was left out: {error!r}", unavailable=True)
        if obstacle := self.lab.sandbox.obstacle_behind(error):
            return Verdict("undecided", reason=obstacle, unavailable=True)
        return Verdict("undecided", reason=internal_error(error)) if is_internal(error) else None


def _pytest_outcome(error: BaseException) -> str | None:
    """The name of what `pytest.skip` and its like raise. It must not reach a test that only asked about this one."""
    is_outcome = any(base.__name__ == "OutcomeException" for base in type(error).__mro__)
    return type(error).__name__ if is_outcome else None


def _ends_the_run(error: BaseException) -> bool:
    """As Ctrl-C, `pytest.exit` and quitting the debugger do."""
    if not isinstance(error, Exception):
        return _pytest_outcome(error) is None
    return isinstance(error, bdb.BdbQuit) or type(error).__module__ == "_pytest.outcomes"


def _stated_outcome(error: BaseException) -> Verdict | None:
    if isinstance(error, NeedsRealData):
        return Verdict("undecided", reason=str(error), unavailable=True, unmet=True)
    if isinstance(error, NotApplicable):
        return Verdict("n/a", reason=str(error))
    if isinstance(error, Undecided) or _pytest_outcome(error) == "Skipped":
        return Verdict("undecided", reason=str(error))
    return Verdict("xfailed", reason=str(error)) if _pytest_outcome(error) == "XFailed" else None
