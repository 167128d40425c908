"""What a contract may hold. A config's `contract:` and a recorded file share the first part."""

import itertools
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    BeforeValidator,
    ByteSize,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from noether_base import tree
from noether_base.errors import ConfigError, KeyPath, did_you_mean
from noether_base.schemas.strict import StrictConfig
from noether_base.schemas.validation import explain
from pytest_noether.contracts.shapes import ANY, Shape, parse

TOP = "."
"""The path of the outermost container of a batch."""
SectionT = TypeVar("SectionT", bound=StrictConfig)


def _shape(text: Any) -> Shape:
    if not isinstance(text, str):
        raise ConfigError(f"a shape is text, not {text!r}", hint='Put it in quotes, as in "float32[batch, 3]".')
    return parse(text)


def _one_of(*options: str) -> BeforeValidator:
    def choose(value: Any) -> Any:
        if value not in options:
            raise ConfigError(f"there is no kind {value!r}", hint=did_you_mean(value, options))
        return value

    return BeforeValidator(choose)


Name = Annotated[str, Field(coerce_numbers_to_str=True)]  # the parts of a tuple are named by position


class Entry(StrictConfig):
    """One field. Written as text, it is the shape alone."""

    shape: Annotated[Shape, PlainValidator(_shape)] = Shape(ANY)
    range: tuple[float | None, float | None] | None = None
    mean: float | list[float] | None = None
    """Of all values, or one for each entry of the last axis."""
    tolerance: PositiveFloat | None = None

    @model_validator(mode="after")
    def _check_numbers(self) -> Self:
        low, high = self.range or (None, None)
        if low is not None and high is not None and low > high:
            raise ConfigError(f"the range from {low:g} to {high:g} is empty", at=("range",))
        if self.tolerance is not None and self.mean is None:
            raise ConfigError("a tolerance needs a mean", at=("tolerance",))
        return self


Fields = Annotated[
    dict[Name, Annotated[Entry, BeforeValidator(lambda each: each if isinstance(each, dict) else {"shape": each})]],
    BeforeValidator(lambda fields: {tree.ROOT: fields} if isinstance(fields, str) else fields),
]


def shapes_in(entries: Mapping[str, Entry]) -> dict[str, Shape]:
    return {key: entry.shape for key, entry in entries.items()}


class DatasetContract(StrictConfig):
    length: NonNegativeInt | None = None
    sample: Fields = Field(default_factory=dict)
    batch: Fields = Field(default_factory=dict)


class Contract(StrictConfig):
    datasets: dict[Name, DatasetContract] = Field(default_factory=dict)
    output: Fields = Field(default_factory=dict)
    parameters: Fields = Field(default_factory=dict)
    losses: list[Name] | None = None
    callbacks: dict[Name, Fields] = Field(default_factory=dict)

    def dataset(self, name: str) -> DatasetContract:
        return self.datasets.get(name) or DatasetContract()

    def part(self, at: KeyPath) -> Any:
        """What it holds at a place such as `("datasets", "train", "batch")`; `None` for an unknown name."""
        found: Any = self
        for key in at:
            found = dict(found or {}).get(key)
        return found

    def entries(self, at: KeyPath) -> Mapping[str, Entry]:
        return self.part(at) or {}


class Symmetry(StrictConfig):
    kind: Annotated[str, _one_of("permutation", "rotation", "reflection", "translation", "causal")]
    inputs: list[Name] = Field(min_length=1)
    indices: list[Name] = Field(default_factory=list)
    """Inputs whose values are positions along the permuted axis, as a graph's edges are."""
    dim: int | None = None
    invariant: list[Name] = Field(default_factory=list)
    equivariant: list[Name] = Field(default_factory=list)
    rank_two: list[Name] = Field(default_factory=list)
    """Outputs that turn along both of their last two axes, as a stress does."""
    outputs: list[Name] = Field(default_factory=list)
    tolerance: PositiveFloat | None = None

    @property
    def axis(self) -> int:
        if self.dim is not None:
            return self.dim
        return -1 if self.moves_vectors else 0 if self.indices else 1

    @property
    def moves_vectors(self) -> bool:
        return self.kind in ("rotation", "reflection", "translation")

    @model_validator(mode="after")
    def _check_outputs(self) -> Self:
        keys: tuple[str, ...] = ("outputs",) if self.kind == "causal" else ("invariant", "equivariant")
        keys += ("rank_two",) if self.kind in ("rotation", "reflection") else ()
        wanted = " or ".join(f"`{key}`" for key in keys)
        for key in ("outputs", "invariant", "equivariant", "rank_two"):
            if key not in keys and getattr(self, key):
                raise ConfigError(f"a {self.kind} symmetry has no `{key}`", at=(key,), hint=f"Use {wanted}.")
        if self.indices and self.kind != "permutation":
            raise ConfigError("only a permutation renumbers `indices`", at=("indices",))
        if not any(getattr(self, key) for key in keys):
            raise ConfigError(f"the {self.kind} symmetry names no output", hint=f"Add {wanted}.")
        for one, other in itertools.combinations(keys, 2):
            if both := sorted(set(getattr(self, one)) & set(getattr(self, other))):
                raise ConfigError(f"{both[0]!r} cannot be both {one} and {other}", at=(other,))
        return self


class Budget(StrictConfig):
    parameters: PositiveInt | None = None
    flops: PositiveInt | None = None
    memory: ByteSize | None = None


class Declared(Contract):
    budget: Budget | None = None
    symmetries: list[Symmetry] = Field(default_factory=list)
    exports: list[Annotated[str, _one_of("torchscript", "export", "compile", "onnx")]] = Field(default_factory=list)


class FieldRecipe(StrictConfig):
    """How to make up one field of a batch. The keys that hold text name a dimension."""

    range: tuple[int, int] | None = None
    mean: float = 0
    scale: NonNegativeFloat = 1
    limits: tuple[float | None, float | None] = (None, None)
    rows: Literal["one_hot", "distribution", "ones_first", "zeros_first"] | None = None
    index: str | None = None
    """Its values are positions along this dimension."""
    size_of: str | None = None
    boundaries: str | None = None
    """It holds 0, then where each sample ends along this dimension."""
    offset: str | None = None
    """A sample's values are raised by the size of this dimension in the samples before it."""
    padding: int | float = 0
    left: bool = False
    requires_grad: bool = False


class ContainerRecipe(StrictConfig):
    type: str
    keys: list[int | str]


class BatchRecipe(StrictConfig):
    """How to make up the batches of one dataset, or why that cannot be done."""

    unavailable: str | None = None
    containers: dict[Name, ContainerRecipe] = Field(default_factory=dict)
    fields: dict[Name, FieldRecipe] = Field(default_factory=dict)
    sizes: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = Field(default_factory=dict)
    """The least and the most that one sample has of each named dimension."""
    joined: list[str] = Field(default_factory=list)
    """The dimensions along which samples are concatenated. Along the others they are padded."""
    longest_first: bool = False


class _PerChannel(StrictConfig):
    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len({len(value) for _, value in self if isinstance(value, list)}) != 1:
            raise ConfigError("its lists must have one number for each channel")
        return self


class FieldStatistics(_PerChannel):
    samples: PositiveInt
    mean: list[float] = Field(min_length=1)
    spread: list[NonNegativeFloat] = Field(min_length=1)
    mean_error: list[NonNegativeFloat] = Field(min_length=1)
    spread_error: list[NonNegativeFloat] = Field(min_length=1)
    """Relative to the spread."""
    order: dict[int, int] = Field(default_factory=dict)
    """For a few samples, a checksum of the values in their order, by one of the values sorted."""


class NormalizerConstants(_PerChannel):
    shift: list[float] = Field(min_length=1)
    scale: list[float] = Field(min_length=1)


class RecordedDataset(DatasetContract):
    statistics: dict[Name, FieldStatistics] = Field(default_factory=dict)
    normalizers: dict[Name, NormalizerConstants] = Field(default_factory=dict)


class Behaviour(StrictConfig):
    """The fingerprints of the outputs or of the losses, and how they were taken."""

    samples: PositiveInt = 1
    gain: PositiveFloat = 1
    tolerance: PositiveFloat = 1e-4
    values: dict[Name, Annotated[list[float], Field(min_length=2, max_length=4)]] = Field(default_factory=dict)
    modules: dict[Name, Annotated[list[float], Field(min_length=2, max_length=4)]] = Field(default_factory=dict)
    left_out: dict[Name, str] = Field(default_factory=dict)


class DataDigests(StrictConfig):
    sections: dict[Name, str]
    code: dict[str, dict[Name, str]]
    """By the path of a file in the config's folder or else the name of a module, and by a name at its top."""


class Recorded(Contract):
    version: int
    datasets: dict[Name, RecordedDataset] = Field(default_factory=dict)  # type: ignore[assignment]
    stand_in: dict[Name, BatchRecipe] = Field(default_factory=dict)
    behaviour: dict[Annotated[str, _one_of("outputs", "losses")], Behaviour] = Field(default_factory=dict)
    digests: DataDigests | None = None

    def dataset(self, name: str) -> RecordedDataset:
        return self.datasets.get(name) or RecordedDataset()


def validated(section: type[SectionT], values: Any, at: KeyPath = ()) -> SectionT:
    try:
        return section.model_validate(values)
    except ValidationError as invalid:
        raise explain(invalid, values, at) from None
