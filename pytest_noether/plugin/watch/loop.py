"""The process behind `--noether-watch`: wait for a save, work out which suites it affects, and run those."""

import contextlib
import gc
import glob
import importlib.util
import os
import signal
import tempfile
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import watchfiles

from noether_base import SIDE_FILES
from noether_base.diagnosis import short_path
from pytest_noether.plugin.watch.process import Rounds
from pytest_noether.plugin.watch.round import Journal

_SOURCES = (".py", ".yaml", ".yml")
_QUIET_MS = 10
"""A save is over when no file has changed for this long."""
_TICK_MS = 50


class Dependencies:
    """What the rounds so far have shown."""

    def __init__(self, targets: list[Path], ini: Path | None) -> None:
        self._targets, self._ini = targets, ini and ini.resolve()
        self._patterns: list[str] = []
        self._inputs: dict[str, set[Path]] = {}
        self._failing: set[str] = set()
        self._unfinished: set[str] = set()
        self._knows_all = False

    @property
    def files(self) -> set[Path]:
        return {file for files in self._inputs.values() for file in files}

    def learn(self, only: list[str] | None, journal: Journal) -> None:
        self._patterns = journal.patterns or self._patterns
        if only is None:
            self._knows_all = journal.suites is not None
        for suite in (only or []) if journal.suites is None else journal.suites:
            files = {Path(file) for file in journal.inputs.get(suite, [os.path.realpath(suite)])}
            has_passed = suite in journal.inputs and suite not in journal.failed
            # A failure may have come before some of its imports.
            self._inputs[suite] = files if has_passed else files | self._inputs.get(suite, set())
            (self._failing.discard if has_passed else self._failing.add)(suite)
            (self._unfinished.discard if suite in journal.inputs else self._unfinished.add)(suite)

    def affected_by(self, saved: set[Path]) -> list[str] | None:
        """The suites to run, or `None` for all."""
        real = {path.resolve() for path in saved}
        sources = {path for path in saved if path.suffix in _SOURCES and not path.name.endswith(SIDE_FILES)}
        if self._ini in real or (sources and not self._knows_all):
            return None
        suites = {suite for suite, files in self._inputs.items() if files & real}
        if sources:
            suites |= self._unfinished
        known = self.files
        for path in (path for path in sources if path.resolve() not in known):
            if path.name == "conftest.py":
                suites |= {suite for suite in self._inputs if Path(suite).is_relative_to(path.parent)}
            elif any(map(path.match, self._patterns)) and any(map(path.is_relative_to, self._targets)):
                suites.add(str(path))
            elif path.exists():
                suites |= self._failing  # it may be the module or group file that one of them lacks
        return sorted(suite for suite in suites if Path(suite).exists())


class Saves:
    """Folders are watched one by one, so that an environment or a rootdir full of data costs nothing."""

    def __init__(self) -> None:
        self._folders: set[Path] = set()
        self._events: Iterator[set[tuple[watchfiles.Change, str]]] = iter(())
        self._early: set[Path] = set()

    def include(self, folders: Iterable[Path]) -> None:
        wanted = {folder for folder in {*self._folders, *folders} if folder.is_dir()}
        if wanted == self._folders:
            return
        earlier, self._folders = self._events, wanted
        self._events = watchfiles.watch(
            *wanted,
            watch_filter=None,
            recursive=False,
            step=_QUIET_MS,
            debounce=500,
            rust_timeout=_TICK_MS,
            yield_on_timeout=True,
            ignore_permission_denied=True,
        )
        # A watch begins with its first step. The earlier one is read after that, so no save falls between the two.
        self._early |= {Path(path) for _, path in next(self._events) | next(earlier, set())}

    def take(self) -> set[Path]:
        """The files that have changed. If there are none, this waits a moment for some."""
        paths, self._early = self._early or {Path(path) for _, path in next(self._events)}, set()
        new = [folder for path in paths if _is_project_folder(path) for folder in _folders_in(path)]
        self._folders -= paths  # a folder that was removed and made again has lost its watch
        self.include(new)
        return paths | {file for folder in new for suffix in _SOURCES for file in folder.glob(f"*{suffix}")}


def _is_project_folder(path: Path) -> bool:
    is_generated = path.name.startswith(".") or path.name in ("__pycache__", "node_modules")
    return not is_generated and os.path.isdir(path) and not os.path.exists(path / "pyvenv.cfg")  # noqa: PTH110, PTH112


def _folders_in(root: Path) -> Iterator[Path]:
    for folder, subfolders, _ in os.walk(root):
        subfolders[:] = [name for name in subfolders if _is_project_folder(Path(folder, name))]
        yield Path(folder)


def _drop_bytecode(source: Path) -> None:
    """Python and pytest trust it by size and by whole seconds, so it can hide the second of two quick saves."""
    folder = Path(importlib.util.cache_from_source(str(source))).parent
    for cached in folder.glob(f"{glob.escape(source.stem)}.*.pyc"):
        with contextlib.suppress(OSError):
            cached.unlink()


def _run(rounds: Rounds, dependencies: Dependencies, only: list[str] | None) -> None:
    journal, status = rounds.run(only)
    dependencies.learn(only, journal)
    rounds.warm_up(journal.libraries)
    if not journal.is_complete:
        how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        where = f" in {short_path(journal.running)}" if journal.running else ""
        print(f"\nFAILED: the round crashed{where} ({how})", flush=True)
        if rest := [each for each in journal.suites or () if each not in journal.inputs and each != journal.running]:
            _run(rounds, dependencies, rest)


def _watch(project: dict[str, Any], scratch: Path) -> None:
    parent = os.getppid()
    targets = [Path(os.path.normpath(target)) for target in project["targets"]]
    dependencies, saves = Dependencies(targets, project["ini"] and Path(project["ini"])), Saves()
    roots = {target if target.is_dir() else target.parent for target in targets}
    saves.include([Path(project["rootdir"]), Path.cwd(), *(folder for root in roots for folder in _folders_in(root))])
    rounds = Rounds(project["arguments"], scratch)
    only: list[str] | None = None
    while os.getppid() == parent:
        if only != []:
            _run(rounds, dependencies, only)
            saves.include(file.parent for file in dependencies.files)
            print("\nWaiting for a file to be saved. Ctrl-C ends the watch.", flush=True)
        saved = saves.take()
        for path in saved:
            if path.suffix == ".py":
                _drop_bytecode(path)
        only = dependencies.affected_by(saved) if saved else []


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Once only: Ctrl-C reaches this process from the terminal, and again from its parent."""
    callbacks = [getattr(each, "__code__", None) for each in gc.callbacks]
    if frame and (frame.f_code in callbacks or frame.f_code.co_name == "__del__"):
        threading.Timer(0.01, os.kill, (os.getpid(), number)).start()  # there, Python would print it and go on
        return
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, lambda *_: None)
    raise KeyboardInterrupt


def main(project: dict[str, Any]) -> None:
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, _interrupt)
    with contextlib.suppress(KeyboardInterrupt), tempfile.TemporaryDirectory(prefix="noether-") as scratch:
        _watch(project, Path(scratch))
