"""A DDP script, moved over. The two lines that changed are marked.

    torchrun --standalone --nproc-per-node 2 examples/from_ddp.py

Unlike DDP's, its BatchNorm sees the whole batch, and every label weighs the same however many a rank ignores.
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import fxplace

dist.init_process_group("gloo")
own, gpus = int(os.environ["LOCAL_RANK"]), torch.cuda.device_count()
device = f"cuda:{own}" if gpus else "cpu"

torch.manual_seed(0)
points = torch.randn(640, 32)
data = TensorDataset(points, points[:, :4].argmax(1).where(points[:, 4] < 1, -100))
loader = DataLoader(data, batch_size=32, sampler=DistributedSampler(data))

model = nn.Sequential(nn.Linear(32, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 4)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

# This line and the decorator take the place of `model = DistributedDataParallel(model)`.
devices = [f"rank:{rank}/{f'cuda:{rank % gpus}' if gpus else 'cpu'}" for rank in range(dist.get_world_size())]


@fxplace.compile(devices=devices, batch="per_rank")
def step(x, y):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


for epoch in range(2):
    loader.sampler.set_epoch(epoch)
    for number, (x, y) in enumerate(loader, epoch * len(loader) + 1):
        loss = step(x.to(device), y.to(device))
        if dist.get_rank() == 0:
            print(f"step {number:3}   loss {loss.item():.4f}")
dist.destroy_process_group()
