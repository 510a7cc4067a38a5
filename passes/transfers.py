"""Inserts the copies between devices."""

from collections import defaultdict

from torch import fx

from fxplace.config.devices import Devices, device_of
from fxplace.core import ir
from fxplace.errors import PlacementError
from fxplace.passes.support.context import Context
from fxplace.planning.costs import no_work


def insert_transfers(graph: fx.Graph, context: Context) -> None:
    """Copy each value once to every other device that reads it.

    Needs a device on every node. Afterwards only transfers, and totals of replicas, read across devices.
    """
    order = {node: position for position, node in enumerate(graph.nodes)}
    for value in list(ir.values(graph)):
        readers: dict[Devices, list[fx.Node]] = defaultdict(list)
        for user in sorted(value.users, key=lambda user: order.get(user, -1)):
            if (
                user.op != "output"
                and user.target is not ir.total
                and not ir.is_readable_on(value, ir.devices_of(user))
            ):
                readers[ir.devices_of(user)].append(user)
        if not ir.differs_per_microbatch(value) and any(len(devices) > 1 for devices in readers):
            # Replicas share one broadcast, so that no device gets a weight twice.
            everyone = tuple(dict.fromkeys(device for devices in readers for device in devices))
            readers = {everyone: sorted((user for users in readers.values() for user in users), key=order.__getitem__)}
        for devices, users in readers.items():
            _require_known_size(value, devices)
            with graph.inserting_before(users[0]):
                layout = value.meta.get("layout")
                copy = ir.add_node(
                    graph,
                    ir.transfer,
                    (value,),
                    users[0],
                    val=value.meta["val"],
                    layout=layout,
                    size=value.meta["size"],
                    work=no_work(),
                )
            ir.set_devices(copy, devices)
            copy.meta["segment"] = min(reader.meta["segment"] for user in users for reader in _tasks_behind(user))
            for user in users:
                user.replace_input_with(value, copy)


def _tasks_behind(user: fx.Node) -> list[fx.Node]:
    return ir.readers_of(user) if ir.is_inlined(user) else [user]


def _require_known_size(value: fx.Node, targets: Devices) -> None:
    if ir.is_data_dependent(value) and len({device_of(name).rank for name in (*ir.devices_of(value), *targets)}) > 1:
        raise PlacementError(
            f"{value.meta['source']}: a tensor whose size depends on the data would cross between processes. "
            "Keep the code that uses it, and its backward, on one rank with `fxplace.on`, or use a mask."
        )
