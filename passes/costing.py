"""Works out each node's bytes, and its work in the cost model's kinds."""

import math
import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils.flop_counter import flop_registry

from fxplace.core import ir
from fxplace.core.ops import counted_ops, rnn_ops, traits
from fxplace.core.ops.capturable import obstacle_to_capture
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import Values, strides_of, value_of, varies
from fxplace.passes.support.context import Context
from fxplace.planning.costs import KINDS, Work, no_work
from fxplace.planning.schedule.tasks import Size

_COLUMN = {kind: column for column, kind in enumerate(KINDS)}
_NORM_SHARE = 0.25
"""Of a transcendental, for each element: a norm makes two passes over a row that is in cache."""
_REPLAYED_SHARE = 0.25
"""Of a launch's time, what is left between two kernels of a CUDA graph. It is a guess: no GPU has measured it."""
_CACHED = 2**23
"""Bytes."""
_FREE = (operator.getitem, ir.store, ir.update, ir.total, ir.transfer, ir.offload, ir.refetch)


def cost_nodes(graph: fx.Graph, context: Context) -> None:
    """Set `size` and `work` on every node, for the sizes that the plan is made for.

    Later passes and the planner read only these numbers, so running this again prices a graph for other sizes.
    """
    cost_some(list(ir.values(graph)), context)


def cost_some(nodes: list[fx.Node], context: Context) -> None:
    fusible = set(filter(_is_fusible, nodes)) if context.options.backend == "inductor" else set()
    halves = [torch.float16, *[torch.bfloat16] * context.costs.has_bfloat16]
    for node in nodes:
        node.meta["size"] = _size(node, context)
        node.meta["work"] = _work(node, context.sizes, fusible, halves)
        if context.options.cuda_graphs and not obstacle_to_capture(node):
            node.meta["work"][0, _COLUMN["ops"]] *= _REPLAYED_SHARE


def tensor_bytes(tensor: Tensor, sizes: Values) -> int:
    """An expanded dimension counts once."""
    kept = (size for size, stride in zip(tensor.shape, strides_of(tensor), strict=True) if stride != 0)
    return int(math.prod(value_of(size, sizes) for size in kept)) * tensor.element_size()


def _size(node: fx.Node, context: Context) -> Size:
    value, layout = node.meta["val"], node.meta.get("layout")
    parts = list(value) if isinstance(value, tuple | list) else [value]
    layouts = list(layout) if type(layout) is tuple else [layout] * len(parts)
    if node.target is rnn_ops.forward or (node.target is operator.getitem and rnn_ops.is_tape(node)):
        # The tape stands for what the kernel keeps for its backward.
        output, output_layout = _rnn_output(node if node.target is rnn_ops.forward else ir.operand(node))
        parts += [output] * rnn_ops.TAPE_OUTPUTS
        layouts += [output_layout] * rnn_ops.TAPE_OUTPUTS
    tiles = tile if type(tile := node.meta.get("tile")) is tuple else [tile] * len(parts)
    amounts, blocks = [0.0, 0.0], ir.TERM_BLOCKS if ir.is_added_to_its_sum(node) else 1
    for part, label, tile in zip(parts, layouts, tiles, strict=False):  # A rule may serve ops with more results.
        if isinstance(part, Tensor):
            share = _share_of_tokens(node.meta["loop"], tile, context) if isinstance(tile, ir.Tile) else 1
            amounts[isinstance(label, ir.Split)] += share * tensor_bytes(part, context.sizes) / blocks
    return Size(*amounts)


def _share_of_tokens(loop: ir.Loop, tile: ir.Tile, context: Context) -> float:
    """That of the largest tile. Where the tokens vary it has one to spare, so that it grows no faster than they do."""
    tokens, margins = context.typical(loop.tokens), tile.before + tile.after
    own = -(-tokens // loop.tiles) if type(loop.tokens) is int else tokens / loop.tiles + 1
    return min(1.0, (own + margins) / max(tokens + margins, 1))


def _rnn_output(node: fx.Node) -> tuple[Tensor, ir.Layout]:
    return node.meta["val"][0], (node.meta.get("layout") or [None])[0]


def _is_fusible(node: fx.Node) -> bool:
    if node.target is operator.getitem:
        return _is_fusible(ir.operand(node))
    is_pointwise = ir.is_aten(node) and torch.Tag.pointwise in node.target.tags  # type: ignore[union-attr]
    return is_pointwise or traits.has(node.target, Trait.FUSIBLE)


def _are_fused(value: fx.Node, reader: fx.Node, fusible: Collection[fx.Node]) -> bool:
    """Whether Inductor passes the value on in registers."""
    return value in fusible and reader in fusible and value.meta["phase"] == reader.meta["phase"]


def _work(node: fx.Node, sizes: Values, fusible: Collection[fx.Node], halves: Collection[torch.dtype]) -> Work:
    work = no_work()
    if node.op != "call_function" or node.target in _FREE:
        return work
    runs = node.meta["loop"].tiles if "loop" in node.meta else 1
    work[0, _COLUMN["ops"]] = runs * (0.5 if ir.is_view(node) else 1)
    name = ir.op_name(node)
    if ir.is_view(node) or name == "empty":
        return work
    # A lookup touches only the rows that it returns.
    read = [node] if traits.has(node.target, Trait.LOOKUP) or node.target is ir.cut_tile else node.all_input_nodes
    written = read if node.target is ir.join_tiles else [node] * (1 + (node.target in (ir.accumulate, ir.sum_tiles)))
    if node in fusible:
        read = [value for value in read if not _are_fused(ir.base_of(value), node, fusible)]
        if all(
            _are_fused(node, reader, fusible) and reader.target is not operator.getitem
            for reader in ir.readers_of(node)
        ):
            work[0, _COLUMN["ops"]], written = 0, []
    touched = [sum(value.meta["size"][row] for value in (*written, *read)) for row in range(2)]
    is_matmul = traits.has(node.target, Trait.MATMUL)
    traffic = "matmul_bytes" if is_matmul else "bytes" if sum(touched) > _CACHED else "cached_bytes"
    work[:, _COLUMN[traffic]] = [runs * each for each in touched]
    for kind, amount in (_matmul_work(node, name, sizes, halves) or _elementwise_work(node, sizes)).items():
        work[int(ir.runs_per_microbatch(node)), _COLUMN[kind]] += amount
    return work


def _shape(value: Any, sizes: Values) -> list[int]:
    tensors = ir.tensors_of(value)
    return [value_of(size, sizes) for size in tensors[0].shape] if tensors else [0]


def _matmul_work(node: fx.Node, name: str, sizes: Values, halves: Collection[torch.dtype]) -> dict[str, float]:
    tensors = ir.tensors_of(node)
    is_half = bool(tensors) and tensors[0].dtype in halves
    if node.target is counted_ops.grouped_mm or name == "_grouped_mm":
        left, right = (_shape(each, sizes) for each in node.args[:2])
        batches = left[0] if len(left) == len(right) == 3 else 1
        return {"half_matmul" if is_half else "matmul": 2 * batches * math.prod(left[-2:]) * right[-1]}
    if node.target in (rnn_ops.forward, rnn_ops.backward):
        arguments = ir.arguments(node)
        weights = sum(math.prod(_shape(weight, sizes)) for weight in arguments["weights"])
        passes = 1 if node.target is rnn_ops.forward else 2
        tokens = math.prod(_shape(arguments["input"], sizes)[:-1])
        return {"half_matmul" if is_half else "matmul": 2 * passes * tokens * weights}
    if name in ("convolution", "convolution_backward"):
        arguments = ir.arguments(node)
        image = arguments["input"] if arguments["transposed"] else arguments.get("grad_output", node)
        passes = sum(arguments.get("output_mask", [True])[:2])
        flops = 2 * passes * math.prod(_shape(image, sizes)) * math.prod(_shape(arguments["weight"], sizes)[1:])
        return {"half_matmul" if is_half else "convolution": flops}
    if traits.has(node.target, Trait.ATTENTION) and "is_causal" in ir.arguments(node):
        arguments = ir.arguments(node)
        keys, width = _shape(arguments["key"], sizes)[-2:]
        rows = (2.5 if traits.has(node.target, Trait.BACKWARD) else 1) * math.prod(
            _shape(arguments["query"], sizes)[:-1]
        )
        seen = keys / 2 if arguments.get("is_causal") else keys  # The kernel skips the blocks above the diagonal.
        if is_half:  # The products run on tensor cores, and the softmax between them does not.
            return {"half_matmul": 4 * rows * seen * width, "transcendentals": rows * seen / 2, "attention_rows": rows}
        return {"attention": 4 * rows * seen * width, "attention_rows": rows}
    # torch's formulas for the ops above miss groups, causal masks and the host's attention. Users may add their own.
    if formula := flop_registry.get(getattr(node.target, "overloadpacket", None)):
        args, kwargs, result = fx.node.map_aggregate((node.args, node.kwargs, node), lambda each: _at(each, sizes))
        return {"half_matmul" if is_half else "matmul": formula(*args, **kwargs, out_val=result)}
    return {}


def _at(argument: Any, sizes: Values) -> Any:
    """With no storage, and with values for the sizes that vary."""
    if isinstance(argument, fx.Node):
        return fx.node.map_aggregate(argument.meta["val"], lambda each: _at(each, sizes))
    if isinstance(argument, Tensor):
        return torch.empty([value_of(size, sizes) for size in argument.shape], dtype=argument.dtype, device="meta")
    return value_of(argument, sizes) if varies(argument) else argument


def _elementwise_work(node: fx.Node, sizes: Values) -> dict[str, float]:
    if ir.is_random(node):
        return {"draws": math.prod(_shape(node, sizes))}
    share = _NORM_SHARE if traits.has(node.target, Trait.NORM) else traits.has(node.target, Trait.TRANSCENDENTAL)
    return {"transcendentals": share * math.prod(_shape(node, sizes))} if share else {}
