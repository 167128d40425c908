datasets:
  train: {kind: parts.Texts, pipeline: parts.collate}
  val: {kind: parts.Texts, held_out: true, pipeline: parts.collate}
model: {kind: parts.WithLoss}
trainer:
  kind: transformers.Trainer
  args: {learning_rate: 3.0e-4, per_device_train_batch_size: 16, eval_strategy: epoch, max_steps: 100000}
