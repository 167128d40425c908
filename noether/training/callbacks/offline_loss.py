"""The training loss, measured on a whole dataset."""

from typing import Any

import torch

from noether.core.callbacks.periodic import PeriodicDataIteratorCallback
from noether.core.schemas.callbacks import OfflineLossCallbackConfig
from noether.training.tally import LossTally, add_means
from noether_base.losses import Mean


class OfflineLossCallback(PeriodicDataIteratorCallback):
    """Logs `loss/<dataset_key>/total` and each named loss, as if the dataset were one batch."""

    def __init__(self, callback_config: OfflineLossCallbackConfig, **kwargs: Any) -> None:
        super().__init__(callback_config, **kwargs)
        self.output_patterns_to_log = callback_config.output_patterns_to_log or []

    def process_data(self, batch: Any, *, trainer_model: Any) -> dict[str, Any]:
        result = self.trainer.checked_train_step(batch, trainer_model)
        samples = self.batch_samples
        outputs = {
            key: Mean(torch.as_tensor(value).float().mean() * samples, samples)
            for key, value in (result.additional_outputs or {}).items()
            if any(pattern in key for pattern in self.output_patterns_to_log)
        }
        # The terms are named here because the plain one has no name of its own.
        terms = {f"term:{name}": term for name, term in result.terms(samples).items()}
        return {"terms": terms, "losses": result.logged(samples), "outputs": outputs}

    def join_results(self, per_batch: list[Any]) -> Any:
        """The sums by name, since some batches may lack a loss."""
        sums: dict[str, dict[str, Mean]] = {"terms": {}, "losses": {}, "outputs": {}}
        for result in per_batch:
            for part, means in sums.items():
                add_means(means, result[part])
        return sums

    def process_results(self, results: dict[str, Any], **_: Any) -> None:
        for name, loss in LossTally(results["terms"], results["losses"]).losses().items():
            self.writer.add_scalar(f"loss/{self.dataset_key}/{name}", loss, logger=self.logger)
        for key, mean in results["outputs"].items():
            self.writer.add_scalar(f"{key}/{self.dataset_key}", mean.value, logger=self.logger)
