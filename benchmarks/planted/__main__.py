"""Count the planted bugs that the checks catch, and their false alarms on the correct projects.

The projects and bugs were written without reading the checks. The labels are model-labelled.
A bug is caught if a test of its variant fails; a warning alone is a miss.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import pytest

from benchmarks.planted.variants import HERE, Bug, project_names, read_bugs, write_project, write_variant

REPOSITORY = HERE.parents[1]


class Outcomes:
    """A pytest plugin that sorts failures and warnings by the folder of their config."""

    def __init__(self) -> None:
        self.tested: set[str] = set()
        self.failures: dict[str, list[str]] = defaultdict(list)
        self.warnings: dict[str, list[str]] = defaultdict(list)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        config, _, test = report.nodeid.partition("::")
        folder = Path(config).parent.name
        self.tested.add(folder)
        if report.failed:
            self.failures[folder].append(f"{test}: {first_line(report.longreprtext)}")
        for warning in (getattr(report, "noether", None) or {}).get("warnings", []):
            self.warnings[folder].append(f"{test}: {first_line(warning)}")


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]


def run_checks(projects: list[str], bugs: list[Bug], pytest_args: list[str]) -> Outcomes:
    outcomes, output = Outcomes(), io.StringIO()
    with tempfile.TemporaryDirectory(prefix="planted-") as temporary:
        folder = Path(temporary)
        for project in projects:
            write_project(project, folder / project)
        for bug in bugs:
            write_variant(bug, folder / bug.name)
        settings = folder / "pytest.ini"
        settings.write_text("[pytest]\nnoether_files = config.yaml\n")
        arguments = [temporary, "-c", str(settings), "-p", "no:randomly", "--noether-train-smoke", *pytest_args]
        # The digits configs name their data file from the root of the repository.
        with contextlib.chdir(REPOSITORY), contextlib.redirect_stdout(output):
            status = pytest.main(arguments, plugins=[outcomes])
    untested = {*projects, *(bug.name for bug in bugs)} - outcomes.tested
    if untested or status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        sys.exit(f"{output.getvalue()}\nNo score: pytest ended with status {status}, {len(untested)} configs untested.")
    return outcomes


def show(heading: str, lines: list[str]) -> None:
    print(heading, *lines, sep="\n    ")


def print_score(projects: list[str], bugs: list[Bug], outcomes: Outcomes, verbose: bool) -> None:
    failures, warnings = outcomes.failures, outcomes.warnings
    for bug in bugs:
        if not failures[bug.name]:
            verdict = "ONLY WARNED" if warnings[bug.name] else "MISSED"
            show(f"{verdict} {bug.name} ({bug.project}): {bug.what}", warnings[bug.name])
        elif verbose:
            show(f"CAUGHT {bug.name} ({bug.project}): {bug.what}", failures[bug.name])
    for project in projects:
        if failures[project]:
            show(f"FALSE ALARM {project}", failures[project])
        if warnings[project]:
            show(f"WARNING ON CORRECT {project}", warnings[project])

    caught = [len(failures[bug.name]) for bug in bugs if failures[bug.name]]
    only_warned = sum(bool(warnings[bug.name]) and not failures[bug.name] for bug in bugs)
    false_alarms = sum(bool(failures[project]) for project in projects)
    per_bug = f"{sum(caught) / len(caught):.2f}" if caught else "no"
    print(
        f"caught {len(caught)}/{len(bugs)} ({only_warned} more only warned about), "
        f"false alarms in {false_alarms}/{len(projects)} projects, {per_bug} failures per caught bug"
    )


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.planted", description=__doc__, epilog="Arguments after -- go to pytest."
    )
    parser.add_argument("names", nargs="*", help="bugs, or projects with all their bugs (default: everything)")
    parser.add_argument("--unchanged", action="store_true", help="run only the correct projects")
    parser.add_argument("--verbose", action="store_true", help="also list the failures of each caught bug")
    split = argv.index("--") if "--" in argv else len(argv)
    options = parser.parse_args(argv[:split])

    bugs, projects = read_bugs(), project_names()
    if names := set(options.names):
        if unknown := names - {*projects, *(bug.name for bug in bugs)}:
            parser.error(f"no such bug or project: {', '.join(sorted(unknown))}")
        bugs = [bug for bug in bugs if names & {bug.name, bug.project}]
        # A variant's project runs too, since a false alarm there would pass for a catch.
        projects = [name for name in projects if name in names | {bug.project for bug in bugs}]
    if options.unchanged:
        bugs = []
    print_score(projects, bugs, run_checks(projects, bugs, argv[split + 1 :]), options.verbose)


if __name__ == "__main__":
    main(sys.argv[1:])
