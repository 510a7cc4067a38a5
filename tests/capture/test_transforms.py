"""torch.func's transforms, and gradients that are differentiated again, inside a step."""

import pytest
import torch
import torch.nn.functional as F
from torch.func import functional_call, grad, hessian, jacfwd, jacrev, jvp, vjp, vmap

import fxplace
from tests.support.harness import A, B, against_eager, compiled, mlp, random_batches, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace", "ignore:Using backward", "ignore:.*torch.jit")
BATCHES = random_batches((6, 4), count=2, dtype=torch.float64)
SPLIT = {"placement": {"*": B, "0": A}, "microbatches": 2}


class Reversal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 1

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, incoming):
        return -3 * incoming


def error_with(model):
    return lambda weights, x: F.mse_loss(functional_call(model, weights, (x,)), x)


def per_sample_gradients(model, x):
    return vmap(grad(error_with(model)), (None, 0))(dict(model.named_parameters()), x)["0.weight"]


def adapted(model, x):
    weights = dict(model.named_parameters())
    grads = grad(error_with(model))(weights, x[:2])
    return error_with(model)({name: weights[name] - 0.1 * grads[name] for name in weights}, x[2:])


def pulled_back(model, x):
    output, pull = vjp(model, x)
    return pull(output)[0]


def with_a_hook(model, x):
    def scaled(row):
        (hidden := model[0](x)).register_hook(lambda incoming: 5 * incoming)
        return row * hidden.sum()

    return vmap(scaled)(x)


def asking(model, x):
    hidden = model(x)
    return vmap(lambda row: row * hidden[0] * (1 + hidden.requires_grad) * hidden[0].tolist()[0])(x)


TRANSFORMS = {
    "per-sample gradients": per_sample_gradients,
    "an inner update": adapted,
    "jvp": lambda model, x: jvp(model, (x,), (x,))[1],
    "vjp": pulled_back,
    "Jacobians": lambda model, x: vmap(jacrev(model))(x) * vmap(jacfwd(model))(x),
    "a Hessian": lambda model, x: vmap(hessian(lambda row: model(row).square().sum()))(x),
    "views in place": lambda model, x: vmap(lambda row: (model(row) * 2).unsqueeze_(0).t_().sum(1))(x),
    "no_grad": lambda model, x: vmap(lambda row: model(row) - torch.no_grad()(model)(2 * row))(x),
    "a custom function": lambda model, x: vmap(lambda row: Reversal.apply(model(row)))(x),
    "a custom function's gradient": lambda model, x: grad(lambda x: Reversal.apply(model(x)).square().sum())(x),
    "a hook": with_a_hook,
    "questions": asking,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_equals_eagers(name):
    def build():
        return training(mlp(4, 4, 4).double(), lambda model, x: TRANSFORMS[name](model, x).square().mean())

    against_eager(build, BATCHES, **SPLIT)


def test_grad_has_a_history_after_create_graph():
    def build():
        world = training(mlp(4, 4, 4).double(), None)

        def step(x):
            world.optimizer.zero_grad()
            world.model(x).sum().backward(create_graph=True)
            # That of the last bias is a constant.
            penalty = [each.grad.square().sum() for each in world.model[2].parameters() if each.grad.requires_grad]
            world.optimizer.zero_grad()
            torch.autograd.backward(penalty)
            world.optimizer.step()
            return world.model[0].weight.grad is None

        world.step = step
        return world

    against_eager(build, BATCHES, **SPLIT)


def test_an_optimizer_that_could_use_that_history_is_refused():
    class SecondOrder(torch.optim.Optimizer):
        def step(self):
            pytest.fail("it has run")

    model = mlp(4, 4).double()
    optimizer = SecondOrder(model.parameters(), {})

    @compiled
    def step(x):
        model(x).square().mean().backward(create_graph=True)
        optimizer.step()

    with pytest.raises(fxplace.CaptureError, match="SecondOrder may need the gradients' graph"):
        step(*BATCHES[0])
