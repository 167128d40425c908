"""Plain PyTorch: tell discs, squares and crosses apart. The config names these classes as they are."""

import torch
from torch import nn
from torch.utils.data import Dataset

SIDE = 16


class Shapes(Dataset):
    """Noisy images of one shape each, at a random place and size, with the shape's class."""

    def __init__(self, size: int, seed: int):
        generator = torch.Generator().manual_seed(seed)
        self.centres = SIDE / 2 - 2 + 3 * torch.rand(size, 2, generator=generator)
        self.radii = 3.5 + 2 * torch.rand(size, generator=generator)
        self.noise = 0.1 * torch.randn(size, 1, SIDE, SIDE, generator=generator)

    def __len__(self) -> int:
        return len(self.radii)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        rows, columns = (torch.arange(SIDE) - self.centres[index, :, None]).abs()
        rows, radius = rows[:, None], self.radii[index]
        disc = torch.hypot(rows, columns) < radius
        square = torch.maximum(rows, columns) < radius
        cross = square & (torch.minimum(rows, columns) < 1)
        label = index % 3
        return (disc, square, cross)[label] + self.noise[index], label


class Net(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, width, kernel_size=3, padding=1),
            nn.GELU(),
            nn.Conv2d(width, 2 * width, kernel_size=3, stride=2, padding=1),
            nn.GELU(),
        )
        self.head = nn.Linear(2 * width * (SIDE // 2) ** 2, 3)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.head(self.features(images).flatten(1))
