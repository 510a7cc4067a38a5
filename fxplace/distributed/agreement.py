"""Makes sure that every rank runs the same step."""

import dataclasses
import hashlib
import os
from collections.abc import Mapping

from torch import Tensor, fx

from fxplace.config.options import Options
from fxplace.core.checksums import Checksums
from fxplace.core.digest import digest
from fxplace.core.script import Bindings, Script
from fxplace.distributed.peers import Peers
from fxplace.errors import PeerError
from fxplace.planning.compiled_plan import CompiledPlan

SAME_SCRIPT = 'Every rank must run the same script, on the same whole batch or with batch="per_rank" on its own rows.'
_PUBLIC_NAMES = {"rules": "placement"}


def as_number(text: str) -> int:
    return int(hashlib.sha256(text.encode()).hexdigest()[:15], 16)


def describe_settings(options: Options) -> dict[str, str]:
    names = [field.name for field in dataclasses.fields(options) if field.name not in ("models", "timeout")]
    return {f"the setting `{_PUBLIC_NAMES.get(name, name)}`": repr(getattr(options, name)) for name in names}


def describe_call(script: Script, bindings: Bindings, graph: fx.Graph) -> dict[str, str]:
    """Facts about a step's first call, in the order in which a difference is best reported."""
    facts = {}
    for slot, tensor in zip(script.slots, bindings.tensors, strict=True):
        shape = tuple(tensor.shape) if slot.batch_dim is None else "rows"
        facts[f"`{slot.name}`"] = f"{tensor.dtype} {shape}" + ("" if tensor.requires_grad else " without grad")
        if slot.kind == "argument" and slot.batch_dim is None:
            facts[f"the batch: the strides of `{slot.name}`"] = str(tensor.stride())
    for number, optimizer in enumerate(dict.fromkeys(call.optimizer for call in script.calls if call.optimizer)):
        facts[f"the class of optimizer {number}"] = type(optimizer).__name__
    facts["the ops that the step runs: their checksum"] = digest(graph)
    return facts


def describe_constants(plan: CompiledPlan) -> dict[str, str]:
    """The values that the capture has baked in, such as a NumPy array's."""
    values = {
        f"the checksum of constant {number}, at {os.path.basename(node.meta['source'])}": value
        for number, node in enumerate(plan.graph.find_nodes(op="get_attr"))
        if isinstance(value := plan.constants[str(node.target)], Tensor)
    }
    return Checksums(values).facts()


def require_same(peers: Peers, facts: Mapping[str, str]) -> None:
    first, *others = peers.all_gather(dict(facts))
    for rank, theirs in enumerate(others, start=1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise PeerError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, and rank {rank} has "
                    f"{theirs.get(name, 'none')}. {SAME_SCRIPT}"
                )


def plan_fingerprint(plan: CompiledPlan) -> int:
    """Equal for plans whose exchanges match."""
    instructions = [
        (instruction.verb, instruction.device, instruction.instance.task, instruction.instance.microbatch)
        for each in plan.simulation.instructions
        for instruction in each
    ]
    return as_number(digest(plan.graph) + repr(instructions))
