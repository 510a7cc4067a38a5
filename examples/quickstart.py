"""Train a small transformer on Python's own documentation, spread over two GPUs, or else two host workers."""

import argparse
import random
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from rich.console import Console
from rich.progress import track
from torch import nn

import fxplace

BATCH, LONGEST, WIDTH = 32, 80, 128
FIRST, SECOND = {0: ["cpu:0", "cpu:1"], 1: ["cuda:0", "cpu"]}.get(torch.cuda.device_count(), ["cuda:0", "cuda:1"])


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(256, WIDTH)
        self.positions = nn.Parameter(torch.randn(LONGEST, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(4)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, tokens):
        length = tokens.shape[1]
        hidden = self.embedding(tokens) + self.positions[:length]
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        return self.head(hidden)


torch.manual_seed(0)
random.seed(0)
text = torch.tensor(list("".join(topics.values()).encode()))
model = Transformer()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)


def next_batch():
    """Each has a length of its own, as real batches do."""
    length = random.randint(LONGEST // 2, LONGEST)
    windows = text[torch.randint(len(text) - length, (BATCH, 1)) + torch.arange(length + 1)]
    return windows[:, :-1], windows[:, 1:]


# Without `placement`, the planner chooses.
@fxplace.compile(devices=[FIRST, SECOND], placement={"*": SECOND, "embedding": FIRST, "layers.0-1": FIRST})
def step(tokens, targets):
    optimizer.zero_grad()
    loss = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    return loss


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--dump", metavar="FOLDER", help="write the plan's report and graphs there")
    arguments = parser.parse_args()

    console = Console()
    for number in track(range(1, arguments.steps + 1), "training", console=console, disable=not console.is_terminal):
        tokens, targets = next_batch()
        loss = step(tokens, targets)
        if number == 1 or number % max(1, arguments.steps // 10) == 0:
            print(f"step {number:4}   loss {loss.item():.3f}   length {tokens.shape[1]}")

    plan = step.plans[-1]
    print(f"\n{plan}\n")
    for each in plan.transfers:
        if each.microbatch == 0:
            origin = f"{each.phase} of {each.module or 'the step'}"
            print(f"{each.source} -> {each.target}: {each.nbytes:,} B a micro-batch, {origin}")
    if arguments.dump:
        print(f"\nOpen {plan.dump(arguments.dump) / 'report.html'}")

    fxplace.check(step, next_batch())
    print("\nThe compiled step equals eager.\n")
    print(fxplace.benchmark(step, next_batch(), repeats=min(10, arguments.steps)))
