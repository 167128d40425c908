"""A dataset whose samples are put together from one `getitem_<name>` method per property."""

import functools
import inspect
import json
import logging
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, overload

import numpy as np
import torch.utils.data
import yaml

from noether.core.schemas.dataset import DatasetBaseConfig
from noether.data.pipeline.base import Collator
from noether.data.preprocessors import ComposePreProcess
from noether_base.data_errors import require, with_suggestion
from noether_base.schemas.strict import build_configured

GETTER_PREFIX = "getitem_"
GetterT = TypeVar("GetterT", bound=Callable[..., Any])


class _Getter(NamedTuple):
    name: str
    method: str
    keywords: frozenset[str] | None
    """What it accepts of the result of `pre_getitem`; `None` for everything."""


def _find_getters(owner: object) -> tuple[_Getter, ...]:
    getters = []
    for method in dir(owner):
        if method.startswith(GETTER_PREFIX) and callable(function := getattr(owner, method)):
            parameters = inspect.signature(function).parameters
            takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
            keywords = None if takes_all else frozenset(parameters)
            getters.append(_Getter(method.removeprefix(GETTER_PREFIX), method, keywords))
    return tuple(getters)


# Found on first use, after any class decorator has added its own.
_getters_of_class: Callable[[type], tuple[_Getter, ...]] = functools.lru_cache(_find_getters)


class Dataset(torch.utils.data.Dataset[Any]):
    """Subclasses define `__len__` and their getters. A sample is a dict: `index`, then each property by name."""

    STATS_FILE: str | Path | None = None
    """A YAML or JSON file of numbers and lists of numbers, which `FieldNormalizer` reads."""
    compute_statistics = False
    """While true, `with_normalizers` returns raw data."""

    _pipeline: Collator | None = None
    _getters: tuple[_Getter, ...] | None = None
    _reported_missing: frozenset[str] = frozenset()

    def __init__(self, dataset_config: DatasetBaseConfig) -> None:
        self.config = dataset_config
        self.logger = logging.getLogger(f"{__name__}.{type(self).__name__}")
        statistics = self.fetch_statistics()
        self.normalizers: dict[str, ComposePreProcess] = {}
        for key, chain in (dataset_config.dataset_normalizers or {}).items():
            configs = chain if isinstance(chain, list) else [chain]
            transforms = [build_configured(each, normalization_key=key, statistics=statistics) for each in configs]
            self.normalizers[key] = ComposePreProcess(transforms, normalization_key=key)
        self._report_unused_normalizers()

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name.startswith(GETTER_PREFIX):
            self._getters = _find_getters(self)

    def __len__(self) -> int:
        raise NotImplementedError(f"{type(self).__name__} does not define __len__")

    def __getitem__(self, idx: int) -> Any:
        return self.read_properties(idx)

    def __iter__(self) -> Iterator[Any]:
        return (self[idx] for idx in range(len(self)))

    @property
    def pipeline(self) -> Collator | None:
        return self._pipeline

    @pipeline.setter
    def pipeline(self, pipeline: Collator | None) -> None:
        if pipeline is not None and not isinstance(pipeline, Collator):
            raise TypeError(f"a pipeline must be a Collator, such as MultiStagePipeline, not {type(pipeline).__name__}")
        self._pipeline = pipeline

    def pre_getitem(self, idx: int) -> dict[str, Any]:
        """Load what several getters share. Each getter is given the entries that it names as parameters."""
        return {}

    def post_getitem(self, idx: int, pre: dict[str, Any]) -> None:
        """Release what `pre_getitem` opened. Also runs when a getter raised."""

    def read_properties(self, idx: int, names: Container[str] | None = None) -> dict[str, Any]:
        """The sample at `idx`, or the named part of it. The getters of other properties are not called."""
        pre = self.pre_getitem(idx)
        if not isinstance(pre, dict):
            raise TypeError(f"{type(self).__name__}.pre_getitem must return a dict, not {type(pre).__name__}")
        sample: dict[str, Any] = {"index": idx} if names is None or "index" in names else {}
        try:
            for name, method, keywords in self._getters or _getters_of_class(type(self)):
                if names is None or name in names:
                    shared = {key: pre[key] for key in pre.keys() & keywords} if pre and keywords is not None else pre
                    sample[name] = getattr(self, method)(idx, **shared)
        finally:
            self.post_getitem(idx, pre)
        return sample

    def get_all_getitem_names(self) -> list[str]:
        return [getter.method for getter in self._getters or _getters_of_class(type(self))]

    def denormalize(self, key: str, data: Any) -> Any:
        return require(self.normalizers, key, self, "its normalizers").inverse(data)

    def fetch_statistics(self) -> dict[str, Any] | None:
        """The content of `STATS_FILE` as floats and lists of floats, or `None` without one."""
        if self.STATS_FILE is None:
            return None
        path = Path(self.STATS_FILE).expanduser()
        parse: Callable[[bytes], Any] = json.loads if path.suffix == ".json" else yaml.safe_load
        entries = parse(path.read_bytes())
        try:
            return {name: np.asarray(value, dtype=np.float64).tolist() for name, value in entries.items()}
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(f"{path} must map names to numbers or lists of numbers") from error

    def _normalize(self, key: str, data: Any) -> Any:
        if self.compute_statistics:
            return data
        if (chain := self.normalizers.get(key)) is not None:
            return chain(data)
        if key not in self._reported_missing:
            self._reported_missing |= {key}
            self.logger.warning("dataset_normalizers has no entry %r, so that data stays raw.", key)
        return data

    def _report_unused_normalizers(self) -> None:
        """Only a log line, since the dataset's own code may still call a chain that no decorator names."""
        if not self.normalizers or not assembles_samples(self):
            return
        methods = (value for cls in type(self).__mro__ for value in vars(cls).values() if inspect.isfunction(value))
        used = {key for method in methods if (key := getattr(method, "normalizer_key", None))}
        for key in sorted(self.normalizers.keys() - used):
            message = f"no getter with @with_normalizers applies the normalizer {key!r}"
            self.logger.warning(with_suggestion(message, key, used - self.normalizers.keys()))


def assembles_samples(dataset: object) -> bool:
    """Whether the getters alone make up this dataset's samples."""
    return isinstance(dataset, Dataset) and type(dataset).__getitem__ is Dataset.__getitem__


@overload
def with_normalizers(key: str | None = None) -> Callable[[GetterT], GetterT]: ...
@overload
def with_normalizers(key: GetterT) -> GetterT: ...
def with_normalizers(key: Any = None) -> Any:
    """Pass a getter's result through the chain of `dataset_normalizers` named like its property, or named `key`."""
    if callable(key):
        return with_normalizers()(key)

    def decorate(getter: Callable[..., Any]) -> Callable[..., Any]:
        chain_key = key or getter.__name__.removeprefix(GETTER_PREFIX)

        @functools.wraps(getter)
        def normalized(self: Dataset, *args: Any, **kwargs: Any) -> Any:
            return self._normalize(chain_key, getter(self, *args, **kwargs))

        normalized.normalizer_key = chain_key  # type: ignore[attr-defined]
        return normalized

    return decorate
