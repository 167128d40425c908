datamodule: {kind: project.ClusterData, batch_size: 16}
model: {kind: project.Potential, width: 24, lr: 5.0e-3, force_weight: 10.0, ema_decay: 0.9}
trainer:
  kind: lightning.Trainer
  max_epochs: 15
  gradient_clip_val: 10.0
