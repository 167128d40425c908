datamodule: {kind: project.WingData, size: 160, batch_size: 8}
model: {kind: project.PointNet, width: 32, lr: 1.0e-2}
trainer:
  kind: lightning.Trainer
  max_epochs: 20
  gradient_clip_val: 1.0
  callbacks:
    - {kind: lightning.pytorch.callbacks.EarlyStopping, monitor: val_rmse, mode: min, patience: 6}
