"""One text classifier, for every way of describing a project. TOPICS_SIZE chooses its size."""

import os

import torch
from torch import nn

SIZES = {"small": (512, 16, 100, 32, 1), "large": (200_000, 96, 16_000, 256, 4)}
COUNT, LENGTH, WORDS, WIDTH, DEPTH = SIZES[os.environ["TOPICS_SIZE"]]
TOPICS, BATCH, RATE = 4, 16, 3e-4


class Texts(torch.utils.data.Dataset):
    def __init__(self, held_out=False):
        self.numbers = range(COUNT, COUNT + min(COUNT // 8, 256)) if held_out else range(COUNT)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.numbers[index])
        topic, length = (int(torch.randint(count, (), generator=generator)) for count in (TOPICS, LENGTH // 2))
        words = torch.randint(1, WORDS // TOPICS, (LENGTH - length,), generator=generator)
        return {"tokens": words * TOPICS + topic, "labels": topic}


def collate(samples):
    tokens = nn.utils.rnn.pad_sequence([sample["tokens"] for sample in samples], batch_first=True)
    return {"tokens": tokens, "labels": torch.tensor([sample["labels"] for sample in samples])}


def loader(held_out=False):
    return torch.utils.data.DataLoader(Texts(held_out), BATCH, shuffle=not held_out, collate_fn=collate)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(WORDS, WIDTH), nn.Embedding(LENGTH, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, DEPTH, enable_nested_tensor=False)
        self.head = nn.Linear(WIDTH, TOPICS)

    def forward(self, tokens):
        x = self.words(tokens) + self.places(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.encoder(x, src_key_padding_mask=tokens == 0)[:, 0])


class WithLoss(Classifier):
    def forward(self, tokens, labels):
        logits = super().forward(tokens)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}
