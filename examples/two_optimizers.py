"""A model in two parts, each with its own device and its own optimizer."""

import torch
import torch.nn.functional as F
from hardware import DEVICES, FIRST, SECOND
from torch import nn

import fxplace

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 8))
decoder = nn.Sequential(nn.Linear(8, 128), nn.GELU(), nn.Linear(128, 64))
optimizers = [torch.optim.AdamW(encoder.parameters(), lr=1e-2), torch.optim.SGD(decoder.parameters(), lr=0.5)]
x = torch.randn(64, 64)


@fxplace.compile(
    devices=DEVICES,
    models={"encoder": encoder, "decoder": decoder},
    placement={"encoder": FIRST, "decoder": SECOND},
    microbatches=4,
)
def step(x):
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss = F.mse_loss(decoder(encoder(x)), x)
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
    return loss


print("losses:", [round(step(x).item(), 3) for _ in range(5)])
print(step.plans[0])
fxplace.check(step, (x,))
print("The compiled step equals eager.")
