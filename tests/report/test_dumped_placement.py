"""A dump's `placement.toml` gives the same devices when it is read back."""

import tomllib
from collections import Counter

import pytest
import torch
from torch import nn

import fxplace
from fxplace.report.outline import kernels
from tests.support.harness import compiled, mlp, regression
from tests.support.sample_plans import GPUS, HOSTILE_NAMES, deep_plan, hostile_plan, plan_of

A, B, C, D = GPUS


def placed(plan):
    compiled_plan = plan._compiled_plan
    ops = Counter(
        (node.meta["module"], node.meta["phase"], str(node.target), node.meta["device"])
        for node in kernels(compiled_plan.graph)
    )
    return ops, {compiled_plan.script.slots[index].name: home for index, home in compiled_plan.homes.items()}


def rules_in(folder):
    entries = tomllib.loads((folder / "placement.toml").read_text(encoding="utf-8"))["placement"]
    return [(entry["select"], entry["device"]) for entry in entries]


def round_trip(folder, build, *shapes, **settings):
    settings = {"devices": GPUS, **settings}
    first = plan_of(build(), *shapes, **settings)
    first.dump(folder)
    settings |= {"placement": folder / "placement.toml", "microbatches": first.microbatches}
    second = plan_of(build(), *shapes, **settings | {"schedule": first._compiled_plan.strategy.schedule})
    (ops, homes), (ops_again, homes_again) = placed(first), placed(second)
    assert (ops - ops_again, ops_again - ops) == ({}, {})
    # A rule also gives a home to a buffer that the step never reads.
    assert homes.items() <= homes_again.items()
    return first


def normed():
    return nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4))


@pytest.mark.parametrize("clip", [None, 1.0])
@pytest.mark.parametrize(
    "placement",
    [
        {"0-1": A, "2-4": B},
        {"3": C},
        {"*": [A, B, C]},
        {"0-2": [A, B], "3-4": [C, D]},
        {"*:forward": A, "*:backward": B},
        {"*:forward": A, "*:backward": [B, C], "4:weight_grad": D},
        {"*": A, "1:weight_grad": B},
        {"*": A, "*:update": B, "3:update": C},
    ],
    ids=str,
)
def test_rules_come_back(tmp_path, placement, clip):
    round_trip(tmp_path, normed, placement=placement, microbatches=4, clip=clip)
    assert len(rules_in(tmp_path)) <= 8


@pytest.mark.parametrize(("rows", "memory"), [(2**15, None), (256, "500MiB")], ids=["compute-bound", "budgeted"])
def test_the_planners_choice_comes_back(tmp_path, rows, memory):
    def build():
        with torch.device("meta"):
            return mlp(16, *[4096] * 5, 4)

    plan = round_trip(tmp_path, build, (rows, 16), (rows, 4), memory=memory)
    assert len(plan._compiled_plan.busy_devices) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        {"memory": "1600MiB", "clip": 1.0},
        {"placement": {"transformer.h.0-1": A, "transformer.h.2-3": B, "lm_head": C}, "microbatches": 2},
        {"placement": {"*": [A, B], "transformer.h.*.mlp": C, "lm_head:weight_grad": D}, "microbatches": 2},
    ],
    ids=["planner", "stages", "parted"],
)
def test_gpt2_comes_back_with_its_tied_embedding(tmp_path, settings):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=4, n_embd=2048, n_head=8, vocab_size=512, use_cache=False)

    def build():
        with torch.device("meta"):
            return transformers.GPT2LMHeadModel(config)

    def loss(model, tokens):
        return model(input_ids=tokens, labels=tokens).loss

    plan = round_trip(tmp_path, build, (512, (8, 64)), loss=loss, **settings)
    assert len(plan._compiled_plan.busy_devices) > 1
    assert len(rules_in(tmp_path)) < 30


@pytest.mark.slow
def test_stages_become_ranges(tmp_path):
    deep_plan().dump(tmp_path)
    assert rules_in(tmp_path) == [("*", D), ("0-31", A), ("32-63", B), ("64-95", C)]


@pytest.mark.slow
def test_a_repeated_pattern_becomes_a_wildcard(tmp_path):
    def build():
        blocks = nn.Sequential(*(mlp(16, 16, 16) for _ in range(6)))
        return nn.Sequential(blocks, nn.Linear(16, 4))

    round_trip(tmp_path, build, placement={"*": A} | {f"0.{block}.2": B for block in range(6)}, microbatches=2)
    assert rules_in(tmp_path) == [("*", A), ("0.*.2", B)]


def test_fxplace_on_keeps_its_ops_and_is_mentioned(tmp_path):
    def loss(model, x, y):
        hidden = model[:3](x)
        with fxplace.on(C):
            hidden = model[3](hidden).sin()
        return regression(model[4], hidden, y)

    round_trip(tmp_path, normed, loss=loss, placement={"*": A, "0:backward": B}, microbatches=2)
    assert "`fxplace.on`" in (tmp_path / "placement.toml").read_text()


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.activation = nn.Linear(16, 16), nn.Linear(16, 4), nn.Tanh()

    def forward(self, x):
        return self.activation(self.second(self.activation(self.first(x))))


def test_a_module_that_runs_on_two_devices_gets_no_rule(tmp_path):
    round_trip(tmp_path, Reusing, placement={"first": A, "second": B}, microbatches=2)
    assert rules_in(tmp_path) == [("first", A), ("second", B)]
    assert "some ops of activation" in (tmp_path / "placement.toml").read_text()


def test_no_range_covers_a_shared_module_by_its_other_name(tmp_path):
    def build():
        activation = nn.Tanh()
        with torch.device("meta"):
            layers = [nn.Linear(16, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 4096), nn.Linear(4096, 4)]
        return nn.Sequential(layers[0], activation, layers[1], activation, layers[2], activation, layers[3])

    plan = round_trip(tmp_path, build, (256, 16), (256, 4), memory="400MiB")
    assert len({node.meta["device"] for node in kernels(plan._compiled_plan.graph) if node.meta["module"] == "1"}) > 1


def test_a_tied_weight_and_its_neighbour_keep_their_homes(tmp_path):
    def build():
        model = mlp(16, 16, 16, 4)
        model[2].weight = model[0].weight
        return model

    round_trip(tmp_path, build, placement={"2-4": B, "0": A}, microbatches=2)


def test_hostile_names_are_read_back_as_they_are(tmp_path):
    hostile_plan().dump(tmp_path)
    rules = compiled(lambda: None, devices=GPUS, placement=tmp_path / "placement.toml")._dispatcher.options.rules
    winners = [[rule for rule in rules if rule.covers(name, "forward")][-1] for name in HOSTILE_NAMES]
    assert [rule.devices for rule in winners] == [(device,) for device in GPUS]


def test_a_name_that_no_selector_can_spell_is_reached_from_above(tmp_path):
    model = nn.Sequential()
    for name, layer in {"a:b": nn.Linear(16, 16), "c": nn.Linear(16, 4)}.items():
        model.add_module(name, layer)
    plan_of(model, placement={"*": A, "c": B}).dump(tmp_path)
    assert rules_in(tmp_path) == [("*", A), ("c", B)]
