"""Python in backward runs on every call too, and gradients exist just where eager has them."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxplace
from tests.support.harness import A, B, against_eager, compiled, mlp, random_batches

pytestmark = pytest.mark.filterwarnings("ignore:fxplace", "ignore:Full backward hook")
BATCHES = random_batches((6, 4), count=3, dtype=torch.float64)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.world = w
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        ctx.world.log.append("backward")
        return -grad / len(ctx.world.log), None


reverse = Reversal.apply
"""Bound before any step has run."""


class Exp(torch.autograd.Function):
    @staticmethod
    def forward(x, unused):
        return x.exp(), x.argmax(1)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output[0])

    @staticmethod
    def backward(ctx, grad, _):
        return grad * ctx.saved_tensors[0], None


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def hook_before_a_write(w, x):
    hidden = w.model[0](x)
    hidden.register_hook(lambda grad: w.log.append(grad.norm().item()) or grad * len(w.log))
    return w.model[2](hidden.relu_())


def unused_part(w, x):
    first, second = w.model(x).chunk(2, 1)
    second.register_hook(lambda _: w.log.append("second"))
    return first


def hooks_on_weights(w, x):
    if not w.log:
        w.model[0].weight.register_hook(lambda grad: grad / len(w.log))
        w.model[2].bias.register_post_accumulate_grad_hook(lambda bias: w.log.append(bias.grad.sum()))
    w.log.append("forward")
    return w.model(x)


def module_hook(w, x):
    def hook(_, inputs, outputs):
        w.log.append(outputs[0].sum())
        return (inputs[0] * len(w.log),)

    with w.model[2].register_full_backward_hook(hook):
        return w.model(x)


def penalty(w, x):
    score = Exp.apply(w.model(x := x.detach().requires_grad_()), None)[0].sum()
    return torch.autograd.grad(score, x, create_graph=True)[0]


def write_through_a_view(w, x):
    whole = torch.zeros_like(x)
    whole[:, :2].add_(w.model[0](x)[:, 2:])
    return whole


FORWARDS = {
    "a factor that changes": lambda w, x: w.model[2](reverse(w.model[0](x), w)),
    "no gradient for an input": lambda w, x: Exp.apply(w.model[0](x), w.model[2].bias)[0],
    "a function in place": lambda w, x: Doubling.apply(w.model(x)),
    "a hook before a write": hook_before_a_write,
    "a part that is not used": unused_part,
    "hooks on weights": hooks_on_weights,
    "a module's hook": module_hook,
    "a gradient penalty": penalty,
    "a write through a view": write_through_a_view,
    "a weight that gives only a dtype": lambda w, x: w.model[0](x).float().type_as(w.model[2].weight),
    "a checkpoint": lambda w, x: checkpoint(lambda x: Exp.apply(w.model(x), None)[0], x, use_reentrant=False),
    "a reentrant checkpoint": lambda w, x: checkpoint(w.model[1:], w.model[0](x), use_reentrant=True),
}


@pytest.mark.parametrize("name", FORWARDS)
def test_a_backward_equals_eagers(name):
    def build():
        world = SimpleNamespace(model=mlp(4, 4, 4).double(), log=[])

        def step(x):
            world.model.zero_grad()
            FORWARDS[name](world, x).square().mean().backward()
            return [each.grad is None for each in world.model.parameters()]

        world.step = step
        return world

    against_eager(build, BATCHES, placement={"*": B, "0": A}, microbatches=2)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_repeats_its_draws(is_reentrant):
    def build():
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4)).double()

        def step(x):
            F.dropout(checkpoint(model[1:], model[0](x), use_reentrant=is_reentrant)).sum().backward()

        return SimpleNamespace(model=model, step=step)

    against_eager(build, BATCHES, devices=["cpu"], microbatches=1)


def test_a_loss_from_before_an_early_commit_is_not_returned_without_its_gradient():
    model, seen = mlp(4, 8, 1).double(), torch.from_numpy(np.zeros(1))

    def step(x):
        loss = model(x).square().mean()
        seen.add_(1)  # NumPy must see this at once.
        return loss

    with pytest.raises(fxplace.CaptureError, match=r"returned loss's backward passes through the commit that \S+:\d+"):
        compiled(step, placement={"*": B, "0": A})(*BATCHES[0])
