# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
datasets:
  train:
    batch:
      '0': float32[batch, 1]
      '1': float32[batch, 1]
    length: 64
    sample:
      '0': float32[1]
      '1': float32[1]
losses: [loss]
output:
  value: float32[batch, 1]
parameters:
  amplitude: float32[1]
  floor: float32[1]
  rate: float32[1]
stand_in:
  train:
    containers:
      .: {type: list, keys: [0, 1]}
    fields:
      '0': {mean: 2, scale: 0.9, limits: [0, null]}
      '1': {mean: 0.9, scale: 0.5, limits: [0, null]}
