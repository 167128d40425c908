datasets:
  train: {kind: shapes.Shapes, size: 192, seed: 0}
  val: {kind: shapes.Shapes, size: 48, seed: 1}
model: {kind: shapes.Net, width: 8}
trainer:
  loss: {kind: torch.nn.CrossEntropyLoss}
