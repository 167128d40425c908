# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
datasets:
  train:
    batch:
      index: int64[batch]
      x: float32[batch, 1]
      y: float32[batch, 1]
    length: 32
    sample:
      index: int
      x: float32[1]
      y: float32[1]
losses: [mse]
output:
  y: float32[batch, 1]
parameters:
  linear.bias: float32[1]
  linear.weight: float32[1, 1]
stand_in:
  train:
    containers:
      .: {type: dict, keys: [index, x, y]}
    fields:
      index: {range: [0, 31]}
      x: {mean: 0, scale: 0.6, limits: [-1, 1]}
      y: {mean: 1, scale: 1}
