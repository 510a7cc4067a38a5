"""The user's own optimizer runs, and checkpoints stay plain."""

import functools
import io
from types import SimpleNamespace

import pytest
import torch
from torch import nn, optim

import fxplace
from tests.support import strict
from tests.support.harness import (
    A,
    B,
    C,
    D,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((6, 4), (6, 4), count=6)
HALVES = {"0": A, "2": B}
NAMES = [
    "SGD",
    "Adam",
    "AdamW",
    "Adamax",
    "Adadelta",
    "Adagrad",
    "Adafactor",
    "ASGD",
    "NAdam",
    "RAdam",
    "RMSprop",
    "Rprop",
]
FORMS = [(name, form) for name in NAMES for form in ("default", "foreach")]
FORMS += [(name, "fused") for name in ("SGD", "Adam", "AdamW", "Adagrad")]


@pytest.mark.parametrize("devices", [[A, B], ["cpu:0", "cpu:1"]], ids=["strict", "host"])
@pytest.mark.parametrize(("name", "form"), FORMS)
def test_every_stock_optimizer(name, form, devices):
    def make(parameters):
        first, *others = parameters
        groups = [{"params": [first], "lr": 0.03}, {"params": others}]
        return getattr(optim, name)(groups, lr=0.01, **({} if form == "default" else {form: True}))

    def build():
        world = training(mlp(4, 4, 4), regression, make)
        world.step(*BATCHES[5])
        return world

    against_eager(build, BATCHES[:3], devices=devices, placement=dict(zip("02", devices, strict=True)))


def test_muon():
    def build():
        model = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Tanh(), nn.Linear(4, 4, bias=False))
        return training(model, regression, optim.Muon)

    against_eager(build, BATCHES[:2], placement=HALVES, microbatches=1)


class Normalised(optim.Optimizer):
    """Mixes all parameters' gradients, and so all devices."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        norm = torch.stack([each.grad.norm() for each in group["params"]]).norm()
        for each in group["params"]:
            self.state[each]["trail"] = [each.grad / norm, *self.state[each].get("trail", [])][:2]
            each.sub_(sum(self.state[each]["trail"]), alpha=group["lr"] / group["steps"])

    def zero_grad(self):
        for each in self.param_groups[0]["params"]:
            each.grad = None


def test_a_third_party_optimizer_with_a_global_norm():
    world = against_eager(lambda: training(mlp(4, 4, 4), regression, Normalised), BATCHES, placement=HALVES)
    assert len(world.step.plans) <= 3


def test_step_hooks_run_on_every_call():
    def build():
        world = training(mlp(4, 4, 4), regression)
        world.calls = []
        world.optimizer.register_step_pre_hook(lambda *_: world.model[0].bias.grad.zero_() is None or None)
        world.optimizer.register_step_post_hook(lambda *_: world.calls.append(world.model[2].bias.sum().item()))
        return world

    assert len(against_eager(build, BATCHES, placement=HALVES).calls) == len(BATCHES)


def test_an_optimizer_outside_the_step_and_one_for_each_part():
    def build():
        model = mlp(4, 4, 4)
        inside, outside = optim.Adam(model[0].parameters()), optim.SGD(model[2].parameters(), 0.1, momentum=0.9)

        def step(x, y):
            model.zero_grad()
            regression(model, x, y).backward()
            inside.step()

        return SimpleNamespace(step=step, model=model, inside=inside, outside=outside)

    against_eager(build, BATCHES, between=lambda world, _: world.outside.step(), placement=HALVES)


def test_a_model_and_optimizer_as_arguments():
    def step(model, optimizer, x, y):
        optimizer.zero_grad()
        regression(model, x, y).backward()
        optimizer.step()

    placed = compiled(step, placement=HALVES)
    for _ in range(2):
        worlds = [training(mlp(4, 4, 4), regression) for _ in range(2)]
        worlds[1].model.load_state_dict(worlds[0].model.state_dict())
        for batch in BATCHES[:2]:
            step(worlds[0].model, worlds[0].optimizer, *batch)
            placed(worlds[1].model, worlds[1].optimizer, *batch)
        assert_same(on_host(vars(worlds[1])), on_host(vars(worlds[0])))


def adam():
    return training(nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 4)), regression, optim.Adam)


@pytest.mark.parametrize("resumed", ["plain", "before compiling", "after compiling"])
def test_a_checkpoint_resumes_on_any_placement(resumed):
    straight = adam()
    first = adam()
    first.model.load_state_dict(straight.model.state_dict())
    step = compiled(first.step, placement=HALVES, microbatches=2)
    for batch in BATCHES[:3]:
        step(*batch)
    torch.save([first.model.state_dict(), first.optimizer.state_dict()], file := io.BytesIO())

    second = adam()
    step = second.step if resumed == "plain" else compiled(second.step, placement={"0": D, "1-2": C})
    if resumed == "after compiling":
        step(*BATCHES[0])
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    second.model.load_state_dict(saved[0])
    second.optimizer.load_state_dict(saved[1])
    for batch in BATCHES[3:]:
        step(*batch)
    for batch in BATCHES:
        straight.step(*batch)
    assert_same(on_host(vars(second)), on_host(vars(straight)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.simulated
def test_training_and_evaluation_alternate_without_moving_weights(mode):
    world = training(mlp(4, 4, 4), regression)
    train = compiled(world.step, placement={"0": C, "2": B})
    evaluate = compiled(mode()(lambda x: world.model(x)))
    evaluate(BATCHES[0][0])
    train(*BATCHES[0])
    addresses = [(each.device, each.data_ptr()) for each in world.model.parameters()]
    assert [str(device) for device, _ in addresses] == [C, C, B, B], "an evaluation's homes are provisional"
    for x, y in BATCHES:
        with mode():
            output = evaluate(x)
        weights = on_host(world.model.state_dict())
        hidden = nn.functional.linear(x, weights["0.weight"], weights["0.bias"]).tanh()
        torch.testing.assert_close(output, nn.functional.linear(hidden, weights["2.weight"], weights["2.bias"]))
        train(x, y)
    assert [(each.device, each.data_ptr()) for each in world.model.parameters()] == addresses


@pytest.mark.simulated
def test_a_rule_that_conflicts_with_a_home_is_refused_until_gather():
    world = training(mlp(4, 4, 4), regression)
    first, second = compiled(world.step, placement=HALVES), compiled(world.step, placement={"*": C})
    first(*BATCHES[0])
    with pytest.raises(
        fxplace.PlacementError, match=r'0\.weight on "sim:2".*earlier step trains it on "sim:0".*gather'
    ):
        second(*BATCHES[0])
    with pytest.raises(fxplace.PlacementError, match="not in devices"):
        compiled(world.step, devices=[C])(*BATCHES[0])
    first.gather()
    second(*BATCHES[0])
    assert {str(each.device) for each in world.model.parameters()} == {C}


def test_the_update_and_its_state_can_stay_on_the_host():
    def build():
        return training(mlp(4, 64, 4), regression, optim.Adam, clip=1.0)

    world = against_eager(build, BATCHES, devices=[A, "cpu"], placement={"*": A, "*:update": "cpu"})
    assert {each["exp_avg"].device.type for each in world.optimizer.state.values()} == {"cpu"}
    before = strict.used(0)
    world.step(*BATCHES[0])
    assert strict.used(0) <= before


class Stacking(optim.Optimizer):
    """Updates equal shapes as one tensor, in a compiled function."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.graphs = []

        def backend(graph, _):
            self.graphs.append(graph)
            return graph

        self.direction = torch.compile(lambda grads: grads / grads.norm(), fullgraph=True, backend=backend)

    @torch.no_grad()
    def step(self):
        weights = [each for each in self.param_groups[0]["params"] if each.dim() == 2]
        for weight, change in zip(weights, self.direction(torch.stack([each.grad for each in weights])), strict=True):
            weight.sub_(change, alpha=0.1)


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("kind", [Stacking, functools.partial(optim.LBFGS, max_iter=3)], ids=["stacking", "lbfgs"])
def test_an_optimizer_that_joins_the_parameters_of_two_devices(kind, is_inside):
    def train(wrap):
        torch.manual_seed(0)
        optimizer = kind((model := mlp(4, 4, 4).double()).parameters())

        def closure():
            optimizer.zero_grad()
            (loss := regression(model, *(each.double() for each in BATCHES[0]))).backward()
            return loss

        def step(closure):
            return (closure(), optimizer.step()) if kind is Stacking else optimizer.step(closure)

        call = wrap(lambda: step(closure)) if is_inside else functools.partial(step, wrap(closure))
        for _ in range(2):
            call()
        assert kind is not Stacking or optimizer.graphs
        return on_host(model)

    expected = train(lambda function: function)
    torch.compiler.reset()
    assert_same(train(lambda function: compiled(function, placement=HALVES)), expected)
