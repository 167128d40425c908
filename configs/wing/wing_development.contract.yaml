# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
callbacks:
  PressureError:
    pascals: float32[batch]
datasets:
  train:
    batch:
      angle: float32[batch, 1]
      position: float32[batch, 64, 3]
      pressure: float32[batch, 64, 1]
    length: 128
    sample:
      angle: float32[1]
      index: int
      position: float32[256, 3]
      pressure: float32[256, 1]
  val:
    batch:
      angle: float32[batch, 1]
      position: float32[batch, 64, 3]
      pressure: float32[batch, 64, 1]
    length: 32
    sample:
      angle: float32[1]
      index: int
      position: float32[256, 3]
      pressure: float32[256, 1]
losses: [mse]
output:
  pressure: float32[batch, 64, 1]
parameters:
  embed_angle.weight: float32[64, 1]
  embed_position.bias: float32[64]
  embed_position.weight: float32[64, 3]
  head.1.bias: float32[64]
  head.1.weight: float32[64, 64]
  head.3.bias: float32[1]
  head.3.weight: float32[1, 64]
stand_in:
  train:
    containers:
      .: {type: dict, keys: [angle, position, pressure]}
    fields:
      angle: {mean: 0, scale: 1}
      position: {mean: 0, scale: 1}
      pressure: {mean: 0, scale: 1}
  val:
    containers:
      .: {type: dict, keys: [angle, position, pressure]}
    fields:
      angle: {mean: 0, scale: 0.8}
      position: {mean: 0, scale: 1}
      pressure: {mean: 0, scale: 1}
