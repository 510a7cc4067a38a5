"""Train the quick start's model with and without a delayed update, and plot each loss against time."""

import argparse
import time

import torch
import torch.nn.functional as F
from hardware import FIRST, SECOND
from matplotlib.figure import Figure
from quickstart import Transformer, next_batch

import fxplace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=150)
parser.add_argument("--plot", default="stream.png", metavar="FILE")
arguments = parser.parse_args()
batches = [next_batch() for _ in range(arguments.steps)]


def train(staleness):
    """The seconds from the start of training to each result, and the losses."""
    torch.manual_seed(0)
    model = Transformer()
    optimizer = torch.optim.AdamW(model.parameters())
    placement = {"*": SECOND, "embedding": FIRST, "layers.0-1": FIRST}

    @fxplace.compile(devices=[FIRST, SECOND], placement=placement, microbatches=2)
    def step(tokens, targets):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss

    optimizer.param_groups[0]["lr"] = 0.0  # These calls only compile, so that the plot shows training alone.
    list(step.stream(batches[:3], staleness=staleness))
    optimizer.param_groups[0]["lr"] = 1e-3
    optimizer.state.clear()

    seconds, losses, start = [], [], time.perf_counter()
    for loss in step.stream(batches, staleness=staleness):
        losses.append(loss.item())
        seconds.append(time.perf_counter() - start)
    return seconds, losses


curves = {"staleness=0, as eager": train(0), "staleness=1, PipeDream-2BW": train(1)}
figure = Figure(figsize=(7, 4), layout="constrained")
axes = figure.add_subplot(xlabel="seconds", ylabel="loss")
for label, (seconds, losses) in curves.items():
    axes.plot(seconds, losses, label=label)
    print(f"{label}: {seconds[-1]:.1f} s, and the last ten losses average {torch.tensor(losses[-10:]).mean():.3f}")
axes.legend()
figure.savefig(arguments.plot)
print(f"Open {arguments.plot}")
