"""Models with batches of any shape."""

import random

import torch
from torch import nn

from tests.support import zoo
from tests.support.harness import training


def shapes(count, seed=0):
    """Different pairs of rows and length. The awkward ones come once sizes are known to vary."""
    awkward = [(4, 4), (5, 7), (1, 6), (2, 2), (6, 1), (3, 2), (1, 1), (7, 7), (2, 9), (1, 2), (2, 1)]
    others = [(rows, length) for rows in range(1, 9) for length in range(1, 13) if (rows, length) not in awkward]
    return [*awkward, *random.Random(seed).sample(others, len(others))][:count]


def text(rows, length, label_length=None):
    ids, mask = zoo.tokens(length, rows), torch.arange(length) < torch.randint(1, length + 1, (rows, 1))
    labels = zoo.tokens(label_length, rows) if label_length else ids.masked_fill(~mask, -100)
    return ({"input_ids": ids, "attention_mask": mask.long(), "labels": labels},)


def images(rows, size):
    return torch.randn(rows, 3, size + 3, 2 * size + 2), torch.randint(3, (rows,))


MODELS = {
    "bert": (zoo.bert, text),
    "gpt2": (zoo.gpt2, text),
    "llama": (zoo.llama, text),
    "t5": (zoo.t5, lambda rows, length: text(rows, length, length // 2 + 1)),
    "conv": (lambda: zoo.resnet(lambda: nn.GroupNorm(2, 4)), images),
    "lstm": (
        lambda: zoo.recurrent(nn.LSTM),
        lambda rows, length: (torch.randn(rows, length, 4), torch.randint(3, (rows,))),
    ),
}


def world(name):
    model, loss, _ = MODELS[name][0]()
    return training(zoo.without_dropout(model.train()), loss, lambda each: torch.optim.SGD(each, lr=0.01), clip=1.0)


def batches(name, pairs):
    torch.manual_seed(1)
    return [MODELS[name][1](*pair) for pair in pairs]
