datasets:
  train: {kind: parts.Texts, pipeline: parts.collate}
  val: {kind: parts.Texts, held_out: true, pipeline: parts.collate}
model: {kind: parts.WithLoss, optimizer_config: {kind: torch.optim.AdamW, lr: 3.0e-4}}
trainer: {effective_batch_size: 16, max_updates: 100000}
