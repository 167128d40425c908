"""What happens when a sample is read again, or in another process."""

import itertools
import multiprocessing
import pickle
from typing import Any

from torch.utils.data import DataLoader

from noether import tree
from noether.adapters.loaders import real_loader
from pytest_noether.findings import NotApplicable, Violation, warn
from pytest_noether.lab import Lab
from pytest_noether.outline import Subject, each_dataset, held_back_only, training_only
from pytest_noether.probes import reads
from pytest_noether.probes.randomness import private_draws, streams_reset_by
from pytest_noether.probes.state import differing, stored
from pytest_noether.probes.values import changed, digest, numeric
from pytest_noether.registry import check

_IN_PLACE = "Copy the stored value before changing it: `x = x - offset`, not `x -= offset`."


@check("dataset", per=each_dataset, gate=True, real_data=True)
def stateless(lab: Lab, subject: Subject) -> None:
    """Reading a sample changes neither the stored data nor a sample that was returned earlier.

    Typical cause: `x -= mean` on a view of the stored array; one buffer reused for every sample.
    Cannot see: changes to files, and changes that a second read does not repeat.
    """
    name, pool, read = subject.dataset, lab.pool(subject.dataset), reads.reader(lab, subject.dataset)
    earlier = lab.read(name, pool.indices[0])
    copy = numeric(tree.clone(earlier))
    data, generators = stored(lab.dataset(name))
    first, second = read(0, 0), read(0, 0)
    data_after, generators_after = stored(lab.dataset(name))
    lab.read(name, pool.indices[-1])
    if spoilt := changed(copy, numeric(earlier)):
        raise Violation(f"a later read changed {spoilt[0]!r} in a sample that was already returned", hint=_IN_PLACE)
    drifting, moved = changed(first, second), differing(data, data_after)
    has_own_stream = bool(differing(generators, generators_after))
    if drifting and (moved := [path for path in moved if not (has_own_stream and isinstance(data[path], str))]):
        raise Violation(
            f"each read of index {pool.indices[0]} gives another {drifting[0]!r}, and changes the data set",
            found=[f"{path} changed" for path in moved],
            hint=_IN_PLACE,
        )


@check("dataset", per=each_dataset, gate=True, real_data=True)
def stable_index(lab: Lab, subject: Subject) -> str:
    """An index means the same sample on every read, apart from augmentation.

    Typical cause: `__getitem__` draws a random row instead of using its argument.
    Cannot see: a random choice among more samples than the pool holds.
    """
    name, pool, read = subject.dataset, lab.pool(subject.dataset), reads.reader(lab, subject.dataset)
    if not reads.is_random(lab, name):
        return "reads repeat exactly"
    rows = list(zip(*pool.digests.values(), strict=True))
    tries = [(position % len(pool), read(position, seed)) for position in range(8) for seed in range(3)]
    found = [(p, tuple(digest(fields[key]) for key in pool.columns if key in fields)) for p, fields in tries]
    strangers = [(p, rows.index(row)) for p, row in found if row != rows[p] and row in rows]
    if len(strangers) > len(tries) / 3 and pool.largest > 1 and len(set(rows)) > len(rows) / 2:
        own, other = strangers[0]
        raise Violation(
            f"reading {pool.describe([own])} again gives the sample of index {pool.indices[other]}",
            hint="An epoch then repeats some samples and misses others. Use the index that is passed in.",
        )
    return "reads are random"


@check("dataset", per=training_only(each_dataset), real_data=True)
def fresh_randomness(lab: Lab, subject: Subject) -> None:
    """Reading does not reset the global random streams, and an augmentation does not draw the same numbers each time.

    Typical cause: `np.random.seed(0)` or a generator with a fixed seed inside `__getitem__`.
    Cannot see: whether numbers seeded by the index make the data or augment it.
    """
    name, pool = subject.dataset, lab.pool(subject.dataset)
    if pool.is_stream or len(pool) < 2:
        raise NotApplicable("it needs two indices to compare")
    first, last = (streams_reset_by(lambda i=index: lab.read(name, i)) for index in pool.indices[:2])  # type: ignore[misc]
    if frozen := [stream for stream in first if first[stream] == last.get(stream)]:
        raise Violation(
            f"every read resets the global {frozen[0]} random stream to the same state",
            hint="Each sample, and whatever draws after it, gets the same numbers in every epoch. Seed once, outside.",
        )
    if first:
        warn(f"reading {name} reseeds the global {next(iter(first))} stream; use a generator of its own")
    draws = []
    for index in pool.indices[:3]:
        with private_draws() as drawn:
            lab.read(name, index)
        draws.append(drawn)
    if draws[0] and all(drawn == draws[0] for drawn in draws):
        summary = f"every sample draws the same random numbers, from {draws[0][0][0]}"
        # With nothing stored, the draws are the data, of which each index takes its part.
        if any(not isinstance(value, str) for value in stored(lab.dataset(name))[0].values()) and len(draws[0]) == 1:
            raise Violation(summary, hint="A generator made from a fixed seed on each read repeats itself.")


@check("dataset", per=held_back_only(each_dataset), real_data=True)
def not_augmented(lab: Lab, subject: Subject) -> None:
    """Evaluation samples are the same on every pass.

    Typical cause: the validation split shares the training split's transforms.
    Cannot see: an augmentation that is rare. Random subsets, crops and freshly generated data only warn.
    """
    found = [reads.augmentation_in(*pair) for _, *pair in reads.redraws(reads.reader(lab, subject.dataset))]
    sure = [summary for summary, is_sure in found if is_sure]
    if len(sure) > len(found) / 2:
        raise Violation(f"in {subject.dataset}, {sure[0]}", hint="Augment the training split only.")
    if found:
        warn(f"in {subject.dataset}, {found[0][0]}, so its metrics vary for a fixed model")


class _Discard:
    def write(self, data: Any) -> None:
        pass


def require_picklable(lab: Lab, name: str, component: Any, what: str) -> str:
    count = reads.workers(lab, name)
    if not count:
        return "no workers are asked for"
    try:
        pickle.dump(component, _Discard())
    except Exception as error:
        raise Violation(
            f"the {what} cannot be sent to its {count} loader workers: {error}",
            hint="Workers are spawned on macOS, Windows and from Python 3.14 on. Replace lambdas and local functions "
            "by module-level ones, and open files inside the worker.",
        ) from None
    return f"it can be sent to {count} workers"


@check("dataset", per=each_dataset, real_data=True)
def picklable(lab: Lab, subject: Subject) -> str:
    """A data set for which loader workers are configured can be sent to them.

    Typical cause: a lambda or an open file among its attributes.
    Cannot see: workers that the config does not ask for.
    """
    dataset = lab.dataset(subject.dataset)
    pipeline, dataset.pipeline = dataset.pipeline, None  # which has a check of its own
    try:
        return require_picklable(lab, subject.dataset, dataset, "data set")
    finally:
        dataset.pipeline = pipeline


@check("dataset", per=each_dataset, real_data=True)
def workers_differ(lab: Lab, subject: Subject) -> str:
    """Loader workers draw different random numbers, and share a stream out instead of repeating it.

    Typical cause: a generator made in the constructor, which every worker copies; `__iter__` ignoring the worker's id.
    Cannot see: workers that the config does not ask for, and systems that cannot fork.
    """
    name, pool, count = subject.dataset, lab.pool(subject.dataset), reads.workers(lab, subject.dataset)
    if not count or (pool.is_stream and count == 1):
        return "no workers are asked for"
    if not pool.is_stream and not changed(*(reads.reader(lab, name)(0, 0) for _ in range(2))):
        return "it has no random stream of its own"
    if "fork" not in multiprocessing.get_all_start_methods():
        raise NotApplicable("trying workers needs fork")
    real = real_loader(lab.dataset(name))
    loader = DataLoader(
        lab.dataset(name) if real is None else real.dataset,
        sampler=None if pool.is_stream else pool.indices[:1] * 8,
        num_workers=2,
        collate_fn=reads.keep,
        worker_init_fn=real and real.worker_init_fn,
        multiprocessing_context="fork",
    )
    samples = [numeric(sample) for (sample,) in itertools.islice(loader, 8)]
    pairs = list(zip(samples[::2], samples[1::2], strict=False))
    if len(pairs) > 1 and not any(changed(*pair) for pair in pairs) and changed(samples[0], samples[2]):
        if pool.is_stream:
            hint = "Share the records out by torch.utils.data.get_worker_info()."
            raise Violation("every loader worker yields the same samples, so each is trained on repeatedly", hint=hint)
        hint = "Each worker copies the data set's generator. Draw from torch's global one, which is seeded per worker."
        raise Violation("two loader workers draw the same random numbers", hint=hint)
    return "two workers gave different samples"
