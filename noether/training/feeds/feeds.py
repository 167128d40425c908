"""Batches for training and for evaluation. Each consumer has a reader of its own."""

from __future__ import annotations

import warnings
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import count, islice, zip_longest
from time import perf_counter
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from noether import tree
from noether.core.utils.seeding import derive_seed, seed_all
from noether.errors import NoetherError, NoetherWarning
from noether.training.feeds.order import shuffled
from noether.training.feeds.reading import BatchReader, Loaded, Request
from noether.training.feeds.streams import TrainingStream, position_of, rewound
from noether.training.feeds.workers import Loader

if TYPE_CHECKING:
    from noether.training.trainers.base import BaseTrainer


class TrainingFeed:
    """This rank's micro-batches, an update's worth at a time."""

    def __init__(self, feeds: Feeds, windows: Generator[list[Loaded], None, None]) -> None:
        self._feeds, self._windows = feeds, windows
        self.getitem_time = self.collate_time = 0.0

    def next_window(self) -> list[tuple[Any, int]]:
        """Batches on the device with their numbers of samples; none at the end of a pass over data without a length."""
        window = []
        self.getitem_time = self.collate_time = 0.0
        for loaded in next(self._windows):
            self.getitem_time += loaded.getitem_time
            self.collate_time += loaded.collate_time
            window.append((self._feeds.on_device(loaded.batch), loaded.samples))
            if not loaded.repeatable:
                warnings.warn(
                    "the resumed run is not exact: the training data has a random state of its own. Draw from the "
                    "global generators of torch, NumPy or random, or seed a generator with the sample's index.",
                    NoetherWarning,
                    stacklevel=1,
                )
        return window

    def close(self) -> None:
        self._windows.close()


class Feeds:
    def __init__(self, trainer: BaseTrainer, shuffle: bool = True) -> None:
        self._trainer, self._shuffle = trainer, shuffle
        self._datasets = trainer.data_container.datasets
        self._on_cpu = trainer.device.type == "cpu"
        self.skipped = 0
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

    def training(self) -> TrainingFeed:
        trainer = self._trainer
        share, size = trainer.ranks.share(trainer.update_counter.effective_batch_size), trainer.micro_batch_size
        parts = [slice(start, min(start + size, share.stop)) for start in share[::size]]
        return TrainingFeed(self, self._windows(parts) if self._stream is None else self._streamed(self._stream, parts))

    def evaluation(self, key: str, batch_size: int) -> Generator[tuple[Any, int], None, None]:
        """This rank's batches of one pass in order, with their sizes. The ranks take turns, and none is padded."""
        dataset, ranks, seed = self._datasets[key], self._trainer.ranks, self._seed("evaluation", key)
        empty = NoetherError(f"the data set {key!r} is empty, so there is nothing to evaluate", at=("datasets", key))
        if isinstance(dataset, IterableDataset):
            with rewound(dataset, self._starts.get(key)):
                seed_all(seed)
                stream = iter(dataset)
                for number in count():
                    seed_all(derive_seed(seed, number))
                    if not (samples := list(islice(stream, batch_size))):
                        if number == 0:
                            raise empty
                        return
                    if number % ranks.size == ranks.rank:
                        yield self.on_device(dataset.pipeline(samples)), len(samples)  # type: ignore[attr-defined]
        everything = range(len(dataset))
        if not everything:
            raise empty
        starts = everything[::batch_size][ranks.rank :: ranks.size]
        requests = (Request(start, everything[start : start + batch_size]) for start in starts)
        with closing(
            self._loader().load(BatchReader(dataset, seed, per_sample=False), requests, len(starts))
        ) as batches:
            for loaded in batches:
                yield self.on_device(loaded.batch), loaded.samples

    def gather_results(self, per_batch: list[Any]) -> list[Any]:
        """Every rank's results of `evaluation`, in the order of the data."""
        ranks = self._trainer.ranks
        if ranks.size == 1:
            return per_batch
        absent = object()
        turns = zip_longest(*ranks.gather([tree.move(result, "cpu") for result in per_batch]), fillvalue=absent)
        return [self.on_device(result) for turn in turns for result in turn if result is not absent]

    def on_device(self, batch: Any) -> Any:
        device = self._trainer.device
        return batch if self._on_cpu else tree.move(batch, device, non_blocking=device.type == "cuda")

    def state_dict(self) -> dict[str, Any]:
        return {"skipped": self.skipped, "stream": self._stream and self._stream.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.skipped = state["skipped"]
        if self._stream is not None and state["stream"] is not None:
            self._stream.load_state_dict(state["stream"], self.position)

    def _seed(self, *purpose: str) -> int:
        return derive_seed(self._trainer.options.seed, "data", *purpose)

    def _loader(self) -> Loader:
        trainer, options = self._trainer, self._trainer.options
        prefetch_factor = trainer.config.dataloader_prefetch_factor
        return Loader(options.num_workers, prefetch_factor, trainer.device.type == "cuda", options.handle_signals)

    def _windows(self, parts: list[slice]) -> Generator[list[Loaded], None, None]:
        counter = self._trainer.update_counter
        reader = BatchReader(self._datasets["train"], self._seed("train"), per_sample=True)
        expected = ((counter.total_updates or 0) - counter.update) * len(parts)
        with closing(self._loader().load(reader, self._requests(parts), expected)) as batches:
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

    def _streamed(self, stream: TrainingStream, parts: list[slice]) -> Generator[list[Loaded], None, None]:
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
