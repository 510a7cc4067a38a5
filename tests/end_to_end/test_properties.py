"""Seeded property tests: random models, random placements, and each split rule against the unsplit op."""

import contextlib
import copy
import functools
import random

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.utils.checkpoint import checkpoint

from fxplace.core import ir
from fxplace.core.ir import OPAQUE, PARTIAL
from fxplace.driver import pass_list, search
from fxplace.passes.support import split_rules
from tests.support import strict, zoo
from tests.support.experts import SortedExperts
from tests.support.forcing import sharing_short_rows
from tests.support.harness import DEVICES, SCHEDULES, against_eager, compiled, random_batches, training

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:fxplace")

LAYERS = [
    lambda: nn.Linear(4, 4),
    lambda: nn.Sequential(nn.Linear(4, 8), nn.GLU()),
    lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True)),
    lambda: nn.LayerNorm(4),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.Conv1d(4, 4, 3, padding=1),
    lambda: nn.TransformerEncoderLayer(4, 2, 4, dropout=0.0),
    lambda: nn.PReLU(),
]
MIXERS = [
    lambda x, skip: x + skip,
    lambda x, skip: x.transpose(1, 2) * skip.sigmoid(),
    lambda x, skip: x.transpose(0, 1).contiguous().transpose(0, 1).softmax(1) - skip.detach(),
    lambda x, skip: torch.cat([x[:, :2], skip[:, 2:]], 1),
    lambda x, skip: x @ skip / 4,
    lambda x, skip: x - skip.mean(0),
    lambda x, skip: x.flatten(0, 1).roll(1, 1).view_as(x) * skip[:, :1],
]
HOST_WORKERS = [f"cpu:{index}" for index in range(4)]


def random_world(seed):
    chance = random.Random(seed)
    model = nn.ModuleList(chance.choice(LAYERS)() for _ in range(3))
    wiring = [(chance.randrange(3), chance.choice(MIXERS), chance.randrange(step + 1)) for step in range(4)]

    def loss(model, x, y):
        values = [x]
        for layer, mix, skip in wiring:
            values.append(mix(model[layer](values[-1]), values[skip]))
        return F.mse_loss(values[-1], y)

    return training(model.double(), loss, clip=1.0)


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize(
    ("devices", "seed"), [*((DEVICES, seed) for seed in range(24)), *((HOST_WORKERS, seed) for seed in range(6, 12))]
)
def test_random_models_with_a_random_device_for_every_node(monkeypatch, devices, seed):
    chance = random.Random(seed)

    @functools.wraps(pass_list.place_nodes)
    def place_nodes(graph, context):
        for node in ir.values(graph):
            node.meta["pin"] = tuple(chance.sample([*devices, "cpu"], chance.choice([1, 1, 1, 2, 3])))
        pass_list.place_nodes(graph, context)

    for owner, name in ((pass_list, "PASSES"), (search, "PLACING")):
        monkeypatch.setattr(
            owner, name, [place_nodes if each is pass_list.place_nodes else each for each in getattr(owner, name)]
        )
    against_eager(
        lambda: random_world(seed),
        random_batches((5, 4, 4), (5, 4, 4), count=2, dtype=torch.float64),
        devices=[*devices, "cpu"],
        placement={"*": devices[0]},
        microbatches=chance.choice([1, 2, 4]),
        schedule=chance.choice(SCHEDULES),
        offload=chance.random() < 0.3,
        recompute=chance.random() < 0.3,
    )


class Attending(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x):
        heads = self.qkv(x).unflatten(2, (6, -1)).transpose(1, 2).chunk(3, 1)
        return x + F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(4, 40))])
def test_random_wide_models_keep_to_a_random_budget_on_every_call(seed):
    """Tiles, shared rows and experts, with branches, checkpoints, offload, `gather` and sizes that change."""
    chance, width, words, length = random.Random(seed), 8, 257, 160
    blocks = [
        lambda: nn.Sequential(nn.Linear(width, 64), nn.GELU(), nn.Linear(64, width)),
        lambda: SortedExperts(width, unsort=chance.choice(["copy", "add", "inverse"])),
        lambda: nn.LayerNorm(width),
    ]
    is_shared, has_branch, is_checkpointed, gathers = (chance.random() < 0.35 for _ in range(4))
    first = [Attending(width)] * is_shared
    model = nn.Sequential(
        nn.Embedding(words, width), *first, *(chance.choice(blocks)() for _ in range(2)), nn.Linear(width, words)
    )
    trim, devices = chance.randrange(2), DEVICES[: 2 if is_shared else chance.choice([1, 2])]

    def loss(model, tokens):
        labels = tokens.masked_fill(tokens % 3 == 0, -100)
        hidden = checkpoint(model[:-1], tokens, use_reentrant=False) if is_checkpointed else model[:-1](tokens)
        value = F.cross_entropy(model[-1](hidden)[:, trim:].flatten(0, 1), labels[:, trim:].flatten())
        return 2 * value if has_branch and value > 1 else value

    def check_peaks(world, call):
        assert max(map(strict.peak, devices)) <= budget
        if gathers and call and hasattr(world.step, "gather"):
            world.step.gather()

    rows = 1 if is_shared else chance.choice([1, 2])
    budget = int(chance.uniform(1.2, 2) * length * words * 4)
    batches = [(torch.randint(words, (rows, length + more)),) for more in (0, 23)]
    settings = {"schedule": chance.choice(["auto", *SCHEDULES]), "offload": chance.choice(["auto", True, False])}
    with sharing_short_rows() if is_shared else contextlib.nullcontext():
        build = lambda: training(copy.deepcopy(model), loss, clip=0.5)  # noqa: E731
        against_eager(build, batches, check_peaks, devices=devices, memory=budget, **settings)
    assert max(map(strict.peak, devices)) <= budget


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_deleting_rules_at_random_changes_no_result(monkeypatch, seed):
    chance = random.Random(seed)
    name = ["encoder-sequence-first", "encoder-batch-first", "unet", "llama"][seed % 4]
    rule_for, deleted = split_rules.rule_for, {}

    def sometimes(node):
        return None if deleted.setdefault(ir.op_name(node), chance.random() < 0.25) else rule_for(node)

    def build():
        model, loss, _ = zoo.NEVER_JOIN[name]()
        return training(zoo.without_dropout(model), loss)

    monkeypatch.setattr(split_rules, "rule_for", sometimes)
    against_eager(
        build, [zoo.NEVER_JOIN[name]()[2]], devices=["cpu"], microbatches=4, batch_dim=int("sequence" in name)
    )
    assert any(deleted.values())


def every_op(x, weight, labels):
    """Uses each op that has a rule, and its backward, on tensors whose dimensions all have one size."""
    image, rows, volume = x, x[0, 0], x.unsqueeze(0).expand(4, -1, -1, -1, -1)
    index, vector = labels[0], weight[0, 0, 0]
    unary = [
        F.gelu,
        F.silu,
        F.mish,
        F.elu,
        F.leaky_relu,
        F.hardtanh,
        F.hardswish,
        F.hardsigmoid,
        F.softplus,
        F.relu,
        F.logsigmoid,
    ]
    along = [
        torch.softmax,
        torch.log_softmax,
        torch.cumsum,
        F.glu,
        aten._safe_softmax,
        torch.logsumexp,
        torch.sum,
        torch.amax,
    ]
    along += [
        torch.amin,
        torch.var,
        torch.std,
        torch.mean,
        lambda x, dim: x.norm(dim=dim),
        lambda x, dim: x.sort(dim)[0],
    ]
    along += [
        lambda x, dim: x.max(dim)[0] + x.min(dim)[0] + torch.var_mean(x, dim)[0],
        lambda x, dim: x.topk(2, dim)[0],
    ]
    along += [
        lambda x, dim: x.flip(dim).roll(1, dim),
        lambda x, dim: x.index_select(dim, index),
        lambda x, dim: x.select(dim, 1),
    ]
    along += [lambda x, dim: torch.cat(x.split(2, dim)[::-1], dim), lambda x, dim: torch.stack(x.unbind(dim), 1)]
    along += [lambda x, dim: x.split([1, 3], dim)[1].narrow(dim, 1, 2), lambda x, dim: x.gather(dim, x.argsort(dim))]
    along += [
        lambda x, dim: x.detach().prod(dim) + x.argmax(dim) + x.argmin(dim) + (x > 1).any(dim) + (x > -1).all(dim)
    ]
    along += [
        lambda x, dim: (
            x.detach().cumprod(dim) + torch.unsafe_split(x, 4, dim)[0] + x.unsafe_split_with_sizes([4], dim)[0]
        )
    ]
    losses = [
        F.mse_loss,
        F.smooth_l1_loss,
        F.huber_loss,
        F.soft_margin_loss,
        F.binary_cross_entropy,
        F.binary_cross_entropy_with_logits,
    ]
    written = x.clone()
    written[:, 1], written[:, :, 1:3], written[:, index] = x[0], 2.0, x.detach()[:, :1]
    written[1].copy_(x[2])
    results = [op(x) for op in unary] + [op(x, dim) for op in along for dim in (0, 2)] + [written]
    results += [
        loss(x.sigmoid(), weight.detach().sigmoid(), reduction=how) for loss in losses for how in ("none", "mean")
    ]
    results += [F.cross_entropy(rows, index, vector.detach().abs(), reduction=how) for how in ("none", "mean", "sum")]
    results += [
        F.cross_entropy(image, labels.expand(4, 4, 4), reduction="none"),
        F.embedding(labels, rows),
        F.prelu(x, vector),
        rows @ vector,
    ]
    results += [
        F.linear(rows, weight[0, 0], vector),
        x @ weight,
        torch.baddbmm(rows, x[0], weight[0]),
        rows.t().repeat(2, 1, 1),
    ]
    results += [
        x.permute(2, 0, 3, 1).transpose(0, 1),
        x.tril() + x.triu(),
        x.masked_fill(x > 0, 1),
        torch.where(x > 0, x, vector),
    ]
    results += [
        x.float(),
        x.detach().histc(3, -1, 1),
        x.detach() // 0.3,
        x[torch.arange(4), index],
        x[:, labels],
        x[index, :, index],
        F.pad(x, (1, 0, 0, 2)),
    ]
    results += [
        F.layer_norm(x, (4, 4), weight[0, 0], rows),
        F.group_norm(x, 2, vector, vector),
        F.conv2d(image, weight, vector),
    ]
    results += [
        F.batch_norm(image, vector.detach(), vector.detach().abs(), vector, vector),
        F.scaled_dot_product_attention(x, weight, x, x.detach()[:1]),
    ]
    results += [
        F.max_pool2d(x, 2),
        F.avg_pool2d(x, 2),
        F.adaptive_avg_pool2d(x, 3),
        F.adaptive_max_pool2d(x, 3),
        F.max_pool3d(volume, 2),
        F.avg_pool3d(volume, 2),
    ]
    results += [F.interpolate(x, size=6, mode=mode) for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")]
    results += [
        F.interpolate(each, size=6, mode=mode)
        for each, linear in ((x[0], "linear"), (volume, "trilinear"))
        for mode in ("nearest", linear)
    ]
    results += [
        F.pad(each, pad, mode) for each, pad in ((x[0], (1, 1)), (x, (1, 1, 1, 1))) for mode in ("reflect", "replicate")
    ]
    total = sum(each.sin().sum() for each in [*results, F.threshold(x, 0.1, 2.0)])
    total.backward()
    return total


def packed_ops(x, packed, scales, labels):
    """The ops with a rule that have no backward: matmuls with a quantized weight, and torch's chunked head."""
    import bitsandbytes.functional

    rows, half = (4 * x).to(torch.int8), x.bfloat16()
    eighths = x.to(torch.float8_e4m3fn)
    results = [
        aten._int_mm(rows, rows.t()),
        aten._weight_int8pack_mm(x, rows, x[:, 0].contiguous()),
        aten._weight_int4pack_mm_for_cpu(half, packed, 32, scales),
        aten._scaled_mm(eighths, eighths.t(), x[0, 0].abs(), x[0, 1].abs(), out_dtype=torch.float32),
        bitsandbytes.functional.int8_linear_matmul(rows, rows),
        torch.ops.bitsandbytes.gemm_4bit(x, packed.view(-1, 1), [32, 64], x[:, 0].abs(), 64, "nf4"),
    ]
    if hasattr(F, "linear_cross_entropy"):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=8)
        results.append(F.linear_cross_entropy(x, x / 8, labels, reduction="sum", options=options))
    return results


# Checked elsewhere: reshapes and constants by the models, random ops by their statistics. The rest need a GPU.
UNCHECKED = (
    "view",
    "squeeze",
    "rand",
    "bernoulli",
    "dropout",
    "normal",
    "uniform",
    "empty",
    "_fused_rms",
    "_thnn_fused",
    "_scaled_dot",
)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_each_rule_against_the_unsplit_op(seed):
    torch.manual_seed(seed)
    images = [torch.randn(4, 4, 4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    packed = torch.randint(256, (32, 32), dtype=torch.uint8), torch.rand(2, 32, 2, dtype=torch.bfloat16)
    checked = checked_rules(every_op, [*images, torch.randint(4, (4, 4))], seed)
    checked |= checked_rules(packed_ops, [torch.randn(32, 64), *packed, torch.randint(32, (32,))], seed)
    missing = {
        name for name in split_rules.RULES if name not in checked and not any(word in name for word in UNCHECKED)
    }
    assert missing <= {
        "native_batch_norm",
        "_unsafe_index",
        "_unsafe_index_put",
        "binary_cross_entropy_with_logits_backward",
        "_weight_int4pack_mm",
        *["torch_nn::_linear_cross_entropy_batch_chunked"] * (not hasattr(F, "linear_cross_entropy")),
    }


def checked_rules(step, inputs, seed):
    plan, checked = compiled(step, devices=["cpu"], microbatches=1).plan(*inputs), set()

    class Checker(fx.Interpreter):
        def run_node(self, node):
            if node.op == "placeholder":
                return inputs[node.meta["read"].index].detach()
            whole = super().run_node(node)
            rule = split_rules.rule_for(node)
            for option in rule(node) if rule and not ir.op_name(node).startswith("empty") else ():
                if not option.renumbers_rows and check_option(node, option, self.env, whole, random.Random(seed)):
                    checked.add(ir.op_name(node))
            return whole

    Checker(plan.graph_module).run()
    return checked


def check_option(node, option, values, whole, chance):
    """Run the op on two random parts, and put the results together as the option says."""
    arguments = split_rules.tensor_arguments(node)
    wholes = list(whole) if isinstance(whole, tuple | list) else [whole]
    sizes = [
        values[each].shape[dim] for each, dim in zip(arguments, option.inputs, strict=True) if isinstance(dim, int)
    ]
    size = sizes[0] if sizes else wholes[0].shape[option.outputs[0]]
    if size < 2:
        return False
    middle, parts = chance.randrange(1, size), []
    for start, length in ((0, middle), (middle, size - middle)):
        dims = iter(option.inputs)

        def part(value, start=start, length=length, dims=dims):
            dim = next(dims)
            return values[value].narrow(dim, start, length).contiguous() if isinstance(dim, int) else values[value]

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), part)
        args = list(args)
        for position, name in enumerate(ir.arguments(node)):
            if name in split_rules.size_arguments(node):
                shape = list(wholes[0].shape)
                shape[option.outputs[0]] = length
                args[position] = length if name == "N" else shape
        result = node.target(*args, **kwargs)
        parts.append(list(result) if isinstance(result, tuple | list) else [result])
    for expected, dim, *pieces in zip(wholes, option.outputs, *parts, strict=False):
        if expected is not None and dim is not OPAQUE:
            actual = sum(pieces) if dim is PARTIAL else torch.cat(pieces, dim)
            torch.testing.assert_close(
                actual, expected, equal_nan=True, msg=lambda text: f"{node.target} {option}: {text}"
            )
    return True
