"""What happens before the heavy imports."""

import atexit
import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports() -> Iterator[None]:
    """Keep the garbage collector away from the objects that imports make: they live for good, and there are millions.

    Scanning them, during the import and again at exit, is a third of what `import torch` costs.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        quick_exit()
        if was_enabled:
            gc.enable()


@contextmanager
def yielding_threads() -> Iterator[None]:
    """Have the OpenMP that is loaded in this block put its idle threads to sleep soon, unless the user has a policy.

    By default they spin for milliseconds, and one other busy process then makes small batches ten times as slow.
    """
    if "GOMP_SPINCOUNT" in os.environ or "OMP_WAIT_POLICY" in os.environ:
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = "1000"
    try:
        yield
    finally:
        os.environ.pop("GOMP_SPINCOUNT", None)


def quick_exit() -> None:
    """Spare the interpreter its last collection."""
    atexit.unregister(_before_exit)
    atexit.register(_before_exit)


def _before_exit() -> None:
    # Extensions built with nanobind, such as triton, print a page about leaks for what is not collected.
    counts_leaks = any(metaclass.__module__ == "nanobind" for metaclass in type.__subclasses__(type))
    (gc.unfreeze if counts_leaks else gc.freeze)()
