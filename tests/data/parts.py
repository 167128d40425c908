"""Small components that the data tests share."""

import torch

from noether.core.factory import DatasetFactory
from noether.core.schemas.dataset import DatasetBaseConfig
from noether.data import Dataset, with_normalizers

NORMALIZERS = "noether.data.preprocessors.normalizers"


class Ramp(Dataset):
    """Ten samples. Records which getters ran, and with what."""

    def __init__(self, dataset_config: DatasetBaseConfig):
        super().__init__(dataset_config=dataset_config)
        self.calls = []

    def __len__(self):
        return 10

    def getitem_y(self, idx):
        self.calls.append(("y", idx))
        return torch.tensor(-idx)

    @with_normalizers
    def getitem_x(self, idx):
        self.calls.append(("x", idx))
        return torch.full((2,), float(idx))


class Pairs:
    """A plain dataset of tuples, of any length."""

    def __init__(self, size):
        self.indices = range(size)

    def __len__(self):
        return len(self.indices)

    def __getitem__(self, idx):
        return self.indices[idx], type(idx)


def ramp(**keys):
    return DatasetFactory().create(DatasetBaseConfig(kind="tests.data.parts.Ramp", **keys))


def mean_std(mean, std, **keys):
    return {"kind": f"{NORMALIZERS}.MeanStdNormalization", "mean": mean, "std": std, **keys}


def wrapper(name, **keys):
    return {"kind": f"noether.data.{name}Wrapper", **keys}


def assert_same(actual, expected):
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert torch.allclose(actual, expected, rtol=1e-5, atol=1e-6), (actual, expected)
    elif isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(actual[key], value)
    else:
        assert actual == expected
