"""Batches for training and for evaluation. Each consumer has a reader of its own."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from functools import cached_property
from itertools import islice
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from noether.runs.interrupts import EvaluationAbandoned
from noether.training.feeds.order import shuffled
from noether.training.feeds.reading import BatchReader, Loaded, Request
from noether.training.feeds.streams import TrainingStream, position_of, rewound
from noether.training.feeds.workers import Loader
from noether_base import tree
from noether_base.errors import NoetherError, NoetherWarning
from noether_base.seeding import derive_seed, seed_all

if TYPE_CHECKING:
    from noether.training.trainers import BaseTrainer


Windows = Generator[list[Loaded], None, None]


class Feeds:
    def __init__(self, trainer: "BaseTrainer", shuffle: bool = True) -> None:
        self._trainer, self._shuffle = trainer, shuffle
        self._datasets = trainer.data_container.datasets
        self._on_cpu = trainer.device.type == "cpu"
        self.skipped = 0
        self.abandoned_at: int | None = None
        self._starts: dict[str, Any] = {}
        self._stream: TrainingStream | None = None

    @property
    def position(self) -> int:
        """How many updates' worth of training samples have been used."""
        return self._trainer.update_counter.update + self.skipped

    def remember_starts(self) -> None:
        """Note where each stream begins, before anything has read it."""
        streams = {key: dataset for key, dataset in self._datasets.items() if isinstance(dataset, IterableDataset)}
        self._starts = self._starts or {key: position_of(dataset) for key, dataset in streams.items()}
        if "train" in streams and self._stream is None:
            size = self._trainer.update_counter.effective_batch_size
            self._stream = TrainingStream(streams["train"], size, self._seed("train"))

    def training(self) -> Windows:
        """This rank's micro-batches, an update's worth at a time; none when a pass over data without a length ends."""
        trainer = self._trainer
        share, size = trainer.ranks.share(trainer.update_counter.effective_batch_size), trainer.micro_batch_size
        parts = [slice(start, min(start + size, share.stop)) for start in share[::size]]
        return self._windows(parts) if self._stream is None else self._streamed(self._stream, parts)

    def for_update(self, loaded: Loaded) -> tuple[Any, int]:
        """A micro-batch on the device, with its number of samples."""
        if not loaded.repeatable:
            warnings.warn(
                "the resumed run is not exact: the training data has a random state of its own. Draw from the "
                "global generators of torch, NumPy or random, or seed a generator with the sample's index.",
                NoetherWarning,
                stacklevel=1,
            )
        return self.on_device(loaded.batch), loaded.samples

    def evaluation(self, key: str, batch_size: int) -> Generator[tuple[Any, int], None, None]:
        """This rank's batches of one pass in order, with their sizes. The ranks take turns, and none is padded."""
        is_stream = isinstance(self._datasets[key], IterableDataset)
        read = self._streamed_pass if is_stream else self._indexed_pass
        ranks, seed = self._trainer.ranks, self._seed("evaluation", key)
        with closing(read(key, batch_size, seed)) as batches:
            for turn, (batch, samples) in enumerate(batches):
                self._trainer.signals.raise_if_overdue()
                # A callback that draws noise gets the same, whichever process read the batch.
                seed_all(derive_seed(seed, "use", turn * ranks.size + ranks.rank))
                yield self.on_device(batch), samples

    def gather_results(self, evaluate: Callable[[], list[Any]]) -> list[Any]:
        """What `evaluate` returns for each batch of `evaluation`, from all ranks and in the order of the data."""
        ranks = self._trainer.ranks
        if ranks.size == 1:
            return evaluate()
        own = None
        with suppress(EvaluationAbandoned):
            own = [tree.move(result, "cpu") for result in evaluate()]
        complete = [results for results in ranks.gather(own) if results is not None]
        if len(complete) < ranks.size:
            raise EvaluationAbandoned
        batches = sum(map(len, complete))
        return [self.on_device(complete[number % ranks.size][number // ranks.size]) for number in range(batches)]

    def on_device(self, batch: Any) -> Any:
        device = self._trainer.device
        return batch if self._on_cpu else tree.move(batch, device, non_blocking=device.type == "cuda")

    def state_dict(self) -> dict[str, Any]:
        return {
            "skipped": self.skipped,
            "abandoned_at": self.abandoned_at,
            "stream": self._stream and self._stream.state_dict(self.position),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = state["skipped"]
        if self._stream is not None and state["stream"] is not None:
            self._stream.load_state_dict(state["stream"], self.position)

    def _seed(self, *purpose: str) -> int:
        return derive_seed(self._trainer.options.seed, "data", *purpose)

    @cached_property
    def _loader(self) -> Loader:
        trainer, options = self._trainer, self._trainer.options
        prefetch_factor = trainer.config.dataloader_prefetch_factor
        return Loader(options.num_workers, prefetch_factor, trainer.device.type == "cuda", options.handle_signals)

    def _windows(self, parts: list[slice]) -> Windows:
        counter = self._trainer.update_counter
        reader = BatchReader(self._datasets["train"], self._seed("train"), per_sample=True)
        expected = ((counter.total_updates or 0) - counter.update) * len(parts)
        with closing(self._loader.load(reader, self._requests(parts), expected)) as batches:
            while True:
                yield [next(batches) for _ in parts]

    def _requests(self, parts: list[slice]) -> Iterator[Request]:
        """Without an end, since a skipped update needs another batch."""
        size, length = self._trainer.update_counter.effective_batch_size, len(self._datasets["train"])
        position, seed = self.position, self._seed("order")
        read_twice = self._trainer.options.resume_from is not None
        while True:
            epoch, done = divmod(position, length // size)
            start = done * size
            order = shuffled(length, derive_seed(seed, epoch), start) if self._shuffle else iter(range(start, length))
            for _ in range(done, length // size):
                indices = list(islice(order, size))
                for part in parts:
                    yield Request(position * size + part.start, indices[part], read_twice)
                    read_twice = False
                position += 1

    def _streamed(self, stream: TrainingStream, parts: list[slice]) -> Windows:
        pipeline, seed = self._datasets["train"].pipeline, self._seed("collate")
        while True:
            start = perf_counter()
            samples = stream.take(self.position)
            reading, window = (perf_counter() - start) / len(parts), []
            for part in parts if samples else ():
                start = perf_counter()
                seed_all(derive_seed(seed, self.position, part.start))
                window.append(Loaded(pipeline(samples[part]), part.stop - part.start, reading, perf_counter() - start))
            yield window

    def _indexed_pass(self, key: str, batch_size: int, seed: int) -> Generator[tuple[Any, int], None, None]:
        dataset, ranks = self._datasets[key], self._trainer.ranks
        everything = range(len(dataset))
        if not everything:
            raise _empty(key)
        starts = everything[::batch_size][ranks.rank :: ranks.size]
        requests = (Request(start, everything[start : start + batch_size]) for start in starts)
        reader = BatchReader(dataset, seed, per_sample=False)
        with closing(self._loader.load(reader, requests, len(starts), is_one_pass=True)) as batches:
            yield from ((loaded.batch, loaded.samples) for loaded in batches)

    def _streamed_pass(self, key: str, batch_size: int, seed: int) -> Generator[tuple[Any, int], None, None]:
        dataset, ranks = self._datasets[key], self._trainer.ranks
        with rewound(dataset, self._starts.get(key)):
            seed_all(seed)
            stream, number = iter(dataset), 0
            while samples := list(islice(stream, batch_size)):
                if number % ranks.size == ranks.rank:
                    yield dataset.pipeline(samples), len(samples)
                number += 1
                seed_all(derive_seed(seed, number))
        if number == 0:
            raise _empty(key)


def _empty(key: str) -> NoetherError:
    return NoetherError(f"the dataset {key!r} is empty, so there is nothing to evaluate", at=("datasets", key))
