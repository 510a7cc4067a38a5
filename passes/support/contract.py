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


class Key(NamedTuple):
    set_by: Callable[..., None] | None
    """No node has the key before this pass."""
    meaning: str
    is_on_every_node: bool = False


META = {
    "val": Key(CAPTURE, "A fake tensor with the whole batch's shape.", True),
    "phase": Key(CAPTURE, "`forward`, `input_grad`, `weight_grad` or `update`.", True),
    "module": Key(CAPTURE, "The innermost module's name. Empty outside any.", True),
    "source": Key(CAPTURE, "The user's `file:line`.", True),
    "unit": Key(CAPTURE, "The stretch of forward code that it belongs to, or is the backward of.", True),
    "segment": Key(CAPTURE, "The index of its `Segment` in the script.", True),
    "on": Key(CAPTURE, "The devices of the enclosing `fxplace.on`."),
    "read": Key(CAPTURE, "For a placeholder, its `Read`."),
    "slot": Key(CAPTURE, "For a store or update, the slot on whose device it is due. None stands for the caller."),
    "draw": Key(CAPTURE, "For a random op, what its seed is derived from. Its recomputations have the same."),
    "is_drawn_on_host": Key(CAPTURE, "For a random op, whether eager runs it on the host wherever the model lies."),
    "flags": Key(CAPTURE, "torch's switches for its kernel, if the step changes them for some op."),
    "pin": Key(pin_nodes, "The devices that the user chose for it, or None.", True),
    "layer": Key(find_layers, "The number of the layer that the planner places it with.", True),
    "part": Key(split_heads, "For attention on a group of heads, and for its joins, the replica that runs it."),
    "layout": Key(split_batch, "A `Split`, `PARTIAL` or `OPAQUE`, if it runs once a micro-batch."),
    "size_argument": Key(split_batch, "The position of the argument that shrinks with the micro-batch or the tile."),
    "row_arguments": Key(split_batch, "The positions of the arguments that count along the batch."),
    "is_view": Key(split_batch, "For a cut, whether it needs no copy."),
    "needed_by": Key(split_batch, "For a join, the op that needs the whole batch."),
    "stays_in_task": Key(split_batch, "Marks a view that its readers cannot make again for themselves."),
    "size": Key(cost_nodes, "The bytes of its value, as a `Size`.", True),
    "work": Key(cost_nodes, "Its `Work`.", True),
    "device": Key(place_nodes, "A name, or a tuple of names if it is replicated."),
    "is_fused": Key(
        prepare_tiles, "Marks a forward op that will share a loop with its backward, and so saves nothing."
    ),
    "after": Key(prepare_tiles, "Nodes that it should follow although it reads nothing of theirs."),
    "is_recomputed": Key(prepare_tiles, "Marks a forward op that backward runs again."),
    "loop": Key(tile_stretches, "The `Loop` in which it runs once for each tile."),
    "tile": Key(tile_stretches, "In a loop, a `Tile` or `PARTIAL`. Its `size` is then that of one tile."),
    "task": Key(group_tasks, "The number of its task."),
    "role": Key(group_tasks, "What the scheduler takes its task for."),
    "is_setup": Key(group_tasks, "Whether its task works on the inputs alone, ahead of the pipeline."),
}
