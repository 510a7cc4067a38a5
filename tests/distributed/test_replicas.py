"""Replicas on several ranks: how they sum their gradients, and what they share."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace.core import ir
from fxplace.core.stock_optimizers import treats_parameters_apart
from fxplace.distributed.shells import Shell
from fxplace.planning.schedule.instructions import COMMUNICATION
from tests.support import harness
from tests.support.harness import assert_same, compiled_plan_of, mlp, on_host, random_batches, regression
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import (
    HOSTS,
    R0,
    R1,
    R2,
    R3,
    RANKS,
    Normalised,
    against_eager,
    assert_whole_state_same,
    between_ranks,
    held,
    small,
    train_both,
    twins,
)
from tests.support.ranks.taps import tap_groups


def modest_hosts(**changed_rates):
    """A cost model under which small layers, and their gradients' way, take long enough to overlap."""
    document = harness.costs_with(matmul=1e10, **changed_rates)
    document["links"]["network"]["bandwidth"] = 1e9
    return fxplace.CostModel.from_json(document, "the test")


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("size", [2, 4])
def test_replicas_sum_gradients_in_buckets_while_backward_runs(size):
    for verbs in launch(size, _train_replicated):
        has_collectives = size > 2 and "cuda" in R0
        assert verbs == {"send", "recv", *(("reduce", "broadcast") if has_collectives else ())}


def _train_replicated():
    verbs = set()
    tap_groups(lambda verb, *_: verbs.add(verb))
    size = dist.get_world_size()
    placed = against_eager(
        lambda: harness.training(mlp(*[256] * 9), regression),
        random_batches((1024, 256), (1024, 256), count=2),
        placement={"*": RANKS[:size]},
        microbatches=size,
        cost_model=modest_hosts(),
    )
    compiled_plan = compiled_plan_of(placed.step)
    own = [
        instruction
        for instruction in compiled_plan.simulation.instructions[0]
        if instruction.device == RANKS[dist.get_rank()]
    ]
    roles = [
        compiled_plan.tasks.tasks[instruction.instance.task].role if instruction.verb == "run" else None
        for instruction in own
    ]
    last_backward = max(position for position, role in enumerate(roles) if role in ("input_grad", "weight_grad"))
    sums = [
        instruction.verb in COMMUNICATION and compiled_plan.tasks.tasks[instruction.instance.task].kind == "reduce"
        for instruction in own
    ]
    assert sum(sums[:last_backward]) >= 2
    assert sum(sums) < len(list(placed.model.parameters()))
    if dist.get_rank():  # It starts on the first layers while the weights of the last are on their way.
        last_forward = max(position for position, role in enumerate(roles[:last_backward]) if role == "forward")
        ahead = [
            instruction.verb
            for instruction in own[: last_forward + 1]
            if instruction.verb == "land" or instruction.instance.microbatch
        ]
        assert "land" in ahead[ahead.index("run") :]
    return verbs


@pytest.mark.parametrize(("calls", "is_hidden"), [(1e7, True), (1e4, False)])
def test_replicas_hide_their_copies_only_where_that_repays_the_messages(calls, is_hidden):
    costs = modest_hosts(calls=calls)
    world = harness.training(mlp(*[256] * 9), regression)
    step = fxplace.compile(world.step, devices=HOSTS[:2], placement={"*": HOSTS[:2]}, microbatches=2, cost_model=costs)
    tasks = step.plan(*random_batches((1024, 256), (1024, 256))[0])._compiled_plan.tasks.tasks
    buckets = sum(task.kind == "reduce" for task in tasks) - 1  # One sums the loss.
    assert (buckets > 2) == is_hidden, "each home needs one"


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_replicas_of_the_planners_choosing_share_the_update(size):
    assert launch(size, _train_planned_replicas, torch.optim.AdamW) == [16 // size] * size


@pytest.mark.slow
def test_replicas_leave_an_unknown_optimizer_on_one_rank():
    assert launch(2, _train_planned_replicas, Normalised) == [16, 0]


class Lion(torch.optim.Optimizer):
    def __init__(self, parameters, lr=0.01, limit=None):
        super().__init__(parameters, {"lr": lr, "limit": limit})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            trained = [each for each in group["params"] if each.grad is not None]
            if group["limit"] and trained:
                torch.nn.utils.clip_grad_norm_(trained, group["limit"])
            for parameter in trained:
                state = self.state[parameter]
                state["count"] = state.get("count", 0) + 1
                momentum = state.setdefault("momentum", torch.zeros_like(parameter))
                parameter -= group["lr"] * momentum.lerp(parameter.grad, 0.1).sign()
                momentum.lerp_(parameter.grad, 0.01)


class CountingLion(Lion):
    def step(self):
        self.param_groups[0]["updates"] = len(self.state)
        super().step()


def test_a_trial_tells_whether_an_optimizer_treats_its_parameters_apart():
    model = mlp(6, 10, 3)
    before, generator = on_host(model), torch.get_rng_state()
    kinds = [Lion, functools.partial(Lion, limit=100.0), CountingLion, functools.partial(Normalised, lr=0.1)]
    optimizers = [kind(model.parameters()) for kind in kinds]
    assert list(map(treats_parameters_apart, optimizers)) == [True, False, False, False]
    assert_same(on_host(model), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert not any(each.state for each in optimizers)


@on_ranks(2)
def test_an_optimizer_that_passes_the_trial_spreads_its_state():
    eager, placed = twins(lambda: small(Lion), placement={"*": RANKS[:2]})
    train_both(eager, placed)
    assert 0 < len(held(placed.model)) < 6


def _train_planned_replicas(optimizer):
    """Returns how many parameters this rank keeps."""
    size = dist.get_world_size()
    eager, placed = twins(
        lambda: harness.training(mlp(*[64] * 9), regression, lambda each: optimizer(each, lr=1e-4), clip=0.05),
        devices=RANKS[:size],
        microbatches=size,
        cost_model=modest_hosts(),
    )
    train_both(eager, placed, random_batches((16384, 64), (16384, 64), count=2))
    assert tuple(RANKS[:size]) in {node.meta.get("device") for node in placed.step.plans[0].graph_module.graph.nodes}
    kept = sum(not isinstance(each, Shell) for each in placed.model.parameters())
    placed.step.gather()
    assert_whole_state_same(placed, eager)
    return kept


@on_ranks(2)
def test_each_replica_works_out_for_itself_what_follows_from_the_batch():
    def masked(model, x, labels):
        scores = model(x) + torch.arange(4.0).softmax(0)
        weights = x.abs().max(1).values
        spread = (scores.square().sum(1) * weights).sum() / weights.sum()
        return nn.functional.cross_entropy(scores, labels, ignore_index=0) + spread

    batches = random_batches((9, 6), (4, (9,)))
    placed = against_eager(lambda: harness.training(mlp(6, 10, 4), masked), batches, placement={"*": [R0, R1]})
    compiled_plan = compiled_plan_of(placed.step)
    graph = compiled_plan.graph
    from_weights = {node.name for node in ir.depending_on_weights(graph, compiled_plan.script.slots)}
    assert {transfer.value for transfer in between_ranks(compiled_plan)} <= from_weights


@pytest.mark.slow
@pytest.mark.parametrize(
    "placement",
    [{"*": [R2, R3], "0-3": [R0, R1]}, {"*": [R3, R1, R2], "0-1": R0}, {"*:forward": R0, "*:backward": [R1, R2, R3]}],
    ids=["two-by-two", "one-then-three", "replicated-backward"],
)
@on_ranks(4)
def test_replicas_mix_with_pipelining(placement):
    placed = against_eager(lambda: small(clip=0.1), placement=placement, microbatches=4)
    assert compiled_plan_of(placed.step).busy_devices == RANKS
