"""How messages travel between ranks: tags, slow links, hanging up, and the threads that carry them."""

import gc
import os
import time
from unittest import mock

import pytest
import torch.distributed as dist

from tests.support import harness
from tests.support.harness import compiled_plan_of, mlp, random_batches, regression
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import (
    BATCHES,
    HALVES,
    HOSTS,
    R0,
    R1,
    against_eager,
    deep,
    small,
    train_both,
    twins,
)
from tests.support.ranks.taps import tap_groups


@on_ranks(2)
def test_no_message_relies_on_a_tag():
    tags = []
    tap_groups(lambda verb, tensors, peer, tag: tags.append(tag))
    against_eager(deep, placement={"*": R1, "0": R0, "4": R0}, microbatches=4)
    assert len(tags) > 50
    assert set(tags) == {0}


@pytest.mark.slow
@on_ranks(2)
def test_a_slow_link_is_measured_and_cut_where_tensors_are_small():
    bandwidth = 4e6
    tap_groups(lambda verb, tensors, *_: verb == "send" and time.sleep(tensors[0].nbytes / bandwidth))
    # The model is too large for one rank, and the narrow layer is off its middle.
    eager, placed = twins(
        lambda: harness.training(mlp(4, 256, 256, 256, 2, 256, 256, 256, 256, 4), regression),
        devices=HOSTS[:2],
        cost_model=None,
        microbatches=1,
        recompute=False,
        memory=3_900_000,
    )
    train_both(eager, placed, random_batches((64, 4), (64, 4), count=1))
    compiled_plan = compiled_plan_of(placed.step)
    assert bandwidth / 3 < compiled_plan.costs.link(*HOSTS[:2]).bandwidth < bandwidth * 1.5
    assert compiled_plan.busy_devices == HOSTS[:2]
    assert max(transfer.nbytes for transfer in compiled_plan.transfers) <= 64 * 4 * 4


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 3])
def test_a_rank_that_lags_finishes_its_last_step_after_the_others_have_hung_up(size):
    assert len(set(launch(size, _train_once_with_a_slow_listener))) == 1


def _train_once_with_a_slow_listener():
    if dist.get_rank() == 1:
        tap_groups(lambda verb, tensors, *_: verb == "recv" and tensors[0].dim() == 2 and time.sleep(0.2))
    _, placed = twins(small, placement={"*": R0})
    loss = placed.step(*BATCHES[0])[0].item()
    del placed
    gc.collect()
    return loss


@pytest.mark.skipif(not hasattr(os, "sched_getscheduler"), reason="needs Linux's scheduler")
@on_ranks(2)
def test_a_rank_gives_way_after_each_wait_and_keeps_its_own_scheduling_policy():
    policy, events = os.sched_getscheduler(0), []
    placed = against_eager(devices=HOSTS[:2], placement={"*": HOSTS[1], "0-1": HOSTS[0]})
    placed.step(*BATCHES[0])
    tap_groups(lambda verb, *_: events.append(verb))
    with mock.patch.object(os, "sched_yield", lambda: events.append("yield")):
        placed.step(*BATCHES[0])
    assert events[-1] == "yield"
    assert events.count("yield") >= events.count("recv") >= 3
    assert os.sched_getscheduler(0) == policy


@on_ranks(2)
def test_ranks_need_no_control_of_the_scheduler():
    for name in [name for name in vars(os) if name.lower().startswith("sched_")]:
        delattr(os, name)
    against_eager(placement=HALVES)
