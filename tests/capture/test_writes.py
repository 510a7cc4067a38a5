"""In-place ops and views, through our own functionalizer and through AOTAutograd's."""

import random

import pytest
import torch
from torch import nn

from fxplace.capture.graph import functionalize
from tests.support.harness import A, against_eager, random_batches, training

VIEWS = [
    lambda x: x.t(),
    lambda x: x.unsqueeze(0)[0],
    lambda x: x.detach(),
    lambda x: x[:, :],
    lambda x: x.conj(),
    lambda x: x.expand(4, 4),
]
PARTS = [lambda x: x, lambda x: x, lambda x: x[1], lambda x: x[:, 1:3], lambda x: x.diagonal(), lambda x: x[::2]]
SLICES = [lambda x: x, lambda x: x[-1], lambda x: x[:, 1:3], lambda x: x[::2, 2], lambda x: x[1:][:2]]
FRESH = [lambda x, y: x + y, lambda x, y: x.clone(), lambda x, y: (x - y).t().contiguous(), lambda x, y: x * -0.5]
WRITES = [
    lambda x, y: x.add_(y, alpha=2),
    lambda x, y: x.mul_(2j if x.is_complex() else 2),
    lambda x, y: x.copy_(y),
    lambda x, y: x.zero_(),
    lambda x, y: x.neg_(),
    lambda x, y: x.masked_fill_(y.abs() > 1, 3),
    lambda x, y: torch._foreach_add_([x], [y]),
]


def random_program(seed, parts=PARTS):
    chance = random.Random(seed)
    program = [
        (chance.random(), *chance.choices(range(40), k=2), *map(chance.choice, (VIEWS, FRESH, parts, WRITES)))
        for _ in range(8)
    ]

    def loss(model, x):
        values = [model(x), x.clone()]
        for kind, left, right, view, fresh, part, write in program:
            first, second = values[left % len(values)], values[right % len(values)]
            if kind < 0.3:
                values.append(view(first))
            elif kind < 0.55:
                values.append(fresh(first, second))
            else:
                write(part(first), part(second + 1))
        return (values[0] + values[-1] + values[seed % len(values)]).abs().mean()

    return loss


@pytest.mark.parametrize("is_ours", [True, False], ids=["ours", "AOTAutograd"])
@pytest.mark.parametrize("seed", range(16))
def test_random_writes_through_random_views(monkeypatch, seed, is_ours):
    if not is_ours:
        monkeypatch.setattr(functionalize, "rewrite_out_of_place", lambda *_: None)
    dtype = torch.complex128 if seed % 4 == 0 else torch.float64
    batches = random_batches((4, 4), count=1, dtype=dtype)
    against_eager(
        lambda: training(nn.Linear(4, 4, dtype=dtype), random_program(seed)), batches, devices=[A], microbatches=1
    )


def test_writes_to_slices_need_no_second_trace(monkeypatch):
    def loss(model, x):
        shifted = x.new_zeros(x.shape)
        row = shifted[1]
        shifted[:, 1:] = x[:, :-1]
        shifted[::2, -1].add_(row[2])
        shifted[:, 0] = 3
        return (model(shifted) * row).square().mean()

    monkeypatch.delattr(functionalize, "aot_function")
    batches = [*random_batches((4, 4), count=1), *random_batches((7, 4), count=1)]
    against_eager(lambda: training(nn.Linear(4, 4), loss), batches, devices=[A], microbatches=1)


@pytest.mark.parametrize("seed", range(12))
def test_random_writes_to_slices(seed):
    """With no gradient, since backward through such a write always needs AOTAutograd."""
    weight = torch.no_grad()(random_program(seed, SLICES))

    def build():
        return training(nn.Linear(4, 4), lambda model, x: model(x).mean() * weight(torch.sin, x))

    against_eager(build, random_batches((4, 4), count=1), devices=[A], microbatches=1)
