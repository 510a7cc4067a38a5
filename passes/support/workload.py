"""Summarises the graph for the planner."""

import operator
from collections.abc import Mapping

from torch import fx

from fxplace.config.devices import device_of, is_present
from fxplace.core import ir, torch_compat
from fxplace.passes.support.allocations import resident_bytes
from fxplace.passes.support.context import Context
from fxplace.planning.memory.footprint import Footprint
from fxplace.planning.placement.workload import Block, Input, LayerPhase, Weight, Workload

_FOLLOWERS = (operator.getitem, ir.accumulate, ir.total, ir.store, ir.update, ir.cut)


def layer_phase_of(node: fx.Node) -> LayerPhase:
    return node.meta["layer"], node.meta["phase"]


def is_planned(node: fx.Node) -> bool:
    """Whether the planner chooses its device. Other nodes follow the data that they read."""
    is_follower = node.target in _FOLLOWERS or ir.is_inlined(node) or node.meta["phase"] == "update"
    return node.op == "call_function" and not is_follower


def lacks_kernel(node: fx.Node, device: str) -> bool:
    """A device that this machine lacks is planned for, never run on, so it lacks nothing."""
    op = node.target
    return (
        isinstance(op, torch_compat.OpOverload)
        and is_present(device)
        and not torch_compat.has_kernel(op, device_of(device).type)
    )


def summarise(graph: fx.Graph, context: Context, footprints: Mapping[int, Footprint]) -> Workload:
    blocks: list[Block] = []
    block_of: dict[fx.Node, int] = {}
    weights: dict[int, Weight] = {}
    counted: set[tuple[fx.Node, int | None]] = set()
    kinds = {device_of(name).type: name for name in context.options.devices}
    inputs = {slot: each for slot, each in footprints.items() if not context.script.slots[slot].has_home}
    for node in ir.values(graph):
        sources = [ir.base_of(source) for source in node.all_input_nodes]
        if not is_planned(node):
            if node.target in _FOLLOWERS and sources[0] in block_of and node.meta["phase"] != "update":
                block_of[node] = block_of[sources[0]]
                blocks[block_of[node]].work += node.meta["work"]
            continue
        shape = (layer_phase_of(node), node.meta["pin"], ir.runs_per_microbatch(node))
        if not blocks or shape != (blocks[-1].layer_phase, blocks[-1].pin, blocks[-1].is_split):
            blocks.append(Block(*shape))
        block, position = blocks[-1], len(blocks) - 1
        block_of[node] = position
        block.work += node.meta["work"]
        missing = {kind for kind, name in kinds.items() if len(kinds) > 1 and lacks_kernel(node, name)}
        block.barred.update(name for name in context.options.devices if missing and device_of(name).type in missing)
        for source in sources:
            slot = ir.slot_index(source) if source.op == "placeholder" else None
            if slot is not None and slot in inputs:
                block.saved += ir.nbytes(source) * ((source, None) not in counted)
                counted.add((source, None))
                block.inputs[slot] = Input(ir.nbytes(source), context.everywhere(context.script.slots[slot]))
            elif slot is not None:
                block.weights.add(slot)
                home = context.required_homes.get(slot)
                weights.setdefault(slot, footprints[slot].as_weight(block.layer_phase, home.device if home else None))
            elif block_of.get(source, position) != position and (source, position) not in counted:
                block.needs[block_of[source]] = block.needs.get(block_of[source], 0) + ir.nbytes(source)
                is_saved = source.meta["phase"] == "forward" and node.meta["phase"] != "forward"
                if is_saved and (source, None) not in counted:
                    blocks[block_of[source]].saved += ir.nbytes(source)
                counted |= {(source, position), (source, None if is_saved else position)}
    return Workload(blocks, weights, resident_bytes(context, inputs), context.batch, bool(context.options.staleness))
