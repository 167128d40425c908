"""The result of one test."""

from dataclasses import dataclass, field
from typing import Any, Literal

from noether.diagnosis import Diagnosis
from noether.errors import Location
from pytest_noether.plan import Test


@dataclass(frozen=True)
class Verdict:
    outcome: Literal["passed", "failed", "skipped", "xfailed"]
    saw: str | None = None
    reason: str = ""
    """Why it was skipped, or was expected to fail."""
    warnings: tuple[str, ...] = ()
    error: BaseException | None = None
    diagnosis: Diagnosis | None = None
    cause: Test | None = None
    """The failed test that this one was skipped for."""
    unavailable: bool = False
    """Its subject is not there, so what builds on it is skipped for the same reason."""
    unmet: bool = False
    """That is because of the config's `requires`."""
    stand_in: bool = False
    """It ran on batches generated from the recorded contract."""
    figures: dict[str, Any] = field(default_factory=dict)
    """Numbers for the HTML report, in built-in types."""

    def as_record(self, test: Test, place: Location) -> dict[str, Any]:
        """What the reports need, in built-in types alone, so that xdist can carry it."""
        return {
            "stage": test.check.stage,
            "id": test.id,
            "outcome": self.outcome,
            "saw": self.saw,
            "reason": self.reason,
            "warnings": list(self.warnings),
            "summary": self.diagnosis.summary if self.diagnosis else None,
            "file": str(place.file),
            "line": place.line,
            "unmet": self.unmet,
            "stand_in": self.stand_in,
            "figures": self.figures,
        }
