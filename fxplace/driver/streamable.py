"""Refuses the steps for which a delayed update has no one meaning."""

from typing import NoReturn

from fxplace.capture.tracing.trace import Capture
from fxplace.config.rules import BACKWARD
from fxplace.core import ir
from fxplace.core.script import Bindings
from fxplace.errors import CaptureError


def require_streamable(captured: Capture, bindings: Bindings) -> None:
    """Up to its first commit a step reads the delayed weights, and after it the newest."""
    graph, script = captured.graph, captured.script
    weights = set(script.weight_slots(bindings))
    delayed = ir.descendants(
        graph, lambda node: node.op == "placeholder" and ir.slot_index(node) in weights and not node.meta["read"].commit
    )
    written: dict[object, int] = {
        key: slot for commit in script.commits for slot, key in commit.data.items() if slot in weights
    }
    for node in ir.values(graph):
        is_late = script.segments[node.meta["segment"]].commits_before > 0
        if node.target is ir.store and node.args[1] in written and (node in delayed or not is_late):
            what = f"writes to `{script.slots[written[node.args[1]]].name}` from the delayed weights"
            _refuse(ir.operand(node).meta["source"], what, "Leave that to an optimizer, or do it after `step()`")
        if is_late and node.meta["phase"] in BACKWARD:
            what = "runs a backward after a call of an optimizer, scheduler or scaler"
            _refuse(node.meta["source"], what, "Put every backward before the first such call")


def _refuse(line: str, what: str, advice: str) -> NoReturn:
    raise CaptureError(f"{line}: the step {what}, so it cannot be streamed. {advice}, or use `staleness=0`.")
