"""Runs a step compiled and eager from one start, and compares everything that it can change."""

import copy
import dataclasses
import itertools
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace

import torch
from torch import nn

import fxplace
from tests.support.hardware import DEVICES, HAS_GRAPHS

A, B, C, D = DEVICES
SCHEDULES = ["gpipe", "1f1b", "zero-bubble"]
# A fixed model keeps plans the same from run to run.
COSTS = fxplace.CostModel.preset("h100-nvlink")


def costs_with(**changed_rates):
    """The fixed model as a document, with these rates on every device."""
    document = COSTS.to_json()
    for rates in document["devices"].values():
        rates.update(changed_rates)
    return document


def compiled(step, **settings):
    return fxplace.compile(step, **{"devices": DEVICES, "cost_model": COSTS, "cuda_graphs": HAS_GRAPHS, **settings})


def on_host(value):
    """A copy of `value` in plain containers, with its tensors on the host."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, nn.Module):
        grads = {name: parameter.grad for name, parameter in value.named_parameters()}
        return on_host({"state": value.state_dict(), "grads": grads})
    if isinstance(value, torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.amp.GradScaler):
        return on_host({key: each for key, each in value.state_dict().items() if not callable(each)})
    if (children := _children(value)) is not None:
        return {"class": type(value).__name__, **{str(key): on_host(child) for key, child in children}}
    return None if callable(value) else value


def _children(value):
    """It does not ask fxplace what a container is, or both would miss the same things."""
    attributes = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
    attributes |= {} if callable(value) else getattr(value, "__dict__", {})
    named = [(f".{name}", child) for name, child in attributes.items()]
    if isinstance(value, Mapping):
        return [*value.items(), *named]
    if isinstance(value, tuple | list | deque):
        return [*enumerate(value), *named]
    is_record = isinstance(value, SimpleNamespace) or (dataclasses.is_dataclass(value) and not callable(value))
    return named if is_record or any(isinstance(child, torch.Tensor) for _, child in named) else None


def assert_same(actual, expected, path="value", **tolerance):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), path
        for key in expected:
            assert_same(actual[key], expected[key], f"{path}.{key}", **tolerance)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, equal_nan=True, msg=lambda text: f"{path}: {text}", **tolerance)
    elif isinstance(expected, float):
        assert type(actual) is type(expected), path
        assert_same(torch.tensor(actual), torch.tensor(expected), path, **tolerance)
    else:
        assert actual == expected, path


def against_eager(build, batches, between=None, tolerance=None, eager_on=None, **settings):
    """`build()` returns a namespace with a `step` and its state. `between(world, call)` runs before each call.

    Compares results, arguments and state after every call. Returns the compiled side, whose `step` is compiled.
    With `eager_on`, both models and their batches start on that device, so that both draw from its generator.
    """
    worlds = []
    for _ in range(2):
        torch.manual_seed(0)
        worlds.append(build())
        if eager_on:
            worlds[-1].model.to(eager_on)
    placed = worlds[1]
    models = settings.pop("models", None)
    placed.step = compiled(placed.step, models=models and {name: getattr(placed, name) for name in models}, **settings)
    for call, batch in enumerate(batches):
        seen = []
        for world in worlds:
            if between:
                between(world, call)
            arguments = tuple(each.to(eager_on, copy=True) for each in batch) if eager_on else copy.deepcopy(batch)
            torch.manual_seed(call)
            result = world.step(*arguments)
            grads = [each.grad for each in arguments if isinstance(each, torch.Tensor)]
            seen.append(
                on_host({"result": result, "arguments": arguments, "grads": grads, **vars(world), "step": None})
            )
        assert_same(seen[1], seen[0], f"call {call}", **(tolerance or {}))
    return placed


def training(model, loss, optimizer=None, clip=None):
    """The usual step. SGD is the default, because Adam would hide a gradient that is off by a factor."""
    optimizer = (optimizer or (lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9)))(
        model.parameters()
    )

    def step(*batch):
        optimizer.zero_grad()
        value = loss(model, *batch)
        value.backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), clip) if clip else None
        optimizer.step()
        return value, norm

    return SimpleNamespace(step=step, model=model, optimizer=optimizer)


def mlp(*widths):
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def regression(model, x, y):
    return nn.functional.mse_loss(model(x), y)


def classification(model, x, y):
    return nn.functional.cross_entropy(model(x), y)


def random_batches(*shapes, count=3, dtype=torch.float32):
    """A shape gives normal numbers; `(classes, shape)` gives labels."""
    generator = torch.Generator().manual_seed(1)

    def draw(shape):
        if len(shape) == 2 and isinstance(shape[1], tuple):
            return torch.randint(*shape, generator=generator)
        return torch.randn(shape, generator=generator, dtype=dtype)

    return [tuple(map(draw, shapes)) for _ in range(count)]


def compiled_plan_of(step):
    return step.plans[-1]._compiled_plan


def executable_of(step):
    return step._dispatcher.cache.entries[0].runnables[0].executable


def devices_used(step, phase=None, module=None):
    """Where the last plan's ATen kernels of a phase and module run."""
    found = set()
    for node in step.plans[-1].graph_module.graph.nodes:
        is_kernel = isinstance(node.target, torch._ops.OpOverload) and not node.target.is_view
        if is_kernel and phase in (None, node.meta["phase"]) and module in (None, node.meta["module"]):
            found.add(node.meta["device"])
    return found
