batch_size: 8
datasets:
  train: {kind: project.Wings, size: 128, seed: 0, augment: true, pipeline: {kind: project.collate}}
  val: {kind: project.Wings, size: 32, seed: 1, augment: false, pipeline: {kind: project.collate}}
model:
  kind: project.PressureNet
  width: 32
  optimizer_config:
    kind: torch.optim.AdamW
    lr: 1.0e-2
    weight_decay: 0.01
    clip_grad_norm: 1.0
    schedule_config: {kind: torch.optim.lr_scheduler.CosineAnnealingLR, T_max: 20, interval: epoch}
trainer:
  loss: {kind: project.masked_mse}
  target_properties: [pressure, mask]
  max_epochs: 20
  callbacks:
    - {kind: project.PressureError, dataset_key: val, every_n_epochs: 1}
