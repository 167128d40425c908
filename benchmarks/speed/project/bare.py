"""`python bare.py WIDTH DEPTH POINTS KEPT UPDATES`: the work of a `clouds` run without callbacks, as a plain loop.

It is given what the framework would choose: the fused optimizer, and one thread for a tiny model.
Prints the seconds per update.
"""

import math
import sys
import time

import torch
from clouds import layers

width, depth, points, kept, updates = map(int, sys.argv[1:])
model = layers(width, depth)
if width * depth <= 256:
    torch.set_num_threads(1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.05, fused=True)
statistics = {channels: (torch.zeros(channels), torch.ones(channels)) for channels in (1, 2, 3)}


def sample() -> tuple[torch.Tensor, torch.Tensor]:
    rows = torch.randperm(points)[:kept]
    position, density, flow = (
        ((torch.randn(points, c) - statistics[c][0]) / statistics[c][1])[rows] for c in (3, 1, 2)
    )
    return torch.cat([position, density], dim=1), flow


start = time.perf_counter()
for update in range(updates):
    features, flow = map(torch.stack, zip(*(sample() for _ in range(8)), strict=True))
    optimizer.param_groups[0]["lr"] = 5e-4 * (1 + math.cos(math.pi * update / updates))
    torch.nn.functional.mse_loss(model(features), flow).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
print((time.perf_counter() - start) / updates)
