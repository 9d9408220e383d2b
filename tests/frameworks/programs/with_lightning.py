"""Lightning's Trainer. With several devices it starts its own ranks."""

import sys

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Classifier(lightning.LightningModule):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Dropout(), nn.Linear(32, 4))

    def training_step(self, batch, index):
        loss = self.validation_step(batch, index)
        return loss / self.trainer.world_size if self.bug == "divided" else loss

    def validation_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.layers(batch[0]), batch[1])
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        is_faster = self.bug == "rate" and self.global_rank == 1
        return torch.optim.AdamW(self.parameters(), lr=2e-2 if is_faster else 1e-2)


def train(devices, bug=""):
    lightning.seed_everything(0)
    data = TensorDataset(torch.randn(256, 16), torch.randint(4, (256,)))
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=devices,
        max_steps=5,
        gradient_clip_val=1.0,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(bug), DataLoader(data, 8, shuffle=True), DataLoader(data, 8))


if __name__ == "__main__":
    train(int(sys.argv[1]), *sys.argv[2:])
