"""Datasets, their normalizers and wrappers, and the pipelines that turn samples into batches."""

from noether.data.base.dataset import Dataset, with_normalizers
from noether.data.base.wrappers import (
    DatasetWrapper,
    PropertySubsetWrapper,
    RepeatWrapper,
    ShuffleWrapper,
    Subset,
    SubsetWrapper,
)
from noether.data.pipeline import BatchProcessor, Collator, MultiStagePipeline, SampleProcessor
from noether.data.preprocessors import ComposePreProcess, PreProcessor

__all__ = [
    "BatchProcessor",
    "Collator",
    "ComposePreProcess",
    "Dataset",
    "DatasetWrapper",
    "MultiStagePipeline",
    "PreProcessor",
    "PropertySubsetWrapper",
    "RepeatWrapper",
    "SampleProcessor",
    "ShuffleWrapper",
    "Subset",
    "SubsetWrapper",
    "with_normalizers",
]
