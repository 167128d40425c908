"""Every optimizer in `torch.optim` at its default settings, with the smoke stage."""

from collections.abc import Iterator

import torch
from torch import nn

from benchmarks.false_alarms.cases import Case, dataset_of


def _vector() -> tuple[torch.Tensor, torch.Tensor]:
    x = torch.randn(4)
    return x, x[:2] - x[2:]


def _bag() -> tuple[torch.Tensor, torch.Tensor]:
    words = torch.randint(20, (4,))
    return words, words[:2] / 10 - 1


def _network(bias: bool) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 16, bias), nn.Tanh(), nn.Linear(16, 2, bias))


_USUAL = (_vector, {"kind": _network, "bias": True})
_DEMANDS = {
    "Muon": (_vector, {"kind": _network, "bias": False}),  # it takes matrices only
    "SparseAdam": (_bag, {"kind": nn.EmbeddingBag, "num_embeddings": 20, "embedding_dim": 2, "sparse": True}),
}
_ARGUMENTS = {"LBFGS": {"line_search_fn": "strong_wolfe"}}
"""Without a line search, it diverges on small batches."""


def cases() -> Iterator[Case]:
    for name, found in sorted(vars(torch.optim).items()):
        if isinstance(found, type) and issubclass(found, torch.optim.Optimizer) and found is not torch.optim.Optimizer:
            sample, model = _DEMANDS.get(name, _USUAL)
            config = {
                "datasets": {"train": {"kind": dataset_of(sample, 64)}},
                "model": model | {"optimizer_config": {"kind": f"torch.optim.{name}"} | _ARGUMENTS.get(name, {})},
                "trainer": {"loss": {"kind": nn.MSELoss}, "max_epochs": 10},
            }
            yield Case(f"torch.optim.{name}", config, smoke=True)
