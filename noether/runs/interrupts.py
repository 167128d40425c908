"""Ctrl-C, SIGTERM and SIGHUP: the first asks the loop to save and stop, and a second one stops at once."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from noether.runs.paths import PathProvider

_HANGUP = (signal.SIGHUP,) if hasattr(signal, "SIGHUP") else ()
SIGNALS = (signal.SIGINT, signal.SIGTERM, *_HANGUP)
_ECHO_SECONDS = 0.5  # a signal that follows sooner is the same one, passed on by a wrapper
GRACE_SECONDS = 5.0  # half of the 10 s that `docker stop` allows, which leaves time to save


class Interrupted(KeyboardInterrupt):
    """A signal ended the run between two updates. `paths` is where its `latest` checkpoint went, if anywhere."""

    def __init__(self, signum: int, update: int, paths: PathProvider | None) -> None:
        super().__init__(f"{signal.Signals(signum).name} stopped the run after update {update}")
        self.signum = signum
        self.paths = paths


class EvaluationAbandoned(BaseException):
    """A pass over a dataset was given up, so that an interrupted run can save before it is killed."""


class SignalWatch:
    def __init__(self) -> None:
        self.received = 0
        self._received_at = 0.0
        self._pid = os.getpid()

    def raise_if_overdue(self) -> None:
        if self.received and time.monotonic() - self._received_at >= GRACE_SECONDS:
            raise EvaluationAbandoned

    @contextmanager
    def installed(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        self.received = 0
        under_nohup = [signum for signum in _HANGUP if signal.getsignal(signum) is signal.SIG_IGN]
        previous = {signum: signal.signal(signum, self._handle) for signum in SIGNALS if signum not in under_nohup}
        try:
            yield
        finally:
            for signum, handler in previous.items():
                signal.signal(signum, signal.SIG_DFL if handler is None else handler)

    def _handle(self, signum: int, _: object) -> None:
        if os.getpid() != self._pid:  # a forked loader worker, which ends with its parent
            return
        if not self.received:
            self.received, self._received_at = signum, time.monotonic()
            _announce(b"\nstopping after this update; interrupt again to stop at once, without saving\n")
        elif signum in _HANGUP:  # a terminal that is closed is no request to lose the run
            _announce(b"\n")
        elif time.monotonic() - self._received_at > _ECHO_SECONDS:  # wrappers such as `timeout` signal twice
            raise KeyboardInterrupt


def _announce(message: bytes) -> None:
    """Write to the terminal. If that is gone, drop all further output, each line of which would raise an error."""
    try:
        os.write(2, message)  # not print, which fails when the signal arrives in the middle of another one
    except OSError:
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in (1, 2):
            os.dup2(nowhere, descriptor)
        os.close(nowhere)
