"""SIMULATED: where running backward on other devices than forward pays, for Llama-3.2-1B's shape on preset GPUs.

For each machine the search runs on the plans that keep each layer's phases together, on those that part them, and on
all, as it does for a user. No GPU is involved.
"""

import argparse
import dataclasses
import itertools
import math
from unittest import mock

from llamas import gpus, llama_step

import fxplace
from fxplace.driver.search import Search
from fxplace.driver.trial import Trial
from fxplace.errors import MemoryBudgetError
from fxplace.planning.costs import Link

GIB = 2**30
MIXES = {
    "4 H100s": ["h100-nvlink"] * 4,
    "H100 + 2 A100s": ["h100-nvlink", "a100-nvlink", "a100-nvlink"],
    "H100 + 2 L4s": ["h100-nvlink", "l4-pcie", "l4-pcie"],
}
MEMORY = {"own": (math.inf, math.inf), "small side": (math.inf, 4), "tight": (32, 4)}
"""GiB, at most: on the best cards, and on the lesser ones. Where all are equal, the last is the lesser."""


def machine(presets, gigabytes_a_second):
    first = fxplace.CostModel.preset(presets[0])
    cards = {
        name: fxplace.CostModel.preset(each).rates(name) for name, each in zip(gpus(len(presets)), presets, strict=True)
    }
    links = first.links | {"peer": Link(20e-6, gigabytes_a_second * 1e9)}
    return fxplace.CostModel("swept", first.devices | cards, links)


def prepared(rows, length):
    """The arguments of a search. One capture serves every machine."""

    class Captured(Exception):
        pass

    def stop(_, *arguments):
        raise Captured(*arguments)

    step, tokens = llama_step("1B", rows, length)
    with mock.patch.object(Search, "__init__", stop):
        try:
            fxplace.compile(step, devices=gpus(2), cost_model=fxplace.CostModel.preset("h100-nvlink")).plan(tokens)
        except Captured as captured:
            return captured.args[:3]
    raise SystemExit("The step was not searched for.")


def parted_phases(strategy):
    """For each layer, the phase that runs apart from the input's gradient."""
    places = strategy.assignment
    return [
        phase for (layer, phase), devices in places.items() if devices != places.get((layer, "input_grad"), devices)
    ]


def best_of(search, proposals):
    """None if no plan of these fits."""
    with (
        mock.patch.object(search.planner, "proposals", lambda: proposals),
        mock.patch.object(search, "_leanest", mock.Mock(side_effect=MemoryBudgetError)),
    ):
        try:
            return search.best()
        except MemoryBudgetError:
            return None


def seconds(trial):
    return trial.simulation.step_time if trial else math.inf


def describe(trial):
    if trial is None:
        return "none fits"
    strategy, phases = trial.context.strategy, parted_phases(trial.context.strategy)
    aside = " and ".join(f"{phases.count(phase)} layers' {phase}" for phase in dict.fromkeys(phases))
    recomputed = f", {strategy.recomputed_across:.0%} recomputed" if strategy.recomputed_across else ""
    return f"{aside} aside{recomputed}" if aside else "together"


def compare(graph, context, footprints, presets, link, memory):
    costs, devices = machine(presets, link), tuple(gpus(len(presets)))
    small = [name for name, each in zip(devices, presets, strict=True) if each != presets[0]] or devices[-1:]
    budgets = {name: min(costs.rates(name).memory, memory[name in small] * GIB) for name in devices}
    context = dataclasses.replace(context, costs=costs, options=dataclasses.replace(context.options, devices=devices))
    search, tried = Search(graph, context, footprints, budgets, None), {}
    build = search._try
    search._try = lambda strategy, **_: tried.get(repr(strategy)) or tried.setdefault(repr(strategy), build(strategy))
    proposals = search.planner.proposals()
    with mock.patch.object(Trial, "cost", property(lambda trial: trial.simulation.step_time)):  # With no handicaps.
        together = best_of(search, [each for each in proposals if not parted_phases(each.strategy)])
        parted = best_of(search, [each for each in proposals if parted_phases(each.strategy)])
    return together, parted, best_of(search, proposals)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mixes", nargs="+", choices=MIXES, default=list(MIXES))
    parser.add_argument("--links", nargs="+", type=float, default=[25, 360], help="GB/s between cards")
    parser.add_argument("--memory", nargs="+", choices=MEMORY, default=list(MEMORY))
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--length", type=int, default=8192)
    arguments = parser.parse_args()
    print(__doc__)
    graph, context, footprints = prepared(arguments.rows, arguments.length)
    print(f"{'cards':16} GB/s memory      together   parted  gain  the best parted plan; the planner's own choice")
    for mix, link, memory in itertools.product(arguments.mixes, arguments.links, arguments.memory):
        with context.fake_mode.shape_env.suppress_guards():
            together, parted, chosen = compare(graph, context, footprints, MIXES[mix], link, MEMORY[memory])
        one, other = seconds(together), seconds(parted)
        figures = f"{link:5.0f} {memory:11} {one:7.2f} s {other:6.2f} s {one / other:5.2f}"
        print(f"{mix:16}{figures}  {describe(parted)}; {describe(chosen)}, {seconds(chosen):.2f} s", flush=True)


if __name__ == "__main__":
    main()
