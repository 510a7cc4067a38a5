"""Turns a task into one Python function that frees each value at its last use.

A fuser may take over runs of ATen ops. The generated source holds only names that are made here: every other
object, and so all of the user's text, is bound as a constant.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol

from torch import fx

from fxplace.codegen.specialize import Specialization
from fxplace.core import ir
from fxplace.core.sizes import Extent

TaskFunction = Callable[[list[Any], Extent, int], tuple[list[Any], dict[int, Any]]]
"""Takes its input bundles, which it empties, its extent and a seed. Returns its bundles and stored values."""


class Fuser(Protocol):
    longest_run: int
    quick_bytes: int
    """A run may be longer, for as long as it has touched no more than this."""

    def accepts(self, node: fx.Node) -> bool: ...

    def fuse(
        self, task: Specialization, nodes: list[fx.Node], inputs: list[fx.Node], outputs: list[fx.Node]
    ) -> Callable[..., Sequence[Any]]:
        """One function that computes `outputs` from the task's extent and `inputs`."""


class _Statement(NamedTuple):
    results: list[fx.Node]
    reads: list[fx.Node]
    code: str


def lower(task: Specialization, joined: Sequence[int], fuser: Fuser | None) -> TaskFunction:
    """`joined` gives, for each input bundle, how many micro-batches' worth of it arrive, or 0 for just the one."""
    source = _Source()
    statements = []
    for run in _runs(task.graph, fuser):
        if fuser is None or len(run) == 1:
            statements += [source.call(node) for node in run]
            continue
        members = set(run)
        inputs = list({value: None for node in run for value in node.all_input_nodes if value not in members})
        outputs = [node for node in run if any(user not in members for user in node.users)]
        function = source.bind(fuser.fuse(task, run, inputs, outputs))
        statements.append(
            _Statement(
                outputs,
                [task.extent, *inputs],
                f"[{source.names(outputs)}] = {function}({source.names([task.extent, *inputs])})",
            )
        )
    lines = [f"def task(inputs, {source.names([task.extent, task.seed])}):"]
    position = 0
    for values, count in zip([*task.inputs, *task.sums], [*joined, *[0] * len(task.sums)], strict=True):
        taken = f"zip(*inputs[{position}:{position + count}])" if count else f"inputs[{position}]"
        lines.append(f"    [{source.names(values)}] = {taken}")
        position += count or 1
    lines.append("    inputs.clear()")
    returned = set(task.graph.output_node().all_input_nodes)
    last_use = {value: statement.code for statement in statements for value in (*statement.results, *statement.reads)}
    for statement in statements:
        dead = [
            value
            for value in (*statement.reads, *statement.results)
            if last_use[value] is statement.code and value not in returned
        ]
        lines.append(f"    {statement.code}" + (f"; del {source.names(dead)}" if dead else ""))
    returned_bundles, by_key = task.results()
    bundles = ", ".join(f"({source.names(values)},)" for values in returned_bundles)
    stored = ", ".join(f"{key}: {source.names([value])}" for key, value in by_key.items())
    lines.append(f"    return [{bundles}], {{{stored}}}")
    exec(compile("\n".join(lines), "<fxplace task>", "exec"), source.scope)
    function_: TaskFunction = source.scope.pop("task")
    return function_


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


class _Source:
    def __init__(self) -> None:
        self.scope: dict[str, Any] = {}
        self._names: dict[fx.Node, str] = {}

    def names(self, values: Iterable[fx.Node]) -> str:
        return ", ".join(self._names.setdefault(value, f"v{len(self._names)}") for value in values)

    def bind(self, constant: object) -> str:
        name = f"c{len(self.scope)}"
        self.scope[name] = constant
        return name

    def call(self, node: fx.Node) -> _Statement:
        arguments = [
            *map(self._argument, node.args),
            *(f"{key}={self._argument(value)}" for key, value in node.kwargs.items()),
        ]
        return _Statement(
            [node], node.all_input_nodes, f"{self.names([node])} = {self.bind(node.target)}({', '.join(arguments)})"
        )

    def _argument(self, value: Any) -> str:
        if isinstance(value, fx.Node):
            return self.names([value])
        if isinstance(value, list | tuple) and any(isinstance(each, fx.Node | list | tuple) for each in value):
            return f"[{', '.join(map(self._argument, value))}]"
        return self.bind(list(value) if isinstance(value, list) else value)
