"""A step across real processes equals eager."""

import gc
import os
import time
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace import ir
from fxplace.planning.actions import COMMUNICATION
from fxplace.runtime.backends import Backends
from tests import harness, strict
from tests.harness import SCHEDULES, assert_same, blueprint_of, devices_used, mlp, on_host, random_batches, regression
from tests.ranks.launch import launch, on_ranks
from tests.ranks.parity import (
    BATCHES,
    HALVES,
    R0,
    R1,
    R2,
    R3,
    RANKS,
    adam,
    against_eager,
    assert_whole_state_same,
    compiled,
    crossings,
    small,
    train_both,
    twins,
)

QUARTERS = {"*": R3, "0-1": R0, "2-3": R1, "4-5": R2}


def deep():
    return harness.training(mlp(6, 10, 12, 9, 3), regression)


class Normalised(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        parameters = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum() for each in parameters) ** 0.5
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad / norm


def tap_backends(before):
    """Calls `before(verb, tensors, *rest)` ahead of every message and collective of this process's steps."""
    among = Backends.among

    class Tapped:
        def __init__(self, backend):
            self._backend = backend

        def __getattr__(self, verb):
            return lambda *args: (before(verb, *args), getattr(self._backend, verb)(*args))[1]

    Backends.among = lambda *args: Tapped(among(*args))


@on_ranks(2)
def test_halves_on_two_ranks():
    placed = against_eager(placement=HALVES, microbatches=1)
    assert devices_used(placed.step, module="0") == {R0}
    assert devices_used(placed.step, module="4") == {R1}


@on_ranks(2)
def test_backward_on_another_rank():
    placed = against_eager(lambda: small(adam), placement={"*:forward": R0, "*:backward": R1})
    assert devices_used(placed.step, "weight_grad") == {R1}


@on_ranks(2)
def test_a_rank_with_nothing_to_do_still_gets_the_results():
    assert devices_used(against_eager(placement={"*": R1}).step, "weight_grad") == {R1}


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(4)
def test_uneven_microbatches_through_four_stages(schedule):
    batches = random_batches((11, 6), (11, 3))
    placed = against_eager(deep, batches, placement=QUARTERS, microbatches=5, schedule=schedule)
    assert {(R0, R1), (R1, R2), (R2, R3), (R3, R2), (R2, R1), (R1, R0)} <= crossings(placed.step)


@on_ranks(2)
def test_ranks_with_several_workers():
    a, b, c, d = devices = [f"rank:{rank}/cpu:{index}" for rank in range(2) for index in range(2)]
    for placement in ({"*": d, "0-1": a, "2-3": c, "4-5": b}, {"*": devices}, {"*": [d, a, c], "0": b}):
        placed = against_eager(deep, devices=devices, placement=placement, microbatches=4)
        assert len(blueprint_of(placed.step).busy_devices) == 4


@on_ranks(2)
def test_ranks_with_several_accelerators_that_offload():
    strict.install()
    a, b, c, d = devices = [f"rank:{rank}/sim:{index}" for rank in range(2) for index in range(2)]
    own = dist.get_rank()
    for placement in ({"*": d, "0-1": a, "2-3": c, "4-5": b}, {"*": devices}):
        step = against_eager(deep, devices=devices, placement=placement, microbatches=4, offload=True).step
        assert any(source.startswith(f"rank:{own}/sim") and target == RANKS[own] for source, target in crossings(step))
    assert strict.races() == []


@on_ranks(2)
def test_weights_tied_across_ranks():
    def build():
        model = nn.Sequential(nn.Embedding(11, 6), nn.Tanh(), nn.Linear(6, 6), nn.Linear(6, 11, bias=False))
        model[3].weight = model[0].weight
        return harness.training(model, harness.classification)

    placed = against_eager(build, random_batches((11, (8,)), (11, (8,))), placement=HALVES)
    assert placed.model[3].weight is placed.model[0].weight


@on_ranks(2)
def test_clipping_by_the_global_norm():
    eager, placed = twins(lambda: small(clip=0.05), placement=HALVES)
    train_both(eager, placed)
    assert placed.step(*BATCHES[0])[1] > 0.05


@pytest.mark.filterwarnings("ignore:fxplace")
@on_ranks(2)
def test_batch_norm():
    def build():
        layers = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.BatchNorm1d(8), nn.Linear(8, 3)
        return harness.training(nn.Sequential(*layers), regression)

    for placement in (HALVES, {"*": [R0, R1]}):
        assert against_eager(build, placement=placement).model[3].num_batches_tracked == 3


@on_ranks(2)
def test_input_gradients_and_awkward_tensors_reach_every_rank():
    def build():
        model = mlp(6, 10, 12, 3)
        model.register_parameter("unused", nn.Parameter(torch.ones(2)))
        model[4].bias.requires_grad_(False)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(x, y, nothing):
            optimizer.zero_grad()
            out = model(x)
            loss = nn.functional.mse_loss(out, y)
            loss.backward()
            optimizer.step()
            odd = out.t(), out > 0, (9 * out).short(), out.bfloat16(), out[:0], loss.expand(2, 3), nothing + loss
            return {"odd": odd, "complex": torch.complex(out, -out), "number": loss.item(), "weight": model[4].weight}

        return SimpleNamespace(step=step, model=model, optimizer=optimizer)

    batches = [(x.requires_grad_(), y, torch.ones(0)) for x, y in BATCHES]
    assert against_eager(build, batches, placement=HALVES).model.unused.grad is None


@on_ranks(2)
def test_dropout_follows_the_seed_of_rank_0_whatever_the_placement():
    def losses(placement, seed):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 32), nn.Dropout(), nn.Linear(32, 32), nn.Dropout(), nn.Linear(32, 3))
        step = compiled(harness.training(model, regression).step, placement=placement)
        torch.manual_seed(seed)
        return torch.stack([step(*batch)[0] for batch in BATCHES])

    first = losses(HALVES, 1)
    assert torch.equal(losses(HALVES, 1 + 7 * dist.get_rank()), first)
    torch.testing.assert_close(losses({"*:forward": R0, "*:backward": R1}, 1), first)
    assert not torch.equal(losses(HALVES, 2), first)


@on_ranks(2)
def test_branches_on_tensor_values():
    def build():
        world = small()
        model, optimizer = world.model, world.optimizer

        def step(x, y):
            optimizer.zero_grad()
            loss = regression(model, x, y)
            if loss > 10:
                loss = loss.log()
            loss.backward()
            optimizer.step()
            return -loss if loss > 3 else loss

        world.step = step
        return world

    batches = [(x, y * scale) for scale in (1, 30, 1) for x, y in BATCHES[:2]]
    assert len(against_eager(build, batches, placement=HALVES).step.plans) > 1


@pytest.mark.parametrize("clips", [False, True])
@on_ranks(2)
def test_an_overflow_on_one_rank_skips_the_update_on_all(clips):
    def build():
        world = small(adam)
        model, optimizer = world.model, world.optimizer
        scaler = world.scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)

        def step(x, y, penalty):
            optimizer.zero_grad()
            loss = regression(model, x, y)
            scaler.scale(loss + (model[4].bias * penalty).sum()).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model[0].parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            return loss

        world.step = step
        return world

    batches = [(*batch, torch.tensor(penalty)) for batch, penalty in zip(BATCHES, (0.0, 1e38, 0.0), strict=True)]
    placed = against_eager(build, batches, placement=HALVES)
    assert placed.scaler.get_scale() == 512
    assert [state["step"] for state in placed.optimizer.state.values()] == [2] * 6


@on_ranks(2)
def test_accumulation_with_a_scheduler():
    def build():
        world = small()
        model, optimizer = world.model, world.optimizer
        scheduler = world.scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)

        def step(x, y, updates):
            loss = regression(model, x, y)
            loss.backward()
            if updates:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            return loss

        world.step = step
        return world

    batches = [(*batch, batch is BATCHES[2]) for batch in (*BATCHES, *BATCHES, BATCHES[0])]
    for placement in (HALVES, {"*": [R0, R1]}):
        assert against_eager(build, batches, placement=placement).scheduler.get_last_lr() == [0.0125]


@on_ranks(2)
def test_an_evaluation_step_shares_the_weights():
    eager, placed = twins(small, placement=HALVES)
    evaluate = compiled(torch.no_grad()(lambda x: placed.model(x)))
    for batch in BATCHES:
        torch.testing.assert_close(evaluate(batch[0]), eager.model(batch[0]))
        train_both(eager, placed, [batch])
    evaluate.gather()
    assert_whole_state_same(placed, eager)


@pytest.mark.parametrize("size", [2, 4])
def test_replicas_sum_gradients_in_buckets_while_backward_runs(size):
    for verbs in launch(size, _train_replicated):
        assert ("allreduce" in verbs) == (size > 2)


def _train_replicated():
    verbs = set()
    tap_backends(lambda verb, *_: verbs.add(verb))
    size = dist.get_world_size()
    placed = against_eager(
        lambda: harness.training(mlp(*[256] * 9), regression),
        random_batches((1024, 256), (1024, 256), count=2),
        placement={"*": RANKS[:size]},
        microbatches=size,
        cost_model=modest_hosts(),
    )
    blueprint = blueprint_of(placed.step)
    own = [action for action in blueprint.simulation.actions[0] if action.device == RANKS[dist.get_rank()]]
    roles = [blueprint.tasks.tasks[action.run.task].role if action.verb == "run" else None for action in own]
    last_backward = max(position for position, role in enumerate(roles) if role in ("input_grad", "weight_grad"))
    sums = [action.verb in COMMUNICATION and blueprint.tasks.tasks[action.run.task].kind == "reduce" for action in own]
    assert sum(sums[:last_backward]) >= 2
    assert sum(sums) < len(list(placed.model.parameters()))
    if dist.get_rank():  # It starts on the first layers while the weights of the last are on their way.
        last_forward = max(position for position, role in enumerate(roles[:last_backward]) if role == "forward")
        ahead = [action.verb for action in own[: last_forward + 1] if action.verb == "land" or action.run.microbatch]
        assert "land" in ahead[ahead.index("run") :]
    return verbs


@pytest.mark.parametrize(("calls", "is_hidden"), [(1e7, True), (1e4, False)])
def test_replicas_hide_their_copies_only_where_that_repays_the_messages(calls, is_hidden):
    costs = modest_hosts(calls=calls)
    world = harness.training(mlp(*[256] * 9), regression)
    step = fxplace.compile(world.step, devices=[R0, R1], placement={"*": [R0, R1]}, microbatches=2, cost_model=costs)
    tasks = step._plan(random_batches((1024, 256), (1024, 256))[0], {}).blueprint.tasks.tasks
    buckets = sum(task.kind == "reduce" for task in tasks) - 1  # One sums the loss.
    assert (buckets > 1) == is_hidden


def modest_hosts(**changed_rates):
    """A cost model under which small layers, and their gradients' way, take long enough to overlap."""
    document = harness.COSTS.to_json()
    for rates in document["devices"].values():
        rates.update(matmul=1e10, **changed_rates)
    document["links"]["network"]["bandwidth"] = 1e9
    return fxplace.CostModel.from_json(document, "the test")


@pytest.mark.parametrize("size", [2, 4])
def test_replicas_of_the_planners_choosing_share_the_update(size):
    assert launch(size, _train_planned_replicas, torch.optim.AdamW) == [16 // size] * size


def test_replicas_leave_an_unknown_optimizer_on_one_rank():
    assert launch(2, _train_planned_replicas, Normalised) == [16, 0]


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
    kept = sum(not each.is_meta for each in placed.model.parameters())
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
    blueprint = blueprint_of(placed.step)
    graph = blueprint.graph
    from_weights = {node.name for node in ir.depending_on_weights(graph, blueprint.script.slots)}
    assert {transfer.value for transfer in blueprint.transfers} <= from_weights


@pytest.mark.parametrize(
    "placement",
    [{"*": [R2, R3], "0-3": [R0, R1]}, {"*": [R3, R1, R2], "0-1": R0}, {"*:forward": R0, "*:backward": [R1, R2, R3]}],
    ids=["two-by-two", "one-then-three", "replicated-backward"],
)
@on_ranks(4)
def test_replicas_mix_with_pipelining(placement):
    placed = against_eager(lambda: small(clip=0.1), placement=placement, microbatches=4)
    assert blueprint_of(placed.step).busy_devices == RANKS


@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_lags_finishes_its_last_step_after_the_others_have_hung_up(size):
    assert len(set(launch(size, _train_once_with_a_slow_listener))) == 1


def _train_once_with_a_slow_listener():
    if dist.get_rank() == 1:
        tap_backends(lambda verb, tensors, *_: verb == "recv" and tensors[0].dim() == 2 and time.sleep(0.2))
    _, placed = twins(small, placement={"*": R0})
    loss = placed.step(*BATCHES[0])[0].item()
    del placed
    gc.collect()
    return loss


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux's scheduler")
@on_ranks(2)
def test_a_rank_gives_way_after_each_wait_and_keeps_its_own_scheduling_policy():
    policy, events = os.sched_getscheduler(0), []
    placed = against_eager(placement=HALVES)
    placed.step(*BATCHES[0])
    tap_backends(lambda verb, *_: events.append(verb))
    with mock.patch.object(os, "sched_yield", lambda: events.append("yield")):
        placed.step(*BATCHES[0])
    assert events[-1] == "yield"
    assert events.count("yield") >= events.count("recv") > 3
    assert os.sched_getscheduler(0) == policy


@on_ranks(2)
def test_ranks_need_no_control_of_the_scheduler():
    for name in [name for name in vars(os) if name.lower().startswith("sched_")]:
        delattr(os, name)
    against_eager(placement=HALVES)


@on_ranks(2)
def test_no_message_relies_on_a_tag():
    tags = []
    tap_backends(lambda verb, tensors, peer, tag: tags.append(tag))
    against_eager(deep, placement={"*": R1, "0": R0, "4": R0}, microbatches=4)
    assert len(tags) > 50
    assert set(tags) == {0}


@on_ranks(2)
def test_a_slow_link_is_measured_and_cut_where_tensors_are_small():
    bandwidth = 4e6
    tap_backends(lambda verb, tensors, *_: verb == "send" and time.sleep(tensors[0].nbytes / bandwidth))
    # The model is too large for one rank, and the narrow layer is off its middle.
    eager, placed = twins(
        lambda: harness.training(mlp(4, 256, 256, 256, 2, 256, 256, 256, 256, 4), regression),
        cost_model=None,
        microbatches=1,
        recompute=False,
        memory=3_900_000,
    )
    train_both(eager, placed, random_batches((64, 4), (64, 4), count=1))
    blueprint = blueprint_of(placed.step)
    assert bandwidth / 3 < blueprint.costs.link(R0, R1).bandwidth < bandwidth * 1.5
    assert blueprint.busy_devices == [R0, R1]
    assert max(transfer.nbytes for transfer in blueprint.transfers) <= 64 * 4 * 4


@on_ranks(4)
def test_subgroups_train_apart():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    own, other = groups if dist.get_rank() % 2 == 0 else reversed(groups)
    against_eager(small if own is groups[0] else deep, placement=HALVES, group=own)
    with pytest.raises(fxplace.PlacementError, match=f"rank {dist.get_rank()} is not in `group`"):
        compiled(small().step, devices=[R0, R1], group=other)(*BATCHES[0])


@on_ranks(2)
def test_a_new_batch_size_makes_a_new_plan():
    batches = [*BATCHES[:2], *random_batches((5, 6), (5, 3), count=1), BATCHES[2]]
    assert len(against_eager(batches=batches, placement=HALVES).step.plans) == 2


@on_ranks(2)
def test_an_unknown_optimizer_must_live_on_one_rank():
    against_eager(lambda: small(Normalised), placement=HALVES | {"*:update": R0})
    eager, placed = twins(lambda: small(Normalised), placement=HALVES)
    with pytest.raises(fxplace.FxplaceError, match="Normalised is not known to treat each parameter on its own"):
        placed.step(*BATCHES[0])
    assert_same(on_host(placed.model), on_host(eager.model))
