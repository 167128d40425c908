"""The model's state: what changes it, and what saves it."""

import io
from functools import partial

import torch

from noether_base.internals import hook_counts
from pytest_noether.analysis.held import loose_tensors
from pytest_noether.analysis.influence import agree_exactly, influence
from pytest_noether.engine.findings import NotApplicable, Violation
from pytest_noether.engine.outline import has_components
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.project import Trainable
from pytest_noether.recording import passes
from pytest_noether.recording.calls import Tap
from pytest_noether.recording.state import differing, weights
from pytest_noether.recording.values import identical, numeric


@check("model")
def stateless(lab: Lab) -> str:
    """A forward pass in eval mode changes no parameter or buffer.

    Typical cause: running statistics or a codebook updated without asking `self.training`.
    Cannot see: state outside the `state_dict`, unless it changes the output.
    """
    model = lab.shared_model()
    run = passes.eval_pass(lab)  # a cache may fill once
    passes.evaluate(model, lab.batch(size=lab.effort(lab.batch_size, 2), number=1))  # so that "the last batch" differs
    if not (before := weights(model.module)):
        raise NotApplicable("the model has no parameters or buffers")
    passes.outputs_of_the_model_alone(lab, run)
    if moved := differing(before, weights(model.module)):
        summary = f"a forward pass in eval mode changes {len(moved)} entries of the state"
        hint = "Validation data leaks into the model. Update `if self.training`."
        raise Violation(summary, found=moved, names=moved, hint=hint)
    return f"{len(before)} entries of the state_dict stay as they are"


@check("model")
def steady_hooks(lab: Lab) -> str:
    """Forward passes do not pile up hooks on the layers or the parameters.

    Typical cause: `register_forward_hook` inside `forward`, with a handle that is never removed.
    Cannot see: global hooks, and lists of the model's own that grow.
    """
    batch = passes.probe_batch(lab)
    with lab.restored() as model:

        def after_a_pass() -> dict[str, int]:
            with Tap(model, batch):
                model.forward(model.place(batch))
            return hook_counts(model.module)

        first, second = after_a_pass(), after_a_pass()  # the first pass may set hooks up
        third = second if second == first else after_a_pass()
    if growing := [name for name, count in first.items() if count < second.get(name, 0) < third.get(name, 0)]:
        raise Violation(
            f"every forward pass leaves another hook on {growing[0] or 'the model'}",
            found=growing[1:],
            hint="Each runs in all later passes, and keeps its tensors. Register it once, or remove its handle.",
        )
    return f"a steady {sum(third.values())} hooks"


@check("model", when=has_components, after=["model::registered", "model::repeatable", "model::stateless"])
def reloads(lab: Lab) -> str:
    """A fresh model that loads the `state_dict` gives the same outputs.

    Typical cause: a random projection or running statistic kept as a plain attribute or a non-persistent buffer.
    Cannot see: state that only a later phase of training sets.
    """
    batch, rounding, fresh = passes.probe_batch(lab), passes.rounding(lab), lab.fresh_model(variant=1)
    with lab.restored() as model:
        with Tap(model, batch):  # training mode moves running statistics off their defaults
            model.forward(model.place(batch))
        state = model.module.state_dict()
        if not lab.is_heavy:
            torch.save(state, file := io.BytesIO())
            state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        fresh.module.load_state_dict(state)
        outputs = partial(passes.outputs, batch=batch)
        is_same = agree_exactly(outputs(fresh), outputs(model))  # an exception is a failure: loading is real use
        if not is_same and (found := influence([fresh], outputs, unchanged=model, rounding=rounding)):
            raise Violation(
                f"after loading the state_dict, a fresh model gives another {next(iter(found.moved))!r}",
                found=[f"{name} differs and is not saved" for name in _unsaved(model, fresh)],
                hint="Keep such values in a persistent buffer.",
            )
    return f"{len(state)} entries reloaded"


def _unsaved(*models: Trainable) -> list[str]:
    ours, theirs = (numeric(dict(each.module.named_buffers()) | loose_tensors(each.module)) for each in models)
    return [name for name in ours if name in theirs and not identical(ours[name], theirs[name])]
