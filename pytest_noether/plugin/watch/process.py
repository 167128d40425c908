"""Run each round in a process of its own: forked from this warm one where that is safe, and else a fresh one."""

import contextlib
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NoReturn

from noether_base.ownership import user_module_files
from noether_base.startup import quick_imports, yielding_threads
from pytest_noether.plugin.watch import round as watch_round
from pytest_noether.plugin.watch.round import Journal
from pytest_noether.plugin.watch.start import command_for

_ALWAYS_NEEDED = ("torch", "torch._dynamo", "pytest_noether.checks", "pytest_noether.engine.script_runner")
"""Optimizers import the second, which a round does not get to see if it is a script that makes them."""
_SECONDS_TO_END = 3


class Rounds:
    def __init__(self, arguments: Sequence[str], folder: Path) -> None:
        self._arguments, self._journal = arguments, folder / "journal.json"
        self._tried: set[str] = set()
        self._threads = 0
        self.can_fork = sys.platform == "linux"  # macOS's system libraries do not survive a fork
        self.warm_up(_ALWAYS_NEEDED)

    def warm_up(self, libraries: Iterable[str]) -> None:
        """Import them here, for all later rounds."""
        names = [name for name in libraries if name not in self._tried]
        if not names or not self.can_fork:
            return
        self._tried.update(names)
        before = user_module_files()
        with quick_imports(), yielding_threads(), warnings.catch_warnings(action="ignore"):
            import torch

            # Should a library run an op on import: once OpenMP has started its threads here, it hangs in every child.
            self._threads = self._threads or torch.get_num_threads()
            torch.set_num_threads(1)
            for name in names:
                with contextlib.suppress(Exception, SystemExit):  # the round that needs it will say why
                    importlib.import_module(name)
        has_user_code = user_module_files() != before
        self.can_fork = threading.active_count() == 1 and not torch.cuda.is_initialized() and not has_user_code

    def run(self, only: Sequence[str] | None) -> tuple[Journal, int]:
        """What a round over these suites noted, and how its process ended."""
        request = {"arguments": self._arguments, "only": only, "journal": str(self._journal)}
        self._journal.write_text("{}", encoding="utf-8")
        status = self._fork(request) if self.can_fork else subprocess.call(command_for(watch_round.__name__, request))
        return Journal(**json.loads(self._journal.read_text(encoding="utf-8"))), status

    def _fork(self, request: dict[str, Any]) -> int:
        sys.stdout.flush()
        child = os.fork()
        if not child:
            self._be_child(request)
        try:
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        except KeyboardInterrupt:
            _end(child)
            raise

    def _be_child(self, request: dict[str, Any]) -> NoReturn:
        status = 1
        try:
            import torch

            signal.signal(signal.SIGTERM, signal.SIG_DFL)  # loader workers are ended with it
            torch.set_num_threads(self._threads)
            watch_round.main(request)
            status = 0
        except Exception:
            traceback.print_exc()
        finally:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(status)


def _end(child: int) -> None:
    """Let it print its summary and clean up, but not for long."""
    with contextlib.suppress(ChildProcessError, ProcessLookupError):
        os.kill(child, signal.SIGINT)
        signal.signal(signal.SIGALRM, lambda *_: os.kill(child, signal.SIGKILL))
        signal.alarm(_SECONDS_TO_END)
        os.waitpid(child, 0)
        signal.alarm(0)
