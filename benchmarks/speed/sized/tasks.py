"""Models of real size, on made-up data."""

import torch

THINGS = ["The film", "This novel", "Our dinner", "The last concert of the tour", "The hotel", "That phone"]
OPINIONS = ["was a waste of money.", "was wonderful.", "let me down badly.", "made my day.", "was dull.", "was superb."]


class Noise(torch.utils.data.Dataset):
    def __init__(self, count, shape, seed=0):
        self.count, self.shape, self.seed = count, shape, seed

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(self.seed * 10**6 + range(self.count)[index])
        return torch.randn(self.shape, generator=generator), index % 4


def reviews(tokenizer):
    pairs = [(f"{thing} {opinion}", at % 2) for thing in THINGS for at, opinion in enumerate(OPINIONS)]
    return [{**tokenizer(text), "label": label} for text, label in pairs]


def sequences(count, length):
    rows = torch.randint(3, 32000, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def pretrained(name, dtype="auto"):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)


def with_lora(name, dtype="auto"):
    import peft

    return peft.get_peft_model(pretrained(name, dtype), peft.LoraConfig(task_type="CAUSAL_LM", r=8))


def small_convolution(axes, channels):
    convolution, pool = (getattr(torch.nn, f"{name}{axes}d") for name in ("Conv", "AdaptiveMaxPool"))
    layers = convolution(channels, 6, 8, stride=8), torch.nn.GELU(), pool(1), torch.nn.Flatten(), torch.nn.Linear(6, 4)
    return torch.nn.Sequential(*layers)


def table(count, columns, seed=0):
    rows = torch.randn(count, columns, generator=torch.Generator().manual_seed(seed))
    return [({f"column{at}": value for at, value in enumerate(row)}, int(row.sum() > 0)) for row in rows]


class Tabular(torch.nn.Linear):
    def forward(self, columns):
        return super().forward(torch.stack(list(columns.values()), dim=1))
