"""Moves state between processes. A rank keeps only a `meta` shell of what lives on another."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from fxplace import internals
from fxplace.devices import device_of
from fxplace.errors import FxplaceError, PlacementError
from fxplace.homes import home_of
from fxplace.runtime import state
from fxplace.runtime.peers import Peers


def holder_of(tensor: Tensor) -> int:
    """The rank whose copy counts. Until a plan has placed a tensor, that is rank 0."""
    home = home_of(tensor)
    return (device_of(home.device).rank or 0) if home else 0


def relocate(peers: Peers, tensor: Tensor, ranks: Sequence[int]) -> None:
    """Put a tensor, its gradient and its optimizer state in the host memory of `ranks`, and free it on all others."""
    source, content = holder_of(tensor), None
    if peers.rank == source and tensor.is_meta:
        raise PlacementError(
            f"a weight of shape {tuple(tensor.shape)} is on `meta` on rank {source}, so the step can be planned but not "
            "run. Load weights first, for example with `load_state_dict(torch.load(path, mmap=True), assign=True)`."
        )
    optimizers = [
        optimizer
        for optimizer in state.known_optimizers()
        if any(each is tensor for group in optimizer.param_groups for each in group["params"])
    ]
    if peers.rank == source and any(rank != source for rank in ranks):
        parts = (tensor, tensor.grad, [dict(optimizer.state.get(tensor, {})) for optimizer in optimizers])
        # A copy, because saving a view would send all of its storage.
        content = internals.tree_map_only(Tensor, lambda each: each.detach().to("cpu", copy=True), parts)
    content = peers.share(content, source, ranks)
    with torch.no_grad():
        if peers.rank not in ranks:
            state.replace(tensor, _shell(tensor), None if tensor.grad is None else _shell(tensor.grad))
            for optimizer in optimizers:
                optimizer.state.pop(tensor, None)
        elif peers.rank != source:
            data, grad, states = content
            state.replace(tensor, data, grad)
            for optimizer, received in zip(optimizers, states, strict=True):
                optimizer.state.pop(tensor, None)
                optimizer.state.update({tensor: received} if received else {})


def _shell(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


class Elsewhere(Tensor):
    """A `state_dict` entry that lives on another rank. torch.distributed.checkpoint passes over it."""

    def __create_write_items__(self, *_: object) -> list[Any]:
        return []

    def __create_chunk_list__(self) -> list[Any]:
        return []

    def __get_tensor_shard__(self, _: object) -> NoReturn:
        raise AssertionError("it has no shards")

    def __reduce_ex__(self, _: object) -> NoReturn:
        raise FxplaceError(
            "this rank holds only part of the model, so saving its state_dict would lose the rest. Call "
            "`step.gather()` on every rank first, or save with torch.distributed.checkpoint."
        )


def mark_absent_entries(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        has_state = any(True for _ in (*module.parameters(recurse=False), *module.buffers(recurse=False)))
        if has_state and _mark_entries not in internals.state_dict_hooks(module):
            module.register_state_dict_post_hook(_mark_entries)


def _mark_entries(module: nn.Module, entries: dict[str, Any], prefix: str, _: object) -> None:
    for name, tensor in (
        *module.named_parameters(recurse=False, remove_duplicate=False),
        *module.named_buffers(recurse=False),
    ):
        if tensor.is_meta and home_of(tensor) and prefix + name in entries:
            entries[prefix + name] = tensor.detach().as_subclass(Elsewhere)
