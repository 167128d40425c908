"""Batch sizes, the company of a sample, and padding."""

import lightning
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader

from tests.checks.harness import fails, verdict_of
from tests.checks.model_parts import (
    CLASSES,
    NUMBERS,
    RAGGED,
    SERIES,
    VECTORS,
    attention,
    clean,
    config,
    data,
    length,
    linear,
    lit,
    masked_mean,
    net,
    padded,
    with_lengths,
    with_mask,
)


def without_mask(samples):
    return with_mask(samples)[::2]


def time_first(samples):
    rows, targets = zip(*samples, strict=True)
    return pad_sequence(list(rows)), torch.tensor([len(row) for row in rows]), torch.stack(targets)


def padded_by_the_data_set(index):
    mask = torch.arange(16) < length(index)
    return torch.randn(16, 4) * mask[:, None], mask, torch.randn(3)


PREPADDED = data(padded_by_the_data_set)


def packed(m, x, lengths):
    rows = pack_padded_sequence(x, lengths.cpu(), batch_first=m.rnn.batch_first, enforce_sorted=False)
    return m.rnn(rows)[1][-1]


def fixed_length(polarity):
    def forward(m, x, mask):
        return m.a(masked_mean(m.encoder(x + m.places, src_key_padding_mask=polarity(mask)), mask))

    return net(forward, encoder=attention, places=lambda: nn.Parameter(torch.randn(16, 4)))


def convolved(pool, width=3):
    def forward(m, x, mask):
        return pool(m.b(m.a(x.transpose(1, 2)).tanh()).transpose(1, 2), mask)

    return net(forward, a=lambda: nn.Conv1d(4, 3, 3, padding=1), b=lambda: nn.Conv1d(3, 3, width, padding="same"))


def adapts(m, x, y):
    def loss(weights):
        return F.mse_loss(torch.func.functional_call(m.a, weights, (x,)), y)

    weights = dict(m.a.named_parameters())
    return loss({name: weights[name] - 0.1 * slope for name, slope in torch.func.grad(loss)(weights).items()})


def mixup(m, x, y, shuffled=torch.randperm):
    order = shuffled(len(x))
    scores = m(0.7 * x + 0.3 * x[order])
    return 0.7 * F.cross_entropy(scores, y) + 0.3 * F.cross_entropy(scores, y[order])


def hardest_negative(m, x, y):
    z = m(x)
    return F.mse_loss(z, y) + (z @ z.T).topk(2).values[:, 1].relu().mean()


def fixed_labels(m, x, y):
    return F.mse_loss(m(x), y) + F.mse_loss(m(x).mean(1), x.new_zeros(8).view(len(x)))


def with_loader(model, **arguments):
    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return DataLoader(VECTORS()[:29], 8, shuffle=True, **arguments)

    return {"datamodule": {"kind": Data}, "model": {"kind": model}}


def detections(m, x):
    if m.training:
        return m.a(x)
    return [{"scores": row[row > 0], "count": (row > 0).sum()} for row in m.a(x)]


def standardised(samples):
    x, y = torch.utils.data.default_collate(samples)
    return x / x.abs().max(), y


def gru(**arguments):
    return lambda: nn.GRU(4, 3, **arguments)


FAULTS = {
    "literal size": ("batch_sizes", config(net(lambda m, x: m.a(x.view(8, 4)))), "for a batch of 1; one of 8 works"),
    "literal size that fits": (
        "batch_sizes",
        config(
            net(lambda m, x: m.a(x).view(8, -1, 3).mean(1)), samples=data(lambda _: (torch.randn(8, 4), torch.randn(3)))
        ),
        "still has 8 rows",
    ),
    "bare squeeze": (
        "batch_sizes",
        config(net(lambda m, x: m.a(x).squeeze(), a=linear(4, 1)), samples=NUMBERS),
        "Give squeeze() its axis",
    ),
    "bare squeeze in the step": (
        "batch_sizes",
        config(
            lit(lambda m, x, y: F.binary_cross_entropy_with_logits(m(x).squeeze(), y.sigmoid()), a=linear(4, 1)),
            samples=NUMBERS,
        ),
        "for a batch of 1",
    ),
    "literal size in Lightning": (
        "batch_sizes",
        config(lit(lambda m, x, y: F.mse_loss(m(x), y), lambda m, x: m.a(x.view(8, 4)))),
        "for a batch of 1",
    ),
    "loss refuses the last batch": ("batch_sizes", with_loader(lit(fixed_labels)), "one of 8 works"),
    "softmax over the batch": ("independence", config(net(lambda m, x: m.a(x).softmax(0))), "the rest of its batch"),
    "centred over the batch": ("independence", config(net(lambda m, x: m.a(x - x.mean()))), "the rest of its batch"),
    "centred and random": (
        "independence",
        config(net(lambda m, x: m.a(x - x.mean()) + torch.randn_like(x[:, :3]))),
        "the rest of its batch",
    ),
    "behind self.forward": (
        "independence",
        config(lit(lambda m, x, y: F.mse_loss(m.forward(x), y), lambda m, x: m.a(x).softmax(0))),
        "the rest of its batch",
    ),
    "batch_first forgotten": (
        "independence",
        config(net(lambda m, x: m.a(x)[0][:, -1], a=gru()), samples=SERIES),
        "the rest of its batch",
    ),
    "batch_first forgotten, with padding": (
        "independence",
        config(net(lambda m, x: m.a(x)[0][:, 0], a=gru()), samples=RAGGED, collate=without_mask),
        "the rest of its batch",
    ),
    "in bfloat16": (
        "independence",
        config(net(lambda m, x: m.a(x).softmax(0)), precision="bfloat16"),
        "the rest of its batch",
    ),
    "mean over padding": (
        "independence",
        config(net(lambda m, x: m.a(x).mean(1)), samples=RAGGED, collate=without_mask),
        "how far it is padded",
    ),
    "mean over padding after a convolution": (
        "independence",
        config(convolved(lambda h, mask: h.mean(1)), samples=RAGGED, collate=with_mask),
        "how far it is padded",
    ),
    "last step, time first": (
        "independence",
        config(net(lambda m, x, n: m.a(x)[0][-1], a=gru()), samples=RAGGED, collate=time_first),
        "how far it is padded",
    ),
    "mean over marked padding": (
        "ignores_padding",
        config(net(lambda m, x, mask: m.a(x).mean(1)), samples=PREPADDED),
        "removing it changes the output",
    ),
    "attention over padding at one length": (
        "ignores_padding",
        config(fixed_length(torch.zeros_like), samples=PREPADDED),
        "writing into it changes the output",
    ),
    "mask of the wrong polarity": (
        "ignores_padding",
        config(fixed_length(lambda mask: mask), samples=PREPADDED),
        "the padding that '1' marks",
    ),
}

WARNINGS = {
    "loss needs two samples": (config(lit(hardest_negative)), "the rest of the training step does not"),
    "loss needs full batches": (with_loader(lit(fixed_labels), drop_last=True), "the rest of the training step"),
    "rim": (config(convolved(masked_mean), samples=RAGGED, collate=with_mask), "only through a convolution"),
    "wide rim": (config(convolved(masked_mean, 31), samples=PREPADDED), "perhaps only through"),
}

CORRECT = {
    "squeeze with its axis": config(net(lambda m, x: m.a(x).squeeze(-1), a=linear(4, 1)), samples=NUMBERS),
    "as many steps as samples": config(
        net(lambda m, x: m.a(x.transpose(0, 1))[0], a=gru()),
        lambda output, y: F.mse_loss(output[-1], y),
        data(lambda _: (torch.randn(8, 4), torch.randn(3))),
    ),
    "as many experts as samples": config(
        net(lambda m, x, y: {"loss": F.mse_loss(m.a(x)[:, :3], y), "load": m.a(x).mean(0)}, a=linear(4, 8)), None
    ),
    "a tensor for each sample": config(
        net(lambda m, x: list(m.a(x))), lambda rows, y: F.mse_loss(torch.stack(rows), y)
    ),
    "a pair for each scale": config(
        net(lambda m, x: [(m.a(x), m.a(x) * scale) for scale in (1, 2, 3)]), lambda out, y: F.mse_loss(out[2][1], y)
    ),
    "detections": config(net(detections)),
    "a call for each step": config(
        lit(lambda m, x, mask, y: F.mse_loss(masked_mean(torch.stack([m(h) for h in x.unbind(1)], 1), mask), y)),
        samples=RAGGED,
        collate=with_mask,
    ),
    "batch norm": config(net(lambda m, x: m.a(m.norm(x)), norm=lambda: nn.BatchNorm1d(4))),
    "mixup in the step": config(lit(mixup), samples=CLASSES),
    "mixup with NumPy": config(lit(lambda m, x, y: mixup(m, x, y, np.random.permutation)), samples=CLASSES),
    "inner step on the batch": config(lit(adapts)),
    "similarities": config(
        net(lambda m, x: torch.cat([m.a(x)[:, :1], m.a(x) @ m.a(x).T], 1)),
        lambda scores, y: F.mse_loss(scores[:, :3], y[:, : scores.shape[1]]),
    ),
    "an output that is rounding error": config(
        net(lambda m, x: (m.a(x), m.a(x) - (x[:, None] * m.a.weight).sum(2) - m.a.bias)),
        lambda output, y: F.mse_loss(output[0], y),
    ),
    "one number in bfloat16": config(
        net(lambda m, x: m.b(m.a(x).relu())[:, 0], a=linear(4, 256), b=linear(256, 1)),
        samples=NUMBERS,
        precision="bfloat16",
    ),
    "packed": config(net(packed, a=None, rnn=gru(batch_first=True)), samples=RAGGED, collate=with_lengths),
    "packed, time first": config(net(packed, a=None, rnn=gru()), samples=RAGGED, collate=time_first),
    "relies on zeros": config(net(lambda m, x, mask: m.a(x.sum(1) / mask.sum(1, True))), samples=PREPADDED),
    "masked attention at one length": config(fixed_length(torch.logical_not), samples=PREPADDED),
    "flattened": config(net(lambda m, x, mask: m.a(x.flatten(1)) * mask.sum(1, True), a=linear(64)), samples=PREPADDED),
    "padded on the left": config(
        net(lambda m, x, mask: masked_mean(m.a(x), mask)),
        samples=RAGGED,
        collate=lambda samples: [each.flip(1) for each in with_mask([(x.flip(0), y.flip(0)) for x, y in samples])],
    ),
    "a list of padded fields": config(
        net(lambda m, x: m.a(padded(x)[:, 0])),
        samples=RAGGED,
        collate=lambda samples: ([x for x, _ in samples], torch.stack([y for _, y in samples])),
    ),
}


@pytest.mark.parametrize(("name", "values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(name, values, evidence):
    assert evidence in fails(f"model::{name}", values)


@pytest.mark.parametrize(("values", "text"), WARNINGS.values(), ids=WARNINGS)
def test_doubt_only_warns(values, text):
    (warning,) = clean(values)
    assert text in warning


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []


def test_the_model_is_not_blamed_for_what_the_pipeline_mixes():
    values = config(net(), collate=standardised) | {"skip": {"pipeline": "it scales each batch on purpose"}}
    assert "the pipeline makes" in verdict_of("model::independence", values).reason


def test_the_model_is_not_blamed_for_a_pipeline_that_cuts_samples():
    def cut(samples):
        shortest = min(len(x) for x, _ in samples)
        return torch.stack([x[:shortest] for x, _ in samples]), torch.stack([y for _, y in samples])

    values = config(net(lambda m, x: m.a(x).mean(1)), samples=RAGGED, collate=cut)
    assert "the pipeline makes" in verdict_of("model::independence", values).reason


def test_the_order_of_a_packed_sequence_is_no_stray_index():
    def pack(samples):
        packed = nn.utils.rnn.pack_sequence([x for x, _ in samples], enforce_sorted=False)
        return packed, torch.stack([y for _, y in samples])

    model = net(lambda m, x: m.rnn(x)[1][0], rnn=lambda: nn.GRU(4, 3))
    assert verdict_of("pipeline::indices[train]", config(model, samples=RAGGED, collate=pack)).outcome == "passed"
