import lightning
import parts
import torch


class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return parts.loader()

    def val_dataloader(self):
        return parts.loader(held_out=True)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = parts.WithLoss()

    def training_step(self, batch):
        return self.net(**batch)["loss"]

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), parts.RATE)
