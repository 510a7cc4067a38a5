"""The null GPU gives the host's values for an op, or raises. It never gives zeros."""

import copy
import itertools
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from tests.support.harness import mlp
from tests.support.ranks.launch import on_ranks

KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]
NOT_COMPARABLE = re.compile(
    r"empty|rand|normal|dropout|attention|_lowrank|rrelu|^(cauchy|exponential|geometric|uniform|multinomial|bernoulli)$"
)
SLOW_TO_COMPILE = re.compile(r"^special|^polygamma|^jiterator")
OUT_OF_REACH = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"}
MODULES = {
    "conv, BatchNorm": (lambda: nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4)), (2, 3, 6, 6)),
    "frozen BatchNorm": (lambda: nn.BatchNorm1d(4).eval(), (5, 4)),
    "LSTMCell": (lambda: nn.LSTMCell(4, 8), (3, 4)),
    "GRUCell": (lambda: nn.GRUCell(4, 8), (3, 4)),
    "LSTM": (lambda: nn.LSTM(4, 8, 2, bidirectional=True, proj_size=3), (5, 3, 4)),
    "GRU": (lambda: nn.GRU(4, 8, 2, bias=False, batch_first=True), (5, 3, 4)),
    "encoder": (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0), (5, 3, 16)),
}


def assert_near(actual, expected, tolerance=1e-4, **settings):
    loose = {"check_device": False, "check_dtype": False, "atol": tolerance, "rtol": tolerance}
    torch.testing.assert_close(actual, expected, equal_nan=True, **loose, **settings)


def results_and_gradients(op, sample):
    results = tree_leaves(op.op(sample.input, *sample.args, **sample.kwargs))
    given = tree_leaves((sample.input, sample.args, sample.kwargs))
    leaves, outputs = ([each for each in part if getattr(each, "requires_grad", False)] for part in (given, results))
    if leaves and outputs:
        results += torch.autograd.grad(outputs, leaves, list(map(torch.ones_like, outputs)), allow_unused=True)
    return [each.detach().cpu() if isinstance(each, torch.Tensor) else each for each in results]


def to_host(value):
    return value.detach().cpu().requires_grad_(value.requires_grad) if isinstance(value, torch.Tensor) else value


def compare_with_the_host(op, dtype):
    """Returns how many samples it has compared."""
    is_differentiated = op.supports_autograd and dtype in op.supported_backward_dtypes("cuda")
    compared = 0
    for sample in itertools.islice(op.sample_inputs("cuda", dtype, requires_grad=is_differentiated), 0, 12, 3):
        try:
            expected = results_and_gradients(op, sample.transform(to_host))
        except RuntimeError:  # The host cannot take it.
            continue
        assert_near(results_and_gradients(op, sample), expected, msg=lambda text: f"{op.full_name}: {text}")
        compared += 1
    return compared


@pytest.mark.null_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64], ids=str)
@on_ranks(1)  # Importing the samples changes torch's global settings.
def test_torchs_own_samples_equal_the_hosts(dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    compared, raising = 0, set()
    for op in op_db:
        is_on_both = all(dtype in op.supported_dtypes(device) for device in ("cpu", "cuda"))
        if is_on_both and not (NOT_COMPARABLE.search(op.name) or SLOW_TO_COMPILE.search(op.name)):
            try:
                compared += compare_with_the_host(op, dtype)
            except RuntimeError:
                raising.add(op.full_name)
    assert raising <= OUT_OF_REACH, raising
    assert compared > 800


@pytest.mark.null_gpu
def test_an_op_with_no_kernel_on_the_host_raises():
    with pytest.raises(NotImplementedError, match="cannot compute aten::_masked_scale"):
        torch._masked_scale(x := torch.ones(4, device="cuda"), x.byte(), 2.0)


@pytest.mark.null_gpu
def test_a_kernel_that_is_launched_outside_every_op_raises():
    with pytest.raises(RuntimeError, match="outside its ops"):
        torch.cuda._sleep(1)


@pytest.mark.parametrize("name", MODULES)
def test_a_module_equals_the_hosts(name):
    build, shape = MODULES[name]
    model, x, seen = build(), torch.randn(shape), []
    for device in ("cuda", "cpu"):
        own, leaf = copy.deepcopy(model).to(device), x.to(device, copy=True).requires_grad_()
        (result := tree_leaves(own(leaf))[0]).sin().sum().backward()
        seen.append([result, leaf.grad, [each.grad for each in own.parameters()], own.state_dict()])
    assert_near(*seen)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_attention_equals_the_hosts(kernel):
    inputs, seen = torch.randn(3, 2, 4, 13, 16).half(), []
    for leaf in (inputs.cuda().requires_grad_(), inputs.float().requires_grad_()):
        with sdpa_kernel(kernel if leaf.is_cuda else SDPBackend.MATH):
            (result := F.scaled_dot_product_attention(*leaf, is_causal=True)).sin().sum().backward()
        seen.append([result, leaf.grad])
    assert_near(*seen, 1e-2)


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_attentions_backward_drops_what_its_forward_dropped(kernel):
    query, key = torch.randn(2, 1, 1, 16, 16, device="cuda").half()
    identity = torch.eye(16, device="cuda").half()[None, None].requires_grad_()
    with sdpa_kernel(kernel):
        weights, others = (F.scaled_dot_product_attention(query, key, identity, dropout_p=0.5) for _ in range(2))
    weights.backward(identity.detach())
    assert_near(identity.grad, weights.mT, 1e-3)
    assert not torch.equal(weights == 0, others == 0)


def test_draws_depend_on_the_generators_state_alone():
    def draw():
        return F.dropout(x) * torch.rand_like(x)

    x, state = torch.ones(999, device="cuda"), torch.cuda.get_rng_state()
    first, second = draw(), draw()
    torch.cuda.set_rng_state(state)
    assert torch.equal(draw(), first)
    assert not torch.equal(second, first)


def test_fused_adam_under_a_scaler_skips_an_overflow():
    model, seen = mlp(4, 8, 2), []
    for device in ("cuda", "cpu"):
        own, scaler = copy.deepcopy(model).to(device), torch.amp.GradScaler(device)
        optimizer = torch.optim.Adam(own.parameters(), fused=True)
        for factor in (1, torch.inf, 2):
            optimizer.zero_grad()
            scaler.scale(factor * own(torch.ones(3, 4, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
        seen.append([own.state_dict(), scaler.get_scale()])
    assert_near(*seen)


@pytest.mark.null_gpu
def test_mixed_devices_and_a_bad_index_raise_as_on_cuda():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")
    with pytest.raises(RuntimeError, match="device-side assert"):
        torch.ones(2, device="cuda").gather(0, torch.tensor([2], device="cuda")).item()
