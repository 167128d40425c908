"""Small datasets for the checks of the data stages, and a run of all those checks at once."""

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset

from noether.core.schemas.dataset import DatasetBaseConfig, PipelineConfig
from noether.data import Dataset, with_normalizers
from noether.data.pipeline import MultiStagePipeline
from noether.data.pipeline.batch_processors import MomentNormalizationBatchProcessor
from noether.data.pipeline.sample_processors import MomentNormalizationSampleProcessor, PointSamplingSampleProcessor
from tests.checks import harness

HERE = __name__
DATA_STAGES = ("config", "dataset", "normalizer", "pipeline")
MEAN, STD = [4.0, -2.0, 10.0], [2.0, 0.5, 3.0]
HELD_BACK = 10**6


def verdicts(config, stages=DATA_STAGES, **settings):
    return harness.verdicts(config, *stages, **settings)


def only_failure(test_id, config, **settings):
    return harness.only_failure(test_id, config, *DATA_STAGES, **settings)


def accepted(config, **settings):
    return "\n".join(harness.nothing_fails(config, *DATA_STAGES, **settings).warnings)


def fine(test_id, config, **settings):
    """The warnings, as one text, of a config in which this test looks and no check of the data stages fails."""
    return "\n".join(harness.verdicts(config, *DATA_STAGES, **settings).passed(test_id).warnings)


def noise(index, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(index))


def row(index):
    return noise(index, 6), index % 2


def picture(index):
    return noise(index, 3, 8, 8)


def cloud(index):
    points = noise(index, 32, 3)
    return {"x": points, "y": points[:, :2].tanh()}


def tokens(index):
    return torch.randint(2, 30, (3 + index % 5,), generator=torch.Generator().manual_seed(index))


def pad(rows, value=0, side="right"):
    return pad_sequence(list(rows), batch_first=True, padding_value=value, padding_side=side)


def maybe_flipped(image, axis=-1):
    return image.flip(axis) if torch.rand(()) < 0.5 else image


def jittered(value):
    return value + 0.05 * torch.randn_like(value)


class Table:
    def __init__(self, read, size=24, start=0, data=None):
        self.read, self.size, self.start, self.data = read, size, start, data

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(self.start + index) if self.data is None else self.read(self.data, index)


class Stream(IterableDataset):
    def __init__(self, start):
        self.start = start

    def __iter__(self):
        return iter(self.start())


class Loaders:
    def __init__(self, dataset, **options):
        self.dataset, self.options = dataset, options

    def prepare_data(self):
        pass

    def setup(self, stage):
        pass

    def train_dataloader(self):
        return DataLoader(self.dataset, batch_size=8, **self.options)


def table(read, size=24, start=0, data=None, **keys):
    """`read(index)`, or `read(data, index)` for a dataset that stores something."""
    return {"kind": Table, "args": {"read": read, "size": size, "start": start, "data": data}, **keys}


def held_back(read, size=16, **keys):
    return table(read, size, HELD_BACK, **keys)


def stream(start, **keys):
    return {"kind": Stream, "args": {"start": start}, **keys}


def config(train, val=None, **keys):
    return {"datasets": {"train": train, **({"val": val} if val else {})}, **keys}


def collated(read, collate, size=24, **keys):
    return config(table(read, size, pipeline={"kind": collate}), **keys)


class Pointwise(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)


def learner(inputs, outputs, loss=torch.nn.functional.mse_loss):
    return {
        "model": {"kind": Pointwise, "in_features": inputs, "out_features": outputs},
        "trainer": {"loss": {"kind": loss}},
    }


class CloudsConfig(DatasetBaseConfig):
    size: int = 48
    start: int = 0


class Clouds(Dataset):
    """Raw `x` has the statistics MEAN and STD."""

    def __init__(self, dataset_config: CloudsConfig):
        super().__init__(dataset_config=dataset_config)

    def __len__(self):
        return self.config.size

    def raw(self, idx):
        return cloud(self.config.start + idx)["x"] * torch.tensor(STD) + torch.tensor(MEAN)

    @with_normalizers
    def getitem_x(self, idx):
        return self.raw(idx)

    def getitem_y(self, idx):
        return cloud(self.config.start + idx)["y"]


class StepsConfig(PipelineConfig):
    samplers: tuple[list[str], ...] = ()
    seed: int | None = None
    jitter: bool = False
    mean: list[float] | None = None
    std: list[float] | None = None
    in_batch: bool = False


class Steps(MultiStagePipeline):
    def __init__(self, config: StepsConfig):
        steps = [PointSamplingSampleProcessor(items, 16, config.seed) for items in config.samplers]
        steps += [lambda sample: {**sample, "x": jittered(sample["x"])}] * config.jitter
        last = []
        if config.mean and config.in_batch:
            last.append(MomentNormalizationBatchProcessor(["x"], config.mean, config.std))
        elif config.mean:
            steps.append(MomentNormalizationSampleProcessor("x", config.mean, config.std))
        super().__init__(sample_processors=steps, batch_processors=last)


def clouds(**keys):
    return {"kind": f"{HERE}.Clouds", **keys}


def steps(**keys):
    return {"kind": f"{HERE}.Steps", **keys}


def standardise(mean=MEAN, std=STD):
    return [{"kind": "noether.data.preprocessors.normalizers.MeanStdNormalization", "mean": mean, "std": std}]
