"""How much work each node is, in the cost model's kinds."""

import math
import operator

import numpy as np
import torch
from torch import fx

from fxplace.core import ir
from fxplace.planning.costs import KINDS, Work, no_work
from fxplace.planning.schedule.tasks import Size

_COLUMN = {kind: column for column, kind in enumerate(KINDS)}
_TRANSCENDENTAL = ("gelu", "silu", "mish", "elu", "exp", "log", "tanh", "sigmoid", "softmax", "sin", "cos", "erf")
_PLAIN = ("relu", "logical", "sigmoid_backward", "tanh_backward", "vector_norm")
"""Plain arithmetic, whatever else their names hold."""
_NORM_SHARE = 0.25
"""Of a transcendental, for each element: a norm makes two passes over a row that is in cache."""
_MATMULS = ("mm", "addmm", "bmm", "baddbmm")
_CACHED = 2**23
"""Bytes."""
_FREE = (operator.getitem, ir.store, ir.update, ir.total, ir.transfer)


def size_of(node: fx.Node) -> Size:
    fixed = ir.local_bytes(node, 0.0)
    return Size(fixed, ir.nbytes(node) - fixed)


def work_of(node: fx.Node) -> Work:
    if "work" not in node.meta:
        node.meta["work"] = _measure(node)
    work: Work = node.meta["work"]
    return work


def _measure(node: fx.Node) -> Work:
    work = no_work()
    if node.op != "call_function" or node.target in _FREE:
        return work
    work[0, _COLUMN["ops"]] = 0.5 if ir.is_view(node) else 1
    name = ir.op_name(node)
    if ir.is_view(node) or name == "empty":
        return work
    # A lookup touches only the rows that it returns.
    read = [node] if name in ("embedding", "index", "index_select", "gather") else node.all_input_nodes
    touched = sum(
        np.array(size_of(value)) for value in (node, *read, *([node] if node.target is ir.accumulate else []))
    )
    traffic = "matmul_bytes" if name in _MATMULS else "bytes" if np.sum(touched) > _CACHED else "cached_bytes"
    work[:, _COLUMN[traffic]] = touched
    for kind, amount in (_matmul_work(node, name) or _elementwise(node, name)).items():
        work[int(ir.runs_per_microbatch(node)), _COLUMN[kind]] += amount
    return work


def _count(value: object) -> int:
    tensors = ir.tensors_of(value) if isinstance(value, fx.Node) else []
    return math.prod(map(ir.known_size, tensors[0].shape)) if tensors else 0


def _matmul_work(node: fx.Node, name: str) -> dict[str, float]:
    tensors = ir.tensors_of(node)
    is_half = bool(tensors) and tensors[0].dtype in (torch.float16, torch.bfloat16)
    if name in _MATMULS:
        depth = ir.known_size(node.args[-1].meta["val"].shape[-2])  # type: ignore[union-attr]
        return {"half_matmul" if is_half else "matmul": 2 * _count(node) * depth}
    if name in ("convolution", "convolution_backward"):
        arguments = ir.arguments(node)
        image = arguments["input"] if arguments["transposed"] else arguments.get("grad_output", node)
        passes = sum(arguments.get("output_mask", [True])[:2])
        flops = 2 * passes * _count(image) * math.prod(arguments["weight"].meta["val"].shape[1:])
        return {"half_matmul" if is_half else "convolution": flops}
    if name.startswith("_scaled_dot_product"):
        arguments = ir.arguments(node)
        keys, width = map(ir.known_size, arguments["key"].meta["val"].shape[-2:])
        rows = (2.5 if "backward" in name else 1) * _count(arguments["query"]) / max(width, 1)
        return {"half_matmul" if is_half else "attention": 4 * rows * keys * width, "attention_rows": rows}
    return {}


def _elementwise(node: fx.Node, name: str) -> dict[str, float]:
    if ir.is_random(node):
        return {"draws": _count(node)}
    if any(word in name for word in _PLAIN):
        return {}
    share = _NORM_SHARE if "norm" in name else any(word in name for word in _TRANSCENDENTAL)
    return {"transcendentals": share * _count(node)} if share else {}
