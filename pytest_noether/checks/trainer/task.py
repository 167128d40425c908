"""That the task can be learnt, and is not solved from the start."""

import itertools

import torch
from torch import Tensor

from noether_base import tree
from noether_base.building.step import NoLossError
from pytest_noether.analysis import heads, losses
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, probing, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes, traits
from pytest_noether.recording.ops import Op, tensors_in
from pytest_noether.recording.randomness import is_dropout
from pytest_noether.recording.values import identical, is_uniform, variety

_FURTHER_BATCHES = 4
"""An augmentation that leaves a whole batch alone half of the time does so in five batches once in 32 tries."""
_GAUSSIAN = traits.names("normal randn randn_like")
_MOST_BATCHES = 256
"""A limit on effort."""


def _equal_sides(op: Op | None) -> tuple[Tensor, Tensor] | None:
    """The two learned operands of a comparison as vectors, if they hold the same values."""
    if op is None or len(op.operands) < 2 or not all(each.requires_grad for each in op.operands[:2]):
        return None
    one, other = op.operands[:2]
    layouts = [other, other.mT] if other.ndim > 1 else [other]
    return next(((one.flatten(), x.flatten()) for x in layouts if identical(one.flatten(), x.flatten())), None)


def _are_two_results(op: Op, one: Tensor, other: Tensor) -> bool:
    """Whether the same weights made them apart, unlike the two sides of `z @ z.T`."""
    layers = [each for each in heads.tail_of([op])[1] if each.name in traits.WEIGHTED and heads.has_graph(each)]
    if not layers:
        return False
    results, weights = [each.result for each in layers], torch.randn_like(one)
    ours, theirs = (
        torch.autograd.grad(side, results, weights, retain_graph=True, materialize_grads=True) for side in (one, other)
    )
    used = [{op.arguments["weight"] for op, x in zip(layers, side, strict=True) if x.any()} for side in (ours, theirs)]
    is_apart = not any((a * b).any() for a, b in zip(ours, theirs, strict=True))
    return is_apart and bool(used[0]) and used[0] == used[1]


def _compares_equal_results(lab: Lab, step: passes.StepRecord, op: Op) -> bool:
    """In several batches, and for other weights than the first."""
    if (sides := _equal_sides(op)) is None or not _are_two_results(op, *sides):
        return False
    with passes.further_steps(lab) as steps, passes.as_if_trained(lab.shared_model()):
        found = (_equal_sides(heads.counterpart(step, op, x)) for x in itertools.islice(steps, _FURTHER_BATCHES))
        return all(sides is not None and not is_uniform(sides[0]) for sides in found)


def _equal_inputs(lab: Lab, step: passes.StepRecord) -> tuple[str, str] | None:
    """Two measured inputs that are the same in several batches, for a step that makes no views of its own."""
    if any(op.name in traits.RANDOM or is_dropout(op, step.trace) for op in step.ops):
        return None
    fields, inputs = tree.tensors(passes.probe_batch(lab)), passes.input_fields(lab)
    measured = [name for name in inputs if name in fields and fields[name].is_floating_point()]
    for one, other in itertools.combinations((name for name in measured if variety(fields[name]) > 2), 2):
        batches = (tree.tensors(lab.batch(number=number)) for number in range(1 + _FURTHER_BATCHES))
        if identical(fields[one], fields[other]) and all(identical(each[one], each[other]) for each in batches):
            return one, other
    return None


@check("trainer", real_data=True)
def distinct_views(lab: Lab) -> str:
    """The two views or answers that the loss compares are not one and the same.

    Typical cause: the first view is passed twice; one augmented sample is returned as both; chosen equals rejected.
    Cannot see: it where dropout is on, which makes views of its own. Beside a loss with a target it only warns.
    """
    step = passes.training_step(lab)
    tail, _ = heads.tail_of_the_loss(step)
    pairs = [op for op in tail if op.name in traits.COMPARES and sum(x.requires_grad for x in op.operands) > 1]
    is_supervised = bool(passes.target_fields(lab))
    has_views = not is_supervised and not any(step.trace.sources(each.target) for each in losses.comparisons(step))
    if has_views and (names := _equal_inputs(lab, step)):
        hint = "There is nothing to learn from them. Augment the sample once for each view."
        raise Violation("the inputs {!r} and {!r} are the same in every sample".format(*names), hint=hint)
    if not pairs:
        raise NotApplicable("the loss compares no two results of the model")
    for op in (op for op in pairs if _compares_equal_results(lab, step, op)):
        summary = f"the loss compares two results of the model that are always equal, in {op}"
        if not is_supervised:
            raise Violation(summary, at=step.loss_key, hint="Give the model another view or answer for each side.")
        warn(summary)
        break
    return f"the sides of {', '.join(dict.fromkeys(op.name for op in pairs))}"


def _noise_comparisons(step: passes.StepRecord) -> list[tuple[Op, Op]]:
    """Each distance between a prediction and Gaussian noise, with the draw of that."""
    distances = (op for op in step.ops if losses.is_distance(step.trace, op) and heads.has_graph(op))
    draws = ((op, op.maker(each, through=traits.KEEPS_VALUES)) for op in distances for each in op.operands[:2])
    return [(op, draw) for op, draw in draws if draw and draw.name in _GAUSSIAN and not draw.sources]


def _require_the_same_step(step: passes.StepRecord, noise: Op) -> None:
    """Of two like draws of integers, one may not set the amount of noise while only the other is told to the model."""
    draws = [op for op in step.ops if op.name == "randint"]
    for entry in step.entries if len(draws) > 1 else ():
        histories = [set(step.trace.behind(each)) for each in tensors_in(entry.arguments)]
        noised, told = (set().union(*(x for x in histories if (noise in x) == wanted)) for wanted in (True, False))
        for used, other in itertools.permutations(draws, 2):
            is_alike = all(used.arguments.get(key, 0) == other.arguments.get(key, 0) for key in ("low", "high"))
            if is_alike and used in noised - told and other in told - noised:
                raise Violation(
                    "the model is told another step than the one that its input was noised for",
                    found=[f"the noise follows {used}", f"the model is given {other}"],
                    at=step.loss_key,
                    hint="Draw the steps once, and use them for both.",
                )


@check("trainer")
def noise_target(lab: Lab) -> str:
    """Noise that the model is to predict is noise that has gone into its input, at the step that the model is told.

    Typical cause: the noise or the step is drawn once for the input, and again for the target or the model.
    Cannot see: a target that is computed from the noise, such as a velocity, and noise that the dataset draws.
    """
    step = passes.training_step(lab)
    if not (found := _noise_comparisons(step)):
        raise NotApplicable("no target is noise that the step draws")
    for op, draw in found:
        _require_the_same_step(step, draw)
        usual, other = (heads.step_with(lab, {draw: sign * draw.result}) for sign in (1, -1))
        sides = [tensors_in(getattr(heads.counterpart(step, op, each), "operands", [])) for each in (usual, other)]
        if any(one.requires_grad and identical(one, two) for one, two in zip(*sides, strict=False)):
            raise Violation(
                "the model is to predict noise that has no part in its input",
                found=[f"it is drawn by {draw}", f"and compared in {op}"],
                at=step.loss_key,
                hint="Draw the noise once, add it to the input, and make that very tensor the target.",
            )
    return f"the noise of {found[0][1]}"


def _scored_classes(lab: Lab, name: str, ignored: int) -> tuple[set[int], bool, int]:
    """The labels of a field until there are two, whether others were ignored, and the samples that took."""
    seen, has_gaps, size = set[int](), False, lab.batch_size_of(None)
    for number in range(min(-(-len(lab.pool()) // size), _MOST_BATCHES)):
        labels = tree.tensors(lab.batch(number=number))[name]
        seen, has_gaps = seen | set(labels[labels != ignored].tolist()), has_gaps or bool((labels == ignored).any())
        if len(seen) > 1:
            break
    return seen, has_gaps, min((number + 1) * size, len(lab.pool()))


@check("trainer", needs=["forward"], after=["dataset::variety", "pipeline::keeps_variety"], real_data=True)
def scored_labels(lab: Lab) -> str:
    """Beside the labels that the loss ignores, there are labels of at least two classes.

    Typical cause: truncation that cuts every answer off; a reader that falls back to one tag for every word.
    Cannot see: a class that is rarer than the samples that are read. One class in a part of the data only warns.
    """
    try:
        with probing("the training step"):  # it explains a loss that is NaN, and so cannot wait for a finite one
            step = passes.training_step(lab)
    except Undecided as error:
        if isinstance(error.__cause__, NoLossError):
            raise NotApplicable("there is no loss") from None
        raise
    ops = [op for op in step.ops if op.name in traits.CLASS_LOSSES and not op.arguments["target"].is_floating_point()]
    fields = {
        name: op.arguments["ignore_index"]
        for op in ops
        if len(sources := step.trace.sources(op.arguments["target"])) == 1
        for name in sources
    }
    if not fields:
        raise NotApplicable("no field holds the class labels of a loss")
    for name, ignored in fields.items():
        seen, has_gaps, count = _scored_classes(lab, name, ignored)
        at = lab.dataset_key(lab.training_set, "kind")
        if has_gaps and not seen:
            summary = f"every label in {name!r} of {count} samples is {ignored}, which the loss ignores"
            raise Violation(summary, at=at, hint="Look at what masks the labels, and at the length they are cut to.")
        if has_gaps and len(seen) == 1:
            summary = f"apart from {ignored}, every label in {name!r} of {count} samples is {min(seen)}"
            if count == lab.pool().length:
                hint = f"The model learns one answer. Look at how labels are read, and at ignore_index={ignored}."
                raise Violation(summary, at=at, hint=hint)
            warn(summary)
    return f"the classes in {', '.join(fields)}"
