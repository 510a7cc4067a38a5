"""The host's time for a step on GPUs, as a share of eager's on one. With small kernels, that is the step's time.

With no GPU, run it on the null GPU, whose kernels take no time: `make bench-cuda-host`.
"""

import functools
import itertools
import random

import torch
import torch.nn.functional as F
from rounds import as_text, interleave, speedup
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM
from workloads import Workload

import fxplace

PIPELINE = {"devices": ["cuda:0", "cuda:1"], "placement": {"0-1": "cuda:0", "2-3": "cuda:1"}, "microbatches": 8}
FOUR = {
    "devices": [f"cuda:{index}" for index in range(4)],
    "placement": {str(index): f"cuda:{index}" for index in range(4)},
    "microbatches": 16,
}
PLAIN = {"one GPU, one micro-batch": {"devices": ["cuda:0"], "microbatches": 1}, "two GPUs, 8 micro-batches": PIPELINE}
WITH_GRAPHS = PLAIN | {"four GPUs, 16 micro-batches": FOUR}
CASES = PLAIN | {f"{name}, CUDA graphs": each | {"cuda_graphs": True} for name, each in WITH_GRAPHS.items()}


def bound(settings=None, dropout=0.0):
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(256, 4, 1024, dropout, batch_first=True) for _ in range(4))
    ).cuda()
    workload = Workload(model, F.mse_loss, *torch.zeros(2, 16, 64, 256, device="cuda"))
    step = workload.step()
    if settings:
        step = fxplace.compile(step, cost_model=fxplace.CostModel.preset("h100-nvlink"), **settings)
    return functools.partial(step, workload.x, workload.y)


def llama(settings=None, lengths=(16,)):
    """Its step is nearly all Python, which runs on every call."""
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=16, **sizes)).cuda()
    batches = (torch.zeros(2, length, dtype=torch.long, device="cuda") for length in itertools.cycle(lengths))
    optimizer = torch.optim.AdamW(model.train().parameters())

    def step(tokens):
        optimizer.zero_grad()
        outputs = model(tokens, labels=tokens)
        outputs.loss.backward()
        optimizer.step()
        return outputs.loss

    costs = fxplace.CostModel.preset("h100-nvlink")
    run = fxplace.compile(step, cost_model=costs, **settings) if settings else step
    return lambda: run(next(batches))


def main():
    one = {"devices": ["cuda:0"], "microbatches": 1}
    works = {"eager": llama(), "one GPU": llama(one), "one GPU, CUDA graphs": llama(one | {"cuda_graphs": True})}
    works["new lengths"] = llama(one, random.Random(0).sample(range(8, 2000), 1000))
    for _ in range(10):  # Until its calls have rules for their sizes.
        works["new lengths"]()
    times = interleave(works, rounds=15)
    print(f"A 16-layer Llama takes {1000 * min(times['eager']):.1f} ms in eager")
    for name in ("one GPU", "one GPU, CUDA graphs"):
        print(f"  {name}: {as_text(speedup(times['eager'], over=times[name]))} of eager's time")
    print(
        f"  a new length on each call: {as_text(speedup(times['one GPU'], over=times['new lengths']))} of a steady one"
    )
    for dropout in (0.0, 0.1):
        works = {name: bound(settings, dropout) for name, settings in {"eager": None, **CASES}.items()}
        times = interleave(works, rounds=15)
        print(f"With dropout {dropout}, eager takes {1000 * min(times['eager']):.1f} ms")
        for name in CASES:
            print(f"  {name}: {as_text(speedup(times['eager'], over=times[name]))} of eager's time")


if __name__ == "__main__":
    main()
