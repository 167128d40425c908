# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
datasets:
  train:
    batch:
      '0': float32[batch, 1, 16, 16]
      '1': int64[batch]
    length: 192
    sample:
      '0': float32[1, 16, 16]
      '1': int
  val:
    batch:
      '0': float32[batch, 1, 16, 16]
      '1': int64[batch]
    length: 48
    sample:
      '0': float32[1, 16, 16]
      '1': int
losses: [loss]
output:
  value: float32[batch, 3]
parameters:
  features.0.bias: float32[8]
  features.0.weight: float32[8, 1, 3, 3]
  features.2.bias: float32[16]
  features.2.weight: float32[16, 8, 3, 3]
  head.bias: float32[3]
  head.weight: float32[3, 1024]
stand_in:
  train:
    containers:
      .: {type: list, keys: [0, 1]}
    fields:
      '0': {mean: 0.2, scale: 0.4}
      '1': {range: [0, 2]}
  val:
    containers:
      .: {type: list, keys: [0, 1]}
    fields:
      '0': {mean: 0.2, scale: 0.4}
      '1': {range: [0, 2]}
