"""Moves state between processes. A rank keeps only a `meta` shell of what lives on another."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxplace.config.devices import device_of
from fxplace.core import torch_compat
from fxplace.core.homes import home_of
from fxplace.core.live_optimizers import parameters_of
from fxplace.distributed import shared_state
from fxplace.distributed.peers import Peers
from fxplace.runtime import state


def holder_of(tensor: Tensor) -> int:
    """The rank whose copy counts. Until a plan has placed a tensor, that is rank 0."""
    home = home_of(tensor)
    return (device_of(home.device).rank or 0) if home else 0


def is_elsewhere(tensor: Tensor) -> bool:
    return tensor.is_meta and home_of(tensor) is not None


def relocate(peers: Peers, tensor: Tensor, ranks: Sequence[int]) -> None:
    """Put a tensor, its gradient and its optimizer state in the host memory of `ranks`, and free it on all others."""
    source, content = holder_of(tensor), None
    optimizers = dict(shared_state.optimizers)
    with torch.inference_mode(False), torch.no_grad():
        if peers.rank == source and any(rank != source for rank in ranks):
            states = {name: dict(each.state[tensor]) for name, each in optimizers.items() if each.state.get(tensor)}
            content = on_host((tensor, tensor.grad, states))
        content = peers.share(content, source, ranks)
        if peers.rank not in ranks:
            state.replace(tensor, _shell(tensor), None if tensor.grad is None else _shell(tensor.grad))
            for optimizer in optimizers.values():
                optimizer.state.pop(tensor, None)
        elif peers.rank == source:
            # A snapshot cannot share memory that is mapped from a file.
            if tensor.is_cpu and not tensor.untyped_storage().resizable() and not tensor.is_pinned():
                torch_compat.replace_data(tensor, tensor.detach().clone())
        else:
            data, grad, states = on_host(content)  # Nor can it share what `torch.load` has made.
            state.replace(tensor, data, grad)
            for name, optimizer in optimizers.items():
                optimizer.state.pop(tensor, None)
                optimizer.state.update({tensor: states[name]} if name in states else {})


def hand_over_stranded_state(peers: Peers, optimizer: Optimizer) -> None:
    """Send on what rank 0 holds for parameters that left it in a step without this optimizer, such as an evaluation."""
    parameters = parameters_of(optimizer)

    def is_stranded(parameter: Tensor) -> bool:
        values = torch_compat.tree_leaves(optimizer.state.get(parameter, {}))
        return is_elsewhere(parameter) and bool(values) and not any(getattr(each, "is_meta", False) for each in values)

    for position in peers.share([index for index, each in enumerate(parameters) if is_stranded(each)], 0):
        parameter = parameters[position]
        own = optimizer.state.pop(parameter, {})
        received = peers.share(on_host(dict(own)) if peers.rank == 0 else None, 0, [holder_of(parameter)])
        if not parameter.is_meta:
            optimizer.state[parameter] = state.moved_state(optimizer, parameter, received, parameter.device)
    for parameter in filter(is_elsewhere, parameters):
        optimizer.state.pop(parameter, None)


def copy_from_first_rank(peers: Peers, tensor: Tensor) -> None:
    """For a tensor of which every rank keeps a copy."""
    own = on_host(tensor)
    first = peers.share(own, 0)
    if not torch.equal(first, own):
        tensor.detach().copy_(first)


def on_host(value: Any) -> Any:
    """A copy, because saving a view would send all of its storage."""
    return torch_compat.tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), value)


def _shell(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")
