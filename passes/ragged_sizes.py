"""Lets each rank's rows keep sizes of their own, such as the length that the rank has padded them to."""

import operator
from typing import Any, NoReturn

from torch import fx

from fxplace.core import ir
from fxplace.core.sizes import expression, varies
from fxplace.errors import PlacementError
from fxplace.passes.support.context import Context


def keep_sizes_apart(graph: fx.Graph, context: Context) -> None:
    """Make each micro-batch work out for itself what follows from such a size, as a mask or the positions do.

    Needs the batch split. Afterwards nothing that runs once depends on such a size. A step that mixes rows of different
    sizes has no result in eager, and is refused.
    """
    ragged = context.script.ragged
    cause: dict[fx.Node, tuple[fx.Node, Any]] = {}
    for node in ir.values(graph) if ragged else ():
        formulas = [expression(each) for each in ir.plain_arguments(node) if varies(each)]
        own = ragged & ir.symbols_of(node).union(*(getattr(each, "free_symbols", ()) for each in formulas))
        if node.target in (ir.join, ir.total):
            if own:
                reader = next(iter(node.users))
                _refuse(reader if node.target is ir.join else node, ir.op_name(reader), min(own, key=str), context)
            continue
        for count in _counts_of_elements(node, context):
            for symbol in ragged & count.free_symbols:
                _refuse(node, ir.op_name(node), symbol, context)
        inherited = next((cause[source] for source in node.all_input_nodes if source in cause), None)
        if not ir.runs_per_microbatch(node) and (own or inherited):
            origin, symbol = cause[node] = inherited or (node, min(own, key=str))
            if node.op == "placeholder" or node.target in (ir.store, ir.update):
                _refuse(origin, ir.op_name(origin), symbol, context)
            node.meta["layout"] = ir.OPAQUE


def _counts_of_elements(node: fx.Node, context: Context) -> list[Any]:
    """Its numbers that count over the whole batch, as the divisor of a mean does."""
    if node.target is operator.getitem or node.meta.get("size_argument") is not None:
        return []
    numbers = [expression(each) for each in (*node.args, *node.kwargs.values()) if varies(each)]
    return [each for each in numbers if context.batch_size in getattr(each, "free_symbols", ())]


def _refuse(node: fx.Node, op: str, symbol: Any, context: Context) -> NoReturn:
    name = next(variable.name for variable in context.script.variables if variable.symbol == symbol)
    raise PlacementError(
        f"{node.meta['source']}: `{op}` mixes the samples of all ranks, and `{name}` differs between them. Pad it to "
        "one size on every rank, or reduce over it first, as a masked sum does."
    )
