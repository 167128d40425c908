"""Build the components of a validated config."""

import contextlib
import itertools
from functools import cached_property
from typing import Any

import torch
from torch.utils.data import IterableDataset

from noether.adapters.data import PlainDataset
from noether.assembly.validation import Config
from noether.core.factory import DatasetFactory, Factory
from noether.core.models import ModelBase
from noether.data import Collator, MultiStagePipeline
from noether.data.container import DataContainer
from noether.training.trainers import BaseTrainer
from noether_base import tree
from noether_base.building.components import Components, providing
from noether_base.building.lazy import has_lazy_layers
from noether_base.building.plain import new_module
from noether_base.data_errors import NoSuchSplitError
from noether_base.errors import ConfigError
from noether_base.seeding import derive_seed, seeded


class Assembly:
    """Datasets and pipelines are built once. Trainers and models are new on every call."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._datasets: dict[str, Any] = {}
        self._components = Components(self._own_dataset, self._new_module)

    @cached_property
    def data_container(self) -> DataContainer:
        """Every dataset with its pipeline attached. The key `train` always gives the training set."""
        datasets, roles = {}, self.config.split_roles
        for name in self.config.datasets:
            with contextlib.suppress(NoSuchSplitError):
                datasets[name] = self._dataset(name)
        datasets["train"] = datasets[roles.training]
        return DataContainer(datasets, roles.validation if roles.validation in datasets else None)

    def _bare_dataset(self, name: str) -> Any:
        """Built with a seed of its own, so that it is the same whichever components were built before it."""
        if name not in self._datasets:
            with seeded(derive_seed(self.config.seed, "dataset", name)), providing(self._components):
                self._datasets[name] = DatasetFactory().create(self.config.datasets[name])
        return self._datasets[name]

    def _own_dataset(self, name: str) -> Any:
        """The dataset that the user wrote."""
        dataset = self._bare_dataset(self.config.split_roles.find(name, self.config.datasets))
        return dataset.source if isinstance(dataset, PlainDataset) else dataset

    def _new_module(self) -> Any:
        if (recipe := getattr(self.config.model, "recipe", None)) is None:
            raise ConfigError("only a plain model can be handed to another component", at=("model",))
        return new_module(recipe)

    def _dataset(self, name: str) -> Any:
        config, dataset = self.config.datasets[name], self._bare_dataset(name)
        with seeded(derive_seed(self.config.seed, "pipeline", name)), providing(self._components):
            pipeline = MultiStagePipeline() if config.pipeline is None else Factory().create(config.pipeline)
        if not isinstance(pipeline, Collator):
            at = ("datasets", name, "pipeline", "kind")
            raise ConfigError(f"{type(pipeline).__name__} is not a Collator or MultiStagePipeline", at=at)
        dataset.pipeline = pipeline
        return dataset

    def trainer(self, device: torch.device | str, path_provider: Any = None, tracker: Any = None) -> BaseTrainer:
        if self.config.trainer is None:
            raise ConfigError("the config has no trainer", at=("trainer",), hint="Add a model and a trainer.")
        if refusal := self.config.split_roles.refusal:
            raise refusal
        with providing(self._components):
            trainer: BaseTrainer = Factory().create(
                self.config.trainer,
                data_container=self.data_container,
                device=device,
                tracker=tracker,
                path_provider=path_provider,
            )
        return trainer

    def model(self, trainer: BaseTrainer | None = None) -> ModelBase:
        """A model on the CPU, not yet initialised."""
        with providing(self._components):
            model = Factory().create(
                self.config.model,
                update_counter=trainer and trainer.update_counter,
                path_provider=trainer and trainer.path_provider,
                data_container=trainer.data_container if trainer else self.data_container,
            )
        if not isinstance(model, ModelBase):
            raise ConfigError(f"{type(model).__name__} does not derive from Model", at=("model", "kind"))
        return model

    def shape_lazy_layers(self, model: ModelBase, trainer: BaseTrainer) -> None:
        """Send a batch through a model with lazy layers, so that it has its parameters before an optimizer asks."""
        if getattr(model.model_config, "is_for_lightning", False) or not has_lazy_layers(model):
            return
        dataset = trainer.data_container.datasets["train"]
        is_stream = isinstance(dataset, IterableDataset)
        samples = itertools.islice(dataset if is_stream else map(dataset.__getitem__, range(len(dataset))), 2)
        batch = dataset.pipeline([tree.clone(sample) for sample in samples])
        trainer.checked_train_step(tree.move(batch, trainer.device), model.to(trainer.device).eval())
        model.train()
