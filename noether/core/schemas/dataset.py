"""Configs of datasets, their wrappers and their pipelines."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AliasChoices,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    model_validator,
)

from noether.core.schemas.normalizers import NormalizerConfig
from noether_base.errors import ConfigError
from noether_base.schemas.strict import Discriminated, StrictConfig

Fraction = Annotated[float, Field(ge=0, le=1)]


class PipelineConfig(StrictConfig):
    kind: str


class DatasetWrapperConfig(StrictConfig):
    kind: str


class SubsetWrapperConfig(DatasetWrapperConfig):
    """A list of indices, or a half-open range by index or by fraction. An omitted side of a range is open."""

    kind: str = "noether.data.SubsetWrapper"
    indices: list[int] | None = None
    start_index: NonNegativeInt | None = None
    end_index: NonNegativeInt | None = None
    start_percent: Fraction | None = None
    end_percent: Fraction | None = None

    @model_validator(mode="after")
    def _check_selection(self) -> Self:
        ranges = {"index": (self.start_index, self.end_index), "percent": (self.start_percent, self.end_percent)}
        if (self.indices is not None) + sum(ends != (None, None) for ends in ranges.values()) != 1:
            raise ConfigError("give exactly one of: indices; start_index or end_index; start_percent or end_percent")
        for unit, (start, end) in ranges.items():
            if start is not None and end is not None and start > end:
                raise ConfigError(f"start_{unit} {start} lies after end_{unit} {end}", at=(f"start_{unit}",))
        return self


class RepeatWrapperConfig(DatasetWrapperConfig):
    kind: str = "noether.data.RepeatWrapper"
    repetitions: PositiveInt


class ShuffleWrapperConfig(DatasetWrapperConfig):
    kind: str = "noether.data.ShuffleWrapper"
    seed: NonNegativeInt | None = None
    """Without a seed, the order comes from NumPy's global state."""


_Normalizer = Annotated[NormalizerConfig, Discriminated(NormalizerConfig)]
_ONE: TypeAdapter[NormalizerConfig] = TypeAdapter(_Normalizer)
_CHAIN = TypeAdapter(list[_Normalizer], config=ConfigDict(defer_build=True))


def _one_or_chain(value: Any) -> NormalizerConfig | list[NormalizerConfig]:
    # A union would report each mistake twice, under key paths that are not in the file.
    return (_CHAIN if isinstance(value, list | tuple) else _ONE).validate_python(value)


class DatasetBaseConfig(StrictConfig):
    kind: str | None = None
    pipeline: Annotated[PipelineConfig | None, Discriminated(PipelineConfig)] = None
    dataset_normalizers: dict[str, Annotated[Any, AfterValidator(_one_or_chain)]] | None = None
    """For each key, a normalizer or a list of them that runs in order."""
    dataset_wrappers: list[Annotated[DatasetWrapperConfig, Discriminated(DatasetWrapperConfig)]] | None = Field(
        default=None, validation_alias=AliasChoices("dataset_wrappers", "wrappers")
    )
    included_properties: set[str] | None = None
    """The properties to keep; all by default. `index` is one of them."""
    excluded_properties: set[str] | None = None


class StandardDatasetConfig(DatasetBaseConfig):
    root: str
    split: Literal["train", "val", "test"]
