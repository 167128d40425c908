"""A LightningModule as a `Model`."""

from typing import Any

from noether.adapters.model import PlainModel


class LightningModel(PlainModel):
    module: Any

    def initialize_optimizer(self) -> None:
        """Lightning's trainer calls `configure_optimizers`."""
