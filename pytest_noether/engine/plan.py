"""The tests of one config: each check on each of its subjects, with what each needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from noether_base.config.trainers import written_at
from noether_base.errors import KeyPath
from pytest_noether.engine.outline import Outline, Subject, each_callback
from pytest_noether.engine.registry import Check
from pytest_noether.engine.settings import Settings
from pytest_noether.engine.stages import STAGES, upstream

_STAGE_KEYS: dict[str, KeyPath] = {
    "model": ("model", "kind"),
    "trainer": ("trainer",),
    "optimizer": ("model", "optimizer_config"),
    "smoke": ("trainer",),
    "loop": ("trainer",),
}


@dataclass(frozen=True, eq=False)
class Test:
    __test__ = False

    check: Check
    subject: Subject

    @cached_property
    def id(self) -> str:
        return f"{self.check.id}[{self.subject.name}]" if self.subject.name else self.check.id

    @property
    def names(self) -> tuple[str, ...]:
        """What an exemption may call it, from the most particular on."""
        return (self.id, self.check.id, self.check.stage)


@dataclass(frozen=True)
class Need:
    """One of `NEEDS`, of a split or a callback if it is one that each of them has."""

    name: str
    subject: Subject
    is_optional: bool = field(default=False, compare=False)
    """The test can do without it if the project has none, but not if it is broken."""


class Plan:
    def __init__(self, outline: Outline, checks: Sequence[Check]) -> None:
        self.outline, self.checks = outline, checks
        stages = {stage for stage in {check.stage for check in checks} if outline.has(stage)}
        # What judges reading as well as collating is there for datasets alone too.
        kept = {check for check in checks if check.stage == "pipeline" and "batches" not in check.needs}
        self.tests = [
            Test(check, subject)
            for check in checks
            if (check.stage in stages or check in kept) and (check.when is None or check.when(outline))
            for subject in (check.per(outline) if check.per else [Subject(at=self._key_of(check.stage))])
        ]
        self._gates = [test for test in self.tests if test.check.gate]
        self._providers = [test for test in self.tests if test.check.provides]

    def _key_of(self, stage: str) -> KeyPath:
        key = _STAGE_KEYS.get(stage, ())
        if key and self.outline.is_script:
            return ("script",)
        if self.outline.has_transformers_trainer:
            return written_at(self.outline.values, key)
        return ("model", "kind") if key and self.outline.values.get(str(key[0])) is None else key

    def to_run(self, settings: Settings) -> list[Test]:
        """Without the tests of the smoke run, unless that is asked for."""
        outline = self.outline
        return [
            test for test in self.tests if settings.train_smoke or not outline.takes_the_smoke_run(test.check.stage)
        ]

    def rank(self, test: Test) -> tuple[int, bool, bool, str]:
        """Of the tests that meet one exception, the lowest reports it."""
        is_elsewhere = test.subject.dataset not in ("", self.outline.training_set)
        return list(STAGES).index(test.check.stage), test.check.provides is None, is_elsewhere, test.id

    def needs(self, test: Test) -> Iterator[Need]:
        """Each comes after those that it is made from."""
        names, training = test.check.needs, self.outline.training_set
        if not self.outline.is_script:
            names = tuple(name for name in names if name != "script")
        elif test.check.stage == "loop":  # it has made its own run
            names = tuple(name for name in names if name in ("config", "script"))
        own = test.subject.dataset if test.subject.dataset in self.outline.datasets else training
        splits = dict.fromkeys([training, own] if "forward" in names else [own])
        is_whole_run = "run" in (*names, test.check.provides)
        for name in names:
            if name in ("samples", "batches"):
                for split in dict.fromkeys([*splits, *(self.outline.datasets if is_whole_run else ())]):
                    yield Need(name, Subject(dataset=split), is_optional=split not in splits)
            elif name == "evaluation":
                callbacks = list(each_callback(self.outline))
                for subject in [test.subject] if test.subject in callbacks else callbacks:
                    yield Need(name, subject, is_optional=subject != test.subject)
            else:
                yield Need(name, Subject())

    def providers(self, need: Need) -> list[Test]:
        """The tests that report why it cannot be had."""
        return [
            test
            for test in self._providers
            if test.check.provides == need.name
            and need.subject in (Subject(), Subject(dataset=test.subject.dataset), test.subject)
        ]

    def gates(self, test: Test) -> list[Test]:
        check, earlier_stages = test.check, upstream(test.check.stage)
        return [
            gate
            for gate in self._gates
            if self._concerns(gate, test)
            and (
                gate.check.stage in earlier_stages
                or (gate.check.stage == check.stage and self.checks.index(gate.check) < self.checks.index(check))
            )
        ]

    def tripped_with(self, test: Test) -> list[Test]:
        """The tests whose cause of failure would trip this one too."""
        named = [other for other in self.tests if test.check.comes_after(other.check) and self._concerns(other, test)]
        return [*sorted(named, key=self.rank), *filter(None, [self._training_twin(test)])]

    def _concerns(self, other: Test, test: Test) -> bool:
        if other.check.stage == test.check.stage and other.subject.key not in (None, test.subject.key):
            return False
        datasets = ("", self.outline.training_set, test.subject.dataset)
        return test.check.stage in ("smoke", "loop") or other.subject.dataset in datasets

    def _training_twin(self, test: Test) -> Test | None:
        """The same check on the training split, if the same code is behind both: then they fail for one cause.

        For a check of evaluation data alone, a data module's validation loaders take that place.
        """
        training, subject = self.outline.training_set, test.subject
        if subject.dataset in ("", training) or not self.outline.same_code(subject.dataset, training):
            return None
        earlier = (training, "val") if self.outline.has_datamodule and subject.dataset == "test" else (training,)
        twins = (t for t in self.tests if t.check is test.check and t.subject.dataset in earlier)
        return next((twin for twin in twins if twin.subject.key == subject.key), None)
