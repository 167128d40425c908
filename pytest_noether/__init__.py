"""The pytest plugin, and the names for writing a check. Importing it imports no torch, pydantic or hypothesis."""

from typing import TYPE_CHECKING

from noether.lazy import lazy_exports

if TYPE_CHECKING:
    from noether.errors import NoetherWarning
    from noether.tree import Container
    from pytest_noether.findings import NotApplicable, Violation, warn
    from pytest_noether.lab import Lab
    from pytest_noether.outline import Subject, each_callback, each_dataset, each_normalizer, each_pipeline
    from pytest_noether.registry import check

__all__ = [
    "Container",
    "Lab",
    "NoetherWarning",
    "NotApplicable",
    "Subject",
    "Violation",
    "check",
    "each_callback",
    "each_dataset",
    "each_normalizer",
    "each_pipeline",
    "warn",
]
__getattr__, __dir__ = lazy_exports(
    {
        "noether.errors": ["NoetherWarning"],
        "noether.tree": ["Container"],
        "pytest_noether.findings": ["NotApplicable", "Violation", "warn"],
        "pytest_noether.lab": ["Lab"],
        "pytest_noether.outline": ["Subject", "each_callback", "each_dataset", "each_normalizer", "each_pipeline"],
        "pytest_noether.registry": ["check"],
    }
)
