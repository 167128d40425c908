datamodule: {kind: module.Data}
model: {kind: module.Module}
trainer: {max_steps: 100000}
