"""What keeps the ranks together: one search, and a check of every call's inputs."""

import copy
import random

import pytest
import torch
import torch.distributed as dist

import fxplace
from fxplace.core.checksums import Checksums
from fxplace.distributed.shells import Shell
from fxplace.driver.compile import Compilation
from fxplace.driver.search import Search
from tests.support.calls import record_calls
from tests.support.harness import assert_same, mlp, on_host
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import BATCHES, HALVES, R0, R1, against_eager, compiled, small, train_both, twins

DRIFTS = {
    "rows": "the checksum of `x`",
    "number": r"a number at \S+test_agreement.py:\d+: rank 0 has 3.0, and rank 1 has 7.0",
    "tensor": "the checksum of `scale`",
    "lr": "`lr` in group 0 of optimizer 1: rank 0 has 0.1, and rank 1 has 0.5",
}


@pytest.mark.slow
@pytest.mark.parametrize("drift", DRIFTS)
@on_ranks(2)
def test_a_later_call_that_differs_is_refused_before_its_first_commit(drift):
    model, scale = mlp(6, 10, 12, 3), torch.ones(3)
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model[:2], model[2:])]

    def step(x, weight):
        model.zero_grad()
        (weight * (model(x) * scale).sum()).backward()
        for optimizer in optimizers:
            optimizer.step()

    placed, x, weight = compiled(step, placement=HALVES), torch.randn(8, 6), 3.0
    for number in (1.0, 2.0, 3.0):
        placed(x, number)
    held = [each for each in model.parameters() if not isinstance(each, Shell)]
    before = copy.deepcopy(on_host(held))
    if dist.get_rank():
        x, weight = x.flip(0) if drift == "rows" else x, 7.0 if drift == "number" else weight
        scale[0] += drift == "tensor"
        optimizers[1].param_groups[0]["lr"] = 0.5 if drift == "lr" else 0.1
    with pytest.raises(fxplace.PeerError, match=DRIFTS[drift]):
        placed(x, weight)
    assert_same(on_host(held), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_the_checksum_of_a_large_batch_notices_two_rows_swapped_and_one_value_changed(dtype):
    def checksum(tensor):
        return Checksums({"x": tensor}).facts()

    x = (torch.rand(301, 1021) * 100).to(dtype)[1:]
    swapped, changed = x[[1, 0, *range(2, 300)]], x.clone()
    changed[-1, -1] += 1
    assert checksum(x) == checksum(x.T.contiguous().T)
    assert checksum(swapped) != checksum(x) != checksum(changed)


def test_only_rank_0_searches():
    assert launch(3, _count_searches) == [1, 0, 0]


def _count_searches():
    with pytest.MonkeyPatch.context() as monkeypatch:
        searches = record_calls(monkeypatch, Search, "best")
        against_eager(lambda: small(lambda each: torch.optim.SGD(each, lr=0.123)), microbatches="auto")
    return len(searches)


@pytest.mark.parametrize("forgetful", [0, 1])
@on_ranks(2)
def test_when_one_rank_has_no_plan_all_capture(forgetful):
    eager, placed = twins(small, placement=HALVES)
    train_both(eager, placed)
    if dist.get_rank() == forgetful:
        placed.step._dispatcher = placed.step._dispatcher.without_plans()
    with pytest.MonkeyPatch.context() as monkeypatch:
        captures = record_calls(monkeypatch, Compilation, "compile")
        train_both(eager, placed)
    assert len(captures) == 1


@pytest.mark.slow
@on_ranks(2)
def test_a_rank_may_plan_alone_after_the_first_call():
    eager, placed = twins(small, placement={"*": [R0, R1]})
    train_both(eager, placed)
    if dist.get_rank() == 1:
        assert placed.step.plan(*(each[:4] for each in BATCHES[0])).microbatches == 2
    dist.barrier()
    train_both(eager, placed)


@on_ranks(2)
def test_every_rank_is_told_that_nothing_fits():
    with pytest.raises(fxplace.MemoryBudgetError, match="no plan fits"):
        compiled(small().step, memory=100)(*BATCHES[0])


@on_ranks(2)
def test_python_draws_as_on_rank_0_within_the_step_and_as_its_own_outside():
    model, first, own = mlp(6, 10, 12, 3), random.Random(0), random.Random(1)
    random.seed(dist.get_rank())
    step = compiled(torch.no_grad()(lambda x: model(x) * random.random()), placement=HALVES)
    expected = on_host(model(x := torch.ones(8, 6)).detach())
    for draws_between in (False, False, True, False):
        assert_same(on_host(step(x)), expected * first.random())
        if draws_between:
            assert random.random() == (first.random(), own.random())[dist.get_rank()]


def test_a_checksum_leaves_its_tensor_resizable():
    Checksums({"x": (x := torch.ones(3))}).facts()
    assert x.untyped_storage().resizable()
