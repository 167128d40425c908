batch_size: 16
datasets:
  train: {kind: project.Readings, size: 256, seed: 0}
  val: {kind: project.Readings, size: 64, seed: 1}
model:
  kind: project.Line
  optimizer_config:
    kind: torch.optim.SGD
    lr: 0.05
    momentum: 0.5
    schedule_config: {kind: torch.optim.lr_scheduler.StepLR, step_size: 4, gamma: 0.5, interval: epoch}
trainer:
  loss: {kind: project.squared_error}
  max_epochs: 12
  callbacks:
    - {kind: noether.training.callbacks.OfflineLossCallback, dataset_key: val, every_n_epochs: 1}
