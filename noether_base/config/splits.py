"""Which of a config's datasets is trained on and which are for evaluation, told from its values alone."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from noether_base.config.kinds import as_mapping
from noether_base.config.trainers import trainer_brings_data
from noether_base.errors import ConfigError, did_you_mean

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_FILLER = ("set", "data", "dataset", "split", "ds")


def _spellings(*stems: str) -> frozenset[str]:
    return frozenset(stem + ending for stem in stems for ending in ("", *_FILLER))


_TRAINING = _spellings("train", "training")
_FOR_TRAINING = _TRAINING | _spellings("trainval", "pretrain", "pretraining")
_VALIDATION = _spellings("val", "valid", "validate", "validation", "dev")
_EVALUATION = _VALIDATION | _spellings(
    "test", "testing", "eval", "evaluation", "holdout", "heldout", "hold", "held", "ood"
)


@dataclass(frozen=True)
class SplitRoles:
    training: str
    """The split that trains. With a `refusal` none does, and this one only lends its batches to the checks."""
    evaluation: tuple[str, ...]
    """Every split that is not for training."""
    validation: str | None
    """The one of them that a `validation_step` reads."""
    refusal: ConfigError | None = None
    """Why no split may be trained on."""
    is_evaluation_only: bool = False
    """Whether the names say that nothing is meant to be."""

    def find(self, name: str, names: Collection[str]) -> str:
        """The one of these datasets that is meant. Where none is called `train`, that is the training set."""
        name = self.training if name == "train" and name not in names else name
        if name not in names:
            raise ConfigError(f"there is no dataset {name!r}", hint=did_you_mean(name, names))
        return name

    def describe(self) -> str:
        trains = "no split trains" if self.refusal else f"{self.training} trains"
        return f"{trains}; for evaluation: {', '.join(self.evaluation) or 'none'}"


def _words(label: object) -> set[str]:
    return {word.lower() for word in _WORD.findall(label)} if isinstance(label, str) else set()


def names_training(label: object) -> bool:
    """Whether a name, or the value of a `split` key, has a word for training."""
    return bool(_words(label) & _FOR_TRAINING)


def names_evaluation(label: object) -> bool:
    return bool(_words(label) & _EVALUATION) and not names_training(label)


def _mark(section: Mapping[Any, Any]) -> Any:
    return section.get("split", as_mapping(section.get("args")).get("split"))


def names_a_script(values: Mapping[str, Any]) -> bool:
    """Beside components, `script` may be a helper key."""
    return "script" in values and not ("datasets" in values or "datamodule" in values)


def has_loaders(values: Mapping[str, Any]) -> bool:
    """Whether the splits are the project's own loaders, which only its code can show."""
    return "datamodule" in values or names_a_script(values) or trainer_brings_data(values)


def split_sections(values: Mapping[str, Any]) -> dict[str, Mapping[Any, Any]]:
    sections = {"train": {}, "val": {}} if has_loaders(values) else as_mapping(values.get("datasets"))
    return {str(name): as_mapping(section) for name, section in sections.items()}


def split_roles(values: Mapping[str, Any]) -> SplitRoles:
    """The roles of the splits, by the rule in docs/configs.md. Any section may be malformed, and nothing is raised."""
    marks = {name: _mark(section) for name, section in split_sections(values).items()}
    held = [name for name, mark in marks.items() if names_evaluation(name) or names_evaluation(mark)]
    for_training = [name for name in marks if name not in held and any(map(names_training, (name, marks[name])))]
    stated, refusal = values.get("training_set"), None
    training = stated if isinstance(stated, str) and stated in marks else _by_names(values, marks, held, for_training)
    if training is None or stated not in (None, training):
        refusal = _refusal(stated, marks, held)
    trained = training if refusal is None else next((name for name in marks if name not in held), None)
    evaluation = tuple(name for name in marks if name != trained and name not in for_training)
    # A run knows its training set as `train`, so it cannot reach another split of that name.
    reachable = [name for name in evaluation if name != "train"]
    validation = min(reachable, key=lambda name: (name != "val", not _words(name) & _VALIDATION), default=None)
    is_evaluation_only = stated is None and trained is None and not any(map(names_training, marks))
    return SplitRoles(trained or next(iter(marks), ""), evaluation, validation, refusal, is_evaluation_only)


def _by_names(values: Mapping[str, Any], marks: dict[str, Any], held: list[str], for_training: list[str]) -> str | None:
    if "train" in marks:
        return None if "train" in held else "train"
    callbacks = as_mapping(values.get("trainer")).get("callbacks")
    read = [as_mapping(each).get("dataset_key") for each in callbacks] if isinstance(callbacks, list) else []
    first = [name for name in list(marks)[:1] if name not in held]
    # `train_eval`, or a `train_subset` that a callback reads, is a view of the training set.
    unmixed = [name for name in for_training if not _words(name) & _EVALUATION]
    claims = (
        [name for name in unmixed if _words(name) - set(_FILLER) <= _TRAINING and names_training(name)],
        [name for name in unmixed if name in first or name not in read],
        first,
        unmixed,
        for_training,
    )
    return next((names[0] for names in claims if names), None)


def _refusal(stated: Any, marks: dict[str, Any], held: list[str]) -> ConfigError:
    if isinstance(stated, str):
        hint = did_you_mean(stated, marks)
        return ConfigError(f"there is no dataset {stated!r} to train on", at=("training_set",), hint=hint)
    if stated is not None:
        return ConfigError("training_set must be the name of one of the datasets", at=("training_set",))
    default = "train" if "train" in marks else next(iter(marks), "")
    why = "is named as evaluation data" if names_evaluation(default) else f"has `split: {marks.get(default)}`"
    example = next((name for name in marks if name not in held), default)
    return ConfigError(
        f"no dataset is known to be for training: {default!r} {why}",
        at=("datasets", default),
        hint=f"Say which one trains, as in `training_set: {example}`.",
    )
