batch_size: 16
datasets:
  train: {kind: project.Sentences, size: 384, seed: 0, pipeline: {kind: project.collate}}
  val: {kind: project.Sentences, size: 64, seed: 1, pipeline: {kind: project.collate}}
model:
  kind: project.LanguageModel
  width: 32
  depth: 2
  heads: 2
  dropout: 0.1
  optimizer_config:
    kind: torch.optim.AdamW
    lr: 5.0e-3
    betas: [0.9, 0.95]
    eps: 1.0e-8
    weight_decay: 0.1
    clip_grad_norm: 1.0
    schedule_config:
      kind: noether.core.schedules.LinearWarmupCosineDecaySchedule
      warmup_steps: 20
      max_value: ${model.optimizer_config.lr}
trainer:
  loss: {kind: project.next_token_loss}
  max_epochs: 8
  callbacks:
    - {kind: noether.training.callbacks.OfflineLossCallback, dataset_key: val, every_n_epochs: 1}
