"""Where each module runs, folded into few enough rows to read."""

import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import fx

from fxplace.config.devices import Devices
from fxplace.config.rules import PHASES
from fxplace.core import ir
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.report.module_tree import Branch, as_range, grow_tree, is_index
from fxplace.report.wording import OUTSIDE_MODULES, printable

_BRIEF_ROWS = 8

Places = dict[str, set[Devices]]
"""For each phase, the devices that run it. Replicas are one entry."""


@dataclass(eq=False)
class Row:
    """A module with all that is below it, a range of such, or only the ops in a module's own `forward`."""

    path: str
    modules: list[str]
    places: Places
    branches: list[Branch] = field(default_factory=list)

    @property
    def label(self) -> str:
        if self.branches:
            return printable(self.path) or "the whole step"
        return f"{printable(self.path)} (own ops)" if self.path else OUTSIDE_MODULES

    @property
    def is_mixed(self) -> bool:
        return any(len(places) > 1 for places in self.places.values())


def kernels(graph: fx.Graph) -> Iterator[fx.Node]:
    """The user's ops that do work: no views, constants, copies or bookkeeping."""
    for node in ir.values(graph):
        is_bookkeeping = node.target in ir.OWN_OPS or node.target is operator.getitem
        if node.op == "call_function" and not is_bookkeeping and not ir.is_inlined(node):
            yield node


def outline(plan: CompiledPlan, most_rows: int, is_brief: bool = False) -> list[Row]:
    """Start from the whole step, and open up the rows that span devices, the largest first, while they fit.

    A brief outline that is long already leaves closed the numbered layer in which one stage ends and the next begins.
    """
    places = _places_by_module(plan)
    if not places:
        return []
    rows = [_row("", [grow_tree(places)], places)]
    tried: set[Row] = set()
    while closed := [row for row in rows if row.is_mixed and row.branches and row not in tried]:
        row = max(closed, key=lambda row: len(row.modules))
        tried.add(row)
        parts = _open(row, places)
        is_detail = is_brief and is_index(row.path.rpartition(".")[2])
        if len(rows) + len(parts) - 1 <= (_BRIEF_ROWS if is_detail else most_rows):
            position = rows.index(row)
            rows[position : position + 1] = parts
    return rows


def _places_by_module(plan: CompiledPlan) -> dict[str, Places]:
    """Under `update` stand the parameters' homes, since the optimizer has no ops in the graph."""
    places: dict[str, Places] = defaultdict(lambda: defaultdict(set))
    for node in kernels(plan.graph):
        if node.meta["phase"] != "update":
            devices = ir.devices_of(node)[: plan.strategy.microbatches]
            places[node.meta["module"]][node.meta["phase"]].add(tuple(dict.fromkeys(devices)))
    for index, home in sorted(plan.homes.items()):
        slot = plan.script.slots[index]
        if slot.kind == "parameter":
            places[slot.name.rpartition(".")[0] if slot.names else ""]["update"].add((home,))
    return dict(places)


def _merge(many: Iterable[Places]) -> Places:
    merged: Places = defaultdict(set)
    for places in many:
        for phase, found in places.items():
            merged[phase] |= found
    for phase in PHASES[:-1]:
        # What a replicated stage does once a step runs on its first replica, which is no other place.
        merged[phase] -= {devices[:1] for devices in merged[phase] if len(devices) > 1}
    return {phase: merged[phase] for phase in PHASES if merged[phase]}


def _row(path: str, branches: list[Branch], places: dict[str, Places]) -> Row:
    modules = [name for branch in branches for name in branch.names() if name in places]
    return Row(path, modules, _merge(places[name] for name in modules), branches)


def _open(row: Row, places: dict[str, Places]) -> list[Row]:
    """The branches of a range are placed alike, so they open as one."""
    first = row.branches[0]
    if not first.children:
        return [row]
    rows = []
    for run in _runs(first, places):
        branches = [
            branch.children[segment] for branch in row.branches for segment in run if segment in branch.children
        ]
        rows.append(_row(f"{row.path}.{as_range(run)}" if row.path else as_range(run), branches, places))
    covered = {module for each in rows for module in each.modules}
    if own := [module for module in row.modules if module not in covered]:
        rows.append(Row(row.path, own, _merge(places[name] for name in own)))
    return rows


def _runs(parent: Branch, places: dict[str, Places]) -> list[list[str]]:
    """The children's segments, with numbered neighbours together where they are placed alike."""
    run_of: dict[str, list[str]] = {}
    run: list[str] = []
    so_far: Places = {}
    pattern: dict[str, Places] = {}
    for segment in parent.numbered():
        child = parent.children[segment]
        row = _row(child.name, [child], places)
        own_pattern = {name.removeprefix(child.name): places[name] for name in row.modules}
        together = _merge([so_far, row.places])
        if not run or (own_pattern != pattern and any(len(found) > 1 for found in together.values())):
            run, together = [], row.places
        run.append(segment)
        run_of[segment], so_far, pattern = run, together, own_pattern
    runs = (run_of.get(segment, [segment]) for segment in parent.children)
    return list({run[0]: run for run in runs}.values())
