"""Targets that are the input, moved along."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.checks.harness import fails
from tests.checks.model_parts import TEXT, WORDS, attention, clean, config, data, linear, lit, net, tokens

PARTS = {"table": lambda: nn.Embedding(WORDS, 4), "a": linear(4, WORDS)}


def recurrent(prepare=lambda x: x, **arguments):
    def forward(m, x):
        return m.a(m.rnn(m.table(prepare(x)))[0].unflatten(2, (-1, 4)).sum(2))

    return net(forward, rnn=lambda: nn.GRU(4, 4, **{"batch_first": True} | arguments), **PARTS)


def attending(may_see):
    def forward(m, x):
        places = torch.arange(x.shape[1], device=x.device)
        return m.a(m.encoder(m.table(x), ~may_see(places[:, None], places)))

    return net(forward, encoder=attention, **PARTS)


def shifted(steps, prompt=0):
    def loss(scores, x):
        labels = x[:, steps:].clone()
        labels[:, :prompt] = -100
        return F.cross_entropy(scores[:, : labels.shape[1]].transpose(1, 2), labels)

    return loss


def by_hand(scores, x):
    return -scores[:, :-1].log_softmax(2).gather(2, x[:, 1:, None]).mean()


def time_first(scores, x):
    return F.cross_entropy(scores[:-1].flatten(0, 1), x[1:].flatten())


def autoencoder(m, x):
    return m.a(m.decoder(m.table(x), m.encoder(m.table(x))[1])[0])


def forecaster(padding):
    model = net(lambda m, x: m.a(F.pad(x.mT, padding)).mT, a=lambda: nn.Conv1d(2, 2, 3))
    return config(model, samples=data(lambda _: ((x := torch.randn(9, 2))[:-1], x[1:])))


def stacked_by_time(samples):
    return torch.stack(samples, dim=1)


def step(m, x, y):
    return F.cross_entropy(m.a(x).flatten(0, 1), y.flatten())


FAULTS = {
    "no causal mask": (config(attending(lambda t, s: s + t >= 0), shifted(1), TEXT), "the model sees that position"),
    "mask off by one": (config(attending(lambda t, s: s <= t + 1), shifted(1), TEXT), "the model sees that position"),
    "both ways": (config(recurrent(bidirectional=True), shifted(1), TEXT), "the model sees that position"),
    "loss by hand": (config(recurrent(bidirectional=True), by_hand, TEXT), "the model sees that position"),
    "time first": (
        config(recurrent(bidirectional=True, batch_first=False), time_first, TEXT, stacked_by_time),
        "the model sees that position",
    ),
    "in Lightning": (
        config(lit(step, a=recurrent(bidirectional=True)), samples=data(lambda _: ((x := tokens(9))[:-1], x[1:]))),
        "the model sees that position",
    ),
    "centred convolution": (forecaster((1, 1)), "at t + 1, and the model sees"),
    "shifted twice": (config(recurrent(), shifted(2), TEXT), "the token after next"),
    "not shifted": (config(recurrent(), shifted(0), TEXT), "which a causal model has just read"),
}

CORRECT = {
    "causal mask": config(attending(lambda t, s: s <= t), shifted(1), TEXT),
    "prompt that is read both ways": config(attending(lambda t, s: (s <= t) | (s < 5)), shifted(1, prompt=4), TEXT),
    "loss by hand": config(recurrent(), by_hand, TEXT),
    "time first": config(recurrent(batch_first=False), time_first, TEXT, stacked_by_time),
    "causal convolution": forecaster((2, 0)),
    "model that shifts its input": config(recurrent(lambda x: F.pad(x[:, :-1], (1, 0))), shifted(0), TEXT),
    "two tokens ahead as well": config(recurrent(), lambda out, x: shifted(1)(out, x) + shifted(2)(out, x), TEXT),
    "autoencoder of tokens": config(net(lambda m, x: m.a(m.table(x)), **PARTS), shifted(0), TEXT),
    "autoencoder of sequences": config(recurrent(bidirectional=True), shifted(0), TEXT),
}


@pytest.mark.parametrize(("values", "evidence"), FAULTS.values(), ids=FAULTS)
def test_fault(values, evidence):
    assert evidence in fails("trainer::next_step", values)


def test_a_decoder_behind_an_encoder_only_warns():
    layers = dict.fromkeys(("encoder", "decoder"), lambda: nn.GRU(4, 4, batch_first=True))
    (warning,) = clean(config(net(autoencoder, **layers, **PARTS), shifted(1), TEXT))
    assert "right only for an autoencoder" in warning


@pytest.mark.parametrize("values", CORRECT.values(), ids=CORRECT)
def test_look_alike(values):
    assert clean(values) == []
