"""That class labels mean the same in training and in evaluation."""

import itertools
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from pytest_noether.analysis.evaluation_loaders import on_every_loader
from pytest_noether.analysis.origins import sources_of
from pytest_noether.analysis.roles import roles_of
from pytest_noether.analysis.statistics import features
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, fail
from pytest_noether.engine.outline import Subject, beside_training, each_dataset
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import traits
from pytest_noether.recording.passes import borrowing_the_model, training_step
from pytest_noether.recording.samples import MAX_SAMPLES, Pool

_FEWEST_OF_A_CLASS = 5
"""Fewer samples may be mislabelled ones."""
_SAME_MEAN, _OTHER_MEAN, _MOST_CLASSES = 3, 8, 64
"""Two mean inputs are the same below the first distance, and differ above the second; and a limit on effort."""
_SURELY_MET = 12
"""With this many samples for each class, chance leaves one out once in 160,000 times."""


def _labels(train: Pool, held: Pool) -> list[str]:
    """The fields that hold one integer per sample in both splits."""
    shared = (name for name in train.scalars if name in held.scalars)
    labels = [name for name in shared if not any(pool.columns[name][0].is_floating_point() for pool in (train, held))]
    if not labels:
        raise NotApplicable("the splits share no class label")
    return labels


def _class_numbers(dataset: Any) -> dict[str, dict[str, int]]:
    """The tables from names to `0 .. n-1` that a dataset holds, such as `class_to_idx`."""
    held = (item for source in sources_of(dataset) for item in getattr(source, "__dict__", {}).items())
    tables = {key: x for key, x in held if isinstance(x, dict) and 1 < len(x) <= MAX_SAMPLES}
    return {key: x for key, x in tables.items() if all(isinstance(k, str) and type(n) is int for k, n in x.items())}


def _by_class(train: Pool, held: Pool, name: str) -> list[tuple[Tensor, Tensor]]:
    """For each split, some values of its largest input in rows, and their labels. Empty if no input has one shape."""
    shared = (key for key in train.content if key != name and key in held.columns)
    inputs = [key for key in shared if len({value.shape for value in train.columns[key] + held.columns[key]}) == 1]
    largest = max(inputs, key=lambda key: train.columns[key][0].numel(), default=None)
    pools = (train, held) if largest else ()
    return [(features(pool.columns[largest or ""]), torch.tensor(list(map(int, pool.columns[name])))) for pool in pools]


def _is_mapped_back(train: Pool, held: Pool, name: str) -> bool:
    """Whether the inputs of every class are nearest to training inputs with its own label."""
    if not (found := _by_class(train, held, name)):
        return False
    (ours, known), (theirs, labels) = found
    nearest = torch.cdist(theirs, ours).argmin(1)
    return all(known[nearest[labels == label]].mode().values == label for label in labels.unique())


def _means(rows: Tensor, labels: Tensor) -> dict[int, tuple[Tensor, float]]:
    """For each class that is met often enough, its mean input and the squared error of that."""
    classes = {label: rows[labels == label] for label in labels.unique().tolist()[:_MOST_CLASSES]}
    return {k: (x.mean(0), float(x.var(0).sum()) / len(x)) for k, x in classes.items() if len(x) >= _FEWEST_OF_A_CLASS}


def _renumbered(train: Pool, held: Pool, name: str) -> dict[int, int] | None:
    """The evaluation classes whose mean input is that of one other training class, and far from their own's."""
    ours, theirs = [_means(*each) for each in _by_class(train, held, name)] or ({}, {})
    if len(ours) < 2 or not (labels := [label for label in theirs if label in ours]):
        return None
    found = {}
    for label in labels:
        mean, error = theirs[label]
        # In squared standard errors, of which chance gives about one.
        gaps = {k: float((mean - x).square().sum()) / max(error + own, 1e-30) for k, (x, own) in ours.items()}
        if len(alike := [k for k, gap in gaps.items() if gap < _SAME_MEAN]) == 1 and gaps[label] > _OTHER_MEAN:
            found[label] = alike[0]
    return found if len(set(found.values())) > 1 else {}


@check("dataset", per=beside_training(each_dataset), real_data=True)
@on_every_loader
def same_targets(lab: Lab, subject: Subject) -> str:
    """A class has the same number in training and in evaluation, by the splits' own tables and by its mean input.

    Typical cause: each split numbers its classes by itself, as `ImageFolder` does, and one of them lacks a class.
    Cannot see: datasets that keep no table such as `class_to_idx`, and whose classes have alike mean inputs.
    """
    train, held = lab.pool(), lab.pool(subject.dataset)
    ours, theirs = (_class_numbers(lab.split(pool.name).dataset) for pool in (train, held))
    keys, hint = sorted(ours.keys() & theirs.keys()), "Number the classes once, and share that with every split."
    for key, name in itertools.product(keys, _labels(train, held)):
        known, table = ours[key], theirs[key]
        moved = [f"{k!r} is {n}, but {known[k]} in training" for k, n in table.items() if known.get(k, n) != n]
        # A table counts only if its numbers are just the labels that the split gives, since code may map them again.
        are_given = set(map(int, held.columns[name])) == set(table.values()) == set(range(len(table)))
        if moved and are_given and not _is_mapped_back(train, held, name):
            summary = f"{key} numbers the classes of {name!r} in another way in {held.name} than in training"
            raise Violation(summary, found=moved, hint=hint)
    means = {name: found for name in _labels(train, held) if (found := _renumbered(train, held, name)) is not None}
    for name in (name for name in means if means[name] and name in roles_of(lab, train.leaves[0]).targets):
        summary = f"{len(means[name])} classes of {name!r} in {held.name} have the inputs of other training classes"
        pairs = means[name].items()
        raise Violation(summary, found=(f"{ours} has the mean of {theirs}" for ours, theirs in pairs), hint=hint)
    if not (keys or means):
        raise NotApplicable("the splits keep no table of classes, and have no mean input for each")
    return f"{', '.join([*keys, *(f'the mean inputs by {name!r}' for name in means)])} of both splits"


def _learnt_outputs(lab: Lab, target: str) -> int:
    """How many classes have weights of their own in the layer that is scored against this target."""
    with borrowing_the_model(lab, "trainer"):
        step = training_step(lab)
    for op in (op for op in step.ops if op.name in traits.CLASS_LOSSES):
        labels = op.arguments["target"]
        layer = op.maker(op.input, through=traits.KEEPS_VALUES | {"log_softmax"})
        is_as_given = step.trace.sources(labels) == {target} and op.maker(labels, through=traits.KEEPS_VALUES) is None
        if is_as_given and layer is not None and layer.name == "linear":
            weight = layer.arguments["weight"]
            return len(weight) if weight.is_leaf and weight.requires_grad else 0
    return 0


@check("dataset", per=beside_training(each_dataset), after=["dataset::variety"], real_data=True)
@on_every_loader
def classes_trained(lab: Lab, subject: Subject) -> str:
    """A class that the evaluation data has, and that the model has an output for, occurs in training.

    Typical cause: data that is sorted by class is split by position.
    Cannot see: rare classes. Those without learnt weights, as in zero-shot or open-set tasks, are fine.
    """
    train, held = lab.pool(), lab.pool(subject.dataset)
    labels = _labels(train, held)
    if train.is_stream and not train.is_complete:
        raise Undecided("only the start of the training stream was read")
    compared = []
    for name in labels:
        known, counts = set(map(int, train.columns[name])), Counter(map(int, held.columns[name]))
        # With many classes, or in a large training set, the pool may miss some.
        if len(known) > len(train) / _SURELY_MET and not train.is_complete:
            continue
        compared.append(name)
        lacking = sorted(label for label, n in counts.items() if label not in known and n >= _FEWEST_OF_A_CLASS)
        is_closed_set = 1 < len(known) <= len(train) / _SURELY_MET
        outputs = _learnt_outputs(lab, name) if lacking and is_closed_set else 0
        if lacking := [label for label in lacking if 0 <= label < outputs]:
            summary = (
                f"{sum(counts[label] for label in lacking)} of the {len(held)} samples read from {held.name} are of "
                f"the classes {lacking}, which none of the {len(train)} from {train.name} is"
            )
            hint = "The model never learns these outputs. Shuffle or stratify the data before it is split."
            fail(name, Violation(summary, hint=hint))
    if not compared:
        raise Undecided(f"{len(train)} training samples are too few to meet every class")
    return f"the classes of {', '.join(compared)}"
