"""The base classes of schedules. A schedule has no state: its value is a function of the step."""

from abc import ABC, abstractmethod

from noether.core.schemas.schedules import (
    DecreasingScheduleConfig,
    IncreasingScheduleConfig,
    ProgressScheduleConfig,
    ScheduleBaseConfig,
)


class ScheduleBase(ABC):
    """Subclasses annotate their config class on `__init__`, and define `_get_value`."""

    def __init__(self, config: ScheduleBaseConfig) -> None:
        self.config = config

    def get_value(self, step: int, total_steps: int) -> float:
        """The value once `step` of `total_steps` updates are finished."""
        if not 0 <= step <= total_steps:
            raise ValueError(f"step {step} is outside a schedule of {total_steps} steps")
        overhang = self.config.overhang_steps or int(total_steps * (self.config.overhang_percent or 0))
        return self._get_value(step, total_steps + overhang)

    @abstractmethod
    def _get_value(self, step: int, total_steps: int) -> float: ...

    def __str__(self) -> str:
        return type(self).__name__


class ProgressSchedule(ScheduleBase):
    """Goes from one value to another as `_progress` goes from 0 to 1."""

    config: ProgressScheduleConfig

    def _get_value(self, step: int, total_steps: int) -> float:
        first, last = self.config.exclude_first, self.config.exclude_last
        start, end = self._ends()
        return start + self._progress(step + first, total_steps + first + last) * (end - start)

    @abstractmethod
    def _ends(self) -> tuple[float, float]: ...

    @abstractmethod
    def _progress(self, step: int, total_steps: int) -> float: ...


class IncreasingSchedule(ProgressSchedule):
    config: IncreasingScheduleConfig

    def _ends(self) -> tuple[float, float]:
        return self.config.start_value, self.config.max_value


class DecreasingSchedule(ProgressSchedule):
    config: DecreasingScheduleConfig

    def _ends(self) -> tuple[float, float]:
        return self.config.max_value, self.config.end_value
