"""Token sequences and a tokenizer that needs no download."""

import torch
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

WORDS = ["[PAD]", "[UNK]", "[MASK]", *(f"w{number}" for number in range(21))]


def tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]", unk_token="[UNK]", mask_token="[MASK]")


def sentences(classes=0, length=None):
    generator, rows = torch.Generator().manual_seed(0), []
    for index in range(32):
        low = 3 + 7 * (index % (classes or 3))
        words = torch.randint(low, low + 7, (length or 8 + index % 5,), generator=generator).tolist()
        label = {"label": index % classes} if classes else {}
        rows.append({"input_ids": words, "attention_mask": [1] * len(words), **label})
    return rows
