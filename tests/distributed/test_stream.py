"""A stream across real processes equals the delayed update."""

import itertools

import pytest
import torch.distributed as dist

import fxplace
from fxplace.runtime.delayed.executable import TurnExecutable
from tests.support import harness
from tests.support.calls import record_calls
from tests.support.delayed import delayed
from tests.support.harness import assert_same, on_host
from tests.support.ranks.launch import on_ranks
from tests.support.ranks.parity import (
    HALVES,
    R0,
    R1,
    R2,
    adam,
    assert_whole_state_same,
    small,
    twins,
)

BATCHES = harness.random_batches((12, 6), (12, 3), count=5)
THIRDS = {"*": R2, "0-1": R0, "2-3": R1}


def clipped():
    return small(adam, clip=0.1)


def against_delayed(batches=BATCHES, own=lambda batch: batch, count=None, **settings):
    """Returns how many batches did not enter beside the one before."""
    plain, placed = twins(clipped, **settings)
    with pytest.MonkeyPatch.context() as patch:
        fresh_starts = record_calls(patch, TurnExecutable, "_enter_alone")
        streams = placed.step.stream(map(own, batches), staleness=1), delayed(plain, batches)
        for results in itertools.islice(zip(*streams, strict=True), count):
            assert_same(*map(on_host, results))
            assert_whole_state_same(placed, plain)
    placed.step.gather()
    assert_whole_state_same(placed, plain)
    return len(fresh_starts)


@pytest.mark.slow
@pytest.mark.cuda_too
@on_ranks(2)
def test_two_stages_to_the_end_and_to_a_break():
    assert against_delayed(placement=HALVES) == 1
    assert against_delayed(placement=HALVES, count=2, schedule="zero-bubble") == 1


@pytest.mark.slow
@pytest.mark.cuda_too
@on_ranks(3)
def test_three_stages_and_a_replicated_one():
    assert against_delayed(placement=THIRDS, microbatches=3) == 1
    assert against_delayed(placement={"*": R2, "0-3": [R0, R1]}, microbatches=4) == 1


@pytest.mark.slow
@on_ranks(2)
def test_several_workers_in_a_rank_and_an_update_aside():
    devices = ["rank:0/cpu:0", "rank:0/cpu:1", "rank:1/cpu:0", "rank:1/cpu:1"]
    placement = {"*": devices[3], "0": devices[0], "1": devices[2], "2-3": devices[1]}
    assert against_delayed(devices=devices, placement=placement, microbatches=4) == 1
    assert against_delayed(placement={"*": R0, "*:update": R1}) == 1


@pytest.mark.slow
@on_ranks(2)
def test_each_rank_streams_its_own_rows():
    batches = [harness.random_batches((rows, 6), (rows, 3))[0] for rows in (12, 12, 10, 12, 14, 14)]

    def own(batch):
        return tuple(each[5:] if dist.get_rank() else each[:5] for each in batch)

    assert against_delayed(batches, own, placement=HALVES, batch="per_rank") < len(batches)


@on_ranks(2)
def test_a_batch_that_drifts_is_refused_before_its_update():
    plain, placed = twins(clipped, placement=HALVES)
    batches, seen = [*BATCHES[:2], BATCHES[2 + dist.get_rank()], BATCHES[4]], []
    with pytest.raises(fxplace.PeerError, match="disagree on the batch"):
        seen.extend(placed.step.stream(batches, staleness=1))
    assert len(seen) == len(list(delayed(plain, BATCHES[:2])))
    assert_whole_state_same(placed, plain)
