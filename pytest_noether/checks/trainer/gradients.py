"""That the loss is finite, and that its gradient reaches everything trainable."""

from collections.abc import Callable
from typing import Any

from noether_base.seeding import seeded
from pytest_noether.analysis import gradients, intent, losses
from pytest_noether.analysis.alterations import influence_of_weights
from pytest_noether.engine.findings import Violation, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY, Trainable
from pytest_noether.recording import passes


@check(
    "trainer",
    provides="loss",
    after=["dataset::finite", "model::output_keys", "model::contract", "trainer::scored_labels"],
)
def finite_loss(lab: Lab) -> str:
    """Each named loss and the total are finite, and the total is one number.

    Typical cause: a logarithm or a division that meets zero; a loss left unreduced.
    Cannot see: a NaN that appears only later in training.
    """
    trial = gradients.gradient_trial(lab)
    for name, value in trial.bad_losses.items():
        summary = f"the loss {name!r} is {value} in step {trial.steps}"
        raise Violation(summary, found=trial.origin, at=lab.shared_model().loss_key)
    lab.figure("shapes", lambda: {"loss": ", ".join(trial.losses)})
    return ", ".join(f"{name} {value:.4g}" for name, value in trial.losses.items())


def _unexcused(lab: Lab, trial: gradients.Trial, idle: list[str]) -> list[str]:
    """Those of the parameters without a gradient that no deliberate design explains. The others are warned of."""
    step = passes.training_step(lab)
    is_routed = gradients.routes(step)
    trained = {parameter for name, parameter in step.parameters.items() if name in trial.active}
    with lab.restored() as model:
        in_eval_mode = {name for name, module in model.module.named_modules() if not module.training}
    unreached = [name for name in idle if trained and name not in trial.sizes]
    teachers = [n for n in unreached if n.rpartition(".")[0] in in_eval_mode or gradients.is_teacher(step, n, trained)]
    # A layer that the loss is computed from, and that gets no gradient, is cut off and not spare.
    unused = [name for name in unreached if not intent.is_read_by(step.ops, step.parameters.get(name))]
    offsets = [n for n in unreached if intent.is_read_by(intent.behind_derivatives(step), step.parameters.get(n))]
    if offsets and _are_redundant(lab, offsets):
        idle = [name for name in idle if name not in offsets]
    if trained:
        off = intent.switched_off(lab, idle, lambda other: set(gradients.gradient_trial(other).active))
        idle = [name for name in idle if name not in off]
    zeroed = intent.behind_zero_factors(step) if trained else []
    excuses: dict[str, Callable[[str], bool]] = {
        f"were not chosen in {trial.steps} steps, while their siblings were": (
            lambda name: trial.is_conditional(name, is_routed=is_routed)
        ),
        "look like a teacher's, and get no gradient; freeze them to say so": teachers.__contains__,
        "get a gradient only later in the run": lambda name: name in gradients.active_later(lab),
        "come with a library's model and are not used; freeze or remove them, or DistributedDataParallel stops": (
            lambda name: name in unused and intent.is_spare_part(model.module, name, set(trial.active))
        ),
        "are used only by a branch of forward() that is not taken; freeze them, or DistributedDataParallel stops": (
            lambda name: name in unused and intent.is_behind_an_option(model.module, name, step)
        ),
        "compute an output of the last block that nothing reads; freeze them, or DistributedDataParallel stops": (
            lambda name: name in unused and intent.ends_a_stack(model.module, name, step, set(trial.active))
        ),
        "are trained only by a term of the loss that is multiplied by zero": (
            lambda name: name in trial.sizes and intent.is_read_by(zeroed, step.parameters.get(name))
        ),
    }
    for text, applies in excuses.items():
        if excused := list(filter(applies, idle)):
            warn(f"{len(excused)} parameters, such as {excused[0]}, {text}", names=excused)
            idle = [name for name in idle if name not in excused]
    return idle


def _are_redundant(lab: Lab, names: list[str]) -> bool:
    """Whether these are biases that a normalisation, a softmax or a derivative cancels in the loss."""
    if any(lab.shared_model().trainable[name].ndim > 1 for name in names):
        return False

    def own_loss(model: Trainable, batch: Any, seed: int = 0) -> float:
        """A critic's bias may cancel in its own loss, and move the generator's."""
        with seeded(seed):
            result, weights = model.step(model.place(batch)), {model.trainable[name] for name in names}
        own = [each.loss for each in result.backward_passes if weights.intersection(losses.held_by(each.stepped))]
        return sum(float(loss.detach()) for loss in own or [result.total_loss])

    return not influence_of_weights(lab, names, (0, 1), own_loss, passes.rounding(lab))


@check(
    "trainer",
    provides="gradients",
    after=["dataset::finite", "dataset::variety", "model::inputs_matter", "trainer::uses_targets"],
)
def gradient_coverage(lab: Lab) -> str:
    """Each trainable parameter gets a finite gradient other than zero within a few batches, and there is one.

    Typical cause: a layer that `forward` never calls; a `detach()` or a trip through NumPy; `round` or `argmax` with
    no straight-through estimator; `sqrt` at zero.
    Cannot see: gradients that are merely tiny, and a layer that a callback switches on. Idle experts, teachers, spare
    layers of a library's model or of a stack's last block, and layers that wait for a later step or for another option
    only warn. A zero in the config excuses.
    """
    model = lab.shared_model()
    if not gradients.gradient_trial(lab).trainable and not model.is_declared_frozen:
        count = len(list(model.module.parameters()))
        raise Violation(
            "the model has a loss, and nothing to train",
            found=[f"all {count} parameters have requires_grad=False" if count else "it has no parameters"],
            at=MODEL_KEY,
            hint="Look for a freeze that is never undone. If the model is meant to stay fixed, set `is_frozen: true`.",
        )
    gradients.require_gradients(lab)
    trial = gradients.gradient_trial(lab)
    if trial.bad_gradients:
        summary = f"the loss is finite, but the gradients of {len(trial.bad_gradients)} parameters are not"
        raise Violation(summary, found=[*trial.origin, *trial.bad_gradients], at=model.loss_key)
    parameters = model.trainable
    # An empty parameter only tells a module its device.
    idle = [name for name in trial.trainable if not trial.active[name] and parameters[name].numel()]
    if idle and model.owns_optimizers:  # what no optimizer holds, such as an averaged copy, is not meant to train
        held = losses.held_by(model.optimizers)
        idle = [name for name in idle if name in trial.sizes or parameters[name] in held]
    idle = idle and _unexcused(lab, trial, idle)
    unreached, zero = ([name for name in idle if (name in trial.sizes) is is_reached] for is_reached in (False, True))
    if zero and not trial.active:
        summary = f"all gradients are zero, at a loss of {trial.losses['total']:.4g}"
        hint = "The loss may compare a value with itself, or all weights may start at zero."
        raise Violation(summary, at=model.loss_key, hint=hint)
    faults, total = {}, len(trial.trainable)
    if unreached:
        hint = "Look for a layer that forward() never calls, a detach() after it, or an output that the loss omits."
        faults[f"{len(unreached)} of {total} parameters get no gradient"] = hint
    if zero := [] if not zero or _are_redundant(lab, zero) else zero:
        hint = "After the layers with zero gradients, look for a step function, saturation or a factor of zero."
        faults[f"the gradients of {len(zero)} of {total} parameters are zero in all {trial.steps} steps"] = hint
    if faults:
        names, hint = [*unreached, *zero], " ".join(faults.values())
        raise Violation(", and ".join(faults), found=names, names=names, at=MODEL_KEY, hint=hint)
    lab.figure("gradients", lambda: trial.sizes)
    return f"{len(trial.sizes)} parameters reached in {trial.steps} steps"
