"""Each pass on a tiny graph: what it finds, and what it leaves."""

from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from fxplace.core import ir
from fxplace.driver.pass_list import PASSES
from fxplace.passes.ragged_sizes import keep_sizes_apart
from fxplace.passes.support.verifier import VerificationError, verify
from fxplace.planning.costs import KINDS
from tests.support.experts import SortedExperts
from tests.support.forcing import sharing_short_rows, strategies_with
from tests.support.harness import A, B, compiled

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
HALVES = {"*": B, "0-1": A}


def two_layers():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.Tanh(), nn.Linear(8, 2, bias=False))


def around(name, model=None, loss=torch.mean, shape=(6, 4), **settings):
    """The graph before and after a pass."""
    model = model or two_layers()

    def step(x):
        (value := loss(model(x))).backward()
        return value

    plan = compiled(step, **{"placement": HALVES, "microbatches": 2} | settings).plan(torch.ones(shape))
    names, graphs = zip(*plan._compiled_plan.replay_passes(), strict=True)
    return graphs[names.index(name) - 1], graphs[names.index(name)]


def named(graph, name):
    return [node for node in ir.values(graph) if ir.op_name(node) == name]


def by_module(graph, key, phase="forward"):
    return {node.meta["module"]: node.meta[key] for node in named(graph, "mm") if node.meta["phase"] == phase}


def test_every_pass_has_a_test():
    assert {f"test_{each.__name__}" for each in PASSES} <= set(globals())


def test_simplify():
    before, after = around("simplify")
    assert named(before, "ones_like")
    assert not named(after, "ones_like")
    assert [node.all_input_nodes for node in named(after, "full")] == [[]]
    assert len(named(after, "t")) < len(named(before, "t"))


def test_pin_nodes():
    _, after = around("pin_nodes", placement=HALVES | {"0:weight_grad": B})
    assert by_module(after, "pin") == {"0": (A,), "2": (B,)}
    assert by_module(after, "pin", "weight_grad") == {"0": (B,), "2": (B,)}


def test_part_backward_ops():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Conv1d(2, 2, 1))
    before, after = (
        [node.meta["phase"] for node in named(graph, "convolution_backward") if node.meta["module"] == "1"]
        for graph in around("part_backward_ops", model, shape=(6, 2, 3))
    )
    assert (len(before), sorted(after)) == (1, ["input_grad", "weight_grad"])


def test_find_layers():
    _, after = around("find_layers", placement=None)
    layers = by_module(after, "layer")
    assert layers["0"] == named(after, "tanh")[0].meta["layer"] != layers["2"]
    assert by_module(after, "layer", "weight_grad") == layers


def test_expose_sums():
    before, after = around("expose_sums", loss=lambda output: F.mse_loss(output, output.detach() + 1))
    assert not named(before, "sum")
    assert named(after, "sum")
    assert all(ir.arguments(node)["reduction"] != 1 for node in named(after, "mse_loss")), "1 stands for the mean"


def test_straighten_experts():
    model = nn.Sequential(nn.Linear(4, 4), SortedExperts(4, chunk=4, unsort="inverse"))
    before, after = around("straighten_experts", model, placement=None, devices=[A])
    assert len(named(before, "cat")) == 3
    assert (len(named(after, "cat")), len(named(after, "index_copy"))) == (0, 1)


def test_split_heads():
    class Attention(nn.Linear):
        def forward(self, x):
            heads = super().forward(x).unflatten(2, (3, 8)).transpose(1, 2)
            return F.scaled_dot_product_attention(heads, heads, heads)

    with sharing_short_rows():
        before, after = around(
            "split_heads", Attention(4, 24), shape=(1, 6, 4), placement={"*": [A, B]}, microbatches="auto"
        )
    assert not any("part" in node.meta for node in before.nodes)
    heads = [(node.meta["part"], node.meta["val"][0].shape[1]) for node in after.nodes if "part" in node.meta]
    assert heads == [(0, 2), (1, 1)] * 2, "forward, then backward"


def test_split_batch():
    _, after = around("split_batch")
    assert {each.dim for each in by_module(after, "layout").values()} == {0}
    assert set(by_module(after, "layout", "weight_grad").values()) == {ir.PARTIAL}
    assert not after.find_nodes(op="call_function", target=ir.join)
    _, coupled = around("split_batch", loss=lambda output: output.cumsum(0).sum(), microbatches=3)
    assert coupled.find_nodes(op="call_function", target=ir.join)


def test_cost_nodes():
    first = named(around("cost_nodes")[1], "mm")[0]
    assert ir.nbytes(first) == 2 * ir.local_bytes(first, 0.5) == 6 * 8 * 4
    assert first.meta["work"][:, KINDS.index("matmul")].sum() == 2 * 6 * 4 * 8


def test_place_nodes():
    _, after = around("place_nodes", placement={"*": [A, B], "0": A})
    assert by_module(after, "device") == {"0": A, "2": (A, B)}


def test_fit_memory():
    model = nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(4, 4), nn.Tanh())))
    before, after = around("fit_memory", model, placement=None, devices=[A], recompute=True, offload=False)
    again = [node for node in named(after, "tanh") if node.meta.get("is_recomputed")]
    assert len(named(after, "tanh")) - len(named(before, "tanh")) == len(again) > 0


def test_keep_sizes_apart():
    _, graph = around("split_batch", loss=lambda y: (y * torch.arange(6.0)[:, None].cumsum(0)).sum())
    (positions,), length = named(graph, "arange"), ShapeEnv().create_unbacked_symint()
    positions.args = (length,)
    with mock.patch("fxplace.passes.ragged_sizes.varies", lambda size: size is length):
        script = SimpleNamespace(ragged=frozenset(length.node.expr.free_symbols))
        keep_sizes_apart(graph, SimpleNamespace(script=script, batch_size=6))
    assert positions.meta["layout"] is named(graph, "cumsum")[0].meta["layout"] is ir.OPAQUE


def test_fetch_weights():
    settings = {"devices": [A, "cpu"], "placement": {"*": A, "*:update": "cpu"}, "memory": {A: 400_000}}
    model = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(12)))
    _, after = around("fetch_weights", model, shape=(2, 128), microbatches=1, **settings)
    fetches = Counter(ir.operand(node).meta["module"] for node in named(after, "refetch"))
    assert (fetches["5"], fetches["11"]) == (2, 1), "backward starts with the last layer, which keeps its copy"


def widening():
    return nn.Sequential(nn.Linear(4, 32, bias=False), nn.Tanh(), nn.Linear(32, 4, bias=False), nn.Tanh())


def test_prepare_tiles():
    with strategies_with(tile_bytes=200):
        before, after = around("prepare_tiles", widening(), placement=None, devices=[A], microbatches=1)
        _, fused = around("prepare_tiles", widening()[:2], placement=None, devices=[A], microbatches=1)
    assert (len(named(before, "tanh")), len(named(after, "tanh"))) == (2, 3), "the wide one is computed again"
    assert [node.meta.get("is_fused") for node in named(fused, "tanh")] == [True]


def test_tile_stretches():
    with strategies_with(tile_bytes=256):
        _, after = around("tile_stretches", widening()[:2], placement=None, devices=[A], microbatches=1)
    (loop,) = {node.meta["loop"] for name in ("mm", "tanh", "tanh_backward") for node in named(after, name)}
    assert (loop.tiles, ir.nbytes(named(after, "tanh")[0])) == (3, 2 * 32 * 4)
    assert len(named(after, "sum_tiles")) == 2, "the loss and the weight's gradient"


def test_localize():
    before, after = around("localize")
    assert not all("device" in node.meta for node in ir.values(before))
    assert all(user.meta["device"] == view.meta["device"] for view in named(after, "t") for user in view.users)


def test_insert_transfers():
    copies = around("insert_transfers")[1].find_nodes(op="call_function", target=ir.transfer)
    between = [
        (ir.operand(node).meta["device"], node.meta["device"]) for node in copies if ir.nbytes(node) == 6 * 8 * 4
    ]
    assert between == [(A, B), (B, A)], "the activation goes over once, though two ops read it, and its gradient back"


def test_group_tasks():
    _, after = around("group_tasks")
    tasks = by_module(after, "task")
    assert tasks["0"] == named(after, "tanh")[0].meta["task"] != tasks["2"]
    assert tasks["0"] != by_module(after, "task", "weight_grad")["0"]


def test_the_verifier_refuses_a_key_that_is_not_declared():
    graph, _ = around("simplify")
    named(graph, "mm")[0].meta["cache"] = 1
    with pytest.raises(VerificationError, match="cache"):
        verify(graph, after="capture", done=())
