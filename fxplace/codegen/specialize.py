"""Writes a task out as a plain graph for one device and one size of micro-batch."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.codegen.host import buffers as buffers
from fxplace.codegen.host import matmul
from fxplace.codegen.rng import SeededOp
from fxplace.core import ir, torch_compat
from fxplace.planning.schedule.tasks import Bundle, Task

aten = torch.ops.aten


@dataclass(frozen=True)
class Variant:
    device: torch.device
    rows: int
    batch: int
    is_first: bool
    """Whether it starts the running sums."""
    is_seeded: bool
    threads: int
    is_for_compiler: bool
    """A compiler plans its own buffers."""


def local_shape(node: fx.Node, rows: int, batch: int) -> list[int]:
    shape = list(ir.tensors_of(node)[0].shape)
    layout = node.meta.get("layout")
    layout = layout[0] if type(layout) is tuple else layout
    if isinstance(layout, ir.Split):
        shape[layout.dim] = shape[layout.dim] // batch * rows
    return shape


class Specialization:
    """The graph takes the input bundles' values, the running sums, the first row and a seed.

    It returns the output bundles' values, then the stored ones.
    """

    def __init__(self, task: Task, bundles: Sequence[Bundle], constants: Mapping[str, Any], variant: Variant) -> None:
        self.graph = fx.Graph()
        self._variant = variant
        self._constants = constants
        self._made: dict[fx.Node, fx.Node] = {}
        self.inputs = [[self._input(value) for value in bundles[bundle].values] for bundle in task.inputs]
        running = [bundles[bundle].values for bundle in task.outputs if bundles[bundle].kind == "running"]
        self.sums = [] if variant.is_first else [[self._input(value) for value in values] for values in running]
        self.start, self.seed = self.graph.placeholder("start"), self.graph.placeholder("seed")
        self._own = set(task.nodes)
        for node in task.nodes:
            if node not in self._made or node.target is ir.accumulate:
                self._add(node)
        self.outputs = [[self._made[value] for value in bundles[bundle].values] for bundle in task.outputs]
        self.stored = {node.args[1]: self._made[node] for node in task.nodes if node.target is ir.store}
        self.graph.output([*(node for nodes in self.outputs for node in nodes), *self.stored.values()])

    def _input(self, value: fx.Node) -> fx.Node:
        self._made[value] = node = self.graph.placeholder(f"input_{len(self._made)}")
        node.meta["val"] = value.meta["val"]
        return node

    def _call(self, like: fx.Node, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> fx.Node:
        node = self.graph.create_node("call_function", op, args, kwargs, name="value")
        node.meta.update(val=like.meta["val"], is_dynamic=any(map(ir.is_dynamic, (like, *like.all_input_nodes))))
        return node

    def _add(self, node: fx.Node) -> None:
        if self._is_summed_in_place(node):
            return
        self._made[node] = self._translate(node)
        for user in node.users:  # A tuple is taken apart at once, so that only tensors live on.
            if user.target is operator.getitem and user in self._own:
                self._made[user] = self._call(user, operator.getitem, self._made[node], user.args[1])

    def _translate(self, node: fx.Node) -> fx.Node:
        variant, op = self._variant, node.target
        if node.op == "get_attr":
            return self._call(node, _DeviceConstant(self._constants[str(op)], variant.device))
        if op is ir.accumulate:
            return self._accumulate(node)
        args: Any
        kwargs: Any
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._made.__getitem__)
        if op in (ir.transfer, ir.offload, ir.store):
            return args[0]  # type: ignore[no-any-return]
        if op is ir.total:
            dtype = node.meta["val"].dtype
            return (
                args[0]
                if args[0].meta["val"].dtype == dtype
                else self._call(node, aten._to_copy.default, args[0], dtype=dtype)
            )
        if op is ir.cut:
            order = None if node.meta["is_view"] else ir.memory_order(node.meta["val"])
            return self._call(node, _cut, args[0], self.start, variant.rows, variant.batch, *node.meta["layout"], order)
        if op is ir.join:
            return self._call(node, _join, args[0], *ir.operand(node).meta["layout"], ir.memory_order(node.meta["val"]))
        if (position := node.meta.get("size_argument")) is not None:
            shape = local_shape(node, variant.rows, variant.batch)
            args = (*args[:position], shape[0] if isinstance(args[position], int) else shape, *args[position + 1 :])
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": variant.device}
        if ir.is_random(node) and variant.is_seeded:
            return self._call(node, SeededOp(op, node.meta["draw"], variant.device), self.seed, *args, **kwargs)
        if ir.keeps_unreduced(node):
            return self._call(node, aten.clone.default, self._call(node, op, *args, **kwargs))  # type: ignore[arg-type]
        if self._prefers_onednn(node):
            return self._onednn(node, args[-2], args[-1], bias=args[0] if len(args) == 3 else None)
        if variant.device.type == "cpu" and not variant.is_for_compiler and (call := self._frugal(node, args, kwargs)):
            return call
        # A cut, a copy or a compiler may have changed the strides on which the traced view relied.
        return self._call(node, aten.reshape.default if op is aten.view.default else op, *args, **kwargs)  # type: ignore[arg-type]

    def _frugal(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Node | None:
        """The same op with fewer page faults, if there is a way."""
        op, variant = node.target, self._variant
        if op in buffers.IN_PLACE and buffers.may_overwrite_first(node, self._own):
            return self._call(node, buffers.IN_PLACE[op], *args, **kwargs)
        if op in buffers.OVER_FIRST and buffers.may_overwrite_first(node, self._own):
            out_overload, out = buffers.OVER_FIRST[op], args[0]
        elif op in buffers.INTO_HUGE_PAGES and buffers.deserves_huge_pages(node, variant.rows / variant.batch):
            shape = local_shape(node, variant.rows, variant.batch)
            out_overload, out = (
                buffers.INTO_HUGE_PAGES[op],
                self._call(node, buffers.huge_empty, shape, node.meta["val"].dtype),
            )
        elif buffers.is_plain_embedding_backward(node) and buffers.deserves_huge_pages(node, 1.0):
            return self._call(node, buffers.huge_embedding_backward, *args)
        else:
            return None
        return self._call(node, out_overload, *args, **kwargs, **{buffers.out_name(out_overload): out})

    def _is_summed_in_place(self, node: fx.Node) -> bool:
        """Whether this matmul goes straight into its running sum, which saves the host a pass over both."""
        is_host_matmul = node.target is aten.mm.default and self._variant.device.type == "cpu"
        if not is_host_matmul or self._variant.is_first or len(node.users) != 1:
            return False
        (user,) = node.users
        return user.target is ir.accumulate and user.meta["val"].dtype == node.meta["val"].dtype

    def _accumulate(self, node: fx.Node) -> fx.Node:
        term, dtype = ir.operand(node), node.meta["val"].dtype
        if self._is_summed_in_place(term):
            left, right = (self._made[value] for value in term.args)  # type: ignore[index]
            if self._prefers_onednn(term):
                return self._onednn(node, left, right, added=self._made[node])
            return self._call(node, aten.addmm_.default, self._made[node], left, right)
        if not self._variant.is_first:
            return self._call(node, aten.add_.Tensor, self._made[node], self._made[term])
        if ir.adopts_first_term(node, self._own):
            return self._made[term]
        return self._call(node, aten._to_copy.default, self._made[term], dtype=dtype)

    def _prefers_onednn(self, node: fx.Node) -> bool:
        variant = self._variant
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or variant.device.type != "cpu":
            return False
        *bias, left, right = operands = node.args
        values = [each.meta["val"] for each in operands]  # type: ignore[union-attr]
        if any(value.dtype is not torch.float32 or 0 in value.stride() for value in values) or any(
            map(ir.is_dynamic, node.all_input_nodes)
        ):
            return False
        (rows, depth), (_, columns) = (local_shape(each, variant.rows, variant.batch) for each in (left, right))  # type: ignore[arg-type]
        if bias and (values[0].shape != (columns,) or not values[0].is_contiguous()):
            return False
        is_dense = values[-1].is_contiguous() or values[-1].t().is_contiguous()
        return is_dense and matmul.prefers_onednn(rows, depth, columns, not values[-2].is_contiguous(), variant.threads)

    def _onednn(
        self, node: fx.Node, left: fx.Node, right: fx.Node, bias: fx.Node | None = None, added: fx.Node | None = None
    ) -> fx.Node:
        linear: Any = torch_compat.onednn_linear()
        weight = self._call(node, aten.t.default, right)
        if added is None:
            return self._call(node, linear.default, left, weight, bias, "none", [], "")
        return self._call(node, linear.binary, left, added, weight, None, "add")


class _DeviceConstant:
    def __init__(self, value: Any, device: torch.device) -> None:
        self.__name__ = "constant"
        self._value = value
        self._device = device

    def __call__(self) -> Any:
        return self._value.to(self._device) if isinstance(self._value, Tensor) else self._value


def _in_order(tensor: Tensor, order: list[int]) -> Tensor:
    """Some kernels silently rely on the memory order that was traced."""
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])


def _cut(whole: Tensor, start: int, rows: int, batch: int, dim: int, outer: int, order: list[int] | None) -> Tensor:
    inner = whole.shape[dim] // (batch * outer)
    if order is None:
        return whole.narrow(dim, start * inner, rows * inner)
    part = whole.unflatten(dim, (outer, batch * inner)).narrow(dim + 1, start * inner, rows * inner)
    return _in_order(part.flatten(dim, dim + 1), order)


def _join(parts: Sequence[Tensor], dim: int, outer: int, order: list[int]) -> Tensor:
    joined = torch.cat([part.unflatten(dim, (outer, part.shape[dim] // outer)) for part in parts], dim + 1)
    return _in_order(joined.flatten(dim, dim + 1), order)
