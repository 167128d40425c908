"""Read the `trainer` section of a config whose model is a LightningModule."""

import importlib
import sys
from types import ModuleType
from typing import Any

from noether.adapters.recipe import read_recipe
from noether.config.kinds import kind_key
from noether.errors import ConfigError

IGNORED = ("logger", "devices", "accelerator", "strategy", "num_nodes", "default_root_dir", "plugins", "profiler")
"""Arguments that choose where a run happens and is logged. They are neither imported nor passed on."""
CONTRIBUTED = ("precision", "gradient_clip_val", "gradient_clip_algorithm", "accumulate_grad_batches")
RUN_LENGTH = ("max_epochs", "max_steps", "limit_train_batches")
_PRECISIONS = {"16": "float16", "bf16": "bfloat16"}


def package_of(module_class: type | None) -> ModuleType:
    """Lightning comes under two names, whose classes do not mix."""
    older = sys.modules.get("pytorch_lightning")
    if older and module_class and issubclass(module_class, older.LightningModule):
        return older
    return importlib.import_module("lightning.pytorch")


def adapt_trainer(section: dict[str, Any], model: dict[str, Any], batch_size: int) -> dict[str, Any]:
    if "optimizer_config" in model:
        raise ConfigError(
            "a LightningModule brings its own optimizers", at=("model", "optimizer_config"), hint="Remove this key."
        )
    lightning_trainer = package_of(model["recipe"].product).Trainer
    named = section if kind_key(section) else {"kind": lightning_trainer, **section}
    recipe = read_recipe(named, ("trainer",), ours=IGNORED)
    if not any(base.__name__ == "Trainer" for base in getattr(recipe.target, "__mro__", ())):
        raise ConfigError(
            f"a LightningModule trains on Lightning's own trainer, not on {recipe.name}",
            at=recipe.at,
            hint="Name lightning.Trainer, or leave the section out.",
        )
    precision = str(recipe.kwargs.get("precision")).partition("-")[0]
    return {
        "kind": "noether.adapters.lightning.trainer.LightningTrainer",
        "arguments": recipe.kwargs,
        "precision": _PRECISIONS.get(precision, "float32"),
        "effective_batch_size": batch_size,
        "shrinks_to_fit": True,
        "max_epochs": 1,
    }
