"""Graphs, with their fake tensors and sizes, and plain records, as a table that JSON can hold.

Each row is a scalar, or a kind followed by the numbers of earlier rows. Reading makes only the kinds that are listed
here or given to it, and looks up only ops that torch has registered. Nothing in a table is evaluated.
"""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx

from fxplace.core import ir, torch_compat
from fxplace.core.sizes import ROWS, START, SYMBOLIC, depends_on_data, expression, shape_of, strides_of

Table = list[Any]
_SCALARS = (type(None), bool, int, float, str)
_SEQUENCES = {each.__name__: each for each in (tuple, list, set, frozenset, torch.Size)}
_NAMED_KINDS = (torch.dtype, torch.layout, torch.memory_format)
_TORCH_NAMES = {str(each): each for each in vars(torch).values() if type(each) in _NAMED_KINDS}
_FUNCTIONS = {each.__name__: each for each in (operator.getitem, *ir.OWN_OPS)}
_LARGEST_CONSTANT = 2**16
"""Elements."""


class NotPlain(Exception):
    """The value has a part that a table cannot hold."""


class Vocabulary:
    def __init__(self, records: Iterable[type], live: Sequence[object] = ()) -> None:
        """`records` are named tuples, dataclasses and enums. A table refers to what is in `live` by position."""
        self.records = {f"{each.__module__}.{each.__name__}": each for each in records}
        self.live = [START, ROWS, ..., *live]


def write(value: object, vocabulary: Vocabulary) -> Table:
    """The last row is `value`."""
    writer = _Writer(vocabulary)
    writer.add([value])
    return writer.table


def read(table: Table, vocabulary: Vocabulary, fake_mode: torch_compat.FakeTensorMode) -> Any:
    """Raises for a table that `write` has not made."""
    reader, values = _Reader(vocabulary, fake_mode), list[Any]()
    for row in table:
        values.append(reader.makers[row[0]](*[values[each] for each in row[1:]]) if type(row) is list else row)
    return values[-1][0]


class _Writer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.table: Table = []
        self._names = {kind: name for name, kind in vocabulary.records.items()}
        self._shared: dict[Hashable, int] = {}
        """Equal values that cannot change have one row."""
        self._known: dict[int, tuple[int, object]] = {}
        """By `id`, with the value, so that its `id` stays its own."""
        self._live = {_identity(each): position for position, each in enumerate(vocabulary.live)}

    def add(self, value: Any) -> int:
        if type(value) in _SCALARS:
            return self._row(value, (type(value), repr(value) if type(value) is float else value))
        if id(value) not in self._known:
            kind, parts = self._taken_apart(value)
            row = [kind, *map(self.add, parts)]
            may_change = isinstance(value, list | set | dict | fx.Node | fx.Graph) or dataclasses.is_dataclass(value)
            self._known[id(value)] = self._row(row, len(self.table) if may_change else tuple(row)), value
        return self._known[id(value)][0]

    def _row(self, row: Any, key: Any) -> int:
        if key not in self._shared:
            self._shared[key] = len(self.table)
            self.table.append(row)
        return self._shared[key]

    def _taken_apart(self, value: Any) -> tuple[str, Iterable[Any]]:
        kind = type(value)
        if (position := self._live.get(_identity(value))) is not None:
            return "live", [position]
        if kind in self._names:
            return self._names[kind], _fields(value)
        if kind in _SEQUENCES.values() or isinstance(value, list):
            name = "list" if isinstance(value, list) else kind.__name__
            return name, sorted(value, key=str) if isinstance(value, set | frozenset) else value
        if isinstance(value, dict):
            return "dict", [*value, *value.values()]
        if isinstance(value, fx.Node):
            meta = {key: each for key, each in value.meta.items() if key != "after"}
            return "node", [value.name, value.op, value.target, value.args, value.kwargs, meta]
        if isinstance(value, fx.Graph):
            own = set(value.nodes)
            orders = {
                node: [each for each in node.meta["after"] if each in own]
                for node in value.nodes
                if "after" in node.meta
            }
            return "graph", [list(value.nodes), orders]
        return _taken_apart(value)


def _identity(value: Any) -> Hashable:
    return value if isinstance(value, sympy.Symbol) else id(value)


def _fields(record: Any) -> Iterable[Any]:
    if isinstance(record, enum.Enum):
        return [record.value]
    if isinstance(record, tuple):
        return record
    return [getattr(record, each.name) for each in dataclasses.fields(record) if each.init]


def _taken_apart(value: Any) -> tuple[str, Iterable[Any]]:
    if isinstance(value, Tensor) and not (value.is_conj() or value.is_neg()):
        if isinstance(value, torch_compat.FakeTensor):
            return "fake", [
                shape_of(value),
                strides_of(value),
                expression(value.storage_offset()),
                value.dtype,
                value.device,
            ]
        if value.numel() <= _LARGEST_CONSTANT and value.is_contiguous():
            return "tensor", [value.flatten().tolist(), value.shape, value.dtype, value.device]
    elif isinstance(value, SYMBOLIC) and not depends_on_data(value):
        return "size", [type(value).__name__, value.node.expr]
    elif isinstance(value, sympy.Basic) and not isinstance(value, sympy.Symbol):
        if isinstance(value, sympy.Rational):
            return "rational", [int(value.p), int(value.q)]
        if isinstance(value, sympy.Float):
            return "real", [float(value)]
        if torch_compat.size_functions().get(type(value).__name__) is type(value):
            return "formula", [type(value).__name__, *value.args]
    elif isinstance(value, torch_compat.OpOverload):
        return "op", [value.namespace, value.overloadpacket.__name__, torch_compat.overload_name(value)]
    elif isinstance(value, (*_NAMED_KINDS, torch.device)):
        return "device" if isinstance(value, torch.device) else "torch", [str(value)]
    elif isinstance(value, np.ndarray | np.float64) and value.dtype == np.float64:
        return "array", [value.shape, *value.flatten().tolist()]
    elif isinstance(value, complex):
        return "complex", [value.real, value.imag]
    elif _FUNCTIONS.get(name := getattr(value, "__name__", "")) is value:
        return "function", [name]
    raise NotPlain(type(value).__name__)


class _Reader:
    def __init__(self, vocabulary: Vocabulary, fake_mode: torch_compat.FakeTensorMode) -> None:
        self._fake_mode, self._graph = fake_mode, ir.Graph()
        self.makers: dict[str, Callable[..., Any]] = {
            **vocabulary.records,
            **{name: lambda *parts, kind=kind: kind(parts) for name, kind in _SEQUENCES.items()},
            "dict": lambda *parts: dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)),
            "live": vocabulary.live.__getitem__,
            "node": self._node,
            "graph": self._whole_graph,
            "fake": self._fake,
            "tensor": lambda data, shape, dtype, device: torch.tensor(data, dtype=dtype, device=device).view(shape),
            "size": functools.partial(torch_compat.symbolic_value, fake_mode.shape_env),
            "rational": lambda top, bottom: sympy.Rational(operator.index(top), operator.index(bottom)),
            "real": lambda value: sympy.Float(float(value)),
            "formula": _formula,
            "op": _op,
            "torch": _TORCH_NAMES.__getitem__,
            "device": torch.device,
            "array": lambda shape, *data: np.array(data, dtype=np.float64).reshape(shape)[()],
            "complex": complex,
            "function": _FUNCTIONS.__getitem__,
        }
        self._sizes: dict[Any, Any] = {}

    def _node(self, name: str, op: str, target: Any, args: Any, kwargs: Any, meta: dict[str, Any]) -> fx.Node:
        """Its words end up in generated code."""
        is_call = isinstance(target, torch_compat.OpOverload) or target in _FUNCTIONS.values()
        if op not in (["call_function"] if is_call else ["placeholder", "get_attr", "output"]):
            raise NotPlain(op)
        if not all(word.isidentifier() for word in (name, *kwargs, *[target] * (not is_call))):
            raise NotPlain(name)
        node = self._graph.create_node(op, target, args, kwargs, name)
        node.meta = meta
        return node

    def _whole_graph(self, _: list[fx.Node], orders: dict[fx.Node, list[fx.Node]]) -> fx.Graph:
        for node, earlier in orders.items():
            node.meta["after"] = earlier
        graph, self._graph = self._graph, ir.Graph()
        return graph

    def _fake(self, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
        shape, strides = (list(map(self._size, each)) for each in (shape, strides))
        return torch_compat.new_fake(self._fake_mode, shape, strides, self._size(offset), dtype, device)

    def _size(self, size: Any) -> Any:
        if type(size) is not int and size not in self._sizes:
            self._sizes[size] = torch_compat.symbolic_value(self._fake_mode.shape_env, "SymInt", size)
        return self._sizes.get(size, size)


def _formula(name: str, *parts: Any) -> Any:
    """A condition is kept as it stands: sympy would decide it, taking each size to be positive."""
    kind, parts = torch_compat.size_functions()[name], tuple(sympy.sympify(each, strict=True) for each in parts)
    return kind(*parts, evaluate=False) if issubclass(kind, sympy.Rel) else kind(*parts)


def _op(namespace: str, name: str, overload: str) -> Any:
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload)
    if not isinstance(op, torch_compat.OpOverload):
        raise NotPlain(name)
    return op
