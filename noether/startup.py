"""What happens before the heavy imports."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from noether.errors import NoetherError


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
        if was_enabled:
            gc.enable()


def refuse_second_noether() -> None:
    """The published framework owns the same import name, so files of the two may be mixed in one folder."""
    if any(any(Path(folder).glob("emmiai_noether-*-info")) for folder in sys.path):
        raise NoetherError(
            "emmiai-noether and pytest-noether are both installed, and both provide the package 'noether'",
            hint="Run `pip uninstall emmiai-noether`, then reinstall pytest-noether, or use separate environments.",
        )
