"""Record the torch operations that a piece of code runs, with what each was computed from."""

import contextlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from noether_base import tree
from noether_base.diagnosis import short_path
from noether_base.ownership import is_user_file
from pytest_noether.recording.binding import bind, name_of
from pytest_noether.recording.layers import ForwardTap
from pytest_noether.recording.traits import KEEPS_VALUES

_HOLD_NO_TENSORS = frozenset(map(type, (None, ..., 0, 0.0, False, "", slice(0), torch.Size(), torch.float32)))
"""The usual other arguments, which need not be searched."""


class RecorderError(Exception):
    """A fault in the recorder's own bookkeeping. It is raised after the recorded code, which never sees it."""


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors among an operation's arguments or results."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, tuple | list | dict):
        return []
    found = []
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, Tensor):
            found.append(each)
        elif type(each) not in _HOLD_NO_TENSORS:
            found += tensors_in(each) if type(each) in (tuple, list, dict) else tree.tensors(each).values()
    return found


def user_line() -> str:
    """The innermost line of the user's code that is running."""
    frame = inspect.currentframe()
    while frame is not None and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return "" if frame is None or frame.f_back is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"


def at_line(line: str) -> str:
    """The words that add a `user_line` to a message."""
    file, _, number = line.rpartition(":")
    return f" at {short_path(file)}:{number}" if file else ""


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    """Run compiled modules as Python, since the compiler would trace a watcher along with the model."""
    if "torch._dynamo" not in sys.modules:
        yield
        return
    with torch.compiler.set_stance("force_eager"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")  # they are ours
        yield


@dataclass(eq=False)
class Op:
    name: str
    arguments: dict[str, Any]
    """By name, in the order of the signature, with the defaults. See `binding.bind`."""
    operands: list[Tensor] = field(repr=False)
    """The tensors among them."""
    result: Any
    layer: str | None
    """The innermost module that was running; `None` outside the model."""
    line: str
    makers: dict[int, "Op"] = field(repr=False)
    """By the id of an argument, the operation that had last written it."""
    sources: frozenset[str]
    """The named inputs that its values come from."""
    has_autograd: bool = True
    """Whether it ran outside `no_grad`."""

    @property
    def input(self) -> Any:
        """The argument `input`, or the first one of a function that has another name for it."""
        return self.arguments.get("input", next(iter(self.arguments.values()), None))

    def maker(self, argument: Any, *, through: frozenset[str] = frozenset()) -> "Op | None":
        """The operation behind an argument, looking past those named in `through`."""
        op = self.makers.get(id(argument))
        while op is not None and op.name in through:
            op = op.makers.get(id(op.input))
        return op

    def __str__(self) -> str:
        layer = f" in the layer {self.layer}" if self.layer else ""
        return f"{self.name}{layer}{at_line(self.line)}"


Alter = Callable[[Op], Any]
"""Given an operation that has just run, it returns the result that the code is to get."""


class OpTrace(TorchFunctionMode):
    """Functions of `torch.nn.functional` are one operation each. Every tensor is kept alive, so that ids are unique."""

    def __init__(
        self, named: Mapping[str, Tensor] | None = None, tap: ForwardTap | None = None, alter: Alter | None = None
    ) -> None:
        super().__init__()
        self.ops: list[Op] = []
        self.named, self._tap, self._alter = dict(named or {}), tap, alter
        self._error: Exception | None = None
        self._adopted: list[Tensor] = []
        self._makers: dict[int, Op] = {}
        self._readers: dict[Op, list[Op]] = {}
        self._sources: dict[int, frozenset[str]] = {}
        for name, tensor in self.named.items():
            self._sources[id(tensor)] = self.sources(tensor) | {name}

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        try:
            op = self._record(func, args, kwargs or {}, result)
            result = op.result if op and op.name != "setitem" else result
        except Exception as error:  # raised here, it would pass through the user's frames and handlers
            self._error = self._error or error
        return result

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)  # type: ignore[no-untyped-call]
        if self._error is not None and details[0] is None:
            raise RecorderError(f"an operation could not be recorded: {self._error!r}") from self._error

    def _record(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Op | None:
        name = name_of(function)
        result = args[0] if name == "setitem" else result
        if not tensors_in(result):
            return None
        arguments = bind(function, args, kwargs)
        if name in KEEPS_VALUES and result is arguments.get("input"):
            return None
        operands = [tensor for value in arguments.values() for tensor in tensors_in(value)]
        read = values_read(name, operands)
        op = Op(
            name,
            arguments,
            operands,
            result,
            layer=self._tap.stack[-1] if self._tap and self._tap.stack else None,
            line=user_line(),
            makers={id(tensor): self._makers[id(tensor)] for tensor in read if id(tensor) in self._makers},
            sources=frozenset().union(*map(self.sources, read)),
            has_autograd=torch.is_grad_enabled(),
        )
        if self._alter is not None:
            op.result = self._alter(op)
        self.ops.append(op)
        for maker in set(op.makers.values()):
            self._readers.setdefault(maker, []).append(op)
        for tensor in tensors_in(op.result):
            self._makers[id(tensor)], self._sources[id(tensor)] = op, op.sources
        return op

    def adopt(self, batch: Any) -> None:
        """A field that was remade where no operation shows it, as in NumPy, is still the input of that name."""
        for name, tensor in tree.tensors(batch).items():
            if name in self.named and not self.sources(tensor):
                self._adopted.append(tensor)
                self._sources[id(tensor)] = frozenset({name})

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
        return iter(self._readers.get(op, ()))

    def after(self, starts: Iterable[Op], *, through: Callable[[Op], bool] = lambda _: True) -> set[Op]:
        """The operations that build on some others. Those that `through` refuses are included, and not followed."""
        found, pending = set[Op](), list(starts)
        while pending:
            fresh = set(self.readers(pending.pop())) - found
            found |= fresh
            pending += filter(through, fresh)
        return found

    def differentiated_inputs(self) -> set[int]:
        """The ids of the tensors that the code itself took a derivative by."""
        return {id(tensor) for op in self.ops if op.name == "grad" for tensor in op.operands}


def values_read(name: str, operands: list[Tensor]) -> list[Tensor]:
    """Without the operands that only lend their shape, dtype or device."""
    if name.endswith("_like") or name.startswith("new_"):
        return []
    return operands[:1] if name.endswith("_as") or name == "to" else operands
