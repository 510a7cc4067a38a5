"""Llama's and GPT's layers at any size, in bf16 on `meta`, for planning on GPUs that this machine lacks."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn


@dataclass
class Shape:
    is_llama: bool
    layers: int
    hidden: int
    heads: int
    kv_heads: int
    ffn: int
    vocab: int
    seq: int

    def norm(self):
        return nn.RMSNorm(self.hidden) if self.is_llama else nn.LayerNorm(self.hidden, bias=False)


class Block(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape, self.width = shape, shape.hidden // shape.heads
        self.first_norm, self.second_norm = shape.norm(), shape.norm()
        self.qkv = nn.Linear(shape.hidden, (shape.heads + 2 * shape.kv_heads) * self.width, bias=False)
        self.out = nn.Linear(shape.hidden, shape.hidden, bias=False)
        self.up = nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.gate = nn.Linear(shape.hidden, shape.ffn, bias=False) if shape.is_llama else None
        self.down = nn.Linear(shape.ffn, shape.hidden, bias=False)

    def forward(self, x, angles):
        heads = self.qkv(self.first_norm(x)).unflatten(2, (-1, self.width)).transpose(1, 2)
        query, key, value = heads.split([self.shape.heads, self.shape.kv_heads, self.shape.kv_heads], 1)
        if self.shape.is_llama:
            query, key = (each * angles[0] + each.roll(self.width // 2, 3) * angles[1] for each in (query, key))
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        normed = self.second_norm(x)
        return x + self.down(F.silu(self.gate(normed)) * self.up(normed) if self.gate else F.gelu(self.up(normed)))


class Decoder(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.embed = nn.Embedding(shape.vocab, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm, self.head = shape.norm(), nn.Linear(shape.hidden, shape.vocab, bias=False)

    def forward(self, tokens):
        x = self.embed(tokens)
        # Only its size matters to the planner.
        angles = x.new_ones(2, self.shape.seq, self.shape.hidden // self.shape.heads)
        for block in self.blocks:
            x = block(x, angles)
        return self.head(self.norm(x))


def training_step(shape, rows):
    """A step with fused AdamW, and its batch."""
    with torch.device("meta"):
        model = Decoder(shape).to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(tokens):
        loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step, torch.zeros(rows, shape.seq, dtype=torch.long)
