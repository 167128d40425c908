"""Two environments with the same Python and the same torch: the published framework in one, and ours in the other."""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

PEER, FIRST_RELEASE = "emmiai-noether==2026.4.0", "c792f5f"
_LIBRARIES = ("torchvision", "transformers", "peft", "lightning", "pytest-xdist", "hypothesis")
"""The first release needs the last."""
_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Usage:
    seconds: float
    megabytes: float
    output: str


@dataclass(frozen=True)
class Environment:
    folder: Path
    source: Path = _ROOT
    """Where pytest-noether is imported from, if it is installed there."""

    def command(self, program: str, *arguments: object) -> list[str]:
        return [str(self.folder / "bin" / program), *map(str, arguments)]

    def run(self, cwd: Path, program: str, *arguments: object) -> Usage:
        """Wall time and peak memory of a command, which must succeed."""
        with tempfile.TemporaryFile("w+") as log:
            variables = os.environ | ({} if self.source == _ROOT else {"PYTHONPATH": str(self.source)})
            start = time.perf_counter()
            process = subprocess.Popen(
                self.command(program, *arguments), cwd=cwd, env=variables, stdout=log, stderr=log
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
            log.seek(0)
            output = log.read()
        if process.returncode:
            raise SystemExit(f"{program} {arguments} failed in {cwd}:\n{output[-3000:]}")
        return Usage(seconds, usage.ru_maxrss / 1024, output)


def uv(*arguments: object) -> None:
    subprocess.run([sys.executable, "-m", "uv", "--quiet", "--system-certs", *map(str, arguments)], check=True)


def with_peer(name: str, python: str, *options: str) -> Environment:
    """The checkout's environment of this name, with the published framework in it. It is built on first use."""
    environment = Environment(_ROOT / name)
    if not (environment.folder / "bin/noether-init").exists():
        uv("venv", "--clear", "--python", python, environment.folder)
        uv("pip", "install", *options, "--python", environment.folder, PEER)
    return environment


def prepare(python: str) -> tuple[Environment, Environment]:
    """The peer's environment and ours, built on first use. Ours follows the checkout."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # both sides keep their bytecode, as Python does by default
    peer, ours = with_peer(".venv-peer", python, "--compile-bytecode"), Environment(_ROOT / ".venv-bench")
    script = "import importlib.metadata as m; print(*(f'{n}=={m.version(n)}' for n in ('torch', 'numpy')))"
    pins = peer.run(_ROOT, "python", "-c", script).output.split()
    uv("venv", "--allow-existing", "--python", python, ours.folder)
    wanted = (*pins, *_LIBRARIES, "--editable", f"{_ROOT}[watch,report]")
    uv("pip", "install", "--compile-bytecode", "--python", ours.folder, *wanted)
    return peer, ours


def first_release(ours: Environment, folder: Path) -> Environment:
    """The same libraries, under the source of that commit."""
    archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "noether", "pytest_noether"], cwd=_ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder, filter="data")
    return Environment(ours.folder, folder)
