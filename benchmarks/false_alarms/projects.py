"""Graph and medical projects as their libraries' manuals put them together, on generated data, with the smoke stage."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from monai import losses
from monai.networks import nets
from torch import Tensor, nn
from torch_geometric import nn as graphs
from torch_geometric.data import Batch, Data

from benchmarks.false_alarms.cases import Case, dataset_of


def _graph() -> Data:
    x = torch.randn(int(torch.randint(5, 12, ())), 4)
    nodes = torch.arange(len(x))
    edges = torch.cat([torch.stack([nodes, nodes.roll(step)]) for step in (1, -1)], dim=1)
    return Data(x=x, edge_index=edges, y=(x[:, 0].mean() > 0).long()[None])


class _GraphClassifier(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.body, self.head = getattr(graphs, name)(4, 16, num_layers=2, dropout=0.1), nn.Linear(16, 2)

    def forward(self, x: Tensor, edge_index: Tensor, batch: Tensor) -> Tensor:
        return self.head(graphs.global_mean_pool(self.body(x, edge_index), batch))


def _scan(axes: int) -> dict[str, Tensor]:
    label = torch.zeros(1, *[16] * axes)
    label[(0, *(slice(start, start + 7) for start in torch.randint(9, (axes,)).tolist()))] = 1
    return {"image": label + 0.5 * torch.randn_like(label), "label": label}


_CHANNELS = {"in_channels": 1, "out_channels": 2}
_SEGMENTERS: dict[str, tuple[int, Callable[..., nn.Module], Callable[..., nn.Module]]] = {
    "UNet": (3, partial(nets.UNet, channels=(4, 8, 16), strides=(2, 2), num_res_units=1), losses.DiceLoss),
    "SegResNet": (3, partial(nets.SegResNet, blocks_down=(1, 1), blocks_up=(1,)), losses.DiceCELoss),
    "AttentionUnet": (2, partial(nets.AttentionUnet, channels=(4, 8, 16), strides=(2, 2)), losses.DiceFocalLoss),
    "DynUNet": (
        2,
        partial(nets.DynUNet, kernel_size=[3] * 3, strides=[1, 2, 2], upsample_kernel_size=[2, 2], filters=[4, 8, 16]),
        losses.TverskyLoss,
    ),
}


def _case(name: str, data: dict[str, Any], model: Any, loss: Any, target: str, **keys: Any) -> Case:
    config = {
        "datasets": {"train": data},
        "model": {"kind": model, "optimizer_config": {"kind": "torch.optim.Adam", "lr": 3e-3}, **keys},
        "trainer": {"loss": loss, "target_properties": [target], "max_epochs": 3},
    }
    return Case(name, config, smoke=True)


def cases() -> Iterator[Case]:
    for name in ("GCN", "GraphSAGE", "GIN", "GAT", "EdgeCNN"):
        data = {"kind": dataset_of(_graph, 64), "pipeline": {"kind": lambda samples: Batch.from_data_list(samples)}}
        yield _case(
            f"torch_geometric {name}", data, partial(_GraphClassifier, name), {"kind": nn.CrossEntropyLoss}, "y"
        )
    for name, (axes, model, loss) in _SEGMENTERS.items():
        build, scans = partial(model, spatial_dims=axes, **_CHANNELS), {"kind": dataset_of(partial(_scan, axes), 32)}
        scorer = {"kind": loss, "to_onehot_y": True, "softmax": True}
        yield _case(f"monai {name}", scans, build, scorer, "label", forward_properties=["image"])
