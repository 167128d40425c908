"""The little in which our Noether and the published one are driven differently."""

import importlib
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, ValidationError, create_model

from noether.core.factory import Factory
from noether.core.schemas import ConfigSchema
from noether.data.container import DataContainer
from noether.training.trainers import TrainerResult
from noether_base.building.recipe import as_section, target_of
from noether_base.config.document import Document
from noether_base.config.kinds import import_kind
from noether_base.errors import ConfigError, NoetherError
from noether_base.installation import noether_is_ours
from noether_base.losses import NonFiniteLoss
from noether_base.schemas.run import RunSettings
from noether_base.schemas.strict import known_keys
from noether_base.schemas.validation import explain, validated
from pytest_noether.adapters.detection import names_noether
from pytest_noether.adapters.plain.config import PlainConfig, adapt


class OurNoether:
    def validate(self, document: Document, datasets: Collection[str], has_model: bool, folder: Path) -> Any:
        """A config with `datasets`, `model` and `trainer`. The arguments say which of those are Noether's."""
        from noether.assembly.validation import validate

        return validate(document)

    def container(self, datasets: dict[str, Any], seed: int) -> Any:
        return DataContainer(datasets)

    def trainer(self, config: Any, container: Any, device: torch.device, folder: Path) -> Any:
        from noether.runs.paths import PathProvider

        paths = PathProvider(folder)
        return Factory().create(config, data_container=container, device=device, tracker=None, path_provider=paths)

    def module_of(self, model: Any) -> torch.nn.Module:
        from noether.adapters.model import own_module

        return own_module(model)

    def step(self, trainer: Any, model: Any, batch: Any) -> Any:
        return trainer.checked_train_step(batch, model)

    def update(self, trainer: Any, model: Any, batch: Any, samples: int) -> bool:
        try:
            return bool(trainer.update(model, [(batch, samples)])["total"].isfinite())
        except NonFiniteLoss:
            return False


class _BesidePublished(PlainConfig):
    model_config = ConfigDict(extra="ignore")  # its schema has the say on unknown keys


class PublishedNoether(OurNoether):
    def validate(self, document: Document, datasets: Collection[str], has_model: bool, folder: Path) -> Any:
        values, kind = document.values, document.values.get("config_schema_kind")
        if has_model:
            _require_its_own_components(values, datasets)
        schema: Any = import_kind(kind, ("config_schema_kind",)) if kind else ConfigSchema
        theirs, shared = known_keys(schema), {"seed", "num_workers", "batch_size", "development_batch_size"}
        ours = (known_keys(RunSettings) - theirs) | shared | (set() if has_model else {"model", "trainer"})
        plain = validated(document, _BesidePublished, lambda given: adapt({k: given[k] for k in ours if k in given}))
        given = {key: value for key, value in values.items() if key in theirs or key not in known_keys(PlainConfig)}
        given |= {"datasets": {name: values["datasets"][name] for name in datasets}, "output_path": folder}
        given |= {"accelerator": "cpu", "devices": None, "tracker": None}
        absent = [key for key in ("model", "trainer") if not has_model or values.get(key) is None]
        relaxed: dict[str, Any] = dict.fromkeys(absent, (Any, None))
        given = {key: value for key, value in given.items() if key not in absent}
        try:
            config = (create_model(schema.__name__, __base__=schema, **relaxed) if absent else schema)(**given)
        except ValidationError as invalid:
            raise explain(invalid, given) from None
        return config if has_model else plain.model_copy(update={"datasets": config.datasets})

    def container(self, datasets: dict[str, Any], seed: int) -> Any:
        container: Any = DataContainer
        return container(datasets, num_workers=0, pin_memory=False, seed=seed)

    def trainer(self, config: Any, container: Any, device: torch.device, folder: Path) -> Any:
        providers, trackers = (importlib.import_module(f"noether.core.{name}") for name in ("providers", "trackers"))
        paths, metrics = providers.PathProvider(folder, "checks"), providers.MetricPropertyProvider()
        trainer = Factory().create(
            config,
            data_container=container,
            device=str(device),
            tracker=trackers.NoopTracker(metrics, paths),
            path_provider=paths,
            metric_property_provider=metrics,
        )
        trainer.train_step = _without_remark_on_keys(trainer.train_step)
        return trainer

    def module_of(self, model: Any) -> torch.nn.Module:
        module: torch.nn.Module = model
        return module

    def step(self, trainer: Any, model: Any, batch: Any) -> Any:
        with trainer.autocast_context:
            result = trainer.train_step(batch, model=model)
        if not isinstance(result, TrainerResult):
            hint = "Return TrainerResult(total_loss=...)."
            raise NoetherError(f"train_step returned a {type(result).__name__}", at=("trainer", "kind"), hint=hint)
        return result

    def update(self, trainer: Any, model: Any, batch: Any, samples: int) -> bool:
        loss = self.step(trainer, model, batch).total_loss
        if is_finite := bool(loss.isfinite()):
            trainer.grad_scaler.scale(loss).backward()
            model.optimizer_step(trainer.grad_scaler)
            model.optimizer_zero_grad()
        return is_finite


def _require_its_own_components(values: dict[str, Any], datasets: Collection[str]) -> None:
    """Only our Noether wraps plain models and datasets for its trainers and callbacks."""
    if (model := values.get("model")) is not None and not names_noether(model):
        target_of(as_section(model), ("model",))  # one that is misspelt says so
        summary = "the published Noether's trainers and callbacks cannot run a plain model"
        hint = "Derive the model from noether.core.models.Model, or give `trainer` a `loss` and none of those."
        raise ConfigError(summary, at=("model",), hint=hint)
    if len(datasets) < len(values.get("datasets") or [None]):
        hint = "Derive each dataset from noether.data.Dataset."
        raise ConfigError("the published Noether trains on its own datasets only", at=("datasets",), hint=hint)


def _without_remark_on_keys(train_step: Callable[..., Any]) -> Callable[..., Any]:
    """It warns of a batch's unused keys, which would show under whichever check happens to step first."""

    def step(*args: Any, **kwargs: Any) -> Any:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Batch contains additional keys")
            return train_step(*args, **kwargs)

    return step


def installed() -> OurNoether:
    return OurNoether() if noether_is_ours() else PublishedNoether()
