datasets:
  train: {kind: energy.Clusters, size: 128, seed: 0}
  val: {kind: energy.Clusters, size: 32, seed: 1}

model:
  kind: energy.PairPotential
  width: 32
  optimizer_config: {kind: torch.optim.Adam, lr: 1.0e-2}

trainer:
  loss: {kind: energy.loss}
  target_properties: [energy, force]
  effective_batch_size: 16
  max_epochs: 40

contract:
  datasets:
    train:
      sample: {position: "float32[atoms, 3]", force: "float32[atoms, 3]"}
      batch: {position: "float32[batch, atoms, 3]"}
  output: {energy: "float32[batch]", force: "float32[batch, atoms, 3]"}
  losses: [energy, force]
  symmetries:
    - {kind: permutation, inputs: [position], dim: 1, invariant: [energy], equivariant: [force]}
    - {kind: rotation, inputs: [position], invariant: [energy], equivariant: [force]}
    - {kind: translation, inputs: [position], invariant: [energy, force]}
