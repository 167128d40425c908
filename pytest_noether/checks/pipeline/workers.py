"""That loader workers can be given what they need."""

import pickle
from typing import Any

import numpy as np
from torch import Tensor

from pytest_noether.analysis import reads
from pytest_noether.engine.findings import NotApplicable, Violation
from pytest_noether.engine.outline import Subject, each_dataset, has_components
from pytest_noether.engine.registry import check
from pytest_noether.lab import Lab

_SHARED_AT_START = ("multiprocessing.sharedctypes", "multiprocessing.synchronize", "multiprocessing.queues")


class _Trial(pickle.Pickler):
    """Writes nowhere. Leaves out arrays, which may be huge, and what can be pickled only while a process starts."""

    def __init__(self) -> None:
        super().__init__(self)

    def write(self, data: Any) -> None:
        pass

    def persistent_id(self, value: Any) -> str | None:
        is_array = isinstance(value, np.ndarray) and not value.dtype.hasobject
        is_tensor = isinstance(value, Tensor) and value.grad_fn is None
        is_shared = type(value).__module__ in _SHARED_AT_START
        return "left out" if is_array or is_tensor or is_shared else None


def _pickling_error(component: Any) -> Exception | None:
    try:
        _Trial().dump(component)
    except Exception as error:
        return error
    return None


@check("pipeline", when=has_components, per=each_dataset, needs=["samples"], real_data=True)
def picklable(lab: Lab, subject: Subject) -> str:
    """A dataset and its collate function can be sent to the loader workers that are configured.

    Typical cause: a lambda as a transform or a collate function; an open file among the attributes.
    Cannot see: workers that the config does not ask for.
    """
    if not lab.split(subject.dataset).workers:
        raise NotApplicable("the loader has no workers")
    for step in reversed(reads.data_steps(lab, subject.dataset)):  # a dataset may hold its collate function
        if _pickling_error(step.component) and (error := _pickling_error(step.new_component())):
            raise Violation(
                f"{step} cannot be sent to its loader workers: {error}",
                at=step.key,
                hint="Workers are spawned on macOS, Windows and from Python 3.14 on. Replace lambdas and local "
                "functions by module-level ones, and open files inside the worker.",
            )
    return "what the workers are sent can be pickled"
