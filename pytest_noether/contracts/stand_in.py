"""A config's components over generated data. The user's datasets and pipelines are never built."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from noether_base.data_errors import NoSuchSplitError
from noether_base.seeding import derive_seed
from pytest_noether.adapters.splits import BuiltSplit, Data
from pytest_noether.builds import Builds
from pytest_noether.contracts.generation import Generator
from pytest_noether.contracts.schema import BatchRecipe, DatasetContract, Recorded, shapes_in
from pytest_noether.engine.findings import NotApplicable

_STREAM_LENGTH = 1024
"""The length in place of a stream, which has none recorded: as many samples as a pool holds."""


class NeedsRealData(NotApplicable, AttributeError):
    """The code asks for something that only the real data can give. `getattr` with a default still works."""


class StandInDataset:
    """Its normalizers are the real ones, since models and callbacks use them to get back to physical units."""

    def __init__(self, real: BuiltSplit, generator: Generator, length: int) -> None:
        self._real, self._generator, self._length = cache(real.normalizing_part), generator, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, idx: int) -> Any:
        return self._generator.sample(range(self._length)[idx])

    def __getattr__(self, name: str) -> Any:
        if name in ("normalizers", "denormalize", "fetch_statistics"):
            try:
                if (part := self._real()) is not None:
                    return getattr(part, name)
            except OSError as error:
                raise NeedsRealData(f"reads the statistics in {error.filename}") from None
        raise NeedsRealData(f"reads {name!r} of the real dataset")


class StandInPipeline:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator

    def __call__(self, samples: Sequence[Any]) -> Any:
        return self._generator.collate(samples)

    def __getattr__(self, name: str) -> Any:
        raise NeedsRealData(f"reads {name!r} of the real pipeline")


def stand_in_data(real: Data, read: Callable[[], Recorded | None], builds: Builds, has_loaders: bool) -> Data:
    """Generated splits in place of the real ones. The contract is read on first use: its own check reports damage."""

    def recording(name: str) -> tuple[DatasetContract, BatchRecipe]:
        recorded = read()
        recipe = recorded.stand_in.get(name) if recorded else None
        if recipe is None and has_loaders and name != real.roles.training:
            raise NoSuchSplitError(f"the data module had no {name}_dataloader when its contract was recorded")
        if recorded is None or recipe is None or recipe.unavailable:
            reason = recipe.unavailable if recipe else "its batches are not recorded"
            raise NeedsRealData(f"has no stand-in for {name}: {reason}")
        return recorded.dataset(name), recipe

    def generator(name: str) -> Generator:
        contract, recipe = recording(name)
        return Generator(shapes_in(contract.batch), recipe, derive_seed(builds.seed, "stand-in", name))

    def split(name: str) -> BuiltSplit:
        def dataset() -> StandInDataset:
            return StandInDataset(real.splits[name], generator(name), recording(name)[0].length or _STREAM_LENGTH)

        return BuiltSplit(name, builds, dataset, lambda: StandInPipeline(generator(name)))

    return Data({name: split(name) for name in real.named}, real.roles)


def real_data_behind(error: BaseException) -> str | None:
    """What the code wanted of the real data, if that is why it failed. Lightning has an empty data module here."""
    if isinstance(error, AttributeError) and type(error.obj).__name__ == "LightningDataModule":
        return f"reads {error.name!r} of the real data module"
    return next((str(each) for each in (error.__cause__, error.__context__) if isinstance(each, NeedsRealData)), None)
