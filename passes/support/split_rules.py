"""How each op can run on a part of the batch.

A rule lists an op's options. An option names a dimension for each tensor argument, or None for one that stays
whole, and a dimension or `PARTIAL` for each result. It promises that the op, given any subset of the indices along
those dimensions, returns that subset of its results, or one term of them. So a rule never needs to know which
dimension is the batch, and an op with no rule simply runs whole.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.core.ir import OPAQUE, PARTIAL, Split, Unsplit
from fxplace.core.ops import counted_ops, declared_rules, rnn_ops, traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import Dim, exact_quotient, expression, shape_of
from fxplace.passes.reductions import ELEMENTWISE_LOSSES, MEAN, NONE

Axis = int | Unsplit | None


class Option(NamedTuple):
    inputs: Sequence[Axis]
    outputs: Sequence[Axis]
    renumbers_rows: bool = False
    """Its first index is `arange(batch)`, which each micro-batch must count from zero."""


SplitRule = Callable[[fx.Node], Iterator[Option]]


def tensor_arguments(node: fx.Node) -> list[fx.Node]:
    """In order, with repeats."""
    found: list[fx.Node] = []
    fx.node.map_arg((node.args, node.kwargs), lambda value: found.append(value))
    return found


def _shape(node: fx.Node) -> tuple[Dim, ...]:
    return shape_of(ir.tensors_of(node)[0])


def _all_outputs(node: fx.Node, dim: Axis) -> list[Axis]:
    value = node.meta["val"]
    return [dim] * (len(value) if isinstance(value, tuple | list) else 1)


def _by_name(node: fx.Node, /, **dims: Axis) -> list[Axis]:
    names = [argument.name for argument in torch_compat.schema_of(node.target).arguments]
    given = [*zip(names, node.args, strict=False), *node.kwargs.items()]
    return [
        dims.get(name) for name, value in given for leaf in torch_compat.tree_leaves(value) if isinstance(leaf, fx.Node)
    ]


def _broadcast(value: Any, shape: Sequence[Dim], dim: int) -> int | None:
    """The dimension of `value` that lines up with `dim` of `shape`, unless it is broadcast there."""
    if not isinstance(value, fx.Node):
        return None
    own = dim - (len(shape) - len(_shape(value)))
    return own if own >= 0 and (_shape(value)[own] != 1 or shape[dim] == 1) else None


def _dims(given: int | Sequence[int] | None, rank: int) -> set[int]:
    """No dimensions at all stands for every one."""
    listed = [given] if isinstance(given, int) else given or range(rank)
    return {dim % max(rank, 1) for dim in listed}


def pointwise(node: fx.Node) -> Iterator[Option]:
    shape = _shape(node)
    for dim in range(len(shape)):
        yield Option([_broadcast(value, shape, dim) for value in tensor_arguments(node)], _all_outputs(node, dim))


def along_all_but_scratch(node: fx.Node) -> Iterator[Option]:
    """For a pointwise op whose second result is scratch data."""
    for dim in range(len(_shape(node))):
        yield Option([dim], [dim, OPAQUE])


def permute(node: fx.Node) -> Iterator[Option]:
    rank, arguments = len(_shape(node)), ir.arguments(node)
    order = [dim % rank for dim in arguments.get("dims", range(rank))]
    if "dims" not in arguments and rank > 1:
        one, other = arguments.get("dim0", 0), arguments.get("dim1", 1)
        order[one], order[other] = order[other], order[one]
    for dim, source in enumerate(order):
        yield Option([source], [dim])


def reshape(node: fx.Node) -> Iterator[Option]:
    """A reshape moves the batch within and between dimensions, so `follow_reshape` handles it."""
    yield from ()


def follow_reshape(source: Sequence[Dim], target: Sequence[Dim], split: Split, batch: Dim) -> Split | None:
    """Where the batch lies after a reshape, if one dimension still holds all of it."""
    before = math.prod(source[: split.dim]) * split.outer
    leading = 1
    for dim, size in enumerate(target):
        outer = exact_quotient(before, leading) if before != 0 else None
        if outer is not None and exact_quotient(size, outer * batch) is not None:
            return Split(dim, outer)
        leading *= size
    return None


def along(busy: Callable[[dict[str, Any], int], set[int]]) -> SplitRule:
    """For ops that work along the `busy` dimensions and treat the others alike."""

    def rule(node: fx.Node) -> Iterator[Option]:
        shape, values = _shape(node), tensor_arguments(node)
        full = [value for value in values if len(_shape(value)) == len(shape)]
        if any(math.prod(_shape(value)) not in (0, 1) for value in values if value not in full):
            return
        for dim in sorted(set(range(len(shape))) - busy(ir.arguments(node), len(shape))):
            if all(_shape(value)[dim] == shape[dim] for value in full):
                yield Option([dim if value in full else None for value in values], _all_outputs(node, dim))

    return rule


_along_dim = along(lambda arguments, rank: _dims(arguments["dim"], rank))


def gather(node: fx.Node) -> Iterator[Option]:
    yield from _along_dim(node)
    if rank := len(_shape(node)):  # A table, in which each row looks up its own entries.
        dim = ir.arguments(node)["dim"] % rank
        yield Option([None, dim], [dim])


def scatter_add(node: fx.Node) -> Iterator[Option]:
    yield from _along_dim(node)
    target, index, source = tensor_arguments(node)
    if is_zeros(target) and node.meta["val"].dtype is not torch.bool and _shape(index) == _shape(source) != ():
        dim = ir.arguments(node)["dim"] % len(_shape(index))
        yield Option([None, dim, dim], [PARTIAL])


def histogram(node: fx.Node) -> Iterator[Option]:
    if ir.arguments(node)["min"] != ir.arguments(node)["max"]:  # Else the data sets the bins.
        yield from (Option([dim], [PARTIAL]) for dim in range(len(_shape(ir.operand(node)))))


def is_zeros(node: fx.Node) -> bool:
    base = ir.base_of(node)
    return ir.op_name(base) == "full" and type(fill := ir.arguments(base)["fill_value"]) in (int, float) and fill == 0


def _last(count: int) -> Callable[[dict[str, Any], int], set[int]]:
    return lambda _, rank: set(range(rank - count, rank))


def repeat(node: fx.Node) -> Iterator[Option]:
    shape = _shape(node)
    for dim in range(len(shape)):
        if (own := _broadcast(node.args[0], shape, dim)) is not None and expression(
            ir.arguments(node)["repeats"][dim]
        ) == 1:
            yield Option([own], [dim])


def drops_dimension(node: fx.Node) -> Iterator[Option]:
    """Some of the tensors have the dimension `dim`, and the others lack it."""
    ranks = [len(_shape(value)) for value in (*tensor_arguments(node), node)]
    dropped = ir.arguments(node)["dim"] % max(ranks)
    for dim in range(max(ranks)):
        if dim != dropped:
            *inputs, output = (dim if rank == max(ranks) else dim - (dim > dropped) for rank in ranks)
            yield Option(inputs, _all_outputs(node, output))


def reduction(node: fx.Node) -> Iterator[Option]:
    arguments, rank = ir.arguments(node), len(_shape(ir.operand(node)))
    if "other" in arguments:  # `max` and `min` of two tensors.
        yield from pointwise(node)
        return
    reduced = _dims(arguments.get("dim"), rank)
    for dim in range(rank):
        if dim not in reduced:
            kept = dim if arguments.get("keepdim") else dim - sum(other < dim for other in reduced)
            yield Option([dim], _all_outputs(node, kept))
        elif ir.op_name(node) == "sum" and node.meta["val"].dtype is not torch.bool:
            yield Option([dim], [PARTIAL])


def matmul(node: fx.Node) -> Iterator[Option]:
    shape = _shape(node)
    row = len(shape) - 2
    options: list[tuple[Axis, Axis, int]] = [(0, 0, 0)] * row + [(row, None, row), (None, row + 1, row + 1)]
    has_bias = len(node.args) == 3
    for left, right, dim in options:
        yield Option([*([_broadcast(node.args[0], shape, dim)] if has_bias else []), left, right], [dim])
    if not has_bias:
        yield Option([row + 1, row], [PARTIAL])


def quantized_matmul(rows: str) -> SplitRule:
    """For a matmul with a packed weight. `rows` names the arguments that have the activation's leading dimensions."""

    def rule(node: fx.Node) -> Iterator[Option]:
        shape, arguments = _shape(node), ir.arguments(node)
        for dim in range(len(shape) - 1):
            dims = {name: _broadcast(arguments[name], shape, dim) for name in rows.split()}
            _, *scales = (arguments[name] for name in rows.split())
            # A scale for blocks of rows is neither one for each row nor one for all.
            if all(math.prod(_shape(each)) == 1 or _shape(each) == (shape[0], 1) for each in scales):
                yield Option(_by_name(node, **dims), [dim])

    return rule


def chunked_head(node: fx.Node) -> Iterator[Option]:
    """torch's chunked head. Its forward makes the gradients too, and those that are not wanted are empty."""
    arguments = ir.arguments(node)
    if arguments["reduction"] == "sum":
        grad_input = 0 if arguments["compute_input_grad"] else OPAQUE
        yield Option(_by_name(node, input=0, target=0), [PARTIAL, grad_input, PARTIAL, PARTIAL])


def matrix_vector(node: fx.Node) -> Iterator[Option]:
    yield Option([0, None], [0])
    yield Option([1, 0], [PARTIAL])


def embedding(node: fx.Node) -> Iterator[Option]:
    arguments = ir.arguments(node)
    for dim in range(len(_shape(arguments["indices"]))):
        if "weight" in arguments:
            yield Option([None, dim], [dim])
        elif not arguments["scale_grad_by_freq"]:
            yield Option([dim, dim], [PARTIAL])


def layer_norm(node: fx.Node) -> Iterator[Option]:
    arguments = ir.arguments(node)
    for dim in range(len(_shape(arguments["input"])) - len(arguments["normalized_shape"])):
        outputs: Sequence[Axis] = [dim, PARTIAL, PARTIAL] if "grad_out" in arguments else _all_outputs(node, dim)
        yield Option(_by_name(node, input=dim, grad_out=dim, mean=dim, rstd=dim), outputs)


def leading(inputs: str, *outputs: Axis, opaque: str = "") -> SplitRule:
    """For ops whose named inputs have the batch first. Results past the listed ones are opaque."""

    def rule(node: fx.Node) -> Iterator[Option]:
        arguments, shape = ir.arguments(node), _shape(tensor_arguments(node)[0])
        if arguments.get("training") or arguments.get("train"):  # Batch statistics mix the rows.
            return
        dims: dict[str, Axis] = dict.fromkeys(inputs.split(), 0) | dict.fromkeys(opaque.split(), OPAQUE)
        dims |= {
            mask: 0 if _broadcast(arguments.get(mask), shape, 0) == 0 else None for mask in ("attn_mask", "attn_bias")
        }
        if arguments.get("grad_input_mask", [False])[-1] and dims["attn_bias"] is None:
            return
        yield Option(_by_name(node, **dims), [*outputs, *_all_outputs(node, OPAQUE)[len(outputs) :]])

    return rule


def rnn_layer(node: fx.Node) -> Iterator[Option]:
    arguments = ir.arguments(node)
    with_rows = [1] * (1 + len(arguments["state"]))
    rest = [OPAQUE] if node.target is rnn_ops.forward else [PARTIAL] * len(arguments["weights"])
    yield Option(_by_name(node, grads=1, input=1, state=1, tape=OPAQUE), [*with_rows, *rest])


def ctc_by_sample(node: fx.Node) -> Iterator[Option]:
    if len(_shape(ir.arguments(node)["targets"])) == 2:  # Else the samples' targets lie end to end.
        yield Option([1, 0, 0, 0], [0, 1])


def elementwise_loss(node: fx.Node) -> Iterator[Option]:
    reduction = ir.arguments(node)["reduction"]
    if reduction == NONE or (reduction != MEAN and traits.has(node.target, Trait.BACKWARD)):
        yield from pointwise(node)


def class_loss(node: fx.Node) -> Iterator[Option]:
    arguments = ir.arguments(node)
    is_per_row = arguments["reduction"] == NONE
    rank, is_backward = len(_shape(arguments["self"])), "grad_output" in arguments
    for dim in (0, *range(2, rank)) if rank > 1 and (is_per_row or is_backward) else ():
        own = max(dim - 1, 0)  # The labels and the losses lack the classes' dimension.
        dims = {"self": dim, "target": own, "grad_output": own if is_per_row else None}
        yield Option(_by_name(node, **dims), [dim] if is_backward else [own, OPAQUE])


def index_select(node: fx.Node) -> Iterator[Option]:
    """Also `index_add`, its backward."""
    shape, arguments = _shape(node), ir.arguments(node)
    for dim in range(len(shape)):
        if dim != arguments["dim"] % len(shape):
            yield Option(_by_name(node, **{"self": dim, "source": dim}), [dim])
        elif "source" not in arguments and _shape(arguments["index"]):
            yield Option([None, 0], [dim])


def index(node: fx.Node) -> Iterator[Option]:
    """`x[i, j]` and `x[:, i]`, and the `index_put` that writes there."""
    arguments, shape = ir.arguments(node), _shape(ir.operand(node))
    indices, values = arguments["indices"], arguments.get("values")
    used = [position for position, each in enumerate(indices) if each is not None]
    tensors = [indices[position] for position in used]
    first, end = used[0], used[-1] + 1
    if len(used) != end - first or any(each.meta["val"].dtype in (torch.bool, torch.uint8) for each in tensors):
        return
    aligned = itertools.zip_longest(*(reversed(_shape(each)) for each in tensors), fillvalue=1)
    picked = [next((size for size in sizes if size != 1), 1) for sizes in aligned][::-1]
    selection = (*shape[:first], *picked, *shape[end:])

    def option(own: int | None, index_dims: list[Axis], dim: int, renumbers: bool = False) -> Option:
        if values is None:
            return Option([own, *index_dims], [dim], renumbers)
        return Option([own, *index_dims, _broadcast(values, selection, dim)], [own], renumbers)

    for own in (*range(first), *range(end, len(shape))):
        yield option(own, [None] * len(tensors), own if own < first else own - len(used) + len(picked))
    for dim in range(len(picked)):
        index_dims: list[Axis] = [_broadcast(each, picked, dim) for each in tensors]
        if index_dims[0] is not None and picked[dim] == shape[first] and counts_rows(tensors[0], shape[first]):
            yield option(first, index_dims, first + dim, renumbers=True)
        if values is None:
            yield option(None, index_dims, first + dim)
        elif arguments["accumulate"] and is_zeros(ir.operand(node)) and node.meta["val"].is_floating_point():
            yield Option([None, *index_dims, _broadcast(values, selection, first + dim)], [PARTIAL])


def counts_rows(node: fx.Node, rows: Dim) -> bool:
    while RULES.get(ir.op_name(node)) is reshape:
        node = ir.operand(node)
    if ir.op_name(node) != "arange" or _shape(node) != (rows,):
        return False
    arguments = ir.arguments(node)
    return bool(expression(arguments.get("start", 0)) == 0 and expression(arguments.get("step", 1)) == 1)


def _table(*rows: tuple[str, SplitRule]) -> dict[str, SplitRule]:
    return {name: rule for names, rule in rows for name in names.split()}


def _with_backward(names: str) -> str:
    return " ".join(f"{name} {name}_backward" for name in names.split())


_ATTENTION = "query key value out logsumexp grad_out grad_out_"
_PLANAR = (
    "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d upsample_nearest2d "
    "upsample_bilinear2d upsample_bicubic2d _upsample_nearest_exact2d reflection_pad2d replication_pad2d"
)
_FUSED_ATTENTION = " ".join(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn"))
RULES = _table(
    ("_to_copy clone copy fill masked_fill where expand full empty rand randn rand_like randn_like", pointwise),
    ("bernoulli native_dropout native_dropout_backward normal_functional uniform floor_divide", pointwise),
    ("_prelu_kernel _prelu_kernel_backward", pointwise),
    (_with_backward("gelu silu mish elu leaky_relu hardtanh hardswish hardsigmoid softplus threshold"), pointwise),
    ("t transpose permute", permute),
    ("view squeeze unsqueeze", reshape),
    (
        "_softmax _safe_softmax _log_softmax _softmax_backward_data _log_softmax_backward_data slice slice_backward "
        "slice_scatter split unsafe_split split_with_sizes unsafe_split_with_sizes cat cumsum cumprod scatter "
        "topk sort glu glu_backward",
        _along_dim,
    ),
    ("gather", gather),
    ("scatter_add", scatter_add),
    ("histc", histogram),
    ("flip roll", along(lambda arguments, rank: _dims(arguments["dims"], rank))),
    ("constant_pad_nd", along(lambda arguments, rank: _last(len(arguments["pad"]) // 2)(arguments, rank))),
    (_with_backward("upsample_nearest1d upsample_linear1d reflection_pad1d replication_pad1d"), along(_last(1))),
    (f"tril triu {_with_backward(_PLANAR)}", along(_last(2))),
    (_with_backward("max_pool3d_with_indices avg_pool3d upsample_nearest3d upsample_trilinear3d"), along(_last(3))),
    ("repeat", repeat),
    ("select select_backward select_scatter stack unbind", drops_dimension),
    ("sum mean prod amax amin max min argmax argmin any all var std var_mean logsumexp linalg_vector_norm", reduction),
    ("mm bmm addmm baddbmm", matmul),
    ("mv", matrix_vector),
    ("_int_mm _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu", quantized_matmul("self")),
    ("_scaled_mm", quantized_matmul("self scale_a")),
    ("bitsandbytes::gemm_4bit bitsandbytes::int8_linear_matmul", quantized_matmul("A")),
    ("torch_nn::_linear_cross_entropy_batch_chunked", chunked_head),
    ("embedding embedding_dense_backward", embedding),
    (_with_backward("native_layer_norm _fused_rms_norm"), layer_norm),
    ("convolution", leading("input", 0)),
    ("convolution_backward", leading("grad_output input", 0, PARTIAL, PARTIAL)),
    ("native_group_norm", leading("input", 0, 0, 0)),
    ("native_group_norm_backward", leading("grad_out input mean rstd", 0, PARTIAL, PARTIAL)),
    ("_native_batch_norm_legit_no_training native_batch_norm", leading("input", 0)),
    ("native_batch_norm_backward", leading("grad_out input", 0, PARTIAL, PARTIAL)),
    ("_thnn_fused_lstm_cell", leading("input_gates hidden_gates cx", 0, 0, 0)),
    ("_thnn_fused_lstm_cell_backward_impl", leading("grad_hy grad_cy cx cy workspace", 0, 0, PARTIAL)),
    ("_thnn_fused_gru_cell", leading("input_gates hidden_gates hx", 0, 0)),
    ("_thnn_fused_gru_cell_backward", leading("grad_hy workspace", 0, 0, 0, PARTIAL, PARTIAL)),
    ("log_sigmoid_forward", along_all_but_scratch),
    (f"_scaled_dot_product_flash_attention_for_cpu {_FUSED_ATTENTION}", leading(_ATTENTION, 0, 0)),
    ("_scaled_dot_product_flash_attention_for_cpu_backward", leading(_ATTENTION, 0, 0, 0)),
    (
        " ".join(f"{name}_backward" for name in _FUSED_ATTENTION.split()),
        leading(_ATTENTION, 0, 0, 0, 0, opaque="cum_seq_q cum_seq_k philox_seed philox_offset"),
    ),
    (_with_backward(" ".join(ELEMENTWISE_LOSSES)), elementwise_loss),
    ("nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward", class_loss),
    ("index_select index_add", index_select),
    ("index index_put _unsafe_index _unsafe_index_put", index),
)


def size_arguments(node: fx.Node) -> list[str]:
    """Those that state the result's shape, or its rows, and so shrink with the micro-batch."""
    names = () if declared_rules.rules_of(node.target) else ("size", "input_sizes", "input_size", "N")
    return [name for name in names if name in ir.arguments(node)]


def declared(node: fx.Node) -> Iterator[Option]:
    results = node.meta["val"] if isinstance(node.meta["val"], tuple | list) else [node.meta["val"]]
    for rule in declared_rules.rules_of(node.target):
        inputs = list(zip(map(_shape, tensor_arguments(node)), _by_name(node, **dict(rule.inputs)), strict=True))
        outputs = [
            ((), PARTIAL) if each is None or dim == "sum" else (shape_of(each), dim)
            for each, dim in zip(results, rule.outputs, strict=True)
        ]
        cut = [(shape, dim) for shape, dim in (*inputs, *outputs) if isinstance(dim, int)]
        if declared_rules.common_size(cut) is not None:
            yield Option(_from_the_front(inputs), _from_the_front(outputs))


def _from_the_front(axes: Sequence[tuple[Sequence[Dim], Axis]]) -> list[Axis]:
    return [dim % len(shape) if isinstance(dim, int) else dim for shape, dim in axes]


def rule_for(node: fx.Node) -> SplitRule | None:
    op = node.target
    if op is rnn_ops.forward or op is rnn_ops.backward:
        is_packed = ir.arguments(node)["batch_sizes"] is not None
        return None if is_packed or any(map(ir.is_data_dependent, node.all_input_nodes)) else rnn_layer
    if op is counted_ops.ctc:
        return None if any(map(ir.is_data_dependent, node.all_input_nodes)) else ctc_by_sample
    is_declared = bool(declared_rules.rules_of(op))
    if (
        not (is_declared or ir.is_aten(node) or ("::" in ir.op_name(node) and ir.op_name(node) in RULES))
        or op is torch.ops.aten.view.dtype
    ):
        return None
    if not ir.tensors_of(node) or any(
        ir.is_data_dependent(each) or not ir.tensors_of(each) for each in (node, *node.all_input_nodes)
    ):
        return None
    if is_declared:
        return declared
    is_pointwise = isinstance(op, torch_compat.OpOverload) and torch.Tag.pointwise in op.tags
    return RULES.get(ir.op_name(node)) or (pointwise if is_pointwise else None)
