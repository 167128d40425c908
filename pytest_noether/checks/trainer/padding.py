"""That the loss leaves the padding out."""

import contextlib
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from noether_base import tree
from pytest_noether.analysis import losses
from pytest_noether.analysis.padding import find_padding
from pytest_noether.analysis.recollation import SteadyBatches
from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, fail, probing
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes
from pytest_noether.recording.values import identical, numeric

_FAINT = 0.01
"""A gradient below this share of that at real positions is a regulariser's, and not a target's."""
_MOST_TRAINED = 0.5
"""The share of the padding that may be trained, such as a first position that stands for the end."""


def _padded_positions(batches: SteadyBatches, positions: Sequence[int]) -> list[Tensor]:
    """For each padded length, the positions that are padding in every field of that length."""
    fields, found = numeric(batches(positions)), dict[int, Tensor]()
    singles = [numeric(batches([position])) for position in positions]
    for name, value in fields.items():
        alone = [single[name] for single in singles if name in single and single[name].ndim == value.ndim]
        if value.ndim < 2 or not len(value) == len(alone) == len(singles) or any(len(each) != 1 for each in alone):
            continue
        is_at_end = all(identical(row[: own.shape[1]], own[0]) for row, own in zip(value, alone, strict=True))
        beyond = (torch.arange(value.shape[1]) >= torch.tensor([[own.shape[1]] for own in alone])) & is_at_end
        found[value.shape[1]] = found.get(value.shape[1], beyond) & beyond
    if (marked := find_padding(fields)) is not None:
        found[marked.real.shape[1]] = ~marked.real
    return [padded for padded in found.values() if padded.sum() >= 2]


def _by_position(values: Tensor, samples: int, width: int) -> Tensor | None:
    """As samples by positions by the rest, from a layout with the positions second, last or flattened."""
    if values.shape[:2] == (samples, width) or values.shape[:1] == (samples * width,):
        return values.reshape(samples, width, -1)
    return values.transpose(1, 2) if values.ndim == 3 and values.shape[::2] == (samples, width) else None


def _meets_a_target_per_position(step: passes.StepRecord, output: Tensor, positions: int) -> bool:
    """A softmax over the positions, as for the start of an answer, has a gradient at all of them."""
    maker = step.trace.maker(output)
    later = step.trace.after([maker] if maker else []) & set(step.ops)
    given = (tensor for op in later for tensor in op.operands if not tensor.requires_grad)
    return any(step.trace.sources(tensor) and tensor.numel() >= positions for tensor in given)


def _is_hidden(step: passes.StepRecord, output: Tensor, outputs: Iterable[Tensor]) -> bool:
    """Whether further weights make another output of it, as of attention weights. The loss then meets that one."""
    maker = step.trace.maker(output)
    later = step.trace.after([maker] if maker else [])
    weighted = [op for op in later if any(isinstance(operand, nn.Parameter) for operand in op.operands)]
    beyond = {*weighted, *step.trace.after(weighted)}
    return any(other.ndim and step.trace.maker(other) in beyond for other in outputs)


def _trained(step: passes.StepRecord, output: Tensor, masks: list[Tensor]) -> Tensor | None:
    """For each padded position of an output, whether the loss has a gradient there."""
    # A model of the next token is given the sequence without its last one.
    masks = [*masks, *(mask[:, :-1] for mask in masks)]
    masks.sort(key=lambda mask: mask.shape != output.shape[:2])  # the classes may be as many as another field's steps
    padded = next((mask for mask in masks if _by_position(output, *mask.shape) is not None), None)
    if padded is None or not _meets_a_target_per_position(step, output, padded[:, 1:].numel()):
        return None
    slope = losses.slope(step, output)
    if slope is None or (table := _by_position(slope.cpu(), *padded.shape)) is None:
        return None
    sizes = table.abs().amax(-1)
    return sizes[padded] > _FAINT * sizes[~padded].mean()


def _trained_outputs(lab: Lab, batches: SteadyBatches, positions: Sequence[int]) -> dict[str, Tensor] | None:
    """That for each output with a value for each position; `None` if these samples need no padding."""
    if not (masks := _padded_positions(batches, positions)):
        return None
    with lab.restored() as model:
        with probing(f"a batch of {len(positions)} chosen samples"):  # which may be rows of a wider one
            step = passes.traced_step(model, batches(positions))
        outputs = tree.tensors(step.calls[-1].output if step.calls else ())
        final = {name: each for name, each in outputs.items() if not _is_hidden(step, each, outputs.values())}
        return {name: flags for name, each in final.items() if (flags := _trained(step, each, masks)) is not None}


def _has_a_length_of_its_own(lab: Lab, batches: SteadyBatches, name: str) -> bool:
    """Whether an output keeps its size for each sample in a batch of the shortest ones, which is less wide."""

    def sizes(positions: Sequence[int]) -> tuple[set[int], list[float]]:
        with lab.restored() as model:
            step = passes.traced_step(model, batches(positions))
        widths = {field.shape[1] for field in numeric(step.batch).values() if field.ndim > 1}
        outputs = tree.tensors(step.calls[-1].output)
        return widths, [outputs[name].numel() / len(positions)] if name in outputs else []

    with contextlib.suppress(Undecided), probing("a batch of the two shortest samples"):
        (widths, size), (narrower, other) = sizes(batches.positions), sizes(batches.positions[:2])
        padded = {mask.shape[1] for mask in _padded_positions(batches, batches.positions)}
        return size == other and padded <= widths - narrower
    return False


@check("trainer", after=["model::independence", "model::ignores_padding"])
def ignores_padding(lab: Lab) -> str:
    """The loss does not train the outputs at padded positions.

    Typical cause: labels padded with a real class instead of the ignored index; a mean over the padded length.
    Cannot see: batches that are not batch-first, and padding that is done by the dataset and marked by nothing.
    """
    if passes.probe_size(lab) == 1:
        raise NotApplicable("the samples cannot share a batch")
    batches = SteadyBatches(lab, lab.effort(6, 3))
    if (judged := _trained_outputs(lab, batches, batches.positions)) is None:
        raise NotApplicable("the batch has no padding")
    if not judged:
        raise NotApplicable("no output with a target has a value for each padded position")
    for name, trained in judged.items():
        if trained.double().mean() <= _MOST_TRAINED or _has_a_length_of_its_own(lab, batches, name):
            continue
        # An axis may have the padded length by chance, and then not for shorter samples.
        again = _trained_outputs(lab, batches, batches.positions[:-1])
        if again is None or (name in again and again[name].double().mean() > _MOST_TRAINED):
            summary = f"the loss trains {name!r} at {int(trained.sum())} of {len(trained)} padded positions"
            hint = "Pad the labels with the loss's ignore_index, or mask the loss."
            fail(name, Violation(summary, at=lab.shared_model().loss_key, hint=hint))
    return f"the padded positions of {', '.join(judged)}"
