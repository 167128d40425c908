"""Drive a callback over chosen batches, as the training loop would."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.core.utils.seeding import seeded
from noether.development.rig import Rig
from pytest_noether.findings import NotApplicable
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject

Groups = Sequence[Sequence[int]]


@dataclass
class Evaluation:
    per_batch: list[Any]
    logged: dict[str, float]


class Driver:
    """One callback on one model. Batches are given as positions in the pool of the callback's data set."""

    def __init__(self, lab: Lab, subject: Subject, rig: Rig) -> None:
        callback = rig.callback(subject.key)
        if not isinstance(callback, PeriodicDataIteratorCallback):
            raise NotApplicable("the callback reads no data set")
        self.lab, self.rig, self.callback = lab, rig, callback
        self.pool = lab.pool(callback.dataset_key)
        self.size = min(callback.batch_size or lab.batch_size, lab.effort(4, 1) * lab.batch_size)
        self.remainder = (self.pool.length or 0) % (callback.batch_size or self.size) % self.size
        with rig.as_for_callbacks():
            callback.before_training(update_counter=rig.trainer.update_counter)

    def groups(self, count: int) -> Groups:
        """Up to so many full batches, then the short one that the data set ends in."""
        full = min(count, len(self.pool) // self.size)
        groups = [range(number * self.size, (number + 1) * self.size) for number in range(full)]
        rest = self.remainder if groups else len(self.pool)
        return [*groups, range(full * self.size, full * self.size + rest)] if rest else groups

    def process(self, groups: Groups) -> list[Any]:
        return self.process_batches([(self.lab.batch_of(self.pool.name, group), len(group)) for group in groups])

    def process_batches(self, batches: Sequence[tuple[Any, int]]) -> list[Any]:
        with self.rig.as_for_callbacks(), seeded(0):
            return self.callback.evaluate(((self.rig.place(batch), n) for batch, n in batches), self.rig.model)

    def finish(self, per_batch: list[Any]) -> Evaluation:
        trainer = self.rig.trainer
        with self.rig.as_for_callbacks():
            self.callback.process_results(
                self.callback.join_results(per_batch), interval_type="epoch", update_counter=trainer.update_counter
            )
        logged = {key: value for key, value in (trainer.log_writer.log_cache or {}).items() if isinstance(value, float)}
        trainer.log_writer.log_cache = None
        return Evaluation(per_batch, logged)

    def run(self, groups: Groups) -> Evaluation:
        return self.finish(self.process(groups))
