"""Checks what every pass must leave true."""

import operator

from torch import fx

from fxplace.config.rules import PHASES
from fxplace.core import ir


class VerificationError(AssertionError):
    """A fault in fxplace, not in the user's step."""


def verify(graph: fx.Graph, after: str, done: set[str]) -> None:
    """Raise, naming the pass `after`, if the graph breaks a promise of any of the passes in `done`."""
    seen: set[fx.Node] = set()
    for node in ir.values(graph):
        fault = _fault(node, seen, done)
        if fault:
            around = [*node.all_input_nodes, node, *list(node.users)[:3]]
            listing = "\n".join(
                f"{'>>' if each is node else '  '} {each.format_node()}  {each.meta.get('device', '')}"
                for each in around
            )
            raise VerificationError(f"after {after}, %{node.name} {fault}. This is a fault in fxplace.\n{listing}")
        seen.add(node)


def _fault(node: fx.Node, seen: set[fx.Node], done: set[str]) -> str | None:
    meta, sources = node.meta, node.all_input_nodes
    if meta.get("phase") not in PHASES or not all(key in meta for key in ("module", "source", "segment", "val")):
        return "lacks its phase, module, source, segment or value"
    if not seen.issuperset(sources):
        return "reads a value that comes later"
    if ir.is_mutating(node):
        return "writes in place"
    is_split = ir.runs_per_microbatch(node)
    for source in sources:
        if (
            not ir.is_inlined(node)
            and ir.base_of(source).meta["segment"] > meta["segment"]
            and not ir.is_constant(ir.base_of(source))
        ):
            return f"reads %{source.name} from a later segment"
        if not is_split and ir.runs_per_microbatch(source) and node.target not in (ir.join, ir.total):
            return f"runs once, but reads %{source.name}, which runs for each micro-batch"
    if "place_nodes" in done and "device" not in meta and ("localize" in done or not ir.is_inlined(node)):
        return "has no device"
    if "insert_transfers" in done and node.target not in (ir.transfer, ir.total):
        for source in sources:
            if not ir.is_readable_on(source, ir.devices_of(node)):
                return f"reads %{source.name} from {source.meta['device']} without a transfer"
    if "group_tasks" in done and node.target is operator.getitem and meta.get("task") != sources[0].meta.get("task"):
        return "is parted from the op whose result it picks"
    return None
