datamodule:
  kind: project.DigitData
  path: configs/digits/digits.csv.gz  # from the root of the repository
  batch_size: 32
model: {kind: project.Classifier, width: 16, lr: 1.0e-2}
trainer:
  kind: lightning.Trainer
  max_epochs: 10
  callbacks:
    - {kind: lightning.pytorch.callbacks.ModelCheckpoint, monitor: val_accuracy, mode: max}
