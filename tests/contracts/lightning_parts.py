import lightning
import torch
from torch.utils.data import DataLoader

from tests.contracts.parts import BUILT, Pairs


class Data(lightning.LightningDataModule):
    def __init__(self):
        super().__init__()
        BUILT.append(self)

    def train_dataloader(self):
        return DataLoader(Pairs(), batch_size=8, shuffle=True)


class DataWithValidation(Data):
    def val_dataloader(self):
        return DataLoader(Pairs(ordered=True), batch_size=8)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 1)

    def forward(self, x):
        return self.layer(x.square()).squeeze(-1)

    def training_step(self, batch, _):
        return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch, _):
        self.log("error", self.training_step(batch, 0))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
