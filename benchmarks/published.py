"""Simulates training runs that others have measured on real GPUs, each in its own configuration.

A row with a `measure`, as in `published_more.csv`, is a result to match: it gets transformers' own model, and the
planner chooses freely.

Writes JSON from each row's `id` to the predicted seconds a step, or null where fxplace cannot express the run.
"""

import argparse
import contextlib
import csv
import dataclasses
import functools
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

from decoders import Shape, training_step
from published_models import architecture_of, head_step, language_model_step

import fxplace
from fxplace.driver.search import Search
from fxplace.planning.memory.headroom import budget_for
from fxplace.planning.placement.strategy import Strategy, Weights
from fxplace.planning.presets import GPUS_A_SERVER, PRESETS

_FUSED = ("compile", "megatron", "hand-written")
_RECOMPUTED = {"": 0.0, "none": 0.0, "attention": 0.0, "selective": 0.5, "on": 1.0, "full": 1.0}
"""The share of the forward, by the first word. Fused attention keeps no scores, so it has none to make again."""


def number(pattern, text, default=None):
    found = re.search(pattern, text, re.IGNORECASE)
    return float(found[1]) if found else default


def costs_for(row):
    """The preset for the row's card, with what the row says of its memory and its network."""
    gpu, link = row["gpu"].lower().replace(" ", "").replace("a800", "a100").replace("any24", "rtx4090-24"), row["link"]
    names = [name for name in PRESETS if name.partition("-")[0] in gpu]
    if not names:
        return None
    preset = PRESETS[names[-1] if "pcie" in gpu else names[0]]
    bandwidth = number(r"([\d.]+) ?TB/s", row["gpu"], 1.555 if "a10040" in gpu else preset.memory_gb_s / 1000)
    preset = preset._replace(memory_gb_s=1000 * bandwidth)
    if rate := number(r"(\d+) ?Gb/s", link):
        preset = preset._replace(network_gbit_s=rate if "per GPU" in link else rate / preset.cards)
    if size := number(r"\b(\d+) ?GB\b", row["gpu"]):
        preset = preset._replace(memory_gib=size - 1)
    return fxplace.CostModel(row["gpu"], preset.devices(), preset.links(), GPUS_A_SERVER)


def shape_of(row):
    is_llama = "llama" in row["model"].lower()
    defaults = {"vocab": 32000 if is_llama else 50304, "kv_heads": row["heads"], "ffn": 4 * int(row["hidden"])}
    names = [field.name for field in dataclasses.fields(Shape)][1:]
    return Shape(is_llama, *(int(row[name] or defaults[name]) for name in names))


def devices_for(row):
    count = int(row["gpus"])
    if "roundpipe" in row["parallelism"].lower():
        return [*(f"cuda:{index}" for index in range(count)), "cpu"]
    return [f"rank:{rank}/cuda:{rank % GPUS_A_SERVER}" for rank in range(count)]


def rules_for(row, layers):
    """The embedding and the head count as a layer each, as Megatron's users deal them out."""
    gpus = [name for name in devices_for(row) if name != "cpu"]
    stages = int(number(r"\bPP (\d+)", row["parallelism"], 1))
    width = len(gpus) // stages
    rules = {"*": gpus[-width:]}
    for position, name in enumerate(["embed", *(f"blocks.{layer}" for layer in range(layers))] * (stages > 1)):
        first = position * stages // (layers + 2) * width
        rules[name] = gpus[first : first + width]
    return rules | ({"*:update": "cpu"} if "cpu" in devices_for(row) else {})


def the_rows_strategy(search, row, replicas):
    """Stands in for the search. Memory is left unchecked: the run has shown that it fits."""
    how, batch = row["parallelism"].lower(), int(row["global_batch"])
    rows = int(row["micro_batch"] or min(batch // replicas, max(1, 8192 // int(row["seq"]))))
    share = _RECOMPUTED.get(row["recompute"].partition(" ")[0].lower(), 1.0)
    strategy = Strategy(
        next(search.planner.last_resorts()).assignment,
        batch // rows,
        schedule="zero-bubble" if "zb" in how else "1f1b",
        evicted=dict.fromkeys(devices_for(row), share) if share else {},
        weights=Weights.FETCHED if re.search("fsdp|zero-3|roundpipe", how) else Weights.WITH_FORWARD,
    )
    return search._try(search.planner.with_owners(strategy), is_final=True)


@contextlib.contextmanager
def without_the_cache():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, FXPLACE_CACHE=folder):
        yield


def described(plan):
    peak = max(size for name, size in plan.peak_memory.items() if "cuda" in name)
    return f"{plan.microbatches} micro-batches, {plan._compiled_plan.strategy.policy}, {peak / 2**30:.1f} GiB"


def match(row, backend):
    """One accumulation step is planned, with an update of its own, and counted as often as the run has it."""
    costs, is_head = costs_for(row), row["measure"] == "head and loss alone"
    if costs is None or "fp8" in row["precision"].lower() or not (is_head or architecture_of(row)):
        return None, "cannot be expressed"
    gpus, batch = int(row["gpus"]), int(row["global_batch"])
    replicas = gpus // int(number(r"\b(?:TP|CP) (\d+)", row["parallelism"], 1))
    rows = min(batch, int(row["micro_batch"] or 1) * replicas)
    step, arguments = (head_step if is_head else language_model_step)(row, rows)
    settings = {"devices": devices_for(row) if gpus > 1 else ["cuda:0"] if is_head else ["cuda:0", "cpu"]}
    if is_head and row["pub_peak_memory"]:
        amount, unit = row["pub_peak_memory"].split()
        settings["memory"] = budget_for(
            "cuda:0", int(1.1 * float(amount) * {"MiB": 2**20, "GiB": 2**30, "GB": 1e9}[unit])
        )
    start = time.process_time()
    try:
        with without_the_cache():
            plan = fxplace.compile(step, cost_model=costs, backend=backend, **settings).plan(*arguments)
    except fxplace.MemoryBudgetError as error:
        return None, f"does not fit: {str(error).partition('. ')[0]}"
    host = max((size for name, size in plan.peak_memory.items() if "cpu" in name), default=0)
    joins = sum(join.stalls for join in plan._compiled_plan.joins)
    facts = f"{host / 2**30:.0f} GiB on a host, {joins} joins, planned in {time.process_time() - start:.0f} s"
    return plan.step_time * batch / rows, f"{described(plan)}, {facts}"


def predict(row, is_free=False, backend="aten"):
    """Seconds a step, and a few facts of the plan."""
    warnings.simplefilter("ignore")
    if row.get("measure"):
        return match(row, backend)
    costs, has_shared_layers = costs_for(row), re.search(r"\b(TP|CP|EP) ?(?!1\b)\d", row["parallelism"])
    if costs is None or has_shared_layers or "fp8" in row["precision"].lower():
        return None, "cannot be expressed"
    shape, kernels = shape_of(row), row["kernels"].lower()
    step, tokens = training_step(shape, int(row["global_batch"]))
    settings = {
        "devices": devices_for(row),
        "cost_model": costs,
        "backend": "inductor" if not kernels or any(word in kernels for word in _FUSED) else "aten",
    }
    with without_the_cache():
        if is_free:
            plan = fxplace.compile(step, **settings).plan(tokens)
        else:
            rules = rules_for(row, shape.layers)
            with mock.patch.object(Search, "best", lambda search: the_rows_strategy(search, row, len(rules["*"]))):
                plan = fxplace.compile(step, placement=rules, offload=False, **settings).plan(tokens)
    return plan.step_time, described(plan)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, nargs="?", default=Path(__file__).parent / "published_runs.csv")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "published.json")
    parser.add_argument("--only", nargs="+", metavar="ID")
    parser.add_argument(
        "--free", action="store_true", help="keep the model, batch and GPUs, and let the planner choose"
    )
    parser.add_argument("--backend", default="aten", help="for the rows with a `measure`")
    parser.add_argument("--jobs", type=int, default=2)
    arguments = parser.parse_args()
    with arguments.table.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if not arguments.only or row["id"] in arguments.only]
    predicted, errors = {}, []
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        outcomes = pool.imap(functools.partial(predict, is_free=arguments.free, backend=arguments.backend), rows)
        for row, (seconds, plan) in zip(rows, outcomes, strict=True):
            predicted[row["id"]], measured = seconds, number(r"(.+)", row.get("derived_step_s") or "")
            errors += [seconds / measured - 1] if seconds and measured else []
            figures = f"{seconds:.3g} s for {measured:.3g} s, {errors[-1]:+.0%}: " if seconds and measured else ""
            figures = figures or (f"{seconds:.3g} s: " if seconds else "")
            print(f"{row['id']:20}{figures}{plan}", flush=True)
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(predicted, indent=1))
    if errors:
        print(f"Simulated. The median error is {statistics.median(map(abs, errors)):.1%} over {len(errors)} runs.")


if __name__ == "__main__":
    main()
