"""Every feature through every interface, on one task in two sizes. The unit is its script's run of a few updates."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from unittest.mock import patch

from benchmarks.speed.bench import PYTEST, Bench

_UPDATES = 32
_LENGTH_KEYS = {
    "script": None,
    "components": "trainer.max_updates",
    "lightning": "trainer.max_steps",
    "transformers": "trainer.args.max_steps",
}


def _commands(kind: str) -> dict[str, tuple[object, ...]]:
    """In this order, since those after the recording hold the code to its contract."""
    check = (*PYTEST, config := f"{kind}.yaml")
    commands: dict[str, tuple[object, ...]] = {"check": check, "report": (*check, "--noether-report=report.html")}
    if key := _LENGTH_KEYS[kind]:
        commands["smoke"] = (*check, "--noether-train-smoke")
        commands["noether-development"] = ("noether-development", config)
        commands["noether-train"] = ("noether-train", config, f"{key}={_UPDATES}")
    if kind == "components":
        commands |= {"noether.train": ("python", "api.py", _UPDATES), "noether_lab": (*PYTEST, "by_hand.py")}
    return commands | {"record": (*check, "--noether-record"), "with the contract": check}


def _of_size(bench: Bench, size: str) -> Iterator[str]:
    folder = shutil.copytree(Path(__file__).parent / "topics", bench.scratch / f"topics_{size}")

    def seconds(command: tuple[object, ...]) -> float:
        return median(bench.ours.run(folder, *command).seconds for _ in range(bench.repeats))

    bench.ours.run(folder, *PYTEST, "script.yaml")  # fills the caches
    unit = seconds(("python", "script.py", 1, _UPDATES))
    yield f"{size}: the script's {_UPDATES} updates and one evaluation take {unit:.1f} s"
    for kind in _LENGTH_KEYS:
        with bench.watching(folder / "parts.py", f"{kind}.yaml") as save:
            times = {"watch": median(save() for _ in range(bench.repeats))}
        times |= {feature: seconds(command) for feature, command in _commands(kind).items()}
        yield f"{size}, {kind}: " + ", ".join(f"{feature} {each / unit:.1f}" for feature, each in times.items())


def interfaces(bench: Bench) -> Iterator[str]:
    for size in ("small", "large"):
        with patch.dict(os.environ, TOPICS_SIZE=size):
            yield from _of_size(bench, size)
