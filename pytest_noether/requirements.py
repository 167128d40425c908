"""`requires`: what a config needs of the machine."""

import importlib.metadata
import importlib.util
from pathlib import Path

from pydantic import ValidationError

from noether.assembly.validation import explain
from noether.config.document import Document
from noether.core.schemas.lib import StrictConfig
from noether.errors import ConfigError
from pytest_noether.stages import MODEL_STAGES


class _Requires(StrictConfig):
    paths: list[Path] = []
    packages: list[str] = []
    cuda: bool = False


class Requirements:
    def __init__(self, document: Document, device: str) -> None:
        section = document.values.get("requires") or {}
        try:
            wanted = _Requires.model_validate(section)
        except ValidationError as invalid:
            raise explain(invalid, section, ("requires",)) from None
        folders = [Path.cwd(), *([document.path.parent] if document.path else [])]
        self.missing_paths = [p for p in wanted.paths if not any((f / p.expanduser()).exists() for f in folders)]
        self.missing_packages = [name for name in wanted.packages if not _is_installed(name)]
        self._needs_cuda, self._has_cuda = wanted.cuda, device.startswith("cuda")

    def unmet_for(self, stage: str) -> str | None:
        """Why a stage cannot be tried here."""
        if self.missing_paths and stage != "config":
            return f"requires the path {self.missing_paths[0]}, which does not exist"
        if self._needs_cuda and stage in MODEL_STAGES and not self._has_cuda:
            return "requires CUDA, and the run has no --noether-device=cuda"
        return None

    @property
    def rules_out_the_cpu(self) -> bool:
        return self._needs_cuda

    def explains(self, error: BaseException) -> str | None:
        """Which stages need a package shows only when they import it."""
        failed_import = isinstance(error, ImportError) or isinstance(error.__cause__, ImportError)
        failed_import |= isinstance(error, ConfigError) and "there is no module" in error.message
        if self.missing_packages and failed_import:
            return f"requires the package {self.missing_packages[0]}, which is not installed"
        return None


def _is_installed(name: str) -> bool:
    """By the name that it is installed under, or the one that it is imported by."""
    is_distribution = any(True for _ in importlib.metadata.distributions(name=name))
    return is_distribution or (name.isidentifier() and importlib.util.find_spec(name) is not None)
