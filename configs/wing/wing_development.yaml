datasets:
  train:
    kind: wing.Wings
    split: train
    num_samples: 128
    dataset_normalizers:  # measured on this split
      angle:
        kind: noether.data.preprocessors.normalizers.MeanStdNormalization
        mean: [2.799]
        std: [2.913]
      position:
        kind: noether.data.preprocessors.normalizers.MeanStdNormalization
        mean: [-0.0019, -0.0118, -0.0009]
        std: [0.3542, 1.725, 0.1059]
      pressure:
        kind: noether.data.preprocessors.normalizers.MeanStdNormalization
        mean: [-489.4]
        std: [856.4]
    pipeline:
      kind: wing.SurfaceSampling
      num_points: 64
  val:
    kind: wing.Wings
    split: val
    num_samples: 32
    dataset_normalizers: ${datasets.train.dataset_normalizers}
    pipeline:
      kind: wing.SurfaceSampling
      num_points: 64
      seed: 0  # every evaluation sees the same points

model:
  kind: wing.PressureNet
  name: pressure_net
  width: 64
  forward_properties: [position, angle]
  optimizer_config:
    kind: torch.optim.AdamW
    lr: 1.0e-2
    weight_decay: 0.01
    clip_grad_norm: 1.0
    schedule_config:
      kind: noether.core.schedules.LinearWarmupCosineDecaySchedule
      warmup_percent: 0.1
      max_value: ${model.optimizer_config.lr}

trainer:
  kind: wing.PressureTrainer
  effective_batch_size: 8
  max_epochs: 30
  forward_properties: ${model.forward_properties}
  target_properties: [pressure]
  callbacks:
    - kind: wing.PressureError
      dataset_key: val
      every_n_epochs: 5
