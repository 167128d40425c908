"""Predict the energy and forces of atomic clusters in Lightning, and validate with averaged weights."""

import copy

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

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


class ClusterData(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.train_set = Clusters(256, seed=0, augment=True)
        self.val_set = Clusters(40, seed=1, augment=False)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True, collate_fn=collate)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.batch_size, collate_fn=collate)


class PairNet(nn.Module):
    """Each pair of atoms contributes an energy, and a force along the line between them."""

    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(2, width)
        self.radial = nn.Sequential(nn.Linear(1, width), nn.SiLU(), nn.Linear(width, width))
        self.mix = nn.Sequential(nn.SiLU(), nn.Linear(width, width), nn.SiLU())
        self.energy_head = nn.Linear(width, 1)
        self.force_head = nn.Linear(width, 1)
        self.energy_offset = nn.Parameter(torch.ones(()))

    def forward(self, element, position, edges, graph):
        source, target = edges
        offset = position[source] - position[target]
        distance = offset.norm(dim=1, keepdim=True)
        x = self.embedding(element)
        pair = self.mix(x[source] + x[target] + self.radial(3 * (distance - 1.7)))
        energy = pair.new_zeros(int(graph.max()) + 1).index_add(0, graph[target], self.energy_head(pair).squeeze(1))
        force = torch.zeros_like(position).index_add(0, target, self.force_head(pair) * offset / distance)
        return 0.1 * energy + self.energy_offset, force


class Potential(L.LightningModule):
    def __init__(self, width, lr, force_weight, ema_decay):
        super().__init__()
        self.save_hyperparameters()
        self.net = PairNet(width)
        self.average = copy.deepcopy(self.net).requires_grad_(False)

    def forward(self, element, position, edges, graph):
        return self.net(element, position, edges, graph)

    def training_step(self, batch, batch_idx):
        energy, force = self(batch["element"], batch["position"], batch["edges"], batch["graph"])
        energy_loss = F.mse_loss(energy, batch["energy"])
        force_loss = F.mse_loss(force, batch["force"])
        self.log_dict({"energy_loss": energy_loss, "force_loss": force_loss}, batch_size=len(energy))
        return {"loss": energy_loss + self.hparams.force_weight * force_loss}

    @torch.no_grad()
    def on_train_batch_end(self, outputs, batch, batch_idx):
        for average, current in zip(self.average.parameters(), self.net.parameters(), strict=True):
            average.lerp_(current, 1 - self.hparams.ema_decay)

    def validation_step(self, batch, batch_idx):
        energy, force = self.average(batch["element"], batch["position"], batch["edges"], batch["graph"])
        self.log("val_energy_mae", ENERGY_STD * F.l1_loss(energy, batch["energy"]), batch_size=len(energy))
        self.log("val_force_mae", ENERGY_STD * F.l1_loss(force, batch["force"]), batch_size=len(force))

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.net.parameters(), lr=self.hparams.lr)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=self.trainer.max_epochs)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "epoch"}}
