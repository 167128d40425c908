import sys

import parts

import noether

noether.train(
    {
        "datasets": {"train": {"kind": parts.Texts, "pipeline": parts.collate}},
        "model": {"kind": parts.WithLoss(), "optimizer_config": {"kind": "torch.optim.AdamW", "lr": parts.RATE}},
        "trainer": {"effective_batch_size": parts.BATCH, "max_updates": int(sys.argv[1])},
    }
)
