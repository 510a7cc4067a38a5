"""A loss that couples every sample of a data set, with input gradients, in a quarter of eager's device memory.

Gradient accumulation cannot do this: no sample's gradient is known until all have gone forward. The data stays on
the host, and the device sees a micro-batch at a time.
"""

import argparse

import torch
from hardware import FIRST
from torch import nn

import fxplace

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 128), *(nn.Sequential(nn.Tanh(), nn.Linear(128, 128)) for _ in range(5)))
model.append(nn.Linear(128, 4))
data = torch.randn(8192, 32, requires_grad=True)


def step(data):
    model.zero_grad()
    loss = -torch.cov(model(data).t()).logdet()  # Spreads the samples' embeddings apart.
    loss.backward()
    return loss


def main(device):
    step(data)
    expected, data.grad = data.grad, None

    unsplit = fxplace.compile(step, devices=[device], microbatches=1, offload=False, recompute=False)
    needed = unsplit.plan(data).peak_memory[device]
    lean = fxplace.compile(step, devices=[device], memory=needed // 4)
    print(f"loss {lean(data).item():.3f}")
    print(lean.plans[0])
    print(
        f"Unsplit, the step needs {needed / 1e6:.1f} MB. This plan: {lean.plans[0].peak_memory[device] / 1e6:.1f} MB."
    )

    torch.testing.assert_close(data.grad, expected)
    print("The input gradients equal eager's.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default=FIRST)
    main(parser.parse_args().device)
