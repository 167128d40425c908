"""The built-in sample processors. Each returns a new dict, and keeps the keys that it does not mention."""

from noether.data.pipeline.sample_processors.keys import (
    ConcatTensorSampleProcessor,
    DefaultTensorSampleProcessor,
    DuplicateKeysSampleProcessor,
    RenameKeysSampleProcessor,
    ReplaceKeySampleProcessor,
)
from noether.data.pipeline.sample_processors.normalization import (
    MomentNormalizationSampleProcessor,
    PositionNormalizationSampleProcessor,
)
from noether.data.pipeline.sample_processors.rows import (
    DropOutliersSampleProcessor,
    PointSamplingSampleProcessor,
    SupernodeSamplingSampleProcessor,
)

__all__ = [
    "ConcatTensorSampleProcessor",
    "DefaultTensorSampleProcessor",
    "DropOutliersSampleProcessor",
    "DuplicateKeysSampleProcessor",
    "MomentNormalizationSampleProcessor",
    "PointSamplingSampleProcessor",
    "PositionNormalizationSampleProcessor",
    "RenameKeysSampleProcessor",
    "ReplaceKeySampleProcessor",
    "SupernodeSamplingSampleProcessor",
]
