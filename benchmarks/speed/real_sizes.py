"""The measures of models and samples of real size."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml

from benchmarks.speed.bench import PYTEST, Bench, faster
from benchmarks.speed.environments import Usage, first_release

_BATCH = 32


def _folder(bench: Bench) -> Path:
    return shutil.copytree(Path(__file__).parent / "sized", bench.scratch / "sized", dirs_exist_ok=True)


def _check(bench: Bench, datasets: dict[str, Any], model: dict[str, Any], *options: str) -> Usage:
    config = {
        "development_batch_size": _BATCH,
        "datasets": datasets,
        "model": model | {"optimizer_config": {"kind": "torch.optim.AdamW", "lr": 1e-3}},
        "trainer": {"loss": "torch.nn.CrossEntropyLoss"},
    }
    ((folder := _folder(bench)) / "config.yaml").write_text(yaml.safe_dump(config))
    return bench.ours.run(folder, *PYTEST, "config.yaml", *options)


def pretrained(bench: Bench) -> Iterator[str]:
    folder, first = _folder(bench), first_release(bench.ours, bench.scratch / "first")
    for label, *arguments in (
        ("ResNet-18 at 224 x 224", "resnet.yaml"),
        ("DistilBERT with the smoke run", "distilbert.yaml", "--noether-train-smoke"),
        ("SmolLM2-135M with LoRA", "smollm.yaml"),
    ):
        sides = (lambda s=side, a=arguments: s.run(folder, *PYTEST, *a).seconds for side in (first, bench.ours))
        yield f"{label}, against the first release: {faster(*bench.paired(*sides), 3)}"


def busy(bench: Bench) -> Iterator[str]:
    def seconds() -> float:
        return bench.ours.run(folder, *PYTEST, "distilbert.yaml").seconds

    folder = _folder(bench)
    seconds()
    alone = seconds()
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
        try:
            beside = seconds()
            with patch.dict(os.environ, GOMP_SPINCOUNT="300000"):  # OpenMP's own default
                spinning = seconds()
        finally:
            neighbour.kill()
    yield f"DistilBERT beside a busy process: {beside / alone:.1f} times as long; spinning, {spinning / alone:.1f}"


def large_samples(bench: Bench) -> Iterator[str]:
    def check(shape: list[int], counts: list[int]) -> Usage:
        datasets = {
            f"val{seed}" if seed else "train": {"kind": "tasks.Noise", "count": count, "shape": shape, "seed": 9 * seed}
            for seed, count in enumerate(counts)
        }
        return _check(
            bench, datasets, {"kind": "tasks.small_convolution", "axes": len(shape) - 1, "channels": shape[0]}
        )

    tiny = check([3, 16, 16], [64, 64]).megabytes
    for splits in (2, 11):
        usage = check([3, 224, 224], [2000, *[500] * (splits - 1)])
        above = f"{usage.megabytes - tiny:.0f} MB above a tiny config (target 600)"
        yield f"224 x 224 images in {splits} splits: {above}, in {usage.seconds:.0f} s"
    usage, batch = check([1, 128, 128, 128], [200, 50]), _BATCH * 4 * 128**3 / 2**20
    above = f"{(usage.megabytes - tiny) / batch:.1f} batches of {batch:.0f} MB above a tiny config (target a few)"
    yield f"volumes of 128^3: {above}, in {usage.seconds:.0f} s"


def keys(bench: Bench) -> Iterator[str]:
    def seconds(columns: int) -> float:
        datasets = {"train": {"kind": "tasks.table", "count": 256, "columns": columns}}
        model = {"kind": "tasks.Tabular", "in_features": columns, "out_features": 2}
        output = _check(bench, datasets, model, "--durations=0", "-p", "no:randomly").output
        return float(re.findall(r"([\d.]+)s call .*pipeline::intact", output)[0])

    *_, ratio = bench.paired(lambda: seconds(500), lambda: seconds(100))
    yield f"five times the keys: {ratio:.1f} times as long in pipeline::intact (target 5)"


def reduced_depth(bench: Bench) -> Iterator[str]:
    bench.ours.run(folder := _folder(bench), "python", "checkpoint.py", "checkpoint")
    whole = "--noether-set=model.kind=tasks.pretrained"
    for label, *options in (("with LoRA",), ("that all train", whole)):
        usage = bench.ours.run(folder, *PYTEST, "llama.yaml", "--noether-memory=16GB", *options)
        yield f"7B parameters {label}: {usage.seconds:.0f} s (target 120), {usage.megabytes / 1024:.1f} GB (target 8)"
    shutil.rmtree(folder / "checkpoint")
