"""Forward on one device and backward on another. Only the file beside this one says so."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import fxplace

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
x, y = torch.randn(64, 32), torch.randint(10, (64,))


@fxplace.compile(devices=["cpu:0", "cpu:1"], placement=Path(__file__).with_suffix(".toml"), microbatches=4)
def step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    return loss


print("losses:", [round(step(x, y).item(), 3) for _ in range(5)])
print(step.plans[0])
fxplace.check(step, (x, y))
print("The compiled step equals eager.")
