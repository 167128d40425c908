"""Start jobs in forks of a process that was forked before any test ran, and end each with all that it started.

pytest's own process may since have started CUDA or autograd's threads, which no fork survives.
"""

import contextlib
import ctypes
import gc
import importlib
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NoReturn

from noether_base.containment import Sandbox

Job = Callable[[Connection, Path, Any], None]
"""It is given its end of a connection, a folder that is removed afterwards, and an argument."""
_POLL_SECONDS = 0.05
_BECOME_A_REAPER, _SIGNAL_AT_PARENTS_DEATH = 36, 1
_NEEDED_BY_OPTIMIZERS = "torch._dynamo"


class Forks:
    """One job runs at a time."""

    def __init__(self, jobs: Mapping[Hashable, Job]) -> None:
        self._jobs = jobs
        self._server = 0
        self._control, theirs = Pipe()
        # On a new thread, the fork has a short stack and no OpenMP pool whose threads are gone.
        thread = threading.Thread(target=self._fork, args=(theirs,))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # the other thread only waits
            thread.start()
            thread.join()
        theirs.close()

    def _fork(self, control: Connection) -> None:
        self._server = os.fork()
        if not self._server:
            self._control.close()
            _exit_after(lambda: _serve(control, self._jobs))

    def start(self, key: Hashable, argument: Any) -> tuple[Connection, Path]:
        """Our end of the job's connection, which is closed when its process ends, and its folder."""
        ours, theirs = Pipe()
        self._control.send((key, argument, dict(os.environ), Path.cwd()))
        with theirs, _as_socket(self._control) as control:
            socket.send_fds(control, [b"."], [theirs.fileno()])
        return ours, self._control.recv()

    def signal(self, number: int) -> None:
        self._control.send(number)

    def end(self) -> int:
        """The job's exit status, which is negative for a signal."""
        self._control.send(None)
        status: int = self._control.recv()
        return status

    def close(self) -> None:
        with contextlib.suppress(OSError), _as_socket(self._control) as control:
            control.shutdown(socket.SHUT_RDWR)  # a later fork of ours may hold it open
        self._control.close()
        os.waitpid(self._server, 0)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.socket(fileno=os.dup(connection.fileno()))


def _exit_after(work: Callable[[], None]) -> NoReturn:
    try:
        work()
    except (EOFError, ConnectionError):  # pytest has ended
        pass
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    os._exit(1)


def _set_option(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, value, 0, 0, 0)


def _serve(control: Connection, jobs: Mapping[Hashable, Job]) -> None:
    os.setsid()  # Ctrl-C must leave it alive to clean up
    _set_option(_BECOME_A_REAPER, 1)
    gc.disable()
    importlib.import_module(_NEEDED_BY_OPTIMIZERS)
    with contextlib.closing(Sandbox()) as sandbox:
        sandbox.open()  # the first one searches every module, for which a fork would have to copy their pages
    gc.freeze()
    while True:
        key, argument, environment, directory = control.recv()
        with _as_socket(control) as channel:
            _, (descriptor,), *_ = socket.recv_fds(channel, 1, 1)
        folder = Path(tempfile.mkdtemp(prefix="noether-")).resolve()
        if not (process := os.fork()):
            control.close()
            os.setsid()
            _set_option(_SIGNAL_AT_PARENTS_DEATH, signal.SIGKILL)
            os.environ.clear()
            os.environ.update(environment)
            os.chdir(directory)
            os.set_inheritable(descriptor, False)
            _exit_after(lambda: jobs[key](Connection(descriptor), folder, argument))  # noqa: B023
        os.close(descriptor)
        status = None
        try:
            control.send(folder)
            status = _supervise(control, process)
        finally:
            status = _end(process) if status is None else status
            shutil.rmtree(folder, ignore_errors=True)
        control.send(status)


def _supervise(control: Connection, process: int) -> int | None:
    """Until the job is to be ended. Returns its status if it has ended by itself."""
    status = None
    while True:
        if control.poll(_POLL_SECONDS):
            if (number := control.recv()) is None:
                return status
            with contextlib.suppress(ProcessLookupError):
                os.kill(process, number)
        elif status is None and os.waitid(os.P_PID, process, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            status = _end(process)


def _end(process: int) -> int:
    for kill in (os.killpg, os.kill):
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it has no group yet, or none any more
            kill(process, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
    while orphans := _children():  # those too that have left its group
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    return status


def _children() -> list[int]:
    if sys.platform != "linux":
        return []
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return []
    found = []
    for file in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # it has just ended
            if int(file.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(file.parent.name))
    return found
