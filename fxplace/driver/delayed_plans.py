"""Which steps can have a delayed update, and how far their batches may overlap."""

import functools
from collections.abc import Callable
from typing import NoReturn

from torch import fx

from fxplace.capture.tracing.trace import Capture
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.core.script import Bindings
from fxplace.errors import CaptureError
from fxplace.passes.support.context import Context
from fxplace.planning.schedule.simulator import Simulator
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.two_batches import TurnSimulator


def require_delayable(captured: Capture, bindings: Bindings) -> None:
    """Up to its first commit a step reads the delayed weights, and after it the newest."""
    graph, script = captured.graph, captured.script
    weights = set(script.weight_slots(bindings))
    delayed = ir.descendants(
        graph, lambda node: node.op == "placeholder" and ir.slot_index(node) in weights and not node.meta["read"].commit
    )
    written: dict[object, int] = {
        key: slot for commit in script.commits for slot, key in commit.data.items() if slot in weights
    }
    for node in ir.values(graph):
        is_late = script.segments[node.meta["segment"]].commits_before > 0
        if node.target is ir.store and node.args[1] in written and (node in delayed or not is_late):
            what = f"writes to `{script.slots[written[node.args[1]]].name}` from the delayed weights"
            _refuse(ir.operand(node).meta["source"], what, "Leave that to an optimizer, or do it after `step()`")
        if is_late and node.meta["phase"] in BACKWARD:
            what = "runs a backward after a call of an optimizer, scheduler or scaler"
            _refuse(node.meta["source"], what, "Put every backward before the first such call")


def _refuse(line: str, what: str, advice: str) -> NoReturn:
    raise CaptureError(f"{line}: the step {what}, so it cannot be streamed. {advice}, or use `staleness=0`.")


def turn_simulator(graph: fx.Graph, context: Context, tasks: TaskGraph) -> Callable[..., Simulator]:
    script, strategy = context.script, context.strategy
    homes = {node.meta["device"] for node in graph.find_nodes(op="call_function", target=ir.update)}
    backward = (node for node in ir.values(graph) if "task" in node.meta and node.meta["phase"] in BACKWARD)
    trainers = {name for node in backward if ir.is_aten(node) for name in ir.devices_of(node)}
    written = {slot for commit in script.commits for slot in commit.data}
    reads = [node.meta["read"] for node in graph.find_nodes(op="placeholder")]
    # The commits must need no worker, and change nothing but weights that the workers read.
    is_free = not script.answers and all(task.kind == "load" or not task.segment for task in tasks.tasks)
    is_free &= not any(read.kind == "grad" or (read.kind == "tensor" and read.index in written) for read in reads)
    # A plan that is short of memory has no room for the activations, or the fetched weights, of two batches.
    has_room = strategy.prefetches and not strategy.weights.are_fetched
    is_aside = bool(homes) and homes.isdisjoint(trainers)
    overlaps = len(context.options.devices) > 1 and has_room
    return functools.partial(TurnSimulator, overlaps_batches=overlaps, updates_aside=is_aside and is_free)
