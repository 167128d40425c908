"""Classify handwritten digits with Lightning, torchmetrics and a one-cycle schedule."""

import lightning as L
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassAccuracy

MEAN, STD = 4.88, 6.02  # of the training split


def normalize(image):
    return (image - MEAN) / STD


def augment_and_normalize(image):
    contrast = np.random.uniform(0.8, 1.2)
    top, left = np.random.randint(3, size=2)
    shifted = F.pad(image, (1, 1, 1, 1))[:, top : top + 8, left : left + 8]
    return normalize(contrast * shifted)


class Digits(Dataset):
    def __init__(self, rows, transform):
        self.images = torch.from_numpy(rows[:, :64]).reshape(-1, 1, 8, 8)
        self.labels = torch.from_numpy(rows[:, 64]).long()
        self.transform = transform

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self.images[index]), self.labels[index]


class DigitData(L.LightningDataModule):
    def __init__(self, path, batch_size):
        super().__init__()
        self.path, self.batch_size = path, batch_size

    def setup(self, stage):
        rows = np.loadtxt(self.path, delimiter=",", dtype=np.float32)
        # Every fifth image of each class is held back.
        rows = rows[np.argsort(rows[:, 64], kind="stable")]
        held_back = np.arange(len(rows)) % 5 == 0
        self.train_set = Digits(rows[~held_back], augment_and_normalize)
        self.val_set = Digits(rows[held_back], normalize)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True, drop_last=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.batch_size)


class Classifier(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.backbone = nn.Sequential(
            nn.Conv2d(1, width, 3, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.Conv2d(width, 2 * width, 3, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
            nn.Flatten(),
        )
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(2 * width * 4 * 4, 10))
        self.train_accuracy = MulticlassAccuracy(10, average="micro")
        self.val_accuracy = MulticlassAccuracy(10, average="micro")

    def forward(self, images):
        return self.head(self.backbone(images))

    def training_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        loss = F.cross_entropy(logits, labels)
        self.train_accuracy(logits, labels)
        self.log_dict({"train_loss": loss, "train_accuracy": self.train_accuracy})
        return loss

    def validation_step(self, batch, batch_idx):
        images, labels = batch
        logits = self(images)
        self.val_accuracy.update(logits, labels)
        self.log("val_loss", F.cross_entropy(logits, labels))

    def on_validation_epoch_end(self):
        self.log("val_accuracy", self.val_accuracy.compute())
        self.val_accuracy.reset()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=self.hparams.lr, weight_decay=0.01)
        steps = self.trainer.estimated_stepping_batches
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=self.hparams.lr, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}
