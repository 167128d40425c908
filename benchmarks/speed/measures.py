"""The measures of small projects and of training. Each yields lines of text."""

import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.speed.bench import PYTEST, Bench, faster
from benchmarks.speed.environments import Environment, Usage
from benchmarks.speed.projects import CONFIG, Shape, small_shapes

CONFIGS = 50
_ON_THE_CPU = ("+seed=1", '+devices="0"', "+accelerator=cpu")


def repository(bench: Bench) -> Iterator[str]:
    folders = bench.repository(CONFIGS)
    root = folders[0].parent
    plain, smoke, _ = bench.paired(
        lambda: bench.ours.run(root, *PYTEST).seconds,
        lambda: bench.ours.run(root, *PYTEST, "--noether-train-smoke").seconds,
    )
    peer = sum(map(bench.peer_run, folders))
    yield f"{CONFIGS} configs: {faster(peer, plain, peer / plain, 10)}"
    spread = bench.ours.run(root, *PYTEST, "-n", 2).seconds
    yield f"{CONFIGS} configs with -n 2: {faster(peer, spread, peer / spread, 10)}"
    yield f"smoke stage: {(smoke - plain) / peer:.2f} of a peer run per config (target below 0.5)"


def watch(bench: Bench) -> Iterator[str]:
    folder = bench.project("watch", small_shapes(1)[0])
    with bench.watching(folder / "clouds.py") as save:
        yield f"save to result: {faster(*bench.paired(lambda: bench.peer_run(folder), save), 5)}"


def cold(bench: Bench) -> Iterator[str]:
    folder = bench.project("cold", Shape())
    for label, command, target in (
        ("one config", PYTEST, 1),
        ("noether-development", ("noether-development", CONFIG), 1.5),
    ):
        times = bench.paired(lambda: bench.peer_run(folder), lambda c=command: bench.ours.run(folder, *c).seconds)
        yield f"{label}, cold: {faster(*times, target)}"
    times = bench.paired(
        lambda: bench.peer_run(folder), lambda: bench.ours.run(folder, "python", "-c", "import torch").seconds
    )
    yield f"for scale, the peer's run takes {times[2]:.2f} times as long as `import torch`"


def script(bench: Bench) -> Iterator[str]:
    folder = shutil.copytree(Path(__file__).parents[2] / "configs" / "spirals", bench.scratch / "spirals")
    checked, alone, ratio = bench.paired(
        lambda: bench.ours.run(folder, *PYTEST).seconds,
        lambda: bench.ours.run(folder, "python", "train.py", "--epochs", 4).seconds,
    )
    yield f"a small script's check: {ratio:.2f} times its time (target 2): {checked:.2f} s against {alone:.2f} s"


def _per_update(bench: Bench, side: Environment, shape: Shape, *overrides: str) -> float:
    """From a longer and a shorter run, so that start-up cancels."""
    shorter = replace(shape, epochs=max(1, shape.epochs // 5))
    long, short = (
        side.run(bench.project("train", each), "noether-train", "--hp", CONFIG, *_ON_THE_CPU, *overrides).seconds
        for each in (shape, shorter)
    )
    return (long - short) / (shape.updates - shorter.updates)


def training(bench: Bench) -> Iterator[str]:
    shape, longer = Shape(), Shape(epochs=25)  # ours needs more epochs to outweigh the noise of start-up
    best = min(range(3), key=lambda workers: _per_update(bench, bench.peer, shape, f"+num_workers={workers}"))
    peer, ours, ratio = bench.paired(
        lambda: _per_update(bench, bench.peer, shape, f"+num_workers={best}"),
        lambda: _per_update(bench, bench.ours, longer),
    )
    rates = f"{1 / peer:.0f} updates/s at {best} workers against our {1 / ours:.0f}"
    yield f"training: {ratio:.2f} times as fast (target 2.5): {rates}"


def tutorial(bench: Bench) -> Iterator[str]:
    if bench.tutorial is None:
        yield "training the published tutorial: not run, since it needs --tutorial"
        return
    folder = shutil.copytree(bench.tutorial, bench.scratch / "tutorial", copy_function=shutil.copyfile)
    # The peer's loop needs a split called `train`, and tensors from a callback.
    for file, old, new in (
        (config := folder / "configs/development_config.yaml", "development_dataset", "train"),
        (folder / "development/callbacks.py", "loss.item()", "loss"),
    ):
        file.write_text(file.read_text().replace(old, new))

    def per_epoch(side: Environment, *overrides: str) -> float:
        command = ("noether-train", "--hp", config.relative_to(folder), *_ON_THE_CPU, *overrides)
        short, long = (side.run(folder, *command, f"trainer.max_epochs={epochs}").seconds for epochs in (2, 14))
        return (long - short) / 12

    best = min((f"+num_workers={count}" for count in range(3)), key=lambda workers: per_epoch(bench.peer, workers))
    for ours in ((), ("+num_workers=1",)):
        times = bench.paired(lambda: per_epoch(bench.peer, best), lambda o=ours: per_epoch(bench.ours, *o))
        sides = f"the peer with {best} and ours with {' '.join(ours) or 'its default'}"
        yield f"an epoch of the published tutorial, {sides}: {faster(*times, 2.5)}"


def _bare(bench: Bench, shape: Shape) -> Usage:
    sizes = (shape.width, shape.depth, shape.points, shape.kept, shape.updates)
    return bench.ours.run(bench.project("bare", shape), "python", "bare.py", *sizes)


def bare_loop(bench: Bench) -> Iterator[str]:
    small, large = Shape(epochs=50, evaluates=False), Shape(length=160, width=1024, depth=11, kept=32, evaluates=False)
    for label, shape, target in (("small", small, 0.8), ("10M-parameter", large, 0.95)):
        bare, ours, ratio = bench.paired(
            lambda s=shape: float(_bare(bench, s).output.split()[-1]), lambda s=shape: _per_update(bench, bench.ours, s)
        )
        times = f"{1e3 * bare:.2f} ms against our {1e3 * ours:.2f} ms"
        yield f"{label} model: {ratio:.2f} of a bare loop's speed (target {target}): {times}"


def large_model(bench: Bench) -> Iterator[str]:
    shape = Shape(width=4096, depth=7, activation="GELU")
    training_run = _bare(bench, replace(shape, length=40, epochs=1))
    checks, step = bench.ours.run(bench.project("large", shape), *PYTEST), float(training_run.output.split()[-1])
    yield f"100M parameters: the checks take {checks.seconds / step:.0f} steps' time (target 60) of {step:.2f} s"
    memory = checks.megabytes / training_run.megabytes
    yield f"100M parameters: {memory:.2f} times the memory (target 1.5) of {training_run.megabytes:.0f} MB"


def scaling(bench: Bench) -> Iterator[str]:
    def compare(label: str, small: Path, large: Path) -> str:
        bench.ours.run(small, *PYTEST)
        one, other = (bench.ours.run(folder, *PYTEST) for folder in (small, large))
        return f"{label}: {other.seconds / one.seconds:.2f} times the time, {other.megabytes - one.megabytes:+.0f} MB"

    yield compare("200 configs against 20", bench.repository(20)[0].parent, bench.repository(200)[0].parent)
    usual = bench.project("usual", Shape(length=10**4))
    yield compare("1,000 times the length", usual, bench.project("long", Shape(length=10**7)))
    yield compare("10^6 points, 192 MB a batch", usual, bench.project("dense", Shape(points=10**6, kept=4096)))
