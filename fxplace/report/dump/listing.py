"""A graph as text: a line for each node, or a Python function."""

import keyword
import math
import operator
import re
from typing import Any

import torch
from torch import fx

from fxplace.config.units import format_bytes
from fxplace.core import ir
from fxplace.core.script import Script
from fxplace.core.torch_compat import OpOverload
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.wording import module_label, printable

PASS_HEADING = "# fxplace graph after "
_PRELUDE = '''"""The placed step, for reading. Shapes are those of the whole batch.

A comment gives the device, phase, module and source line of the statements below it.
"""

import operator

import torch

from fxplace.core import ir

aten = torch.ops.aten

'''


def as_pass_listing(name: str, graph: fx.Graph, script: Script) -> str:
    """Each line stands alone, for `grep` and `diff`."""
    lines = [f"{PASS_HEADING}{name}", "# name: type = op(arguments)  # device | phase | module | source | notes"]
    for node in ir.values(graph):
        value = f"input({_input_name(node, script)!r})" if node.op == "placeholder" else _expression(node)
        remarks = filter(None, [_place(node), _notes(node), _task(node)])
        lines.append(f"{node.name}: {_type(node.meta.get('val'))} = {value}  # {' | '.join(remarks)}")
    return "\n".join([*lines, f"return {_literal(graph.output_node().args[0])}", ""])


def python_listing(plan: CompiledPlan) -> str:
    graph = plan.graph_at_its_sizes()
    lines = [_PRELUDE, "def step("]
    for node in graph.find_nodes(op="placeholder"):
        name = printable(_input_name(node, plan.script))
        lines.append(f"    {node.name}: {_type(node.meta.get('val'))!r},  # {name} on {_devices(node)}")
    lines += ["    constants=None,", "):"]
    heading = None
    for node in ir.values(graph):
        if node.op == "placeholder":
            continue
        if _place(node) != heading:
            heading = _place(node)
            lines += ["", f"    # {heading}"]
        notes = _notes(node)
        statement = f"    {node.name}: {_type(node.meta.get('val'))!r} = {_expression(node)}"
        lines.append(f"{statement}  # {notes}" if notes else statement)
    return "\n".join([*lines, "", f"    return {_literal(graph.output_node().args[0])}", ""])


def _input_name(node: fx.Node, script: Script) -> str:
    read = node.meta["read"]
    if read.kind == "number":
        return f"number {read.index}"
    slot = script.slots[int(read.index)]
    return f"{slot.name}.grad" if read.kind == "grad" else slot.name


def _devices(node: fx.Node) -> str:
    return ", ".join(ir.devices_of(node)) if "device" in node.meta else "-"


def _place(node: fx.Node) -> str:
    meta = node.meta
    return f"{_devices(node)} | {meta['phase']} | {module_label(meta['module'])} | {printable(meta['source']) or '-'}"


def _notes(node: fx.Node) -> str:
    notes = []
    if node.target is ir.transfer:
        notes.append(f"{_devices(ir.operand(node))} -> {_devices(node)}, {format_bytes(ir.nbytes(node))}")
    layout = node.meta.get("layout")
    if isinstance(layout, ir.Split):
        notes.append(f"split along {layout.dim}")
    elif layout is not None:
        notes.append("partial sum" if layout is ir.PARTIAL else "each micro-batch")
    if node.meta.get("is_recomputed"):
        notes.append("recomputed")
    return "; ".join(notes)


def _task(node: fx.Node) -> str:
    """What the passes before and after placement decide."""
    facts = [f"pinned to {', '.join(node.meta['pin'])}"] if node.meta.get("pin") else []
    return "; ".join(facts + [f"{key} {node.meta[key]}" for key in ("layer", "task") if key in node.meta])


def _type(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dtype = re.sub("float|int", lambda word: word[0][0], str(value.dtype).removeprefix("torch."))
        return f"{dtype}[{', '.join(map(str, value.shape))}]"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_type, value))})"
    return "None" if value is None else type(value).__name__


def _expression(node: fx.Node) -> str:
    if node.op == "get_attr":
        return f"constants[{node.target!r}]"
    if node.target is operator.getitem:
        return f"{_literal(node.args[0])}[{_literal(node.args[1])}]"
    arguments = list(map(_literal, node.args))
    for key, value in node.kwargs.items():
        arguments.append(f"**{{{key!r}: {_literal(value)}}}" if keyword.iskeyword(key) else f"{key}={_literal(value)}")
    return f"{_function(node.target)}({', '.join(arguments)})"


def _function(target: Any) -> str:
    if target in ir.OWN_OPS:
        return f"ir.{target.__name__}"
    if not isinstance(target, OpOverload):
        return f"{(target.__module__ or 'torch').removeprefix('_')}.{target.__name__}"
    namespace, *names = str(target).split(".")
    path = "aten" if namespace == "aten" else "torch.ops"
    for name in names if namespace == "aten" else [namespace, *names]:
        path = f"getattr({path}, {name!r})" if keyword.iskeyword(name) else f"{path}.{name}"
    return path


def _literal(value: Any) -> str:
    if isinstance(value, fx.Node):
        return value.name
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, torch.device):
        return f"torch.device({str(value)!r})"
    if isinstance(value, float) and not math.isfinite(value):
        return f"float({str(value)!r})"
    # The default repr is no Python, and holds an address that differs from run to run.
    return repr(f"<{type(value).__name__}>") if repr(value).startswith("<") else repr(value)
