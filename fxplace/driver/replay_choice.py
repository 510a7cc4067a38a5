"""Which tasks of a placed graph can be CUDA graphs, and what their pools take."""

from collections import Counter

from torch import fx

from fxplace.core import ir
from fxplace.core.ops.capturable import obstacle_to_capture
from fxplace.passes.support.context import Context
from fxplace.planning.schedule.replays import Replays, is_cuda
from fxplace.planning.schedule.tasks import Task, TaskGraph


def choose_replays(graph: fx.Graph, tasks: TaskGraph, context: Context, obstacle: str | None = None) -> Replays:
    """Its `is_whole` says whether they may be, and its `pools` has only the inputs that are copied there."""
    options = context.options
    if not options.cuda_graphs:
        return Replays()
    obstacle = obstacle or ("a delayed update has two batches in flight" if options.staleness else None)
    own = {
        at: task for at, task in enumerate(tasks.tasks) if task.kind == "compute" and any(map(is_cuda, task.devices))
    }
    needs_state = keeps_eager_draws(tasks, context) and bool(ir.repeated_draws(graph))
    replays, replayed, drawing = Replays(), set[int](), set[str]()
    for number, task in own.items():
        if reason := obstacle or _obstacle_in(task, needs_state):
            replays.obstacles.setdefault(reason, []).append(task.name)
        elif any(ir.is_aten(node) and not ir.is_view(node) for node in task.nodes):
            replayed.add(number)
            drawing.update(task.devices if any(map(ir.is_random, task.nodes)) else ())
    replays.tasks = frozenset(replayed)
    # A replay seeds its generators on their own GPU's stream, for which a graph of another GPU would not wait.
    is_on_gpus = all(map(is_cuda, context.homes.values())) and not options.is_distributed and len(drawing) <= 1
    replays.is_whole = bool(replayed) and is_on_gpus and not replays.obstacles
    inputs: Counter[str] = Counter()
    for node in graph.find_nodes(op="placeholder"):
        slot = context.slot_of(node)
        if not (slot and slot.has_home and node.meta["read"].kind == "tensor"):
            inputs.update(dict.fromkeys(ir.devices_of(node), ir.nbytes(node)))
    replays.pools = {name: inputs[name] for number in replayed for name in own[number].devices if is_cuda(name)}
    return replays


def _obstacle_in(task: Task, needs_state: bool) -> str | None:
    if not all(map(is_cuda, task.devices)):
        return "one of its replicas is no GPU"
    if needs_state and any(map(ir.is_random, task.nodes)):
        return "a recomputed random op needs the generator's state, which `microbatches=2` would replace with a seed"
    return next(filter(None, map(obstacle_to_capture, task.nodes)), None)


def keeps_eager_draws(tasks: TaskGraph, context: Context) -> bool:
    """The user's settings decide this, and never a choice of the planner's."""
    options, count = context.options, context.strategy.microbatches
    is_pinned_to_one = bool(options.rules) and len(tasks.busy_devices(options.devices)) == 1 and not options.staleness
    return (len(options.devices) == 1 or is_pinned_to_one) and count == 1 and not options.is_distributed
