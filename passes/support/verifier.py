"""Checks what every pass must leave true."""

import operator
from collections.abc import Callable, Collection

from torch import fx

from fxplace.config.rules import PHASES
from fxplace.core import ir
from fxplace.passes.grouping import group_tasks
from fxplace.passes.localization import localize
from fxplace.passes.placement import place_nodes
from fxplace.passes.support.contract import CAPTURE, META
from fxplace.passes.tiles import tile_stretches
from fxplace.passes.transfers import insert_transfers


class VerificationError(AssertionError):
    """A fault in fxplace, not in the user's step."""


def verify(graph: fx.Graph, after: str, done: Collection[Callable[..., None]]) -> None:
    """Raise, naming the pass `after`, if the graph breaks a promise of capture or of any of the passes in `done`."""
    allowed = {name for name, key in META.items() if key.set_by is CAPTURE or key.set_by in done}
    required = {name for name in allowed if META[name].is_on_every_node}
    checks = [_is_well_formed, *(check for each, check in _PROMISES.items() if each in done)]
    seen: set[fx.Node] = set()
    for node in ir.values(graph):
        keys, sources = node.meta.keys(), node.all_input_nodes
        if not keys <= allowed:
            _fail(node, after, f"has {sorted(keys - allowed)}, which `META` does not declare for this stage")
        if not keys >= required:
            _fail(node, after, f"lacks {sorted(required - keys)}")
        if not seen.issuperset(sources):
            _fail(node, after, "reads a value that comes later")
        for check in checks:
            if fault := check(node, sources):
                _fail(node, after, fault)
        seen.add(node)


def _fail(node: fx.Node, after: str, fault: str) -> None:
    around = [*node.all_input_nodes, node, *list(node.users)[:3]]
    listing = "\n".join(
        f"{'>>' if each is node else '  '} {each.format_node()}  {each.meta.get('device', '')}" for each in around
    )
    raise VerificationError(f"after {after}, %{node.name} {fault}. This is a fault in fxplace.\n{listing}")


def _is_well_formed(node: fx.Node, sources: list[fx.Node]) -> str | None:
    if node.meta["phase"] not in PHASES:
        return f"has the phase {node.meta['phase']!r}"
    if ir.is_mutating(node):
        return "writes in place"
    runs_once = not ir.runs_per_microbatch(node) and node.target not in (ir.join, ir.total)
    for source in sources:
        if runs_once and ir.runs_per_microbatch(source):
            return f"runs once, but reads %{source.name}, which runs for each micro-batch"
        base = ir.base_of(source)
        if base.meta["segment"] > node.meta["segment"] and not ir.is_inlined(node) and not ir.is_constant(base):
            return f"reads %{source.name} from a later segment"
    return None


def _is_placed(node: fx.Node, _: list[fx.Node]) -> str | None:
    return None if "device" in node.meta or ir.is_inlined(node) else "has no device"


def _is_localized(node: fx.Node, _: list[fx.Node]) -> str | None:
    return None if "device" in node.meta else "has no device"


def _reads_locally(node: fx.Node, sources: list[fx.Node]) -> str | None:
    for source in () if node.target in (ir.transfer, ir.total) else sources:
        if not ir.is_readable_on(source, ir.devices_of(node)):
            return f"reads %{source.name} from {source.meta['device']} without a transfer"
    return None


def _stays_with_its_tuple(node: fx.Node, sources: list[fx.Node]) -> str | None:
    is_parted = node.target is operator.getitem and node.meta.get("task") != sources[0].meta.get("task")
    return "is parted from the op whose result it picks" if is_parted else None


def _keeps_its_loop_closed(node: fx.Node, sources: list[fx.Node]) -> str | None:
    for source in sources:
        if "tile" in source.meta and source.meta["loop"] != node.meta.get("loop"):
            return f"reads a tile of %{source.name} outside its loop"
        if source.target in (ir.join_tiles, ir.sum_tiles) and source.meta["loop"] == node.meta.get("loop"):
            return f"reads %{source.name} before its loop has ended"
    return None


_PROMISES = {
    tile_stretches: _keeps_its_loop_closed,
    place_nodes: _is_placed,
    localize: _is_localized,
    insert_transfers: _reads_locally,
    group_tasks: _stays_with_its_tuple,
}
