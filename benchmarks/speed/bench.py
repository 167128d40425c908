"""What every measure is given."""

import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from benchmarks.speed.environments import Environment
from benchmarks.speed.projects import CONFIG, Shape, small_shapes, write_project

PYTEST = ("pytest", "-q", "-p", "no:cacheprovider")
_SUMMARY = re.compile(r"\d+ passed.* in [\d.]+s")


@dataclass(frozen=True)
class Bench:
    peer: Environment
    ours: Environment
    scratch: Path
    repeats: int
    tutorial: Path | None

    def project(self, name: str, shape: Shape) -> Path:
        return write_project(self.scratch / name, shape)

    def repository(self, count: int) -> list[Path]:
        return [self.project(f"{count}/c{number}", shape) for number, shape in enumerate(small_shapes(count))]

    def peer_run(self, folder: Path) -> float:
        return self.peer.run(folder, "noether-development", "--hp", CONFIG).seconds

    @contextmanager
    def watching(self, source: Path, *arguments: str) -> Iterator[Callable[[], float]]:
        """A function that saves a file under `--noether-watch`, and returns the seconds until the result."""
        command = self.ours.command(*PYTEST, "--noether-watch", *arguments)
        with subprocess.Popen(command, cwd=source.parent, stdout=subprocess.PIPE, text=True) as process:
            results = filter(_SUMMARY.search, process.stdout or ())

            def save() -> float:
                time.sleep(1)
                start = time.perf_counter()
                with source.open("a") as file:
                    file.write("# saved\n")
                next(results)
                return time.perf_counter() - start

            try:
                next(results)
                save()  # by then the project's libraries are warm
                yield save
            finally:
                process.send_signal(signal.SIGINT)

    def paired(self, one: Callable[[], float], other: Callable[[], float]) -> tuple[float, float, float]:
        """The median of each and of their ratio, over runs that take turns, after one of each to fill the caches."""
        pairs = [(one(), other()) for _ in range(self.repeats + 1)][1:]
        return median(a for a, _ in pairs), median(b for _, b in pairs), median(a / b for a, b in pairs)


def faster(peer: float, ours: float, ratio: float, target: float) -> str:
    return f"{ratio:.2f} times as fast (target {target:g}): {peer:.2f} s against our {ours:.2f} s"
