"""A rank that fails, or that differs from the others, ends the step on all of them."""

import os
import re
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist

import fxplace
from fxplace.distributed import rendezvous
from fxplace.distributed.messages import Messenger
from fxplace.distributed.shells import Shell
from tests.support import harness
from tests.support.harness import assert_same, on_host
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import BATCHES, HALVES, R0, R1, R2, R3, RANKS, against_eager, compiled, small

TIMEOUT = 8.0
"""Ranks that share a busy core must still start within this of each other."""
LABELLED = harness.random_batches((8, 6), (3, (8,)))


def fail(how):
    if how == "raises":
        raise ValueError("the disk is full")
    if how == "dawdles":
        time.sleep(60)
    os.kill(os.getpid(), signal.SIGKILL if how == "dies" else signal.SIGSTOP)


def outcome_of(step, *batch):
    """The error of a call that must fail, and the seconds that it took. The step must be dead afterwards."""
    start = time.monotonic()
    with pytest.raises(Exception) as caught:
        step(*batch)
    seconds = time.monotonic() - start
    for call in (lambda: step(*batch), step.gather):
        with pytest.raises(fxplace.PeerError, match="this step is dead"):
            call()
    return type(caught.value), str(caught.value), seconds


def _fail_mid_step(culprit, how, replicates=False):
    size, world = dist.get_world_size(), small()
    placement = {"*": RANKS} if replicates else HALVES if size == 2 else {"*": R3, "0": R0, "1": R1, "2-3": R2}
    step = compiled(world.step, placement=placement, microbatches=4, timeout=TIMEOUT)
    step(*BATCHES[0])
    own = [each for each in world.model.parameters() if not isinstance(each, Shell)]
    before = on_host([own, [each.grad for each in own]])
    if dist.get_rank() == culprit:
        Messenger.finish = lambda *_: fail(how)
    outcome = outcome_of(step, *BATCHES[1])
    assert_same(on_host([own, [each.grad for each in own]]), before)
    return outcome


def assert_blamed(outcomes, culprit, pattern):
    for rank, outcome in enumerate(outcomes):
        if rank != culprit:
            kind, message, seconds = outcome
            assert kind is fxplace.PeerError, message
            assert re.search(pattern, message), message
            assert set(re.findall(r"rank (\d)", message.partition("This rank was waiting")[0])) == {str(culprit)}
            assert seconds < TIMEOUT


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize(
    ("size", "culprit", "how", "replicates", "pattern"),
    [
        (4, 0, "raises", False, "rank 0 raised ValueError: the disk is full"),
        (4, 2, "dies", True, "rank 2 died"),
        (2, 0, "dies", False, "rank 0, died"),
        (4, 2, "freezes", False, "rank 2 died, froze"),
        (2, 0, "freezes", False, "rank 0, died, froze"),
        (2, 1, "dawdles", False, "rank 1 is running, but did not answer"),
    ],
)
def test_a_rank_fails_mid_step(size, culprit, how, replicates, pattern):
    outcomes = launch(size, _fail_mid_step, culprit, how, replicates, lost=() if how == "raises" else (culprit,))
    assert_blamed(outcomes, culprit, pattern)


def _raise_in(place):
    world = harness.training(harness.mlp(6, 10, 12, 3), harness.classification)
    devices = [f"rank:{rank}/cpu:{index}" for rank in range(2) for index in range(2)]
    placement = {"*": devices[3], "0": devices[0], "1": devices[1], "2": devices[2]}
    step = compiled(world.step, devices=devices, placement=placement, timeout=TIMEOUT)
    x, labels = LABELLED[0]
    if place == "task":
        step(x, labels)
        labels = labels + 70
    elif place == "optimizer":
        step(x, labels)
        if dist.get_rank() == 1:
            world.optimizer.state[world.model[4].bias]["momentum_buffer"] = torch.zeros(77)
    elif dist.get_rank() == 1:
        world.model[2].register_forward_hook(lambda *_: fail("raises"))
    outcome = outcome_of(step, x, labels)
    against_eager(batches=BATCHES[:1], placement=HALVES)  # The user's group, and other steps, are unharmed.
    dist.barrier()
    return outcome


@pytest.mark.parametrize(
    ("place", "kind", "text"),
    [("task", IndexError, "out of bounds"), ("capture", ValueError, "disk is full"), ("optimizer", RuntimeError, "77")],
)
def test_a_rank_raises_its_own_error_and_the_others_quote_it(place, kind, text):
    outcomes = launch(2, _raise_in, place)
    assert outcomes[1][0] is kind
    assert_blamed(outcomes, 1, f"rank 1 raised {kind.__name__}: .*{text}")


def _call_alone():
    if dist.get_rank() == 1:
        fail("dawdles")
    return outcome_of(compiled(small().step, timeout=2.0), *BATCHES[0])


def test_a_rank_that_never_calls_the_step():
    assert_blamed(launch(2, _call_alone, lost=(1,)), 1, "never called the step")


@pytest.mark.slow
@on_ranks(2)
def test_ranks_that_differ_are_refused_at_the_start():
    rank = dist.get_rank()
    x, y = BATCHES[0]

    def refusal(world=None, batch=(x, y), **settings):
        world = world or small()
        before = on_host(world.model)
        with pytest.raises(fxplace.PeerError, match="the ranks disagree on") as caught:
            compiled(world.step, **{"placement": HALVES} | settings)(*batch)
        assert_same(on_host(world.model), before)
        return str(caught.value)

    wider = harness.training(harness.mlp(6, 10, 12 + rank, 3), harness.regression)
    assert re.search(r"`2.weight`: rank 0 has .*\(12, 10\), and rank 1 has .*\(13, 10\)", refusal(wider))
    assert "`microbatches`: rank 0 has 2, and rank 1 has 3" in refusal(microbatches=2 + rank)
    assert "`placement`" in refusal(placement={"*": RANKS[rank]})
    assert "`devices`" in refusal(devices=RANKS[: 2 + rank])
    assert "the batch: the checksum" in refusal(batch=(x, y + rank))
    assert "the batch: the strides" in refusal(batch=(x.t().contiguous().t() if rank else x, y))
    assert "`lr` in group 0" in refusal(small(lambda parameters: torch.optim.SGD(parameters, lr=0.1 * (1 + rank))))
    assert "the ops that the step runs" in refusal(small(clip=1.0 + rank))
    weights = np.array([1, 1, 1 + rank], dtype=np.float32)
    weighted = harness.training(small().model, lambda model, x, y: (model(x) * torch.from_numpy(weights)).sum())
    assert re.search(r"the checksum of .* first used at \S*test_failures.py:\d+", refusal(weighted))


@on_ranks(2)
def test_ranks_that_drift_apart_later_are_refused_before_any_data_moves():
    step = compiled(small().step, placement=HALVES)
    step(*BATCHES[0])
    with pytest.raises(fxplace.PeerError, match="about to run different plans"):
        step(*(tensor[: 8 - dist.get_rank()] for tensor in BATCHES[1]))


@on_ranks(2)
def test_devices_must_name_every_rank_of_the_group():
    with pytest.raises(fxplace.FxplaceError, match=r"names ranks \[0, 2\], but the group has ranks 0 to 1"):
        compiled(small().step, devices=[R0, R2])(*BATCHES[0])


def test_ranks_find_each_other_in_a_store_that_dead_ranks_have_used(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "run")
    store, names = dist.HashStore(), []

    def start(rank, delay):
        time.sleep(delay)
        return rendezvous.fresh_name(store, rank, 3, timeout=30)

    with pytest.raises(fxplace.PeerError, match="rank 0 died"):
        rendezvous.fresh_name(store, 2, 3, timeout=0)
    for delays in [(0, 0, 0.1), (0, 0.1, 0), (0.1, 0, 0)]:
        with ThreadPoolExecutor(3) as pool:
            (name,) = set(pool.map(start, range(3), delays))
        names.append(name)
    assert len(set(names)) == 3


@pytest.mark.parametrize(
    ("environment", "interface"),
    [
        ({}, "lo"),
        ({"MASTER_ADDR": "first", "LOCAL_WORLD_SIZE": "2"}, "lo"),
        ({"MASTER_ADDR": "first"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib"}, "ib0"),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, "eth0"),
        ({"NCCL_SOCKET_IFNAME": "ib", "GLOO_SOCKET_IFNAME": "own"}, "own"),
    ],
)
def test_gloo_gets_the_interface_that_nccl_would_take(environment, interface, monkeypatch):
    addresses = {"lo": ["127.0.0.1"], "docker0": ["192.0.2.1"], "eth0": ["192.0.2.2"], "ib0": ["192.0.2.3"]}
    loopback = socket.getaddrinfo("127.0.0.1", 1, type=socket.SOCK_DGRAM)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: loopback)
    monkeypatch.setattr(rendezvous, "_addresses", lambda: addresses)
    monkeypatch.setattr(os, "environ", {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": "2", **environment})
    rendezvous.choose_interface()
    assert os.environ["GLOO_SOCKET_IFNAME"] == interface


def test_without_a_launcher_a_step_can_be_planned_but_not_run(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    step = fxplace.compile(small().step, devices=[R0, R1], placement=HALVES, cost_model=harness.COSTS)
    assert (R0, R1) in {(transfer.source, transfer.target) for transfer in step.plan(*BATCHES[0]).transfers}
    with pytest.raises(fxplace.PlacementError, match="Start the script with `torchrun`"):
        step(*BATCHES[0])
