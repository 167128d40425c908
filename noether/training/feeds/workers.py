"""Serve requests for batches in this process, or in loader workers where those help."""

import logging
import math
import os
import signal
import stat
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice, tee
from pathlib import Path
from time import perf_counter

import torch

from noether.runs.interrupts import SIGNALS
from noether.runs.ranks import local_size
from noether.training.feeds.changes import Changes
from noether.training.feeds.handover import Handover
from noether.training.feeds.reading import BatchReader, Loaded, Request
from noether_base.internals import stop_loader_workers

logger = logging.getLogger("noether.loader")
_TRIAL_BATCHES = 12  # enough for a median that a cold cache does not move
_TRIAL_SECONDS = 2.0  # very slow reading shows sooner
_HANDOVER_SECONDS = 0.003
"""Roughly what it costs to get a batch from a worker."""
_NEGLIGIBLE_SHARE = 0.05  # of the time that a batch takes to use
_WORTHWHILE_SECONDS = 2.0  # of reading that is still to come; less does not pay for starting workers
_MOST_QUICK_CHANGES = 3  # in a row; to start workers so often takes longer than reading
_MAX_WORKERS = 16  # each holds batches in memory


@dataclass
class Loader:
    workers: int | None
    prefetch_factor: int | None = None
    pin_memory: bool = False
    ignore_signals: bool = False
    opened_files: bool = False
    """Whether reading in this process has left files open. Forked workers would share their offsets."""

    def load(
        self, reader: BatchReader, requests: Iterator[Request], expected: int, *, is_one_pass: bool = False
    ) -> Generator[Loaded, None, None]:
        """Answer the requests in order. About `expected` of them will be needed.

        Workers hold copies of the dataset, so they start again when it has been changed, unless they serve one pass.
        """
        workers = self.workers
        # Elsewhere workers are spawned, which asks of the user's code that it can be pickled and imported again.
        if workers is None and sys.platform == "linux":
            workers = yield from self._trial(reader, requests, expected)
        if not workers:
            yield from map(reader.__getitem__, requests)
        elif is_one_pass:
            yield from self._from_workers(reader, requests, workers)
        else:
            yield from self._following_changes(reader, requests, workers)

    def _following_changes(
        self, reader: BatchReader, requests: Iterator[Request], workers: int
    ) -> Generator[Loaded, None, None]:
        files, quick_changes = _files_being_read(), 0
        while True:
            changes, served = Changes(reader.dataset), 0
            asked, requests = tee(requests)  # the second keeps those that have not been answered
            with closing(self._from_workers(reader, asked, workers)) as answers:
                for loaded in answers:
                    next(requests)
                    served += 1
                    yield loaded
                    if changes:
                        break
                else:
                    return
            quick_changes = quick_changes + 1 if served < _TRIAL_BATCHES else 0
            # New workers would repeat the draws of its generator, or share the offset of a file.
            if quick_changes == _MOST_QUICK_CHANGES or changes.has_generator or _files_being_read() - files:
                break
        logger.info("the dataset has been changed, which its workers do not see, so this process reads it")
        yield from map(reader.__getitem__, requests)

    def _from_workers(
        self, reader: BatchReader, requests: Iterator[Request], workers: int
    ) -> Generator[Loaded, None, None]:
        handover = Handover(reader)
        parcels = iter(
            torch.utils.data.DataLoader(
                handover,
                batch_size=None,
                sampler=handover.groups(requests),
                num_workers=workers,
                pin_memory=self.pin_memory,
                worker_init_fn=_ignore_signals if self.ignore_signals else None,
                multiprocessing_context="fork" if sys.platform == "linux" else None,
                generator=torch.Generator(),
                prefetch_factor=self.prefetch_factor,
            )
        )
        try:
            yield from handover.batches(parcels)
        finally:
            stop_loader_workers(parcels)

    def _trial(self, reader: BatchReader, requests: Iterator[Request], expected: int) -> Generator[Loaded, None, int]:
        """Serve the first requests here, and return the number of workers that their timing calls for."""
        reading: list[float] = []
        using: list[float] = []
        files = _open_files()
        for request in islice(requests, _TRIAL_BATCHES):
            loaded = reader[request]
            if not reading:
                self.opened_files |= _open_files() > files
            reading.append(loaded.getitem_time + loaded.collate_time)
            start = perf_counter()
            yield loaded
            using.append(perf_counter() - start)
            if len(reading) > 2 and sum(reading[1:]) > _TRIAL_SECONDS:
                break
        if len(reading) < 3:
            return 0
        read, use = (sorted(times)[len(times) // 2] for times in (reading, using))
        spare_cores = len(os.sched_getaffinity(0)) // local_size() - 1
        is_slow = read >= _HANDOVER_SECONDS + use * _NEGLIGIBLE_SHARE
        is_worthwhile = is_slow and read * (expected - len(reading)) >= _WORTHWHILE_SECONDS
        if not is_worthwhile or spare_cores < 1 or (following := next(requests, None)) is None:
            return 0
        loaded = reader[following._replace(read_twice=True)]
        yield replace(loaded, repeatable=True)  # only a resumed run warns of it
        if self.opened_files or not loaded.repeatable:
            shared = "open files" if self.opened_files else "a random state"
            logger.info("reading is slow, but workers would share %s; set num_workers to use them anyway", shared)
            return 0
        workers = min(math.ceil(read / (use + _HANDOVER_SECONDS)) + 1, spare_cores, _MAX_WORKERS)
        logger.info("a batch takes %.0f ms to read, so loader workers take over (%d)", read * 1000, workers)
        return workers


def _open_files() -> int:
    return sum(1 for _ in Path("/proc/self/fd").glob("*"))


def _files_being_read() -> set[Path]:
    """Only Linux lists them, and only there are workers forked. A link's permissions show how it was opened."""
    found = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # it has just been closed
            if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:
                found.add(link)
    return found


def _ignore_signals(_: int) -> None:
    """A signal to the whole process group must leave the workers alive until the run has saved."""
    for signum in SIGNALS:
        signal.signal(signum, signal.SIG_IGN)
