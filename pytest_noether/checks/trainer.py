"""That the loss is finite, and that its gradient reaches everything trainable."""

from collections.abc import Iterator

import torch

from noether import tree
from noether.core.utils.seeding import seeded
from noether.development.gradient_use import trains_without_gradients
from noether.development.rig import MODEL
from pytest_noether.checks.model_state import require_one_device, stranded
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_pipeline
from pytest_noether.probes import passes
from pytest_noether.probes.devices import watch_for
from pytest_noether.probes.gradients import Trial, gradient_trial, is_poisoned, nan_origin
from pytest_noether.probes.pool import Pool
from pytest_noether.probes.search import Positions
from pytest_noether.probes.values import is_finite, numeric
from pytest_noether.registry import check

_SCAN_BUDGET = 2e8


@check("trainer", gate=True)
def finite_loss(lab: Lab) -> str:
    """Each named loss and the total are finite, and the total is one number.

    Typical cause: a logarithm or a division that meets zero; a loss left unreduced.
    Cannot see: a NaN that appears only later in training.
    """
    trial = gradient_trial(lab)
    if trial.bad_losses:
        name, value = next(iter(trial.bad_losses.items()))
        raise Violation(
            f"the loss {name!r} is {value} in step {trial.steps}", found=trial.origin, at=lab.specimen.loss_key
        )
    lab.figure("shapes", lambda: {"loss": ", ".join(trial.losses)})
    return ", ".join(f"{name} {value:.4g}" for name, value in trial.losses.items())


def differentiated(lab: Lab) -> Trial:
    """The gradient trial of a model that is trained by its gradients."""
    trial = gradient_trial(lab)
    if not trial.trainable:
        raise NotApplicable("the model has no trainable parameters")
    if lab.once("gradient-free", lambda: trains_without_gradients(lab.config.model)):
        raise NotApplicable("the optimizer needs no gradients")
    return trial


def _without_conditional(trial: Trial, names: list[str]) -> list[str]:
    if rare := [name for name in names if trial.is_conditional(name)]:
        warn(
            f"{len(rare)} parameters, such as {rare[0]}, were not chosen in {trial.steps} steps, while their siblings were"
        )
    return [name for name in names if name not in rare]


@check("trainer", gate=True)
def gradient_coverage(lab: Lab) -> str:
    """Every trainable parameter gets a finite gradient within a few batches.

    Typical cause: a layer that `forward` never calls; a `detach()` or a trip through NumPy; `sqrt` at zero.
    Cannot see: a layer that a later phase of training switches on, which needs an exemption.
    """
    trial, rig = differentiated(lab), lab.specimen
    if trial.bad_gradients:
        summary = f"the loss is finite, but the gradients of {len(trial.bad_gradients)} parameters are not"
        raise Violation(summary, found=[*trial.origin, *trial.bad_gradients], at=rig.loss_key)
    unreached = [name for name in trial.trainable if name not in trial.sizes]
    if rig.is_lightning:  # what no optimizer holds is not meant to be trained, such as an averaged copy
        held = {parameter for each in rig.optimizers for group in each.param_groups for parameter in group["params"]}
        unreached = [name for name in unreached if rig.trainable[name] in held]
    if unreached := _without_conditional(trial, unreached):
        raise Violation(
            f"{len(unreached)} of {len(trial.trainable)} parameters get no gradient",
            found=unreached,
            at=MODEL,
            hint="Look for a layer that forward() never calls, or a detach() after it.",
        )
    lab.figure("gradients", lambda: trial.sizes)
    return f"{len(trial.sizes)} parameters reached in {trial.steps} steps"


@check("trainer", gate=True)
def nonzero_gradients(lab: Lab) -> None:
    """No gradient stays exactly zero after a few steps. Zero-initialised layers and biases that cancel are fine.

    Typical cause: `round` or `argmax` with no straight-through estimator; a softmax over one value; dead units.
    Cannot see: gradients that are merely tiny.
    """
    trial = differentiated(lab)
    idle = _without_conditional(trial, [name for name in trial.sizes if not trial.active[name]])
    if not trial.active and idle:
        hint = "The loss may compare a value with itself, or all weights may start at zero."
        raise Violation(
            f"all gradients are zero, at a loss of {trial.losses['total']:.4g}", at=lab.specimen.loss_key, hint=hint
        )
    stuck = [name for name in idle if lab.specimen.trainable[name].ndim > 1] or [
        n for n in idle if _moves_the_loss(lab, n)
    ]
    if stuck:
        raise Violation(
            f"the gradients of {len(idle)} of {len(trial.trainable)} parameters are zero in all {trial.steps} steps",
            found=idle,
            at=MODEL,
            hint="After these layers, look for a step function, a saturated activation or a factor of zero.",
        )


def _moves_the_loss(lab: Lab, name: str) -> bool:
    """A bias that a normalisation or a softmax cancels has no gradient, and no effect either."""
    rig, batch = lab.rig(), passes.probe_batch(lab)
    before = passes.loss_value(rig, batch)
    with torch.no_grad():
        rig.trainable[name].add_(torch.randn_like(rig.trainable[name]))
    return abs(passes.loss_value(rig, batch) - before) > passes.rounding(lab) * abs(before)


def _unusual_first(pool: Pool) -> Iterator[int]:
    """Positions of the samples that are extreme in any field, then of all the others."""
    extremes: list[int] = []
    for column in pool.columns.values():
        flat = [
            value.reshape(-1).double().nan_to_num() if value.numel() else torch.zeros(1).double()
            for value in column[: None if pool.largest < 2**14 else 64]
        ]
        table = torch.stack([torch.stack([*v.aminmax(), v.sum(), v.new_tensor(len(v))]) for v in flat])
        table = torch.cat([table, table[:, 1:2] - table[:, :1]], dim=1)
        extremes += [*table.argmin(0).tolist(), *table.argmax(0).tolist()]
    yield from dict.fromkeys([*extremes, *range(len(pool))])


@check("trainer", per=each_pipeline, gate=True, real_data=True)
def every_sample(lab: Lab, subject: Subject) -> str:
    """Rare samples also give a finite loss and gradient. The extreme ones are tried first, then as many as is cheap.

    Typical cause: a label beyond the last class; an empty mask; a token outside the vocabulary.
    Cannot see: samples outside the pool, and ordinary-looking ones where the model is large.
    """
    pool, size = lab.pool(subject.dataset), max(lab.batch_size, 2)
    is_training = subject.dataset == lab.training_set
    if not numeric(lab.batch()).keys() <= numeric(lab.batch(subject.dataset)).keys():
        raise NotApplicable("its batches lack fields of the training batches")
    has_gradients = is_training and not lab.once("gradient-free", lambda: trains_without_gradients(lab.config.model))
    order, faults = list(_unusual_first(pool)), dict[Positions, Exception]()
    count = min(max(int(_SCAN_BUDGET / lab.cost), lab.effort(4, 1)), 128 if is_training else 4)
    with passes.scratch(lab) as rig:
        rig.model.train(is_training)

        def fails(positions: Positions) -> bool:
            batch = lab.batch_of(subject.dataset, positions)
            try:
                with seeded(0):
                    if (
                        is_poisoned(rig, batch)
                        if has_gradients
                        else not is_finite(rig.step(rig.place(batch)).total_loss)
                    ):
                        faults[positions] = Violation(
                            "a batch has no finite loss or gradient", found=nan_origin(rig, batch, 0), at=rig.loss_key
                        )
            except Exception as error:
                faults[positions] = error
            return positions in faults

        batches = [tuple((order * size)[start : start + size]) for start in range(0, len(order), size)][:count]
        culprit = next(filter(fails, batches), None)
        if culprit is None:
            return f"{min(len(batches) * size, len(pool))} samples tried"
        # Filled up with a harmless sample, since the loss may need batches of the configured size.
        harmless = next((p for p in order[::-1][:4] if not fails((p,) * size)), None)
        alone = [] if harmless is None else [p for p in culprit if fails((p, *(harmless,) * (size - 1)))]
        faults[culprit].add_note(
            f"caused by {pool.describe(alone)}" if alone else f"in the batch of {pool.describe(culprit)}"
        )
        raise faults[culprit]


@check("trainer", after=["model::devices"])
def devices(lab: Lab) -> str | None:
    """The loss would not mix CPU and GPU tensors.

    Typical cause: class weights or a mask made inside the loss without a device.
    Cannot see: tensors that the trainer made beforehand.
    """
    if lab.device.type != "cpu":
        return f"it runs on {lab.device}"
    left_behind = stranded(lab)
    with passes.scratch(lab) as rig:
        batch = rig.place(passes.probe_batch(lab))
        with watch_for(rig, tree.tensors(batch).values(), left_behind) as watch:
            rig.step(batch)
    require_one_device(watch.mixups, "the training step")
    return None
