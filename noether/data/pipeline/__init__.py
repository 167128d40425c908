"""From a list of samples to a batch."""

from noether.data.pipeline.base import BatchProcessor, Collator, SampleProcessor
from noether.data.pipeline.multistage import MultiStagePipeline

__all__ = ["BatchProcessor", "Collator", "MultiStagePipeline", "SampleProcessor"]
