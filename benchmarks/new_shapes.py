"""What a shape that a step has not met costs, beyond one that it has, for a six-layer BERT."""

import functools
import random
import statistics

import torch
from contenders import PAIR
from rounds import seconds_per_call
from transformers import BertConfig, BertForMaskedLM
from workloads import Logits, Workload, next_token

import fxplace


def main():
    """The model is narrow, so that the noise of its kernels does not hide the difference."""
    config = BertConfig(
        vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=6, num_attention_heads=2
    )
    shapes = random.Random(0).sample([(rows, length) for rows in range(4, 13) for length in range(8, 40)], 62)
    for microbatches in (1, 4):
        workload = Workload(Logits(BertForMaskedLM(config)), next_token, None, None)
        step, extra = fxplace.compile(workload.step(), devices=PAIR, microbatches=microbatches), []
        for shape in shapes:
            call = functools.partial(step, *(torch.randint(256, shape) for _ in range(2)))
            extra.append(1000 * (seconds_per_call(call) - seconds_per_call(call)))
        low, median, high = statistics.quantiles(extra[2:])
        print(
            f"{microbatches} micro-batch(es), {len(step.plans)} plans: {median:.1f} ms ({low:.1f} to {high:.1f}) more"
        )


if __name__ == "__main__":
    main()
