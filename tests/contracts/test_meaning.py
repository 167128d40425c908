"""Statistics of data whose samples are all new, as they are in the pool of a large dataset that has grown."""

import pytest
import torch

from pytest_noether.contracts.meaning import changes, measure

DATA = {
    "numbers": lambda: torch.randn(()),
    "heavy tails": lambda: (3 * torch.randn(8)).exp(),
    "rare flags": lambda: (torch.rand(16) < 0.005).float(),
    "temperatures": lambda: 293 + 0.1 * torch.randn(5, 2),
    "correlated images": lambda: torch.randn(3, 1, 1) + 0.1 * torch.randn(3, 8, 8),
    "tokens": lambda: torch.randint(1000, (int(torch.randint(3, 9, ())),)),
    "a constant channel": lambda: torch.stack([torch.randn(4), torch.full((4,), 0.3)], -1),
}


@pytest.mark.parametrize("count", [24, 256])
@pytest.mark.parametrize("draw", DATA.values(), ids=DATA)
def test_chance_is_no_change(draw, count):
    torch.manual_seed(0)
    first, *others = (measure([draw() for _ in range(count)]) for _ in range(12))
    assert not [change for other in others for change in changes(first, other, 0.2)]


@pytest.mark.parametrize("factor", [1000, 1 / 255])
@pytest.mark.parametrize("name", [name for name in DATA if name != "rare flags"])
def test_other_units_are(name, factor):
    torch.manual_seed(0)
    before, now = (measure([DATA[name]() * each for _ in range(128)]) for each in (1, factor))
    assert list(changes(before, now, 0.2))


def test_channels_in_another_order_are():
    torch.manual_seed(0)
    images = [torch.tensor([0.6, 0.5, 0.4])[:, None, None] + 0.2 * torch.randn(3, 8, 8) for _ in range(64)]
    found = changes(measure(images[:32]), measure([each.flip(0) for each in images[32:]]), 0.2)
    assert list(found) == [("mean", 0), ("mean", 2)]
