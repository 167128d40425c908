"""What a run assumes where a config for plain code says nothing."""

import logging

from noether.adapters.model import PlainModelConfig
from noether.assembly.validation import Config
from noether.core.schemas.optimizers import OptimizerConfig

logger = logging.getLogger("noether.run")


def ready_to_train(config: Config) -> Config:
    """The config with an optimizer. Each assumption is logged."""
    if getattr(config.trainer, "is_length_assumed", False):
        logger.warning("the config states no run length, so it is one epoch; set trainer.max_epochs for more")
    model, is_lightning = config.model, hasattr(config.trainer, "arguments")
    if not isinstance(model, PlainModelConfig) or is_lightning or model.is_frozen or model.optimizer_config:
        return config
    logger.warning("the model has no optimizer_config, so it trains with AdamW at the rate 0.001")
    model = model.model_copy(update={"optimizer_config": OptimizerConfig(kind="torch.optim.AdamW", lr=1e-3)})
    return config.model_copy(update={"model": model})
