"""The configs that are timed."""

import random
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

_SOURCES = Path(__file__).parent / "project"
CONFIG = "clouds_development.yaml"
BATCH = 8


@dataclass(frozen=True)
class Shape:
    """The defaults are the sizes of the published tutorial."""

    length: int = 1000
    points: int = 128
    kept: int = 64
    width: int = 256
    depth: int = 1
    activation: str = "ReLU"
    epochs: int = 10
    evaluates: bool = True

    @property
    def updates(self) -> int:
        return self.epochs * (self.length // BATCH)


def small_shapes(count: int) -> list[Shape]:
    draw = random.Random(0)
    return [
        Shape(
            length=draw.choice([64, 128, 256, 512, 1000]),
            points=draw.choice([64, 128, 256]),
            kept=draw.choice([16, 32, 64]),
            width=draw.choice([16, 32, 64, 128]) + number,
            depth=draw.randint(1, 3),
            activation=draw.choice(["ReLU", "GELU", "Tanh", "SiLU"]),
        )
        for number in range(count)
    ]


def write_project(folder: Path, shape: Shape) -> Path:
    shutil.copytree(_SOURCES, folder, dirs_exist_ok=True)
    normalizer = "noether.data.preprocessors.normalizers.MeanStdNormalization"
    channels = {"position": 3, "density": 1, "flow": 2}
    schedule = {"kind": "noether.core.schedules.LinearWarmupCosineDecaySchedule", "warmup_percent": 0.05}
    callback = {"kind": "clouds.Error", "dataset_key": "train", "batch_size": 1, "every_n_epochs": 1}
    config = {
        "config_schema_kind": "clouds.Schema",
        "output_path": "outputs",
        "development_batch_size": BATCH,
        "datasets": {
            "train": {
                "kind": "clouds.Clouds",
                "split": "train",
                "length": shape.length,
                "points": shape.points,
                "dataset_normalizers": {
                    key: [{"kind": normalizer, "mean": [0] * size, "std": [1] * size}] for key, size in channels.items()
                },
                "pipeline": {"kind": "clouds.Sampling", "kept": shape.kept},
            }
        },
        "model": {
            "kind": "clouds.Net",
            "width": shape.width,
            "depth": shape.depth,
            "activation": shape.activation,
            "forward_properties": ["features"],
            "optimizer_config": {
                "kind": "torch.optim.AdamW",
                "lr": 1e-3,
                "weight_decay": 0.05,
                "clip_grad_norm": 1.0,
                "schedule_config": {**schedule, "max_value": "${model.optimizer_config.lr}"},
            },
        },
        "trainer": {
            "kind": "clouds.Regression",
            "effective_batch_size": "${development_batch_size}",
            "max_epochs": shape.epochs,
            "forward_properties": "${model.forward_properties}",
            "target_properties": ["flow"],
            "callbacks": [callback] if shape.evaluates else [],
        },
    }
    (folder / CONFIG).write_text(yaml.safe_dump(config, sort_keys=False))
    return folder
