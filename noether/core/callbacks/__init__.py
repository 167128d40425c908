from noether.core.callbacks.base import CallbackBase
from noether.core.callbacks.checkpoint import BestCheckpointCallback, CheckpointCallback
from noether.core.callbacks.early_stopping import (
    EarlyStopIteration,
    EarlyStopperBase,
    FixedEarlyStopper,
    MetricEarlyStopper,
)
from noether.core.callbacks.ema import EmaCallback
from noether.core.callbacks.periodic import PeriodicCallback, PeriodicDataIteratorCallback

__all__ = [
    "BestCheckpointCallback",
    "CallbackBase",
    "CheckpointCallback",
    "EarlyStopIteration",
    "EarlyStopperBase",
    "EmaCallback",
    "FixedEarlyStopper",
    "MetricEarlyStopper",
    "PeriodicCallback",
    "PeriodicDataIteratorCallback",
]
