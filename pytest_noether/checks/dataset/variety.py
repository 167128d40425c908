"""That samples differ from each other, and have something to learn from."""

import contextlib
from collections.abc import Collection

import numpy as np
from torch import Tensor

from noether_base import tree
from noether_base.errors import NoetherError
from noether_base.progress import length_of
from noether_base.seeding import seeded
from pytest_noether.analysis import arrivals
from pytest_noether.analysis.roles import roles_of
from pytest_noether.analysis.statistics import RICH
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.outline import Subject, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import traits
from pytest_noether.recording.passes import StepRecord, borrowing_the_model, training_step
from pytest_noether.recording.samples import MAX_SAMPLES, Pool
from pytest_noether.recording.state import attributes
from pytest_noether.recording.values import as_array, as_tensor, brief, digest, identical, numeric

_FEWEST_SAMPLES = 4
"""Fewer may all be the same by chance."""
_NEARLY_ALL = 0.9
"""The share of stored rows that must differ, so that their own repeats explain nothing."""
_CLASSIFYING = traits.CLASS_LOSSES | traits.BINARY_LOSSES | {"softmax", "log_softmax", "sigmoid", "log_sigmoid"}
_WEIGHING = {"mul", "div", "where", "masked_fill", "masked_select", "getitem"}


def _always(pool: Pool, names: Collection[str]) -> list[str]:
    return [f"{name} is always {brief(pool.columns[name][0])}" for name in names]


def _require_varied_inputs(lab: Lab, pool: Pool, inputs: list[str]) -> None:
    """These are constant in the samples, but the pipeline may still add to them."""
    collate = arrivals.collator(lab, pool.name) or tree.clone
    with probing("a sample on its own"):
        first, *others = (numeric(seeded(0)(collate)(sample)) for sample in pool.samples[:RICH])
    names = set(lab.project.declared_inputs) & first.keys() | set(inputs)
    if all(identical(first[name], other[name]) for other in others for name in names & first.keys() & other.keys()):
        raise Violation(
            f"the model's input is the same in all {len(pool)} samples read",
            found=_always(pool, inputs),
            hint="Look for an ignored index, or a cast or scaling that wipes the values out.",
        )


def _only_weigh(step: StepRecord, names: list[str]) -> bool:
    """Whether these fields meet what is learned only as a factor or a selection, as a mask of missing values does."""

    def is_theirs(tensor: Tensor) -> bool:
        return not (tensor.requires_grad or step.trace.sources(tensor).isdisjoint(names))

    meetings = [op for op in step.ops if any(map(is_theirs, op.operands)) and any(x.requires_grad for x in op.operands)]
    return bool(meetings) and all(op.name in _WEIGHING for op in meetings)


def _require_varied_targets(lab: Lab, pool: Pool, inputs: list[str], targets: list[str]) -> None:
    """A constant 0 or 1 may be meant: a residual to minimise, the place of the better answer, the one normal class."""
    summary = f"the target is the same in all {len(pool)} samples read"
    try:
        with borrowing_the_model(lab, "trainer"):
            step = training_step(lab)
    except (NotApplicable, Undecided):
        return  # without a loss, nothing says that it is a target
    if not step.trace.sources(step.losses.total_loss) & set(targets):
        return
    is_neutral = all(np.isin(as_array(pool.columns[name][0]), (-1, 0, 1)).all() for name in targets)
    classifies = any(op.name in _CLASSIFYING for op in step.ops if op.layer is None)
    if is_neutral and not classifies and _only_weigh(step, targets):
        return
    # A rare class may lie outside the pool.
    is_useless = not is_neutral or (classifies and len(inputs) == 1 and pool.is_complete)
    if is_useless and len(pool) >= RICH:
        raise Violation(summary, found=_always(pool, targets), hint="Look at how it is looked up, rounded or cast.")
    warn(summary)


def _unreached_rows(lab: Lab, pool: Pool) -> str | None:
    """Repeats may be meant, but not if the dataset stores one row for each index and most of them are never read."""
    name = max(pool.content, key=lambda name: pool.columns[name][0].numel())
    shape, served = pool.columns[name][0].shape, set(pool.digests[name])
    held = {id(value): value for _, value in attributes(lab.split(pool.name).dataset)}
    stored = (as_tensor(value) for value in held.values() if isinstance(value, Tensor | np.ndarray))
    tables = [each for each in stored if each is not None and each.ndim and each.shape[1:] == shape]
    if not shape or sum(map(len, tables)) != pool.length:
        return None
    rows = {digest(row) for table in tables for row in table[:MAX_SAMPLES]}
    is_unreached = rows & served and len(rows) > _NEARLY_ALL * min(pool.length, MAX_SAMPLES)
    return f"it stores {pool.length} rows of {name!r}, one for each index" if is_unreached else None


def _require_no_larger_split(lab: Lab) -> None:
    """One graph, scene or table may be the whole task, but its other splits are then no longer."""
    lengths = {}
    for name, split in lab.project.splits.items():
        with contextlib.suppress(Undecided, NoetherError):  # its own checks say why it cannot be read
            lengths[name] = length_of(split.dataset) or 0
    for name in (name for name, length in lengths.items() if length >= RICH):
        hint = "Look at the sizes that the splits are cut to, and at what __len__ counts."
        raise Violation(f"the training set has one sample, and {name} has {lengths[name]}", hint=hint)


@check("dataset", per=each_dataset, after=["dataset::length"], real_data=True)
def variety(lab: Lab, subject: Subject) -> str:
    """Samples differ from each other, in their inputs and in their targets.

    Typical cause: the index is ignored; a cast to integers wipes out the inputs; a training set of one sample.
    Cannot see: inside objects, and which fields are inputs where the pipeline renames them. Many repeats only warn.
    """
    pool = lab.pool(subject.dataset)
    content = pool.content
    if pool.length == 1 and pool.name == lab.training_set:
        _require_no_larger_split(lab)
    if len(pool.originals) < _FEWEST_SAMPLES or not (content or pool.texts):
        raise Undecided("there are too few samples, or they hold neither numbers nor text")
    distinct = len(set(pool.identities([*content, *pool.texts])))
    constant = [name for name in content if len(set(pool.digests[name])) == 1]
    if distinct == 1 and not pool.has_unseen_parts:
        summary = f"all {len(pool)} samples read are the same"
        if pool.largest > 1 or len(content) > 1 or pool.texts:
            hint = "The index may be ignored, or a loop variable captured late."
            raise Violation(summary, found=_always(pool, constant), hint=hint)
        warn(summary)  # a placeholder, for a model that makes its own data
        return "one number throughout"
    if constant:
        roles = roles_of(lab, pool.leaves[0])
        if roles.inputs and set(roles.inputs) <= set(constant) and not pool.has_unseen_parts:
            _require_varied_inputs(lab, pool, roles.inputs)
        if roles.targets and set(roles.targets) <= set(constant) and pool.name == lab.training_set:
            _require_varied_targets(lab, pool, roles.inputs, roles.targets)
    if distinct <= len(pool.originals) // 4 and not pool.has_unseen_parts:
        summary = f"only {distinct} of the {len(pool)} samples read from {pool.name} are different"
        if content and (unreached := _unreached_rows(lab, pool)):
            raise Violation(summary, found=[unreached], hint="Look at how the index is turned into a row.")
        if pool.largest > RICH:  # the rows of a table may well repeat
            warn(summary)
    return f"{distinct} different samples among {len(pool)}"
