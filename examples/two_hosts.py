"""Train a model whose halves live in two processes, and resume from its checkpoint if there is one.

On one machine:

    torchrun --standalone --nproc-per-node 2 examples/two_hosts.py

On two, where FIRST is the first machine's address, and N is 0 on that machine and 1 on the other:

    torchrun --nnodes 2 --node-rank N --master-addr FIRST --master-port 29500 examples/two_hosts.py
"""

import argparse
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import fxplace

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--checkpoint", type=Path, help="a file on the first machine, saved every ten steps")
parser.add_argument("--timeout", type=float, default=60, help="seconds to wait for the other process")
arguments = parser.parse_args()

dist.init_process_group("gloo")
is_first = dist.get_rank() == 0
own, devices = int(os.environ["LOCAL_RANK"]), [None, None]
dist.all_gather_object(devices, f"rank:{dist.get_rank()}/{f'cuda:{own}' if own < torch.cuda.device_count() else 'cpu'}")

torch.manual_seed(0)
model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.GELU()) for _ in range(4)))
optimizer = torch.optim.AdamW(model.parameters())


@fxplace.compile(
    devices=devices, placement={"0-1": devices[0], "2-3": devices[1]}, microbatches=4, timeout=arguments.timeout
)
def step(x, y):
    optimizer.zero_grad()
    loss = F.mse_loss(model(x), y)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


def batch(number):
    """Every rank needs the same whole batch."""
    x = torch.randn(64, 128, generator=torch.Generator().manual_seed(number))
    return x, x.relu()


def resume(path):
    """Rank 0's initial state wins, so it alone reads the file. Returns the number of steps done."""
    done = [0]
    if is_first and path and path.exists():
        weights, moments, done[0] = torch.load(path)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    dist.broadcast_object_list(done)
    return done[0]


def save(path, done):
    if is_first:
        draft = path.with_name(f"{path.name}.draft")
        torch.save((model.state_dict(), optimizer.state_dict(), done), draft)
        draft.replace(path)


try:
    for number in range(resume(arguments.checkpoint) + 1, arguments.steps + 1):
        loss = step(*batch(number))
        if is_first:
            print(f"step {number:4}   loss {loss.item():.7f}", flush=True)
        if arguments.checkpoint and number % 10 == 0:
            save(arguments.checkpoint, number)
except fxplace.PeerError as error:
    sys.exit(f"PeerError on rank {dist.get_rank()}: {error}")
dist.destroy_process_group()
