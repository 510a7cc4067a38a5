"""Refuses tensors that share memory where a graph, which sees them as separate, would get it wrong."""

from collections.abc import Collection

from torch import Tensor, fx

from fxplace.core.script import Bindings, Script
from fxplace.errors import CaptureError


def refuse_shared_memory(script: Script, bindings: Bindings, used: Collection[int]) -> None:
    """Among the `used` slots, one that is written to or moved may overlap no other."""
    written = {slot for commit in script.commits for slot in commit.data}
    reach: dict[object, tuple[int, int]] = {}
    spans = [
        (*_span(bindings.tensors[slot]), slot)
        for slot in used
        if bindings.tensors[slot].numel() and not bindings.tensors[slot].is_meta
    ]
    for start, end, slot in sorted(spans):
        device = bindings.tensors[slot].device
        earlier_end, earlier = reach.get(device, (0, slot))
        if start < earlier_end and any(each in written or script.slots[each].has_home for each in (earlier, slot)):
            raise CaptureError(
                f"`{script.slots[earlier].name}` and `{script.slots[slot].name}` share memory, and one of them is "
                "written to or moved. Use one tensor and take the view inside the step, or clone one."
            )
        reach[device] = max((earlier_end, earlier), (end, slot))


def minds_aliases(script: Script, graph: fx.Graph) -> bool:
    """Whether every call must be checked, because a write could come between two reads of one piece of memory."""
    reads_after_commit = any(node.meta["read"].commit for node in graph.find_nodes(op="placeholder"))
    return reads_after_commit or any(commit.data for commit in script.commits)


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
