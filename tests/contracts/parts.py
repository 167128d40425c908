"""Small components, most with a switch that breaks or changes them."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import Dataset, IterableDataset

from noether.core.callbacks import PeriodicDataIteratorCallback
from noether.core.models import Model
from noether.core.schemas.callbacks import PeriodicDataIteratorCallbackConfig
from noether.core.schemas.models import ModelBaseConfig
from noether.data import Dataset as NoetherDataset

BUILT = []
"""One entry for each dataset that was constructed."""


def draws(index):
    return torch.Generator().manual_seed(index)


class Clouds(Dataset):
    def __init__(self, size=24, points=(4, 9), shift=0.0, extra=False, odd_one=None, start=0):
        BUILT.append(self)
        self.start = start
        self.size, self.points, self.shift, self.extra, self.odd_one = size, points, shift, extra, odd_one

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = draws(self.start + range(self.size)[index])
        count = 12 if index == self.odd_one else int(torch.randint(*self.points, (), generator=generator))
        x = torch.randn(count, 3, generator=generator)
        return {"x": x + self.shift, "y": x[:, :2].sin()} | ({"weight": 1.0 + index} if self.extra else {})


class SeededClouds(Clouds):
    """How many samples it has, and of what size, depends on the config's seed."""

    def __init__(self):
        points = int(torch.randint(4, 200, ()))
        super().__init__(size=int(torch.randint(16, 64, ())), points=(points, points + 1))


class Stream(IterableDataset):
    def __iter__(self):
        return (Clouds()[index] for index in range(20))


def pad(samples, side="right", mask="mask"):
    batch = {key: pad_sequence([each[key] for each in samples], True, padding_side=side) for key in ("x", "y")}
    ones = [torch.ones(len(each["x"]), dtype=torch.bool) for each in samples]
    return batch | {mask: pad_sequence(ones, True, padding_side=side)}


class PointNet(nn.Module):
    def __init__(self, width=8, key="field", masked=True, unused=False):
        super().__init__()
        self.embed, self.head, self.key, self.masked = nn.Linear(3, width), nn.Linear(width, 2), key, masked
        self.spare = nn.Linear(1, 1) if unused else None

    def forward(self, x, mask):
        hidden, weight = self.embed(x).tanh(), mask.unsqueeze(-1).float()
        pooled = (hidden * weight if self.masked else hidden).sum(1, keepdim=True) / weight.sum(1, keepdim=True)
        return {self.key: self.head(hidden + pooled)}


def masked_mse(output, target, name="mse"):
    (field,) = output.values()
    return {name: F.mse_loss(field[target["mask"]], target["y"][target["mask"]])}


class ErrorConfig(PeriodicDataIteratorCallbackConfig):
    name: str = "error"
    reduced: bool = False
    reads: str | None = None


class Error(PeriodicDataIteratorCallback):
    def __init__(self, callback_config: ErrorConfig, **kwargs):
        super().__init__(callback_config, **kwargs)
        self.reduced, self.reads = callback_config.reduced, callback_config.reads

    def process_data(self, batch, **_):
        if self.reads:
            getattr(self.data_container.get_dataset("train"), self.reads)
        (field,) = self.model(x=batch["x"], mask=batch["mask"]).values()
        error = ((field - batch["y"]).abs().mean(-1) * batch["mask"]).sum(1) / batch["mask"].sum(1)
        return {"mae": error.mean() if self.reduced else error}


class Graphs(Clouds):
    def __getitem__(self, index):
        x = super().__getitem__(index)["x"]
        nodes = torch.arange(len(x))
        return {
            "x": x,
            "edges": torch.stack([nodes, nodes.roll(1)]),
            "label": float(x.sum() > 0),
            "name": f"mol{index}",
        }


class GraphBatch(NamedTuple):
    x: torch.Tensor
    edges: torch.Tensor
    owner: torch.Tensor
    ptr: torch.Tensor
    graphs: int
    names: list
    label: torch.Tensor


def join(samples):
    counts = torch.tensor([len(each["x"]) for each in samples])
    ptr = F.pad(counts.cumsum(0), (1, 0))
    return GraphBatch(
        torch.cat([each["x"] for each in samples]),
        torch.cat([each["edges"] + start for each, start in zip(samples, ptr, strict=False)], dim=1),
        torch.arange(len(samples)).repeat_interleave(counts),
        ptr,
        len(samples),
        [each["name"] for each in samples],
        torch.tensor([each["label"] for each in samples]),
    )


class GraphNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.head = nn.Linear(1, 8), nn.Linear(8, 1)

    def forward(self, x, edges, owner, graphs):
        # A loop would make this infinite.
        hidden = self.message((x[edges[0]] - x[edges[1]]).norm(dim=-1, keepdim=True).log()).tanh()
        return self.head(hidden.new_zeros(graphs, 8).index_add(0, owner[edges[1]], hidden)).squeeze(-1)


class Sentences(Dataset):
    def __len__(self):
        return 32

    def __getitem__(self, index):
        tokens = torch.randint(1, 11, (3 + range(32)[index] % 5,), generator=draws(index))
        return tokens, int(tokens[0]) % 3


@dataclasses.dataclass
class Packed:
    tokens: torch.Tensor
    lengths: torch.Tensor
    label: torch.Tensor


def longest_first(samples):
    tokens, labels = zip(*sorted(samples, key=lambda sample: -len(sample[0])), strict=True)
    return Packed(pad_sequence(list(tokens), True), torch.tensor([len(each) for each in tokens]), torch.tensor(labels))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.recur, self.head = nn.Embedding(11, 4), nn.GRU(4, 4), nn.Linear(4, 3)

    def forward(self, tokens, lengths):
        return self.head(self.recur(pack_padded_sequence(self.embed(tokens), lengths.cpu(), batch_first=True))[1][0])


class Pairs(Dataset):
    """Six points, and one number for each."""

    def __init__(self, ordered=False):
        self.ordered = ordered

    def __len__(self):
        return 24

    def __getitem__(self, index):
        x = torch.randn(6, 3, generator=draws(range(24)[index]))
        return x.sort(dim=0).values if self.ordered else x, x.square().sum(-1)


def as_lists(samples):
    return {"xs": [x for x, _ in samples], "y": torch.stack([y for _, y in samples])}


class Pointwise(nn.Module):
    def __init__(self, needs_order=False):
        super().__init__()
        self.layer, self.needs_order = nn.Linear(3, 1), needs_order

    def forward(self, xs):
        x = torch.stack(xs) if isinstance(xs, list) else xs
        steps = x.diff(dim=1, prepend=x[:, :1]).abs() if not self.needs_order else x.diff(dim=1, prepend=x[:, :1])
        return self.layer(x + steps.sqrt()).squeeze(-1)


class Potential(nn.Module):
    def __init__(self, fault=None, strength=1.0, offset=0.0, scale=1.0, dtype="float32"):
        super().__init__()
        self.fault, self.strength, self.offset, self.dtype = fault, strength, offset, getattr(torch, dtype)
        self.scale = scale
        self.pair = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1)).to(self.dtype)

    def forward(self, x):
        x = x.to(self.dtype)
        vectors = x[:, :, None] - x[:, None]
        extra = {
            "permutation": torch.arange(6)[:, None, None],
            "rotation": vectors[..., :1],
            "translation": x.square().sum(-1)[:, None, :, None],
        }.get(self.fault, 0)
        weights = self.pair(vectors.square().sum(-1, keepdim=True) / 4 + self.strength * extra)
        energy, force = weights.sum((1, 2, 3)) + self.offset, (weights * vectors).sum(2)
        if self.fault == "constant":
            energy = 0 * energy + 1
        if self.fault == "noise":
            energy = energy + torch.randn_like(energy)
        return {"energy": self.scale * energy, "force": force, "moved": x + force}


class Sequential(nn.Module):
    def __init__(self, causal=True):
        super().__init__()
        self.conv, self.causal = nn.Conv1d(3, 2, 3), causal

    def forward(self, x):
        return self.conv(F.pad(x.transpose(1, 2), (2, 0) if self.causal else (1, 1))).transpose(1, 2)


class Exportable(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)

    def forward(self, x):
        return self.layer(x).tanh()


class ThroughNumpy(Exportable):
    def forward(self, x):
        return self.layer(torch.from_numpy(x.numpy().clip(-1, 1)))


class BranchesOnValue(Exportable):
    def forward(self, x):
        return self.layer(x if x.sum() > 0 else -x) if x.abs().sum() < 0 else self.layer(x)


class OtherWhenScripted(Exportable):
    def forward(self, x):
        return self.layer(2 * x if torch.jit.is_scripting() else x)


class OtherWhenTraced(Exportable):
    def forward(self, x):
        return self.layer(2 * x if torch.compiler.is_compiling() else x)


class Component(Model):
    def __init__(self, model_config: ModelBaseConfig, **kwargs):
        super().__init__(model_config=model_config, **kwargs)
        self.layer = nn.Linear(3, 2)

    def forward(self, x: torch.Tensor, mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"field": self.layer(x) * mask.unsqueeze(-1)}


def texts():
    return [{"tokens": torch.randint(11, (7,), generator=draws(index))} for index in range(24)]


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.recur = nn.Embedding(11, 4), nn.GRU(4, 11, batch_first=True)

    def forward(self, tokens):
        return {"logits": self.recur(self.embed(tokens))[0]}


class Measured(NoetherDataset):
    STATS_FILE = "absent-folder/statistics.yaml"

    def __len__(self):
        return 24

    def getitem_x(self, idx):
        return Pairs()[idx][0]


class FixedBatch(Exportable):
    def forward(self, x):
        return torch.stack([self.layer(sample) for sample in x])


class Crystal(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.fault, self.radial = fault, nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, x):
        weighted = self.radial(x.square().sum(-1, keepdim=True)) * x
        energy = weighted.square().sum((1, 2)) + (x[:, :3].det() if self.fault == "handed" else 0)
        stress = weighted.mT @ x
        return {"energy": energy, "force": weighted, "stress": stress.tril() if self.fault == "half" else stress}


class NodeNet(GraphNet):
    def __init__(self, by_number=False):
        super().__init__()
        self.by_number = by_number

    def forward(self, x, edges):
        distances = (x[edges[0]] - x[edges[1]]).norm(dim=-1, keepdim=True)
        hidden = self.message(distances + self.by_number * edges[0, :, None]).tanh()
        nodes = self.head(hidden.new_zeros(len(x), 8).index_add(0, edges[1], hidden))
        return {"nodes": nodes, "total": nodes.sum()}
