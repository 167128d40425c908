"""The modules and sample inputs with which torch tests itself.

A sample input is drawn many times and cut along its batch axis, which gives the dataset. A layer is trained towards
the outputs of a twin with other weights. A loss module is the loss, and its sample input is the model's output. Where
there is nothing to train, a gain on the first input comes first.
"""

import copy
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing._internal.common_modules import module_db

from benchmarks.false_alarms.cases import SAMPLES, Case, LeftOut
from noether_base import tree
from noether_base.seeding import seeded

_PER_BATCH = ("attn_mask", "mask", "src_mask", "tgt_mask", "memory_mask")
"""Arguments that are the same for all samples."""
_SEQUENCES = ("input", "src", "tgt", "memory", "query", "key", "value")
_FEWEST_AXES = {nn.RNNBase: 3, nn.MultiheadAttention: 3, nn.RNNCellBase: 2}
"""With fewer, these take their input for one sample."""


class Inexpressible(Exception):
    """The sample input cannot be cut into the samples of a dataset."""


def _build(info: Any, sample: Any) -> nn.Module:
    given = sample.constructor_input
    return info.module_cls(*copy.deepcopy(given.args), **copy.deepcopy(given.kwargs))


def _arguments(module: nn.Module, sample: Any) -> dict[str, Any]:
    bound = inspect.signature(module.forward).bind(*sample.forward_input.args, **sample.forward_input.kwargs)
    return {
        name: torch.tensor(value) if name.endswith("lengths") and not isinstance(value, Tensor) else value
        for name, value in bound.arguments.items()
    }


def _batch_axis(module: nn.Module, name: str) -> int:
    """As torch documents it."""
    is_time_first = any(not getattr(part, "batch_first", True) for part in module.modules())
    is_state = name.startswith("hx") and isinstance(module, nn.RNNBase)
    return int(is_state or (is_time_first and name in _SEQUENCES) or name == "log_probs")


def _rows(module: nn.Module, sample: Any) -> list[dict[str, Tensor]]:
    """The samples in one sample input."""
    arguments = {name: value for name, value in _arguments(module, sample).items() if name not in _PER_BATCH}
    fields = tree.tensors(arguments)
    first = next(iter(fields.values()), None)
    fewest = max(
        n for kind, n in {nn.Module: 1, **_FEWEST_AXES}.items() for m in module.modules() if isinstance(m, kind)
    )
    if first is None or first.is_nested or first.ndim < fewest or "no_batch" in sample.desc:
        raise Inexpressible("it has no batch axis")
    if not first.numel():
        raise Inexpressible("it is empty")
    columns = {name: value.detach().unbind(_batch_axis(module, name)) for name, value in fields.items() if value.ndim}
    if len(columns) < len(fields) or len(set(map(len, columns.values()))) > 1:
        raise Inexpressible("one of its arguments has no row for each sample")
    return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]


class Caller(nn.Module):
    """Calls a module on stacked samples, each argument with its batch axis where the module wants it."""

    def __init__(self, info: Any, sample: Any) -> None:
        super().__init__()
        self.module = _build(info, sample)
        arguments = _arguments(self.module, sample)
        self.template = tree.map_tensors(lambda _: None, arguments)
        self.masks = [name for name in _PER_BATCH if isinstance(arguments.get(name), Tensor)]
        for name in self.masks:
            self.register_buffer(name, arguments[name].clone())

    def forward(self, fields: dict[str, Tensor]) -> Any:
        placed = {name: value.movedim(0, _batch_axis(self.module, name)) for name, value in fields.items()}
        placed |= {name: getattr(self, name) for name in self.masks}
        arguments = {
            name: tuple(placed[f"{name}.{i}"] for i in range(len(value))) if f"{name}.0" in placed else value
            for name, value in self.template.items()
        }
        return self.module(**arguments | {name: value for name, value in placed.items() if name in arguments})


class Gain(nn.Module):
    """Something to train that keeps values of their kind: probabilities, their logarithms, or any."""

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.log_gain = nn.Parameter(0.3 * torch.randn(values.shape[1:]))
        normalised = [axis for axis in range(1, values.ndim) if values.logsumexp(axis).abs().max() < 1e-4]
        self.log_axis = next(iter(normalised), None)
        self.is_probability = bool(((values >= 0) & (values <= 1)).all())

    def forward(self, values: Tensor) -> Tensor:
        if self.log_axis is not None:
            return (values * self.log_gain.exp()).log_softmax(self.log_axis)
        return values ** self.log_gain.exp() if self.is_probability else values * self.log_gain.exp()


class Layer(nn.Module):
    def __init__(self, caller: Caller, stacked: dict[str, Tensor]) -> None:
        super().__init__()
        self.caller, self.names = caller, list(stacked)
        has_weights = next(caller.parameters(), None) is not None
        self.gain = nn.Identity() if has_weights else Gain(stacked[self.names[0]])

    def forward(self, first: Tensor, *others: Tensor) -> Any:
        return self.caller(dict(zip(self.names, (self.gain(first), *others), strict=True)))

    def by_sample(self, output: Any) -> Tensor:
        return next(iter(tree.tensors(output).values())).movedim(_batch_axis(self.caller.module, "input"), 0)


class Loss(nn.Module):
    def __init__(self, caller: Caller, names: list[str]) -> None:
        super().__init__()
        self.caller, self.names = caller, names

    def forward(self, output: Tensor, targets: Tensor | tuple[Tensor, ...]) -> Tensor:
        fields = (output, *(targets if isinstance(targets, tuple) else (targets,)))
        return self.caller(dict(zip(self.names, fields, strict=True))).mean()


def _config(info: Any, sample: Any, rows: list[dict[str, Tensor]]) -> dict[str, Any]:
    if len({tuple(value.shape for value in row.values()) for row in rows}) > 1:
        raise Inexpressible("its shapes are drawn at random")
    stacked = torch.utils.data.default_collate(rows)
    _require_any_batch_size(Caller(info, sample), stacked)
    names, samples = list(stacked), [tuple(row.values()) for row in rows]
    if type(_build(info, sample)).__module__ == nn.MSELoss.__module__:
        loss, targets = Loss(Caller(info, sample), names), list(range(1, len(names)))
        model = {"kind": lambda: Gain(stacked[names[0]]), "forward_properties": [0]}
        trainer = {"loss": {"kind": lambda output, y: loss(output, y)}, "target_properties": targets}
    else:
        model = {"kind": lambda: Layer(Caller(info, sample), stacked), "forward_properties": list(range(len(names)))}
        twin = model["kind"]().eval()
        twin(*tree.clone(stacked).values())  # for lazy layers
        with torch.no_grad():
            for parameter in twin.parameters():
                parameter.add_(0.1 * torch.randn_like(parameter))
            wanted = twin.by_sample(twin(*tree.clone(stacked).values()))
        samples = [(*inputs, y) for inputs, y in zip(samples, wanted, strict=True)]
        trainer = {"loss": {"kind": lambda output, y: F.mse_loss(twin.by_sample(output), y)}}
    return {"datasets": {"train": {"kind": lambda: samples}}, "model": model, "trainer": trainer}


def _require_any_batch_size(caller: Caller, stacked: dict[str, Tensor]) -> None:
    """Asked of the module itself, with no check involved."""
    try:
        for size in (5, 7):
            caller({name: value[:size].clone() for name, value in stacked.items()})
    except (RuntimeError, ValueError, AssertionError):
        raise Inexpressible("its first axis is not the batch, or an argument fixes that size") from None


def _draw(info: Any, seed: int) -> list[Any]:
    with seeded(seed):
        return list(
            info.module_inputs_func(info, device="cpu", dtype=torch.float32, requires_grad=False, training=True)
        )


def cases() -> Iterator[Case | LeftOut]:
    for info in module_db:
        draws = [_draw(info, 0)]
        for position, sample in enumerate(draws[0]):
            name = f"{info.name}[{position}] {sample.desc}".strip()
            try:
                with seeded(position):
                    module = _build(info, sample)
                    needed = math.ceil(SAMPLES / len(_rows(module, sample)))
                    draws += [_draw(info, seed) for seed in range(len(draws), needed)]
                    rows = [row for draw in draws[:needed] for row in _rows(module, draw[position])]
                    config = _config(info, sample, rows[:SAMPLES])
            except Inexpressible as error:
                yield LeftOut(name, str(error))
            else:
                is_constant = len(torch.stack([row[-1] for row in config["datasets"]["train"]["kind"]()]).unique()) == 1
                yield Case(name + (", with one target value" if is_constant else ""), config)
