"""The base classes of models."""

from noether.core.models.base import ModelBase
from noether.core.models.buffers import Buffer
from noether.core.models.composite import CompositeModel
from noether.core.models.model import Model

__all__ = ["Buffer", "CompositeModel", "Model", "ModelBase"]
