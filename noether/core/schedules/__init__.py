"""Schedules for the learning rate and the weight decay."""

from noether.core.schedules.base import ScheduleBase
from noether.core.schedules.builtin import (
    ConstantSchedule,
    CosineDecreasingSchedule,
    CosineIncreasingSchedule,
    CustomSchedule,
    LinearDecreasingSchedule,
    LinearIncreasingSchedule,
    LinearWarmupCosineDecaySchedule,
    PolynomialDecreasingSchedule,
    PolynomialIncreasingSchedule,
    StepDecreasingSchedule,
    StepFixedSchedule,
    StepIntervalSchedule,
)

__all__ = [
    "ConstantSchedule",
    "CosineDecreasingSchedule",
    "CosineIncreasingSchedule",
    "CustomSchedule",
    "LinearDecreasingSchedule",
    "LinearIncreasingSchedule",
    "LinearWarmupCosineDecaySchedule",
    "PolynomialDecreasingSchedule",
    "PolynomialIncreasingSchedule",
    "ScheduleBase",
    "StepDecreasingSchedule",
    "StepFixedSchedule",
    "StepIntervalSchedule",
]
