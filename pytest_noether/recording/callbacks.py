"""Run a callback or a validation loop over chosen samples, and under other weights."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from noether_base.seeding import derive_seed, seeded
from pytest_noether.engine.findings import NotApplicable, probing
from pytest_noether.engine.outline import Subject
from pytest_noether.lab import Lab
from pytest_noether.project import Batches, Evaluation, Evaluator, Trainable
from pytest_noether.recording.layers import ForwardTap
from pytest_noether.recording.passes import shaken

Groups = Sequence[Sequence[int]]
"""Batches as positions in a pool."""
STRENGTHS = (0.5, 1.0, 1.5, 2.0, 2.5, 3.0)
"""Of the noise that makes other weights, relative to their size. A coarse metric needs several tries to move."""
_ZERO_SCALE = 0.05
"""The size that weights of zero count as: that of a freshly initialised layer of a few hundred inputs."""


@contextlib.contextmanager
def started(lab: Lab, subject: Subject) -> Iterator[tuple[Trainable, Evaluator]]:
    """The model, which is put back afterwards, and a new evaluator at the start of training. The same every time."""
    with contextlib.ExitStack() as stack:
        with seeded(lab.seed):
            model = stack.enter_context(lab.restored())
            evaluator = model.evaluator(subject.key)
            evaluator.start()
        yield model, evaluator


def track(lab: Lab, evaluator: Evaluator) -> None:
    """Show an evaluator one update."""
    if evaluator.follows_updates:
        with probing("the callback's hooks for an update outside a run"):
            evaluator.track(lab.batch())


class EvaluationLoop:
    """An evaluator with the samples of its dataset."""

    def __init__(self, lab: Lab, model: Trainable, evaluator: Evaluator) -> None:
        if evaluator.split is None:
            raise NotApplicable("it reads no dataset")
        self.lab, self.model, self.evaluator = lab, model, evaluator
        self.pool = lab.pool(evaluator.split)
        self.batch_size = min(evaluator.batch_size or lab.batch_size, lab.effort(4, 1) * lab.batch_size)
        self.remainder = (self.pool.length or 0) % (evaluator.batch_size or self.batch_size) % self.batch_size

    def groups(self, count: int) -> Groups:
        """Up to so many full batches, then the short one that the dataset ends in."""
        size = self.batch_size
        full = min(count, len(self.pool) // size)
        groups = [range(number * size, (number + 1) * size) for number in range(full)]
        rest = len(self.pool) % size if full < count else self.remainder
        return [*groups, range(full * size, full * size + rest)] if rest else groups

    def batches(self, groups: Groups) -> Batches:
        return [(self.lab.batch_of(self.pool.name, group), len(group)) for group in groups]

    def run(self, batches: Batches, strength: float = 0) -> Evaluation:
        """An update and a pass, with noise of this strength on the weights."""
        with perturbed(self.model, strength):
            track(self.lab, self.evaluator)
            with seeded(0):
                return self.evaluator.evaluate(batches)

    def watched(self, batches: Batches, strength: float = 0) -> tuple[Evaluation, Any]:
        """A `run`, and what the model first gave in its pass; `None` if it was never called."""
        with perturbed(self.model, strength):
            track(self.lab, self.evaluator)
            with ForwardTap(self.model.module) as tap, seeded(0):
                found = self.evaluator.evaluate(batches)
        return found, tap.calls[0].output if tap.calls else None


@contextlib.contextmanager
def evaluation_loop(lab: Lab, subject: Subject) -> Iterator[EvaluationLoop]:
    """Not applicable for an evaluator that reads no dataset."""
    with started(lab, subject) as (model, evaluator):
        yield EvaluationLoop(lab, model, evaluator)


@contextlib.contextmanager
def perturbed(model: Trainable, strength: float) -> Iterator[None]:
    """A block with noise on all weights, frozen ones too. The same strength gives the same noise, and 0 gives none."""
    weights = [parameter for parameter in model.module.parameters() if strength and parameter.is_floating_point()]
    with contextlib.ExitStack() as stack:
        with seeded(derive_seed(strength)):
            for weight in weights:  # by the size of the whole tensor, so that its small entries move as far
                stack.enter_context(shaken([weight], 0, strength * (float(weight.detach().abs().mean()) + _ZERO_SCALE)))
        yield
