"""How long compiling takes. Each case runs in a new process, as it would for a user, and imports are not counted."""

import argparse
import functools
import multiprocessing
import os
import resource
import tempfile
import time

import torch
from llamas import gpus, llama_step
from rounds import seconds_per_call
from transformers import GPT2Config, GPT2LMHeadModel
from workloads import Logits, Workload, build, next_token

import fxplace

HOSTS = ["cpu:0", "cpu:1"]
LLAMAS = [("7B", 8), ("7B", 64), ("70B", 64)]


def with_microbatches(count):
    workload = build("small")
    x, y = workload.x.repeat(8, 1), workload.y.repeat(8, 1)
    step = fxplace.compile(
        workload.step(), devices=HOSTS, placement={"0-3": "cpu:0", "4-7": "cpu:1"}, microbatches=count
    )
    return beyond_the_step(functools.partial(step, x, y))


def gpt2():
    workload = Workload(Logits(GPT2LMHeadModel(GPT2Config())), next_token, *torch.randint(50257, (2, 4, 128)))
    return beyond_the_step(functools.partial(fxplace.compile(workload.step(), devices=HOSTS), workload.x, workload.y))


def beyond_the_step(call):
    first, second = seconds_per_call(call), seconds_per_call(call)
    return f"the first call takes {first - second:.1f} s beyond the step's {second:.2f} s"


def llama(shape, count, dump):
    step, tokens = llama_step(shape, rows=8 * count)
    start = time.perf_counter()
    plan = fxplace.compile(step, devices=gpus(count), cost_model=fxplace.CostModel.preset("h100-nvlink")).plan(tokens)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if dump:
        plan.dump(f"{dump}/llama-{shape}-{count}")
    return f"planned in {seconds:.1f} s and {peak / 1e9:.2f} GB. {str(plan).splitlines()[0]}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dump", metavar="FOLDER", help="write the Llama plans there")
    dump = parser.parse_args().dump
    cache = tempfile.TemporaryDirectory()  # With no plans in it.
    os.environ["FXPLACE_CACHE"] = cache.name
    fxplace.CostModel.measure(HOSTS)
    cases = {
        **{f"small, {count} micro-batches": functools.partial(with_microbatches, count) for count in (4, 64)},
        "GPT-2 124M": gpt2,
        **{f"Llama {shape} on {count} GPUs": functools.partial(llama, shape, count, dump) for shape, count in LLAMAS},
    }
    for name, case in cases.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(f"{name}: {pool.apply(case)}", flush=True)


if __name__ == "__main__":
    main()
