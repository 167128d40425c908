"""What a config holds, as far as its text shows. None of the user's code runs, and any section may be malformed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noether_base import SIDE_FILES
from noether_base.config.kinds import as_mapping, kind_key
from noether_base.config.splits import has_loaders, names_a_script, split_roles, split_sections
from noether_base.config.trainers import names_transformers_trainer
from noether_base.errors import KeyPath
from pytest_noether.engine.settings import Settings
from pytest_noether.engine.stages import MODEL_STAGES

_LIGHTNING = ("lightning.", "pytorch_lightning.")


@dataclass(frozen=True)
class Subject:
    """What one test is about. `name` goes in its id, and `at` is the key that a failure points to by default."""

    name: str = ""
    at: KeyPath = ()
    dataset: str = ""
    key: Any = None
    """The normalizer's key, or the position of a callback or a symmetry."""


Subjects = Callable[["Outline"], Iterable[Subject]]


def _kind(section: Any) -> str:
    key = kind_key(section)
    return str(section[key] if key else section)


def _holds(value: Any, key: str) -> bool:
    return any((name == key and item is not None) or _holds(item, key) for name, item in as_mapping(value).items())


def numbered(names: list[str]) -> list[str]:
    """The names, with `-1`, `-2` and so on after those that repeat."""
    return [
        name if names.count(name) == 1 else f"{name}-{names[: at + 1].count(name)}" for at, name in enumerate(names)
    ]


class Outline:
    def __init__(self, values: dict[str, Any], path: Path | None = None, settings: Settings | None = None) -> None:
        self.values = values
        self.recorded_path, self.accepted_path = (path.with_suffix(each) if path else None for each in SIDE_FILES)
        self.is_to_be_accepted = path is not None and settings is not None and settings.accept
        self.may_stand_in = settings is not None and settings.stand_in
        self.is_to_be_recorded = path is not None and settings is not None and settings.record
        self.is_recorded = self.recorded_path is not None and self.recorded_path.exists()
        self.has_recording = self.is_recorded or self.is_to_be_recorded
        self.is_script, self.has_datamodule = names_a_script(values), "datamodule" in values
        self.has_transformers_trainer = names_transformers_trainer(values)
        self.has_loaders, self.datasets, self.roles = has_loaders(values), split_sections(values), split_roles(values)
        self.training_set = self.roles.training
        self.has_model = self.is_script or self.has_transformers_trainer or values.get("model") is not None
        self.has_optimizer_config = _holds(values.get("model"), "optimizer_config")

    def dataset_key(self, name: str, *keys: str) -> KeyPath:
        if self.has_loaders:
            return ("script",) if self.is_script else ("datamodule",) if self.has_datamodule else ("trainer", "kind")
        return ("datasets", name, *keys)

    def has_batches(self, name: str) -> bool:
        return self.has_model or self.has_datamodule or self.datasets[name].get("pipeline") is not None

    def declared(self, *keys: str) -> Any:
        """A part of `contract:` as it is written, or `None`."""
        value = self.values.get("contract")
        for key in keys:
            value = next((each for name, each in as_mapping(value).items() if str(name) == key), None)
        return value

    def has_contract(self, *keys: str) -> bool:
        return self.has_recording or self.declared(*keys) is not None

    def same_code(self, one: str, other: str) -> bool:
        return self.has_loaders or _kind(self.datasets.get(one)) == _kind(self.datasets.get(other))

    def is_for_evaluation(self, name: str) -> bool:
        """Whether a dataset is for evaluation, as every one is that is not for training."""
        return name in self.roles.evaluation

    @property
    def callbacks(self) -> list[Mapping[str, Any]]:
        """A Hugging Face trainer does the work of two itself: it evaluates, and it follows a metric."""
        if self.has_transformers_trainer:
            return [
                {"name": "evaluate", "dataset_key": self.roles.validation or ""},
                {"name": "metric_for_best_model", "metric_key": None},
            ]
        callbacks = as_mapping(self.values.get("trainer")).get("callbacks")
        return [as_mapping(callback) for callback in callbacks] if isinstance(callbacks, list) else []

    def is_built_in(self, callback: int | None) -> bool:
        if callback is None:
            return False
        return self.has_transformers_trainer or _kind(self.callbacks[callback]).startswith("noether.")

    @property
    def may_train_itself(self) -> bool:
        """Whether nothing rules out a model that defines its own training step, optimizers and validation loop."""
        model, trainer = self.values.get("model"), as_mapping(self.values.get("trainer"))
        if model is None or self.has_optimizer_config or "loss" in trainer:
            return False
        if kind_key(trainer) and "lightning" not in _kind(trainer):
            return False
        return not any(_kind(each).startswith(("noether.", "torch.")) for each in (model, *self.callbacks))

    @property
    def may_have_noether_callbacks(self) -> bool:
        """Whether nothing shows that `trainer.callbacks` are Lightning's, which only its own loop can call."""
        sections = (as_mapping(self.values.get("trainer")), *self.callbacks)
        return self.has_model and not any(_kind(each).startswith(_LIGHTNING) for each in sections)

    def takes_the_smoke_run(self, stage: str) -> bool:
        return stage == "smoke" or (stage == "loop" and not self.is_script)

    def has(self, stage: str) -> bool:
        """Where only importing could tell, the stage counts as present, and its tests are n/a if it is not."""
        if stage == "smoke" and self.is_script:
            return False
        if stage == "optimizer":
            return self.is_script or self.has_transformers_trainer or self.has_optimizer_config or self.may_train_itself
        if stage == "callback":
            return self.may_train_itself or any(each_callback(self))
        if stage == "pipeline":
            return any(each_pipeline(self))
        if stage == "normalizer":
            return any(each_normalizer(self))
        return self.has_model or stage not in MODEL_STAGES


def each_dataset(outline: Outline) -> Iterator[Subject]:
    for name in outline.datasets:
        yield Subject(name, outline.dataset_key(name, "kind"), name)


def each_pipeline(outline: Outline) -> Iterator[Subject]:
    for name in filter(outline.has_batches, outline.datasets):
        yield Subject(name, outline.dataset_key(name, "pipeline", "kind"), name)


def each_normalizer(outline: Outline) -> Iterator[Subject]:
    for name, section in outline.datasets.items():
        for key in as_mapping(section.get("dataset_normalizers")):
            yield Subject(f"{name}-{key}", ("datasets", name, "dataset_normalizers", key), name, key)


def each_callback(outline: Outline) -> Iterator[Subject]:
    if outline.has_transformers_trainer:
        if outline.roles.validation is not None:
            yield Subject("evaluate", ("trainer", "compute_metrics"), outline.roles.validation, 0)
        yield Subject("metric_for_best_model", ("trainer", "args", "metric_for_best_model"), key=1)
        return
    callbacks = outline.callbacks if outline.may_have_noether_callbacks else []
    names = [str(each.get("id") or each.get("name") or _kind(each).rpartition(".")[2]) for each in callbacks]
    for position, (name, callback) in enumerate(zip(numbered(names), callbacks, strict=True)):
        yield Subject(name, ("trainer", "callbacks", position, "kind"), str(callback.get("dataset_key", "")), position)
    if outline.may_train_itself and outline.roles.validation is not None:
        yield Subject("validation_step", ("model", "kind"), outline.roles.validation)


def each_evaluating_callback(outline: Outline) -> Iterator[Subject]:
    """All but the built-in callbacks that read no data."""
    for subject in each_callback(outline):
        if subject.dataset or not outline.is_built_in(subject.key):
            yield subject


def training_only(subjects: Subjects) -> Subjects:
    return lambda outline: (subject for subject in subjects(outline) if subject.dataset == outline.training_set)


def is_script(outline: Outline) -> bool:
    return outline.is_script


def has_components(outline: Outline) -> bool:
    """Unlike a script's objects, they can be built again."""
    return not outline.is_script


def has_training_data(outline: Outline) -> bool:
    """If not, `training_set` is an evaluation split that lends its batches to the later stages."""
    return not outline.is_for_evaluation(outline.training_set)


def evaluation_only(subjects: Subjects) -> Subjects:
    """The evaluation splits. For a data module, `val` and `test` each stand for all the loaders of their hook."""

    def splits(outline: Outline) -> Iterator[Subject]:
        yield from (subject for subject in subjects(outline) if outline.is_for_evaluation(subject.dataset))
        if outline.has_datamodule:
            yield Subject("test", outline.dataset_key("test"), "test")

    return splits


def beside_training(subjects: Subjects) -> Subjects:
    """The evaluation splits, if there is training data to compare them with."""
    return lambda outline: evaluation_only(subjects)(outline) if has_training_data(outline) else ()
