"""What `noether-development` prints: one batch on its way through each stage."""

import contextlib
import random
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from noether_base import tree
from noether_base.building.step import NoLossError
from noether_base.data_errors import NoSuchSplitError
from noether_base.diagnosis import blame
from noether_base.errors import NoetherError
from noether_base.redaction import shortened
from noether_base.seeding import seed_all
from pytest_noether.analysis.losses import held_by
from pytest_noether.engine.findings import NotApplicable
from pytest_noether.engine.outline import each_callback
from pytest_noether.lab import Lab
from pytest_noether.project import MODEL_KEY, Losses, Trainable

_RULE = "=" * 60
_ALL_VALUES_UP_TO, _FIRST_VALUES = 20, 10
_GRADIENT_BATCHES = 32
"""Experts and stochastic depth leave parameters out of a single batch."""


def walk_through(lab: Lab) -> None:
    seed_all(lab.seed)
    print(f"Datasets: {lab.outline.roles.describe()}")
    batches = {}
    for name in list(lab.project.splits):
        with contextlib.suppress(NoSuchSplitError):
            samples = _draw(lab, name, lab.batch_size_of(name))
            _show(f"RAW BATCH SAMPLE CONTENTS ({name}, the first of {len(samples)} samples)", samples[0])
            if lab.outline.has_batches(name):
                batches[name] = lab.collate(name, samples)
                _show(f"COLLATED BATCH CONTENTS ({name})", batches[name])
    if not lab.outline.has_model:
        return
    model, batch = lab.fresh_model(), batches[lab.training_set]
    if lab.reductions.depths:
        print(f"\nThe model runs {lab.reductions}")
    _show("MODEL OUTPUT CONTENTS", model.forward(model.place(batch)))
    try:
        result = model.step(model.place(batch))
    except NoLossError as error:
        if lab.document.values.get("trainer") is not None:
            raise
        print(f"\nIt ends here, since {error.message}. {error.hint}")
        return
    _show_losses(model, result)
    _check_gradients(lab, model, result)
    for subject in each_callback(lab.outline):
        with contextlib.suppress(NotApplicable):
            _callback(lab, model, subject.key)


def _draw(lab: Lab, name: str, count: int) -> list[Any]:
    dataset = lab.dataset(name)
    if isinstance(dataset, IterableDataset):
        samples = lab.head(name, count)
    else:
        with blame(lab.dataset_key(name, "kind")):
            length = len(dataset)
        samples = [lab.read(name, index) for index in random.sample(range(length), min(count, length))]
    if not samples:
        raise NoetherError(f"the dataset {name!r} is empty", at=lab.dataset_key(name, "kind"))
    return samples


def _show_losses(model: Trainable, result: Losses) -> None:
    losses = {"total_loss": result.total_loss, **result.terms}
    _heading("TRAINER OUTPUT")
    for name, loss in losses.items():
        print(f"{name}: {float(loss.detach()):.6f}")
    print(f"additional_outputs: {'None' if result.other_outputs is None else ''}")
    if result.other_outputs is not None:
        _fields(result.other_outputs)
    if broken := [name for name, loss in losses.items() if not loss.isfinite()]:
        raise NoetherError(f"the loss {broken[-1]!r} is not finite", at=model.loss_key)


def _check_gradients(lab: Lab, model: Trainable, result: Losses) -> None:
    if not model.needs_gradients:
        print("The optimizer needs no gradients.")
        return

    expected = missing = _meant_to_train(model)
    for attempt in range(_GRADIENT_BATCHES):
        if attempt:
            model.advance()
            batch = lab.collate(lab.training_set, _draw(lab, lab.training_set, lab.batch_size))
            result = model.step(model.place(batch))
        gradients = model.gradients(result)
        if broken := [name for name, g in gradients.items() if not g.to_dense().isfinite().all()]:
            raise NoetherError("\n".join([f"{len(broken)} gradients are not finite", *broken]), at=model.loss_key)
        missing = [name for name in missing if name not in gradients]
        if not missing:
            print(f"The backward pass gave all {len(expected)} trainable parameters a gradient.")
            return
    raise NoetherError(
        "\n".join([f"{len(missing)} of {len(expected)} parameters get no gradient", *missing]),
        at=MODEL_KEY,
        hint="Look for a layer that forward() never calls, or a detach() after it.",
    )


def _meant_to_train(model: Trainable) -> list[str]:
    """Where the project builds its optimizers, what none holds is not, such as an averaged copy."""
    if not model.owns_optimizers:
        return list(model.trainable)
    held = held_by(model.optimizers)
    return [name for name, parameter in model.trainable.items() if parameter in held]


def _callback(lab: Lab, model: Trainable, position: int | None) -> None:
    evaluator = model.evaluator(position)
    title = f"CALLBACK OUTPUT CONTENTS ({'validation_step' if position is None else type(evaluator.owner).__name__})"
    if evaluator.split is None:
        if position is not None:
            _heading(title)
            print("It was built. It reads no data, so it has no output.")
        return
    samples = _draw(lab, evaluator.split, evaluator.batch_size or lab.batch_size)
    batch = lab.collate(evaluator.split, samples)
    with blame(MODEL_KEY if position is None else ("trainer", "callbacks", position, "kind")):
        if not evaluator.averages_batches:
            _show(title, evaluator.process(batch, len(samples)))
            return
        found = evaluator.evaluate([(batch, len(samples))])  # metric objects give their numbers only at the end
        if found.error is not None:
            raise found.error
        _show(title, found.logged)


def _heading(title: str) -> None:
    print(f"\n{_RULE}\n{title}\n{_RULE}")


def _show(title: str, value: Any) -> None:
    _heading(title)
    _fields(value)


def _fields(value: Any) -> None:
    for name, leaf in tree.leaves(value).items():
        print(f"{name}: {type(leaf).__name__}")
        if not isinstance(leaf, torch.Tensor | np.ndarray):
            print(f"    value: {shortened(repr(leaf), 200)}")
            continue
        flat = (leaf.detach().to_dense() if isinstance(leaf, torch.Tensor) else leaf).reshape(-1)
        shown = flat if len(flat) <= _ALL_VALUES_UP_TO else flat[:_FIRST_VALUES]
        texts = [f"{item:.4g}" if isinstance(item, float) else repr(item) for item in shown.tolist()]
        print(f"    shape: {tuple(leaf.shape)}, dtype: {leaf.dtype}, device: {getattr(leaf, 'device', 'cpu')}")
        print(f"    {'values' if len(shown) == len(flat) else f'first {len(shown)} values'}: [{', '.join(texts)}]")
