datasets:
  train:
    kind: line.Points
    pipeline:
      kind: noether.data.MultiStagePipeline

model:
  kind: line.Line
  name: line
  forward_properties: [x]
  optimizer_config:
    kind: torch.optim.SGD
    lr: 0.1

trainer:
  kind: line.LeastSquares
  effective_batch_size: 32
  max_updates: 100
  forward_properties: ${model.forward_properties}
  target_properties: [y]
  callbacks: []
