"""PipeDream-2BW's update in plain PyTorch, and a stream compared with it."""

import copy

import torch

from tests.support import harness
from tests.support.harness import assert_same, on_host


def delayed(world, batches):
    """Each batch's gradient is taken at the weights from before the last update, and applied to the newest."""
    weights = [each for each in world.model.parameters() if each.requires_grad]
    other = [each.detach().clone() for each in weights]

    def exchange(*_):
        for position, weight in enumerate(weights):
            other[position], weight.data = weight.data, other[position]

    def before_update(*_):
        exchange()
        other[:] = [each.detach().clone() for each in weights]
        updates.append(True)

    hook = world.optimizer.register_step_pre_hook(before_update)
    for batch in batches:
        updates = []
        exchange()
        result = world.step(*batch)
        if not updates:
            before_update()
        yield result
    hook.remove()


def state_of(world):
    return on_host({**vars(world), "step": None})


def against_delayed(build, batches, between=None, **settings):
    """Compares results and all state after each batch. `between(world, number)` is the loop's body."""
    worlds = []
    for _ in range(2):
        torch.manual_seed(0)
        worlds.append(build())
    plain, placed = worlds
    placed.step = harness.compiled(placed.step, **settings)
    streams = placed.step.stream(copy.deepcopy(batches), staleness=1), delayed(plain, copy.deepcopy(batches))
    for number, results in enumerate(zip(*streams, strict=True)):
        assert_same(*map(on_host, results), f"result {number}")
        assert_same(state_of(placed), state_of(plain), f"batch {number}")
        for world in worlds if between else ():
            between(world, number)
    return placed
