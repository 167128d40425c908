import torch
from torch import nn

from tests.checks.model.cases import correct, doubt, each, fault
from tests.checks.model.parts import convolved
from tests.checks.model_parts import (
    RAGGED,
    attention,
    config,
    data,
    length,
    linear,
    masked_mean,
    net,
    with_mask,
)


def padded_by_the_dataset(index):
    mask = torch.arange(16) < length(index)
    return torch.randn(16, 4) * mask[:, None], mask, torch.randn(3)


PREPADDED = data(padded_by_the_dataset)


def fixed_length(polarity):
    def forward(m, x, mask):
        return m.a(masked_mean(m.encoder(x + m.places, src_key_padding_mask=polarity(mask)), mask))

    return net(forward, encoder=attention, places=lambda: nn.Parameter(torch.randn(16, 4)))


CASES = {
    "mean over marked padding": fault(
        "ignores_padding",
        config(net(lambda m, x, mask: m.a(x).mean(1)), samples=PREPADDED),
        "removing it changes the output",
    ),
    "attention over padding at one length": fault(
        "ignores_padding",
        config(fixed_length(torch.zeros_like), samples=PREPADDED),
        "writing into it changes the output",
    ),
    "mask of the wrong polarity": fault(
        "ignores_padding", config(fixed_length(lambda mask: mask), samples=PREPADDED), "the padding that '1' marks"
    ),
    "wide border": doubt(
        "ignores_padding", config(convolved(masked_mean, 31), samples=PREPADDED), "perhaps only through"
    ),
    "relies on zeros": correct(
        "ignores_padding", config(net(lambda m, x, mask: m.a(x.sum(1) / mask.sum(1, True))), samples=PREPADDED)
    ),
    "masked attention at one length": correct(
        "ignores_padding", config(fixed_length(torch.logical_not), samples=PREPADDED)
    ),
    "flattened": correct(
        "ignores_padding",
        config(net(lambda m, x, mask: m.a(x.flatten(1)) * mask.sum(1, True), a=linear(64)), samples=PREPADDED),
        "undecided",
    ),
    "padded on the left": correct(
        "ignores_padding",
        config(
            net(lambda m, x, mask: masked_mean(m.a(x), mask)),
            samples=RAGGED,
            collate=lambda samples: [each.flip(1) for each in with_mask([(x.flip(0), y.flip(0)) for x, y in samples])],
        ),
    ),
}


@each(CASES)
def test_case(holds):
    holds()
