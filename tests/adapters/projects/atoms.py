"""A metatensor module from TensorMap to TensorMap."""

import metatensor.torch as mts
import torch
from metatensor.torch import Labels, TensorBlock, TensorMap
from metatensor.torch.learn import nn

SPECIES = Labels("species", torch.tensor([[1], [8]]))


def _map(values, system, name):
    samples = Labels(["system", "atom"], torch.tensor([[system, atom] for atom in range(values.shape[1])]))
    properties = Labels.range(name, values.shape[2])
    return TensorMap(SPECIES, [TensorBlock(block, samples, [], properties) for block in values])


class Molecules(torch.utils.data.Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        features = torch.randn(2, 2 + index % 3, 3, generator=torch.Generator().manual_seed(index))
        return _map(features, index, "feature"), _map(features.sum(2, keepdim=True).tanh(), index, "charge")


class Features(Molecules):
    def __getitem__(self, index):
        return super().__getitem__(index)[0]


def join(samples):
    if isinstance(samples[0], tuple):
        return tuple(map(join, zip(*samples, strict=True)))
    return mts.join(list(samples), "samples", add_dimension="member")


class Charges(nn.Module):
    def __init__(self, outputs=1, skips_oxygen=False):
        super().__init__()
        self.skips_oxygen = skips_oxygen
        self.layers = torch.nn.ModuleList(torch.nn.Linear(3, outputs) for _ in range(2))
        self.register_buffer("properties", Labels.range("charge", outputs))

    def forward(self, features: TensorMap) -> TensorMap:
        layers = [self.layers[0]] * 2 if self.skips_oxygen else self.layers
        blocks = [
            TensorBlock(layer(block.values), block.samples, [], self.properties)
            for layer, block in zip(layers, features.blocks(), strict=True)
        ]
        return TensorMap(features.keys, blocks)


def error(output, target):
    return (
        torch.cat([a.values - b.values for a, b in zip(output.blocks(), target.blocks(), strict=True)]).square().mean()
    )
