"""That the model is as wide and as deep as it looks."""

from collections import Counter

import torch
from torch import Tensor, nn

from pytest_noether.engine.findings import NotApplicable, Undecided, Violation, warn
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab
from pytest_noether.recording import passes, traits
from pytest_noether.recording.updates import stepping, train
from pytest_noether.recording.values import close

_STEPS, _LEARNING_RATE = 5, 1e-3
"""A gradient gets past one more layer of zeros with each step. The learning rate is Adam's default."""


def _has_equal_rows(weight: Tensor) -> bool:
    return len(weight) > 1 and torch.equal(weight[0], weight[-1]) and bool((weight == weight[0]).all())


@check("model")
def distinct_units(lab: Lab) -> str:
    """Units of a layer that start with the same weights get different gradients within a few steps.

    Typical cause: two layers in a row are filled with a constant, so their units stay equal for ever.
    Cannot see: layers in which only some units are the same.
    """
    with lab.restored(perturb_zeros=False) as model:
        run = passes.traced_forward(model, passes.probe_batch(lab))
        weights = {id(op.arguments["weight"]) for op in run.inside if op.name in traits.WEIGHTED}
        trainable = run.parameters  # after a pass, since some models set their weights in the first
        if not (names := [name for name, parameter in trainable.items() if id(parameter) in weights]):
            raise NotApplicable("the model has no trainable linear or convolutional layer")
        if not (equal := [name for name in names if _has_equal_rows(trainable[name])]):
            return f"the units of {len(names)} layers differ from the start"
        moved, parted = set[str](), set[str]()
        rule = stepping(model, torch.optim.Adam(model.trainable.values(), _LEARNING_RATE))
        with passes.borrowing_the_model(lab, "trainer"):
            for update in train(model, (lab.batch(number=number) for number in range(_STEPS)), rule):
                gradients = {name: each for name, each in update.gradients.items() if name in equal and each.any()}
                moved |= gradients.keys()
                parted |= {name for name, each in gradients.items() if not close(each, each[:1].expand_as(each))}
                if parted == set(equal):
                    break
        if stuck := [name for name in equal if name in moved - parted]:
            raise Violation(
                f"the {len(model.trainable[stuck[0]])} units of {stuck[0]} start the same, and get the same gradients",
                found=stuck[1:],
                hint="Units with equal weights and equal gradients stay one unit. Draw the weights at random.",
            )
    if not parted:
        raise Undecided(f"the units of {equal[0]} start the same, and get no gradient in {_STEPS} steps")
    return f"the equal units of {len(parted)} layers part in training"


@check("model")
def distinct_blocks(lab: Lab) -> str:
    """No list of layers holds the same block several times. It only warns, since sharing weights may be meant.

    Typical cause: `[Block()] * depth`, which repeats one block.
    Cannot see: a block that `forward` itself calls in a loop.
    """
    modules = lab.shared_model().module.named_modules()
    lists = {name: module for name, module in modules if isinstance(module, nn.ModuleList | nn.Sequential)}
    if not lists:
        raise NotApplicable("the model has no list of layers")
    for name, module in lists.items():
        for block, count in Counter(module).items():
            if count > 1 and block is not None and any(parameter.ndim > 1 for parameter in block.parameters()):
                warn(f"{name or 'the model'} holds one {type(block).__name__} {count} times, with the same weights")
                return "a block is repeated"
    return f"{len(lists)} lists of layers"
