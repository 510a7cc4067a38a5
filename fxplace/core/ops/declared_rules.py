"""The split rules that users declare for their own ops."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch

from fxplace.core import torch_compat
from fxplace.errors import FxplaceError


class DeclaredRule(NamedTuple):
    inputs: tuple[tuple[str, int], ...]
    """The arguments that are cut, by name, each with its dimension."""
    outputs: tuple[int | Literal["sum"], ...]
    text: str


_rules: dict[Any, list[DeclaredRule]] = {}


def split_rule(op: Any, inputs: Sequence[int | None], outputs: Sequence[int | Literal["sum"]]) -> None:
    """Declare one way in which a custom op runs on part of its tensors. Call it again for another way.

    `inputs` has a dimension for each tensor argument, or None for one that stays whole. `outputs` has a dimension
    for each result, or "sum" for one term of a sum. The first real call checks the rule, and raises `MismatchError`.
    """
    overload = _overload_of(op)
    schema, text = torch_compat.schema_of(overload), f"split_rule({overload}, {inputs!r}, {outputs!r})"
    names = [each.name for each in schema.arguments if "Tensor" in str(each.type)]
    if schema.is_mutable or any(each.alias_info or str(each.type) != "Tensor" for each in schema.returns):
        raise FxplaceError(f"{text}: the op must write to no argument, and return only new tensors, not in a list.")
    if torch.Tag.nondeterministic_seeded in overload.tags:
        raise FxplaceError(f"{text}: the op is random, so no rule can be checked. Pass it the random values.")
    if not _is_list_of(inputs, len(names), None) or set(inputs) <= {None}:
        raise FxplaceError(
            f"{text}: `inputs` needs a dimension or None for each of {', '.join(names)}, and at least one dimension."
        )
    if not _is_list_of(outputs, len(schema.returns), "sum"):
        raise FxplaceError(f'{text}: `outputs` needs a dimension or "sum" for each of {len(schema.returns)} results.')
    cut = tuple((name, dim) for name, dim in zip(names, inputs, strict=True) if dim is not None)
    if (rule := DeclaredRule(cut, tuple(outputs), text)) not in _rules.setdefault(overload, []):
        _rules[overload].append(rule)


def rules_of(op: Any) -> Sequence[DeclaredRule]:
    """`op` is any target of a node."""
    return _rules.get(op, ()) if isinstance(op, torch_compat.OpOverload) else ()


def common_size(shapes: Sequence[tuple[Sequence[Any], int]]) -> Any:
    """The one size that these tensors have along their dimensions. None if they have no such size."""
    sizes = {shape[dim] if -len(shape) <= dim < len(shape) else None for shape, dim in shapes}
    return sizes.pop() if len(sizes) == 1 else None


def _overload_of(op: Any) -> Any:
    overload = torch_compat.overload_of_custom_op(op)
    overload = getattr(overload, "default", overload)
    if not isinstance(overload, torch_compat.OpOverload) or overload.namespace in ("aten", "fxplace"):
        raise FxplaceError(
            f"split_rule: {op!r} is not a custom op. Pass what `torch.library.custom_op` returns, or "
            "`torch.ops.namespace.name`, with its overload if it has several."
        )
    return overload


def _is_list_of(dims: object, count: int, other: object) -> bool:
    is_list = isinstance(dims, list | tuple) and len(dims) == count
    return is_list and all(type(each) is int or each == other for each in dims)  # type: ignore[attr-defined]
