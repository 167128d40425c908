"""A config cut down to a few dozen small updates, in which every callback still fires."""

from collections.abc import Mapping, Sequence
from typing import Any

from noether import tree
from noether.assembly.builder import Assembly
from noether.core.schemas.callbacks import CallBackBaseConfig
from noether.core.schemas.optimizers import OptimizerConfig
from noether.data import Collator, DatasetWrapper
from noether.development.gradient_use import optimizer_configs
from noether.training.trainers import BaseTrainer

UPDATES, UPDATES_PER_EPOCH, EVALUATION_BATCHES = 24, 8, 2
_UNITS = ("epochs", "updates", "samples")


class Listed(DatasetWrapper):
    """Samples that were already read from a stream."""

    def __init__(self, dataset: Any, samples: Sequence[Any]) -> None:
        super().__init__(dataset)
        self.samples = samples

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, idx: int) -> Any:
        return tree.clone(self.samples[idx])


class ShortAssembly(Assembly):
    """Builds the components of `whole` over `views`, which are small parts of its data sets."""

    def __init__(self, whole: Assembly, views: Mapping[str, Any], batch_size: int) -> None:
        config, self._whole, self._views = whole.config, whole, views
        self.updates_per_epoch = len(views[whole.training_set]) // batch_size
        self.epochs = -(-UPDATES // self.updates_per_epoch)
        self.updates = self.epochs * self.updates_per_epoch
        self._batch_size = batch_size
        is_lightning = hasattr(config.trainer, "arguments")
        self.assumes_optimizer = (
            not is_lightning and not config.model.is_frozen and not any(optimizer_configs(config.model))
        )
        model = config.model
        if self.assumes_optimizer:
            model = model.model_copy(update={"optimizer_config": OptimizerConfig(kind="torch.optim.AdamW")})
        super().__init__(config.model_copy(update={"model": model, "trainer": self._shorten_trainer(config.trainer)}))

    def dataset(self, name: str) -> Any:
        return self._views[name] if name in self._views else self._whole.dataset(name)

    def pipeline(self, name: str) -> Collator:
        return self._whole.pipeline(name)

    def data_for_model(self, trainer: BaseTrainer | None) -> Any:
        """The whole data sets, since a model may size a table by their length."""
        return self._whole.data_container()

    def _shorten_trainer(self, trainer: Any) -> Any:
        size = self._batch_size
        accumulates = (trainer.max_batch_size or trainer.effective_batch_size) < trainer.effective_batch_size
        changes = {f"{prefix}_{unit}": None for prefix in ("max", "log_every_n", "track_every_n") for unit in _UNITS}
        return trainer.model_copy(
            update=changes
            | {
                "effective_batch_size": size,
                "max_batch_size": min(trainer.max_batch_size, max(size // 2, 2)) if accumulates else None,
                "max_epochs": self.epochs,
                "start_at_epoch": None,
                "use_torch_compile": False,
                "callbacks": [self._shorten_callback(callback) for callback in trainer.callbacks or ()],
            }
        )

    def _shorten_callback(self, callback: CallBackBaseConfig) -> CallBackBaseConfig:
        once_per_epoch = (1, self.updates_per_epoch, self.updates_per_epoch * self._batch_size)
        whole_run = {
            "stop_at_epoch": self.epochs,
            "stop_at_update": self.updates,
            "stop_at_sample": self.updates * self._batch_size,
        }
        values: dict[str, Any] = {f"every_n_{unit}": count for unit, count in zip(_UNITS, once_per_epoch, strict=True)}
        values |= whole_run | {"batch_size": min(callback.batch_size or self._batch_size, self._batch_size)}
        if type(callback).__module__.startswith("noether."):
            values["tolerance"] = self.updates
            values["eval_callbacks"] = [
                self._shorten_callback(each) for each in getattr(callback, "eval_callbacks", None) or ()
            ]
        return callback.model_copy(update={key: value for key, value in values.items() if getattr(callback, key, None)})
