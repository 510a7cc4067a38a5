"""Train a small transformer on Python's own documentation, on every GPU there is, or else on two host workers."""

import argparse
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import nn

import fxplace

BATCH, LENGTH, WIDTH = 32, 64, 128


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        hidden = self.embedding(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, device=tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=250)
parser.add_argument("--dump", metavar="FOLDER", help="write the plan's report and graphs there")
arguments = parser.parse_args()

torch.manual_seed(0)
text = torch.tensor(list("".join(topics.values()).encode()))
model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def next_batch():
    windows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
    return windows[:, :-1], windows[:, 1:]


@fxplace.compile(devices="auto" if torch.accelerator.is_available() else ["cpu:0", "cpu:1"])
def step(tokens, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


plan = step.plan(*next_batch())
print(plan, end="\n\n")
if arguments.dump:
    print(f"Open {plan.dump(arguments.dump) / 'report.html'}\n")

console = Console()
for number in track(range(1, arguments.steps + 1), "training", console=console, disable=not console.is_terminal):
    loss = step(*next_batch())
    if number == 1 or number % max(1, arguments.steps // 10) == 0:
        print(f"step {number:4}   loss {loss.item():.3f}")

fxplace.check(step, next_batch())
print("\nThe compiled step equals eager.\n")
print(fxplace.benchmark(step, next_batch(), repeats=min(20, arguments.steps)))
