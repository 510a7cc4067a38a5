"""Timing in interleaved rounds. A shared machine's speed drifts, so only ratios within a round mean anything."""

import os
import platform
import statistics
import time

import torch

from fxplace.core.machine.disk_cache import processor_name

_LONG_ENOUGH = 0.25


def seconds_per_call(work, calls=1):
    """Waits for the accelerators too."""

    def now():
        for index in range(torch.accelerator.device_count() if torch.accelerator.is_available() else 0):
            torch.accelerator.synchronize(index)
        return time.perf_counter()

    start = now()
    for _ in range(calls):
        work()
    return (now() - start) / calls


def calls_per_turn(work):
    return max(1, round(_LONG_ENOUGH / seconds_per_call(work)))


def interleave(works, rounds):
    """For each name, its seconds per call in every round."""
    for work in works.values():
        work()
        work()  # The second call is the first to find gradients, and may need a plan of its own.
    calls = {name: calls_per_turn(work) for name, work in works.items()}
    times = {name: [] for name in works}
    for _ in range(rounds):
        for name, work in works.items():
            times[name].append(seconds_per_call(work, calls[name]))
    return times


def speedup(times, over):
    """The median ratio, and its quartiles."""
    ratios = [slow / fast for fast, slow in zip(times, over, strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive") if len(ratios) > 1 else ratios * 3
    return {"median": median, "low": low, "high": high}


def as_text(ratio):
    return f"{ratio['median']:.2f}x ({ratio['low']:.2f} to {ratio['high']:.2f})"


def environment():
    return {
        "processor": processor_name(),
        "cores": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count(),
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "python": platform.python_version(),
        "torch": torch.__version__,
    }
