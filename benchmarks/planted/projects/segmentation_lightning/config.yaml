datamodule: {kind: project.SceneData, batch_size: 8}
model: {kind: project.UNet, width: 8, lr: 0.1}
trainer:
  kind: lightning.Trainer
  max_epochs: 10
  accumulate_grad_batches: 2
  callbacks:
    - {kind: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val_iou, mode: max}
