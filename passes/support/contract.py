"""Every key of `node.meta`, and the stage that sets it. The verifier holds each pass to this table."""

from collections.abc import Callable
from typing import NamedTuple

from fxplace.passes.costing import cost_nodes
from fxplace.passes.grouping import group_tasks
from fxplace.passes.heads import split_heads
from fxplace.passes.layers import find_layers
from fxplace.passes.microbatches import split_batch
from fxplace.passes.pins import pin_nodes
from fxplace.passes.placement import place_nodes
from fxplace.passes.tiles import prepare_tiles, tile_stretches

CAPTURE = None


class MetaKey(NamedTuple):
    set_by: Callable[..., None] | None
    """No node has the key before this pass."""
    meaning: str
    is_on_every_node: bool = False


META = {
    "val": MetaKey(CAPTURE, "A fake tensor with the whole batch's shape.", True),
    "phase": MetaKey(CAPTURE, "`forward`, `input_grad`, `weight_grad` or `update`.", True),
    "module": MetaKey(CAPTURE, "The innermost module's name. Empty outside any.", True),
    "source": MetaKey(CAPTURE, "The user's `file:line`.", True),
    "unit": MetaKey(CAPTURE, "The stretch of forward code that it belongs to, or is the backward of.", True),
    "segment": MetaKey(CAPTURE, "The index of its `Segment` in the script.", True),
    "on": MetaKey(CAPTURE, "The devices of the enclosing `fxplace.on`."),
    "read": MetaKey(CAPTURE, "For a placeholder, its `Read`."),
    "slot": MetaKey(CAPTURE, "For a store or update, the slot on whose device it is due. None stands for the caller."),
    "draw": MetaKey(CAPTURE, "For a random op, what its seed is derived from. Its recomputations have the same."),
    "is_drawn_on_host": MetaKey(CAPTURE, "For a random op, whether eager runs it on the host wherever the model lies."),
    "flags": MetaKey(CAPTURE, "torch's switches for its kernel, if the step changes them for some op."),
    "pin": MetaKey(pin_nodes, "The devices that the user chose for it, or None.", True),
    "layer": MetaKey(find_layers, "The number of the layer that the planner places it with.", True),
    "part": MetaKey(split_heads, "For attention on a group of heads, and for its joins, the replica that runs it."),
    "layout": MetaKey(split_batch, "A `Split`, `PARTIAL` or `OPAQUE`, if it runs once a micro-batch."),
    "size_argument": MetaKey(
        split_batch, "The position of the argument that shrinks with the micro-batch or the tile."
    ),
    "row_arguments": MetaKey(split_batch, "The positions of the arguments that count along the batch."),
    "is_view": MetaKey(split_batch, "For a cut, whether it needs no copy."),
    "needed_by": MetaKey(split_batch, "For a join, the op that needs the whole batch."),
    "stays_in_task": MetaKey(split_batch, "Marks a view that its readers cannot make again for themselves."),
    "size": MetaKey(cost_nodes, "The bytes of its value, as a `Size`.", True),
    "work": MetaKey(cost_nodes, "Its `Work`.", True),
    "device": MetaKey(place_nodes, "A name, or a tuple of names if it is replicated."),
    "is_fused": MetaKey(
        prepare_tiles, "Marks a forward op that will share a loop with its backward, and so saves nothing."
    ),
    "after": MetaKey(prepare_tiles, "Nodes that it should follow although it reads nothing of theirs."),
    "is_recomputed": MetaKey(prepare_tiles, "Marks a forward op that backward runs again."),
    "loop": MetaKey(tile_stretches, "The `Loop` in which it runs once for each tile."),
    "tile": MetaKey(tile_stretches, "In a loop, a `Tile` or `PARTIAL`. Its `size` is then that of one tile."),
    "task": MetaKey(group_tasks, "The number of its task."),
    "role": MetaKey(group_tasks, "What the scheduler takes its task for."),
    "is_setup": MetaKey(group_tasks, "Whether its task works on the inputs alone, ahead of the pipeline."),
}
