"""Accelerate's standard loop, with accumulation and a scheduler. The lines that are not stock are marked."""

import torch
import torch.nn.functional as F
from hardware import DEVICES
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fxplace.trainers.accelerate import Accelerator  # Changed.

accelerator = Accelerator(gradient_accumulation_steps=2, device_placement=False)  # Changed: fxplace places.
points = torch.randn(512, 32)
loader = DataLoader(TensorDataset(points, points[:, :4].argmax(1)), batch_size=64)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 4))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)
model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)


@accelerator.compile(devices=DEVICES)  # Added.
def compute_loss(x, y):
    return F.cross_entropy(model(x), y)


losses = []
for epoch in range(3):
    for x, y in loader:
        with accelerator.accumulate(model):
            accelerator.backward(loss := compute_loss(x, y))
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
    losses.append(loss.item())
    print(f"epoch {epoch}   loss {losses[-1]:.4f}")
