"""The options of a run, as the checks see them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from noether_base.redaction import with_references


@dataclass(frozen=True)
class Settings:
    device: str = "cpu"
    train_smoke: bool = False
    seed: int | None = None
    samples: int | Literal["all"] | None = None
    memory: int | None = None
    overrides: tuple[str, ...] = ()
    ini_overrides: int = field(default=0, compare=False)
    """So many of the first come from the ini file, and must not be given again."""
    timeout: float = 300
    strict: bool = False
    stand_in: bool = False
    record: bool = False
    accept: bool = False
    report: str | None = None
    report_samples: bool = False
    watch: bool = False
    workers: int = 1
    """So many processes run tests side by side."""
    expected_failures: Mapping[str, str] = field(default_factory=dict)
    skip: Mapping[str, str] = field(default_factory=dict)

    def rerun_flags(self, *, with_smoke_run: bool = False) -> list[str]:
        """The options that a command needs in order to repeat a result."""
        valued = {
            "device": None if self.device == "cpu" else self.device,
            "seed": self.seed,
            "samples": self.samples,
            "memory": self.memory and f"{self.memory / 1e9:g}GB",
            "timeout": None if self.timeout == Settings.timeout else f"{self.timeout:g}",
        }
        switches = {"train-smoke": with_smoke_run, "strict": self.strict, "stand-in": self.stand_in}
        overrides = [override.partition("=") for override in self.overrides[self.ini_overrides :]]
        return [
            *(f"--noether-{name}={value}" for name, value in valued.items() if value is not None),
            *(f"--noether-{name}" for name, is_on in switches.items() if is_on),
            *(f"--noether-set={key}{sign}{with_references(value)}" for key, sign, value in overrides),
        ]
