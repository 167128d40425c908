"""The end of a run: what the checks saw, what could not run, and a table of configs by stages."""

from collections.abc import Iterable
from typing import Any

import pytest

from pytest_noether.stages import STAGES

Record = dict[str, Any]
_COLOURS = {"FAIL": "red", "warn": "yellow", "skip": "yellow", "xfail": "yellow", "ok": "green"}


def status_of(records: Iterable[Record]) -> str:
    """One word for a stage: its worst news."""
    seen = {"warned" if r["warnings"] and r["outcome"] == "passed" else r["outcome"] for r in records}
    words = {"failed": "FAIL", "warned": "warn", "xfailed": "xfail", "passed": "ok", "skipped": "skip"}
    return next((word for outcome, word in words.items() if outcome in seen), "-")


class TerminalReport:
    def __init__(self) -> None:
        self.records: dict[str, list[Record]] = {}
        """By config, in the order of arrival."""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if record := getattr(report, "noether", None):
            outcome = "failed" if report.failed else record["outcome"]
            self.records.setdefault(report.nodeid.partition("::")[0], []).append({**record, "outcome": outcome})

    @property
    def nothing_ran(self) -> bool:
        later = [record for records in self.records.values() for record in records if record["stage"] != "config"]
        return bool(later) and all(record["outcome"] == "skipped" for record in later)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if session.exitstatus == pytest.ExitCode.OK and self.nothing_ran and not hasattr(session.config, "workerinput"):
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any, config: pytest.Config) -> None:
        if not self.records:
            return
        if config.getoption("verbose") > 0:
            self._write_observations(terminalreporter)
        terminalreporter.section("noether")
        self._write_table(terminalreporter)
        for name, records in sorted(self.records.items()):
            for reason in dict.fromkeys(record["reason"] for record in records if record["unmet"]):
                terminalreporter.line(f"{name}: skipped what {reason}", yellow=True)
        if self.nothing_ran and all(status_of(records) != "FAIL" for records in self.records.values()):
            terminalreporter.line("No check beyond `config` ran, so this run is not a pass.", red=True)

    def _write_observations(self, terminal: Any) -> None:
        terminal.section("what the checks saw")
        for name, records in sorted(self.records.items()):
            terminal.line(name, bold=True)
            for record in records:
                if record["saw"]:
                    terminal.line(f"  {record['id']}: {record['saw']}")

    def _write_table(self, terminal: Any) -> None:
        present = {record["stage"] for records in self.records.values() for record in records}
        stages = [stage for stage in STAGES if stage in present]
        short = [name.rpartition("/")[2].rpartition(".")[0].removesuffix("_development") for name in self.records]
        labels = dict(zip(self.records, short if len(set(short)) == len(short) else self.records, strict=True))
        width = max(map(len, labels.values()))
        terminal.line(" ".join([" " * width, *(stage.ljust(5) for stage in stages)]))
        for name, records in sorted(self.records.items()):
            terminal.write(labels[name].ljust(width))
            for stage in stages:
                word = status_of(record for record in records if record["stage"] == stage)
                terminal.write(f" {word.ljust(max(len(stage), 5))}", **{_COLOURS.get(word, "light"): True})
            terminal.line("")
