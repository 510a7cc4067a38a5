"""Runs ATen ops in TorchScript's C++ interpreter, which needs no compiler and holds no GIL. Nothing else uses it.

The interpreter's optimiser stays off, so each op is the very kernel that Python would have called.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxplace.core import torch_compat

_MEMORY_FORMATS = (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d)
"""The interpreter knows them by these numbers."""


def is_available() -> bool:
    """TorchScript is deprecated. Without it, each op is called from Python."""
    needed = ((torch, "Graph"), (torch._C, "_create_function_from_graph"), (torch._C, "_set_graph_executor_optimize"))
    return all(hasattr(owner, name) for owner, name in needed)


class TorchScriptFuser:
    def __init__(self, is_host: bool = True) -> None:
        # The caller holds a run's inputs until it returns, and cannot be interrupted. But each tensor that passes
        # between two runs becomes a Python object, which costs as much as a small op. A GPU hides that behind a large
        # op, and has no memory to spare.
        self.longest_run, self.quick_bytes = (96, 2**27) if is_host else (1, 2**26)
        self._accepted: dict[object, bool] = {}

    def accepts(self, node: fx.Node) -> bool:
        if (
            not isinstance(node.target, torch_compat.OpOverload)
            or node.target.namespace == "fxplace"
            or node.meta["is_data_dependent"]
            or not node.users
        ):
            return False
        kinds = fx.node.map_aggregate((node.args, node.kwargs), _type_of)
        key = (node.target, repr(kinds))
        if key not in self._accepted:
            try:
                _Builder(node.all_input_nodes).add(node)
                self._accepted[key] = True
            except (RuntimeError, TypeError):
                self._accepted[key] = False
        return self._accepted[key]

    def fuse(
        self, task: object, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> Callable[..., Sequence[Any]]:
        builder = _Builder(inputs)
        for node in nodes:
            builder.add(node)
        function = builder.finish(outputs)

        def run(_: object, *values: Any) -> Sequence[Any]:
            was_optimizing = torch._C._get_graph_executor_optimize()
            torch._C._set_graph_executor_optimize(False)
            try:
                return function(*values)
            except RuntimeError as error:
                failure = error
            finally:
                torch._C._set_graph_executor_optimize(was_optimizing)
            # The interpreter makes every error a RuntimeError. Run from Python, the op raises what eager would.
            _replay(nodes, dict(zip(inputs, values, strict=True)))
            raise failure

        return run


def _type_of(argument: Any) -> Any:
    if not isinstance(argument, fx.Node):
        return type(argument)
    return type(argument.meta["val"]) if "formula" in argument.meta else fx.Node


def _replay(nodes: Sequence[fx.Node], values: dict[fx.Node, Any]) -> None:
    for node in nodes:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
        values[node] = node.target(*args, **kwargs)  # type: ignore[operator]


class _Builder:
    def __init__(self, inputs: Sequence[fx.Node]) -> None:
        self._graph: Any = torch.Graph()
        self._values: dict[fx.Node, Any] = {
            node: self._graph.addInput().setType(self._input_type(node)) for node in inputs
        }

    @staticmethod
    def _input_type(node: fx.Node) -> Any:
        kinds: dict[type, Any] = {int: torch.IntType, float: torch.FloatType, bool: torch.BoolType}
        return kinds.get(_type_of(node), torch.TensorType).get()

    def add(self, node: fx.Node) -> None:
        if node.target is operator.getitem:
            self._values[node] = self._values[node.args[0]][node.args[1]]  # type: ignore[index]
            return
        schema = torch_compat.schema_of(node.target)
        given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
        inputs = [self._value(given.get(each.name, each.default_value), each) for each in schema.arguments]
        results = self._insert(schema.name, inputs, [each.type for each in schema.returns])
        # The interpreter picks the overload by types. A number in a tensor's place selects the op's scalar form.
        chosen = results[0].node().schema()
        if chosen != str(schema) and not chosen.startswith(f"{schema.name}.Scalar"):
            raise TypeError(f"{schema} would run as {chosen}")
        if isinstance(schema.returns[0].type, torch.ListType):
            results = self._insert("prim::ListUnpack", results, [torch.TensorType.get()] * len(node.meta["val"]))
        elif not all(isinstance(each.type, torch.TensorType) for each in schema.returns):
            raise TypeError(f"{schema} returns more than tensors")
        self._values[node] = results if isinstance(node.meta["val"], tuple | list) else results[0]

    def finish(self, outputs: Sequence[fx.Node]) -> Callable[..., Sequence[Any]]:
        values = [self._values[node] for node in outputs]
        (packed,) = self._insert("prim::TupleConstruct", values, [torch.TupleType([value.type() for value in values])])
        self._graph.registerOutput(packed)
        return torch._C._create_function_from_graph("task", self._graph)

    def _insert(self, kind: str, inputs: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        node = self._graph.insertNode(self._graph.create(kind, inputs, len(types)))
        return [value.setType(each) for value, each in zip(node.outputs(), types, strict=True)]

    def _value(self, value: Any, argument: Any) -> Any:
        return self._typed(value, argument.type, argument.N)

    def _typed(self, value: Any, kind: Any, length: int | None = None) -> Any:
        if isinstance(value, fx.Node):
            return self._values[value]
        if value is None and isinstance(kind, torch.TensorType):  # An undefined tensor, as attention's missing mask is.
            return self._insert("prim::AutogradZero", [], [kind])[0]
        if value is None:
            return self._graph.insertConstant(None)
        kind = kind.getElementType() if isinstance(kind, torch.OptionalType) else kind
        if isinstance(kind, torch.ListType):
            items = value if isinstance(value, list | tuple) else [value] * (length or 1)
            return self._insert(
                "prim::ListConstruct", [self._typed(item, kind.getElementType()) for item in items], [kind]
            )[0]
        if isinstance(value, torch.memory_format):
            value = _MEMORY_FORMATS.index(value)
        return self._graph.insertConstant(float(value) if isinstance(kind, torch.FloatType) else value)
