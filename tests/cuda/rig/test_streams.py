"""Queued work really runs later, and a missing wait shows: as a wrong value in some order, and as a race in all."""

import pytest
import torch
import torch.distributed as dist

from tests.support import null_gpu
from tests.support.ranks.launch import on_ranks


@pytest.mark.null_gpu
@pytest.mark.parametrize("waits", [True, False])
def test_a_reader_that_does_not_wait_is_wrong_when_late(waits):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with null_gpu.in_order("late"):
        with side:
            x += 1
        if waits:
            torch.cuda.current_stream().wait_stream(side)
        assert x.sum().item() == 4 * waits
    torch.cuda.synchronize()
    assert null_gpu.take_races() == (not waits)


@pytest.mark.null_gpu
@pytest.mark.parametrize("waits", [True, False])
def test_a_side_stream_that_does_not_wait_is_wrong_when_early(waits):
    x, side = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with null_gpu.in_order("early"):
        x += 1
        if waits:
            side.wait_stream(torch.cuda.current_stream())
        with side:
            total = x.sum()
        torch.cuda.synchronize()
    assert (total.item(), null_gpu.take_races()) == (4 * waits, not waits)


@pytest.mark.null_gpu
@pytest.mark.parametrize("is_recorded", [True, False])
def test_a_block_that_is_reused_too_early_is_wrong(is_recorded):
    torch.cuda.empty_cache()
    with null_gpu.in_order("late"):
        x, side = torch.ones(2**20, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with side:
            least = x.min()
        if is_recorded:
            x.record_stream(side)
        del x
        torch.zeros(2**20, device="cuda")
        torch.cuda.current_stream().wait_stream(side)
        assert (least.item(), null_gpu.take_races()) == (is_recorded, not is_recorded)


@pytest.mark.null_gpu
def test_the_host_that_does_not_wait_for_a_copy_is_wrong_when_late():
    with null_gpu.in_order("late"):
        batch = torch.ones(4).pin_memory()
        uploaded = batch.cuda(non_blocking=True)
        batch.fill_(2)
        assert uploaded.tolist() == [2] * 4
        batch.copy_(uploaded + 1, non_blocking=True)
        assert batch.tolist() == [2] * 4


def test_an_upload_from_pageable_memory_is_staged_before_it_returns():
    busy = torch.ones(256, 256, device="cuda")
    for _ in range(50):
        busy = (busy @ busy).tanh()
    batch = torch.ones(2**12)
    uploaded = batch.cuda(non_blocking=True)
    batch.zero_()
    assert uploaded.min().item() == 1


def test_a_host_that_polls_sees_the_work_end():
    torch.ones(4, device="cuda").sum()
    event = torch.cuda.current_stream().record_event()
    assert any(event.query() for _ in range(10**6))


@pytest.mark.null_gpu
@on_ranks(2)
def test_nccl_moves_data():
    torch.cuda.set_device(rank := dist.get_rank())
    group, x = dist.new_group(backend="nccl"), torch.full((3,), rank + 1.0, device="cuda", dtype=torch.bfloat16)
    dist.all_reduce(total := x.clone(), group=group)
    dist.all_gather_into_tensor(both := x.new_empty(6), x, group)
    (dist.recv if rank else dist.send)(x, 1 - rank, group)
    assert (total.tolist(), both.tolist(), x.tolist()) == ([3] * 3, [1, 1, 1, 2, 2, 2], [1] * 3)
    with pytest.raises(RuntimeError, match="NCCL"):
        dist.reduce_scatter_tensor(x, both, group=group)
