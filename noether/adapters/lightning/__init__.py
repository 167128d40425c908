"""A LightningModule and Lightning's trainer, as a `Model` and a `BaseTrainer`. Imported only when a config has one."""
