"""A loop that runs until every row has stopped, over two devices. Each number of turns is captured once."""

import torch
from hardware import DEVICES, FIRST, SECOND
from torch import nn

import fxplace

STOP, LONGEST = 0, 8
torch.manual_seed(0)
model = nn.ModuleDict({"embedding": nn.Embedding(3, 16), "cell": nn.GRUCell(16, 16), "head": nn.Linear(16, 3)})
optimizer = torch.optim.SGD(model.parameters(), lr=0.02)


@fxplace.compile(devices=DEVICES, placement={"*": FIRST, "head": SECOND})
def step(tokens, state):
    """Teaches the model to stop soon."""
    optimizer.zero_grad()
    done = torch.zeros_like(tokens, dtype=torch.bool)
    loss, turns = 0, 0
    while turns < LONGEST and not done.all():
        state = model.cell(model.embedding(tokens), state)
        logits = model.head(state)
        loss = loss - (logits.log_softmax(-1)[:, STOP] * ~done).mean()
        tokens = logits.argmax(-1)
        done = done | (tokens == STOP)
        turns += 1
    loss.backward()
    optimizer.step()
    return loss, turns


def next_batch():
    return torch.randint(1, 3, (4,)), torch.randn(4, 16)


for _ in range(12):
    loss, turns = step(*next_batch())
    print(f"{turns} turns, loss {loss.item():.3f}, {len(step.plans)} plans so far")
fxplace.check(step, next_batch())
print("The compiled step equals eager.")
