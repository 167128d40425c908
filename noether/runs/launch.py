"""From a config to a trained model."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, chdir, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from noether.adapters.model import PlainModelConfig
from noether.adapters.trainer import PlainTrainerConfig
from noether.adapters.transformers import TransformersResult, read_trainer, train_with_transformers
from noether.assembly.builder import Assembly
from noether.assembly.validation import Config, validate
from noether.core.callbacks import EmaCallback
from noether.core.models import ModelBase
from noether.core.schemas.schema import ConfigSchema
from noether.runs.code import CodeArchive
from noether.runs.logs import run_log
from noether.runs.paths import PathProvider, claim_folder, record, resume_source
from noether.runs.ranks import Ranks, process_group, select_device
from noether.runs.trackers import tracker_for
from noether.training.trainers.base import BaseTrainer, RunOptions
from noether_base.config.document import Document
from noether_base.config.folders import working_folder
from noether_base.config.loading import from_mapping, load
from noether_base.config.scope import ImportScope
from noether_base.diagnosis import blame
from noether_base.errors import NoetherError, NoetherWarning
from noether_base.progress import UpdateCounter
from noether_base.redaction import redacting
from noether_base.schemas.plain import assumed_optimizer
from noether_base.schemas.run import RunSettings
from noether_base.seeding import seed_all
from noether_base.transformers.settings import has_transformers_trainer

logger = logging.getLogger("noether.run")


@dataclass(frozen=True)
class TrainingResult:
    model: ModelBase
    trainer: BaseTrainer
    run_folder: Path | None

    @property
    def counter(self) -> UpdateCounter:
        return self.trainer.update_counter

    @property
    def metrics(self) -> dict[str, dict[int, float]]:
        """Every logged scalar, by key and update."""
        return self.trainer.log_writer.history

    def averaged_weights(self, factor: float | None = None) -> dict[str, Any]:
        """A state dict with the moving average of the weights, by default that of the first factor."""
        averagers = [callback for callback in self.trainer.callbacks if isinstance(callback, EmaCallback)]
        if not averagers:
            raise NoetherError(
                "the run kept no averaged weights",
                hint="Add noether.core.callbacks.EmaCallback to the trainer's callbacks.",
            )
        return next((one for one in averagers if factor in one.target_factors), averagers[0]).averaged_weights(factor)


def train(
    config: Mapping[str, Any] | str | Path | Document, overrides: Sequence[str] = ()
) -> TrainingResult | TransformersResult:
    """Train what a config describes. Files are written only if it sets `output_path`."""
    if isinstance(config, Document):
        document = config.with_overrides(overrides) if overrides else config
    else:
        document = from_mapping(config, overrides) if isinstance(config, Mapping) else load(config, overrides)
    with ExitStack() as stack:
        if document.path is not None:
            stack.enter_context(ImportScope(document.path.absolute().parent, [Path.cwd()]))
        return launch(document)


@redacting()
def launch(document: Document, command: list[str] | None = None) -> TrainingResult | TransformersResult:
    """With `command`, the words that started it, the run owns the process: its terminal, signals and threads."""
    own_loop = read_trainer(document) if has_transformers_trainer(document.values) else None
    config: RunSettings = own_loop.config if own_loop else validate(document)
    device = select_device(config, command)
    source = resume_source(config)
    with ExitStack() as stack:
        ranks = stack.enter_context(process_group(device))
        paths = _shared_folder(config, ranks) if command or "output_path" in document.values else None
        tracker = code = None
        if ranks.rank == 0:
            log_file = paths.logfile_path if paths else None
            stack.enter_context(run_log(log_file, terminal=bool(command), debug=config.debug))
            _warn_of_unused_sections(config)
            if paths is not None:
                logger.info("writing to %s", paths.run_output_path)
                record(paths, document, source)
                if config.store_code_in_output:
                    project = document.path.parent if document.path else Path.cwd()
                    code = stack.enter_context(CodeArchive(paths.run_output_path / "code.tar.gz", project))
            if tracker := tracker_for(config.tracker, paths):
                stack.enter_context(closing(tracker))

        seed_all(config.seed)
        stack.enter_context(chdir(working_folder(document)))
        if own_loop is not None:
            return train_with_transformers(own_loop, paths, source)
        assert isinstance(config, ConfigSchema)
        assembly = Assembly(_ready_to_train(config))
        with blame(("datamodule" if "datamodule" in document.values else "datasets",)):
            _ = assembly.data_container
        with blame(("trainer",)):
            trainer = assembly.trainer(device, paths, tracker)
        with blame(("model",)):
            model = assembly.model(trainer)
            assembly.shape_lazy_layers(model, trainer)
        if code:
            code.add_imported_modules()
        trainer.checkpoint_writer.model_config = document.public_values.get("model")
        trainer.options = RunOptions(
            seed=config.seed,
            num_workers=config.num_workers,
            progress=bool(command),
            resume_from=source,
            save_latest_every_n_minutes=config.save_latest_every_n_minutes,
            after_saving=code.add_imported_modules if code else None,
            handle_signals=paths is not None,
            tune_threads=bool(command),
        )
        logger.info("training %s (%s parameters) on %s", model.name, f"{model.param_count:,}", device)
        trainer.train(model)
        # Lightning counts no samples.
        logger.info("finished at %s", str(trainer.update_counter.cur_iteration).removesuffix("_S0"))
    return TrainingResult(model, trainer, paths.run_output_path if paths else None)


def _shared_folder(config: RunSettings, ranks: Ranks) -> PathProvider:
    paths = ranks.gather(claim_folder(config) if ranks.rank == 0 else None)[0]
    assert paths is not None
    return paths


def _warn_of_unused_sections(config: RunSettings) -> None:
    reasons = {"hydra": "output_path decides where a run goes", "slurm": "start the run from your own job script"}
    for key, reason in reasons.items():
        if getattr(config, key):
            warnings.warn(f"the section {key!r} is not used: {reason}", NoetherWarning, stacklevel=1)


def _ready_to_train(config: Config) -> Config:
    """The config with an optimizer. Each assumption is logged."""
    logger.info("datasets: %s", config.split_roles.describe())
    model, trainer = config.model, config.trainer
    if isinstance(trainer, PlainTrainerConfig) and trainer.is_length_assumed:
        logger.warning("the config states no run length, so it is one epoch; set trainer.max_epochs for more")
    brings_optimizers = isinstance(trainer, PlainTrainerConfig) and trainer.lightning
    if not isinstance(model, PlainModelConfig) or brings_optimizers or model.is_frozen or model.optimizer_config:
        return config
    logger.warning("the model has no optimizer_config, so it trains with AdamW at the learning rate 0.001")
    model = model.model_copy(update={"optimizer_config": assumed_optimizer()})
    return config.model_copy(update={"model": model})
