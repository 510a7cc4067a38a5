"""SIMULATED: what parting backward from forward gains, for Llama-3.2-1B's shape on preset GPUs.

The planner's search runs three times, each on one kind of proposal. No GPU is involved.
"""

from unittest import mock

from llamas import gpus, llama_step

import fxplace
from fxplace.driver import search
from fxplace.planning.placement.planner import Planner


def is_parted(assignment):
    return any(devices != assignment.get((layer, "forward"), devices) for (layer, _), devices in assignment.items())


def is_replicated(assignment):
    return any(len(devices) > 1 for devices in assignment.values())


KINDS = {
    "together": lambda assignment: not is_parted(assignment),
    "together, no replicas": lambda assignment: not is_parted(assignment) and not is_replicated(assignment),
    "parted": is_parted,
}


def one_fast_two_slow():
    slow, fast = fxplace.CostModel.preset("a100-pcie"), fxplace.CostModel.preset("h100-pcie")
    devices = slow.devices | {"cuda:0": fast.rates("cuda:0")}
    return fxplace.CostModel("mixed", devices, slow.links)


MACHINES = {
    "8 H100s, NVLink": (8, fxplace.CostModel.preset("h100-nvlink")),
    "8 A100s, PCIe": (8, fxplace.CostModel.preset("a100-pcie")),
    "an H100 and 2 A100s, PCIe": (3, one_fast_two_slow()),
}


def best_seconds(count, costs, is_of_kind):
    class Restricted(Planner):
        def proposals(self):
            return [each for each in super().proposals() if is_of_kind(each.strategy.assignment)]

        def last_resorts(self):
            raise SystemExit("No plan of this kind fits.")

    step, tokens = llama_step("1B", rows=64)
    with mock.patch.object(search, "Planner", Restricted):
        return fxplace.compile(step, devices=gpus(count), cost_model=costs).plan(tokens).step_time


def main():
    print(__doc__)
    for machine, (count, costs) in MACHINES.items():
        seconds = {kind: best_seconds(count, costs, is_of_kind) for kind, is_of_kind in KINDS.items()}
        print(machine)
        for kind, time in seconds.items():
            gain = "" if kind == "parted" else f"   parting gives {time / seconds['parted']:.2f}x"
            print(f"  {kind:24}{1000 * time:7.0f} ms{gain}", flush=True)


if __name__ == "__main__":
    main()
