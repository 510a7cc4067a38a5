"""The vocabulary of the joint graph: fxplace's own ops, and questions that passes ask about a node.

`passes/support/contract.py` declares the keys of `node.meta`.
"""

import enum
import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx

from fxplace.config.devices import Devices
from fxplace.core import torch_compat
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.script import Slot
from fxplace.core.sizes import Dim, depends_on_data, shape_of, share_of
from fxplace.core.torch_compat import OpOverload, schema_of, tree_leaves

aten = torch.ops.aten


class Order(NamedTuple):
    """That of a sort which each micro-batch does for itself. Such rows cannot be joined or cut."""

    sort: str
    holds: Literal["rows", "sources"]
    """What follows from each sorted row, or the number of the row that it came from."""
    share: int = 1
    """How many sorted rows come from each of those, as a token has one for each of its experts."""


class Split(NamedTuple):
    """Dimension `dim` reads as `outer` x batch x inner, and each micro-batch holds some of the batch."""

    dim: int
    outer: Dim = 1
    order: Order | None = None


class Unsplit(enum.Enum):
    PARTIAL = "partial"
    OPAQUE = "opaque"


PARTIAL = Unsplit.PARTIAL
"""Each micro-batch holds one term of a sum."""
OPAQUE = Unsplit.OPAQUE
"""Each micro-batch holds something of its own that cannot be joined, such as attention's random seed."""
Layout = Split | Unsplit | None


class Tile(NamedTuple):
    """Dimension `dim` reads as `outer` x tokens x inner, and each turn of a loop holds some of the tokens."""

    dim: int
    outer: Dim = 1
    before: int = 0
    """A margin of tokens that a slice takes from other values of the loop. The first tile has it."""
    after: int = 0
    """The same for the last tile."""


class Loop(NamedTuple):
    number: int
    tiles: int
    tokens: Dim
    """Within a micro-batch, without any margin."""


class Rows(NamedTuple):
    """The rows of the batch that one micro-batch takes."""

    start: int
    size: int
    batch: int


def micro_rows(batch: int, count: int) -> list[Rows]:
    """Deal out `batch` rows as evenly as they go, the larger micro-batches first."""
    size, extra = divmod(batch, count)
    return [Rows(index * size + min(index, extra), size + (index < extra), batch) for index in range(count)]


# fxplace's own ops. Lowering gives them their meaning. The bodies say what they do to a step that runs as one
# micro-batch on one device, so that a placed graph can still be interpreted.


def transfer(value: Any) -> Any:
    """Copy `value` to this node's device."""
    return value


def offload(value: Tensor) -> Tensor:
    """Hold an activation on the host, so that backward fetches it from there."""
    return value


def refetch(value: Tensor) -> Tensor:
    """A weight under another name, so that its readers get a copy of their own, which dies with them."""
    return value


def cut(value: Tensor) -> Tensor:
    """Take one micro-batch's rows of a whole value."""
    return value


def join(value: Tensor) -> Tensor:
    """Put the micro-batches of a split value together."""
    return value


def accumulate(value: Tensor) -> Tensor:
    """Add each micro-batch's term to a running sum on its device."""
    return value


def total(value: Tensor) -> Tensor:
    """Add up the running sums of every replica."""
    return value


def cut_tile(value: Tensor) -> Tensor:
    """Take one tile of a value that is made outside the loop."""
    return value


def join_tiles(value: Tensor) -> Tensor:
    """Put each tile of a value into its place in the whole."""
    return value


def sum_tiles(value: Tensor) -> Tensor:
    """Add up the tiles' terms."""
    return value


def store(value: Tensor, key: int) -> Tensor:
    """Hand `value` to the caller's thread, for the script to return, check or write back."""
    return value


def update(parameter: Tensor, grad: Tensor) -> Tensor:
    """Mark where the user's optimizer updates `parameter`, at the commit that ends this segment."""
    return parameter


OWN_OPS = frozenset(
    {transfer, offload, refetch, cut, join, accumulate, total, cut_tile, join_tiles, sum_tiles, store, update}
)
TERM_BLOCKS = 16
_LOSSES_IN_PLACE = ("mse_loss", "smooth_l1_loss", "soft_margin_loss", "binary_cross_entropy")
_INHERITED = ("phase", "module", "source", "unit", "layer", "on", "pin", "segment", "part")


def add_node(graph: fx.Graph, target: Callable[..., Any], args: tuple[Any, ...], like: fx.Node, **meta: Any) -> fx.Node:
    """Insert a call that belongs where `like` does."""
    node = graph.call_function(target, args)
    node.meta = {key: like.meta[key] for key in _INHERITED if key in like.meta} | meta
    return node


def clone_node(node: fx.Node, replace: Callable[[fx.Node], fx.Node] = lambda value: value, **meta: Any) -> fx.Node:
    copy = node.graph.node_copy(node, replace)
    copy.meta.update(meta)
    return copy


class Graph(fx.Graph):
    """An argument of one of its nodes may be a varying size. `fx.Graph` searches for those, slowly, to warn of them."""

    def create_node(
        self, op: str, target: Any, args: Any = None, kwargs: Any = None, *rest: Any, **named: Any
    ) -> fx.Node:
        node: fx.Node = super().create_node(op, target, None, None, *rest, **named)
        torch_compat.set_arguments(node, args or (), kwargs or {})
        return node


def copy_graph(graph: fx.Graph) -> fx.Graph:
    copy, copies = Graph(), dict[fx.Node, fx.Node]()
    copy.output(copy.graph_copy(graph, copies))
    for node in copies.values():
        if "after" in node.meta:
            node.meta["after"] = [copies[each] for each in node.meta["after"] if each in copies]
    return copy


def remove_unused(graph: fx.Graph) -> None:
    """Drop what nothing reads. The output lists everything that has an effect."""
    for node in reversed(graph.nodes):
        if not node.users and node.op != "output":
            graph.erase_node(node)


def values(graph: fx.Graph) -> Iterator[fx.Node]:
    """Every node but the output."""
    return (node for node in graph.nodes if node.op != "output")


def last_node(graph: fx.Graph) -> fx.Node | None:
    return next(iter(reversed(graph.nodes)), None)  # In torch 2.11, `reversed` gives no iterator.


def op_name(node: fx.Node) -> str:
    """Only ATen's ops go without their namespace, so no other op can pass for one of them."""
    target = node.target
    if isinstance(target, OpOverload):
        name = str(target.overloadpacket.__name__)
        return name if target.namespace == "aten" else f"{target.namespace}::{name}"
    return target if isinstance(target, str) else target.__name__


def reads_storage(graph: fx.Graph) -> bool:
    """`as_strided` does, and neither a cut nor a change of size keeps the storage's layout."""
    return any(traits.has(node.target, Trait.READS_STORAGE) for node in graph.nodes)


def arguments(node: fx.Node) -> dict[str, Any]:
    """An ATen call's arguments by name, defaults included."""
    return {
        parameter.name: node.args[position]
        if position < len(node.args)
        else node.kwargs.get(parameter.name, parameter.default_value)
        for position, parameter in enumerate(schema_of(node.target).arguments)
    }


def operand(node: fx.Node) -> fx.Node:
    """The first argument of a node that has a tensor there."""
    first = node.args[0]
    assert isinstance(first, fx.Node)
    return first


def devices_of(node: fx.Node) -> Devices:
    device = node.meta["device"]
    return (device,) if isinstance(device, str) else tuple(device)


def set_devices(node: fx.Node, devices: Sequence[str]) -> None:
    node.meta["device"] = devices[0] if len(devices) == 1 else tuple(devices)


def runs_per_microbatch(node: fx.Node) -> bool:
    return node.meta.get("layout") is not None


def differs_per_microbatch(node: fx.Node) -> bool:
    """Whether readers see one value a micro-batch. A running sum is read only once it is complete."""
    return node.meta.get("layout") is not None and node.target is not accumulate


def is_reduction(node: fx.Node) -> bool:
    """Whether it adds up the running sums of several devices."""
    return node.target is total and len(set(devices_of(operand(node)))) > 1


def loop_or_self(node: fx.Node) -> object:
    """A key that groups a loop's nodes, and no others."""
    return node.meta.get("loop", node)


def slices_along(node: fx.Node, dim: int) -> bool:
    """Whether it is a slice of that dimension, or the backward of one."""
    is_slice = node.target in (aten.slice.Tensor, aten.slice_backward.default)
    return is_slice and arguments(node)["dim"] % node.meta["val"].dim() == dim


def is_aten(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and node.target.namespace == "aten"


def is_random(node: fx.Node) -> bool:
    is_tagged = isinstance(node.target, OpOverload) and torch.Tag.nondeterministic_seeded in node.target.tags
    return is_tagged and traits.draws(node.target, arguments(node))


def repeated_draws(graph: fx.Graph) -> dict[fx.Node, fx.Node]:
    """For each random op that is a recomputation, the op whose numbers it must draw again."""
    firsts: dict[int, fx.Node] = {}
    pairs = ((node, firsts.setdefault(node.meta["draw"], node)) for node in values(graph) if "draw" in node.meta)
    return {node: first for node, first in pairs if node is not first}


def keeps_unreduced(node: fx.Node) -> bool:
    """Whether it is a loss whose kernel works out every term, and returns their sum in the terms' storage."""
    return op_name(node) in _LOSSES_IN_PLACE and arguments(node)["reduction"] != 0


def adopts_first_term(running: fx.Node, task: Collection[fx.Node]) -> bool:
    """Whether a running sum can start as its first term itself, and not as a copy of it."""
    term = operand(running)
    is_spare = term in task and len(term.users) == 1 and not is_view(term)
    return is_spare and term.meta["val"].dtype == running.meta["val"].dtype


def is_added_to_its_sum(term: fx.Node) -> bool:
    """Whether it is a tile's matmul that goes straight into the tiles' sum, at worst in `TERM_BLOCKS` blocks."""
    return (
        term.target is aten.mm.default
        and "flags" not in term.meta
        and [each.target for each in term.users] == [sum_tiles]
    )


def is_view(node: fx.Node) -> bool:
    """Whether it shares its first argument's storage and launches no kernel."""
    target = node.target
    if target is operator.getitem:
        return is_view(operand(node))
    if target is cut:
        return bool(node.meta["is_view"])
    return isinstance(target, OpOverload) and target.is_view


def shares_storage(node: fx.Node) -> bool:
    """Whether it is a view, or an op that returns one without saying so."""
    op = operand(node).target if node.target is operator.getitem else node.target
    return is_view(node) or traits.has(op, Trait.UNDECLARED_VIEW)


def is_constant(node: fx.Node) -> bool:
    """Whether it can be made from nothing, on any device."""
    return node.op == "get_attr" or (
        not node.all_input_nodes and isinstance(node.target, OpOverload) and not is_random(node)
    )


def is_inlined(node: fx.Node) -> bool:
    """Views and constants belong to no task: each task that reads one makes it again."""
    target = node.target
    if type(target) is OpOverload and target.is_view:
        return "stays_in_task" not in node.meta
    return is_constant(node) or (type(target) is not OpOverload and is_view(node))


def base_of(node: fx.Node) -> fx.Node:
    """The node that owns the storage behind a chain of views."""
    while node.all_input_nodes and is_inlined(node):
        node = operand(node)
    return node


def origin_of(node: fx.Node) -> fx.Node:
    """Its base, or the weight that that is another name for."""
    base = base_of(node)
    return operand(base) if base.target is refetch else base


def readers_of(node: fx.Node) -> list[fx.Node]:
    """The nodes that read its storage, directly or through views."""
    readers = []
    for user in node.users:
        if is_inlined(user):
            readers += readers_of(user)
        elif user.op != "output":
            readers.append(user)
    return readers


def is_readable_on(value: fx.Node, devices: Devices) -> bool:
    """Whether a node on `devices` finds `value` there in every micro-batch."""
    own = devices_of(value)
    return own == devices or (not differs_per_microbatch(value) and set(own) >= set(devices))


def is_mutating(node: fx.Node) -> bool:
    return isinstance(node.target, OpOverload) and bool(schema_of(node.target).is_mutable)


def slot_index(node: fx.Node) -> int | None:
    """The slot that a placeholder reads, or that a store or update is for."""
    read = node.meta.get("read")
    index: int | None = read.index if read and read.kind != "number" else node.meta.get("slot")
    return index


def depending_on_weights(graph: fx.Graph, slots: Sequence[Slot]) -> set[fx.Node]:
    return descendants(graph, lambda node: (index := slot_index(node)) is not None and slots[index].kind == "parameter")


def depending_on_data(graph: fx.Graph, slots: Sequence[Slot]) -> set[fx.Node]:
    """Everything but the weights and what is computed from them alone."""

    def is_data(node: fx.Node) -> bool:
        index = slot_index(node)
        return not slots[index].has_home if index is not None else is_random(node) or is_constant(node)

    return descendants(graph, is_data)


def descendants(graph: fx.Graph, is_root: Callable[[fx.Node], bool]) -> set[fx.Node]:
    found: set[fx.Node] = set()
    for node in values(graph):
        if not found.isdisjoint(node.all_input_nodes) or is_root(node):
            found.add(node)
    return found


def tensors_of(node: fx.Node) -> list[Tensor]:
    value = node.meta.get("val")
    return [value] if isinstance(value, Tensor) else [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def local_shape(node: fx.Node, rows: Dim, batch: Dim) -> list[Dim]:
    """Of its first tensor, in a micro-batch of `rows`."""
    shape = list(shape_of(tensors_of(node)[0]))
    layout = node.meta.get("layout")
    layout = layout[0] if type(layout) is tuple else layout
    if isinstance(layout, Split):
        shape[layout.dim] = share_of(shape[layout.dim], rows, batch)
    return shape


def symbols_of(node: fx.Node) -> set[Any]:
    """Those in the shape of its value."""
    sizes = (size for tensor in tensors_of(node) for size in shape_of(tensor) if type(size) is not int)
    return {symbol for size in sizes for symbol in size.free_symbols}


def plain_arguments(node: fx.Node) -> list[Any]:
    return [each for each in tree_leaves((node.args, node.kwargs)) if not isinstance(each, fx.Node)]


def is_data_dependent(node: fx.Node) -> bool:
    """Whether its size, or the number that it is, depends on the data."""
    if depends_on_data(node.meta.get("val")):
        return True
    return any(type(size) is not int and depends_on_data(size) for tensor in tensors_of(node) for size in tensor.shape)


def nbytes(node: fx.Node) -> int:
    """The bytes of its whole-batch value. An expanded dimension counts once."""
    return round(sum(node.meta["size"]))


def local_bytes(node: fx.Node, share: float) -> int:
    """The bytes of its value in a micro-batch that has `share` of the rows."""
    return round(float(node.meta["size"].at(share)))
