batch_size: 16
datasets:
  train: {kind: project.Clusters, size: 256, seed: 0, augment: true, pipeline: {kind: project.collate}}
  val: {kind: project.Clusters, size: 48, seed: 1, augment: false, pipeline: {kind: project.collate}}
model:
  kind: project.Potential
  width: 24
  optimizer_config:
    kind: torch.optim.Adam
    lr: 5.0e-3
    clip_grad_norm: 10.0
    schedule_config:
      kind: noether.core.schedules.LinearWarmupCosineDecaySchedule
      warmup_steps: 20
      max_value: ${model.optimizer_config.lr}
      end_value: 1.0e-5
trainer:
  loss: {kind: project.energy_and_force_loss, force_weight: 10.0}
  target_properties: [energy, force]
  max_epochs: 15
  callbacks:
    - {kind: noether.training.callbacks.OfflineLossCallback, dataset_key: val, every_n_epochs: 1}
