"""Record the torch operations that a piece of code runs, with what each was computed from."""

import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from noether.development.layers import ForwardTap
from noether.diagnosis import is_user_file, short_path

RESHAPES = frozenset(
    "T mT clone contiguous cpu double flatten float getitem movedim permute reshape reshape_as squeeze t to transpose "
    "type_as unflatten unsqueeze view view_as".split()
)
RANDOM = frozenset(
    "bernoulli exponential multinomial normal poisson rand rand_like randint randint_like randn randn_like random "
    "randperm uniform gumbel_softmax".split()
)
_SHAPE_ONLY = ("_like", "new_")
_is_users = cache(is_user_file)


def name_of(function: Callable[..., Any]) -> str:
    """`add` for `torch.add`, `Tensor.add_`, `__radd__` and `__iadd__`; a property by its own name."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        return str(getattr(function.__self__, "__name__", ""))  # type: ignore[attr-defined]
    name = name.strip("_")
    return name[1:] if name in ("radd", "iadd", "isub", "rmul", "imul", "itruediv", "rmatmul") else name


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return tensors_in(list(value.values())) if isinstance(value, dict) else []


def user_line() -> str:
    """The innermost line of the user's code that is running."""
    frame: Any = sys._getframe(1)
    while frame is not None and not _is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None or frame.f_back is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


@dataclass(eq=False)
class Op:
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    layer: str | None
    """The innermost module that was running; `None` outside the model."""
    line: str
    makers: dict[int, "Op"] = field(repr=False)
    """By the id of an argument, the operation that had last written it."""
    sources: frozenset[str]
    """The named inputs that its values come from."""

    def argument(self, position: int, *names: str, default: Any = None) -> Any:
        named = (self.kwargs[name] for name in names if name in self.kwargs)
        return self.args[position] if position < len(self.args) else next(named, default)

    @property
    def operands(self) -> list[Tensor]:
        return tensors_in((self.args, self.kwargs))

    def maker(self, argument: Any, *, through: frozenset[str] = frozenset()) -> "Op | None":
        """The operation behind an argument, looking past those named in `through`."""
        op = self.makers.get(id(argument))
        while op is not None and op.name in through and op.args:
            op = op.makers.get(id(op.args[0]))
        return op

    def __str__(self) -> str:
        file, _, line = self.line.rpartition(":")
        layer = f" in the layer {self.layer}" if self.layer else ""
        return f"{self.name}{layer}" + (f" at {short_path(file)}:{line}" if file else "")


class OpTrace(TorchFunctionMode):
    """Functions of `torch.nn.functional` are one operation each. Every tensor is kept alive, so that ids are unique."""

    def __init__(self, named: Mapping[str, Tensor] | None = None, tap: ForwardTap | None = None) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self._named, self._tap = dict(named or {}), tap
        self._makers: dict[int, Op] = {}
        self._sources: dict[int, frozenset[str]] = {}
        for name, tensor in self._named.items():
            self._sources[id(tensor)] = self.sources(tensor) | {name}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        name = name_of(func)
        written = [args[0]] if name == "setitem" else tensors_in(result)
        if written and not (name in RESHAPES and args and result is args[0]):
            operands = tensors_in((args, kwargs))
            read = [] if name.endswith(_SHAPE_ONLY[0]) or name.startswith(_SHAPE_ONLY[1]) else operands
            read = read[:1] if name.endswith("_as") or name == "to" else read
            op = Op(
                name,
                args,
                kwargs,
                written[0] if name == "setitem" else result,
                self._tap.stack[-1] if self._tap and self._tap.stack else None,
                user_line(),
                {id(tensor): self._makers[id(tensor)] for tensor in read if id(tensor) in self._makers},
                frozenset().union(*map(self.sources, read)),
            )
            self.ops.append(op)
            for tensor in written:
                self._makers[id(tensor)], self._sources[id(tensor)] = op, op.sources
        return result

    def sources(self, value: Any) -> frozenset[str]:
        return self._sources.get(id(value), frozenset())

    def maker(self, value: Any) -> Op | None:
        return self._makers.get(id(value))

    def behind(self, value: Tensor) -> list[Op]:
        """The operations that a tensor was computed from, in the order in which they ran."""
        last = self.maker(value)
        found = set() if last is None else {last}
        for op in reversed(self.ops):
            if op in found:
                found.update(op.makers.values())
        return [op for op in self.ops if op in found]

    def readers(self, op: Op) -> Iterator[Op]:
        return (later for later in self.ops if op in later.makers.values())
