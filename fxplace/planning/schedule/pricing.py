"""Prices task instances as jobs for the scheduler."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from fxplace.config.devices import device_of
from fxplace.planning.costs import KINDS, Costs
from fxplace.planning.schedule.job_graph import Job
from fxplace.planning.schedule.replays import Replays, is_cuda
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import Buffer, TaskInstance

# The runtime's own Python, in the cost model's `calls`, as profiles of steps of tiny ops show it.
_CALLS_AN_INSTRUCTION = 20
CALLS_A_MESSAGE = 70
_CALLS_A_TENSOR = 1
"""For each that a task takes or returns, or that a message holds."""
SENT_ALONE = 2**18
"""Bytes. Smaller tensors share a message, which costs a copy and saves a round of latency."""


def instance_bytes(instance: TaskInstance, graph: TaskGraph) -> float:
    return sum(graph.bundles[buffer.bundle].size.at(graph.share(instance.microbatch)) for buffer in instance.moved)


def _messages(instance: TaskInstance, graph: TaskGraph) -> int:
    share = graph.share(instance.microbatch)
    sizes = [value.meta["size"].at(share) for buffer in instance.moved for value in graph.bundles[buffer.bundle].values]
    return max(1, sum(each >= SENT_ALONE for each in sizes) + any(each < SENT_ALONE for each in sizes))


def jobs_for(
    instances: Sequence[TaskInstance], graph: TaskGraph, costs: Costs, priced_as: Mapping[str, str], replays: Replays
) -> tuple[list[Job], float]:
    """One job for each of a segment's instances. What earlier segments wrote is there from the start.

    Also returns the Python of the busiest process. Its workers share one GIL, so the segment cannot take less.
    """
    writer = {buffer: position for position, instance in enumerate(instances) for buffer in instance.writes}
    of_task: dict[tuple[int, int | None], int] = {}
    for position, instance in enumerate(instances):
        of_task[instance.task, instance.microbatch] = position
        if graph.tasks[instance.task].window:
            of_task[instance.task, None] = position
    seconds: dict[tuple[int, str, float], float] = {}
    python: dict[int | None, float] = defaultdict(float)
    jobs = []
    for instance, calls in zip(instances, _handling_calls(instances, graph, writer), strict=True):
        task, share = graph.tasks[instance.task], graph.share(instance.microbatch)
        found = {writer[buffer] for buffer in instance.reads if buffer in writer}
        found.update(of_task[key] for earlier in task.after if (key := (earlier, instance.microbatch)) in of_task)
        needs, microbatch = tuple(sorted(found)), None if task.is_setup else instance.microbatch
        handling = (
            0.0 if replays.is_whole and is_cuda(instance.device) else costs.python_seconds(calls, instance.device)
        )
        python[device_of(instance.device).rank] += handling
        if instance.is_copy or instance.members:
            ends = instance.members or (instance.source, instance.device)
            link, ports = costs.ring(ends) if instance.members else costs.route(*ends)
            name = f"{ends[-1]} > {ends[0]}" if instance.kind == "reduce" else f"{ends[0]} > {ends[-1]}"
            duration = instance_bytes(instance, graph) / link.bandwidth
            if (
                all(device_of(name).type == "cuda" for name in ends)
                and device_of(ends[0]).rank != device_of(ends[-1]).rank
            ):
                duration += (_messages(instance, graph) - 1) * link.latency  # NCCL's calls follow one another.
            jobs.append(Job(name, duration, needs, "copy", microbatch, link.latency, ports, task.window))
            continue
        if instance.kind == "add":
            duration = 3 * instance_bytes(instance, graph) / costs.rates(instance.device).bytes
        else:
            if (key_ := (instance.task, instance.device, share)) not in seconds:
                seconds[key_] = costs.seconds(task.work, priced_as.get(instance.device, instance.device), share)
            duration = seconds[key_]
        if duration and device_of(instance.device).is_host:  # An accelerator computes while its worker is in Python.
            duration += handling
        jobs.append(Job(instance.device, duration, needs, task.role, microbatch, window=task.window))
    return jobs, max(python.values(), default=0.0)


def launch_seconds(instances: Sequence[TaskInstance], graph: TaskGraph, costs: Costs, replays: Replays) -> float:
    """What the busiest worker takes to launch the kernels that no graph replays."""
    seconds: dict[str, float] = defaultdict(float)
    for each in instances:
        if each.kind == "compute" and is_cuda(each.device) and each.task not in replays.tasks:
            seconds[each.device] += graph.tasks[each.task].work[0, KINDS.index("ops")] / costs.rates(each.device).ops
    return max(seconds.values(), default=0.0)


def _handling_calls(instances: Sequence[TaskInstance], graph: TaskGraph, writer: dict[Buffer, int]) -> list[float]:
    """What each instance's worker spends in Python, on it and on the copies that it makes or reads."""
    reader = {
        buffer: position for position, instance in reversed(list(enumerate(instances))) for buffer in instance.reads
    }
    counts = [len(bundle.values) for bundle in graph.bundles]
    calls = [float(_CALLS_AN_INSTRUCTION)] * len(instances)
    for position, instance in enumerate(instances):
        if not (instance.is_copy or instance.members):
            calls[position] += _CALLS_A_TENSOR * sum(
                counts[buffer.bundle] for buffer in (*instance.reads, *instance.writes)
            )
        else:
            source, taker = instance.reads[-1], reader.get(instance.writes[0], position)
            is_message = device_of(source.device).rank != device_of(instance.writes[0].device).rank
            tensors = sum(counts[buffer.bundle] for buffer in instance.moved)
            for payer in (writer.get(source, taker), taker):
                calls[payer] += CALLS_A_MESSAGE + _CALLS_A_TENSOR * tensors if is_message else _CALLS_AN_INSTRUCTION / 2
    return calls
