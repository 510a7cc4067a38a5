"""Makes sure that every rank runs the same step."""

import dataclasses
import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor, fx

from fxplace import ir
from fxplace.errors import PeerError
from fxplace.options import Options
from fxplace.planning.blueprint import Blueprint
from fxplace.runtime.peers import Peers
from fxplace.script import Frame, Script


def _digest(text: str | bytes) -> str:
    return hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:15]


def checksum(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().view(-1)
    return _digest(flat.clone().view(torch.uint8).numpy().tobytes())


def describe_call(options: Options, script: Script, frame: Frame, graph: fx.Graph) -> dict[str, str]:
    """Facts about a step's first call, in the order in which a difference is best reported."""
    settings = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
    facts = {
        f"the setting `{name}`": repr(value) for name, value in settings.items() if name not in ("models", "timeout")
    }
    for slot, tensor in zip(script.slots, frame.tensors, strict=True):
        facts[f"`{slot.name}`"] = f"{tensor.dtype} {tuple(tensor.shape)}" + (
            "" if tensor.requires_grad else " without grad"
        )
    for slot, tensor in zip(script.slots, frame.tensors, strict=True):
        if slot.kind == "argument" and not tensor.is_meta:
            facts[f"the batch: the checksum of `{slot.name}`"] = checksum(tensor)
    for number, optimizer in enumerate(dict.fromkeys(call.optimizer for call in script.calls if call.optimizer)):
        groups = [{key: value for key, value in group.items() if key != "params"} for group in optimizer.param_groups]
        facts[f"the settings of optimizer {number}"] = f"{type(optimizer).__name__} {groups}"
    facts["the ops that the step runs: their checksum"] = _digest(_listing(graph))
    return facts


def require_same(peers: Peers, facts: Mapping[str, str]) -> None:
    first, *others = peers.swap(dict(facts))
    for rank, theirs in enumerate(others, start=1):
        for name in {**first, **theirs}:
            if first.get(name) != theirs.get(name):
                raise PeerError(
                    f"the ranks disagree on {name}: rank 0 has {first.get(name, 'none')}, and rank {rank} has "
                    f"{theirs.get(name, 'none')}. Every rank must run the same script on the same whole batch."
                )


def fingerprint(blueprint: Blueprint) -> int:
    """Equal for plans whose exchanges match."""
    actions = [
        (action.verb, action.device, action.run.task, action.run.microbatch)
        for each in blueprint.simulation.actions
        for action in each
    ]
    return int(_digest(_listing(blueprint.graph) + repr(actions)), 16)


def _listing(graph: fx.Graph) -> str:
    return repr(
        [
            (
                ir.op_name(node),
                node.args,
                node.meta.get("device"),
                [(tuple(each.shape), each.dtype) for each in ir.tensors_of(node)],
            )
            for node in ir.values(graph)
        ]
    )
