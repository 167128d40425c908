"""How a callback treats the model and the random generators while it evaluates, and what it compares."""

from pytest_noether.engine.findings import NotApplicable, Violation, warn
from pytest_noether.engine.outline import Subject, each_evaluating_callback
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording.inspection import inspection


@check("callback", per=each_evaluating_callback, after=["model::stateless", "model::keeps_mode"])
def leaves_model(lab: Lab, subject: Subject) -> str:
    """An evaluation leaves the weights, the buffers and the mode of the model as they were.

    Typical cause: `model.train()` to sample dropout, which also updates the batch statistics.
    Cannot see: callbacks that read no dataset, or report nothing about the training set. They may mean to change it.
    """
    found = inspection(lab, subject)
    if found.moved:
        summary = f"the callback changes {len(found.moved)} of the model's weights and buffers"
        if not (found.is_silent and subject.dataset == lab.training_set):
            hint = "Evaluation data leaks into the model." + (" It ran in training mode." if found.ran_training else "")
            raise Violation(summary, found=found.moved, names=found.moved, hint=hint)
        warn(f"{summary}, which is right only if it is there to calibrate them")
    if found.switched:
        raise Violation("the callback changes which parameters are trainable", found=found.switched)
    if found.left_training:
        hint = "Later batches and callbacks are then evaluated with dropout on. The loop restores the mode itself."
        raise Violation(f"the callback leaves {found.left_training[0]} in training mode", hint=hint)
    return "weights, buffers and modes before and after a pass"


@check("callback", per=each_evaluating_callback, after=["model::keeps_mode", "callback::leaves_model"])
def eval_mode(lab: Lab, subject: Subject) -> str:
    """Metrics are not computed from a single pass with dropout on.

    Typical cause: `model.train()` before the forward pass, and `model.eval()` after it.
    Cannot see: a callback that makes several passes, as Monte Carlo dropout does.
    """
    found = inspection(lab, subject)
    if not found.calls_model:
        raise NotApplicable("it does not call the model")
    if where := found.lone_dropout:
        hint = "The loop has put the model in eval mode. Leave it there, or average several passes."
        raise Violation("the callback evaluates the model in training mode", found=[f"with {where}"], hint=hint)
    return "it samples several passes in training mode" if found.ran_training else "the model runs in eval mode"


@check("callback", per=each_evaluating_callback, after=["trainer::broadcasting", "trainer::class_axis"])
def comparisons(lab: Lab, subject: Subject) -> str:
    """A metric compares each prediction with its own target, and picks a class along the class axis.

    Typical cause: `(n, 1)` predictions against `(n,)` labels; an argmax over the one logit of a binary classifier.
    Cannot see: metrics that are computed in NumPy, and axes that are swapped and have the same length.
    """
    found = inspection(lab, subject)
    if not (found.comparisons or found.slips):
        raise NotApplicable("no torch operation compares a prediction with a target")
    for slip, where, hint in found.slips:
        raise Violation(f"the metric {slip}", found=[where], hint=hint)
    return f"{found.comparisons} comparisons"


@check("callback", per=each_evaluating_callback)
def leaves_randomness(lab: Lab, subject: Subject) -> str:
    """An evaluation does not leave a global generator at a fixed seed.

    Typical cause: `torch.manual_seed(0)` for repeatable validation noise.
    Cannot see: callbacks that read no dataset. It only warns in a loop that seeds every update, as ours does.
    """
    found = inspection(lab, subject)
    for name in found.reseeded[:1]:
        summary = f"the evaluation leaves the global generator of {name} at a fixed seed"
        hint = "Use a generator of its own, or torch.random.fork_rng()."
        if not found.is_harmless_to_reseed:
            raise Violation(summary, found=["every later epoch then draws the same random numbers"], hint=hint)
        warn(f"{summary}. {hint}")
    return "the generators of torch, NumPy and random after passes with two seeds"
