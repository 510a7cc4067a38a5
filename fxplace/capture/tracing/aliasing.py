"""Refuses tensors that share memory where a graph, which sees them as separate, would get it wrong."""

from torch import Tensor, fx

from fxplace.capture.tracing.trace import Capture
from fxplace.core.script import Bindings, Script
from fxplace.errors import CaptureError


def refuse_shared_memory(captured: Capture, bindings: Bindings) -> None:
    """Among the tensors that the graph uses, one that is written to or moved may overlap no other."""
    script, guards = captured.script, captured.guards
    written = {slot for commit in script.commits for slot in commit.data}
    tensors = [
        (bindings.tensors[slot], script.slots[slot].name, slot in written or script.slots[slot].has_home)
        for slot in captured.used
    ]
    grads = {slot: bindings.tensors[slot].grad for slot, facts in guards.grads.items() if facts is not None}
    tensors += [(grad, f"{script.slots[slot].name}.grad", True) for slot, grad in grads.items() if grad is not None]
    slots = [*captured.used, *grads]
    spans = [(*_span(each), number) for number, (each, _, _) in enumerate(tensors) if _has_memory(each)]
    reach: dict[object, tuple[int, int]] = {}
    for start, end, number in sorted(spans):
        tensor, name, may_change = tensors[number]
        earlier_end, earlier = reach.get(tensor.device, (0, number))
        if start < earlier_end and (may_change or tensors[earlier][2]):
            raise CaptureError(
                f"{captured.lines[slots[number]]}: `{tensors[earlier][1]}` and `{name}` share memory, and one of "
                "them is written to or moved. Use one tensor and take the view inside the step, or clone one."
            )
        reach[tensor.device] = max((earlier_end, earlier), (end, number))


def minds_aliases(script: Script, graph: fx.Graph) -> bool:
    """Whether every call must be checked, because a write could come between two reads of one piece of memory."""
    reads_after_commit = any(node.meta["read"].commit for node in graph.find_nodes(op="placeholder"))
    return reads_after_commit or any(commit.data for commit in script.commits)


def _has_memory(tensor: Tensor) -> bool:
    return bool(tensor.numel()) and not (tensor.is_meta or tensor.is_sparse)


def _span(tensor: Tensor) -> tuple[int, int]:
    if tensor.is_contiguous():
        return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
