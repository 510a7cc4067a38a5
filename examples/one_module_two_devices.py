"""One module reads two batches on two devices at once. The losses are added, and its weights are updated once."""

import torch
import torch.nn.functional as F
from hardware import DEVICES, FIRST, SECOND
from torch import nn

import fxplace

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 10))
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
batch = torch.randn(64, 32), torch.randint(10, (64,)), torch.randn(48, 32)


@fxplace.compile(devices=DEVICES, microbatches=1)
def step(labelled, labels, unlabelled):
    optimizer.zero_grad()
    with fxplace.on(FIRST):
        error = F.cross_entropy(model(labelled), labels)
    with fxplace.on(SECOND):
        logits = model(unlabelled)
        entropy = F.cross_entropy(logits, logits.softmax(-1))
    loss = error + 0.1 * entropy
    loss.backward()
    optimizer.step()
    return loss


print("losses:", [round(step(*batch).item(), 3) for _ in range(5)])
print(step.plans[0])
fxplace.check(step, batch)
print("The compiled step equals eager.")
