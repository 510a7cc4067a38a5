"""Compares a step that runs across ranks with eager, which every rank runs for itself."""

import copy

import torch
import torch.distributed as dist
from torch import nn

import fxplace
from fxplace.config.devices import device_of
from fxplace.distributed.shells import Shell
from tests.support import harness
from tests.support.harness import assert_same, on_host

_OWN_DEVICES = harness.DEVICES if harness.D.startswith("cuda") else ["cpu"] * 4
R0, R1, R2, R3 = RANKS = [f"rank:{rank}/{device}" for rank, device in enumerate(_OWN_DEVICES)]
HOSTS = [f"rank:{rank}/cpu" for rank in range(4)]
HALVES = {"*": R1, "0-1": R0}
BATCHES = harness.random_batches((8, 6), (8, 3))


def small(optimizer=None, clip=None):
    return harness.training(harness.mlp(6, 10, 12, 3), harness.regression, optimizer, clip)


def deep():
    return harness.training(harness.mlp(6, 10, 12, 9, 3), harness.regression)


class Normalised(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        parameters = [each for each in self.param_groups[0]["params"] if each.grad is not None]
        norm = sum(each.grad.square().sum() for each in parameters) ** 0.5
        for parameter in parameters:
            parameter -= 0.1 * parameter.grad / norm


def adam(parameters):
    return torch.optim.Adam(parameters, lr=0.01)


def compiled(step, **settings):
    devices = RANKS[: dist.get_world_size(settings.get("group"))]
    defaults = {"devices": devices, "cost_model": harness.COSTS, "microbatches": 2, "timeout": 60}
    return fxplace.compile(step, **defaults | settings)


def twins(build, **settings):
    """Two equal worlds, of which the second has a compiled step."""
    worlds = []
    for _ in range(2):
        torch.manual_seed(0)
        worlds.append(build())
    worlds[1].step = compiled(worlds[1].step, **settings)
    return worlds


def against_eager(build=small, batches=BATCHES, **settings):
    """Compares results and all state after each call, and again once it is gathered. Returns the compiled side."""
    eager, placed = twins(build, **settings)
    train_both(eager, placed, batches)
    placed.step.gather()
    assert_whole_state_same(placed, eager)
    return placed


def train_both(eager, placed, batches=BATCHES):
    for call, batch in enumerate(batches):
        seen = []
        for world in (placed, eager):
            arguments = copy.deepcopy(batch)
            result = world.step(*arguments)
            seen.append(on_host([result, arguments, [getattr(each, "grad", None) for each in arguments]]))
        assert_same(*seen, f"call {call}")
        assert_whole_state_same(placed, eager)


def assert_whole_state_same(placed, eager):
    assert_same(*(on_host({**vars(world), "step": None}) for world in (placed, eager)))


def tensors_of(model: nn.Module):
    return dict((*model.named_parameters(), *model.named_buffers()))


def held(model):
    """The names of the tensors for which this rank has storage."""
    return {name for name, tensor in tensors_of(model).items() if not isinstance(tensor, Shell)}


def between_ranks(plan):
    return [each for each in plan.transfers if device_of(each.source).rank != device_of(each.target).rank]


def crossings(step):
    """The pairs of devices between which the last plan copies."""
    return {(transfer.source, transfer.target) for transfer in step.plans[-1].transfers}
