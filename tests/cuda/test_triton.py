"""Triton kernels, launched from an `autograd.Function` or behind `torch.library`."""

import pytest
import torch
from torch import nn

import fxplace
from tests.cuda.steps import GPU, OTHER
from tests.support.harness import against_eager, compiled_plan_of, mlp, random_batches, training

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
PIPELINE = {"devices": [GPU, OTHER], "placement": {"*": OTHER, "0": GPU}, "microbatches": 2, "eager_on": GPU}
BATCHES = [batch for rows in (4, 6, 10) for batch in random_batches((rows, 8), count=1)]


@triton.jit
def _gate(output, left, right, scale, stride, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    left += row * stride
    one, other = tl.load(left + columns, columns < width), tl.load(right + row * stride + columns, columns < width)
    tl.store(output + row * width + columns, (one * other * scale).to(left.dtype.element_ty), columns < width)


@triton.heuristics({"BLOCK": lambda given: triton.next_power_of_2(given["width"])})
@triton.jit
def _gate_backward(grad, left, right, scale, stride, width, BLOCK: tl.constexpr):
    """Writes the gradients over the operands, as Liger's kernels do."""
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    places, is_inside = row * stride + columns, columns < width
    scaled = tl.load(grad + row * width + columns, is_inside) * scale
    one, other = tl.load(left + places, is_inside), tl.load(right + places, is_inside)
    tl.store(left + places, scaled * other, is_inside)
    tl.store(right + places, scaled * one, is_inside)


def gate(both, launcher=_gate):
    left, right = both.chunk(2, 1)
    output = both.new_empty(left.shape)
    launcher[lambda _: (len(both),)](output, left, right, 0.5, both.stride(0), left.shape[1], BLOCK=8)
    return output


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(context, both):
        context.save_for_backward(both)
        return gate(both)

    @staticmethod
    def backward(context, grad):
        (both,) = context.saved_tensors
        _gate_backward[(len(both),)](grad.contiguous(), *both.chunk(2, 1), 0.5, both.stride(0), width=grad.shape[1])
        return both


def gated(function):
    def build():
        model = nn.Sequential(nn.Linear(8, 12), mlp(6, 6, 2))
        return training(model, lambda model, x: model[1](function(model[0](x))).square().mean())

    return build


def test_a_launch_from_a_custom_function_equals_eager(captures):
    world = against_eager(gated(Gate.apply), BATCHES, **PIPELINE)
    assert len(captures) == 2
    assert "Launch it in a `torch.library.custom_op`, and add `fxplace.split_rule(op" in str(world.step.plans[0])


def test_only_what_reaches_a_store_counts_as_written():
    from fxplace.capture.libraries.triton_writes import written_parameters

    pointers = {"output", "grad", "left", "right"}
    assert written_parameters(_gate.fn) & pointers == {"output"}
    assert written_parameters(_gate_backward.fn.fn) & pointers == {"left", "right"}


def test_a_kernel_that_is_placed_on_the_host_says_so():
    with pytest.raises(fxplace.PlacementError, match=r'test_triton\.py:\d+: triton_kernel.* has no kernel on "cpu"'):
        against_eager(gated(Gate.apply), BATCHES, devices=[GPU, "cpu"], placement={"*": "cpu"}, eager_on=GPU)


@torch.library.custom_op("triton_tests::gate", mutates_args=())
def gate_op(both: torch.Tensor) -> torch.Tensor:
    return gate(both.contiguous())


gate_op.register_fake(lambda both: both.new_empty(both.shape[0], both.shape[1] // 2))
gate_op.register_autograd(
    lambda context, grad: 0.5 * grad.repeat(1, 2) * torch.cat(context.saved_tensors[0].chunk(2, 1)[::-1], 1),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_behind_a_custom_op_the_plans_line_mends_the_join():
    world = against_eager(gated(gate_op), BATCHES[:1], **PIPELINE)
    assert "`fxplace.split_rule(torch.ops.triton_tests.gate, inputs=[0" in str(world.step.plans[0])
    fxplace.split_rule(torch.ops.triton_tests.gate, inputs=[0], outputs=[0])
    assert compiled_plan_of(against_eager(gated(gate_op), BATCHES[:1], **PIPELINE).step).joins == []
