"""Reversible transforms that a data set applies to single properties."""

from noether.data.preprocessors.base import ComposePreProcess, PreProcessor

__all__ = ["ComposePreProcess", "PreProcessor"]
