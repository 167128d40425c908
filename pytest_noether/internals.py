"""Every use of a private name of pytest, xdist or hypothesis. Each has a test."""

import contextlib
from collections.abc import Iterator
from types import ModuleType

import pytest


class GeneratedModule(pytest.Module):
    """A test module that is made instead of imported, so fixtures, `--lf` and node ids work as for any other."""

    def generate(self) -> ModuleType:
        raise NotImplementedError

    def _getobj(self) -> ModuleType:
        return self.generate()


@contextlib.contextmanager
def without_local_constants() -> Iterator[None]:
    """Stop hypothesis from mining the imported modules for values to draw.

    That would write to `.hypothesis/`, and make the draws depend on which configs ran before.
    """
    from hypothesis.internal.conjecture import providers
    from hypothesis.internal.constants_ast import Constants

    original = providers._get_local_constants
    providers._get_local_constants = Constants
    providers.CONSTANTS_CACHE.cache.clear()
    try:
        yield
    finally:
        providers._get_local_constants = original
        providers.CONSTANTS_CACHE.cache.clear()
