"""Micro-batches equal the whole batch, under every schedule."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import strict
from tests.support.forcing import on_one_thread
from tests.support.harness import (
    SCHEDULES,
    A,
    B,
    C,
    D,
    against_eager,
    classification,
    compiled,
    compiled_plan_of,
    mlp,
    random_batches,
    regression,
    training,
)

HALVES = {"0": A, "2": B}
every_schedule = pytest.mark.parametrize("schedule", SCHEDULES)
may_join = pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")


def run(loss, batches, schedule, model=lambda: mlp(4, 8, 4), **settings):
    settings = {"placement": HALVES, "microbatches": 2, **settings}
    return against_eager(lambda: training(model(), loss), batches, schedule=schedule, **settings)


@every_schedule
@pytest.mark.parametrize("valid_in_first_half", [1, 0])
def test_ignored_labels_weigh_each_token_alike(valid_in_first_half, schedule):
    x, y = random_batches((20, 4), (4, (20,)))[0]
    y[valid_in_first_half:11] = -100
    world = run(classification, [(x, y)] * 2, schedule)
    assert compiled_plan_of(world.step).joins == []
    assert world.model[0].weight.isfinite().all()


WEIGHTS = torch.tensor([0.1, 1.0, 2.0, 5.0])
SPLIT_LOSSES = {
    "masked sum": lambda out, y: (F.cross_entropy(out, y, reduction="none") * (y > 0)).sum() / (y > 0).sum(),
    "class weights": lambda out, y: F.cross_entropy(out, y, weight=WEIGHTS),
    "label smoothing": lambda out, y: F.cross_entropy(out, y, weight=WEIGHTS, label_smoothing=0.2, ignore_index=1),
    "picked by row": lambda out, y: -out.log_softmax(1)[torch.arange(len(y)), y].mean(),
    "binary": lambda out, y: F.binary_cross_entropy_with_logits(out, F.one_hot(y, 4).float(), pos_weight=WEIGHTS),
    "huber": lambda out, y: F.huber_loss(out[:, 0], y.float()) + F.l1_loss(out[:, 1], y.float(), reduction="sum"),
}
COUPLED_LOSSES = {
    "contrastive": lambda out, y: F.cross_entropy(out @ out.flip(1).t(), torch.arange(len(y))),
    "three largest": lambda out, y: F.cross_entropy(out, y, reduction="none").topk(3).values.mean(),
    "root mean square": lambda out, y: (out - out.mean(0)).square().mean().sqrt(),
    "selected rows": lambda out, y: out[y > 0].square().mean(),
}


@every_schedule
@pytest.mark.parametrize("name", SPLIT_LOSSES)
def test_losses_that_need_no_join(name, schedule):
    batches = random_batches((10, 4), (4, (10,)), count=2)
    world = run(lambda model, x, y: SPLIT_LOSSES[name](model(x), y), batches, schedule, microbatches=4)
    assert compiled_plan_of(world.step).joins == []


@may_join
@every_schedule
@pytest.mark.parametrize("name", COUPLED_LOSSES)
def test_losses_that_couple_the_rows(name, schedule):
    batches = random_batches((10, 4), (4, (10,)), count=2)
    run(lambda model, x, y: COUPLED_LOSSES[name](model(x), y), batches, schedule, microbatches=4)


@every_schedule
def test_batch_norm_sees_the_whole_batch_and_says_so(schedule):
    x, y = random_batches((8, 4), (8, 4))[0]
    x[4:] += 10

    def model():
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))

    with pytest.warns(UserWarning, match=r"harness\.py:\d+: `_native_batch_norm.* in 1 needs the whole batch"):
        world = run(regression, [(x, y)], schedule, model)
    assert world.model[1].num_batches_tracked.item() == 1


@every_schedule
def test_uneven_and_short_batches(schedule):
    batches = [random_batches((rows, 4), (rows, 4))[0] for rows in (10, 2, 10)]
    world = run(regression, batches, schedule, microbatches=4)
    assert [plan.microbatches for plan in world.step.plans] == [4, 4, 2]


@every_schedule
def test_more_devices_than_microbatches(schedule):
    placement = {"0": A, "2": B, "4": C, "6": D}
    run(
        regression, random_batches((4, 4), (4, 4)), schedule, lambda: mlp(*[4] * 5), placement=placement, microbatches=1
    )


@pytest.mark.filterwarnings("ignore:fxplace")
@every_schedule
@pytest.mark.parametrize("batch_dim", [0, 1, -1])
def test_sizes_do_not_identify_the_batch_and_a_wrong_dim_costs_only_speed(batch_dim, schedule):
    def loss(model, x, y):
        hidden = model(x.cumsum(0))
        return F.mse_loss(torch.einsum("sbe,tbe->sbt", hidden, hidden), y)

    run(loss, random_batches((4, 4, 4), (4, 4, 4), count=2), schedule, batch_dim=batch_dim, microbatches=3)


@every_schedule
@pytest.mark.parametrize(
    "placement",
    [{"*:forward": A, "*:backward": [B, C]}, {"*": [A, B]}, {"0": [A, B], "2": [C, D, A]}, {"0": A, "2": B, "4": A}],
    ids=["more for backward", "data parallel", "replicated stages", "two stages on one device"],
)
def test_replicas(placement, schedule):
    run(
        regression,
        random_batches((11, 4), (11, 4)),
        schedule,
        lambda: mlp(4, 8, 8, 4),
        placement=placement,
        microbatches=5,
    )


def test_replicas_get_each_weight_once_a_step_and_take_turns():
    world = training(mlp(4, 64, 4), regression)
    step = compiled(world.step, placement={"*:forward": A, "*:backward": [B, C]}, microbatches=6)
    transfers = step.plan(*random_batches((12, 4), (12, 4))[0]).transfers
    assert [each.target for each in transfers if each.nbytes == 4 * 64 * 4 and each.source == A] == [B, C]
    assert {
        (each.microbatch % 2, each.target) for each in transfers if each.source == A and each.microbatch is not None
    } == {(0, B), (1, C)}


def test_writes_through_views_and_global_pooling_do_not_stop_the_split():
    def model():
        layers = [nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    with warnings.catch_warnings(action="error", category=UserWarning):
        world = run(regression, random_batches((6, 4, 4, 4), (6, 4)), "1f1b", model, microbatches=3)
    assert world.step.plans[0].microbatches == 3


def test_half_precision_terms_are_summed_in_single_precision():
    weight = nn.Parameter(torch.ones(1, 1, dtype=torch.bfloat16))

    def step(x):
        (x @ weight).sum().backward()

    compiled(step, devices=["cpu"], microbatches=512)(torch.ones(512, 1, dtype=torch.bfloat16))
    assert weight.grad.item() == 512, "in bfloat16 the sum would stall at 256"


def peak_of(device, model, loss, batch, is_interpreted=False, **settings):
    """The device's peak in a steady step, above what it holds between steps."""
    step = compiled(training(model, loss, lambda each: torch.optim.SGD(each, 0.1)).step, **settings)
    strict.disown_storages()
    step(*batch)
    strict.reset()
    before = strict.used(device)
    with on_one_thread(is_interpreted):
        step(*batch)
    return strict.peak(device) - before


@pytest.mark.simulated
def test_large_logits_do_not_pile_up_under_1f1b():
    def peak(count):
        batch = random_batches((16 * count, 4), (512, (16 * count,)))[0]
        return peak_of(1, mlp(4, 8, 512), classification, batch, placement=HALVES, microbatches=count, schedule="1f1b")

    assert peak(32) < 1.1 * peak(4)


@pytest.mark.simulated
def test_1f1b_keeps_the_first_device_below_two_fifths_of_its_unsplit_peak():
    def peak(count):
        settings = {"placement": {"*": B, "0-7": A}, "microbatches": count, "schedule": "1f1b"}
        return peak_of(0, mlp(*[16] * 9), regression, random_batches((1024, 16), (1024, 16))[0], **settings)

    assert peak(16) < 0.4 * peak(1)


@pytest.mark.simulated
def test_forward_does_not_run_ahead_of_a_backward_elsewhere():
    def peak(count, is_interpreted):
        settings = {"placement": {"*:forward": A, "*:backward": B}, "microbatches": count, "schedule": "1f1b"}
        batch = random_batches((64 * count, 16), (64 * count, 16))[0]
        return peak_of(0, mlp(*[16] * 5), regression, batch, is_interpreted, **settings)

    # In a short run, the workers may happen to stay below the schedule's own peak.
    assert peak(24, is_interpreted=False) < 1.2 * peak(6, is_interpreted=True)


def test_the_graph_and_its_tasks_do_not_grow_with_the_count():
    def sizes(count):
        step = compiled(training(mlp(4, 8, 4), regression).step, placement=HALVES, microbatches=count, schedule="1f1b")
        compiled_plan = step.plan(*random_batches((64, 4), (64, 4))[0])._compiled_plan
        return len(compiled_plan.graph.nodes), len(compiled_plan.tasks.tasks)

    assert sizes(4) == sizes(64)


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("settings", [{}, {"placement": {"*": ["cpu:0", "cpu:1"]}, "microbatches": 2, "offload": True}])
def test_replicas_that_add_up_a_gradient_in_the_middle_of_backward(settings):
    def pairwise(model, x):
        codes = F.normalize(model(x), dim=1)
        squares = codes.square().sum(1, keepdim=True)
        return (squares + squares.T - 2 * codes @ codes.T).neg().exp().mean().log()

    against_eager(
        lambda: training(mlp(8, 8, 8), pairwise), random_batches((8, 8)), devices=["cpu:0", "cpu:1"], **settings
    )


@pytest.mark.parametrize("halves", [lambda x: x.chunk(2), lambda x: (x[:4], x[4:])], ids=["chunk", "slices"])
def test_chosen_and_rejected_halves_of_one_argument_are_no_join(halves):
    def loss(model, x):
        chosen, rejected = halves(model(x).sum(1))
        return -F.logsigmoid(chosen - rejected).mean()

    step = against_eager(lambda: training(mlp(4, 8, 2), loss), random_batches((8, 4)), microbatches=3).step
    assert (step.plans[0].microbatches, step.plans[0]._compiled_plan.joins) == (3, [])
