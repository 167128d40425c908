"""Build components from their configs."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from noether.data.base.wrappers import wrap_dataset
from noether_base.config.kinds import import_kind, kind_key
from noether_base.schemas.strict import build_configured


def class_constructor_from_class_path(class_path: str) -> Callable[..., Any]:
    constructor: Callable[..., Any] = import_kind(class_path)
    return constructor


class Factory:
    """Builds `Class(config, **extras)` from a config, and `Class(**other_keys)` from a plain dict with a `kind`."""

    def instantiate(self, config: Any, **extras: Any) -> Any:
        if isinstance(config, Mapping):
            arguments = dict(config)
            return import_kind(arguments.pop(kind_key(arguments) or "kind"))(**arguments, **extras)
        return build_configured(config, **extras)

    def create(self, config: Any, **extras: Any) -> Any:
        """Like `instantiate`, but `None` and objects that are already built pass through."""
        is_config = isinstance(config, BaseModel) or (isinstance(config, Mapping) and kind_key(dict(config)))
        return self.instantiate(config, **extras) if is_config else config

    def create_list(self, configs: Iterable[Any] | Mapping[str, Any] | None, **extras: Any) -> list[Any]:
        items = configs.values() if isinstance(configs, Mapping) else configs or ()
        return [self.create(config, **extras) for config in items]

    def create_dict(self, configs: Mapping[str, Any] | None, **extras: Any) -> dict[str, Any]:
        return {key: self.create(config, **extras) for key, config in (configs or {}).items()}


class DatasetFactory(Factory):
    """Builds a dataset, then its property filter, then its wrappers in order. It attaches no pipeline."""

    def instantiate(self, config: Any, **extras: Any) -> Any:
        dataset = super().instantiate(config, **extras)
        return dataset if isinstance(config, Mapping) else wrap_dataset(dataset, config)
