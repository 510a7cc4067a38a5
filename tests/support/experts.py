"""A small mixture of experts, in the ways that people write one."""

import torch
import torch.nn.functional as F
from torch import nn

COUNT, CHOSEN = 3, 2


class SortedExperts(nn.Module):
    def __init__(self, width, unsort="copy", chunk=None, on_sorted=None, shift=0):
        """`on_sorted(rows, order)` changes the sorted rows. `shift` is added to the experts' numbers."""
        super().__init__()
        self.unsort, self.chunk, self.on_sorted, self.shift = unsort, chunk, on_sorted, shift
        self.router = nn.Parameter(torch.randn(width, COUNT))
        self.weight, self.bias = nn.Parameter(torch.randn(COUNT, width, width)), nn.Parameter(torch.randn(COUNT, width))

    def forward(self, x):
        tokens = x.reshape(-1, x.shape[-1])
        weights, chosen = (tokens @ self.router).softmax(-1).topk(CHOSEN)
        experts, order = (chosen + self.shift if self.shift else chosen).flatten().sort()
        offsets = experts.float().histc(COUNT, 0, COUNT - 1).cumsum(0, dtype=torch.int32)
        rows = (F.grouped_mm(tokens[order // CHOSEN], self.weight, offs=offsets) + self.bias[experts]).tanh()
        rows = self.on_sorted(rows, order) if self.on_sorted else rows
        if self.unsort == "add":
            return (
                torch.zeros_like(tokens).index_add(0, order // CHOSEN, rows * weights.flatten()[order, None]).view_as(x)
            )
        rows = self._in_token_order(rows, order).view(-1, CHOSEN, x.shape[-1])
        pairs = zip(rows.split(self.chunk), weights.split(self.chunk), strict=True) if self.chunk else [(rows, weights)]
        sums = [(own * weight.unsqueeze(-1)).sum(1) for own, weight in pairs]
        return (torch.cat(sums) if self.chunk else sums[0]).view_as(x)

    def _in_token_order(self, rows, order):
        if self.unsort == "copy":
            return torch.empty_like(rows).index_copy_(0, order, rows)
        if self.unsort == "argsort":
            return rows[order.argsort()]
        inverse = torch.empty_like(order)
        inverse[order] = torch.arange(order.shape[0], device=order.device)
        return rows[inverse]
