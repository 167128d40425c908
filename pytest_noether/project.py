"""The interface through which checks see a project, whichever framework it is written for."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from noether_base.errors import KeyPath
from pytest_noether.runs import RunLength, RunRecord, ShortRun

MODEL_KEY = ("model", "kind")


class Split(Protocol):
    """A dataset with the way in which its samples become batches. Each part is built on first use."""

    name: str

    @property
    def dataset(self) -> Any:
        """It has a length and indices, or is an `IterableDataset`."""

    @property
    def collate(self) -> Callable[[Sequence[Any]], Any]: ...

    @property
    def loader(self) -> DataLoader[Any] | None:
        """The project's own loader, where it has one."""

    @property
    def workers(self) -> int:
        """How many loader workers the project asks for."""

    @property
    def normalizers(self) -> MutableMapping[str, Any]:
        """The dataset's own table of chains by key. A chain is callable, and has `transforms` and `inverse`."""

    def new_dataset(self) -> Any:
        """Another instance, which nothing has read from."""

    def new_collate(self) -> Callable[[Sequence[Any]], Any]:
        """Another instance, built with the random numbers of the moment."""

    def new_loader(self) -> DataLoader[Any] | None:
        """Another `loader`, with the unread dataset and collate function that its `worker_init_fn` may refer to."""


@dataclass
class BackwardPass:
    """One call of `backward` that a training step made itself."""

    loss: Tensor
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    """What this pass alone gave each parameter."""
    leftovers: set[Tensor] = field(default_factory=set)
    """The parameters that already held a gradient, which this pass added to."""
    stepped: list[Optimizer] = field(default_factory=list)
    """The optimizers that were to step between this pass and the next."""


@dataclass
class Losses:
    """What a training step computed."""

    total_loss: Tensor
    terms: dict[str, Tensor] = field(default_factory=dict)
    """The named losses, each one number."""
    other_outputs: Any = None
    backward_passes: list[BackwardPass] = field(default_factory=list)
    """Empty unless the step optimizes by hand."""

    def values(self) -> dict[str, float]:
        """The named losses, and `total`."""
        return {name: float(loss.detach()) for name, loss in {**self.terms, "total": self.total_loss}.items()}


Batches = Sequence[tuple[Any, int]]
"""Batches on the CPU, each with its number of samples."""


@dataclass
class Evaluation:
    """What one pass of an `Evaluator` gave."""

    per_batch: list[Any] = field(default_factory=list)
    logged: dict[str, float] = field(default_factory=dict)
    logs_more: bool = False
    """It also logged something that is no number, such as a figure."""
    left_training: list[str] = field(default_factory=list)
    """The modules that are in training mode after the last batch, and were not before the first."""
    error: Exception | None = None
    """What the pass raised. On a few samples it may be right to, so each check decides what that means."""
    converted: list[str] = field(default_factory=list)
    """The results that had to be made tensors, since the framework's own loop stops at a Python number there."""


@dataclass(frozen=True)
class Monitor:
    """Something that takes the `min` or the `max` of a logged metric for the best."""

    who: str
    key: str
    direction: str
    remedy: str
    """How to give it the other direction."""


@dataclass(frozen=True)
class MissingMetric:
    """One that is not logged by the time it is read."""

    who: str
    key: str
    is_conditional: bool
    """The code logs it under a condition, which a short run may not meet."""
    hint: str
    evidence: Sequence[str] = ()


class Evaluator(Protocol):
    """One callback of the config, or the validation loop of a module, on one model. It leaves that in eval mode."""

    owner: Any
    """The callback or the module, whose methods are the hooks."""
    base: type
    """The framework's class that `owner` derives from."""
    split: str | None
    """The dataset that it reads, if any."""
    batch_size: int | None
    """Its own, if it has one."""
    interval: float | None
    """The updates between two passes, where its config and the data say."""
    averages_batches: bool
    """Whether the framework averages each key of the results itself, and never joins them for the project's code."""
    is_reseeded: bool
    """Whether the training loop seeds the global generators before each update."""
    has_other_callers: bool
    """Whether the project has callbacks that are handed `owner`, and so may call any of its methods."""

    @property
    def follows_updates(self) -> bool:
        """Whether it has hooks that run during training, beside those of a pass."""

    @property
    def state(self) -> Mapping[str, Any]:
        """The attributes that it keeps beside the model, without what the framework lends it."""

    @property
    def monitors(self) -> Sequence[Monitor]:
        """The callback itself; or for a validation loop, the trainer's callbacks and the schedulers."""

    @property
    def needed_metrics(self) -> Sequence[str]:
        """The keys without which one of those stops the run."""

    def missing_metrics(self, project: "Project", run: ShortRun) -> Sequence[MissingMetric]:
        """Those among them that the project's own loop does not log in time. It trains a new model."""

    def start(self) -> None:
        """Run its hooks for the start of training."""

    def track(self, batch: Any) -> None:
        """Show it the update, on this training batch, at whose end a pass is due. No weight changes."""

    def evaluate(self, batches: Batches) -> Evaluation:
        """One whole pass, with these batches for its dataset. Only the last may be shorter than the first."""

    def process(self, batch: Any, samples: int) -> Any:
        """Its result for one batch on the CPU, outside any pass."""

    def finish(self) -> None:
        """Run its hooks for the end of training."""


@dataclass(frozen=True)
class Schedule:
    """What sets an optimizer's learning rates over the run: one of torch's schedulers, or a function of the update."""

    optimizer: Optimizer
    scheduler: LRScheduler | None = None
    interval: str = "step"
    """The scheduler is stepped once in `frequency` of these: `step` or `epoch`. Or else it is `manual`."""
    frequency: int = 1
    value_at: Callable[[int], float] | None = None
    """The learning rate once so many of `updates` are finished, before each group's `lr_scale`."""
    updates: int = 0
    stated_rate: float | None = None
    """An `lr` in the config, which `value_at` replaces."""


class Trainable(Protocol):
    """A model with its loss and its optimizers, which can be driven one step at a time."""

    module: nn.Module
    """The model as the project wrote it."""
    device: torch.device

    @property
    def trainable(self) -> dict[str, Tensor]:
        """The parameters that require a gradient."""

    @property
    def has_loss(self) -> bool:
        """Whether whatever computes the loss could be built."""

    @property
    def loss_key(self) -> KeyPath:
        """The config key that names the code of the loss."""

    @property
    def loss_owners(self) -> Mapping[str, Any]:
        """The objects beside `module` whose tensors the loss may use, by the names to show."""

    @property
    def constants(self) -> Mapping[str, Tensor]:
        """The loss's own tensors that may be drawn or learnt. A `#` and a number tell equal names apart."""

    @property
    def is_declared_frozen(self) -> bool: ...

    @property
    def needs_gradients(self) -> bool:
        """False if the optimizers work from the values of the loss alone."""

    @property
    def owns_loop_hooks(self) -> bool:
        """Whether code of the project runs between the steps, so that it may switch modes or update a teacher."""

    @property
    def owns_optimizers(self) -> bool:
        """Whether the project's code picks what each optimizer holds, so that the rest is not meant to train."""

    @property
    def optimizes_by_hand(self) -> bool:
        """Whether the training step runs the backward pass and steps the optimizers itself."""

    @property
    def accumulated_batches(self) -> int:
        """Over how many steps the loop around the training step accumulates gradients in `.grad`."""

    @property
    def optimizer_count(self) -> int:
        """How many optimizers the run has. It is known without building them."""

    @property
    def optimizers(self) -> Sequence[Optimizer]: ...

    @property
    def run_length(self) -> RunLength | None:
        """That of the configured run; `None` if the config does not state it, or the data has none."""

    @property
    def updates_per_epoch(self) -> float:
        """Infinite for data without a length."""

    @property
    def schedules(self) -> Sequence[Schedule]:
        """Those that follow no metric."""

    @property
    def has_schedulers(self) -> bool:
        """Whether the project's code has built any for its optimizers, even one that the loop does not know of."""

    def place(self, batch: Any) -> Any:
        """A copy of a batch on the device, so that nothing that the model does to it reaches the caller."""

    def watching_arrivals(self, batch: Any, arrive: Callable[[Any], None]) -> AbstractContextManager[None]:
        """Call `arrive` with a placed batch as it is on the device: at once, or when a step in the block moves it."""

    def received(self, batch: Any, *, is_training: bool) -> Any:
        """What the training or the validation step would be given for a batch, on the CPU. No step runs.

        It raises `NotApplicable` if no code of the project lies between the loader and the step.
        """

    def input_names(self, batch: Any) -> list[str] | None:
        """The parts of a batch that `forward` takes; `None` if only the training step knows how to call the model."""

    def target_names(self, batch: Any) -> list[str] | None:
        """The parts of a batch that the loss is handed as targets; `None` if only a recording can show that."""

    def train(self) -> None:
        """Put the modules in the modes in which the run starts."""

    def evaluating(self) -> AbstractContextManager[None]:
        """Eval mode, and no gradients unless the model has shown that its `forward` or its step needs them."""

    def forward(self, batch: Any) -> Any:
        """The model's output in its present mode, for a batch that is already in place."""

    def predict(self, batch: Any) -> Any:
        """The output in eval mode, free of any graph, for a batch on the CPU."""

    def step(self, batch: Any) -> Losses:
        """The losses of a batch that is already in place. No optimizer steps."""

    def gradients(self, losses: Losses) -> dict[str, Tensor]:
        """The gradient of each parameter that the loss reaches, over all of the step's backward passes."""

    def update(self, batch: Any, samples: int) -> bool:
        """One real update on a batch on the CPU, at the present learning rates. False if the loss is not finite."""

    def apply_initializers(self) -> None:
        """Load the weights that the run starts from, where the project does that only once the optimizers exist."""

    def before_epoch(self) -> None:
        """Run the project's hooks for the start of an epoch, if it has any."""

    def after_step(self, batch: Any) -> None:
        """Run those for the end of a training step."""

    def advance(self) -> None:
        """Let the counters that the project's code can read say that one more update is done."""

    def move_to_end(self) -> None:
        """Let those counters say that the run is nearly over."""

    def evaluator(self, position: int | None) -> Evaluator:
        """A new callback by its position in the config, or for `None` the module's own validation loop."""


class Project(Protocol):
    """What one config describes."""

    @property
    def splits(self) -> Mapping[str, Split]:
        """Those that the config names, and those that `evaluation_loaders` has found."""

    @property
    def declared_inputs(self) -> list[str]:
        """The `forward_properties` of the model, or else of the trainer."""

    @property
    def declared_targets(self) -> list[str]: ...

    @property
    def is_full_precision(self) -> bool:
        """Whether the config asks for no lower precision than float32."""

    @property
    def run_splits(self) -> Sequence[str]:
        """The names of the splits that a run is given."""

    @property
    def batch_size(self) -> int:
        """The samples that the configured run trains on at a time."""

    @property
    def assumes_optimizer(self) -> bool:
        """Whether the config names no optimizer, so that AdamW stands in."""

    @property
    def resumes_exactly(self) -> bool:
        """Whether a short run can be interrupted, and should then end as if it had not been."""

    @property
    def has_samples(self) -> bool:
        """False if only whole batches are known, each of which then is one sample of the training set."""

    def require_stage(self, stage: str) -> None:
        """Raises `NotApplicable` or `Undecided` if running the project's code has shown nothing for a stage."""

    def callback_names(self, position: int) -> set[str]:
        """The `id`, the `name` and the class name of a callback of the config, with its config class's defaults."""

    def evaluation_loaders(self, split: str) -> list[str]:
        """The names of the splits behind a data module's `val` or `test` hook, one for each loader."""

    def training_set_beside(self, name: str) -> str:
        """The training set that was cut together with a split."""

    def trainable(self) -> Trainable:
        """A new model, built with the random numbers of the moment."""

    def run(self, run: ShortRun) -> RunRecord:
        """Its own loop on a new model, shortened and watched."""
