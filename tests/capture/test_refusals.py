"""What fxplace cannot do faithfully it refuses, naming the line, with the user's state as it was."""

import datetime
import gc
import itertools
import os
import random
import time
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import fxplace
from fxplace import CaptureError, FxplaceError, PlacementError
from fxplace.core import torch_compat
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression, training

BATCH = random_batches((6, 4), (6, 4))[0]
LOG = []
SEEN = set()
STREAM = itertools.count()
HIDDEN = torch.ones(())
REFERENCE = weakref.ref(HIDDEN)
GENERATOR = torch.Generator()


def swallow_refusal():
    try:
        return random.sample(range(3), 2)
    except Exception:
        return 0.0


def time_the_work(loss):
    start = time.perf_counter()
    return loss * 2, time.perf_counter() - start


def swap_data(world):
    world.model[0].bias.data = world.model[2].bias.data


EFFECTS = {
    "`LOG` longer": lambda world, loss: LOG.append(loss) or len(LOG),
    "changes `SEEN`": lambda world, loss: SEEN.add(1),
    "Python's `random`": lambda world, loss: random.shuffle([1, 2]),
    "numpy.random": lambda world, loss: np.random.rand(3),
    "iterator `STREAM`": lambda world, loss: next(STREAM),
    "times its own work": lambda world, loss: time_the_work(loss),
    "`now`": lambda world, loss: datetime.datetime.now(),
    "`stat`": lambda world, loss: os.path.exists("stop"),
    "`urandom`": lambda world, loss: np.random.default_rng(),
    "a plan of its own": lambda world, loss: range(torch.randint(99, ())),
    "saves a file": lambda world, loss: torch.save(loss, "never-written.pt"),
    "seeds the random": lambda world, loss: torch.manual_seed(0),
    "generator `GENERATOR`": lambda world, loss: torch.rand(2, generator=GENERATOR),
    "closure": lambda world, loss: world.optimizer.step(lambda: loss),
    "optimizer's state": lambda world, loss: world.optimizer.state,
    "NumPy array": lambda world, loss: loss.detach().numpy(),
    "Python float": lambda world, loss: nn.functional.leaky_relu(loss, loss.item()),
    "neither printed": lambda world, loss: f"{loss:.2f}" == "1.00",
    "cannot watch": lambda world, loss: loss * REFERENCE(),
    "sparse": lambda world, loss: loss.expand(2, 2).to_sparse(),
    "dtype or layout": lambda world, loss: world.model.double(),
    "share memory": lambda world, loss: swap_data(world),
    "creates a SGD": lambda world, loss: torch.optim.SGD(world.model.parameters()),
    "adds to": lambda world, loss: world.model.register_forward_hook(print),
    "cannot be traced": lambda world, loss: torch.ones(2, 3) @ torch.ones(2, 3),
    "no single number": lambda world, loss: swallow_refusal(),
}


@pytest.mark.parametrize("words", EFFECTS)
def test_an_effect_that_would_happen_only_once(words):
    world = training(mlp(4, 4, 4), regression)
    world.step(*BATCH)
    effect = EFFECTS[words]

    @compiled
    def step(x, y):
        loss, _ = world.step(x, y)
        effect(world, loss)

    before = on_host(vars(world)), random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    with pytest.raises(CaptureError, match=r"test_refusals\.py:\d+") as raised:
        step(*BATCH)
    assert words in str(raised.value)
    assert_same(on_host(vars(world)), before[0])
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before[1:]
    assert (LOG, SEEN, dict(world.model._forward_hooks)) == ([], set(), {})
    assert all(type(each) is nn.Parameter and each.device.type == "cpu" for each in world.model.parameters())
    assert "__getattribute__" not in vars(nn.Module)


def test_sparse_gradients_are_refused_by_name():
    table = nn.Embedding(4, 2, sparse=True)
    with pytest.raises(CaptureError, match="sparse=False"):
        compiled(lambda ids: table(ids).sum().backward())(torch.tensor([1, 2]))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention_is_refused_by_name():
    with pytest.raises(CaptureError, match=r"test_refusals\.py:\d+: `flex_attention` takes a function"):
        compiled(lambda x: flex_attention(x, x, x), devices=["cpu"])(torch.ones(2, 2, 8, 16))


def test_a_scripted_module_is_refused_by_name():
    layer = torch.jit.script(nn.Linear(4, 4))
    with pytest.raises(CaptureError, match=r"test_refusals\.py:\d+: `layer` is a TorchScript module"):
        compiled(lambda x: layer(x).sum().backward())(BATCH[0])
    assert layer.weight.grad is None


def test_autograd_ends_at_the_step():
    world = training(mlp(4, 4), regression)
    with pytest.raises(CaptureError, match=r"`batch\[0\]` has a grad_fn"):
        compiled(world.step)(BATCH[0].clone().requires_grad_() * 2, BATCH[1])
    with pytest.raises(CaptureError, match=r"never calls backward.*no_grad"):
        compiled(world.model)(BATCH[0])


def test_overlapping_inputs_are_refused_only_if_written_to():
    data = torch.arange(12.0).view(2, 6)
    assert compiled(lambda x, y: (x * y).sum())(data[:, :-1], data[:, 1:]) == (data[:, :-1] * data[:, 1:]).sum()
    step = compiled(lambda x, y: x.add_(1).sum() + y.sum())
    step(torch.ones(6), torch.ones(6))
    with pytest.raises(CaptureError, match="share memory"):
        step(data[0], data[0][:])
    assert data[0, 0] == 0


def test_a_lazy_module_must_run_once_first():
    with pytest.raises(CaptureError, match=r"test_refusals|harness"):
        compiled(training(nn.LazyLinear(4), regression).step)(*BATCH)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"devices": ["gpu:0"]}, 'Did you mean "cuda"'),
        ({"devices": ["cuda:x"]}, "is not a device"),
        ({"devices": [0]}, "is not a device"),
        ({"devices": []}, "is empty"),
        ({"devices": [A, "SIM"]}, "twice"),
        ({"devices": ["cpu", "rank:1/cpu"]}, "some devices only"),
        ({"devices": ["sim:7"]}, "has 4 sim device"),
        ({"devices": ["sim:7"], "cost_model": None}, "not on this machine"),
        ({"devices": [A], "placement": {"0": B}}, '"sim:1", which is not in devices'),
        ({"placement": {"0": []}}, "empty list"),
        ({"placement": {"0:backwards": A}}, 'Did you mean "backward"'),
        ({"placement": {"": A}}, "empty module name"),
        ({"placement": {"encoder.layer.*:backward": A}}, 'Did you mean "encoder.layers.*:backward"'),
        ({"placement": {"encoder.layers.5-9": A}}, "matches nothing"),
        ({"placement": 3}, "neither a mapping"),
        ({"memory": {"cuda:5": "1GiB"}}, "not in devices"),
    ],
)
@pytest.mark.simulated
def test_bad_devices_and_rules(settings, words):
    model = nn.ModuleDict({"encoder": nn.ModuleDict({"layers": mlp(4, 4, 4)})})
    world = training(model, lambda model, x, y: regression(model.encoder.layers, x, y))
    before = on_host(vars(world))
    with pytest.raises(PlacementError) as raised:
        compiled(world.step, **settings)(*BATCH)
    assert words in str(raised.value)
    assert_same(on_host(vars(world)), before)
    assert {each.device.type for each in model.parameters()} == {"cpu"}


@pytest.mark.parametrize(
    "setting",
    [
        {"microbatches": 0},
        {"microbatches": True},
        {"microbatches": 10**9},
        {"schedule": "1f2b"},
        {"memory": "lots"},
        {"memory": -1},
        {"offload": "yes"},
        {"backend": "triton"},
        {"batch_dim": "0"},
        {"batch_dim": {"z": 0}},
        {"max_plans": 0},
        {"timeout": 0},
        {"cost_model": "h100"},
        {"models": [nn.ReLU()]},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(FxplaceError, match=next(iter(setting))):
        compiled(lambda x: x, **setting)


def test_on_needs_a_listed_device_and_does_nothing_in_eager():
    def step(x):
        with fxplace.on("cuda:9"):
            return x + 1

    assert step(1) == 2
    with pytest.raises(PlacementError, match=r'test_refusals\.py:\d+.*"cuda:9", which is not in devices'):
        compiled(step)(BATCH[0])


@pytest.mark.simulated
def test_an_op_with_no_kernel_on_its_target():
    library = torch.library.Library("refusals", "DEF")
    library.define("host_only(Tensor x) -> Tensor")
    library.impl("host_only", torch.neg, "CPU")
    library.impl("host_only", torch.neg, "Meta")
    op = torch.ops.refusals.host_only.default
    assert not torch_compat.has_kernel(op, "sim")
    with pytest.raises(PlacementError, match=r'test_refusals\.py:\d+: refusals\.host_only.*no kernel on "sim:0"'):
        compiled(lambda x: op(x), devices=[A])(BATCH[0])
    assert compiled(lambda x: op(x), devices=[A, "cpu"])(BATCH[0]).equal(-BATCH[0])


def test_a_meta_model_is_planned_but_not_run():
    with torch.device("meta"):
        step = compiled(training(mlp(4, 4), regression).step)
    assert step.plan(*BATCH).step_time > 0
    with pytest.raises(PlacementError, match="is on `meta`"):
        step(*BATCH)


def test_ranks_need_a_process_group():
    with pytest.raises(PlacementError, match="torchrun"):
        compiled(lambda x: x + 1, devices=["rank:0/cpu", "rank:1/cpu"])(BATCH[0])


def test_what_the_cycle_collector_calls_is_no_effect_of_the_step():
    def on_collection(*_):
        datetime.datetime.now()

    thresholds = gc.get_threshold()
    gc.callbacks.append(on_collection)
    gc.set_threshold(50, 10**6, 10**6)
    try:
        assert compiled(training(mlp(4, 4), regression).step)(*BATCH)[0] > 0
        assert gc.isenabled()
    finally:
        gc.callbacks.remove(on_collection)
        gc.set_threshold(*thresholds)
