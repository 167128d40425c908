"""The calls that a training step makes into the model, with what each was given."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from noether import tree
from noether.adapters.lightning.rehearsal import overridden
from noether.development.layers import ForwardTap
from noether.development.rig import Rig
from pytest_noether.probes.ops import uncompiled


@dataclass(frozen=True)
class Entry:
    """An outermost call into the model, which can be made again without the training step around it."""

    module: nn.Module
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    autocast: torch.autocast

    def __call__(self) -> Any:
        args, kwargs = tree.map_tensors(Tensor.clone, self.arguments)
        with self.autocast:
            return self.module(*args, **kwargs)


class Tap(ForwardTap):
    """Also keeps what each call was given, and counts `self.forward(x)` in a training step as a call."""

    def __init__(self, rig: Rig, batch: Any, substitute: Callable[[int, Any], Any] | None = None) -> None:
        super().__init__(rig.model, substitute)
        self.entries: list[Entry] = []
        self._args: tuple[Any, ...] = ()
        self._rig, self._is_in_step = rig, rig.input_names(batch) is None

    def __enter__(self) -> Self:
        super().__enter__()
        self.enter_context(uncompiled())
        self.enter_context(register_module_forward_pre_hook(self._note))
        self.enter_context(register_module_forward_hook(self._keep, with_kwargs=True))
        module, forward = self._rig.module, self._rig.module.forward

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            return forward(*args, **kwargs) if self.stack else module(*args, **kwargs)

        if self._is_in_step and not isinstance(module, torch.jit.ScriptModule):
            self.enter_context(overridden(module, "forward", call))
        return self

    def _note(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if len(self.stack) == 1 and self._names.get(module) == self.stack[0]:
            self._args = tree.map_tensors(lambda tensor: tensor, args)  # the call may add to a dict, or take from it

    def _keep(self, module: nn.Module, _args: Any, kwargs: dict[str, Any], _output: Any) -> None:
        if len(self.entries) < len(self.calls):
            device = self._rig.device.type
            autocast = torch.autocast(device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
            self.entries.append(Entry(module, (self._args, kwargs), autocast))
