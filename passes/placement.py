"""Gives each node its device."""

import operator
from collections.abc import Mapping, Sequence

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.core import ir
from fxplace.errors import MissingKernelError
from fxplace.passes.fetching import late_gradient_sums
from fxplace.passes.support.context import Context
from fxplace.passes.support.workload import is_planned, lacks_kernel, layer_phase_of
from fxplace.planning.placement.owners import owner_among
from fxplace.planning.placement.strategy import Weights
from fxplace.planning.schedule.unroll import nearest

_WITH_THEIR_INPUT = (operator.getitem, ir.accumulate)


def place_nodes(graph: fx.Graph, context: Context) -> None:
    """Apply the pins and the strategy, and choose each parameter's home.

    Afterwards every node has a device, but for the views and constants that are made where they are read.
    """
    context.homes = {slot: home.device for slot, home in context.required_homes.items()}
    planned = {
        node: node.meta["pin"] or context.strategy.assignment[layer_phase_of(node)]
        for node in filter(is_planned, ir.values(graph))
    }
    owners = _choose_homes(planned, context)
    slots = context.script.slots
    weights = (
        (slots[index], home) for index, home in reversed(context.homes.items()) if slots[index].kind == "parameter"
    )
    by_module = {slot.name.rpartition(".")[0]: home for slot, home in weights}
    repeated = _known_to_every_process(graph, context) if context.options.is_distributed else set()
    host_draws = set() if context.options.is_distributed else _drawn_for_python(graph)
    late_sums = late_gradient_sums(graph, context)
    for node in ir.values(graph):
        is_repeated_part = node in repeated and node.target is operator.getitem and not ir.is_inlined(node)
        if node in host_draws:
            ir.set_devices(node, ["cpu"])
        elif node in late_sums and node.meta["module"] in by_module:
            ir.set_devices(node, [by_module[node.meta["module"]]])
        elif node in planned or node.target is ir.total or is_repeated_part:
            devices = planned.get(node) or ir.devices_of(ir.operand(node))
            working, owner = devices[: context.strategy.microbatches], owners.get(node.meta["layer"])
            if "part" in node.meta and not ir.runs_per_microbatch(node):
                ir.set_devices(node, [devices[node.meta["part"] % len(devices)]])
            elif node in repeated:
                ir.set_devices(node, list(dict.fromkeys(working)))
            else:  # What a replicated layer does only once, it does beside its weights.
                _assign(node, [owner] if owner and owner in working and not ir.runs_per_microbatch(node) else devices)
        elif not ir.is_inlined(node):
            ir.set_devices(node, _following(node, by_module, context))
    for node in graph.find_nodes(op="call_function", target=ir.join):
        # Join where the result is due: the pieces of a data set's gradient never meet on the device.
        readers = ir.readers_of(node)
        if all(reader.target is ir.store for reader in readers):
            _assign(node, [nearest(ir.devices_of(readers[0]), ir.devices_of(node)[0])])
    for node in ir.values(graph):
        for device in dict.fromkeys(ir.devices_of(node)) if "device" in node.meta else ():
            if lacks_kernel(node, device):
                raise MissingKernelError(
                    f'{node.meta["source"]}: {node.target} has no kernel on "{device}". Place '
                    f'"{node.meta["module"] or "*"}:{node.meta["phase"]}" on a device that has one.'
                )


def _drawn_for_python(graph: fx.Graph) -> set[fx.Node]:
    """The draws that eager makes on the host and only Python reads, as layer drop does, with all that they lead to."""
    elsewhere = ir.descendants(
        graph,
        lambda node: (
            bool(node.meta["pin"] or ir.runs_per_microbatch(node))
            or ir.slot_index(node) is not None
            or (ir.is_random(node) and not node.meta.get("is_drawn_on_host"))
        ),
    )
    found = ir.descendants(graph, lambda node: bool(node.meta.get("is_drawn_on_host"))) - elsewhere
    for node in reversed(graph.nodes):
        if node in found and not all(user in found or user.op == "output" for user in node.users):
            found.remove(node)
    left_out = ir.descendants(graph, lambda node: ir.is_random(node) and node not in found) if found else set()
    return {node for node in found - left_out if not ir.is_inlined(node)}


def _choose_homes(planned: Mapping[fx.Node, Devices], context: Context) -> dict[int, str]:
    """Returns, for each layer with weights, the replica that is nearest to the home of its first."""
    owners: dict[int, str] = {}
    for node, devices in planned.items():
        layer = node.meta["layer"]
        for source in map(ir.base_of, node.all_input_nodes):
            if source.op == "placeholder" and (slot := context.slot_of(source)) and slot.has_home:
                side = context.strategy.home_side(layer_phase_of(node))
                beside = devices if side == layer_phase_of(node) else context.strategy.assignment[side]
                owner = owner_among(beside, layer, context.strategy.owners)
                is_on_host = context.strategy.weights.are_on_host and slot.kind == "parameter"
                home = context.homes.setdefault(
                    source.meta["read"].index, device_of(owner).host if is_on_host else owner
                )
                owners.setdefault(layer, home if home in beside else owner)
    return owners


def _known_to_every_process(graph: fx.Graph, context: Context) -> set[fx.Node]:
    """Whole values, such as masks, that follow from the inputs alone. Each replica makes its own and awaits none."""

    def needs_another(node: fx.Node) -> bool:
        if node.op == "placeholder":
            return (slot := context.slot_of(node)) is not None and (slot.has_home or slot.batch_dim is not None)
        is_pure = node.op == "get_attr" or node.target is operator.getitem or ir.is_aten(node)
        if not is_pure or ir.runs_per_microbatch(node) or ir.is_random(node) or ir.is_data_dependent(node):
            return True
        # What the caller returns or branches on must be the same to the bit on every rank, whatever its hardware.
        return any(reader.target is ir.store for reader in ir.readers_of(node))

    return set(ir.values(graph)) - ir.descendants(graph, needs_another)


def _assign(node: fx.Node, devices: Sequence[str]) -> None:
    ir.set_devices(node, devices if ir.runs_per_microbatch(node) else devices[:1])


def _following(node: fx.Node, homes: Mapping[str, str], context: Context) -> Devices:
    """`homes` has those of the weights, by module."""
    if node.op == "placeholder" or node.target in (ir.store, ir.update):
        return _due_on(node, context)
    bases = [base for base in map(ir.base_of, node.all_input_nodes) if "device" in base.meta]
    is_gradient_sum = node.target is ir.accumulate and _is_weight_grad(node) and node.meta["module"] in homes
    if is_gradient_sum and context.strategy.weights is Weights.FROM_HOST_BY_MICROBATCH:
        devices: Devices = (homes[node.meta["module"]],)
    elif node.target in _WITH_THEIR_INPUT:
        devices = ir.devices_of(bases[0]) if bases else context.options.devices[:1]
    elif node.meta["pin"]:
        devices = node.meta["pin"]
    elif node.meta["phase"] == "update" and node.meta["module"] in homes and any(map(_is_weight_grad, bases)):
        devices = (homes[node.meta["module"]],)  # The gradient must go there anyway, and need not wait to be clipped.
    else:
        listed = [base for base in bases if ir.devices_of(base)[0] in context.options.devices]
        devices = ir.devices_of(max(listed, key=ir.nbytes)) if listed else context.options.devices[:1]
        if listed and max(listed, key=ir.nbytes).op == "placeholder":
            devices = devices[:1]
    return devices if ir.runs_per_microbatch(node) else devices[:1]


def _is_weight_grad(node: fx.Node) -> bool:
    return bool(node.meta["phase"] == "weight_grad")


def _due_on(node: fx.Node, context: Context) -> Devices:
    slot, index = context.slot_of(node), ir.slot_index(node)
    source = None if node.op == "placeholder" else ir.base_of(ir.operand(node)).meta.get("device")
    source = source if source is None or isinstance(source, str) else source[0]
    if slot and slot.has_home and index is not None:
        default = source if source in context.options.devices else _beside_its_module(index, context)
        return (context.homes.setdefault(index, default),)
    if node.op == "placeholder" and not ir.runs_per_microbatch(node):
        return context.everywhere(slot)
    copies = context.everywhere(slot) if slot else context.result_devices
    of_rank = ([name for name in copies if device_of(name).rank == rank] for rank in context.ranks)
    return tuple(nearest(names, source or names[0]) for names in of_rank)


def _beside_its_module(index: int, context: Context) -> str:
    """For state that no layer reads, such as BatchNorm's counter or an averaged copy of the weights."""
    slots = context.script.slots
    module = slots[index].name.rpartition(".")[0]
    siblings = (home for other, home in context.homes.items() if slots[other].name.rpartition(".")[0] == module)
    return next(siblings, context.options.devices[0])
