"""A step across real processes equals eager."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

import fxplace
from tests.support import harness, strict
from tests.support.harness import (
    SCHEDULES,
    assert_same,
    compiled_plan_of,
    devices_used,
    mlp,
    on_host,
    random_batches,
    regression,
)
from tests.support.ranks.launch import on_ranks
from tests.support.ranks.parity import (
    BATCHES,
    HALVES,
    R0,
    R1,
    R2,
    R3,
    RANKS,
    Normalised,
    adam,
    against_eager,
    assert_whole_state_same,
    compiled,
    crossings,
    deep,
    small,
    train_both,
    twins,
)

QUARTERS = {"*": R3, "0-1": R0, "2-3": R1, "4-5": R2}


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


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(4)
def test_uneven_microbatches_through_four_stages(schedule):
    batches = random_batches((11, 6), (11, 3))
    placed = against_eager(deep, batches, placement=QUARTERS, microbatches=5, schedule=schedule)
    assert {(R0, R1), (R1, R2), (R2, R3), (R3, R2), (R2, R1), (R1, R0)} <= crossings(placed.step)


@pytest.mark.slow
@on_ranks(2)
def test_ranks_with_several_workers():
    a, b, c, d = devices = [f"rank:{rank}/cpu:{index}" for rank in range(2) for index in range(2)]
    for placement in ({"*": d, "0-1": a, "2-3": c, "4-5": b}, {"*": devices}, {"*": [d, a, c], "0": b}):
        placed = against_eager(deep, devices=devices, placement=placement, microbatches=4)
        assert len(compiled_plan_of(placed.step).busy_devices) == 4


@pytest.mark.slow
@pytest.mark.simulated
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


@pytest.mark.slow
@pytest.mark.cuda_too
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


@pytest.mark.slow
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


@pytest.mark.slow
@pytest.mark.cuda_too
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


@pytest.mark.slow
@on_ranks(4)
def test_subgroups_train_apart():
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    own, other = groups if dist.get_rank() % 2 == 0 else reversed(groups)
    against_eager(small if own is groups[0] else deep, placement=HALVES, group=own)
    with pytest.raises(fxplace.PlacementError, match=f"rank {dist.get_rank()} is not in `group`"):
        compiled(small().step, devices=[R0, R1], group=other)(*BATCHES[0])


@pytest.mark.slow
@on_ranks(2)
def test_a_new_batch_size_makes_a_new_plan():
    batches = [*BATCHES[:2], *random_batches((5, 6), (5, 3), count=1), BATCHES[2]]
    assert len(against_eager(batches=batches, placement=HALVES).step.plans) == 2


@on_ranks(2)
def test_an_unknown_optimizer_must_live_on_one_rank():
    against_eager(lambda: small(Normalised), placement=HALVES | {"*:update": R0})
    eager, placed = twins(lambda: small(Normalised), placement=HALVES)
    with pytest.raises(fxplace.FxplaceError, match="Normalised did not treat each parameter on its own"):
        placed.step(*BATCHES[0])
    assert_same(on_host(placed.model), on_host(eager.model))


@on_ranks(2)
def test_every_rank_uses_the_python_draws_of_rank_0():
    random.seed(dist.get_rank())
    step, reference = compiled(lambda x: x * random.random(), microbatches=1), random.Random(0)
    for _ in range(3):
        torch.testing.assert_close(step(torch.ones(2)), torch.full((2,), reference.random()))


@pytest.mark.parametrize("kind", ["Muon", "Adafactor"])
@on_ranks(2)
def test_optimizers_that_work_on_whole_matrices(kind):
    def optimizer(parameters):
        return getattr(torch.optim, kind)([each for each in parameters if each.dim() == 2], lr=0.02)

    against_eager(lambda: small(optimizer), placement=HALVES, microbatches=1)
