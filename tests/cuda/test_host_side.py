"""What the host does around the kernels: waits, launches, contexts and precision settings."""

import pytest
import torch
from torch import nn

import fxplace
from fxplace.capture.graph import functionalize
from tests.cuda.steps import GPU, Attention, compiled, from_zoo, mean_square
from tests.support import null_gpu
from tests.support.harness import executable_of, mlp, training
from tests.support.ranks.launch import launch


def test_a_call_returns_only_once_it_has_read_the_callers_pinned_batch():
    step = compiled(torch.no_grad()(lambda first, batch: first + batch.sum()))
    first, batch = torch.zeros((), device=GPU), torch.empty(2**27, pin_memory=True)
    step(first, batch)
    torch.cuda.synchronize()
    step(first, batch)
    (route,) = executable_of(step)._program.routes.values()
    assert route._streams[torch.device(GPU)].query()


@pytest.mark.null_gpu
def test_a_steady_step_never_waits_for_the_gpu():
    world = training(mlp(8, 8, 8), mean_square, clip=1.0)
    step = compiled(world.step, [GPU, "cuda:1"], placement={"0": GPU, "2": "cuda:1"}, microbatches=4)
    step(x := torch.ones(8, 8, device=GPU))
    assert [null_gpu.counted(name, lambda: step(x)) for name in ("stream_syncs", "event_syncs")] == [0, 0]


@pytest.mark.null_gpu
def test_weights_on_the_host_are_uploaded_from_pinned_memory():
    world = training(mlp(256, 256, 256), mean_square)
    step = compiled(world.step, [GPU, "cpu"], placement={"*": GPU, "*:update": "cpu"})
    step(x := torch.ones(8, 256, device=GPU))
    assert null_gpu.counted("pageable_uploads", lambda: step(x)) == 0


@pytest.mark.null_gpu
def test_clipping_and_running_sums_take_few_launches():
    def launches(microbatches=None):
        world = training(mlp(*[8] * 33).to(GPU), mean_square, clip=1.0)
        step = compiled(world.step, microbatches=microbatches) if microbatches else world.step
        step(x := torch.ones(8, 8, device=GPU))
        return null_gpu.counted("launches", lambda: step(x))

    eager = launches()
    assert launches(1) <= 1.05 * eager
    assert launches(4) <= 4 * eager


def contexts_of_a_step_on_the_second_gpu():
    step = compiled(training(mlp(8, 8, 8), mean_square).step, ["cuda:1", "cpu"], placement={"0": "cuda:1", "2": "cpu"})
    step(torch.ones(8, 8))
    return null_gpu.contexts()


@pytest.mark.null_gpu
def test_no_context_is_opened_on_a_gpu_that_is_not_listed():
    assert launch(1, contexts_of_a_step_on_the_second_gpu) == [[1]]


def checks_under(setting):
    if setting == "legacy":
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = True
    else:
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        torch.backends.cuda.matmul.fp32_precision = "tf32"
    before = torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision
    for name in ("lstm", "unet"):
        world, batch = from_zoo(name)
        fxplace.check(compiled(world.step, microbatches=2), batch)
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision) == before


@pytest.mark.parametrize("setting", ["legacy", "new"])
def test_capture_and_check_work_under_either_tf32_setting(setting):
    launch(1, checks_under, setting)


def test_a_grad_scaler_runs():
    model, scaler = nn.Linear(8, 8), torch.amp.GradScaler()
    optimizer = torch.optim.SGD(model.parameters())

    @compiled
    def step(x):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            scaler.scale(mean_square(model, x)).backward()
        scaler.step(optimizer)
        scaler.update()

    step(torch.ones(4, 8))
    assert model.weight.grad.is_cuda


@pytest.mark.null_gpu
def test_a_number_that_changes_does_not_make_a_call_wait_for_the_last():
    step, x = compiled(lambda x, factor: x * factor), torch.ones(8, device=GPU)
    for factor in (0.1, 0.2):
        step(x, factor)
    assert null_gpu.counted("event_syncs", lambda: step(x, 0.3)) == 0


def test_an_rnn_on_rocm_takes_its_weights_as_they_are(monkeypatch):
    monkeypatch.setattr(torch, "_use_cudnn_rnn_flatten_weight", lambda: False)
    monkeypatch.delattr(torch, "_cudnn_rnn_flatten_weight")
    world, batch = from_zoo("lstm")
    fxplace.check(compiled(world.step), batch)


def legacy_constructor():
    step = compiled(lambda x: x + torch.cuda.FloatTensor([1, 2]))
    return step(torch.ones(2, device=GPU)).tolist()


def test_a_warning_from_torchs_own_c_is_no_effect_of_the_step():
    assert launch(1, legacy_constructor) == [[2, 3]]  # Under pytest, a warning is recorded and not written.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_needs_no_second_trace(monkeypatch, dtype):
    monkeypatch.delattr(functionalize, "aot_function")
    step = compiled(training(Attention(dropout=0.0).to(GPU, dtype), mean_square).step)
    for length in (8, 24):
        fxplace.check(step, (torch.randn(4, length, 64, dtype=dtype, device=GPU),))
