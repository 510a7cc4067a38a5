"""What the cost model and the planner know of GPUs, MPS and NCCL."""

import functools
import itertools

import pytest
import torch

import fxplace
from fxplace import CostModel
from fxplace.calibration import probes
from fxplace.calibration.rates import solve_rates
from fxplace.core import ir
from fxplace.planning.memory.headroom import budget_for, usable
from tests.support.harness import COSTS, compiled, mlp, regression, training

LAUNCH = 6e-6
H100 = {"bytes": 3e12, "matmul_bytes": 3e12, "matmul": 50e12, "half_matmul": 750e12, "convolution": 300e12}
RANKS = [f"rank:{rank}/cuda:{rank}" for rank in range(8)]


def test_a_gpus_launches_do_not_skew_its_measured_rates(monkeypatch):
    """On a GPU the kinds of work overlap: a kernel takes as long as the slowest of them, or as its launch."""
    monkeypatch.setattr(probes, "long_enough", lambda _, make, sizes: make(sizes[-1]))
    made = probes.DeviceProbes(torch.device("meta"), 1).by_kind()
    amounts = {kind: made[kind].amounts for kind in H100}
    seconds = {kind: max(LAUNCH, *(work[each] / H100[each] for each in work)) for kind, work in amounts.items()}
    for kind, rate in solve_rates(seconds, amounts).items():
        assert 0.99 < rate / H100[kind] < 1.25, kind
    assert not {"cached_bytes", "attention_rows"} & made.keys()


def step_time(preset, dtype):
    with torch.device("meta"):
        world, x = training(mlp(4096, 4096, 4096).to(dtype), regression), torch.empty(16384, 4096, dtype=dtype)
    costs = CostModel.from_json(CostModel.preset(preset).to_json(), "the test")
    return compiled(world.step, devices=["cuda:0"], cost_model=costs).plan(x, x).step_time


def test_a_preset_knows_whether_matmuls_may_use_tf32(request):
    exact = {name: step_time(name, torch.float32) for name in ("h100-nvlink", "v100-nvlink")}
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    assert step_time("h100-nvlink", torch.float32) < exact["h100-nvlink"] / 4
    assert step_time("v100-nvlink", torch.float32) == exact["v100-nvlink"]


@pytest.mark.parametrize(("preset", "has_bfloat16"), [("a100-pcie", True), ("t4-pcie", False)])
def test_a_gpu_before_ampere_has_no_tensor_cores_for_bf16(preset, has_bfloat16):
    slowdown = step_time(preset, torch.bfloat16) / step_time(preset, torch.float16)
    assert slowdown == 1 if has_bfloat16 else slowdown > 4


def test_a_damaged_flag_in_a_cost_model_is_named():
    with pytest.raises(fxplace.FxplaceError, match='"bfloat16" is'):
        CostModel.from_json(COSTS.to_json() | {"bfloat16": "no"}, "the test")


def test_a_collectives_latency_grows_with_its_ring():
    latencies = [COSTS.ring(RANKS[:size]).link.latency for size in (2, 4, 6, 8)]
    assert latencies[0] == COSTS.link(*RANKS[:2]).latency
    assert latencies[3] - latencies[2] == pytest.approx(latencies[1] - latencies[0]) != 0


def pipeline_plan(**settings):
    with torch.device("meta"):
        world, x = training(mlp(*[4096] * 9), regression, clip=1.0), torch.empty(64, 4096)
    placement = {"*": RANKS[-1]} | {f"{2 * rank}-{2 * rank + 1}": name for rank, name in enumerate(RANKS[:-1])}
    return compiled(world.step, devices=RANKS, placement=placement, microbatches=8, **settings).plan(x, x)


def test_a_pipeline_has_communicators_only_between_neighbours_and_its_budget_counts_them():
    plan = pipeline_plan()
    assert plan._compiled_plan.nccl_groups == set(itertools.pairwise(RANKS))
    peak = max(plan.peak_memory[name] for name in RANKS)
    with pytest.raises(fxplace.MemoryBudgetError, match="A budget of memory=") as refusal:
        pipeline_plan(memory=dict.fromkeys(RANKS, budget_for(RANKS[1], peak)))
    enough = int(str(refusal.value).partition("memory=")[2].split()[0])
    pipeline_plan(memory=dict.fromkeys(RANKS, enough))


@pytest.mark.parametrize("nbytes", [10**3, 10**6, 10**9, 10**11])
@pytest.mark.parametrize("communicators", [0, 1, 3])
def test_a_suggested_budget_is_enough_and_no_more(nbytes, communicators):
    budget = budget_for("cuda:0", nbytes, communicators)
    assert nbytes <= usable("cuda:0", budget, communicators) <= 1.01 * nbytes


def test_a_float_that_changes_needs_no_float64_on_mps():
    step = compiled(lambda x, factor: x * factor, devices=["mps"])
    plans = [step.plan(torch.ones(4), factor) for factor in (0.5, 0.25)]
    nodes = list(ir.values(plans[-1].graph_module.graph))
    assert {each.dtype for node in nodes for each in ir.tensors_of(node)} == {torch.float32}
    assert any(node.meta["device"].startswith("mps") and ir.op_name(node) == "mul" for node in nodes)
