datamodule: {kind: project.Readings, size: 320, batch_size: 16}
model: {kind: project.Line, lr: 0.05}
trainer:
  kind: lightning.Trainer
  max_epochs: 12
