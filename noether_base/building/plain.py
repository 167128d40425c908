"""Read the sections that name plain code, and build what they name."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from noether_base.building.components import take_early_model
from noether_base.building.recipe import Recipe, as_section, read_recipe
from noether_base.building.stacking import stack
from noether_base.errors import ConfigError, KeyPath
from noether_base.lightning.classes import is_lightning
from noether_base.lightning.settings import is_for_lightning, read_settings

DATASET_KEYS = ("dataset_normalizers", "dataset_wrappers", "wrappers", "included_properties", "excluded_properties")
"""The keys of a dataset's section that the framework serves. Like `pipeline`, they are not passed on."""
_DERIVED = {"lightning", "shrinks_to_fit", "is_length_assumed"}
"""The fields of `PlainTrainerSettings` that no config states."""
_MODEL_KEYS = ("forward_properties", "optimizer_config", "is_frozen")
_RUN_LENGTHS = ("max_epochs", "max_updates", "max_samples")


def _is_dataset_class(candidate: type) -> bool:
    is_readable = hasattr(candidate, "__getitem__") or hasattr(candidate, "__iter__")
    return is_readable and not issubclass(candidate, torch.nn.Module | str | dict)


def read_dataset(section: Any, at: KeyPath) -> Recipe:
    recipe = read_recipe(as_section(section), at, ours=("pipeline", *DATASET_KEYS))
    if isinstance(recipe.target, type) and not _is_dataset_class(recipe.target):
        raise ConfigError(f"{recipe.name} is not a dataset", at=recipe.at)
    return recipe


def as_dataset(source: Any, recipe: Recipe) -> Any:
    """What a recipe gave, if it can be read again and again. One that is only iterable becomes a stream."""
    if isinstance(source, DataLoader):
        hint = "Name the dataset that it wraps. A LightningModule also takes loaders, as `datamodule: {train: ...}`."
        raise ConfigError("this is a DataLoader, not a dataset", at=recipe.at, hint=hint)
    if not _is_dataset_class(type(source)):
        raise ConfigError(f"{recipe.name} gives a {type(source).__name__}, which is not a dataset", at=recipe.at)
    if isinstance(source, IterableDataset):
        return source
    if isinstance(source, Iterator):
        raise ConfigError("an iterator can be read only once", at=recipe.at, hint="Wrap it in an IterableDataset.")
    return source if hasattr(source, "__getitem__") else _Stream(source)


class _Stream(IterableDataset[Any]):
    def __init__(self, source: Any) -> None:
        self.source = source

    def __iter__(self) -> Iterator[Any]:
        yield from self.source

    def __len__(self) -> int:
        return len(self.source)


def read_collate(section: Any, at: KeyPath) -> Recipe | None:
    return None if section is None else read_recipe(as_section(section), at, bind_functions=True)


def build_collate(recipe: Recipe | None) -> Any:
    """Without a recipe, the samples are stacked."""
    if recipe is None:
        return stack
    if not callable(function := recipe.build()):
        raise ConfigError(f"{recipe.name} cannot be called on a list of samples", at=recipe.at)
    return function


def read_model(section: Any) -> dict[str, Any]:
    """The values of `PlainModelSettings`."""
    section = as_section(section)
    recipe = read_recipe(section, ("model",), ours=_MODEL_KEYS)
    if isinstance(recipe.target, type) and not issubclass(recipe.target, torch.nn.Module):
        raise ConfigError(f"{recipe.name} is not a torch.nn.Module", at=recipe.at)
    return _with_positions_as_names({key: section[key] for key in _MODEL_KEYS if key in section}) | {"recipe": recipe}


def new_module(recipe: Recipe) -> Any:
    """A model at module level is copied, so that each build starts from the weights that it was made with."""
    return copy.deepcopy(recipe.target) if recipe.is_ready_made else recipe.build()


def build_module(recipe: Recipe, *, is_for_lightning: bool) -> torch.nn.Module:
    module = new_module(recipe) if (early := take_early_model()) is None else early
    if not isinstance(module, torch.nn.Module):
        raise ConfigError(f"{recipe.name} gives a {type(module).__name__}, not a torch.nn.Module", at=recipe.at)
    if is_lightning(type(module), "LightningModule") == is_for_lightning:
        return module
    if is_for_lightning:
        hint = "For a plain module, give `trainer` a `loss` and no `kind`, or the model an `optimizer_config`."
        raise ConfigError(
            f"{recipe.name} gives a {type(module).__name__}, not a LightningModule", at=recipe.at, hint=hint
        )
    hint = "Add `trainer: {kind: lightning.Trainer}`."
    raise ConfigError(f"{recipe.name} gives a LightningModule, which the config does not show", at=recipe.at, hint=hint)


def trainer_section(values: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(section := values.get("trainer"), dict | None):
        raise ConfigError(f"expected a section, found {section!r}", at=("trainer",))
    return section or {}


def read_lightning_trainer(model: dict[str, Any], values: dict[str, Any]) -> dict[str, Any] | None:
    """The values of `PlainTrainerSettings`, if the model is a LightningModule."""
    section = trainer_section(values)
    if "recipe" not in model or not is_for_lightning(model, values):
        return None
    settings = read_settings(section, model)
    return {
        "lightning": settings,
        "effective_batch_size": values["batch_size"],
        "shrinks_to_fit": True,
        "max_epochs": 1,
        "is_length_assumed": settings.is_length_assumed,
    }


def read_trainer(model: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """The values of `PlainTrainerSettings`, for a `trainer` section that has no `kind`."""
    section = trainer_section(values)
    for key in section.keys() & _DERIVED:
        raise ConfigError(f"unknown key {key!r}", at=("trainer", key))
    adapted = {"effective_batch_size": values["batch_size"], **_with_positions_as_names(section)}
    adapted["shrinks_to_fit"] = "effective_batch_size" not in section
    if not any(section.get(key) is not None for key in _RUN_LENGTHS):
        adapted |= {"max_epochs": 1, "is_length_assumed": True}
    if section.get("loss") is not None:
        adapted["loss"] = read_recipe(as_section(section["loss"]), ("trainer", "loss"), bind_functions=True)
    return with_inputs_of(model, adapted)


def with_inputs_of(model: dict[str, Any], trainer: dict[str, Any]) -> dict[str, Any]:
    """A trainer that lists no `forward_properties` takes the model's."""
    is_inherited = not trainer.get("forward_properties") and model.get("forward_properties")
    return trainer | {"forward_properties": model["forward_properties"]} if is_inherited else trainer


def _with_positions_as_names(section: dict[str, Any]) -> dict[str, Any]:
    lists = {key: section.get(key) for key in ("forward_properties", "target_properties")}
    return section | {key: [str(name) for name in names] for key, names in lists.items() if isinstance(names, list)}
