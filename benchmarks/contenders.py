"""The ways to run a workload's step. Each takes a fresh workload, and returns a function that runs one step.

Everything runs in a group of two processes. A contender in `ALONE` uses rank 0 with all cores, while rank 1 sleeps.
One in `TOGETHER` uses both, with half of the cores each. Peers get the fused optimizer, their best ordinary setting.
"""

import contextlib
import functools
import itertools
from unittest import mock

import torch
import torch.distributed as dist
from rounds import calls_per_turn, seconds_per_call
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fxplace
from fxplace.codegen.host import matmul

HAS_GPUS = torch.cuda.device_count() >= 2
FIRST = "cuda:0" if torch.cuda.is_available() else "cpu"
PAIR = {0: ["cpu:0", "cpu:1"], 1: ["cuda:0", "cpu"]}.get(torch.cuda.device_count(), ["cuda:0", "cuda:1"])
OF_RANK = ["cuda:0", "cuda:1"] if HAS_GPUS else ["cpu", "cpu"]
RANKS = [f"rank:{rank}/{device}" for rank, device in enumerate(OF_RANK)]


class NotApplicable(Exception):
    """The peer would need the model rewritten."""


def _bound(step, workload):
    return functools.partial(step, workload.x, workload.y)


def _stages(model, count):
    if not isinstance(model, nn.Sequential) or len(model) < count:
        raise NotApplicable
    ends = [round(len(model) * number / count) for number in range(count + 1)]
    return [model[ends[number] : ends[number + 1]] for number in range(count)]


def eager(workload, **optimizer_settings):
    return _bound(workload.step(**optimizer_settings), workload)


def torch_compile(workload):
    torch.compiler.reset()
    optimizer = torch.optim.AdamW(workload.model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(lambda x, y: workload.loss(workload.model(x), y), dynamic=False)

    def step(x, y):
        optimizer.zero_grad()
        forward(x, y).backward()
        optimizer.step()

    return _bound(step, workload)


def hand_split(workload):
    """On host workers, `.to` moves nothing, so this is eager again."""

    class Halves(nn.ModuleList):
        def forward(self, x):
            return self[1](self[0](x).to(PAIR[1])).to(x.device)

    halves = Halves(half.to(device) for half, device in zip(_stages(workload.model, 2), PAIR, strict=True))
    return _bound(workload.step(halves, fused=True), workload)


def placed(workload, **settings):
    return _bound(fxplace.compile(workload.step(), **settings), workload)


def placed_with_stock_kernels(workload, **settings):
    """The kernels that the peers run, so that only the runtime and the schedule differ."""
    run = _bound(fxplace.compile(workload.step(fused=True), devices=RANKS, **settings), workload)

    def step():
        if run.func.plans:
            return run()
        with mock.patch.object(matmul, "prefers_onednn", lambda *_: False):  # The first call chooses them.
            return run()

    step.func = run.func
    return step


def replica(workload):
    """Two of these at once are what the hardware can give. Each does a whole batch, so the driver halves its time."""
    return placed(workload, devices=[OF_RANK[dist.get_rank()]])


@functools.cache
def _peer_group():
    return dist.new_group(backend="nccl") if HAS_GPUS else None


def ddp(workload):
    wrapped = nn.parallel.DistributedDataParallel(
        workload.model, process_group=_peer_group(), gradient_as_bucket_view=True
    )
    x, y = (each.chunk(2)[dist.get_rank()] for each in (workload.x, workload.y))
    return functools.partial(workload.step(wrapped, fused=True), x, y)


def fsdp(workload):
    model, mesh = workload.model, init_device_mesh(workload.x.device.type, (2,))
    stacks = [each for each in model.modules() if isinstance(each, nn.ModuleList)] or [model]
    for module in (*(layer for stack in stacks for layer in stack.children()), model):
        fully_shard(module, mesh=mesh)
    x, y = (each.chunk(2)[dist.get_rank()] for each in (workload.x, workload.y))
    return functools.partial(workload.step(fused=True), x, y)


_SCHEDULES = {
    pipelining.ScheduleGPipe: [[0], [1]],
    pipelining.Schedule1F1B: [[0], [1]],
    pipelining.ScheduleInterleaved1F1B: [[0, 2], [1, 3]],
    pipelining.ScheduleInterleavedZeroBubble: [[0, 2], [1, 3]],
    pipelining.ScheduleZBVZeroBubble: [[0, 3], [1, 2]],
}
"""For each rank, the stages that it holds."""


def _pipeline(workload, kind, microbatches):
    own, count = _SCHEDULES[kind][dist.get_rank()], 2 * len(_SCHEDULES[kind][0])
    modules = _stages(workload.model, count)
    stages = [
        pipelining.PipelineStage(modules[each], each, count, workload.x.device, group=_peer_group()) for each in own
    ]
    schedule = kind(stages if count > 2 else stages[0], microbatches, loss_fn=workload.loss)
    optimizer = torch.optim.AdamW(nn.ModuleList(modules[each] for each in own).parameters(), lr=1e-4, fused=True)

    def step():
        optimizer.zero_grad()
        target = {"target": workload.y} if count - 1 in own else {}
        schedule.step(*([workload.x] if 0 in own else []), **target, return_outputs=False)
        optimizer.step()

    step.settings = f"{kind.__name__}, {microbatches} micro-batches"
    return step


def _fastest(steps, count, rounds):
    """Both ranks rank them alike: by the slower rank's time, as a share of the round's."""
    calls = torch.tensor(calls_per_turn(next(iter(steps.values()))))  # One short call is mostly noise.
    dist.broadcast(calls, 0)
    times = torch.zeros(rounds, len(steps))
    for turn, (position, step) in itertools.product(range(rounds), enumerate(steps.values())):
        dist.barrier()
        times[turn, position] = seconds_per_call(step, int(calls))
    dist.all_reduce(times, dist.ReduceOp.MAX)
    order = (times / times.mean(1, keepdim=True)).median(0).values.argsort()
    return dict(list(steps.items())[position] for position in order[:count])


def best_pipeline(workload):
    """Tries five schedules and three counts in turns, then starts again from the initial weights."""
    initial = {name: value.clone() for name, value in workload.model.state_dict().items()}
    steps = {}
    for settings in itertools.product(_SCHEDULES, (2, 4, 8)):
        with contextlib.suppress(NotApplicable):
            steps[settings] = _pipeline(workload, *settings)
            steps[settings]()
    if not steps:
        raise NotApplicable
    (best,) = _fastest(_fastest(steps, count=4, rounds=2), count=1, rounds=9)
    workload.model.load_state_dict(initial)
    workload.model.zero_grad()
    return _pipeline(workload, *best)


ALONE = {
    "eager": eager,
    "eager-fused": functools.partial(eager, fused=True),
    "torch.compile": torch_compile,
    "hand-split": hand_split,
    "fxplace-one": functools.partial(placed, devices=[FIRST]),
    "fxplace": functools.partial(placed, devices=PAIR),
    "inductor": functools.partial(placed, devices=PAIR, backend="inductor"),
}
TOGETHER = {
    "pipelining": best_pipeline,
    "ddp": ddp,
    "fsdp": fsdp,
    "replicas": replica,
    "ranks": placed_with_stock_kernels,
    "ranks-replicated": functools.partial(placed_with_stock_kernels, placement={"*": RANKS}),
}
