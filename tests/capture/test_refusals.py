"""What fxplace cannot do faithfully it refuses, naming the line, with the user's state as it was."""

import traceback

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import fxplace
from fxplace import CaptureError, FxplaceError, PlacementError
from fxplace.core import torch_compat
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression, training

BATCH = random_batches((6, 4), (6, 4))[0]

REFUSED = {
    "sparse": lambda world, loss: loss.expand(2, 2).to_sparse(),
    "grad_fn.next_functions": lambda world, loss: loss.grad_fn.next_functions,
    "torch.distributed": lambda world, loss: torch.distributed.all_reduce(loss),
    "with layout": lambda world, loss: loss * SPARSE,
    "a dispatch mode": lambda world, loss: within(FlopCounterMode(display=False), loss.exp),
    "a dual tensor": lambda world, loss: within(forward_ad.dual_level(), lambda: forward_ad.make_dual(loss, loss)),
}
SPARSE = torch.ones(2, 2).to_sparse()


def within(context, call):
    with context:
        call()


@pytest.mark.parametrize("words", REFUSED)
def test_what_cannot_be_recorded(words):
    world = training(mlp(4, 4, 4), regression)
    world.step(*BATCH)

    @compiled
    def step(x, y):
        world.optimizer.zero_grad()
        (loss := regression(world.model, x, y)).backward()
        REFUSED[words](world, loss)
        world.optimizer.step()

    before = on_host(vars(world))
    with pytest.raises(CaptureError, match=rf"test_refusals\.py:\d+: .*{words}"):
        step(*BATCH)
    assert_same(on_host(vars(world)), before)


@pytest.mark.parametrize(
    ("step", "error"),
    [
        (lambda x: x @ torch.ones(3, 3), "mat1 and mat2 shapes cannot be multiplied"),
        (lambda x: x.requires_grad_().exp().add_(1).sum().backward(), "modified by an inplace operation"),
        (lambda x: x[(x.sum() + 9).long().view(1)], "out of bounds"),
    ],
)
def test_eagers_error_arrives_as_itself_with_its_line(step, error):
    with pytest.raises((RuntimeError, IndexError), match=error) as raised:
        compiled(step, devices=["cpu"])(torch.ones(2, 2))
    assert f"test_refusals.py:{step.__code__.co_firstlineno}" in "".join(
        traceback.format_exception(raised.value)
    ).replace('", line ', ":")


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
