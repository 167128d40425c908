"""The one build of a model that the checks share, put back after each use."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from pytest_noether.project import Trainable
from pytest_noether.recording.snapshot import Snapshot

_PERTURBATION = 0.05
"""About the size of the weights that torch gives a small layer."""


class SharedModel:
    """Its zero-initialised parameters are given small values, as training would: zeros hide what flows through them."""

    def __init__(self, model: Trainable, spared: Iterable[Any]) -> None:
        """`spared` are objects that the model may hold, and that are no part of its state."""
        self.model, self._spared = model, list(spared)
        self._zeros = [p for p in model.trainable.values() if not p.flatten()[:64].any() and not p.any()]
        for parameter in self._zeros:
            parameter.data.copy_(_PERTURBATION * torch.randn_like(parameter))
        self.initial = Snapshot(model, self._spared)
        self.is_in_use = False
        """Whether a `restored` block is open."""

    @contextlib.contextmanager
    def restored(self, *, perturb_zeros: bool = True, keeps_graph: bool = False) -> Iterator[Trainable]:
        was_in_use = self.is_in_use
        before = Snapshot(self.model, self._spared) if was_in_use else self.initial
        self.initial.restore(quickly=not was_in_use)
        for parameter in () if perturb_zeros else self._zeros:
            parameter.data.zero_()
        self.is_in_use = True
        try:
            yield self.model
        finally:
            self.is_in_use = was_in_use
            before.restore(rewinding=not (was_in_use or keeps_graph))
