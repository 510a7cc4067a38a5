"""Quantized weights under LoRA: torchao's wrappers, bitsandbytes' packed parameters, and a wrapper of our own."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxplace
from fxplace.core.wrappers import parts_of
from tests.support import strict
from tests.support.harness import A, B, assert_same, compiled, compiled_plan_of, on_host, random_batches, regression
from tests.support.ranks.launch import on_ranks

WIDTH = 128
BATCHES = [*random_batches((8, WIDTH), (8, WIDTH), count=2), *random_batches((6, WIDTH), (6, WIDTH), count=1)]
PLACEMENTS = {
    "pipeline": {"placement": {"*": B, "0": A}},
    "replicas": {"placement": {"*": [A, B]}},
    "backward apart": {"placement": {"*:forward": A, "*:backward": B}},
}


def in_nf4(linear):
    from torchao.quantization import to_nf4

    linear.weight = nn.Parameter(to_nf4(linear.weight.detach(), 64, 256), requires_grad=False)
    return linear


def in_int8(linear):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(linear, Int8WeightOnlyConfig())
    return linear


def in_bitsandbytes(linear):
    from bitsandbytes.nn import LinearNF4

    packed = LinearNF4(linear.in_features, linear.out_features, bias=False, compute_dtype=torch.float32)
    packed.load_state_dict(linear.state_dict())
    return packed.to("cpu")


class Lora(nn.Module):
    def __init__(self, quantize, width):
        super().__init__()
        self.base = quantize(nn.Linear(width, width, bias=False).requires_grad_(False))
        self.down, self.up = nn.Linear(width, 4, bias=False), nn.Linear(4, width, bias=False)

    def forward(self, x):
        return torch.tanh(self.base(x) + self.up(self.down(x)))


def qlora(quantize, layers=3, width=WIDTH, loss=regression):
    torch.manual_seed(0)
    model = nn.Sequential(*(Lora(quantize, width) for _ in range(layers)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    def step(*batch):
        optimizer.zero_grad()
        (value := loss(model, *batch)).backward()
        optimizer.step()
        return value

    return model, step


def state_of(model):
    return {name: part for key, tensor in model.state_dict().items() for name, part in parts_of(tensor, key).items()}


def outcome(model, step, batches=BATCHES):
    return on_host([[step(*batch) for batch in batches], dict(state_of(model))])


def assert_as_eager(quantize, loss=regression, **settings):
    model, step = qlora(quantize, loss=loss)
    step = compiled(step, **settings)
    assert_same(outcome(model, step), outcome(*qlora(quantize, loss=loss)))
    return model, step


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_nf4_is_placed_and_pipelines_with_no_join(placement):
    model, step = assert_as_eager(in_nf4, **PLACEMENTS[placement], microbatches=2)
    assert compiled_plan_of(step).joins == []
    if placement == "pipeline":
        weight = model[2].base.weight
        assert {str(each.device) for each in (weight, *parts_of(weight).values())} == {B}


@pytest.mark.parametrize("quantize", [in_int8, in_bitsandbytes])
def test_other_formats_pipeline_with_no_join(quantize):
    devices = ["cpu:0", "cpu:1"] if quantize is in_bitsandbytes else [A, B]
    _, step = assert_as_eager(quantize, devices=devices, placement={"*": devices[1], "0": devices[0]}, microbatches=2)
    assert compiled_plan_of(step).joins == []


def test_between_steps_the_model_runs_saves_loads_and_is_checked():
    def loss(model, x, y):
        return F.mse_loss(checkpoint(model, x, use_reentrant=False), y)

    model, step = assert_as_eager(in_nf4, loss, **PLACEMENTS["pipeline"], microbatches=2)
    x, twin, before = BATCHES[0][0], qlora(in_nf4)[0], on_host(dict(state_of(model)))
    expected = on_host(model(x))
    fxplace.check(step, BATCHES[0], device="cpu")
    assert_same(on_host(dict(state_of(model))), before)
    step.gather()
    torch.save(model.state_dict(), file := io.BytesIO())
    assert file.tell() < 3 * WIDTH**2 * 4 / 4
    twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert_same(on_host(twin(x)), expected)


@pytest.mark.simulated
@pytest.mark.parametrize(("mebibytes", "devices"), [(3, [A]), (1.5, [A, "cpu"])], ids=["resident", "fetched"])
def test_weights_count_and_travel_at_their_packed_size(mebibytes, devices):
    """Unpacked, they take 6 MiB."""
    budget, batches = int(mebibytes * 2**20), random_batches((8, 256), (8, 256), count=2)
    model, step = qlora(in_nf4, 24, 256)
    rules = {"*:forward": A, "*:backward": A}
    step = compiled(step, devices=devices, placement=rules, memory={A: budget}, microbatches=2)
    assert_same(outcome(model, step, batches), outcome(*qlora(in_nf4, 24, 256), batches))
    assert strict.peak(A) <= budget
    assert compiled_plan_of(step).strategy.weights.are_on_host == ("cpu" in devices)


def test_a_wrapper_that_is_trained_is_refused():
    from torchao.prototype.quantized_training import Int8QuantizedTrainingLinearWeight

    linear = nn.Linear(8, 8)
    linear.weight = nn.Parameter(Int8QuantizedTrainingLinearWeight.from_float(linear.weight))
    with pytest.raises(fxplace.CaptureError, match=r"test_quantized\.py:\d+: a Int8\w+ needs a gradient"):
        compiled(lambda x: linear(x).sum().backward())(torch.ones(2, 8))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fxplace")
def test_training_in_float8_equals_eager():
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    def in_float8(linear):
        return convert_to_float8_training(linear.requires_grad_(), config=Float8LinearConfig(emulate=True))

    assert_as_eager(in_float8, devices=["cpu:0", "cpu:1"], placement={"*": "cpu:1", "0": "cpu:0"}, microbatches=2)


@pytest.mark.slow
@on_ranks(2)
def test_ranks_shard_nf4_and_each_reads_all_of_it():
    devices = ["rank:0/cpu", "rank:1/cpu"]
    model, _ = assert_as_eager(in_nf4, devices=devices, placement={"*": devices[1], "0": devices[0]}, microbatches=2)
    eager, step = qlora(in_nf4)
    expected = outcome(eager, step)[str(1)]
    assert (type(model[0].base.weight.quantized_data).__name__ == "Shell") == (dist.get_rank() == 1)
    torch.save(model.state_dict(), file := io.BytesIO())
    (loaded := qlora(in_nf4)[0]).load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    for each in (loaded, copy.deepcopy(model)):
        assert_same(on_host(dict(state_of(each))), expected)
    with torch.no_grad():
        assert_same(model(BATCHES[0][0]), eager(BATCHES[0][0]))
    dist.barrier()
