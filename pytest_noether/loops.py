"""The events of a training loop, as plain data. They hold no tensor, and are the same for every framework."""

import bisect
import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal

Site = tuple[str, ...]
"""The lines of the user's code that were running, as `file:line`, the innermost first."""


@dataclass(eq=False)
class Loader:
    """A `DataLoader`, or several that one line has built over the same samples."""

    site: Site
    length: int | None
    """Its batches as the project built it."""
    samples: int | None
    dataset_length: int | None
    samples_key: Hashable
    """It is the same for loaders over the same samples."""
    shuffles: bool
    has_set_epoch: bool
    cut_to: int | None = None
    """The batches that the project was told of and given, if they are fewer."""
    measured_at: int | None = None
    """When the project first asked for its length."""
    has_smaller_batches: bool = False
    views: list["Loader"] = field(default_factory=list)
    """The loaders that train, and whose very dataset it reads, or a part of that."""

    @property
    def given_length(self) -> int | None:
        return self.cut_to or self.length

    @property
    def is_shortened(self) -> bool:
        return self.cut_to is not None or self.has_smaller_batches


@dataclass(eq=False)
class Epoch:
    """One pass over a loader, which may have been left early."""

    loader: Loader
    site: Site
    time: int
    name: str
    """That of the project's outermost variable for the loader."""
    batches: int = 0
    indices: list[Hashable] = field(default_factory=list)
    """The first that it drew."""
    is_finished: bool = False
    """Whether the loader was asked for more than it has."""

    @property
    def is_whole(self) -> bool:
        return self.is_finished or self.batches == self.loader.given_length


@dataclass(eq=False)
class Model:
    name: str
    kind: str
    """The name of its class."""
    shapes: tuple[tuple[int, ...], ...]
    initial_weights: int
    """A checksum, from before its first call."""
    is_as_drawn: bool
    """Whether it started from random values, and not from loaded ones."""


@dataclass(frozen=True)
class Score:
    """A comparison of a batch's predictions with its targets."""

    name: str
    line: str
    mean: float
    count: int
    """How many values that is the mean of."""
    is_averaged: bool = False
    """Whether the project was given that mean, and not the sum or the values."""

    @property
    def is_accuracy(self) -> bool:
        return self.name == "accuracy"


@dataclass(eq=False)
class Forward:
    """An outermost call of a module that has parameters."""

    model: Model
    site: Site
    time: int
    updates_before: int
    printed_before: int
    """The length of the process's output."""
    trains_before: int
    """How often the project had called `train()`."""
    epoch: Epoch | None
    """The pass that its input came from."""
    batch: int | None
    """The position in that."""
    sources: list["Forward"]
    """The calls whose outputs it was given."""
    inputs: int
    rows: list[int]
    """Checksums of its whole input, and of those samples in it that are measurements."""
    work: int
    """Its parameters times the rows of its input."""
    is_training: bool
    has_grad: bool
    weights: int | None
    """A checksum, taken for the first call after each update that does not need gradients."""
    layers: dict[str, bool] = field(default_factory=dict)
    """For dropout and batch norm, whether each ran in training mode."""
    scores: list[Score] = field(default_factory=list)
    crossed: str = ""
    """The line that compares each of its outputs with every sample's target, by broadcasting a column against a row."""
    halved: str = ""
    """The line that compares its outputs with 0.5, though some are negative."""
    is_rescaled: bool = False
    """Its output was multiplied or divided before any score, as to undo a normalisation."""
    is_read: bool = False
    """Its output left torch, as for a metric."""
    feeds_training: bool = False
    """A backward pass reached it, or its output went into a value that has a gradient."""
    update: "Update | None" = None
    """The first that changed its weights by a gradient of this call."""


@dataclass(eq=False)
class Backward:
    site: Site
    time: int
    loss: float | None
    forwards: list[Forward] = field(default_factory=list)
    stale: list[Forward] = field(default_factory=list)
    """Those whose weights have been updated since."""
    updates: list["Update"] = field(default_factory=list)
    zeros: list["Weight"] = field(default_factory=list)
    """The weights that it reached, and left with a gradient of exactly zero."""
    is_read: bool = False
    """The project's code, a closure's optimizer or a `GradScaler` made its own use of the gradients."""
    is_in_closure: bool = False
    is_cleared: bool = False


@dataclass(eq=False)
class Weight:
    """A tensor that a backward pass reached, or that an optimizer holds."""

    name: str
    is_parameter: bool
    is_as_drawn: bool
    shape: tuple[int, ...] | None
    optimizers: list["Stepper"] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    """Those that left it a gradient other than zero."""
    times_cleared: int = 0
    has_moved: bool = False


@dataclass(eq=False)
class Stepper:
    """An optimizer."""

    kind: str
    site: Site
    time: int
    settings: str
    weights: list[Weight] = field(default_factory=list)
    has_state: bool = False
    stray_rates: dict[str, float] = field(default_factory=dict)
    """Numbers that are named as its learning rate, and stand where torch does not look for that."""


@dataclass(eq=False)
class Update:
    """An optimizer's step, or a change that the project made by hand to weights that no optimizer holds."""

    optimizer: Stepper | None
    site: Site
    time: int
    backwards: list[Backward]
    """Those that its gradients came from."""
    reused: list[Weight]
    """The weights whose gradient holds a part that their last update has already applied."""
    learning_rate: float = 0.0
    random_state: tuple[int, ...] = ()
    """Checksums of the global streams of torch and NumPy."""
    drew: bool = False
    """Whether torch's global stream was drawn from since the last update."""
    graphs: int = 0
    """Of how many earlier updates the autograd graph is still alive."""
    weights: int = 0
    """A checksum from before it."""

    @property
    def forwards(self) -> list[Forward]:
        return [each for backward in self.backwards for each in backward.forwards if each.update is self]


@dataclass(frozen=True)
class Clip:
    site: Site
    limit: float
    has_gradients: bool
    """Whether any of its parameters had one that no update had applied yet."""
    scale: float
    """By which a `GradScaler` still had them multiplied."""


@dataclass(eq=False)
class Scheduler:
    kind: str
    site: Site
    time: int
    optimizer: Stepper
    mode: Literal["min", "max"] | None
    """That of one which follows a metric."""
    steps: list["SchedulerStep"] = field(default_factory=list)
    course: list[float] = field(default_factory=list)
    """Its highest learning rate at the start and after each step, and then after further steps that the run lacked."""
    total_steps: int | None = None
    """That it was told it would make."""


@dataclass(frozen=True)
class SchedulerStep:
    site: Site
    time: int
    told: float | None


@dataclass(eq=False)
class Save:
    """A call of `torch.save`, or of `state_dict` for a copy in memory."""

    site: Site
    time: int
    path: str | None
    compared: dict[str, float]
    """The variables in the comparisons that led to it."""
    is_alias: bool = False
    """Its tensors share the model's memory, and were still held, and neither copied nor saved, at the next update."""


@dataclass(frozen=True)
class Choice:
    """An `if` that keeps the weights when one number is below another, as it stands when training goes on."""

    line: str
    sides: tuple[float, float]


@dataclass(eq=False)
class Load:
    site: Site
    time: int
    model: str
    given: list[str]
    unexpected: list[str]
    missing: list[str]
    is_own_memory: bool
    """It was given the model's own tensors, which have been updated since `state_dict` returned them."""
    fate: Literal["used", "initialized again", "dropped"] | None = None


@dataclass(frozen=True)
class Spoiled:
    """What a script did up to its next backward pass, when it made an evaluation with random weights."""

    first: Forward
    """The real run's call at the same moment."""
    is_whole: bool
    """Or else only the first batch of each loader met them."""
    output: bytes
    saves: list[Save]
    steps: list[SchedulerStep]
    scores: list[Score]


@dataclass(eq=False)
class LoopRecord:
    """Each list is in the order of `time`, which counts events."""

    loaders: list[Loader] = field(default_factory=list)
    epochs: list[Epoch] = field(default_factory=list)
    forwards: list[Forward] = field(default_factory=list)
    backwards: list[Backward] = field(default_factory=list)
    updates: list[Update] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    optimizers: list[Stepper] = field(default_factory=list)
    clips: list[Clip] = field(default_factory=list)
    schedulers: list[Scheduler] = field(default_factory=list)
    saves: list[Save] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)
    second_names: list[str] = field(default_factory=list)
    """After each evaluation, the line that has named the very model which goes on training as the best."""
    seed_sites: list[Site] = field(default_factory=list)
    """The calls of `torch.manual_seed`."""
    lines_outside_training: set[str] = field(default_factory=set)
    """Those that were running when `eval()` was called, or when work without gradients began."""
    output: bytes = b""
    """What a script printed."""
    is_complete: bool = False
    """Whether the loop ran for as long as the project said."""
    may_evaluate_later: bool = False
    """Whether it was stopped, and has yet to come to a loader, or to code that looks like an evaluation."""
    spoiled: list[Spoiled] = field(default_factory=list)
    unspoiled: str | None = None
    """Why the evaluations could not be spoiled, though on the CPU they would have been."""
    other_ranks: list["RankRecord"] = field(default_factory=list)

    @property
    def is_shortened(self) -> bool:
        return any(loader.is_shortened for loader in self.loaders)

    @property
    def has_seen_all(self) -> bool:
        """Whether every training sample has been read."""
        return not self.is_shortened and (self.is_complete or any(each.is_whole for each in self.training_epochs))

    def position_of(self, forward: Forward) -> int:
        return bisect.bisect_left(self.forwards, forward.time, key=lambda each: each.time)

    @property
    def trained(self) -> list[Forward]:
        return [each for each in self.forwards if each.update is not None]

    @property
    def training_epochs(self) -> list[Epoch]:
        """Those from whose batches a backward pass followed."""
        reached = {each.epoch for backward in self.backwards if backward.updates for each in backward.forwards}
        reached = reached or {each.epoch for backward in self.backwards for each in backward.forwards}
        return [epoch for epoch in self.epochs if epoch in reached]

    @property
    def training_loaders(self) -> set[Loader]:
        return {epoch.loader for epoch in self.training_epochs}

    def is_per_update(self, scheduler: Scheduler) -> bool:
        """Whether it is stepped after most updates."""
        return 2 * len(scheduler.steps) > len(self.updates_under(scheduler))

    def updates_of(self, optimizer: Stepper | None) -> list[Update]:
        return [update for update in self.updates if update.optimizer is optimizer]

    def updates_under(self, scheduler: Scheduler) -> list[Update]:
        """Those of its optimizer, from when it is built until a later one takes over."""
        later = (each for each in self.schedulers if each.optimizer is scheduler.optimizer and each.steps)
        last = scheduler.steps[-1].time if scheduler.steps else scheduler.time
        end = next((each.time for each in later if each.time > last), math.inf)
        return [each for each in self.updates_of(scheduler.optimizer) if scheduler.time < each.time < end]


@dataclass(frozen=True)
class RankUpdate:
    """What is compared between the processes of a distributed run."""

    inputs: list[int]
    rows: list[int]
    weights: int

    @classmethod
    def of(cls, update: Update) -> "RankUpdate":
        forwards = update.forwards
        return cls([each.inputs for each in forwards], [row for each in forwards for row in each.rows], update.weights)


RankRecord = list[RankUpdate]


@dataclass(frozen=True)
class ScriptRun:
    record: LoopRecord
    stopped: str | None
    """Why it was not left to finish."""
    doubt: str | None
    """How it had to be run otherwise than was asked, and why."""
