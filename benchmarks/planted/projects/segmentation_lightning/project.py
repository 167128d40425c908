"""Segment discs and squares with a small U-Net in Lightning. Some pixels have no label."""

import random

import lightning as L
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset
from torchmetrics.classification import MulticlassJaccardIndex

SIDE, CLASSES, UNLABELLED = 16, 3, 255
COLOURS = torch.tensor([[70.0, 90.0, 60.0], [190.0, 110.0, 70.0], [90.0, 130.0, 200.0]])
MEAN = torch.tensor([0.33, 0.38, 0.32]).view(3, 1, 1)  # of the training split, on a scale of 0 to 1
STD = torch.tensor([0.17, 0.11, 0.22]).view(3, 1, 1)


def draw(generator):
    """An 8-bit image with its channels last, as an image library gives it, and its mask."""
    mask = torch.zeros(SIDE, SIDE, dtype=torch.long)
    for label in (1, 2):
        rows, columns = (torch.arange(SIDE) - 3 - 10 * torch.rand(2, 1, generator=generator)).abs()
        distance = torch.hypot(rows[:, None], columns) if label == 1 else torch.maximum(rows[:, None], columns)
        mask[distance < 2 + 2 * torch.rand((), generator=generator)] = label
    image = COLOURS[mask] + 25 * torch.randn(SIDE, SIDE, 3, generator=generator)
    mask[torch.rand(SIDE, SIDE, generator=generator) < 0.05] = UNLABELLED
    return image.clamp(0, 255).to(torch.uint8), mask


class Scenes(Dataset):
    def __init__(self, size, seed, augment):
        generator = torch.Generator().manual_seed(seed)
        self.scenes = [draw(generator) for _ in range(size)]
        self.augment = augment

    def __len__(self):
        return len(self.scenes)

    def __getitem__(self, index):
        image, mask = self.scenes[index]
        image = image.permute(2, 0, 1) / 255
        if self.augment:
            if random.random() < 0.5:
                image, mask = image.flip(-1), mask.flip(-1)
            image = (image * random.uniform(0.9, 1.1)).clamp(0, 1)
        return (image - MEAN) / STD, mask


class SceneData(L.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.batch_size = batch_size

    def setup(self, stage):
        self.train_set = Scenes(128, seed=0, augment=True)
        self.val_set = Scenes(36, seed=1, augment=False)

    def train_dataloader(self):
        return DataLoader(self.train_set, batch_size=self.batch_size, shuffle=True)

    def val_dataloader(self):
        return DataLoader(self.val_set, batch_size=self.batch_size)


def conv(inputs, outputs):
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())


def dice_loss(logits, mask):
    labelled = (mask != UNLABELLED).unsqueeze(1)
    predicted = logits.softmax(dim=1) * labelled
    actual = F.one_hot(mask.clamp(max=CLASSES - 1), CLASSES).permute(0, 3, 1, 2) * labelled
    overlap = (predicted * actual).sum(dim=(0, 2, 3))
    dice = (2 * overlap + 1) / ((predicted + actual).sum(dim=(0, 2, 3)) + 1)
    return 1 - dice.mean()


class UNet(L.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        self.encoder = nn.ModuleList([conv(3, width), conv(width, 2 * width)])
        self.decoder = nn.Sequential(conv(3 * width, width), nn.Conv2d(width, CLASSES, 1))
        self.val_iou = MulticlassJaccardIndex(CLASSES, ignore_index=UNLABELLED)

    def forward(self, image):
        fine = self.encoder[0](image)
        coarse = self.encoder[1](F.max_pool2d(fine, 2))
        return self.decoder(torch.cat([fine, F.interpolate(coarse, scale_factor=2)], dim=1))

    def training_step(self, batch, batch_idx):
        image, mask = batch
        logits = self(image)
        loss = F.cross_entropy(logits, mask, ignore_index=UNLABELLED) + dice_loss(logits, mask)
        self.log("train_loss", loss)
        return loss

    def validation_step(self, batch, batch_idx):
        image, mask = batch
        self.val_iou.update(self(image).argmax(dim=1), mask)
        self.log("val_iou", self.val_iou)

    def configure_optimizers(self):
        lr, steps = self.hparams.lr, self.trainer.estimated_stepping_batches
        groups = [{"params": self.encoder.parameters(), "lr": lr / 2}, {"params": self.decoder.parameters()}]
        optimizer = torch.optim.SGD(groups, lr=lr, momentum=0.9, weight_decay=1e-4)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: max(0, 1 - step / steps) ** 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]
