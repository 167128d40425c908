batch_size: 32
digits_file: configs/digits/digits.csv.gz  # from the root of the repository
datasets:
  train: {kind: project.Digits, path: "${digits_file}", split: train, augment: true}
  val: {kind: project.Digits, path: "${digits_file}", split: val, augment: false}
model:
  kind: project.DigitNet
  width: 16
  depth: 2
  dropout: 0.2
  optimizer_config:
    kind: torch.optim.AdamW
    lr: 5.0e-3
    weight_decay: 0.05
    schedule_config:
      kind: noether.core.schedules.LinearWarmupCosineDecaySchedule
      warmup_percent: 0.1
      max_value: ${model.optimizer_config.lr}
trainer:
  loss: {kind: torch.nn.CrossEntropyLoss, label_smoothing: 0.05}
  max_epochs: 10
  callbacks:
    - {kind: project.Accuracy, dataset_key: val, every_n_epochs: 1}
