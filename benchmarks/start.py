"""What compiling adds to a short run with changing lengths, as CPU time over one plain trace of forward and backward.

Each run has a process of its own. The first of a round finds only the machine's measurements on disk.
"""

import argparse
import multiprocessing
import os
import shutil
import tempfile
import time

import torch
from rounds import as_text, speedup
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import LlamaConfig, LlamaForCausalLM

import fxplace

LENGTHS = (24, 40, 17, 33, 48)
DEVICES = ["cpu:0", "cpu:1"]


def decoder():
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=12, use_cache=False, **sizes)).train()


def cpu_seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def plain_trace():
    model, tokens = decoder(), torch.zeros(4, LENGTHS[0], dtype=torch.long)

    def gradients(weights, tokens):
        loss = torch.func.functional_call(model, weights, (tokens,), {"labels": tokens}).loss
        return torch.autograd.grad(loss, list(weights.values()))

    trace = make_fx(gradients, tracing_mode="fake", _allow_non_fake_inputs=True)
    return cpu_seconds(lambda: trace(dict(model.named_parameters()), tokens))


def run():
    """The same calls once more give the time of the steps themselves, which is taken off."""
    model = decoder()
    optimizer = torch.optim.AdamW(model.parameters())

    @fxplace.compile(devices=DEVICES)
    def step(tokens):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        return loss

    def loop():
        for length in LENGTHS:
            step(torch.randint(256, (4, length)))

    return cpu_seconds(loop) - cpu_seconds(loop)


def measure():
    fxplace.CostModel.measure(DEVICES)


def in_new_process(work, cache):
    os.environ["FXPLACE_CACHE"] = cache
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(work)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    times = {"a plain trace": [], "the first run": [], "the second run": []}
    with tempfile.TemporaryDirectory() as folder:
        in_new_process(measure, measured := f"{folder}/measured")
        for number in range(parser.parse_args().rounds):
            cache = shutil.copytree(measured, f"{folder}/{number}")
            for seconds, work in zip(times.values(), (plain_trace, run, run), strict=True):
                seconds.append(in_new_process(work, cache))
    for name, seconds in times.items():
        print(f"{name}: {min(seconds):.1f} s, {as_text(speedup(times['a plain trace'], over=seconds))}")


if __name__ == "__main__":
    main()
