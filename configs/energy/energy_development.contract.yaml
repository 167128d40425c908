# Written by `pytest --noether-record`. To override an entry, put it under `contract:` in the config.
version: 1
datasets:
  train:
    batch:
      energy: float32[batch]
      force: float32[batch, 8, 3]
      position: float32[batch, 8, 3]
    length: 128
    sample:
      energy: float32[]
      force: float32[8, 3]
      position: float32[8, 3]
  val:
    batch:
      energy: float32[batch]
      force: float32[batch, 8, 3]
      position: float32[batch, 8, 3]
    length: 32
    sample:
      energy: float32[]
      force: float32[8, 3]
      position: float32[8, 3]
losses: [energy, force]
output:
  energy: float32[batch]
  force: float32[batch, 8, 3]
parameters:
  centres: float32[12]
  pair_energy.0.bias: float32[32]
  pair_energy.0.weight: float32[32, 12]
  pair_energy.2.bias: float32[1]
  pair_energy.2.weight: float32[1, 32]
stand_in:
  train:
    containers:
      .: {type: dict, keys: [position, energy, force]}
    fields:
      energy: {mean: -20, scale: 0.8}
      force: {mean: 0, scale: 1}
      position: {mean: 0.7, scale: 0.7}
  val:
    containers:
      .: {type: dict, keys: [position, energy, force]}
    fields:
      energy: {mean: -20, scale: 0.8}
      force: {mean: 0, scale: 1}
      position: {mean: 0.7, scale: 0.7}
