datasets:
  train: {kind: search.readings, size: 64}

model:
  kind: search.Decay
  optimizer_config: {kind: search.RandomSearch, lr: 0.05}

trainer:
  loss: {kind: torch.nn.MSELoss}
  effective_batch_size: 64
  max_updates: 400
