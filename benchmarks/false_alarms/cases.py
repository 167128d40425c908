"""A config made of other people's code, and what the checks say about it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noether_base.config.loading import from_mapping
from noether_base.config.scope import ImportScope
from noether_base.seeding import seeded
from pytest_noether.checks import BUILT_IN
from pytest_noether.engine.outline import Outline
from pytest_noether.engine.plan import Plan
from pytest_noether.engine.registry import checks_in
from pytest_noether.engine.runner import Runner
from pytest_noether.engine.settings import Settings
from pytest_noether.engine.verdicts import Verdict

SAMPLES = 32


@dataclass(frozen=True)
class Case:
    name: str
    config: dict[str, Any]
    smoke: bool = False


@dataclass(frozen=True)
class LeftOut:
    """A subject that no dataset and model can stand for."""

    name: str
    reason: str


def dataset_of(make: Callable[[], Any], count: int = SAMPLES) -> Callable[[], list[Any]]:
    def build() -> list[Any]:
        with seeded(0):
            return [make() for _ in range(count)]

    return build


def verdicts(case: Case, seed: int) -> dict[str, Verdict]:
    document = from_mapping(case.config | {"seed": seed})
    plan = Plan(Outline(document.values), checks_in(BUILT_IN))
    tests = [test for test in plan.tests if case.smoke or not plan.outline.takes_the_smoke_run(test.check.stage)]
    runner = Runner(document, plan, Settings(train_smoke=case.smoke), ImportScope(Path(__file__).parent), tests)
    try:
        return {test.id: runner.verdict(test) for test in tests}
    finally:
        runner.close()
