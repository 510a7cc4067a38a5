"""Checks values, memory, ranks and speed on this machine's first GPU, and writes one JSON report.

Each case has a process of its own, so a crash or a hang costs that case alone. Without a GPU it rehearses on the host.
"""

import argparse
import functools
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from benchmarks.gpu_check import decoder, memory, parity, ranks, speed, suite
from benchmarks.gpu_check.isolation import run
from benchmarks.rounds import environment
from tests.support import null_gpu

CHECKS = {
    "assumptions": {"what the null GPU assumes of CUDA": suite.tests("cuda/rig")},
    "parity": parity.CASES
    | {
        "copies": suite.tests("cuda/test_copies.py"),
        "draws": suite.tests("cuda/test_draws.py"),
        "tiles": suite.tests("end_to_end/test_tiles.py"),
    },
    "scaler": {"fp16 with a scaler, and fused optimizers": suite.tests("cuda/test_updates.py")},
    "inductor": {"small models": suite.tests("cuda/test_inductor.py"), "the decoder": decoder.inductors_values},
    "graphs": {"CUDA graphs": suite.tests("cuda/test_cuda_graphs.py")},
    "libraries": {"Triton and flex_attention": suite.tests("cuda/test_triton.py", "cuda/test_flex_attention.py")},
    "memory": memory.CASES,
    "ranks": ranks.CASES,
}
"""A group's cases share the machine."""
TIMINGS = {
    "speed": speed.CASES,
    "decoder": {"against eager": decoder.against_eager, "against torch.compile": decoder.against_torch_compile},
    "budget": {"two thirds": decoder.under_a_budget, "weights on the host": decoder.with_weights_on_the_host},
}
"""Each case has it alone."""
GROUPS = CHECKS | TIMINGS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}. Default: all")
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results" / "gpu-check.json")
    parser.add_argument("--seconds", type=float, default=450, help="end a group after this long")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - GROUPS.keys():
        parser.error(f"there is no group {unknown.pop()}. Choose from {', '.join(GROUPS)}.")
    device = "cuda:0" if torch.cuda.is_available() else "cpu:0"
    report = {"device": device, "is the null GPU": null_gpu.IS_LOADED, "environment": environment(), "cases": {}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    for group in arguments.groups or GROUPS:
        cases = {f"{group}: {name}": case for name, case in GROUPS[group].items()}
        at_once = max(1, (os.cpu_count() or 1) * 3 // 4) if group in CHECKS else 1
        with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(at_once) as pool:
            one = functools.partial(run, device=device, cache=cache, deadline=time.monotonic() + arguments.seconds)
            for name, result in zip(cases, pool.map(one, cases.items()), strict=True):
                report["cases"][name] = result
                arguments.out.write_text(json.dumps(report, indent=1))
    failed = [name for name, result in report["cases"].items() if result["status"] == "failed"]
    print(f"{len(failed)} of {len(report['cases'])} cases failed. The report is {arguments.out}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
