"""Read a config whose `trainer` is Hugging Face's, and build that trainer."""

import contextlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from noether_base.building import plain
from noether_base.building.components import Built, Components, providing
from noether_base.building.recipe import Recipe, argument_names, as_section, check_arguments, read_recipe, target_of
from noether_base.config.document import Document
from noether_base.config.kinds import kind_key
from noether_base.config.splits import SplitRoles, split_roles
from noether_base.config.trainers import names_transformers_trainer, stands_alone
from noether_base.errors import ConfigError, KeyPath, did_you_mean
from noether_base.patching import overridden
from noether_base.schemas.run import RunSettings
from noether_base.schemas.validation import validated
from noether_base.seeding import derive_seed, seeded

TRAINER_KEY = ("trainer", "kind")
_FUNCTIONS = (
    "compute_loss_func",
    "compute_metrics",
    "data_collator",
    "formatting_func",
    "model_init",
    "preprocess_logits_for_metrics",
)
"""The arguments for which a function is passed on, and not called."""
_IN_ITS_PLACE = {
    "optimizer_config": "It builds its optimizer from `args`, as in `args: {learning_rate: 5.0e-5}`.",
    "forward_properties": "It passes on the columns that `forward` names.",
    "is_frozen": "Freeze the parameters in a function that builds the model.",
}


def is_trainer_class(candidate: type) -> bool:
    return any((base.__module__, base.__name__) == ("transformers.trainer", "Trainer") for base in candidate.__mro__)


def has_transformers_trainer(values: Mapping[str, Any]) -> bool:
    """Whether `trainer` names one, its class, or a function that can only be meant to return one."""
    if not names_transformers_trainer(values):
        return False
    try:
        target = target_of(values["trainer"], ("trainer",))
    except ConfigError:  # reading the section reports it
        return "datasets" not in values or values.get("model") is None or "args" in values["trainer"]
    if isinstance(target, type):
        return is_trainer_class(target)
    if not callable(target):
        return is_trainer_class(type(target))
    return stands_alone(values) or bool({"model", "train_dataset"} & argument_names(target))


class TransformersConfig(RunSettings):
    """Its components are checked as they are read."""

    needs_data_and_model: ClassVar[bool] = False

    datasets: dict[str, Any] | None = None
    model: Any = None
    trainer: Any = None


@dataclass(frozen=True)
class TrainerSource:
    config: TransformersConfig
    recipe: Recipe
    """With all of its arguments but the `datasets`."""
    datasets: dict[str, Recipe]
    roles: SplitRoles

    @classmethod
    def read(cls, document: Document) -> "TrainerSource":
        config, roles = validated(document, TransformersConfig, dict), split_roles(document.values)
        sections = {name: as_section(section) for name, section in (config.datasets or {}).items()}
        datasets = {name: _read_dataset(section, ("datasets", name)) for name, section in sections.items()}
        if datasets and roles.refusal:
            raise roles.refusal
        recipe, given = _read_trainer(config.trainer), dict[str, Any]()
        if config.model is not None:
            given["model"] = _read_model(config.model)
        if collator := _read_collator(sections, roles.training):
            given["data_collator"] = collator
        source = cls(config, replace(recipe, kwargs=recipe.kwargs | given), datasets, roles)
        given |= source._data_arguments(str, roles.validation)
        for name in sorted(given.keys() & recipe.kwargs.keys()):
            raise ConfigError(f"the config gives {name!r} twice", at=("trainer", name), hint="Remove this key.")
        check_arguments(replace(recipe, kwargs=recipe.kwargs | given), ())
        return source

    def new_dataset(self, name: str) -> Any:
        """One of the config's `datasets`, with a random stream of its own."""
        others = Components(partial(self._named, self.new_dataset), self._new_model)
        with seeded(derive_seed(self.config.seed, "dataset", name)), providing(others):
            return self.datasets[name].build()

    def build(self, dataset: Callable[[str], Any], evaluated: str | None = None) -> Any:
        """A new trainer. `dataset` gives those of the config, and it evaluates the validation split by default."""
        data = self._data_arguments(dataset, evaluated or self.roles.validation)
        components = Components(partial(self._named, dataset), self._new_model)
        if self.config.model is not None:  # a collator may have asked for it first
            data["model"] = Built("model", ("model",))
        with providing(components):
            trainer = replace(self.recipe, kwargs=self.recipe.kwargs | data).build()
        if not is_trainer_class(type(trainer)):
            raise ConfigError(
                f"{self.recipe.name} gives a {type(trainer).__name__}, not a transformers.Trainer",
                at=TRAINER_KEY,
                hint="Return the trainer, and leave the call of train() out.",
            )
        return trainer

    def _new_model(self) -> Any:
        return plain.new_module(_read_model(self.config.model))

    def _named(self, dataset: Callable[[str], Any], name: str) -> Any:
        """A dataset as the config builds it, before the trainer has prepared it."""
        name = self.roles.training if name == "train" and name not in self.datasets else name
        if name not in self.datasets:
            raise ConfigError(f"there is no dataset {name!r}", hint=did_you_mean(name, self.datasets))
        return dataset(name)

    def _data_arguments(self, dataset: Callable[[str], Any], evaluated: str | None) -> dict[str, Any]:
        names = {"train_dataset": self.roles.training, "eval_dataset": evaluated}
        return {
            argument: Recipe(partial(dataset, name), self.datasets[name].at)
            for argument, name in names.items()
            if name in self.datasets
        }


@contextlib.contextmanager
def adjusting_arguments(adjust: Callable[[Any], None]) -> Iterator[None]:
    """In this block, `adjust` may change any `TrainingArguments` before they are validated and choose a device."""
    from transformers import TrainingArguments

    finish = TrainingArguments.__post_init__

    def adjusted(arguments: Any) -> None:
        adjust(arguments)
        finish(arguments)

    with overridden(TrainingArguments, "__post_init__", adjusted):
        yield


def _read_trainer(section: dict[str, Any]) -> Recipe:
    """Elsewhere `args` holds arguments that are passed as they are, and here it is an argument itself."""
    target, own = target_of(section, ("trainer",)), dict[str, Any]()
    if isinstance(arguments := section.get("args"), dict) and (isinstance(target, type) or kind_key(arguments)):
        named = arguments if kind_key(arguments) else {"kind": _arguments_class(target), **arguments}
        own["args"] = read_recipe(named, ("trainer", "args"))
    for key in _FUNCTIONS:
        value = section.get(key)
        if kind_key(value) or (isinstance(value, str) and isinstance(target, type)):
            own[key] = read_recipe(as_section(value), ("trainer", key), bind_functions=True)
    rest = {key: value for key, value in section.items() if key not in own}
    if not callable(target):  # its module has built it
        rest[kind_key(section) or "kind"] = lambda: target
    recipe = read_recipe(rest | {"_partial_": True}, ("trainer",))  # some of its arguments are still to come
    return replace(recipe, kwargs=recipe.kwargs | own, partial=False)


def _arguments_class(trainer: type) -> Any:
    """The one that the trainer's constructor names first for `args`, such as `SFTConfig`."""
    from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, TrainingArguments

    # That trainer names the general class, and reads settings that only its own has.
    least = Seq2SeqTrainingArguments if issubclass(trainer, Seq2SeqTrainer) else TrainingArguments
    for base in (base for base in trainer.__mro__ if "__init__" in vars(base)):
        annotation = inspect.get_annotations(inspect.unwrap(vars(base)["__init__"])).get("args")
        for name in re.findall(r"\w+", str(annotation)):  # it may be a string, or a union
            found = vars(sys.modules[base.__module__]).get(name)
            if isinstance(found, type) and issubclass(found, least):
                return found
    return least


def _read_model(section: Any) -> Recipe:
    model = plain.read_model(section)
    for key in filter(model.get, _IN_ITS_PLACE):
        raise ConfigError(f"a Hugging Face trainer does not use {key}", at=("model", key), hint=_IN_ITS_PLACE[key])
    recipe: Recipe = model["recipe"]
    return recipe


def _read_dataset(section: Any, at: KeyPath) -> Recipe:
    recipe = plain.read_dataset(section, at)
    for key in filter(section.get, plain.DATASET_KEYS):
        hint = "Do that in the code that builds the dataset."
        raise ConfigError(f"a Hugging Face trainer does not use {key}", at=(*at, key), hint=hint)
    return recipe


def _read_collator(sections: dict[str, Any], training: str) -> Recipe | None:
    pipeline = sections.get(training, {}).get("pipeline")
    for name, section in sections.items():
        if section.get("pipeline") not in (None, pipeline):
            summary = f"a Hugging Face trainer has one collator, and that of {training!r} is another"
            raise ConfigError(summary, at=("datasets", name, "pipeline"), hint="Name it for the training set alone.")
    return plain.read_collate(pipeline, ("datasets", training, "pipeline"))
