"""Turns a task into one Python function that frees each value at its last use.

A fuser may take over runs of ATen ops. fx writes the source, which holds only ops and integers: every other
object, and so all of the user's text, is bound as a constant.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import fx

from fxplace.codegen.rng import Draws
from fxplace.codegen.specialize import Specialization
from fxplace.core import ir
from fxplace.core.sizes import Extent
from fxplace.core.torch_compat import OpOverload

TaskFunction = Callable[[list[Any], Extent, Draws], tuple[list[Any], dict[int, Any]]]
"""Takes its input bundles, which it empties, its extent and its draws. Returns its bundles and stored values."""


class Fuser(Protocol):
    longest_run: int
    quick_bytes: int
    """A run may be longer, for as long as it has touched no more than this."""

    def accepts(self, node: fx.Node) -> bool: ...

    def fuse(
        self, task: Specialization, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> Callable[..., Sequence[Any]]:
        """One function that computes `outputs` from the task's extent and `inputs`."""


def lower(task: Specialization, joined: Sequence[int], fuser: Fuser | None) -> TaskFunction:
    """`joined` gives, for each input bundle, how many micro-batches' worth of it arrive, or 0 for just the one."""
    graph, constants = fx.Graph(), dict[str, Any]()
    inputs = graph.placeholder("inputs")
    made = {task.extent: graph.placeholder("extent"), task.draws: graph.placeholder("draws")}

    def argument(value: Any) -> Any:
        if isinstance(value, fx.Node):
            return made[value]
        if value is None or type(value) in (int, bool):
            return value
        constants[name := f"constant_{len(constants)}"] = value
        return graph.create_node("get_attr", name)

    def call(target: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((tuple(args), kwargs), argument)
        if isinstance(target, OpOverload) or target is operator.getitem:
            return graph.call_function(target, args, kwargs)
        return graph.call_function(operator.call, (argument(target), *args), kwargs)

    def unpack(values: Sequence[fx.Node], packed: fx.Node) -> None:
        made.update({value: graph.call_function(operator.getitem, (packed, at)) for at, value in enumerate(values)})

    for values, count in zip([*task.inputs, *task.sums], [*joined, *[0] * len(task.sums)], strict=True):
        unpack(
            values,
            graph.call_function(_pop_joined, (inputs, count)) if count else graph.call_method("pop", (inputs, 0)),
        )
    for run in _runs(task.graph, fuser):
        if fuser is None or len(run) == 1:
            for node in run:
                made[node] = call(node.target, node.args, node.kwargs)
            continue
        members = set(run)
        reads = list({value: None for node in run for value in node.all_input_nodes if value not in members})
        outputs = [node for node in run if any(user not in members for user in node.users)]
        unpack(outputs, call(fuser.fuse(task, run, reads, outputs), [task.extent, *reads], {}))
    bundles, stored = task.results()
    graph.output(fx.node.map_arg(([tuple(values) for values in bundles], stored), made.__getitem__))
    return fx.GraphModule(constants, graph).forward


def _pop_joined(inputs: list[Any], count: int) -> list[tuple[Any, ...]]:
    """Each value of a bundle, as its micro-batches."""
    return list(zip(*(inputs.pop(0) for _ in range(count)), strict=True))


def _runs(graph: fx.Graph, fuser: Fuser | None) -> list[list[fx.Node]]:
    """The calls, in runs that the fuser accepts and single ones that it does not."""
    calls = [node for node in graph.nodes if node.op == "call_function"]
    if fuser is None:
        return [calls]
    runs: list[list[fx.Node]] = []
    run: dict[fx.Node, None] = {}
    touched = 0
    for node in calls:
        is_picking = node.target is operator.getitem
        is_free = is_picking or ir.is_view(node)
        own = 0 if is_free else sum(each.meta["bytes"] for each in (node, *node.all_input_nodes))
        is_accepted = node.args[0] in run if is_picking else "formula" not in node.meta and fuser.accepts(node)
        if is_accepted and (is_picking or len(run) < fuser.longest_run or touched + own < fuser.quick_bytes):
            run[node] = None
            touched += own
        elif is_accepted or any(value in run for value in node.all_input_nodes):
            runs += [[*run]] if is_accepted else [[*run], [node]]
            run, touched = ({node: None}, own) if is_accepted else ({}, 0)
        else:  # It needs nothing from the open run, so it goes first and the run stays whole.
            runs.append([node])
    return [each for each in (*runs, [*run]) if each]
