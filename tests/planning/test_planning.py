"""The cost model, and the planner's choices under it."""

import dataclasses
import json
import math
from collections import Counter
from pathlib import Path

import pytest
import torch

import fxplace
from fxplace import CostModel
from fxplace.calibration import machine
from fxplace.calibration.rates import solve_rates
from fxplace.core.machine import disk_cache
from fxplace.planning.costs import KINDS
from tests.support.harness import A, B, compiled, costs_with, mlp, regression, training

GPUS = [f"cuda:{index}" for index in range(4)]


def plan_for(widths, rows, **settings):
    with torch.device("meta"):
        world = training(mlp(*widths), regression, torch.optim.AdamW)
        batch = torch.empty(rows, widths[0]), torch.empty(rows, widths[-1])
    return compiled(world.step, **{"devices": GPUS, **settings}).plan(*batch)


def work_by_device(plan):
    seconds, tasks = dict.fromkeys(plan._compiled_plan.options.devices, 0.0), plan._compiled_plan.tasks
    for span in plan._compiled_plan.simulation.spans:
        if span.instance and span.instance.kind == "compute" and span.resource in seconds:
            flops = tasks.tasks[span.instance.task].work[:, KINDS.index("matmul")].sum()
            seconds[span.resource] += flops * tasks.share(span.instance.microbatch)
    return {device: amount / sum(seconds.values()) for device, amount in seconds.items()}


@pytest.mark.slow
def test_a_second_worker_does_not_slow_a_tiny_step():
    """Without an optimizer, setting tiny weight gradients aside looks quick until its hand-overs are priced."""
    costs, model = CostModel.from_json(costs_with(ops=1e5, calls=1e5), "the test"), mlp(*[8] * 33)

    def step_time(devices):
        step = compiled(lambda x: model(x).sum().backward(), devices=devices, cost_model=costs)
        return step.plan(torch.ones(4, 8)).step_time

    assert step_time(["cpu:0", "cpu:1"]) <= step_time(["cpu:0"])


def test_a_small_model_with_a_large_batch_is_replicated():
    plan, alone = plan_for([512] * 5, 2**18), plan_for([512] * 5, 2**18, devices=GPUS[:1])
    assert tuple(GPUS) in {node.meta.get("device") for node in plan.graph_module.graph.nodes}
    assert plan.step_time < alone.step_time / 3.5


def test_a_model_that_fits_no_device_is_pipelined():
    plan = plan_for([8192] * 9, 2**14, memory="4GiB")
    assert plan.microbatches > 4
    assert max(plan.peak_memory[name] for name in GPUS) <= 4 * 2**30
    assert all(0.2 < share < 0.3 for share in work_by_device(plan).values())


def test_fewer_devices_are_used_when_more_would_be_slower():
    links = {name: dataclasses.replace(link, latency=0.01) for name, link in CostModel.preset("t4-pcie").links.items()}
    plan = plan_for([256] * 5, 64, cost_model=CostModel("slow", CostModel.preset("t4-pcie").devices, links))
    assert (plan._compiled_plan.busy_devices, plan.microbatches) == (GPUS[:1], 1)


@pytest.mark.slow
def test_a_faster_device_gets_more_work():
    preset = CostModel.preset("a100-nvlink")
    slow = preset.devices["accelerator"]
    fast = dataclasses.replace(slow, matmul=3 * slow.matmul)
    costs = CostModel("mixed", {**preset.devices, "cuda:1": fast}, preset.links)
    assert work_by_device(plan_for([4096] * 13, 2**15, devices=GPUS[:2], cost_model=costs))["cuda:1"] > 0.65


def test_backward_is_parted_from_forward_when_one_layer_is_all_the_work():
    plan = plan_for([64, 4096, 4096], 2**15, devices=GPUS[:2], microbatches=1)
    places = {
        node.meta["phase"]: node.meta["device"]
        for node in plan.graph_module.graph.nodes
        if "mm" in str(node.target) and node.meta["module"] == "2"
    }
    assert places["input_grad"] != places["weight_grad"]


def test_planning_is_deterministic():
    first, second = (plan_for([1024] * 7, 4096) for _ in range(2))
    assert (first.transfers, first.step_time) == (second.transfers, second.step_time)


@pytest.mark.slow
@pytest.mark.simulated
def test_measurements_are_cached_and_a_damaged_cache_is_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FXPLACE_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "_is_machine_busy", lambda: False)
    state, measured, rates = torch.get_rng_state(), [], machine._rates
    monkeypatch.setattr(machine, "_rates", lambda device, *rest: measured.append(device.type) or rates(device, *rest))
    first = CostModel.measure([A, B])
    assert CostModel.measure([A, B]) == first
    assert measured == ["cpu", "sim"]
    for number, path in enumerate(tmp_path.iterdir()):
        path.write_text(["{", "[]", '{"latency": -1, "bandwidth": 1}'][number % 3])
    assert CostModel.measure([A, B]).link(A, B).bandwidth > 0
    assert measured == ["cpu", "sim"] * 2
    assert torch.get_rng_state().equal(state)


def test_what_a_busy_machine_measures_serves_until_it_is_quiet(empty_cache, monkeypatch):
    def in_a_new_process(is_busy, *measured):
        monkeypatch.setattr(disk_cache, "_in_memory", {})
        monkeypatch.setattr(disk_cache, "_is_machine_busy", lambda: is_busy)
        return [disk_cache.remembered("speed", lambda value=value: value, float) for value in measured]

    assert in_a_new_process(True, 1, 2) + in_a_new_process(True, 3) == [1, 1, 1]
    assert in_a_new_process(False, 4) + in_a_new_process(True, 5) == [4, 4]


def test_save_and_load(tmp_path):
    preset = CostModel.preset(" A100-PCIe")
    preset.save(path := tmp_path / "costs.json")
    assert CostModel.load(path) == preset
    assert isinstance(CostModel.load(str(path)), CostModel)


def test_a_cost_model_of_version_1_opens_whole():
    path = Path(__file__).parent / "data" / "cost-model-1.json"
    assert json.loads(path.read_text())["version"] == 1
    saved, loaded = json.loads(path.read_text()), CostModel.load(path).to_json()
    assert (loaded["name"], loaded["domain"], loaded["links"]) == (saved["name"], saved["domain"], saved["links"])
    for kind, rates in saved["devices"].items():
        assert loaded["devices"][kind].items() >= rates.items()


def test_each_probe_is_relieved_of_the_other_work_that_it_does():
    amounts = {"ops": {"ops": 100}, "bytes": {"bytes": 1e6, "ops": 10}, "matmul": {"matmul": 1e8, "bytes": 1e5}}
    rates = {"ops": 2e5, "bytes": 1e9, "matmul": 5e10}
    seconds = {kind: sum(amount / rates[each] for each, amount in done.items()) for kind, done in amounts.items()}
    assert solve_rates(seconds, amounts) == pytest.approx(rates)
    # Noise can make a probe quicker than its other work alone.
    assert 1e9 < solve_rates(seconds | {"bytes": 1e-6}, amounts)["bytes"] < math.inf


@pytest.mark.slow
def test_replicas_share_the_optimizer_state_unless_a_rule_lists_them():
    chosen, listed = (plan_for([512] * 9, 2**18, placement=placement) for placement in (None, {"*": GPUS}))
    assert Counter(chosen._compiled_plan.homes.values()) == dict.fromkeys(GPUS, 4)
    assert set(listed._compiled_plan.homes.values()) == {GPUS[0]}


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda document: document.update(version=3), "version is 3"),
        (lambda document: document.pop("links"), '"links" must be a table'),
        (lambda document: document["links"]["peer"].update(bandwith=1), 'Did you mean "bandwidth"'),
        (lambda document: document["devices"]["cpu"].update(matmul="fast"), 'devices "cpu": "matmul" is \'fast\''),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, words):
    damage(document := CostModel.preset("t4-pcie").to_json())
    (path := tmp_path / "costs.json").write_text(json.dumps(document))
    with pytest.raises(fxplace.FxplaceError, match=r"costs\.json") as raised:
        CostModel.load(path)
    assert words in str(raised.value)


def test_an_unknown_preset_offers_the_nearest():
    with pytest.raises(fxplace.FxplaceError, match='Did you mean "h100-nvlink"'):
        CostModel.preset("h100-nvlnk")


def test_the_workers_of_one_process_share_an_interpreter():
    def step_time(devices):
        costs = CostModel.preset("h100-nvlink")
        world = training(mlp(4, 4), regression)
        step = fxplace.compile(
            world.step, devices=devices, placement={"*": devices}, microbatches=256, cost_model=costs
        )
        return step.plan(*torch.randn(2, 256, 4)).step_time

    assert step_time([f"cuda:{index}" for index in range(8)]) > 2 * step_time(
        [f"rank:{rank}/cuda:0" for rank in range(8)]
    )


def test_a_preset_prices_convolutions_with_tf32_where_the_gpu_has_it():
    new, old = (CostModel.preset(name).rates("cuda:0") for name in ("a100-pcie", "v100-nvlink"))
    assert new.convolution > 4 * new.matmul
    assert old.convolution == old.matmul


SERVERS = [f"rank:{rank}/cuda:{rank % 8}" for rank in range(32)]


def test_copies_share_a_devices_port_and_a_servers_card():
    one_card, eight_cards = CostModel.preset("a100-pcie"), CostModel.preset("a100-nvlink")

    def contend(costs, one, other):
        routes = [costs.route(SERVERS[source], SERVERS[target]) for source, target in (one, other)]
        return bool(set(routes[0].ports) & set(routes[1].ports))

    assert contend(eight_cards, (0, 1), (0, 2))
    assert not contend(eight_cards, (0, 1), (1, 0))
    assert contend(one_card, (0, 8), (1, 9))
    assert not contend(eight_cards, (0, 8), (1, 9))
    assert eight_cards.route(SERVERS[0], SERVERS[7]).link == eight_cards.links["peer"]
    assert set(eight_cards.route(*SERVERS[1:3]).ports) <= set(eight_cards.ring(SERVERS[:4]).ports)


def test_inductor_is_priced_with_its_pointwise_ops_fused():
    layer = torch.nn.Linear(2**14, 2**14, device="meta").requires_grad_(False)

    def step():
        return layer.weight.sin().add(1).mul(3).relu().sum()

    def step_time(backend):
        settings = {"devices": GPUS[:1], "cost_model": CostModel.preset("h100-nvlink"), "backend": backend}
        return fxplace.compile(step, **settings).plan().step_time

    assert step_time("inductor") < step_time("aten") / 5, "one pass over memory for nine"


@pytest.mark.slow
def test_many_replicas_may_have_over_256_microbatches():
    settings = {"cost_model": CostModel.preset("h100-nvlink"), "recompute": False, "offload": False}
    plan = plan_for([1024] * 3, 2**23, devices=SERVERS, placement={"*": SERVERS}, memory="1536MiB", **settings)
    assert plan.microbatches > 256
