"""Someone else's op is never taken for the ATen op of the same name, and splits as its owner declares."""

import itertools

import pytest
import torch
from torch import Tensor, nn

import fxplace
from fxplace.core import ir
from tests.support.harness import A, B, against_eager, assert_same, compiled, compiled_plan_of, mlp, on_host, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
NUMBERS = itertools.count()


@pytest.mark.parametrize("name", ["mean", "sum", "zeros_like", "clone", "relu", "sparsemax", "as_strided"])
def test_an_op_with_a_familiar_name(name):
    @torch.library.custom_op(f"foreign::{name}", mutates_args=())
    def trimmed_mean(x: torch.Tensor) -> torch.Tensor:
        return x.flatten().sort().values[1:-1].mean()

    trimmed_mean.register_fake(lambda x: x.new_empty(()))
    step = compiled(lambda x: trimmed_mean(x + 1), devices=["cpu"], microbatches=2)
    assert step(torch.tensor([[1.0], [2.0], [3.0], [100.0]])) == 3.5


def custom(function, fake):
    op = torch.library.custom_op(f"foreign::op{next(NUMBERS)}", mutates_args=())(function)
    op.register_fake(fake)
    return op


def scaling():
    """A kernel with a backward of its own, an optional tensor, and an argument that is named like ATen's sizes."""

    def forward(x: Tensor, weight: Tensor, bias: Tensor | None, size: int) -> Tensor:
        return x * weight * size

    def backward(grad: Tensor, x: Tensor, weight: Tensor, size: int) -> tuple[Tensor, Tensor]:
        return grad * weight * size, (grad * x * size).sum(0)

    scale = custom(forward, lambda x, *_: torch.empty_like(x))
    gradients = custom(backward, lambda grad, x, weight, size: (torch.empty_like(x), torch.empty_like(weight)))
    scale.register_autograd(
        lambda context, grad: (*gradients(grad, *context.saved_tensors, 3), None, None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
    )
    return scale, gradients


def scaled_by(scale):
    model = mlp(4, 6, 4)
    model.gain = nn.Parameter(torch.randn(6))
    return training(model, lambda model, x, y: (model[2](scale(model[0](x), model.gain, None, 3)) - y).square().mean())


@pytest.mark.parametrize("placement", [{"*": B, "0": A}, {"*": [A, B]}], ids=["pipeline", "replicas"])
def test_declared_rules_leave_no_join(placement):
    scale, gradients = scaling()
    fxplace.split_rule(scale, [-2, None, None], [0])
    fxplace.split_rule(scale, [1, 0, 0], [1])
    fxplace.split_rule(gradients, [0, 0, None], [0, "sum"])
    batches = [tuple(torch.randn(2, rows, 4)) for rows in (8, 5, 4)]
    placed = against_eager(lambda: scaled_by(scale), batches, placement=placement, microbatches=4)
    assert not compiled_plan_of(placed.step).graph.find_nodes(op="call_function", target=ir.join)


@pytest.mark.parametrize("rows", [2, 4, 8])
@pytest.mark.parametrize(
    ("function", "output"),
    [(lambda x: x - x.mean(0), 0), (lambda x: x.mean(0), "sum"), (lambda x: x.cumsum(0), 0), (lambda x: x / len(x), 0)],
    ids=["centres", "mean", "cumsum", "counts"],
)
def test_a_false_rule_raises_before_any_weight_changes(function, output, rows):
    def kernel(x: Tensor) -> Tensor:
        return function(x)

    op = custom(kernel, function)
    fxplace.split_rule(op, [0], [output])
    world = training(mlp(4, 4), lambda model, x: (model(x) * op(x)).sum())
    before = on_host(world.model)
    with pytest.raises(fxplace.MismatchError, match=r"split_rule\(foreign\.op\d+\.default, \[0\], .* is false"):
        compiled(world.step, devices=[A], microbatches=2)(torch.randn(rows, 4))
    assert_same(on_host(world.model), before)


def test_zeros_do_not_prove_a_rule():
    def centred(x: Tensor) -> Tensor:
        return x - x.mean(0)

    op = custom(centred, torch.empty_like)
    fxplace.split_rule(op, [0], [0])
    step = compiled(lambda x: op(x), devices=[A], microbatches=2)
    step(torch.zeros(8, 4))
    with pytest.raises(fxplace.MismatchError):
        step(torch.randn(8, 4))


def test_a_rule_that_does_not_fit_the_op_is_refused():
    scale, _ = scaling()
    for op, inputs, outputs, words in [
        (torch.ops.aten.relu, [0], [0], "is not a custom op"),
        (torch.relu, [0], [0], "is not a custom op"),
        (scale, [0], [0], "for each of x, weight, bias"),
        (scale, [None] * 3, [0], "at least one dimension"),
        (scale, [0, None, None], ["mean"], "`outputs` needs"),
    ]:
        with pytest.raises(fxplace.FxplaceError, match=words):
            fxplace.split_rule(op, inputs, outputs)
