"""The compiler's passes, in order, and the one function that runs them."""

import inspect
import logging
import time
from collections.abc import Callable, Sequence

from torch import fx

from fxplace.core import ir
from fxplace.passes.backward_halves import part_backward_ops
from fxplace.passes.costing import cost_nodes
from fxplace.passes.experts import straighten_experts
from fxplace.passes.fetching import fetch_weights
from fxplace.passes.grouping import group_tasks
from fxplace.passes.heads import split_heads
from fxplace.passes.layers import find_layers
from fxplace.passes.localization import localize
from fxplace.passes.memory import fit_memory
from fxplace.passes.microbatches import split_batch
from fxplace.passes.pins import pin_nodes
from fxplace.passes.placement import place_nodes
from fxplace.passes.ragged_sizes import keep_sizes_apart
from fxplace.passes.reductions import expose_sums
from fxplace.passes.simplification import simplify
from fxplace.passes.support.context import Context
from fxplace.passes.support.verifier import verify
from fxplace.passes.tiles import prepare_tiles, tile_stretches
from fxplace.passes.transfers import insert_transfers
from fxplace.planning.placement.strategy import Strategy

Pass = Callable[[fx.Graph, Context], None]
log = logging.getLogger("fxplace")

PASSES: list[Pass] = [
    simplify,
    pin_nodes,
    part_backward_ops,
    find_layers,
    # A plan with one micro-batch skips these five. Tiles need the first.
    expose_sums,
    straighten_experts,
    split_heads,
    split_batch,
    keep_sizes_apart,
    cost_nodes,
    # The search runs these for each strategy that it tries.
    place_nodes,
    prepare_tiles,
    fit_memory,
    fetch_weights,
    tile_stretches,
    localize,
    insert_transfers,
    group_tasks,
]
PREPARING = PASSES[: PASSES.index(expose_sums)]
SPLITTING = PASSES[PASSES.index(expose_sums) : PASSES.index(cost_nodes)]
PLACING = PASSES[PASSES.index(place_nodes) :]


def splitting_for(strategy: Strategy) -> list[Pass]:
    return SPLITTING if strategy.microbatches > 1 else [expose_sums] if strategy.tile_bytes else []


def run_passes(
    graph: fx.Graph,
    passes: Sequence[Pass],
    context: Context,
    snapshots: list[tuple[str, fx.Graph]] | None = None,
    is_verified: bool = True,
) -> fx.Graph:
    """Run `passes` on a copy of `graph`, and verify it after each."""
    graph = ir.copy_graph(graph)
    for each in passes:
        start = time.perf_counter()
        each(graph, context)
        if is_verified:
            verify(graph, after=each.__name__, done=set(map(inspect.unwrap, PASSES[: PASSES.index(each) + 1])))
        log.debug("%s: %d nodes, %.3f s", each.__name__, len(graph.nodes), time.perf_counter() - start)
        if snapshots is not None:
            snapshots.append((each.__name__, ir.copy_graph(graph)))
    return graph
