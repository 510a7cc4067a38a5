"""A step that returns its loss, for the caller's own `backward()` and optimizer."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxplace
from fxplace.runtime.executable import Executable
from tests.support import harness, strict
from tests.support.calls import record_calls
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
HALVES = {"placement": {"*": B, "0": A}, "microbatches": 4}
BATCHES = random_batches((8, 6), (8, 3), count=4)


def plainly(world, call, *batch):
    loss = world.step(*batch)
    loss /= 2 + call % 2
    loss.backward()
    if call % 2:
        nn.utils.clip_grad_norm_(world.model.parameters(), 0.5)
        world.optimizer.step()
        world.optimizer.zero_grad()
    return loss


def in_a_loop(loss, loop=plainly, model=lambda: mlp(6, 10, 3), settings=HALVES, batches=BATCHES, **tolerance):
    """Runs `loop` around the compiled loss and around the eager one, and compares all that it leaves."""
    seen = []
    for wrap in (lambda step: step, lambda step: compiled(step, **settings)):
        torch.manual_seed(0)
        net = model()
        world = SimpleNamespace(model=net, optimizer=torch.optim.SGD(net.parameters(), lr=0.1, momentum=0.9))
        world.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=2)
        world.step = wrap(lambda *batch, net=net: loss(net, *batch))
        calls = enumerate(copy.deepcopy(batches))
        seen.append({call: on_host([loop(world, call, *batch), batch[0].grad, vars(world)]) for call, batch in calls})
    assert_same(seen[1], seen[0], **tolerance)
    return world


def test_accumulation_clipping_and_the_update_are_the_callers():
    world = in_a_loop(regression, batches=[(x.clone().requires_grad_(), y) for x, y in BATCHES])
    assert len(world.step.plans) == 1
    assert harness.devices_used(world.step, "input_grad") == {A, B}


def test_a_plain_backward_runs_once_whatever_its_scale(monkeypatch):
    runs = record_calls(monkeypatch, Executable, "_run_segment")
    in_a_loop(regression, settings={"devices": ["cpu:0", "cpu:1"], "microbatches": 2})
    assert len(runs) == len(BATCHES)


def test_without_a_backward_no_gradient_is_left_and_two_losses_add_up():
    def loop(world, call, x, y):
        world.step(x, -y)
        first, second = world.step(x, y), world.step(x.flip(0), y)
        (first * second).backward(retain_graph=True)
        return torch.autograd.grad(first, list(world.model.parameters()))

    in_a_loop(regression, loop)


def test_a_parameters_hooks_run_once_in_the_callers_backward():
    def model():
        net = mlp(6, 10, 3)
        net[0].weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01) * 3)
        net[2].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.add_(1) is None or None)
        return net

    in_a_loop(regression, model=model)


class Sign(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.tanh() + 0.01)


def hooked(model, x, y):
    (output := model(x)).register_hook(torch.sign)
    return F.mse_loss(output, y)


def penalised(model, x, y):
    (slope,) = torch.autograd.grad(model(x := x.detach().requires_grad_()).sum(), x, create_graph=True)
    return regression(model, x, y) + slope.square().mean()


def shared_gradient(model, x, y):
    return regression(model, x, y) + (model[0].bias[:3] + model[2].bias).square().sum()


LOSSES = {
    "hook": hooked,
    "function": lambda model, x, y: F.mse_loss(Sign.apply(model(x)), y),
    "reentrant": lambda model, x, y: F.mse_loss(checkpoint(model[1:], model[0](x), use_reentrant=True), y),
    "penalty": penalised,
    "shared": shared_gradient,
    "branch": lambda model, x, y: regression(model, x, y) * (2 if x.sum() > 0 else 3),
}


@pytest.mark.parametrize("name", LOSSES)
def test_any_backward_gets_the_callers_scale(name):
    in_a_loop(LOSSES[name])


def test_running_again_for_another_scale_repeats_the_draws_and_writes_nothing():
    def model():
        return nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3)), nn.Dropout(), nn.BatchNorm1d(3))

    in_a_loop(hooked, model=model, settings={"devices": ["cpu"], "microbatches": 1})


def test_under_fp16_the_loss_scale_comes_before_the_gradients_underflow(monkeypatch):
    def loss(model, x, y):
        with torch.autocast("cpu", torch.float16):
            return 1e-7 * F.mse_loss(model(x).float(), y)

    def loop(world, call, *batch):
        world.optimizer.zero_grad()
        world.scaler.scale(world.step(*batch)).backward()
        scaled = [each.grad.clone() for each in world.model.parameters()]
        assert all(each.abs().max() > 1e-3 for each in scaled)
        world.scaler.step(world.optimizer)
        world.scaler.update()
        return scaled

    runs = record_calls(monkeypatch, Executable, "_run_segment")
    in_a_loop(loss, loop, settings={"devices": ["cpu:0", "cpu:1"], "microbatches": 2}, rtol=1e-2, atol=2e-4)
    assert len(runs) == len(BATCHES) + 2, "once more for each new scale"


def test_only_the_loss_can_be_differentiated():
    model, kept = mlp(6, 3), SimpleNamespace()

    @compiled
    def step(x, y):
        kept.output = output = model(x)
        return {"mean": output.mean(), "loss": F.mse_loss(output, y), "output": output, "plain": output.detach()}

    for name in ("mean", "output", "kept"):
        result = step(*BATCHES[0]) | {"kept": kept.output}
        with pytest.raises(fxplace.FxplaceError, match=r"test_returned_loss.py:\d+: only the loss"):
            (result["loss"] + result[name].sum()).backward()
    assert not result["plain"].requires_grad
    with pytest.raises(fxplace.FxplaceError, match="no second derivative"):
        torch.autograd.grad(step(*BATCHES[0])["loss"], model[0].weight, create_graph=True)
    (loss := step(*BATCHES[0])["loss"]).backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()
    model.zero_grad()
    fxplace.check(step, BATCHES[0])
    assert model[0].weight.grad is None


def test_what_cannot_wait_for_the_callers_backward_is_refused():
    model, seen, (x, y) = mlp(6, 3), [], BATCHES[0]

    def watching(x):
        (output := model(x)).register_hook(lambda grad: seen.append(grad))
        return output.sum()

    with pytest.raises(fxplace.CaptureError, match="keeps or shows a gradient"):
        compiled(watching)(x)
    loss = compiled(lambda x, y: hooked(model, x, y))(x, y)
    y.add_(0)
    with pytest.raises(fxplace.FxplaceError, match="`y` was changed in place"):
        (loss / 2).backward()


@pytest.mark.simulated
def test_the_outside_optimizers_state_follows_its_parameters_and_counts_in_the_budget():
    model, (x, y) = mlp(*[256] * 5), random_batches((4, 256), (4, 256))[0]
    optimizer = torch.optim.AdamW(model.parameters())
    regression(model, x, y).backward()
    optimizer.step()
    step = compiled(lambda x, y: regression(model, x, y), devices=[A, B], placement={"*": B, "0-3": A})
    for _ in range(2):
        step(x, y).backward()
    assert [str(optimizer.state[each]["exp_avg"].device) for each in model.parameters()] == [A] * 4 + [B] * 4
    assert step.plans[0].peak_memory[A] == pytest.approx(strict.peak(A), rel=0.02)
    optimizer.step()
    step.gather()
    optimizer.step()


@pytest.mark.simulated
def test_it_needs_the_memory_of_the_whole_step_form():
    model, (x, y) = mlp(*[32] * 9), random_batches((4096, 32), (4096, 32))[0]
    settings = {"devices": [A, B], "placement": {"*": B, "0-7": A}, "microbatches": 16, "schedule": "1f1b"}
    whole = compiled(lambda x, y: (loss := regression(model, x, y), loss.backward()), **settings).plan(x, y)
    held = compiled(lambda x, y: regression(model, x, y), **settings).plan(x, y)
    assert held.peak_memory == pytest.approx(whole.peak_memory, rel=0.05)
    assert held.step_time == pytest.approx(whole.step_time, rel=0.15)
