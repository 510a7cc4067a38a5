"""Traces equal layers once: an op that meets the same layouts again gets a copy of its first node.

That skips the fake kernel and all its reasoning about sizes, which is most of a trace's time. What the kernel assumed
of the sizes has been noted the first time. Equal nodes share their `val`.
"""

import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxplace.core import ir, torch_compat
from fxplace.core.sizes import SYMBOLIC, depends_on_data


class _First(NamedTuple):
    node: fx.Node
    makers: list[Callable[[], Tensor] | None]
    """For each result. Empty if the op returns the tensor that it writes to."""
    pack: type | None


class _Unrepeatable(Exception):
    pass


class Repeats:
    def __init__(self, tracer: Any) -> None:
        self._tracer = tracer
        self._firsts: dict[Hashable, _First | None] = {}

    def run(self, op: Any, args: Any, kwargs: Any, setting: Hashable, trace: Callable[[], Any]) -> Any:
        """`trace` runs the op under torch's tracer. `setting` has all else that its outcome depends on."""
        operands: list[fx.Node] = []
        try:
            with torch_compat.without_torch_functions():
                key = op, setting, *kwargs, self._signature((*args, *kwargs.values()), operands)
        except _Unrepeatable:
            return trace()
        if first := self._firsts.get(key):
            return self._repeat(first, operands, args)
        last, result = ir.last_node(self._tracer.graph), trace()
        if key not in self._firsts:
            self._firsts[key] = self._learn(op, operands, args, result, last)
        return result

    def _signature(self, value: Any, operands: list[fx.Node]) -> object:
        if isinstance(value, tuple | list):
            return tuple([each if type(each) is int else self._signature(each, operands) for each in value])
        if isinstance(value, Tensor):
            node = torch_compat.traced_node(self._tracer, value)
            if node is None or torch_compat.is_known_constant(self._tracer, value):
                raise _Unrepeatable
            operands.append(node)
            sizes = self._signature((*value.shape, *value.stride(), value.storage_offset()), operands)
            return sizes, value.dtype, torch_compat.device_of_fake(value), value.is_conj(), value.is_neg()
        if isinstance(value, SYMBOLIC):
            if depends_on_data(value):
                raise _Unrepeatable
            return type(value), value.node.expr
        return repr(value)  # It tells 1 from True, and 0.0 from -0.0.

    def _learn(self, op: Any, operands: list[fx.Node], args: Any, result: Any, last: Any) -> _First | None:
        """None unless the op has become one node, whose results follow from layouts alone."""
        nodes = []
        while (last := last.next).op != "root":
            if last.target is not operator.getitem and not isinstance(last.meta.get("val"), SYMBOLIC):
                nodes.append(last)
        if [each.target for each in nodes] != [op] or torch.Tag.inplace_view in op.tags:
            return None
        (node,), read = nodes, list[fx.Node]()
        fx.node.map_arg((node.args, node.kwargs), lambda each: _is_tensor(each) and read.append(each))  # type: ignore[func-returns-value]
        if read != operands or ir.is_data_dependent(node):
            return None
        if ir.is_mutating(node):
            return _First(node, [], None) if isinstance(result, Tensor) and args and result is args[0] else None
        pack = type(result) if isinstance(result, tuple | list) else None
        results = result if pack else [result]
        if not results or not all(isinstance(each, Tensor) or (pack and each is None) for each in results):
            return None
        if any(each is given for each in results if each is not None for given in args):
            return None
        return _First(node, [None if each is None else torch_compat.maker_of_fakes(each) for each in results], pack)

    def _repeat(self, first: _First, operands: list[fx.Node], args: Any) -> Any:
        graph, remaining, value = self._tracer.graph, iter(operands), first.node.meta["val"]
        arguments = fx.node.map_arg(
            (first.node.args, first.node.kwargs), lambda each: next(remaining) if _is_tensor(each) else each
        )
        node = graph.call_function(first.node.target)
        torch_compat.set_arguments(node, *arguments)
        node.meta["val"] = value
        results: Any = [make and make() for make in first.makers] or args[:1]
        if first.pack is None:
            torch_compat.track(self._tracer, results[0], node)
            return results[0]
        for index, result in enumerate(results):
            part = graph.call_function(operator.getitem, (node, index))
            part.meta["val"] = value[index]
            if result is not None:
                torch_compat.track(self._tracer, result, part)
        return first.pack(results)


def _is_tensor(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), Tensor)
