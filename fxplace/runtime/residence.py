"""Keeps one plan's parameters and buffers at their homes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fxplace import ir
from fxplace.devices import device_of
from fxplace.errors import PlacementError
from fxplace.homes import Home, home_of, set_home
from fxplace.planning.blueprint import Blueprint
from fxplace.runtime import state
from fxplace.script import Frame, stored_keys

Move = tuple[int, Tensor, Home]
Mover = Callable[[list[tuple[Tensor, str]]], None]


class Residence:
    def __init__(
        self, blueprint: Blueprint, placed: dict[int, Tensor], rank: int | None, move_between_ranks: Mover | None
    ) -> None:
        """`placed` collects, by `id`, the tensors that `gather` must bring back."""
        self.fingerprint = 0
        self._blueprint = blueprint
        self._placed = placed
        self._move_between_ranks = move_between_ranks
        self._places = {
            slot: device_of(name).torch if device_of(name).rank == rank else None
            for slot, name in blueprint.homes.items()
        }
        """None for a home in another process."""
        self.is_first = True
        read = {ir.slot_index(node) for node in blueprint.graph.find_nodes(op="placeholder")}
        self.homeless = [
            index for index, slot in enumerate(blueprint.script.slots) if slot.kind == "other" and index in read
        ]
        assigned = {
            key for commit in blueprint.script.commits for each in commit.assignments for key in stored_keys(each.value)
        }
        self._rebound: dict[Any, int] = {
            node.args[1]: node.meta["slot"]
            for node in blueprint.graph.find_nodes(op="call_function", target=ir.store)
            if node.args[1] in assigned and node.meta["slot"] in blueprint.homes
        }
        state.follow_optimizers(call.optimizer for call in blueprint.script.calls if call.optimizer)

    def moves(self, frame: Frame) -> list[Move]:
        """The tensors that are not at home. On the first call all count, since their optimizer state may not be."""
        blueprint = self._blueprint
        moves = []
        for slot, name in blueprint.homes.items():
            tensor, place = frame.tensors[slot], self._places[slot]
            home = home_of(tensor)
            is_there = tensor.is_meta if place is None else tensor.device == place
            if (
                self.is_first
                or not is_there
                or home is None
                or home.device != name
                or home.is_fixed < blueprint.is_training
            ):
                moves.append((slot, tensor, Home(name, blueprint.is_training or (home is not None and home.is_fixed))))
        return moves

    def settle(self, moves: list[Move]) -> None:
        if self._move_between_ranks is not None:
            self._move_between_ranks([(tensor, home.device) for _, tensor, home in moves])
        elif meta := [slot for slot, tensor, _ in moves if tensor.is_meta]:
            raise PlacementError(
                f"{self._blueprint.script.slots[meta[0]].name} is on `meta`, so the step can be planned but not run. Load "
                "weights first, for example with `load_state_dict(torch.load(path, mmap=True), assign=True)`."
            )
        for slot, tensor, home in moves:
            if (place := self._places[slot]) is not None:
                state.move(tensor, place)
            set_home(tensor, home)
            self._placed[id(tensor)] = tensor
        self.is_first = False

    def adopt_rebound(self, frame: Frame) -> None:
        """A buffer that the step rebinds is a new tensor, which takes over its forerunner's home."""
        for key, slot in self._rebound.items():
            if key in frame.stored:
                set_home(frame.stored[key], Home(self._blueprint.homes[slot], self._blueprint.is_training))
                self._placed.pop(id(frame.tensors[slot]), None)
                self._placed[id(frame.stored[key])] = frame.stored[key]
