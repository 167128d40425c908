"""Energies and forces of small clusters of atoms, with a model that has the symmetries of the physics built in."""

import torch
from torch import nn
from torch.utils.data import Dataset

WELL_DEPTH, STIFFNESS, BOND_LENGTH = 1.0, 1.2, 1.3
CORNERS = BOND_LENGTH * torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)


def pair_distances(position: torch.Tensor) -> torch.Tensor:
    first, second = torch.triu_indices(position.shape[-2], position.shape[-2], offset=1, device=position.device)
    return (position[..., first, :] - position[..., second, :]).norm(dim=-1)


class Clusters(Dataset):
    """Eight atoms near the corners of a cube, bound by a Morse potential."""

    def __init__(self, size: int, seed: int):
        generator = torch.Generator().manual_seed(seed)
        position = (CORNERS + 0.15 * torch.randn(size, 8, 3, generator=generator)).requires_grad_()
        decay = torch.exp(-STIFFNESS * (pair_distances(position) - BOND_LENGTH))
        energy = WELL_DEPTH * (decay.square() - 2 * decay).sum(dim=-1)
        (slope,) = torch.autograd.grad(energy.sum(), position)
        self.position, self.energy, self.force = position.detach(), energy.detach(), -slope

    def __len__(self) -> int:
        return len(self.position)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {"position": self.position[index], "energy": self.energy[index], "force": self.force[index]}


class PairPotential(nn.Module):
    """The energy is a sum over pairs that sees only their distances, and the forces are its negative gradient."""

    def __init__(self, width: int):
        super().__init__()
        self.register_buffer("centres", torch.linspace(0.5, 3.0, 12))
        self.pair_energy = nn.Sequential(nn.Linear(12, width), nn.SiLU(), nn.Linear(width, 1))

    def forward(self, position: torch.Tensor) -> dict[str, torch.Tensor]:
        with torch.enable_grad():  # evaluation needs the gradient too
            position = position.detach().requires_grad_()
            basis = torch.exp(-8 * (pair_distances(position).unsqueeze(-1) - self.centres).square())
            energy = self.pair_energy(basis).sum(dim=(1, 2))
            (slope,) = torch.autograd.grad(energy.sum(), position, create_graph=self.training)
        return {"energy": energy, "force": -slope}


def loss(output: dict[str, torch.Tensor], target: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {
        "energy": 0.1 * nn.functional.mse_loss(output["energy"], target["energy"]),
        "force": nn.functional.mse_loss(output["force"], target["force"]),
    }
