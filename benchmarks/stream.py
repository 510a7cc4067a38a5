"""`step.stream(staleness=1)` against the flushed pipeline: simulated on equal stages, and timed on two ranks."""

import argparse
import functools
import itertools
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from bubbles import Case, pipeline_jobs
from contenders import OF_RANK, RANKS
from rounds import as_text, seconds_per_call, speedup
from workloads import build

import fxplace
from fxplace.planning.schedule.scheduler import schedule
from fxplace.planning.schedule.steady_state import steady_state

_CALLS_A_ROUND = 3


def simulate():
    """Forward and both halves of backward take equally long. The bubble is the share of the step that is idle."""
    print("SIMULATED  stages  micro-batches     1f1b  delayed  zero-bubble  delayed")
    for stages, count in ((2, 2), (4, 4), (8, 4), (8, 8), (8, 16)):
        case, seconds = Case(stages, count, 1, 1, 1, 0), []
        for policy in ("1f1b", "zero-bubble"):
            jobs = pipeline_jobs(case, fused=policy == "1f1b")
            flushed = schedule(jobs, policy)
            seconds += [flushed.makespan, steady_state(jobs, flushed, policy, update=None, may_overlap=True).seconds]
        print(f"{stages:17}{count:15}", *(f"{1 - case.work / each:9.1%}" for each in seconds))


def run_rank(rank, rendezvous, arguments):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)
    torch.set_num_threads(max(1, torch.get_num_threads() // 2))
    works = {}
    for name, staleness, order in (("1f1b", 0, "1f1b"), ("zero-bubble", 0, "zero-bubble"), ("stream", 1, "auto")):
        workload = build(arguments.workload, OF_RANK[rank])
        halves = {"*": RANKS[1], f"0-{len(workload.model) // 2 - 1}": RANKS[0]}
        step = fxplace.compile(workload.step(), devices=RANKS, placement=halves, microbatches=2, schedule=order)
        results = step.stream(itertools.repeat((workload.x, workload.y)), staleness=staleness)
        works[name] = functools.partial(next, results)
        seconds_per_call(works[name], _CALLS_A_ROUND)
    times = {name: [] for name in works}
    for _, (name, work) in itertools.product(range(arguments.rounds), works.items()):
        dist.barrier()
        times[name].append(seconds_per_call(work, _CALLS_A_ROUND))
    for name in ("1f1b", "zero-bubble") if rank == 0 else ():
        print(f"MEASURED  {arguments.workload}: stream over {name}: {as_text(speedup(times['stream'], times[name]))}")
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", choices=["gpt", "mlp", "small"], default="gpt")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    simulate()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "rendezvous").as_uri(), arguments), nprocs=2)


if __name__ == "__main__":
    main()
