"""How the loss treats its targets, their labels and their padding."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails
from tests.checks.model_parts import CLASSES, FLAGS, NUMBERS, clean, config, data, length, linear, lit, net, padded

BCE = F.binary_cross_entropy_with_logits
PAIRS = data(lambda i: (torch.randn(2, 4), float(i % 2)))
TAGS = data(lambda i: (torch.randn(length(i), 4), torch.randint(3, (length(i),))))
NOISY = data(lambda _: (torch.randn(4), torch.randn(4)))
TWO_TARGETS = data(lambda i: {"x": torch.randn(4), "y": torch.randn(3), "z": torch.randn(3), "id": i})


def dice(scores, y):
    return 2 * (scores.sigmoid() * y).sum() / (scores.sigmoid().sum() + y.sum())


def log_dice(scores, y):
    return (scores.sigmoid().sum() + y.sum()).log() - (scores.sigmoid() * y).sum().log()


def picked(scores, y):
    return scores.log_softmax(1)[torch.arange(len(y)), y].mean()


def contrastive(distance, is_same):
    return (is_same * distance.square() + (1 - is_same) * (1 - distance).relu().square()).mean().float()


def info_nce(z, _):
    return F.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(len(z), device=z.device))


def triplet(z, y):
    distances, is_same = torch.cdist(z, z), y[:, None] == y
    return ((distances * is_same).amax(1) - (distances + 9 * is_same).amin(1) + 1).relu().mean()


def ordinal(scores, y):
    return BCE(scores, (y[:, None] > torch.arange(3, device=y.device)).float())


def labels(choices):
    return data(lambda i: (torch.randn(4), choices[i % len(choices)]))


def leaking(make_input, target=lambda: torch.randn(1)):
    return data(lambda _: (make_input(y := target()), y))


def pad_both(value=-100):
    return lambda samples: (padded(x for x, _ in samples), padded((y for _, y in samples), value))


def tagging(scores, y):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten())


def two_targets(loss, names):
    return config(net(), loss, TWO_TARGETS, target_properties=names)


def with_start(samples):
    rows = [x for x, _ in samples]
    return padded(rows), padded(torch.ones(len(x)) for x in rows), torch.stack([y[0] for _, y in samples])


LAST_COLUMN = leaking(lambda y: torch.cat([torch.randn(3), y]))
ONE = net(a=linear(4, 1))

FAULTS = {
    "target ignored": ("uses_targets", config(net(), lambda out, y: out.square().mean()), "the target '1' does not"),
    "own guess as the label": (
        "uses_targets",
        config(net(), lambda out, y: F.cross_entropy(out, out.argmax(1)), CLASSES),
        "does not change the loss",
    ),
    "second target ignored": ("uses_targets", two_targets(lambda out, t: F.mse_loss(out, t["y"]), ["y", "z"]), "'z'"),
    "input as the target in Lightning": (
        "uses_targets",
        config(lit(lambda m, noisy, clean: F.mse_loss(m(noisy), noisy), a=linear(4, 4)), samples=NOISY),
        "the target '1' does not",
    ),
    "negated": ("prefers_truth", config(net(), lambda out, y: -F.mse_loss(out, y)), "training maximises mse_loss"),
    "similarity": ("prefers_truth", config(net(), lambda out, y: F.cosine_similarity(out, y).mean()), "is highest"),
    "log-likelihood": ("prefers_truth", config(net(), picked, CLASSES), "is highest"),
    "overlap": ("prefers_truth", config(net(), dice, FLAGS), "is highest"),
    "overlap in Lightning": ("prefers_truth", config(lit(lambda m, x, y: dice(m(x), y)), samples=FLAGS), "is highest"),
    "overlap beside a good term": (
        "prefers_truth",
        config(net(), lambda out, y: BCE(out, y) + dice(out, y), FLAGS),
        "the loss term made by div",
    ),
    "label of -1": (
        "labels_in_range",
        config(net(), lambda out, y: -picked(out, y), labels([0, 1, 2, 0, 1, -1])),
        "the label -1 in '1' is trained as class 2",
    ),
    "label of -1 made one-hot": (
        "labels_in_range",
        config(net(), lambda out, y: F.cross_entropy(out, torch.eye(3).to(out)[y]), labels([0, 1, 2, -1])),
        "trained as class 2",
    ),
    "label among the features": ("target_leak", config(ONE, samples=LAST_COLUMN), "is channel 3 of the input '0'"),
    "window holds the forecast": (
        "target_leak",
        config(
            net(lambda m, x: m.a(x.flatten(1))[:, 0], a=linear(24, 1)),
            samples=data(lambda _: (x := torch.randn(6, 4), x[-1, 0].clone())),
        ),
        "is entry 20 of the input",
    ),
    "padded with a class": ("ignores_padding", config(net(), tagging, TAGS, pad_both(0)), "padded positions"),
    "padded with a class, classes first": (
        "ignores_padding",
        config(net(lambda m, x: m.a(x).transpose(1, 2)), F.cross_entropy, TAGS, pad_both(0)),
        "padded positions",
    ),
    "padded with a class, one step short": (
        "ignores_padding",
        config(lit(lambda m, x, y: tagging(m(x[:, :-1]), y[:, 1:])), samples=TAGS, collate=pad_both(0)),
        "padded positions",
    ),
    "mean over the padded length": (
        "ignores_padding",
        config(net(), F.l1_loss, data(lambda i: (torch.randn(length(i), 4), torch.randn(length(i), 3))), pad_both(0)),
        "padded positions",
    ),
}

WARNINGS = {
    "identifier among the targets": (two_targets(lambda out, t: F.mse_loss(out, t["y"]), ["y", "id"]), "'id'"),
    "labels beside an embedding": (
        config(net(a=linear(4, 16)), lambda z, y: (z.std(0) - 1).square().mean(), CLASSES),
        "does not change the loss",
    ),
    "contrastive views": (config(net(), info_nce, PAIRS), "does not change the loss"),
    "directions as classes": (config(net(), lambda out, y: -picked(out, y), labels([-1, 0, 1])), "as class 2"),
    "scaled copy": (config(ONE, samples=leaking(lambda y: torch.cat([torch.randn(3), 2 * y + 1]))), "a scaled copy"),
    "recall of the first step": (
        config(
            net(lambda m, x: m.a(x.flatten(1))[:, 0], a=linear(24, 1)),
            samples=data(lambda _: (x := torch.randn(6, 4), x[0, 0].clone())),
        ),
        "is entry 0 of",
    ),
    "most of the input": (
        config(net(), samples=leaking(lambda y: torch.cat([y, torch.randn(1)]), lambda: torch.randn(3))),
        "is channel 0, 1, 2",
    ),
}

CORRECT = {
    "dice": config(net(), lambda out, y: BCE(out, y) + 1 - dice(out, y), FLAGS),
    "dice in two terms": config(net(), log_dice, data(lambda i: (torch.randn(4), torch.rand(3).gt(0.2).float()))),
    "likelihood by hand": config(net(), lambda out, y: -picked(out, y), CLASSES),
    "cosine": config(net(), lambda out, y: 1 - F.cosine_similarity(out, y).mean()),
    "distance of a pair": config(
        net(lambda m, x: (m.a(x[:, 0]) - m.a(x[:, 1]).tanh()).norm(dim=1)), contrastive, PAIRS
    ),
    "energies": config(net(), lambda out, y: F.cross_entropy(-out, y), CLASSES),
    "distances to prototypes": config(
        net(lambda m, x: torch.cdist(x, m.w), a=None, w=lambda: nn.Parameter(torch.randn(3, 4))),
        lambda out, y: -picked(-out, y),
        CLASSES,
    ),
    "centres of the classes": config(
        lit(lambda m, x, y: (m(x) - m.w[y]).square().mean(), w=lambda: nn.Parameter(-torch.eye(3))), samples=CLASSES
    ),
    "fixed prototypes": config(net(), lambda z, y: -picked(z @ (1 - 2 * torch.eye(3).to(z)), y), CLASSES),
    "negative rewards": config(
        net(), lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y - 3)).mean(), CLASSES
    ),
    "triplets": config(net(lambda m, x: m.a(x).tanh()), triplet, CLASSES),
    "ordinal": config(net(), ordinal, CLASSES),
    "residual": config(net(), lambda out, y: (out + 1 - y).abs().mean()),
    "an adversarial term beside a loss by hand": config(
        net(), lambda out, y: (out - y).square().mean() - 0.1 * F.mse_loss(out, torch.zeros_like(out))
    ),
    "likelihood with a variance": config(
        net(lambda m, x: (m.a(x), m.b(x)), b=linear()),
        lambda out, y: (out[1] + (out[0] - y).square() / out[1].exp()).mean(),
    ),
    "unused label in Lightning": config(lit(lambda m, x, y: F.mse_loss(m(x), x), a=linear(4, 4)), samples=NUMBERS),
    "label of -1 masked": config(net(), lambda out, y: -picked(out[y >= 0], y[y >= 0]), labels([0, 1, 2, 0, 1, -1])),
    "model cuts the label off": config(net(lambda m, x: m.a(x[:, :3]), a=linear(3, 1)), samples=LAST_COLUMN),
    "padded with the ignored index": config(net(), tagging, TAGS, pad_both()),
    "faint regulariser": config(
        net(), lambda out, y: tagging(out, y) + 1e-4 * out.logsumexp(-1).square().mean(), TAGS, pad_both()
    ),
    "softmax over the positions": config(
        net(lambda m, x, mask: m.a(x * mask[..., None] + mask[..., None])[..., 0] + 1),
        F.cross_entropy,
        TAGS,
        with_start,
    ),
}


@pytest.mark.parametrize(("name", "values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(name, values, evidence):
    assert evidence in fails(f"trainer::{name}", values)


@pytest.mark.parametrize(("values", "text"), WARNINGS.values(), ids=WARNINGS)
def test_doubt_only_warns(values, text):
    (warning,) = clean(values)
    assert text in warning


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []
