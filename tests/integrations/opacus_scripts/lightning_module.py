"""A Lightning module that makes its own optimizer private."""

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from opacus import PrivacyEngine
from opacus.lightning import DPLightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Images(pl.LightningDataModule):
    def setup(self, stage):
        self.images = TensorDataset(torch.rand(96, 1, 6, 6), torch.randint(10, (96,)))

    def train_dataloader(self):
        return DataLoader(self.images, batch_size=32)

    test_dataloader = train_dataloader


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(64, 10))

    def forward(self, x):
        return self.layers(x)

    def configure_optimizers(self):
        wrapped, optimizer, _ = engine.make_private(
            module=self,
            optimizer=torch.optim.SGD(self.parameters(), lr=0.1),
            data_loader=self.trainer.datamodule.train_dataloader(),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )
        self.kept = [wrapped]
        return optimizer

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    test_step = training_step


net, engine, data = Classifier(), PrivacyEngine(accountant="rdp"), DPLightningDataModule(Images())
trainer = pl.Trainer(max_epochs=2, limit_val_batches=0, accelerator="cpu", barebones=True)
trainer.fit(net, data)
trainer.test(net, data, verbose=False)
epsilon = engine.get_epsilon(1e-5)
