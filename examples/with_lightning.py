"""Lightning, with `self.log` and torchmetrics. The lines that are not stock are marked."""

import pytorch_lightning as lightning
import torch
import torch.nn.functional as F
import torchmetrics
from hardware import DEVICES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxplace.trainers.lightning import Strategy  # Added.


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=4)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = F.cross_entropy(scores := self.net(x), y)
        self.accuracy(scores, y)
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_step=False, on_epoch=True)
        return loss

    def on_train_epoch_end(self):
        losses.append(self.trainer.callback_metrics["loss"].item())


points, losses = torch.randn(512, 32), []
trainer = lightning.Trainer(
    strategy=Strategy(devices=DEVICES),  # Added.
    max_epochs=3,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
)
trainer.fit(Classifier(), DataLoader(TensorDataset(points, points[:, :4].argmax(1)), batch_size=64))
print(trainer.callback_metrics)
