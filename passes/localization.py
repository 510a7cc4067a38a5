"""Makes views and constants where they are read."""

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.core import ir
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.passes.support.context import Context
from fxplace.planning.schedule.unroll import nearest


def localize(graph: fx.Graph, context: Context) -> None:
    """Give each device its own copy of the views and constants that it reads.

    A view that picks a part of its base is made at the base, so that only the part travels. Any other is made
    after the base has travelled, so that all views of a tensor share one transfer. Afterwards every node has a device.
    """
    copies: dict[tuple[fx.Node, Devices, fx.Node | None], fx.Node] = {}

    def remake(value: fx.Node, devices: Devices, owner: fx.Node, source: fx.Node | None) -> fx.Node:
        key = (value, devices, source)
        if key not in copies:
            first = ir.operand(value) if source is not None else None
            copy = copies[key] = ir.clone_node(value, lambda each: source if each is first and source else each)
            copy.meta.update({name: owner.meta[name] for name in ("phase", "module", "segment")})
            ir.set_devices(copy, devices if ir.runs_per_microbatch(copy) else tuple(dict.fromkeys(devices)))
        return copies[key]

    def provide(value: fx.Node, reader: fx.Node) -> fx.Node:
        chain = []
        while ir.is_inlined(value) and value.all_input_nodes:
            chain.append(value)
            value = ir.operand(value)
        chain.reverse()
        devices = ir.devices_of(reader)
        if ir.is_inlined(value):
            current, at_base = remake(value, devices, reader, None), 0
        else:
            current, at_base = value, 0 if ir.is_readable_on(value, devices) else _narrowing_length(value, chain)
        for position, view in enumerate(chain):
            if position < at_base:
                current = remake(view, _beside(value, view, devices), value, current)
            else:
                current = remake(view, devices, reader, current)
        return current

    for node in [node for node in ir.values(graph) if not ir.is_inlined(node)]:
        for value in node.all_input_nodes:
            if ir.is_inlined(value):
                with graph.inserting_before(node):
                    node.replace_input_with(value, provide(value, node))
    ir.remove_unused(graph)
    for node in ir.values(graph):
        if "device" in node.kwargs:
            node.update_kwarg("device", device_of(ir.devices_of(node)[0]).torch)


def _narrowing_length(base: fx.Node, chain: list[fx.Node]) -> int:
    """How many of the views to make before the transfer."""
    if any(traits.has(view.target, Trait.READS_STORAGE) or ir.is_data_dependent(view) for view in chain):
        return 0
    length, smallest = 0, ir.nbytes(base)
    for position, view in enumerate(chain):
        is_one_tensor = not isinstance(view.meta["val"], tuple | list)
        if view.target is ir.cut or (is_one_tensor and ir.nbytes(view) < smallest):
            length, smallest = position + 1, ir.nbytes(view)
    return length


def _beside(base: fx.Node, view: fx.Node, targets: Devices) -> Devices:
    sources = ir.devices_of(base)
    if ir.differs_per_microbatch(base) or not ir.runs_per_microbatch(view):
        return sources
    chosen = tuple(nearest(sources, target) for target in targets)
    return chosen if len(set(chosen)) > 1 else chosen[:1]
