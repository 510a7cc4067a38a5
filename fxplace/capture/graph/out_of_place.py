"""Makes a piece of the trace functional without tracing it again, where all of its writes are simple.

Most steps write only to tensors that nothing else shares: dropout's noise, a residual sum, a clipped gradient. For
those, each in-place op becomes its out-of-place form, and a write to a slice becomes a scatter. AOTAutograd, which
takes several times as long as the trace did, gets the rest.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.capture.graph.split_at_commits import Subtrace
from fxplace.core import ir, torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import is_contiguous, shape_of, strides_of

aten = torch.ops.aten
ALIASES = (aten.detach.default, aten.alias.default)
_IRREGULAR = {aten.bernoulli_.float: aten.bernoulli.p, aten.normal_.default: aten.normal_functional.default}
_SCATTERS = {aten.slice.Tensor: aten.slice_scatter.default, aten.select.int: aten.select_scatter.default}


class _NotSimple(Exception):
    pass


def rewrite_out_of_place(subtrace: Subtrace, fake_mode: torch_compat.FakeTensorMode) -> fx.Graph | None:
    """A graph in the form that AOTAutograd gives, with a `copy_` into each written input. None if that needs it."""
    try:
        return _Rewriter(subtrace, fake_mode).graph
    except _NotSimple:
        return None


class _Rewriter:
    def __init__(self, subtrace: Subtrace, fake_mode: torch_compat.FakeTensorMode) -> None:
        self.graph = ir.Graph()
        self._fake_mode = fake_mode
        self._present: dict[fx.Node, fx.Node] = {}
        """For each raw node, its value now. A view whose base has been written is missing, and is made again."""
        self._views: dict[fx.Node, list[fx.Node]] = defaultdict(list)
        self._base: dict[fx.Node, fx.Node] = {}
        for node in subtrace.inputs:
            self._present[node] = self.graph.placeholder(node.name)
        inputs, results = dict(self._present), [*subtrace.stored, *subtrace.carried]
        self._inputs = inputs
        self._last_read = {
            _unaliased(source, inputs): position
            for position, node in enumerate(subtrace.nodes)
            for source in node.all_input_nodes
            if node.target not in ALIASES
        } | {_unaliased(node, inputs): len(subtrace.nodes) for node in results}
        for position, node in enumerate(subtrace.nodes):
            if ir.is_mutating(node):
                self._write(node, position)
            elif node.target not in ALIASES and not _is_absent_result(node):
                self._add(node)
        returned = list(map(self._read, results))
        for node, placeholder in inputs.items():
            if self._present[node] is not placeholder:
                self.graph.call_function(aten.copy_.default, (placeholder, self._present[node]))
        self.graph.output(returned)

    def _read(self, node: fx.Node) -> fx.Node:
        node = _unaliased(node, self._inputs)
        if node not in self._present:
            self._present[node] = self._copy(node)
        return self._present[node]

    def _copy(self, node: fx.Node) -> fx.Node:
        copy = self.graph.node_copy(node, self._read)
        copy.meta = {"val": node.meta.get("val"), "custom": {"fxplace": node.meta["tag"]} if "tag" in node.meta else {}}
        return copy

    def _add(self, node: fx.Node) -> None:
        op = node.target
        if node.op == "call_function" and not isinstance(op, torch_compat.OpOverload):
            is_plain = getattr(op, "__module__", None) in ("_operator", "math", "torch") and "val" in node.meta
        else:
            is_plain = node.op == "get_attr" or not (traits.has(op, Trait.HIDDEN_EFFECT) or torch_compat.has_effect(op))
        if not is_plain:
            raise _NotSimple
        if ir.shares_storage(node):
            if not isinstance(node.args[0], fx.Node):  # Backward takes the conjugate of a complex Python number.
                raise _NotSimple
            self._base[node] = _unaliased(ir.operand(node), self._inputs)
            self._views[self._base[node]].append(node)
        self._present[node] = self._copy(node)

    def _write(self, node: fx.Node, position: int) -> None:
        op = _out_of_place(node.target)
        first: Any = node.args[0]
        targets = [_unaliased(each, self._inputs) for each in (first if isinstance(first, list) else [first])]
        if len(set(targets)) < len(targets):
            raise _NotSimple
        for target in targets:
            self._detach_from_base(target, position, may_overlap=len(targets) > 1)
        if op is aten.bernoulli.p and len(node.args) == 1:  # Only the in-place form has a default.
            node.args = (first, 0.5)
        value = self._value(op, node)
        written = self._copy(node)
        written.target, written.meta["val"] = op, value
        for index, target in enumerate(targets):
            result = written
            if isinstance(first, list):
                result = self.graph.call_function(operator.getitem, (written, index))
                result.meta = written.meta | {"val": value[index]}
            self._set(target, result)

    def _set(self, target: fx.Node, result: fx.Node) -> None:
        """A view that still has its base is scattered into it."""
        found, wanted = _form(result.meta["val"]), _form(target.meta["val"])
        if base := self._base.get(target):
            if found[:2] != wanted[:2] or target.target not in _SCATTERS:
                raise _NotSimple
            args, kwargs = fx.node.map_arg((target.args[1:], target.kwargs), self._read)
            whole = self.graph.call_function(_SCATTERS[target.target], (self._read(base), result, *args), kwargs)
            whole.meta = result.meta | {"val": self._value(whole.target, whole)}
            self._set(base, whole)
            return
        if found != wanted:
            raise _NotSimple
        self._present[target] = result
        for view in self._descendants(target):
            self._present.pop(view, None)

    def _value(self, op: Any, node: fx.Node) -> Any:
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda each: each.meta["val"])
        with self._fake_mode, torch.no_grad(), torch_compat.without_autocast():
            return op(*args, **kwargs)

    def _detach_from_base(self, target: fx.Node, position: int, may_overlap: bool) -> None:
        """A view needs its base no more if nothing reads that storage later, but through this view."""
        root = target
        while root in self._base:
            root = self._base[root]
        if root is not target:
            others = {root, *self._descendants(root)} - {target, *self._descendants(target)}
            if root in self._inputs:
                raise _NotSimple
            if any(self._last_read.get(each, -1) >= position for each in others):
                if not is_contiguous(root.meta["val"]) or may_overlap:
                    raise _NotSimple
                return
            self._read(target)
            self._views[self._base.pop(target)].remove(target)

    def _descendants(self, node: fx.Node) -> list[fx.Node]:
        found = list(self._views.get(node, ()))
        for view in found:
            found += self._views.get(view, ())
        return found


def _is_absent_result(node: fx.Node) -> bool:
    """CUDA's attention kernels return None for some of their results."""
    return node.target is operator.getitem and node.meta.get("val") is None and not node.users


def _unaliased(node: fx.Node, inputs: dict[fx.Node, fx.Node]) -> fx.Node:
    while node.target in ALIASES and node not in inputs:
        node = ir.operand(node)
    return node


def _out_of_place(op: Any) -> Any:
    if op in _IRREGULAR:
        return _IRREGULAR[op]
    name, arguments = op.overloadpacket.__name__, torch_compat.schema_of(op).arguments
    other = getattr(getattr(aten, name[:-1], None), torch_compat.overload_name(op) or "default", None)
    writes_first_alone = all(each == arguments[0].name for each in torch_compat.written_arguments(op))
    is_in_place_form = op.namespace == "aten" and name.endswith("_") and other is not None
    if not is_in_place_form or not writes_first_alone or traits.has(op, Trait.HIDDEN_EFFECT):
        raise _NotSimple
    if [(each.name, each.type) for each in torch_compat.schema_of(other).arguments] != [
        (each.name, each.type) for each in arguments
    ]:
        raise _NotSimple
    return other


def _form(tensor: Tensor) -> tuple[object, ...]:
    """An out-of-place op may promote the dtype, or lay its result out in another way."""
    return shape_of(tensor), tensor.dtype, is_contiguous(tensor) or strides_of(tensor)
