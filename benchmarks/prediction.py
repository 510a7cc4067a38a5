"""Predicted over measured step time.

A shared machine's speed drifts, so each round measures a new cost model, prices the running plan with it, and then
times the step. The plan's own figure, from the cached cost model that it was made with, is shown too.
"""

import argparse
import os
import statistics
import tempfile
from unittest import mock

from contenders import FIRST, PAIR, placed
from rounds import as_text, calls_per_turn, seconds_per_call, speedup
from workloads import WORKLOADS, build

import fxplace
from fxplace.planning.schedule.simulator import Simulator


def measured_now(devices):
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, FXPLACE_CACHE=empty):
        return fxplace.CostModel.measure(devices)


def repriced(plan, costs):
    compiled_plan = plan._compiled_plan
    return Simulator(compiled_plan.tasks, compiled_plan.simulation.setting, costs).run().step_time


def compare(name, rounds):
    steps = {"one device": placed(build(name, FIRST), devices=[FIRST]), "two": placed(build(name, FIRST), devices=PAIR)}
    for step in [*steps.values()] * 2:
        step()
    calls = calls_per_turn(steps["two"])
    predicted, measured = ({label: [] for label in steps} for _ in range(2))
    for _ in range(rounds):
        costs = measured_now(list(dict.fromkeys([FIRST, *PAIR])))
        for label, step in steps.items():
            predicted[label].append(repriced(step.func.plans[0], costs))
            measured[label].append(seconds_per_call(step, calls))
    for label, step in steps.items():
        seconds, ratio = statistics.median(measured[label]), speedup(measured[label], over=predicted[label])
        cached = step.func.plans[0].step_time / seconds
        print(f"{name:12}{label:12}{1000 * seconds:8.1f} ms   {as_text(ratio)}   cached {cached:.2f}x", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    for name in arguments.workloads:
        compare(name, arguments.rounds)


if __name__ == "__main__":
    main()
