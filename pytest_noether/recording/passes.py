"""Traced forward passes and training steps, and the roles of a batch's fields."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from noether_base import tree
from noether_base.building.routing import WHOLE_BATCH, ForwardSignature, pick
from noether_base.errors import KeyPath
from noether_base.seeding import seeded
from pytest_noether.devices.exactness import kernel_error
from pytest_noether.engine.exemptions import is_stage_skipped
from pytest_noether.engine.findings import NotApplicable, Undecided, probing
from pytest_noether.lab import Lab
from pytest_noether.project import Losses, Trainable
from pytest_noether.recording.calls import Entry, Tap
from pytest_noether.recording.layers import Call, Substitute, output_of
from pytest_noether.recording.ops import Alter, Op, OpTrace, uncompiled
from pytest_noether.recording.values import ABOVE_NOISE, numeric, tolerance

_MOST_SHAPES, _MOST_STEPS = 8, 16
"""Limits on effort."""
_AS_IF_TRAINED = 0.05
"""Relative and absolute noise: about the size of the weights that torch gives a small layer."""


@dataclass
class ForwardRecord:
    """What happened in one forward pass."""

    batch: Any
    """The copy that the code was given. `trace.named` holds its tensors as they came."""
    trace: OpTrace
    calls: list[Call]
    """The outermost calls into the model, with what each returned."""
    entries: list[Entry]
    """The same calls with their arguments, where it is a training step that makes them."""
    output: Any
    parameters: dict[str, Tensor]
    """Those that require a gradient, with any that the pass has added."""

    @property
    def inside(self) -> list[Op]:
        """The operations of the model, without those of a training step around it."""
        return [op for op in self.trace.ops if op.layer is not None]


@dataclass
class StepRecord(ForwardRecord):
    """What happened in one training step."""

    losses: Losses
    ops: list[Op]
    """Those that the total loss was computed from."""
    loss_key: KeyPath


@contextlib.contextmanager
def tracing(
    model: Trainable, batch: Any, substitute: Substitute | None = None, alter: Alter | None = None
) -> Iterator[ForwardRecord]:
    """The record of a block that runs the model on the record's `batch`. It outlives an error."""
    placed = model.place(batch)
    with (
        Tap(model, placed, substitute) as tap,
        OpTrace(tree.tensors(placed), tap, alter) as trace,
        model.watching_arrivals(placed, trace.adopt),
    ):
        yield ForwardRecord(placed, trace, tap.calls, tap.entries, None, {})


def traced_forward(model: Trainable, batch: Any) -> ForwardRecord:
    with tracing(model, batch) as run:
        run.output = model.forward(run.batch)
    run.parameters = model.trainable
    return run


def traced_step(
    model: Trainable, batch: Any, substitute: Substitute | None = None, alter: Alter | None = None
) -> StepRecord:
    with tracing(model, batch, substitute, alter) as run:
        losses = model.step(run.batch)
    output, ops = output_of(run.calls), run.trace.behind(losses.total_loss)
    return StepRecord(
        run.batch, run.trace, run.calls, run.entries, output, model.trainable, losses, ops, model.loss_key
    )


@contextlib.contextmanager
def preserving(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Put their values back after the block. It goes through `.data`, so that graphs which saved them stay valid."""
    saved = [(tensor, tensor.detach().clone()) for tensor in tensors]
    try:
        yield
    finally:
        for tensor, before in saved:
            tensor.data = before


@contextlib.contextmanager
def swapped(values: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Give tensors other values for the length of a block."""
    originals = {tensor: tensor.data for tensor in values}
    try:
        for tensor, other in values.items():
            tensor.data = other
        yield
    finally:
        for tensor, before in originals.items():
            tensor.data = before


@contextlib.contextmanager
def shaken(parameters: Iterable[Tensor], relative: float, absolute: float = 0.0) -> Iterator[None]:
    """Add noise to parameters for the length of a block."""
    with swapped({p: p.data + (relative * p.data.abs() + absolute) * torch.randn_like(p.data) for p in parameters}):
        yield


def as_if_trained(model: Trainable) -> contextlib.AbstractContextManager[None]:
    """Other weights for a block, since the initial ones may cancel what trained ones would not."""
    return shaken(model.trainable.values(), _AS_IF_TRAINED, _AS_IF_TRAINED)


def probe_size(lab: Lab, dataset: str | None = None) -> int:
    """The configured batch size. In place of one it is two, if samples of any shapes can share a batch."""
    pool = lab.pool(dataset)

    def measure() -> int:
        by_shapes = {tuple(value.shape for value in each.values()): at for at, each in enumerate(pool.fields)}
        with contextlib.suppress(Undecided), probing("a batch of two"):
            for position in [1, *by_shapes.values()][:_MOST_SHAPES]:
                lab.batch_of(pool.name, (0, position))
            return 2
        return 1

    return (
        lab.batch_size
        if lab.batch_size > 1 or not lab.project.has_samples
        else lab.once(("probe size", pool.name), measure)
    )


def traced_size(lab: Lab) -> int:
    """That size; a smaller one where a traced pass, which keeps every tensor, would be costly."""
    return lab.effort(probe_size(lab), min(probe_size(lab), 2))


def probe_batch(lab: Lab) -> Any:
    """The first training batch, of the size for a traced pass."""
    size = traced_size(lab)
    # Kept, since a pipeline with a generator of its own would not make it again.
    return tree.clone(lab.once("probe batch", lambda: lab.batch(size=size)))


def is_called_by_the_step(lab: Lab) -> bool:
    """Whether only the training step knows how to call the model, so that a forward pass runs that code too."""
    return lab.shared_model().input_names(lab.batch()) is None


def eval_pass(lab: Lab) -> ForwardRecord:
    def run() -> ForwardRecord:
        evaluate(lab.shared_model(), probe_batch(lab))  # fills any cache, and shows whether the model needs autograd
        with lab.shared_model().evaluating():
            return traced_forward(lab.shared_model(), probe_batch(lab))

    return lab.once("eval pass", run, per_weights=True)


def training_pass(lab: Lab) -> ForwardRecord:
    def run() -> ForwardRecord:
        batch = probe_batch(lab)  # shared work inside the block would cost a copy of the weights
        with lab.restored(keeps_graph=True) as model:
            return traced_forward(model, batch)

    return lab.once("training pass", run, per_weights=True)


def training_step(lab: Lab) -> StepRecord:
    def run() -> StepRecord:
        batch = probe_batch(lab)
        with lab.restored(keeps_graph=True) as model:
            return traced_step(model, batch)

    return lab.once("training step", run, per_weights=True)


@contextlib.contextmanager
def further_steps(lab: Lab, first: int = 1) -> Iterator[Iterator[StepRecord]]:
    """Steps on the training batches from number `first` on, each taken when it is asked for. No weight changes."""

    def steps(model: Trainable) -> Iterator[StepRecord]:
        for number in range(first, lab.effort(_MOST_STEPS, 4)):
            yield traced_step(model, lab.batch(number=number))
            model.advance()

    with lab.restored() as model:
        yield steps(model)


def evaluate(model: Trainable, batch: Any, seed: int = 0) -> Any:
    """What the model returns in eval mode."""
    with seeded(seed), Tap(model, batch):
        return model.predict(batch)


def outputs(model: Trainable, batch: Any, seed: int = 0) -> dict[str, Tensor]:
    """The numbers that the model gives in eval mode."""
    return numeric(evaluate(model, batch, seed))


def outputs_of_the_model_alone(lab: Lab, run: ForwardRecord, seed: int = 0) -> dict[str, Tensor]:
    """The shared model's outputs for the batch of an `eval_pass`, without a training step's code around it."""
    if not is_called_by_the_step(lab):
        return outputs(lab.shared_model(), probe_batch(lab), seed)
    with seeded(seed), uncompiled(), lab.shared_model().evaluating(), probing("the step's calls on their own"):
        return numeric({entry.name: entry() for entry in run.entries})


def loss_value(model: Trainable, batch: Any, seed: int = 0) -> float:
    """The total loss in the model's present mode, with the same random numbers for the same seed."""
    with seeded(seed):
        return float(model.step(model.place(batch)).total_loss.detach())


def rounding(lab: Lab) -> float:
    """The relative difference that the lowest precision in the model explains, or on a GPU its measured noise."""

    def measure() -> float:
        run = eval_pass(lab)
        dtypes = {op.result.dtype for op in run.trace.ops if isinstance(op.result, Tensor)}
        dtypes |= {value.dtype for value in numeric(run.output).values()}  # TorchScript is not traced
        is_on_a_gpu = lab.device.type != "cpu" and torch.float32 in dtypes
        noise = ABOVE_NOISE * kernel_error(lab.device, {op.name for op in run.trace.ops}) if is_on_a_gpu else 0.0
        return max(tolerance(torch.float64), *map(tolerance, dtypes), noise)

    return lab.once("rounding", measure)


@dataclass(frozen=True)
class Roles:
    inputs: list[str]
    targets: list[str]


def _leaves_under(names: Any, parts: Any) -> list[str]:
    return [n for n in names if any(part in (n, WHOLE_BATCH) or n.startswith(f"{part}.") for part in parts or ())]


def stated_roles(lab: Lab, names: Any) -> Roles:
    """The roles of these fields as far as the config shows, with no model built. A tuple ends in its target."""
    inputs, targets = lab.project.declared_inputs, lab.project.declared_targets
    parts = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if len(parts) > 1 and all(part.isdigit() for part in parts):
        parts.sort(key=int)
        inputs, targets = inputs or parts[:-1], targets or parts[-1:]
    return Roles(_leaves_under(names, inputs), _leaves_under(names, targets))


def input_fields(lab: Lab) -> list[str]:
    """The numeric fields of a batch that are handed to the model."""
    batch = lab.batch()
    parts = lab.shared_model().input_names(batch)
    if parts is not None and not tree.is_object(batch):
        return _leaves_under(numeric(batch), parts)
    if parts is not None and WHOLE_BATCH not in parts:  # a property, such as `x_dict`, gathers fields of other names
        given = set(map(id, tree.tensors(pick(batch, parts)).values()))
        gathered = [name for name, tensor in tree.tensors(batch).items() if id(tensor) in given]
        return _leaves_under(numeric(batch), [*parts, *gathered])
    run = eval_pass(lab)
    reached = {name for op in run.inside for name in op.sources} | handed_over(run)
    return [name for name in numeric(batch) if name in reached]


def handed_over(run: ForwardRecord) -> set[str]:
    """The fields that are arguments of a call into the model, each on its own and not inside a container."""
    given = [value for entry in run.entries for value in (*entry.arguments[0], *entry.arguments[1].values())]
    return {name for value in given for name in run.trace.sources(value)}


def offered(run: ForwardRecord) -> set[str]:
    """Those of them that only end up in the `**kwargs` of a `forward`, which may serve several kinds of model."""
    named, extra = set[str](), set[str]()
    for entry in run.entries:
        known, (args, kwargs) = ForwardSignature(entry.module).names, entry.arguments
        for key, value in (*enumerate(args), *kwargs.items()):
            (named if isinstance(key, int) or key in known else extra).update(run.trace.sources(value))
    return extra - named


def target_fields(lab: Lab) -> list[str]:
    """The declared targets; without any, the fields that reach the loss and not the model."""
    batch = lab.batch()
    if (declared := lab.shared_model().target_names(batch)) and declared != [WHOLE_BATCH]:
        return _leaves_under(numeric(batch), declared)
    step, inputs = training_step(lab), input_fields(lab)
    read = step.trace.sources(step.losses.total_loss)
    return [name for name in numeric(batch) if name in read and name not in inputs]


@contextlib.contextmanager
def borrowing_the_model(lab: Lab, stage: str) -> Iterator[None]:
    """For a check of the data that needs to see a later stage at work. That stage's own checks report its failures."""
    is_off = any(is_stage_skipped(name, lab.document.values, lab.settings) for name in ("model", stage))
    if not lab.outline.has(stage) or is_off or lab.requirements.unmet_for(stage):
        raise NotApplicable(f"cannot decide without the {stage} stage")
    with probing(f"the {stage} stage"):
        yield
