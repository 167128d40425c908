"""What a check is given: one config's project, samples and batches of its data, and its model."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import IterableDataset

from noether_base import tree
from noether_base.building.components import Components
from noether_base.building.plain import new_module, read_model
from noether_base.config.document import Document
from noether_base.containment import depth
from noether_base.diagnosis import blame
from noether_base.errors import ConfigError, KeyPath, NoetherError
from noether_base.seeding import derive_seed, seeded
from pytest_noether.adapters.composed import ConfiguredProject, project_of
from pytest_noether.builds import Builds, with_own_time_limit
from pytest_noether.contracts import recorded
from pytest_noether.contracts.schema import Declared, Recorded, validated
from pytest_noether.contracts.stand_in import real_data_behind, stand_in_data
from pytest_noether.devices import half_precision
from pytest_noether.devices.exactness import compute_exactly
from pytest_noether.devices.redirecting import holds_gpu_tensors
from pytest_noether.devices.switch import using
from pytest_noether.engine import side_files
from pytest_noether.engine.findings import Undecided, probing
from pytest_noether.engine.outline import Outline
from pytest_noether.engine.plan import Plan, Test
from pytest_noether.engine.requirements import Requirements
from pytest_noether.engine.settings import Settings
from pytest_noether.engine.verdicts import Verdict
from pytest_noether.loops import ScriptRun
from pytest_noether.project import Project, Split, Trainable
from pytest_noether.recording import paging
from pytest_noether.recording.samples import Pool, read_pool
from pytest_noether.shared_model import SharedModel

T = TypeVar("T")
_HEAVY = 2e9
"""The `cost` above which checks try fewer cases: four billion floating-point operations in a forward pass."""
_HEAVY_BATCH = 2**24
"""Numbers in one field. Above them a batch is costly to copy, whatever the model."""
_WORTH_THREADS = 5e6
"""Parameters. A smaller model loses more to handing work to threads than it gains."""
_DATA_KEYS = ("datasets", "datamodule", "training_set", "num_workers", "seed")


class Lab:
    def __init__(self, document: Document, settings: Settings, plan: Plan | None = None, script: Any = None) -> None:
        """`script` is the project that a config's script has built."""
        self.document, self.settings = document, settings
        self.device: torch.device = torch.device(settings.device) if script is None else script.device
        self.plan = plan or Plan(Outline(document.values, path=document.path, settings=settings), [])
        self.outline = self.plan.outline
        self.seed, self._script = document.values.get("seed", 0), script
        self.training_set = self.outline.training_set
        self.builds = Builds(self.seed, self.device, self._components)
        self.sandbox = self.builds.sandbox
        self.reductions = depth.applied() or depth.Reductions(settings.memory)
        """A script's, and a variant's, are those that hold already."""
        self.draft: dict[str, Any] = {}
        """What the checks have gathered for a new recorded contract."""
        self.results: dict[Test, Verdict] = {}
        """Those of the other tests, for one that concludes."""
        self._data_owner, self._variants = self, list[Lab]()
        self._kernels = contextlib.ExitStack()
        self._figures: dict[str, Any] = {}
        self._handed_out: list[Trainable] = []
        self._weight_versions: dict[Hashable, int] = {}

    def _components(self) -> Components:
        return Components(self.dataset, lambda: new_module(read_model(self.document.values.get("model"))["recipe"]))

    @cached_property
    def batch_size(self) -> int:
        if self.outline.has_datamodule and not self.project.has_samples:
            return 1
        size: int = (
            self._script.batch_size if self._script is not None else self.document.values["development_batch_size"]
        )
        return size

    @property
    def script(self) -> ScriptRun | None:
        """The run of a config's script. It raises why that has left nothing to check."""
        return None if self._script is None else self.builds.once("script", lambda: self._script.script)

    def write_side_file(self, path: Path, text: str) -> bool:
        """Whether the file changed. A script's process has pytest's write it."""
        return bool(getattr(self._script, "__dict__", {}).get("write_side_file", side_files.write)(path, text))

    def once(self, key: Hashable, build: Callable[[], T], *, per_weights: bool = False) -> T:
        """What `build` returns or raises, from its first call. It gets a random stream of its own, named by the key.

        With `per_weights`, it is built again once a change of the weights in place has spent its graph.
        """
        shared = self._shared if "shared model" in self.builds else None
        if per_weights and shared and self._weight_versions.get(key) != shared.initial.version:
            self.builds.forget(key)
        if key in self.builds:
            return self.builds.once(key, build)
        # Shared work must not see what the check that happens to ask for it first has done to the model.
        with shared.restored() if shared and shared.is_in_use else contextlib.nullcontext():
            built = self.builds.once(key, build)
        if per_weights:
            self._weight_versions[key] = self._shared.initial.version
        return built

    def variant(self, document: Document, settings: Settings | None = None) -> "Lab":
        """The lab of a changed config. It shares the data and its samples, unless the change touches them."""
        self._variants.append(other := Lab(document, settings or self.settings, script=self._script))
        keys = (*_DATA_KEYS, "model", "trainer") if self.outline.has_transformers_trainer else _DATA_KEYS
        has_same_data = all(document.values.get(key) == self.document.values.get(key) for key in keys)
        is_elsewhere = other.device != self.device and holds_gpu_tensors(self.pool().samples[:1])
        if has_same_data and other.settings.samples == self.settings.samples and not is_elsewhere:
            other._data_owner = self._data_owner
        return other

    @property
    def project(self) -> Project:
        if self._script is None:
            return self._project
        if isinstance(reason := vars(self._script).get("reason"), ConfigError):
            raise reason
        return self._script  # type: ignore[no-any-return]

    @property
    def _project(self) -> ConfiguredProject:
        def open_project() -> ConfiguredProject:
            project = project_of(self.document, self.device, self.builds)
            if self._data_owner is not self:
                project.data = self._data_owner._project.data
            elif self.stands_in:
                project.data = stand_in_data(project.data, lambda: self.stored, self.builds, self.outline.has_loaders)
            return project

        return self.builds.once("config", open_project)

    @property
    def declared(self) -> Declared:
        section = self.document.values.get("contract")
        if section is None:  # spares most configs the building of its validator
            return Declared.model_construct()
        return self.once("declared", lambda: validated(Declared, section, ("contract",)))

    @property
    def recorded(self) -> Recorded | None:
        """The contract that the code is held to: the one beside the config, unless it is about to be replaced."""
        return None if self.is_recording else self.stored

    @cached_property
    def stored(self) -> Recorded | None:
        path = self.outline.recorded_path
        if path is None or not self.outline.is_recorded:
            return None
        return self.once("recorded", lambda: recorded.read(path))

    @property
    def is_recording(self) -> bool:
        return self.outline.is_to_be_recorded

    @cached_property
    def stands_in(self) -> bool:
        """Whether the data is generated from the recorded contract."""
        return self.settings.stand_in and self.requirements.allows_stand_in

    def standing_in(self, contract: Recorded) -> "Lab":
        """This config over data that is generated from a contract."""
        self._variants.append(other := Lab(self.document, self.settings))
        other.stands_in, other.stored = True, contract
        return other

    def split(self, name: str | None = None) -> Split:
        """The training split is the default, and also answers to `train`."""
        splits = self.project.splits
        if name == "test" and self.outline.has_datamodule:
            self.evaluation_loaders(name)  # which adds them to the splits
        return splits[self.outline.roles.find(name or self.training_set, splits)]

    def evaluation_loaders(self, split: str) -> list[str]:
        return self.once(("loaders", split), lambda: self.project.evaluation_loaders(split))

    def dataset(self, name: str) -> Any:
        return self.split(name).dataset

    def dataset_key(self, name: str, *keys: str) -> KeyPath:
        """Where a dataset, or a key of it, is written."""
        return self.outline.dataset_key(name, *keys)

    def read(self, name: str, index: int) -> Any:
        dataset = self.dataset(name)
        with blame(self.dataset_key(name, "kind"), f"reading index {index} of {name}"):
            return dataset[index]

    def head(self, name: str, count: int) -> list[Any]:
        """The first samples of any dataset, which is the only way to read a stream."""
        dataset = self.dataset(name)
        if not isinstance(dataset, IterableDataset):
            return [self.read(name, index) for index in range(min(count, len(dataset)))]
        with blame(self.dataset_key(name, "kind"), f"iterating over {name}"):
            return [tree.clone(sample) for sample in itertools.islice(dataset, count)]

    def pool(self, name: str | None = None) -> Pool:
        """The samples that all checks share. They must not be changed."""
        name, owner = self.split(name).name, self._data_owner
        at, wanted = owner.outline.dataset_key(name, "kind"), owner.settings.samples
        read = partial(read_pool, owner.split(name), at, owner.seed, owner.batch_size, wanted)
        return owner.builds.once(("pool", name), partial(with_own_time_limit, read))

    def batch(self, name: str | None = None, size: int | None = None, number: int = 0) -> Any:
        """The `number`-th batch of a pool, on the CPU, and the same every time. The training set is the default."""
        size = size or self.batch_size_of(name)
        return self.batch_of(name, range(number * size, (number + 1) * size))

    def batch_size_of(self, name: str | None) -> int:
        """It is one for a split whose samples are whole batches, or are evaluated one by one."""
        split = self.split(name)
        with contextlib.suppress(Undecided, NoetherError):  # the checks of the loader say why there is none
            if split.name != self.training_set and getattr(split.loader, "batch_size", None) == 1:
                return 1
        return self.batch_size if getattr(split, "has_samples", True) else 1

    def batch_of(self, name: str | None, positions: Sequence[int], draw: int = 0) -> Any:
        """The batch of these positions in a pool, which wrap around. Another `draw` has other random numbers."""
        pool = self.pool(name)
        with seeded(derive_seed(self.seed, "collate", tuple(positions), draw)), pool.batching(positions):
            return self.collate(pool.name, [pool.samples[position % len(pool.samples)] for position in positions])

    def collate(self, name: str, samples: Sequence[Any]) -> Any:
        """A batch on the CPU. The samples are left alone, whatever the pipeline does."""
        collate = self.split(name).collate
        with self.collating(name, len(samples)):
            batch = collate([tree.clone(sample) for sample in paging.scanning(samples)])
        return tree.move(batch, "cpu") if self.device.type != "cpu" and holds_gpu_tensors(batch) else batch

    @contextlib.contextmanager
    def collating(self, name: str, size: int) -> Iterator[None]:
        """A block that collates so many samples. If the run makes no such batch, an exception is no evidence."""
        unreal = probing(f"a batch of {size}, which the run never makes")
        with (
            contextlib.nullcontext() if self.makes_batch(name, size) else unreal,
            blame(self.dataset_key(name, "pipeline", "kind")),
        ):
            yield

    def makes_batch(self, name: str, size: int) -> bool:
        """Whether the run can make a batch of this many samples of a split."""
        if size == self.batch_size_of(name):
            return True
        if (loader := self.split(name).loader) is None:  # then training drops the short batch at the end of an epoch
            full, drops_last = self.batch_size, self.split(name).name == self.training_set
        elif loader.batch_size is None:  # a batch sampler of its own
            return True
        else:
            full, drops_last = loader.batch_size, loader.drop_last
        if size >= full or drops_last:
            return bool(size == full)
        pool = self.pool(name)
        # Each worker ends a stream on its own.
        return pool.is_stream or pool.length is None or bool(size == pool.length % full)

    def model(self) -> Any:
        """A new instance of the model that the config names, on the device and in training mode."""
        self._handed_out.append(self.fresh_model())
        return self._handed_out[-1].module

    def loss(self, model: torch.nn.Module, batch: Any) -> torch.Tensor:
        """The total loss of a model that `model()` gave."""
        trainable = next((each for each in self._handed_out if each.module is model), None)
        if trainable is None:
            raise ValueError("loss() takes a model that this lab's model() returned")
        with self.sandbox.containing():
            return trainable.step(trainable.place(batch)).total_loss

    def fresh_model(self, variant: int = 0) -> Trainable:
        """A new build, for a property of building. Each variant has its own initial weights, the same every time."""
        model = self.builds.attempt(("model", variant), partial(with_own_time_limit, self.project.trainable))
        self.reductions.adopt(model.module)
        large = {p.dtype for p in _shaped(model) if p.is_cpu and p.numel() >= half_precision.WORTHWHILE}
        if large and (any(map(half_precision.is_slow, large)) or not self.project.is_full_precision):
            self._kernels.enter_context(half_precision.multiplying_in_float32())
        if self.device.type == "cuda":  # the model's own code may have switched TF32 on
            compute_exactly()
        if parameter_count(model) < _WORTH_THREADS and self.pool().largest < _WORTH_THREADS / 100:
            torch.set_num_threads(1)
        return model

    @property
    def _shared(self) -> SharedModel:
        data = self._data_owner.builds
        return self.builds.once("shared model", lambda: SharedModel(self.fresh_model(), data.values()))

    def shared_model(self) -> Trainable:
        """The one build that checks share, for reading. It is put back after each check."""
        return self._shared.model

    def require_full_depth(self) -> None:
        """For a check of numbers that depend on all layers."""
        self.shared_model()
        if self.reductions.depths:
            raise Undecided("needs all layers of the model, which --noether-memory may allow")

    @contextlib.contextmanager
    def restored(self, *, perturb_zeros: bool = True, keeps_graph: bool = False) -> Iterator[Trainable]:
        """That same model as it was built, for a block that may train or change it.

        Pass `keeps_graph` if an autograd graph that the block makes is used after it.
        """
        with using(self.device), self._shared.restored(perturb_zeros=perturb_zeros, keeps_graph=keeps_graph) as model:
            yield model

    def initial_values(self, tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """Those that `restored` gives these tensors of the model, without another copy. They must not be changed."""
        saved = self._shared.initial.values
        return {name: saved[each] if each in saved else each.detach().clone() for name, each in tensors.items()}

    def put_back(self) -> None:
        """Undo what a check has done to the shared model."""
        paging.release()
        paging.trim_heap()
        if "shared model" in self.builds:
            self._shared.initial.restore(quickly=True)  # outside `restored`, a check steps no optimizer
        for variant in self._variants:
            variant.put_back()

    @property
    def cost(self) -> int:
        """The work of a forward pass, as parameters times the rows of a batch. Unlike timings, sizes repeat."""

        def rows(tensor: torch.Tensor) -> int:
            return tensor.numel() // (max(tensor.shape[-1], 1) if tensor.is_floating_point() and tensor.ndim else 1)

        def estimate() -> int:
            return max(parameter_count(self.shared_model()), 1) * max(
                [64, *map(rows, tree.tensors(self.batch()).values())]
            )

        return self.builds.once("cost", estimate)

    @property
    def is_heavy(self) -> bool:
        return self.cost > _HEAVY or self.pool().largest * self.batch_size > _HEAVY_BATCH

    def effort(self, usual: int, heavy: int) -> int:
        return heavy if self.is_heavy else usual

    @cached_property
    def requirements(self) -> Requirements:
        return Requirements(self.document, self.settings, is_recorded=self.outline.is_recorded)

    def unmet_requirement_behind(self, error: BaseException) -> str | None:
        try:
            return (real_data_behind(error) if self.stands_in else None) or self.requirements.explains(error)
        except ConfigError:
            return None

    def figure(self, name: str, make: Callable[[], Any]) -> None:
        """Offer numbers to the HTML report. `make` runs only if there is one, and returns built-in types."""
        if self.settings.report:
            self._figures[name] = make()

    def take_figures(self) -> dict[str, Any]:
        figures, self._figures = self._figures, {}
        return figures

    def start_over(self) -> None:
        """Let go of all that was built, since what was built without raising may hold an error too."""
        with self.sandbox.containing():  # a finalizer may write
            self._handed_out.clear()
            self.results = {}
            while self._variants:
                self._variants.pop().close()
            self.builds.clear()

    def close(self) -> None:
        """Let go of what was built, and remove what its code wrote."""
        self.start_over()
        self.builds.close()
        self._kernels.close()


def _shaped(model: Trainable) -> list[torch.nn.Parameter]:
    return [p for p in model.module.parameters() if not torch.nn.parameter.is_lazy(p)]


def parameter_count(model: Trainable) -> int:
    return sum(p.numel() for p in _shaped(model))
