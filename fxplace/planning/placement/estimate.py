"""A quick estimate of a placement's step time, to choose the few that are worth simulating."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from fxplace.config.devices import Devices, device_of, shares_memory
from fxplace.planning.costs import Costs
from fxplace.planning.memory.formulas import activation_peak
from fxplace.planning.placement.owners import deal_owners, owner_among
from fxplace.planning.placement.strategy import Strategy, Weights
from fxplace.planning.placement.workload import Assignment, Block, LayerPhase, Weight, Workload
from fxplace.planning.schedule.unroll import nearest

_EVICTION_SLOWDOWN = 4 / 3
DOES_NOT_FIT = 1e6
_SPARED = 0.97
"""Of a stretch's saved bytes, by computing it again. Its input still crosses."""


class Estimate:
    """One micro-batch crosses the longest path, and each further one adds the busiest resource's time."""

    def __init__(self, workload: Workload, strategy: Strategy, costs: Costs, budgets: Mapping[str, float]) -> None:
        """It reads neither the strategy's count of micro-batches nor its owners."""
        self._strategy = strategy
        self._blocks = workload.blocks
        self._batch = workload.batch
        self._is_delayed = workload.is_delayed
        self._costs = costs
        self._budgets = budgets
        self._devices = [devices_for(block, strategy.assignment) for block in self._blocks]
        self.replicas = max(map(len, self._devices), default=1)
        self._times = np.zeros((len(self._blocks), 2))
        self._stages = list(dict.fromkeys(self._devices))
        unlike = {stage: {costs.rates(name): name for name in stage}.values() for stage in self._stages}
        for position, (block, devices) in enumerate(zip(self._blocks, self._devices, strict=True)):
            self._times[position] = max((block.work @ costs.unit_seconds(name) for name in unlike[devices]), key=sum)
        self._kept = [1.0] * len(self._blocks)
        """For each block, the share of its saved results that its backward does not compute again."""
        parted = parted_forwards(workload, strategy.assignment) if strategy.recomputed_across else {}
        for position, backward in parted.items():
            self._kept[position] -= _SPARED * strategy.recomputed_across
            again = self._blocks[position].work @ costs.unit_seconds(self._devices[backward][0])
            self._times[backward] += strategy.recomputed_across * again
        self._uploads = _uploads(self._blocks, self._devices)
        self._resident: dict[str, float] = defaultdict(float, workload.input_bytes)
        self._borrowed: dict[str, list[tuple[Weight, bool]]] = defaultdict(list)
        """The weights that each device reads and is not home to, each with whether it makes their gradient."""
        self._state: dict[int, dict[str, float]] = {}
        self.owners = deal_owners(workload, strategy)
        self._fetching = 0.0
        """The link's time for the weights and gradients of one micro-batch, if each has its own."""
        self._once = self._price_weights(workload)

    def _price_weights(self, workload: Workload) -> float:
        readers: dict[int, set[str]] = defaultdict(set)
        owner: dict[LayerPhase, str] = {}
        trainers: dict[int, set[str]] = defaultdict(set)
        for block, devices in zip(self._blocks, self._devices, strict=True):
            owner.setdefault(block.layer_phase, owner_among(devices, block.layer_phase[0], self.owners))
            if block.layer_phase[1] == "weight_grad":
                trainers[block.layer_phase[0]].update(devices)
            for slot in block.weights:
                readers[slot].update(devices)
        busy: dict[str, float] = defaultdict(float)
        for slot, weight in workload.weights.items():
            home = owner.get(self._strategy.home_side(weight.first_use)) or owner[weight.first_use]
            home = weight.home or (device_of(home).host if self._strategy.weights.are_on_host else home)
            self._resident[home] += weight.resident
            busy[home] += self._costs.seconds(weight.update, home)
            trips = 1 + weight.is_trained
            others = readers[slot] - {home}
            for device in others:
                self._borrowed[device].append((weight, device in trainers[weight.first_use[0]]))
            if others:  # Weights travel in bundles, so the latency is not paid for each.
                bandwidth = self._costs.link(home, max(others)).bandwidth
                trips += self._strategy.weights.are_fetched
                busy[home] += trips * len(others).bit_length() * weight.nbytes / bandwidth
                if self._strategy.weights is Weights.FROM_HOST_BY_MICROBATCH:
                    self._fetching += trips * weight.nbytes / bandwidth
        return max(busy.values(), default=0.0)

    def seconds(self, count: int) -> float:
        """If memory were no limit."""
        share = -(-self._batch // count) / self._batch
        times = (self._times[:, 0] + share * self._times[:, 1]).tolist()
        finish: list[float] = []
        loads: dict[object, float] = defaultdict(float)
        first: dict[object, float] = defaultdict(float)
        first_loads: dict[object, float] = defaultdict(float)
        sent: set[tuple[int, float, Devices]] = set()

        def copy(source: Devices, devices: Devices, nbytes: float, is_new: bool = True) -> float:
            seconds, links = self._costs.copy_seconds(source[0], devices[0], nbytes), min(len(source), len(devices))
            if is_new:
                loads[source, devices] += seconds * (count - 1) / links
                first_loads[source, devices] += seconds / links
            return seconds

        for block, devices, seconds, uploads in zip(self._blocks, self._devices, times, self._uploads, strict=True):
            part, is_forward = share if block.is_split else 1, block.layer_phase[1] == "forward"
            ready = sum(copy(source, devices, part * nbytes) for source, nbytes in uploads)
            for need, nbytes in block.needs.items():
                arrival, source = finish[need], self._devices[need]
                if source != devices:
                    nbytes *= part * (1 if is_forward else self._kept[need])
                    # A stage's two gradients read one copy.
                    arrival += copy(source, devices, nbytes, is_new=(need, nbytes, devices) not in sent)
                    sent.add((need, nbytes, devices))
                ready = max(ready, arrival)
            first[devices] = max(ready, first[devices]) + seconds
            first_loads[devices] += seconds
            finish.append(first[devices])
            if block.is_split:
                loads[devices] += seconds * (-(-count // len(devices)) - 1)
        total = max(finish, default=0.0) + max(loads.values(), default=0.0)
        if self._is_delayed:  # Two batches share the time that one takes, as far as the busiest resource allows.
            total = max(total / 2, *(loads[resource] + own for resource, own in first_loads.items()), 0.0)
        return max(total, count * self._fetching) + self._once

    def memory_penalty(self, count: int, may_evict: bool) -> float:
        """1 if it fits as it is."""
        state, activations = self.state_bytes(count), self.activation_bytes(count)
        penalty = 1.0
        for device, budget in self._budgets.items():
            room = budget - state[device]
            if room <= 0:
                return DOES_NOT_FIT * state[device] / budget
            if activations[device] > room:
                penalty = max(penalty, (_EVICTION_SLOWDOWN if may_evict else 4) * (activations[device] / room) ** 0.25)
        return penalty

    def state_bytes(self, count: int) -> dict[str, float]:
        """For each device, what no recomputation or offload can take off it."""
        gradients = 1 + (count > self.replicas)
        if gradients not in self._state:
            held = max if self._strategy.weights.are_fetched else sum
            self._state[gradients] = state = self._resident.copy()
            for device, weights in self._borrowed.items():
                state[device] += held([weight.borrowed(gradients * trains) for weight, trains in weights])
        return self._state[gradients]

    def activation_bytes(self, count: int) -> dict[str, float]:
        share, counted = -(-self._batch // count) / self._batch, replace(self._strategy, microbatches=count)
        widths = set(map(len, self._stages))
        in_flight = {width: counted.held_microbatches(len(self._stages), width) for width in widths}
        held: dict[str, float] = defaultdict(float)
        for block, devices, kept in zip(self._blocks, self._devices, self._kept, strict=True):
            saved = kept * block.saved * (share if block.is_split else 1)
            held[devices[0]] += activation_peak(saved, saved, in_flight[len(devices)] if block.is_split else 1)
        return held


def _uploads(blocks: Sequence[Block], devices: Sequence[Devices]) -> list[list[tuple[Devices, int]]]:
    """For each block, the inputs that it is the first to need on its devices: where from, and their bytes."""
    found, seen = [], set[tuple[int, Devices]]()
    for block, readers in zip(blocks, devices, strict=True):
        new = [each for slot, each in block.inputs.items() if (slot, readers) not in seen]
        found.append([(tuple(nearest(each.devices, name) for name in readers), each.nbytes) for each in new])
        seen.update((slot, readers) for slot in block.inputs)
    return found


def parted_forwards(workload: Workload, assignment: Assignment) -> dict[int, int]:
    """For each forward block whose backward runs on other devices, the first block of that backward."""
    blocks, backwards = workload.blocks, {}
    for position, block in reversed(list(enumerate(blocks))):
        if block.layer_phase[1] == "input_grad":
            backwards[block.layer_phase[0]] = position
    return {
        position: backward
        for position, block in enumerate(blocks)
        if block.layer_phase[1] == "forward"
        and (backward := backwards.get(block.layer_phase[0])) is not None
        and block.is_split == blocks[backward].is_split
        and not shares_memory(devices_for(block, assignment)[0], devices_for(blocks[backward], assignment)[0])
    }


def devices_for(block: Block, assignment: Assignment) -> Devices:
    devices = block.pin or assignment[block.layer_phase]
    return devices if block.is_split else devices[:1]
