datasets:
  train: {kind: shapes.Shapes, size: 192, seed: 0}
  val: {kind: shapes.Shapes, size: 48, seed: 1}
model:
  kind: shapes.Net
  width: 8
  optimizer_config: {kind: torch.optim.AdamW, lr: 3.0e-3}
trainer:
  loss: {kind: torch.nn.CrossEntropyLoss}
  max_epochs: 10
  callbacks:
    - {kind: noether.training.callbacks.OfflineLossCallback, dataset_key: val, every_n_epochs: 1}
