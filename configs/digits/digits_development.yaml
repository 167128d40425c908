datasets:
  train:
    kind: digits.Digits
    dataset_wrappers:  # both splits shuffle with one seed, so they share no sample
      - {kind: noether.data.ShuffleWrapper, seed: 0}
      - {kind: noether.data.SubsetWrapper, end_percent: 0.8}
    dataset_normalizers:  # measured on this split
      image:
        kind: noether.data.preprocessors.normalizers.MeanStdNormalization
        mean: 4.887
        std: 6.017
    pipeline:
      kind: noether.data.MultiStagePipeline
  val:
    kind: digits.Digits
    dataset_wrappers:
      - {kind: noether.data.ShuffleWrapper, seed: 0}
      - {kind: noether.data.SubsetWrapper, start_percent: 0.8}
    dataset_normalizers: ${datasets.train.dataset_normalizers}
    pipeline: ${datasets.train.pipeline}

model:
  kind: digits.DigitNet
  name: digit_net
  width: 16
  forward_properties: [image]
  optimizer_config:
    kind: torch.optim.AdamW
    lr: 1.0e-2
    weight_decay: 0.05
    schedule_config:
      kind: noether.core.schedules.LinearWarmupCosineDecaySchedule
      warmup_percent: 0.1
      max_value: ${model.optimizer_config.lr}

trainer:
  kind: digits.Classification
  effective_batch_size: 32
  max_epochs: 10
  forward_properties: ${model.forward_properties}
  target_properties: [label]
  callbacks:
    - kind: digits.Accuracy
      dataset_key: val
      every_n_epochs: 1
    - kind: noether.core.callbacks.CheckpointCallback
      every_n_epochs: 5
