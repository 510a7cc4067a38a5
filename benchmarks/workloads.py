"""The models that the benchmarks train, each with its loss and one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    """An `nn.Sequential` can be cut into stages by hand."""
    loss: Callable[[Tensor, Tensor], Tensor]
    x: Tensor
    y: Tensor

    def step(self, model=None, **optimizer_settings):
        """The ordinary step. `model` may be a wrapper around this workload's."""
        model = model or self.model
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, **optimizer_settings)
        criterion = self.loss

        def step(x, y):
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        return step


class Block(nn.Module):
    """A pre-norm causal transformer block."""

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = (each.unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class TwoTowers(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.towers = nn.ModuleList(_dense(width, 4) for _ in range(2))

    def forward(self, pairs):
        left, right = (F.normalize(tower(pairs[:, side])) for side, tower in enumerate(self.towers))
        return 10 * left @ right.t()


class Unrolled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, x):
        state, states = None, []
        for moment in x.unbind(1):
            states.append(state := self.cell(moment, state))
        return torch.stack(states, 1)


class Logits(nn.Module):
    def __init__(self, language_model):
        super().__init__()
        self.language_model = language_model

    def forward(self, tokens):
        return self.language_model(tokens, use_cache=False).logits


def _dense(width, depth):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.GELU()) for _ in range(depth)))


def next_token(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def transformer(depth, width, *shape):
    model = nn.Sequential(*(Block(width) for _ in range(depth)))
    model[0] = nn.Sequential(nn.Embedding(256, width), model[0])
    model[-1] = nn.Sequential(model[-1], nn.LayerNorm(width), nn.Linear(width, 256))
    return Workload(model, next_token, *torch.randint(256, (2, *shape)))


def mlp():
    return Workload(_dense(1024, 8), F.mse_loss, *torch.randn(2, 1024, 1024))


def gpt():
    return transformer(6, 256, 32, 128)


def small():
    return transformer(8, 64, 16, 16)


def wide():
    return Workload(nn.Linear(512, 8192), F.cross_entropy, torch.randn(1024, 512), torch.randint(8192, (1024,)))


def conv():
    def stage(channels):
        return nn.Sequential(nn.Conv2d(channels, 64, 3, padding=1), nn.GroupNorm(8, 64), nn.ReLU())

    model = nn.Sequential(stage(3), *(stage(64) for _ in range(5)))
    model[-1].extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)])
    return Workload(model, F.cross_entropy, torch.randn(32, 3, 32, 32), torch.randint(10, (32,)))


def towers():
    """Its loss couples the rows, so a peer that splits the batch computes something else."""

    def contrastive(similarities, _):
        return F.cross_entropy(similarities, torch.arange(len(similarities), device=similarities.device))

    return Workload(TwoTowers(1024), contrastive, torch.randn(512, 2, 1024), torch.zeros(512))


def recurrent():
    return Workload(nn.Sequential(Unrolled(256), Unrolled(256)), F.mse_loss, *torch.randn(2, 64, 24, 256))


def distilgpt2():
    from transformers import AutoModelForCausalLM

    settings = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}  # So that results can be compared.
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **settings).train()
    return Workload(Logits(model), next_token, *torch.randint(model.config.vocab_size, (2, 4, 128)))


WORKLOADS = {each.__name__: each for each in (mlp, gpt, small, wide, conv, towers, recurrent, distilgpt2)}


def build(name, device="cpu"):
    """The same weights and batch on every call."""
    torch.manual_seed(0)
    workload = WORKLOADS[name]()
    return Workload(workload.model.to(device), workload.loss, workload.x.to(device), workload.y.to(device))
