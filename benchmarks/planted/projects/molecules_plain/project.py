"""Predict the energy of atomic clusters, and their forces as its gradient, on concatenated graphs."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset

CORNERS = torch.cartesian_prod(*3 * [torch.tensor([0.0, 1.0])])
ENERGY_MEAN, ENERGY_STD = -2.34, 1.24  # of the training split


def simulate(generator):
    """A cluster of three to six atoms of two elements, held together by Morse bonds."""
    count = int(torch.randint(3, 7, (), generator=generator))
    sites = CORNERS[torch.randperm(8, generator=generator)[:count]]
    position = 1.3 * sites + 0.1 * torch.randn(count, 3, generator=generator)
    element = torch.randint(2, (count,), generator=generator)
    first, second = torch.triu_indices(count, count, offset=1)
    offset = position[first] - position[second]
    distance = offset.norm(dim=1)
    depth = 0.2 + 0.1 * (element[first] + element[second])
    decay = torch.exp(1.5 - distance)
    pull = (2 * depth * decay * (1 - decay) / distance)[:, None] * offset
    force = torch.zeros(count, 3).index_add(0, first, -pull).index_add(0, second, pull)
    return element, position, (depth * (decay.square() - 2 * decay)).sum(), force


class Clusters(Dataset):
    def __init__(self, size, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.clusters = [simulate(generator) for _ in range(size)]
        self.augment = augment

    def __len__(self):
        return len(self.clusters)

    def __getitem__(self, index):
        element, position, energy, force = self.clusters[index]
        if self.augment:
            rotation = torch.linalg.qr(torch.randn(3, 3)).Q
            position, force = position @ rotation, force @ rotation
        return {
            "element": element,
            "position": position,
            "edges": (~torch.eye(len(element), dtype=torch.bool)).nonzero().T,
            "energy": (energy - ENERGY_MEAN) / ENERGY_STD,
            "force": force / ENERGY_STD,
        }


def collate(samples):
    """Join the clusters into one graph; `graph` says which cluster each atom belongs to."""
    counts = torch.tensor([len(sample["element"]) for sample in samples])
    starts = counts.cumsum(0) - counts
    batch = {key: torch.cat([sample[key] for sample in samples]) for key in ("element", "position", "force")}
    batch["edges"] = torch.cat([sample["edges"] + start for sample, start in zip(samples, starts, strict=True)], dim=1)
    batch["graph"] = torch.arange(len(samples)).repeat_interleave(counts)
    batch["energy"] = torch.stack([sample["energy"] for sample in samples])
    return batch


class Potential(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(2, width)
        self.register_buffer("centres", torch.linspace(0.8, 2.8, 12))
        self.filter = nn.Sequential(nn.Linear(12, width), nn.SiLU(), nn.Linear(width, width))
        self.readout = nn.Sequential(nn.Linear(width, width), nn.SiLU(), nn.Linear(width, 1))

    def energy(self, element, position, edges, graph):
        source, target = edges
        distance = (position[source] - position[target]).norm(dim=1, keepdim=True)
        basis = torch.exp(-8 * (distance - self.centres).square())
        x = self.embedding(element)
        x = x.index_add(0, target, x[source] * self.filter(basis))
        per_atom = self.readout(x).squeeze(1)
        return per_atom.new_zeros(int(graph.max()) + 1).index_add(0, graph, per_atom)

    def forward(self, element, position, edges, graph):
        with torch.enable_grad():
            position = position.clone().requires_grad_()
            energy = self.energy(element, position, edges, graph)
            (gradient,) = torch.autograd.grad(energy.sum(), position, create_graph=self.training, retain_graph=True)
        return {"energy": energy, "force": -gradient}


def energy_and_force_loss(output, target, force_weight):
    return {
        "energy": F.mse_loss(output["energy"], target["energy"]),
        "force": force_weight * F.mse_loss(output["force"], target["force"]),
    }
