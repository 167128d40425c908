# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
callbacks:
  Accuracy:
    correct: float32[batch]
datasets:
  train:
    batch:
      image: float32[batch, 1, 8, 8]
      index: int64[batch]
      label: int64[batch]
    length: 1437
    sample:
      image: float32[1, 8, 8]
      index: int
      label: int64[]
  val:
    batch:
      image: float32[batch, 1, 8, 8]
      index: int64[batch]
      label: int64[batch]
    length: 360
    sample:
      image: float32[1, 8, 8]
      index: int
      label: int64[]
losses: [cross_entropy]
output:
  logits: float32[batch, 10]
parameters:
  layers.0.bias: float32[16]
  layers.0.weight: float32[16, 1, 3, 3]
  layers.2.bias: float32[32]
  layers.2.weight: float32[32, 16, 3, 3]
  layers.6.bias: float32[10]
  layers.6.weight: float32[10, 512]
stand_in:
  train:
    containers:
      .: {type: dict, keys: [index, image, label]}
    fields:
      image: {mean: 0, scale: 1}
      index: {range: [0, 1700]}
      label: {range: [0, 9]}
  val:
    containers:
      .: {type: dict, keys: [index, image, label]}
    fields:
      image: {mean: 0, scale: 1}
      index: {range: [1, 1700]}
      label: {range: [0, 9]}
