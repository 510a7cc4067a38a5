"""Tells the ledger what a placed graph holds: what stays, what each task allocates, and what each commit needs."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Mapping

from torch import fx

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.passes.support.context import Context
from fxplace.planning.costs import no_work
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.memory.ledger import CommitCost
from fxplace.planning.schedule.tasks import MemoryStep, Size, Task

_GATHERING = (ir.join_tiles, ir.sum_tiles)


def resident_bytes(context: Context, footprints: Mapping[int, Footprint]) -> dict[str, float]:
    """What the slots of `footprints` take on each device, for the whole of a call."""
    resident: dict[str, float] = defaultdict(float)
    for index, footprint in footprints.items():
        slot = context.script.slots[index]
        homes = [context.homes[index]] if index in context.homes else []
        for device in homes if slot.has_home else context.everywhere(slot):
            resident[device] += footprint.resident / (1 if slot.batch_dim is None else context.options.shards)
    return dict(resident)


def commit_costs(graph: fx.Graph, context: Context, footprints: Mapping[int, Footprint]) -> list[CommitCost]:
    commits = [CommitCost(is_commit=segment.commit is not None) for segment in context.script.segments]
    updated: dict[tuple[int, str], list[Footprint]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=ir.update):
        updated[node.meta["segment"], node.meta["device"]].append(footprints[node.meta["slot"]])
    for (segment, device), own in updated.items():
        # The optimizer runs on the caller's thread, which has all of the host's cores.
        runner = device_of(device).host if device_of(device).is_host else device
        work = commits[segment].work
        work[runner] = sum((each.update for each in own), work.get(runner, no_work()))
        scratch = sum(each.scratch_together for each in own) + max(each.scratch_alone for each in own)
        commits[segment].scratch[device] = scratch - sum(each.grad for each in own)
    return commits


def is_stored(value: fx.Node) -> bool:
    return any(reader.target is ir.store for reader in ir.readers_of(value))


def follow_memory(task: Task, bundle_of: dict[fx.Node, int], share: float) -> None:
    """Record what the task allocates and releases, in the order in which its code does."""
    own = set(task.nodes)
    last_read = {ir.base_of(source): node for node in task.nodes for source in node.all_input_nodes}
    # Every turn of a loop has its inputs and its results.
    loops = {key: list(nodes) for key, nodes in itertools.groupby(task.nodes, ir.loop_or_self) if type(key) is ir.Loop}
    for value, reader in last_read.items():
        if "loop" in reader.meta and value.meta.get("loop") != reader.meta["loop"]:
            last_read[value] = loops[reader.meta["loop"]][-1]
    started = {nodes[0]: [each for each in nodes if each.target in _GATHERING] for nodes in loops.values()}
    dying: dict[fx.Node, list[fx.Node]] = defaultdict(list)
    for value in [*(node for node in task.nodes if node not in last_read), *last_read]:
        dying[last_read.get(value, value)].append(value)

    def released(size: Size) -> Size:
        return Size(-size.fixed, -size.split)

    for node in task.nodes:
        is_renaming = node.target in (operator.getitem, ir.total)
        task.memory += [MemoryStep(result.meta["size"]) for result in started.get(node, ())]
        if _allocates(node) and not is_renaming and node.target not in _GATHERING:
            task.memory.append(MemoryStep(node.meta["size"]))
        starts = [MemoryStep(node.meta["size"], starts_sum=True)] if node.target is ir.accumulate else []
        adopts = bool(starts) and ir.adopts_first_term(node, own)
        task.memory += [] if adopts else starts
        if ir.keeps_unreduced(node):
            terms = ir.operand(node).meta["size"]
            task.memory += [MemoryStep(terms), MemoryStep(released(terms))]
        for value in dying[node]:
            if is_stored(value):
                task.kept += value.meta["size"].at(share) if value in own and value not in bundle_of else 0
            elif value not in own:
                is_joined = not task.is_split and ir.differs_per_microbatch(value)
                task.memory.append(
                    MemoryStep(released(Size(ir.nbytes(value)) if is_joined else value.meta["size"]), bundle_of[value])
                )
            elif value not in bundle_of and _allocates(value):
                task.memory.append(MemoryStep(released(value.meta["size"])))
        if is_renaming and _allocates(node):  # It takes over from its input, which has just been released.
            task.memory.append(MemoryStep(node.meta["size"]))
        task.memory += starts if adopts else []


def _allocates(node: fx.Node) -> bool:
    return not ir.is_view(node) and node.target not in (ir.store, ir.accumulate)
