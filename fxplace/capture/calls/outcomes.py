"""What a torch call returns and changes, found on fake tensors."""

import enum
import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import Form
from fxplace.core import torch_compat
from fxplace.core.ops import counted_ops, traits
from fxplace.core.ops.traits import Trait
from fxplace.core.wrappers import Wrapping, is_wrapper, parts_of

aten = torch.ops.aten
_ITSELF_BY_CHANCE = (
    *(Tensor.contiguous, Tensor.sum_to_size),
    *(Tensor.resolve_conj, torch.resolve_conj, Tensor.resolve_neg, torch.resolve_neg),
)
"""Whether they return their argument depends on how it lies in memory, and one tape should serve for all ways."""
_BATCH_NORMS = (aten.native_batch_norm, aten.cudnn_batch_norm, aten.miopen_batch_norm)
_CONVOLUTIONS = (aten.convolution, aten.convolution_backward, aten._grouped_mm)


class TensorMeta(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool = False
    is_leaf: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad, tensor.is_leaf)

    def dense(self, requires_grad: bool = False) -> "TensorMeta":
        strides = torch_compat.contiguous_strides(self.shape)
        return TensorMeta(self.shape, strides, self.dtype, requires_grad, not requires_grad)

    def with_history(self) -> "TensorMeta":
        return self._replace(requires_grad=True, is_leaf=False)


class Result(NamedTuple):
    layout: TensorMeta
    shares: int | None = None
    """The operand whose memory it shares."""
    is_view: bool = False
    """Whether autograd knows of that, as it does not for `detach`."""
    is_operand: bool = False


class Kind(enum.Enum):
    ONE = enum.auto()
    MANY = enum.auto()
    NOTHING = enum.auto()
    FACT = enum.auto()
    """It returns no tensor and changes none, so it is not recorded."""
    ITSELF = enum.auto()
    NEEDS_VALUES = enum.auto()
    NEEDS_FLAGS = enum.auto()


@dataclass(slots=True)
class Outcome:
    """Operands are counted among the call's tensors."""

    form: Form
    kind: Kind
    results: Sequence[Result] = ()
    value: Any = None
    """For a fact, the fact. For many results, what packs them."""
    writes: Sequence[int] = ()
    changes: Sequence[tuple[int, TensorMeta]] = ()
    edges: Sequence[int] = ()
    """The operands to which it passes gradients."""
    draws: bool = False
    reads_flags: bool = False


def run_op(op: Any, args: Any, kwargs: Any) -> Any:
    if op is aten._grouped_mm.default and args[0].dtype is not torch.bfloat16 and len(args) <= 3:
        return counted_ops.grouped_mm(*(*args, None)[:3])  # Its fake kernel takes only bfloat16.
    return op(*args, **kwargs)


def reads_flags(op: Any) -> bool:
    is_dense = traits.has(op, Trait.MATMUL | Trait.ATTENTION) or op.overloadpacket in (*_CONVOLUTIONS, *_BATCH_NORMS)
    return is_dense or op.namespace not in ("aten", "prim")


class _Spy(torch_compat.TorchDispatchMode):
    """Versions do not show every write, so it goes by the ops' schemas."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.written: set[object] = set()
        self.draws = self.reads_flags = self.has_effect = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented
        formals, kwargs = torch_compat.schema_of(op).arguments, kwargs or {}
        given = dict(zip((each.name for each in formals), args, strict=False)) | kwargs
        names = torch_compat.written_arguments(op)
        if op.overloadpacket in _BATCH_NORMS and given["training"]:
            names += ["running_mean", "running_var"]
        if torch.Tag.inplace_view not in op.tags:
            changed = torch_compat.tree_leaves([given.get(name) for name in names])
            self.written.update(each.untyped_storage() for each in changed if isinstance(each, Tensor))
        self.draws |= traits.draws(op, given)
        self.reads_flags |= reads_flags(op)
        self.has_effect |= op.namespace != "prim" and not torch_compat.schema_of(op).returns
        return run_op(op, args, kwargs)


class _History(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, leaf: Tensor) -> Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(context: Any, *grads: Tensor) -> Tensor:
        return grads[0]


def operands_like(layouts: Sequence[TensorMeta], device: torch.device) -> tuple[list[Tensor], list[Tensor]]:
    """Also returns the leaf behind each."""
    leaves = [
        torch.empty_strided(each.shape, each.strides, dtype=each.dtype, device=device).requires_grad_(
            each.requires_grad
        )
        for each in layouts
    ]
    with torch.enable_grad():
        pairs = zip(leaves, layouts, strict=True)
        return [leaf if each.is_leaf else _History.apply(leaf) for leaf, each in pairs], leaves  # type: ignore[no-untyped-call]


def observe(
    form: Form, operands: list[Tensor], leaves: list[Tensor], numbers: Sequence[Any], device: torch.device
) -> Outcome:
    before = list(map(TensorMeta.of, operands))
    args, kwargs = form.filled(operands, numbers)
    with form.ambient.applied(device), _Spy() as spy:
        returned = portable.call(form.function, args, kwargs, device)
    parts, pack = ([returned], None) if _is_plain(returned) else _unpacked(returned)
    if any(each.layout is not torch.strided for each in parts):
        raise UnplaceableResultError("a sparse tensor")
    outcome = Outcome(form, Kind.ONE if pack is None else Kind.MANY if parts else Kind.NOTHING, value=pack)
    outcome.results = [_result(each, operands) for each in parts]
    outcome.writes = [index for index, each in enumerate(operands) if each.untyped_storage() in spy.written]
    after = list(map(TensorMeta.of, operands))
    outcome.changes = [(index, new) for index, new in enumerate(after) if _differ(new, before[index])]
    made = [each for each, result in zip(parts, outcome.results, strict=True) if not result.is_operand]
    written = [operands[index] for index in outcome.writes] if form.ambient.has_grad else []
    outcome.edges = _edges([*made, *written], leaves)
    outcome.draws, outcome.reads_flags = spy.draws, spy.reads_flags
    if not (outcome.writes or outcome.changes or spy.has_effect):
        if not parts and (returned is not None or form.name == "__get__"):
            outcome.kind, outcome.value = Kind.FACT, returned
        elif pack is None and outcome.results[0].is_operand:
            if form.function in _ITSELF_BY_CHANCE or "memory_format" in kwargs:
                layout = outcome.results[0].layout
                outcome.results = [Result(layout.with_history() if layout.requires_grad else layout, 0, True)]
                outcome.edges = [0] * layout.requires_grad
            else:
                outcome.kind, outcome.value = Kind.ITSELF, outcome.results[0].shares
    return outcome


class UnplaceableResultError(Exception):
    pass


def _differ(new: TensorMeta, old: TensorMeta) -> bool:
    return (new.requires_grad, new.is_leaf) != (old.requires_grad, old.is_leaf) or repr(new) != repr(old)


def tensors_in_result(returned: Any) -> list[Tensor]:
    return [returned] if _is_plain(returned) else _unpacked(returned)[0]


def _is_plain(value: object) -> bool:
    return isinstance(value, Tensor) and not is_wrapper(type(value))


def _unpacked(returned: Any) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    if type(returned) in (tuple, list) and all(map(_is_plain, returned)):
        return list(returned), type(returned)
    leaves, tree = torch_compat.tree_flatten(returned)
    tensors = [each for each in leaves if isinstance(each, Tensor)]
    for wrapper in (each for each in tensors if is_wrapper(type(each)) and each.requires_grad):
        raise UnplaceableResultError(f"a {type(wrapper).__name__} that needs a gradient")
    forms = [_Packing.of(each) if isinstance(each, Tensor) else each for each in leaves]
    return [part for each in tensors for part in parts_of(each).values()], functools.partial(_packed, tree, forms)


class _Packing(NamedTuple):
    around: Callable[[list[Tensor]], Tensor]
    parts: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Packing":
        return cls(Wrapping(tensor) if is_wrapper(type(tensor)) else operator.itemgetter(0), len(parts_of(tensor)))


def _packed(tree: Any, forms: list[Any], tensors: list[Tensor]) -> Any:
    rest = iter(tensors)
    return tree.unflatten(
        [each.around(list(itertools.islice(rest, each.parts))) if type(each) is _Packing else each for each in forms]
    )


def _result(tensor: Tensor, operands: list[Tensor]) -> Result:
    storage = tensor.untyped_storage()
    shares = next((index for index, each in enumerate(operands) if each.untyped_storage() is storage), None)
    if shares is None:
        return Result(TensorMeta.of(tensor))
    return Result(TensorMeta.of(tensor), shares, torch_compat.is_autograd_view(tensor), tensor is operands[shares])


def _edges(tensors: list[Tensor], leaves: list[Tensor]) -> list[int]:
    nodes: list[Any] = [each.grad_fn for each in tensors if each.grad_fn]
    seen = set(nodes)
    for node in nodes:
        earlier = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= earlier
        nodes += earlier
    reached = {id(node.variable) for node in nodes if hasattr(node, "variable")}
    return [index for index, leaf in enumerate(leaves) if id(leaf) in reached]
