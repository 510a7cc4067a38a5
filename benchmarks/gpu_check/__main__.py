"""Checks parity, memory, ranks and speed on this machine's first GPU, and writes one JSON report.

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

from benchmarks.gpu_check import memory, parity, ranks, speed
from benchmarks.gpu_check.isolation import run
from benchmarks.rounds import environment
from tests.support import null_gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "results" / "gpu-check.json")
    parser.add_argument("--only", nargs="+", default=[""], help="run the cases whose names hold one of these")
    parser.add_argument("--seconds", type=float, default=450, help="skip what has not started by then")
    arguments = parser.parse_args()
    deadline = time.monotonic() + arguments.seconds
    device = "cuda:0" if torch.cuda.is_available() else "cpu:0"
    report = {"device": device, "computes values": not null_gpu.IS_LOADED, "environment": environment(), "cases": {}}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    # Checks share the machine, and each timing has it alone.
    checks = {**parity.CASES, **memory.CASES, **ranks.CASES}
    for cases, at_once in ((checks, max(1, (os.cpu_count() or 1) * 3 // 4)), (speed.CASES, 1)):
        chosen = {name: case for name, case in cases.items() if any(word in name for word in arguments.only)}
        with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(at_once) as pool:
            results = pool.map(functools.partial(run, device=device, cache=cache, deadline=deadline), chosen.items())
            for name, result in zip(chosen, results, strict=True):
                report["cases"][name] = result
                arguments.out.write_text(json.dumps(report, indent=1))
    failed = [name for name, result in report["cases"].items() if result["status"] == "failed"]
    print(f"{len(failed)} of {len(report['cases'])} cases failed. The report is {arguments.out}.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
