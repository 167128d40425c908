"""A causal transformer that predicts the next token of padded sentences from a random grammar."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset

PAD, VOCABULARY, MAX_LENGTH, IGNORE = 0, 24, 20, -100


class Sentences(Dataset):
    """Each token is followed by one of three others."""

    def __init__(self, size, seed):
        successors = torch.randint(1, VOCABULARY, (VOCABULARY, 3), generator=torch.Generator().manual_seed(99))
        generator = torch.Generator().manual_seed(seed)
        tokens = torch.randint(1, VOCABULARY, (size, MAX_LENGTH), generator=generator)
        for step in range(1, MAX_LENGTH):
            tokens[:, step] = successors[tokens[:, step - 1], torch.randint(3, (size,), generator=generator)]
        lengths = torch.randint(10, MAX_LENGTH + 1, (size,), generator=generator)
        self.sentences = [row[:length] for row, length in zip(tokens, lengths, strict=True)]

    def __len__(self):
        return len(self.sentences)

    def __getitem__(self, index):
        sentence = self.sentences[index]
        return {"tokens": sentence[:-1], "labels": sentence[1:]}


def collate(samples):
    return {
        "tokens": pad_sequence([sample["tokens"] for sample in samples], batch_first=True, padding_value=PAD),
        "labels": pad_sequence([sample["labels"] for sample in samples], batch_first=True, padding_value=IGNORE),
    }


class Block(nn.Module):
    def __init__(self, width, heads, dropout):
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, x):
        batch, length, width = x.shape
        q, k, v = self.qkv(self.attention_norm(x)).view(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training else 0.0
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).reshape(batch, length, width))
        return x + self.mlp(self.mlp_norm(x))


class LanguageModel(nn.Module):
    def __init__(self, width, depth, heads, dropout):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width, padding_idx=PAD)
        self.positions = nn.Embedding(MAX_LENGTH, width)
        self.blocks = nn.Sequential(*[Block(width, heads, dropout) for _ in range(depth)])
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x)))


def next_token_loss(logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels, ignore_index=IGNORE)
