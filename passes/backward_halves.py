"""Parts the ops that compute an input's gradient and a weight's gradient at once."""

from typing import Any

from torch import fx

from fxplace.core import ir, torch_compat
from fxplace.passes.support.context import Context


def part_backward_ops(graph: fx.Graph, context: Context) -> None:
    """Split a backward op by its output mask wherever its halves may run apart.

    A convolution's halves share no work, so they are always parted. A norm's are only if a rule parts them.
    """
    if len(context.options.devices) == 1:
        return
    for node in list(graph.nodes):
        if node.meta.get("phase") != "input_grad" or not isinstance(node.target, torch_compat.OpOverload):
            continue
        weight_outputs = [user for user in node.users if user.meta.get("phase") == "weight_grad"]
        arguments = ir.arguments(node)
        if "output_mask" not in arguments or not weight_outputs or len(node.args) < len(arguments):
            continue
        if ir.op_name(node) == "convolution_backward" or weight_outputs[0].meta["pin"] != node.meta["pin"]:
            _part(node, weight_outputs, list(arguments).index("output_mask"))


def _part(node: fx.Node, weight_outputs: list[fx.Node], mask_position: int) -> None:
    with node.graph.inserting_after(node):
        half = ir.clone_node(node, phase="weight_grad", pin=weight_outputs[0].meta["pin"])
    for output in weight_outputs:
        output.replace_input_with(node, half)
    for each in (node, half):
        used = {user.args[1] for user in each.users}
        values: Any = each.meta["val"]
        each.update_arg(mask_position, [position in used for position in range(len(values))])
        each.meta["val"] = tuple(value if position in used else None for position, value in enumerate(values))
