"""Validate a loaded config. Any failure is one `ConfigError` at the key to blame."""

from typing import Any

from noether.adapters.sections import adapt
from noether.core.schemas.schema import ConfigSchema
from noether_base.config.document import Document
from noether_base.config.kinds import import_kind
from noether_base.config.splits import split_roles
from noether_base.errors import ConfigError, KeyPath, did_you_mean
from noether_base.schemas.validation import validated

Config = ConfigSchema[Any, Any, Any]


def validate(document: Document) -> Config:
    config = validated(document, _schema_of(document.values), adapt).with_split_roles(split_roles(document.values))
    _check_dataset_keys(config, config.trainer, ("trainer", "callbacks"))
    return config


def _schema_of(values: dict[str, Any]) -> type[Config]:
    if values.get("config_schema_kind") is None:
        return ConfigSchema
    at = ("config_schema_kind",)
    schema = import_kind(values["config_schema_kind"], at)
    if not (isinstance(schema, type) and issubclass(schema, ConfigSchema)):
        raise ConfigError(f"{values['config_schema_kind']} is not a ConfigSchema", at=at)
    return schema


def _check_dataset_keys(config: Config, owner: Any, callbacks_at: KeyPath) -> None:
    names, training = {*config.datasets, "train"}, config.split_roles.training
    for position, callback in enumerate(getattr(owner, str(callbacks_at[-1]), None) or []):
        key, at = getattr(callback, "dataset_key", training), (*callbacks_at, position, "dataset_key")
        if key not in names:
            raise ConfigError(f"there is no dataset {key!r}", at=at, hint=did_you_mean(key, names))
        if key == "train" and key in config.datasets and key != training:
            raise ConfigError(
                f"'train' is a dataset's name, but in a run it stands for the training set, {training!r}",
                at=at,
                hint=f"Write {training!r}, or give the dataset 'train' another name.",
            )
        _check_dataset_keys(config, callback, (*callbacks_at, position, "eval_callbacks"))
