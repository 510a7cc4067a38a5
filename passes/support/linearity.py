"""Which ops can be applied to each term of a sum, in place of the sum."""

from collections.abc import Sequence

from torch import fx

from fxplace.core import ir
from fxplace.passes.support.split_rules import is_zeros

_IN_THE_FIRST = {"sum", "neg", "clone", "_to_copy", "slice_backward", "select_backward", "embedding_dense_backward"}
_IN_ALL_TOGETHER = {"add", "sub", "cat", "stack"}
_IN_EITHER = {"mul", "mm", "bmm"}
_SCATTERING = {"index_put", "index_add", "scatter_add"}


def is_linear(node: fx.Node, is_term: Sequence[bool]) -> bool:
    """`is_term` says, for each tensor argument, whether it is a term. The others are the same for every term."""
    if not ir.is_aten(node) or not all(each.is_floating_point() for each in ir.tensors_of(node)):
        return False
    name, is_only_first = ir.op_name(node), is_term[0] and sum(is_term) == 1
    if name in _IN_ALL_TOGETHER:
        return all(is_term) and (len(is_term) > 1 or name in ("cat", "stack"))
    if name in _SCATTERING:
        return is_zeros(ir.operand(node)) and is_term[-1] and sum(is_term) == 1
    if name == "div":
        return is_only_first and ir.arguments(node).get("rounding_mode") is None
    if name in _IN_EITHER:
        return sum(is_term) == 1
    is_view = ir.is_view(node) and not isinstance(node.meta["val"], tuple | list) and "dtype" not in ir.arguments(node)
    return is_only_first and (is_view or name in _IN_THE_FIRST)
