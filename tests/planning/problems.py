"""Planning problems that between them need every kind of plan. They are planned for preset GPUs, and never run."""

import dataclasses
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.planning.costs import Link
from tests.support.harness import mlp, regression, training


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv, self.up = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)

    def forward(self, x):
        heads = self.qkv(x).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
        return x + self.down(F.gelu(self.up(x)))


class Towers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.left, self.right = mlp(*[width] * 4), mlp(*[width] * 3)

    def forward(self, x):
        return self.left(x) * self.right(x)


def dense(widths, rows):
    return lambda: (mlp(*widths), regression, [torch.empty(rows, widths[0]), torch.empty(rows, widths[-1])])


def around(build, width, rows):
    return lambda: (build(width), regression, [torch.empty(rows, width)] * 2)


def with_batch_norm(width):
    return nn.Sequential(*mlp(*[width] * 3), nn.BatchNorm1d(width), *mlp(*[width] * 3))


def decoder(width, depth, vocabulary, rows, length):
    def build():
        layers = [nn.Embedding(vocabulary, width), *(Block(width) for _ in range(depth)), nn.Linear(width, vocabulary)]
        return nn.Sequential(*layers).bfloat16(), next_token, [torch.zeros(rows, length, dtype=torch.long)]

    return build


def next_token(model, tokens):
    return F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


def gpus(count):
    return [f"cuda:{index}" for index in range(count)]


def ranks(count):
    return [f"rank:{rank}/cuda:{rank % 8}" for rank in range(count)]


H100, A100, T4, RTX = map(fxplace.CostModel.preset, ("h100-nvlink", "a100-pcie", "t4-pcie", "rtx4090-pcie"))


def linked(costs, bandwidth, latency=2e-5):
    return fxplace.CostModel("slow link", costs.devices, costs.links | {"peer": Link(latency, bandwidth)})


def uneven(costs, factor, *names):
    rates = costs.devices["accelerator"]
    other = dataclasses.replace(rates, matmul=factor * rates.matmul, half_matmul=factor * rates.half_matmul)
    return fxplace.CostModel("uneven", costs.devices | dict.fromkeys(names, other), costs.links)


class Problem(NamedTuple):
    build: object
    devices: list
    costs: fxplace.CostModel
    settings: dict = {}  # noqa: RUF012

    def plan(self):
        with torch.device("meta"):
            model, loss, batch = self.build()
        step = training(model, loss, lambda parameters: torch.optim.AdamW(parameters, fused=True)).step
        return fxplace.compile(step, devices=self.devices, cost_model=self.costs, **self.settings).plan(*batch)


WIDE, DEEP, NARROW = dense([8192] * 5, 4096), dense([2048] * 9, 2**14), dense([512] * 4, 2**18)
SMALL_DECODER, HOST = decoder(1024, 2, 8192, 16, 2048), ["cuda:0", "cpu"]
STAGES, PARTED = {"0-7": "cuda:0", "8-14": "cuda:1"}, {"*:forward": "cuda:0", "*:backward": ["cuda:1", "cuda:2"]}
ON_THE_GPU = {"*:forward": "cuda:0", "*:backward": "cuda:0"}
PROBLEMS = {
    "tiny step": Problem(dense([64] * 4, 32), gpus(2), H100),
    "high latency": Problem(dense([256] * 4, 64), gpus(4), linked(T4, 1e10, latency=0.01)),
    "replicas": Problem(NARROW, gpus(4), H100),
    "replicas on ranks": Problem(NARROW, ranks(4), A100),
    "replicas on two servers": Problem(NARROW, ranks(16), H100, {"microbatches": 16}),
    "three devices": Problem(dense([2048] * 7, 3000), gpus(3), T4),
    "wide layers, fast link": Problem(WIDE, gpus(2), H100),
    "wide layers, slow link": Problem(WIDE, gpus(4), linked(A100, 4e9)),
    "pipeline for memory": Problem(WIDE, gpus(4), H100, {"memory": "2GiB"}),
    "copies as long as stages": Problem(dense([4096] * 5, 2048), gpus(2), linked(A100, 1e9)),
    "one micro-batch": Problem(dense([64, 4096, 4096], 2**15), gpus(2), H100, {"microbatches": 1}),
    "given count": Problem(DEEP, gpus(2), T4, {"microbatches": 3}),
    "given schedule": Problem(WIDE, gpus(2), linked(A100, 4e9), {"schedule": "gpipe"}),
    "given stages": Problem(DEEP, gpus(2), A100, {"placement": STAGES}),
    "one fast GPU": Problem(DEEP, gpus(2), uneven(A100, 3, "cuda:1")),
    "two slow GPUs": Problem(dense([2048] * 5, 2**14), gpus(3), uneven(H100, 0.3, "cuda:0", "cuda:2")),
    "backward elsewhere": Problem(DEEP, gpus(3), H100, {"placement": PARTED}),
    "backward behind a slow link": Problem(DEEP, gpus(3), linked(H100, 2e9), {"placement": PARTED}),
    "micro-batches for memory": Problem(DEEP, gpus(1), H100, {"memory": "1GiB"}),
    "recomputation": Problem(DEEP, gpus(1), H100, {"memory": "1900MiB", "microbatches": 1, "offload": False}),
    "offload": Problem(DEEP, gpus(1), T4, {"memory": "1900MiB", "microbatches": 1}),
    "weights on the host": Problem(dense([4096] * 9, 2048), HOST, RTX, {"memory": {"cuda:0": "1GiB"}}),
    "weights and batch on the host": Problem(
        dense([2048] * 9, 2**16), HOST, RTX, {"memory": {"cuda:0": "400MiB"}, "placement": ON_THE_GPU}
    ),
    "optimizer on the host": Problem(WIDE, HOST, RTX, {"placement": {"*:update": "cpu"}}),
    "sharded weights": Problem(
        dense([8192] * 13, 4096), ranks(4), H100, {"memory": "8GiB", "placement": {"*": ranks(4)}}
    ),
    "a batch larger than the GPUs": Problem(dense([2048] * 5, 2**19), gpus(4), H100, {"memory": "3GiB"}),
    "a large batch on ranks": Problem(dense([4096] * 4, 2**18), ranks(4), RTX, {"memory": "6GiB"}),
    "two towers": Problem(around(Towers, 4096, 512), gpus(2), A100),
    "a join": Problem(around(with_batch_norm, 2048, 2**14), gpus(2), A100),
    "decoder": Problem(SMALL_DECODER, gpus(2), H100),
    "decoder over PCIe": Problem(decoder(2048, 2, 32000, 4, 1024), gpus(2), RTX),
    "decoder short of memory": Problem(SMALL_DECODER, gpus(1), T4, {"memory": "1200MiB"}),
    "one long row": Problem(decoder(1024, 2, 131072, 1, 32768), gpus(1), RTX),
    "host workers": Problem(dense([1024] * 5, 1024), ["cpu:0", "cpu:1"], H100),
    "host ranks": Problem(dense([1024] * 5, 4096), ["rank:0/cpu", "rank:1/cpu"], H100),
}
