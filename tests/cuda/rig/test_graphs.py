"""CUDA graphs: what a replay computes, what it has frozen, and what a capture refuses."""

import copy

import pytest
import torch
from torch import nn

from tests.support.harness import assert_same, mlp, on_host
from tests.support.ranks.launch import on_ranks


def captured(work):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = work()
    return graph, result


def trained(model, batches, is_replayed):
    x, optimizer = batches[0].cuda(), torch.optim.Adam(model.parameters(), 0.01, capturable=True)

    def step():
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    torch.manual_seed(1)
    step()
    run = captured(step)[0].replay if is_replayed else step
    for batch in batches:
        x.copy_(batch)
        run()
    return on_host(model.state_dict())


def test_a_replayed_step_with_dropout_and_adam_equals_eager():
    model, batches = nn.Sequential(mlp(6, 16, 16), nn.Dropout(), mlp(16, 3)), torch.randn(4, 8, 6)
    assert_same(*(trained(copy.deepcopy(model).cuda(), batches, each) for each in (True, False)))


def test_a_graph_keeps_its_scalars_and_reads_its_addresses_anew():
    x, factor = torch.ones(4, device="cuda"), torch.tensor(2.0)
    graph, y = captured(lambda: x * factor)
    factor.fill_(3)
    x.fill_(7)
    graph.replay()
    assert y.tolist() == [14] * 4


@pytest.mark.null_gpu
def test_a_graph_that_reads_released_memory_faults():
    x = torch.ones(2**22, device="cuda")
    graph, _ = captured(x.sum)
    del x
    torch.cuda.empty_cache()
    graph.replay()
    with pytest.raises(RuntimeError, match="illegal address"):
        torch.cuda.synchronize()


def on_a_branch(x, is_joined=True):
    side, main = torch.cuda.Stream(), torch.cuda.current_stream()
    side.wait_stream(main)
    with side:
        y = x + 1
    if is_joined:
        main.wait_stream(side)
    return y * 2


def test_a_graph_with_a_branch():
    x = torch.ones(2, device="cuda")
    graph, y = captured(lambda: on_a_branch(x))
    for value in (1, 2):
        x.fill_(value)
        graph.replay()
        assert y.tolist() == [2 * (value + 1)] * 2


REFUSED = {
    "item": lambda x: x.sum().item(),
    "nonzero": torch.nonzero,
    "synchronize": lambda x: torch.cuda.synchronize(),
    "a pageable copy": lambda x: x.copy_(torch.ones(2), non_blocking=True),
    "a wait for outside work": lambda x: torch.cuda.current_stream().wait_stream(torch.cuda.default_stream()),
    "an unjoined branch": lambda x: on_a_branch(x, is_joined=False),
}


@pytest.mark.parametrize("name", REFUSED)
@on_ranks(1)  # A failed capture leaves torch's allocator and generator in disorder.
def test_a_capture_refuses(name):
    x = torch.ones(2, device="cuda")
    with pytest.raises(RuntimeError, match="captur"):
        captured(lambda: REFUSED[name](x))
