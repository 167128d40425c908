"""Every use of a private name of pytest or xdist. Each has a test."""

from types import ModuleType

import pytest


class GeneratedModule(pytest.Module):
    """A test module that is made instead of imported, so fixtures, `--lf` and node ids work as for any other."""

    def generate(self) -> ModuleType:
        raise NotImplementedError

    def _getobj(self) -> ModuleType:
        return self.generate()
