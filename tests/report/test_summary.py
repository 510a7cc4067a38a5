"""`str(plan)`."""

import dataclasses
import re

import pytest
import torch

import fxplace
from fxplace.config.devices import is_present
from fxplace.config.units import format_bytes, format_seconds
from tests.support.harness import COSTS, compiled, mlp, random_batches
from tests.support.sample_plans import GPUS, hostile_plan, joined_plan, pipeline_plan, plan_of

A, B, C, D = GPUS


def line_of(plan, device):
    (line,) = (line for line in str(plan).splitlines() if line.startswith(f"{device} ") and "%" in line)
    return line


def wide(*widths):
    with torch.device("meta"):
        return mlp(16, *widths, 4)


def test_it_gives_the_plans_own_figures():
    plan = pipeline_plan(schedule="gpipe", memory="1MiB")
    headline = str(plan).splitlines()[0]
    moved = format_bytes(sum(transfer.nbytes for transfer in plan.transfers))
    for figure in (format_seconds(plan.step_time), "4 micro-batches", "gpipe", f"{moved} transferred"):
        assert figure in headline
    for device, modules in ((A, "0-1"), (B, "2-4")):
        peak = format_bytes(plan.peak_memory[device])
        assert re.fullmatch(
            rf"{device} +\d+% +{peak} of 1.0 MiB  forward\+backward\+update: {modules}", line_of(plan, device)
        )
    assert "of the work is split into micro-batches, with no joins" in str(plan)
    assert ("approximate" in str(plan)) == (not is_present(A))


def test_parted_phases_replicas_and_idle_devices():
    placement = {"*": A, "*:backward": [B, C]}
    plan = pipeline_plan(devices=GPUS, placement=placement)
    assert line_of(plan, A).endswith("forward+update: the whole step")
    assert line_of(plan, C).endswith("backward: the whole step (1 of 2 replicas)")
    assert line_of(plan, D).endswith("nothing")


def test_a_join_is_named_with_its_module_and_line():
    text = str(joined_plan())
    assert re.search(r"join: \w*batch_norm\w* in module 1 at \S+harness\.py:\d+ \(.*drains the pipeline\)", text)
    assert re.search(r"\b\d\d% of the work is split", text)


def test_it_gives_the_weights_precision():
    model = torch.nn.Sequential(torch.nn.Linear(16, 16, bias=False), torch.nn.Linear(16, 4, bias=False).bfloat16())
    plan = plan_of(model, loss=lambda model, x, _: model[1](model[0](x).bfloat16()).sum())
    assert "Weights: 1.0 KiB in float32, 128 B in bfloat16." in str(plan)


def test_the_advice_at_a_join_suits_its_op():
    settings = {"placement": {"*": A, "4-6": B}, "microbatches": 2}
    plan = plan_of(
        wide(4096, 4096, 4096),
        (2**14, 16),
        (2**14, 4),
        loss=lambda model, x, _: model(x).sort(0)[0].square().sum(),
        **settings,
    )
    assert "drains at `sort`" in str(plan)
    assert "GroupNorm" not in str(plan)


def test_one_host_worker_with_all_the_cores():
    host = COSTS.rates("cpu")
    workers = dict.fromkeys(["cpu:0", "cpu:1"], dataclasses.replace(host, matmul=host.matmul / 2))
    costs = fxplace.CostModel("two workers", {"cpu": host, **workers}, COSTS.links)
    plan = plan_of(mlp(16, 256, 256, 4), devices=list(workers), cost_model=costs)
    assert "cpu:0 has all the cores" in str(plan)
    assert "approximate" not in str(plan)
    assert "is split" not in str(plan)


def test_an_evaluation_step_has_no_update():
    model = mlp(16, 16, 4)
    step = compiled(torch.no_grad()(lambda x: model(x)), devices=[A, B], placement={"0-1": A, "2": B})
    assert line_of(step.plan(*random_batches((8, 16))[0]), B).endswith("forward: 2")


def test_names_carry_no_control_codes_and_are_not_markup():
    text = str(hostile_plan())
    assert text.replace("\n", "").isprintable()
    assert r"line\nraise SystemExit\r\x1b[31m[bold]\x00" in text


@pytest.mark.parametrize(
    ("widths", "rows", "settings", "expected"),
    [
        ([1024] * 3, 2**14, {"placement": {"*": A}}, "cuda:0 does all the work under this placement"),
        ([1024] * 3, 2**14, {"devices": [A]}, "try more devices"),
        ([4096] * 3, 2**14, {"placement": {"*": A, "4-6": B}, "microbatches": 1}, "take turns"),
        ([4096] * 3, 2**14, {"placement": {"*": A, "4-6": B}, "microbatches": 2}, "try more micro-batches"),
        ([4096] * 3, 2**14, {"placement": {"*": A, "6": B}, "microbatches": 8}, "try moving modules"),
        ([4096] * 3, 2**15, {"placement": {"*": [A, B]}, "microbatches": 2}, "Compute sets the pace"),
        ([64] * 3, 2**22, {"placement": {"*": A}, "offload": True, "microbatches": 8}, "The link"),
        ([4096] * 3, 2, {"devices": [A]}, "The optimizer takes"),
    ],
)
def test_the_bottleneck(widths, rows, settings, expected):
    plan = plan_of(wide(*widths), (rows, 16), (rows, 4), **settings)
    sentence = str(plan).splitlines()[-1]
    assert expected in sentence
    assert "; try " in sentence
