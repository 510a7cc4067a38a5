"""Brings what the ranks have written between two calls to the tensors' homes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fxplace.core import torch_compat
from fxplace.core.checksums import Checksums
from fxplace.distributed import shared_state
from fxplace.distributed.peers import Peers
from fxplace.distributed.placed_tensors import DATA, GRAD, MIXED, Placed
from fxplace.distributed.state_transfer import holder_of, on_host
from fxplace.errors import PeerError
from fxplace.runtime.state import moved_state

_ROUNDING = 1e-6
"""The same write on two ranks may take different kernels."""


class Merge:
    def __init__(self, peers: Peers, tensors: Sequence[Tensor]) -> None:
        """`tensors` are in the same order on every rank."""
        self._peers, self._tensors = peers, tensors
        self._records = {at: placed for at, each in enumerate(tensors) if (placed := shared_state.record_of(each))}
        optimizers = dict(shared_state.optimizers)
        self._writes = {
            (at, part): value
            for at, placed in self._records.items()
            for part, value in placed.writes(optimizers).items()
        }
        self._accepted: dict[tuple[int, str], Any] = {}
        self.is_needed = bool(self._writes) or any(
            each.round.is_doubtful or (each.round.is_over and each.round.is_changing) for each in self._records.values()
        )

    def agree(self) -> None:
        """If one rank needs it, all must call it. Writes that conflict raise on all of them, and change nothing."""
        peers = self._peers
        rounds = {each.round for each in self._records.values()}
        stamps = {round.name: -1 if round.is_changing else round.changes for round in rounds}
        if any(theirs != stamps or -1 in theirs.values() for theirs in peers.all_gather(stamps)):
            raise PeerError(f"an earlier call failed while it was changing the state. {MIXED}")
        claims = peers.all_gather({key: _checksum(value) for key, value in self._writes.items()})
        differing = []
        for key in sorted({key for theirs in claims for key in theirs}):
            if holder_of(self._tensors[key[0]]) == peers.rank:
                own = _checksum(self._at_home(*key))
                differing += [(key, rank) for rank, theirs in enumerate(claims) if theirs.get(key, own) != own]
        table, conflicts = peers.all_gather(differing), []
        for round in rounds:
            round.is_doubtful = False
        with peers.exchanging():
            for home, (key, rank) in ((home, each) for home, theirs in enumerate(table) for each in theirs):
                value = peers.share(on_host(self._writes[key]) if peers.rank == rank else None, rank, [home])
                if peers.rank == home and not self._accept(key, value):
                    conflicts.append(_conflict(self._records[key[0]], key[1], rank, home))
        for conflict in (each for theirs in peers.all_gather(conflicts) for each in theirs):
            raise PeerError(conflict)
        for placed in self._records.values():
            placed.let_go_of_old_data()
        peers.all_gather_ints([])  # No home may go on while another rank still reads.

    def _at_home(self, at: int, part: str) -> Any:
        tensor = self._tensors[at]
        if part in (DATA, GRAD):
            return tensor if part == DATA else tensor.grad
        return dict(shared_state.optimizers[part].state.get(tensor, {}))

    def _accept(self, key: tuple[int, str], value: Any) -> bool:
        if key in self._accepted:
            return _agree(self._accepted[key], value, _ROUNDING)
        own, placed = on_host(self._at_home(*key)), self._records[key[0]]
        try:
            is_unwritten = _agree(own, placed.as_last_left(key[1]), 0)
        except PeerError:
            is_unwritten = False
        if is_unwritten and (key[1] != DATA or (own.shape, own.dtype) == (value.shape, value.dtype)):
            self._accepted[key] = value
        return key in self._accepted or _agree(own, value, _ROUNDING)

    def apply(self) -> None:
        """Call once the snapshots have been released."""
        with torch.no_grad():
            for (at, part), value in self._accepted.items():
                tensor = self._tensors[at]
                if part == DATA:
                    tensor.copy_(value)
                elif part == GRAD:
                    tensor.grad = value.to(tensor.device)
                else:
                    optimizer = shared_state.optimizers[part]
                    optimizer.state.pop(tensor, None)
                    if value:
                        optimizer.state[tensor] = moved_state(optimizer, tensor, value, tensor.device)


def _conflict(placed: Placed, part: str, rank: int, home: int) -> str:
    what = {DATA: "`{}`", GRAD: "`{}.grad`"}.get(part, "the optimizer's state for `{}`").format(placed.name)
    return (
        f"the ranks have written different values to {what}, which lives on rank {home}: that of rank {rank} cannot be "
        "kept. Write the same value on every rank, or write on one rank only."
    )


def _checksum(value: Any) -> Mapping[str, str]:
    leaves = torch_compat.leaves_by_path(on_host(value))
    forms = {f"form of {path}": (each.shape, each.dtype) for path, each in leaves.items() if isinstance(each, Tensor)}
    return Checksums(leaves | forms).facts()


def _agree(first: Any, second: Any, tolerance: float) -> bool:
    def agree(one: Any, other: Any) -> bool:
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            return type(one) is type(other) and bool(one == other)
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not one.is_floating_point() or not one.numel():
            return torch.equal(one, other)
        scale = one.abs().nan_to_num(0, 0).max().item()
        return torch.allclose(one, other, rtol=0, atol=tolerance * scale, equal_nan=True)

    ours, theirs = map(torch_compat.leaves_by_path, (first, second))
    return ours.keys() == theirs.keys() and all(agree(each, theirs[path]) for path, each in ours.items())
