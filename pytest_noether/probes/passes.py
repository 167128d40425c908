"""Traced forward passes and training steps, and the roles of a batch's fields."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from noether import tree
from noether.adapters.routing import WHOLE_BATCH
from noether.adapters.trainer import PlainTrainer
from noether.core.utils.seeding import seeded
from noether.development.layers import ForwardTap
from noether.development.rig import Rig
from noether.training.trainers.types import TrainerResult
from pytest_noether.exemptions import is_stage_skipped
from pytest_noether.findings import NotApplicable
from pytest_noether.lab import Lab, awaken
from pytest_noether.probes.ops import Op, OpTrace
from pytest_noether.probes.values import numeric, tolerance


@dataclass
class Pass:
    """One traced run. `batch` is the copy that the code was given."""

    batch: Any
    trace: OpTrace
    tap: ForwardTap
    output: Any


@dataclass
class Step(Pass):
    result: TrainerResult
    ops: list[Op]
    """Those that the total loss was computed from."""
    rig: Rig


def traced_forward(rig: Rig, batch: Any) -> Pass:
    placed = rig.place(batch)
    with ForwardTap(rig.model) as tap, OpTrace(tree.tensors(placed), tap) as trace:
        output = rig.forward(placed)
    return Pass(placed, trace, tap, output)


def traced_step(rig: Rig, batch: Any) -> Step:
    placed = rig.place(batch)
    with ForwardTap(rig.model) as tap, OpTrace(tree.tensors(placed), tap) as trace:
        result = rig.step(placed)
    return Step(placed, trace, tap, tap.output, result, trace.behind(result.total_loss), rig)


@contextlib.contextmanager
def scratch(lab: Lab) -> Iterator[Rig]:
    """A model like the specimen that may be run in training mode. A heavy one is the specimen, put back afterwards."""
    if not lab.is_heavy:
        yield awaken(lab.rig())
        return
    rig = lab.specimen
    buffers = [(buffer, buffer.clone()) for buffer in rig.model.buffers()]
    rig.model.train()
    try:
        yield rig
    finally:
        rig.model.zero_grad()
        for buffer, before in buffers:
            buffer.data.copy_(before)  # through .data, so that graphs which saved the buffer stay valid


def probe_batch(lab: Lab) -> Any:
    """The configured batch; a smaller one where a traced pass, which keeps every tensor, would be costly."""
    return lab.batch(size=lab.effort(max(lab.batch_size, 2), 2))


def eval_pass(lab: Lab) -> Pass:
    def run() -> Pass:
        lab.specimen.evaluate(probe_batch(lab))  # fills any cache, and shows whether the model needs autograd
        with lab.specimen.evaluating():
            return traced_forward(lab.specimen, probe_batch(lab))

    return lab.once("eval pass", run)


def training_step(lab: Lab) -> Step:
    def run() -> Step:
        with scratch(lab) as rig:
            return traced_step(rig, probe_batch(lab))

    return lab.once("training step", run)


def outputs(rig: Rig, batch: Any, seed: int = 0) -> dict[str, torch.Tensor]:
    """The numbers that the model gives in eval mode."""
    with seeded(seed):
        return numeric(rig.evaluate(batch))


def loss_value(rig: Rig, batch: Any, seed: int = 0) -> float:
    """The total loss in the model's present mode, with the same random numbers for the same seed."""
    with seeded(seed):
        return float(rig.step(rig.place(batch)).total_loss.detach())


def rounding(lab: Lab) -> float:
    """The relative difference that the lowest precision in the model explains, if it is below float32's."""
    dtypes = {op.result.dtype for op in eval_pass(lab).trace.ops if isinstance(op.result, torch.Tensor)}
    uses_tf32 = lab.device.type == "cuda"  # convolutions do by default
    return max([*map(tolerance, dtypes), tolerance(torch.float16) if uses_tf32 else 0.0])


def has_convolution(lab: Lab) -> bool:
    return any(op.name.startswith(("conv", "avg_pool", "max_pool")) for op in eval_pass(lab).trace.ops)


@dataclass(frozen=True)
class Roles:
    inputs: list[str]
    targets: list[str]


def _leaves_under(names: Any, parts: Any) -> list[str]:
    return [n for n in names if any(part in (n, WHOLE_BATCH) or n.startswith(f"{part}.") for part in parts or ())]


def stated_roles(lab: Lab, names: Any) -> Roles:
    """The roles of these fields as far as the config shows, without building a model. In a tuple, the last is the target."""
    model, trainer = lab.config.model, lab.config.trainer
    inputs = getattr(model, "forward_properties", None) or getattr(trainer, "forward_properties", None)
    targets = getattr(trainer, "target_properties", None)
    parts = list(dict.fromkeys(name.partition(".")[0] for name in names))
    if len(parts) > 1 and all(part.isdigit() for part in parts):
        parts.sort(key=int)
        inputs, targets = inputs or parts[:-1], targets or parts[-1:]
    return Roles(_leaves_under(names, inputs), _leaves_under(names, targets))


def input_fields(lab: Lab) -> list[str]:
    """The numeric fields of a batch that are handed to the model."""
    batch = lab.batch()
    parts = lab.specimen.input_names(batch)
    if parts is not None:
        return _leaves_under(numeric(batch), parts)
    reached = {name for op in eval_pass(lab).trace.ops if op.layer is not None for name in op.sources}
    return [name for name in numeric(batch) if name in reached]


def target_fields(lab: Lab) -> list[str]:
    """The declared targets; without any, the fields that reach the loss and not the model."""
    rig, batch = lab.specimen, lab.batch()
    names = list(numeric(batch))
    is_routed = isinstance(rig.trainer, PlainTrainer) and not rig.is_lightning
    declared = rig.trainer.route(batch, rig.model)[1] if is_routed else rig.trainer.target_properties  # type: ignore[attr-defined]
    if declared:
        return _leaves_under(names, declared)
    step, inputs = training_step(lab), input_fields(lab)
    return [name for name in names if name in step.trace.sources(step.result.total_loss) and name not in inputs]


@contextlib.contextmanager
def borrowing_the_model(lab: Lab, stage: str) -> Iterator[None]:
    """For a check of the data that needs to see a later stage at work. That stage's own checks report its failures."""
    is_off = any(is_stage_skipped(name, lab.document.values, lab.settings) for name in ("model", stage))
    if not lab.outline.has(stage) or is_off or lab.requirements.unmet_for(stage):
        raise NotApplicable(f"cannot decide without the {stage} stage")
    try:
        yield
    except Exception as error:
        raise NotApplicable(f"cannot decide, since the {stage} stage does not run") from error
