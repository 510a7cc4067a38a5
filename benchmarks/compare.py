"""Times fxplace against eager and its peers on every workload, and writes the figures as JSON and as a chart."""

import argparse
import gc
import json
import statistics
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import ALONE, FIRST, OF_RANK, TOGETHER, NotApplicable
from rounds import as_text, calls_per_turn, environment, seconds_per_call, speedup
from torch.distributed.tensor import DTensor
from workloads import WORKLOADS, build

from fxplace.core.machine.timing import using_threads

CONTENDERS = ALONE | TOGETHER
COMPARISONS = [
    ("fxplace", "eager"),
    ("fxplace", "eager-fused"),
    ("fxplace-one", "eager"),
    ("fxplace", "fxplace-one"),
    ("fxplace", "hand-split"),
    ("fxplace", "pipelining"),
    ("fxplace", "ddp"),
    ("fxplace", "replicas"),
    ("inductor", "eager"),
    ("inductor", "torch.compile"),
    ("ranks", "pipelining"),
    ("ranks", "ddp"),
    ("ranks", "fsdp"),
    ("ranks-replicated", "ddp"),
]
CHARTED = ["torch.compile", "hand-split", "pipelining", "ddp", "fxplace", "inductor"]
# Every contender keeps its own model and optimizer, so the larger workloads have room for fewer.
_FXPLACE_ON_RANKS, _ON_RANKS_TOO = ("replicas", "ranks", "ranks-replicated"), ("mlp", "gpt", "small", "wide")
_TOLERANCE = 1e-4
"""Of the largest gradient."""


def on_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def cores_for(name):
    return using_threads(max(1, torch.get_num_threads() // (2 if name in TOGETHER else 1)))


def takes_part(name):
    return name in TOGETHER or dist.get_rank() == 0


def gradients(model):
    found = ((name, each.grad) for name, each in model.named_parameters() if not each.is_meta)
    found = ((name, grad.full_tensor() if isinstance(grad, DTensor) else grad) for name, grad in found)
    return {name: grad.cpu() for name, grad in found if grad is not None}


def prepare(workload_name, name, expected):
    """The contender's step, and a reason if it cannot be timed."""
    if not takes_part(name):
        return None, on_both(None)[0]
    workload = build(workload_name, OF_RANK[dist.get_rank()] if name in TOGETHER else FIRST)
    step, fault = None, None
    with cores_for(name):
        try:
            step = CONTENDERS[name](workload)
        except NotApplicable:
            fault = "needs the model rewritten"
        else:
            step()
            scale = max(grad.abs().max() for grad in expected.values())
            errors = [(grad - expected[key]).abs().max() / scale for key, grad in gradients(workload.model).items()]
            fault = None if all(error < _TOLERANCE for error in errors) else "differs from eager"
            step()
    return step, next(filter(None, on_both(fault)), None)


def take_turn(name, step, calls):
    dist.barrier()
    with cores_for(name):
        seconds = seconds_per_call(step, calls) if takes_part(name) else 0.0
    return max(on_both(seconds)) / (2 if name == "replicas" else 1)


def measure(workload_name, names, rounds):
    reference = build(workload_name, FIRST)
    reference.step()(reference.x, reference.y)
    expected = gradients(reference.model)
    calls = on_both(calls_per_turn(ALONE["eager"](reference)) if dist.get_rank() == 0 else None)[0]
    prepared = {name: prepare(workload_name, name, expected) for name in names}
    steps = {name: step for name, (step, fault) in prepared.items() if not fault}
    gc.collect()
    times = {name: [] for name in steps}
    for _ in range(rounds):
        for name, step in steps.items():
            times[name].append(take_turn(name, step, calls))
    plans = {name: step.func.plans[0] for name, step in steps.items() if hasattr(getattr(step, "func", None), "plans")}
    return {
        "seconds": times,
        "not timed": {name: fault for name, (_, fault) in prepared.items() if fault},
        "settings": {name: step.settings for name, step in steps.items() if hasattr(step, "settings")},
        "plans": {name: str(plan) for name, plan in plans.items()},
        "predicted over measured": {
            name: plan.step_time / statistics.median(times[name]) for name, plan in plans.items() if name in ALONE
        },
        "speedups": {
            f"{name} / {other}": speedup(times[name], times[other])
            for name, other in [*COMPARISONS, *((name, "eager") for name in times if name != "eager")]
            if name in times and other in times
        },
    }


def show(workload_name, result):
    print(f"\n{workload_name}")
    for name, times in result["seconds"].items():
        predicted = result["predicted over measured"].get(name)
        note = f"predicted {predicted:.0%} of that" if predicted else result["settings"].get(name, "")
        print(f"  {name:18}{1000 * statistics.median(times):9.1f} ms  {note}")
    for name, fault in result["not timed"].items():
        print(f"  {name:18}{fault}")
    for pair in (" / ".join(pair) for pair in COMPARISONS):
        if pair in result["speedups"]:
            print(f"  {pair:28}{as_text(result['speedups'][pair])}", flush=True)


def draw(report, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 3.6), layout="constrained")
    axes, results, width = figure.subplots(), report["workloads"], 0.85 / len(CHARTED)
    colours = ["#8c8c8c", "#c9c9c9", "#e0a458", "#b56576", "#2a6fb0", "#58b09c"]
    for offset, (name, colour) in enumerate(zip(CHARTED, colours, strict=True)):
        found = enumerate(result["speedups"].get(f"{name} / eager") for result in results.values())
        bars = {position + (offset - len(CHARTED) / 2 + 0.5) * width: ratio for position, ratio in found if ratio}
        spread = [[abs(ratio[end] - ratio["median"]) for ratio in bars.values()] for end in ("low", "high")]
        label = "fxplace, Inductor" if name == "inductor" else name
        axes.bar(
            list(bars), [ratio["median"] for ratio in bars.values()], width, yerr=spread, label=label, color=colour
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xticks(range(len(results)), list(results))
    hardware = report["environment"]
    axes.set(ylabel="speed over eager", title=", ".join(hardware["gpus"]) or f"{hardware['cores']} cores, no GPU")
    figure.legend(loc="outside lower center", ncols=len(CHARTED), frameon=False)
    figure.savefig(path, dpi=110)


def run_rank(rank, rendezvous, arguments):
    dist.init_process_group("gloo", rendezvous, timedelta(hours=1), world_size=2, rank=rank)
    report = {"environment": environment(), "rounds": arguments.rounds, "workloads": {}}
    for name in arguments.workloads:
        entered = [each for each in arguments.contenders if name in _ON_RANKS_TOO or each not in _FXPLACE_ON_RANKS]
        report["workloads"][name] = measure(name, entered, arguments.rounds)
        if rank == 0:
            show(name, report["workloads"][name])
            (arguments.out / "compare.json").write_text(json.dumps(report, indent=1))
    if rank == 0:
        draw(report, arguments.out / "compare.png")
        print(f"\nWrote compare.json and compare.png to {arguments.out}")
    dist.barrier()
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=sorted(CONTENDERS.keys() - {"fsdp"}))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (Path(folder, "rendezvous").as_uri(), arguments), nprocs=2)


if __name__ == "__main__":
    main()
