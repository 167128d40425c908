"""Turn the ways in which code can end or stall the process into ordinary failures."""

import bdb
import contextlib
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import NoReturn

from noether.errors import NoetherError

_HAS_TIMER = hasattr(signal, "setitimer")
_REPEAT_SECONDS = 0.25


class _Stop(BaseException):
    """Not an `Exception`, so that the code being stopped does not catch it by accident."""


class _Timer:
    """Ends a hang in Python code. It needs the main thread of a POSIX system, and yields to a timer due earlier."""

    seconds = 0.0

    @classmethod
    def start(cls) -> None:
        if cls.seconds:
            signal.setitimer(signal.ITIMER_REAL, cls.seconds, _REPEAT_SECONDS)


def restart_timer() -> None:
    """Grant the full allowance again."""
    _Timer.start()


def cancel_timer() -> None:
    if _Timer.seconds:
        _Timer.seconds = 0
        signal.setitimer(signal.ITIMER_REAL, 0)


def _is_debugging() -> bool:
    return isinstance(getattr(sys.gettrace(), "__self__", None), bdb.Bdb) or "pydevd" in sys.modules


@contextlib.contextmanager
def _time_limit(seconds: float, stops: list[_Stop]) -> Iterator[None]:
    usable = seconds and _HAS_TIMER and threading.current_thread() is threading.main_thread()
    others = signal.getitimer(signal.ITIMER_REAL)[0] if usable else 0
    if not usable or 0 < others <= seconds:
        yield
        return

    def expire(_: int, frame: FrameType | None) -> None:
        if not _is_debugging():
            stops.append(_Stop(f"still running after {seconds:g} s", "If it is only slow, raise --noether-timeout."))
            raise stops[-1]

    started, previous = time.monotonic(), signal.signal(signal.SIGALRM, expire)
    _Timer.seconds = seconds
    _Timer.start()
    try:
        yield
    finally:
        cancel_timer()
        signal.signal(signal.SIGALRM, previous)
        if others:
            signal.setitimer(signal.ITIMER_REAL, max(others - (time.monotonic() - started), 1e-3))


@contextlib.contextmanager
def guarded(seconds: float) -> Iterator[None]:
    """`sys.exit`, `os._exit` and a hang raise `NoetherError`, even if the code catches what interrupts it."""
    stops: list[_Stop] = []
    real_exit, process = os._exit, os.getpid()

    def refuse_exit(status: int) -> NoReturn:
        if os.getpid() != process:  # a loader worker that is done
            real_exit(status)
        stops.append(_Stop(f"the code called os._exit({status})", "Raise an exception instead."))
        raise stops[-1]

    os._exit = refuse_exit
    try:
        with _time_limit(seconds, stops):
            yield
    except SystemExit as error:
        raise NoetherError(f"the code called sys.exit({error.code!r})", hint="Raise an exception instead.") from error
    except (_Stop, Exception):
        if not stops:
            raise
    finally:
        os._exit = real_exit
    if stops:
        raise NoetherError(stops[0].args[0], hint=stops[0].args[1]).with_traceback(stops[0].__traceback__) from stops[0]
