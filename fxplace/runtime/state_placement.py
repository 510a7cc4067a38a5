"""Keeps one plan's parameters and buffers at their homes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from fxplace.config.devices import device_of
from fxplace.core import ir
from fxplace.core.homes import home_of, set_home, trainers_of, whereabouts
from fxplace.core.script import Bindings
from fxplace.errors import PlacementError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.runtime import state


class Move(NamedTuple):
    slot: int
    tensor: Tensor
    home: str


class StatePlacement:
    def __init__(self, plan: CompiledPlan, placed: dict[int, Tensor], rank: int | None, step: int) -> None:
        """`placed` collects, by `id`, the tensors that `gather` must bring back."""
        self._trainers = {step} if plan.is_training else set()
        self.plan = plan
        self._placed = placed
        self.runs_optimizer = bool(plan.script.calls)
        self._places = {
            slot: device_of(name).torch if device_of(name).rank == rank else None for slot, name in plan.homes.items()
        }
        """None for a home in another process."""
        self.is_first = True
        self._when_all_at_home: list[object] | None = None
        read = {ir.slot_index(node) for node in plan.graph.find_nodes(op="placeholder")}
        self._fetched_by_gpus = {
            ir.slot_index(ir.origin_of(ir.operand(node)))
            for node in plan.graph.find_nodes(op="call_function", target=ir.transfer)
            if any((each.type, each.rank) == ("cuda", rank) for each in map(device_of, ir.devices_of(node)))
        }
        self.homeless = [
            index for index, slot in enumerate(plan.script.slots) if slot.kind == "other" and index in read
        ]
        state.follow_optimizers(call.optimizer for call in plan.script.calls if call.optimizer)

    def moves(self, bindings: Bindings) -> list[Move]:
        """The tensors that are not at home. On the first call all count, since their optimizer state may not be."""
        plan = self.plan
        found = whereabouts([bindings.tensors[slot] for slot in plan.homes])
        if found == self._when_all_at_home:
            return []
        moves = []
        for slot, name in plan.homes.items():
            tensor, place = bindings.tensors[slot], self._places[slot]
            home = home_of(tensor)
            is_there = tensor.is_meta if place is None else tensor.device == place
            if (
                self.is_first
                or not is_there
                or id(tensor) not in self._placed
                or home is None
                or home.device != name
                or not self._trainers.issubset(trainers_of(tensor))
            ):
                moves.append(Move(slot, tensor, name))
        self._when_all_at_home = None if moves else found
        return moves

    def spreads(self, moves: Sequence[Move]) -> bool:
        """Whether the model will be anywhere else than on the one device where the user's own code expects it."""
        return len({*self._places.values(), *(move.tensor.device for move in moves)}) > 1

    def require_weights(self, moves: Sequence[Move]) -> None:
        for move in moves:
            if move.tensor.is_meta:
                raise PlacementError(
                    f"{self.plan.script.slots[move.slot].name} is on `meta`, so the step can be planned but not "
                    "run. Load weights first, for example with `load_state_dict(torch.load(path, mmap=True), "
                    "assign=True)`."
                )

    def require_optimizers_can_run(self, bindings: Bindings) -> None:
        """torch would find out only after backward, with a bare assertion."""
        script, homes = self.plan.script, self.plan.homes
        optimizers = [*script.outside_optimizers, *(call.optimizer for call in script.calls if call.optimizer)]
        on_hosts = {id(bindings.tensors[slot]): slot for slot, home in homes.items() if device_of(home).is_host}
        for optimizer in optimizers:
            groups = (each for each in optimizer.param_groups if each.get("capturable") and not each.get("fused"))
            trained = (id(each) for group in groups for each in group["params"] if each.requires_grad)
            for slot in map(on_hosts.__getitem__, filter(on_hosts.__contains__, trained)):
                raise PlacementError(
                    f"{type(optimizer).__name__} has `capturable=True`, which torch supports only on accelerators, and "
                    f'`{script.slots[slot].name}` is to be updated on "{homes[slot]}". Leave `capturable` out, since '
                    'the update is never captured, or place "*:update" on a GPU.'
                )

    def settle(self, moves: Sequence[Move]) -> None:
        """Each tensor must already be in the process of its home."""
        self.require_weights([move for move in moves if self._places[move.slot] is not None])
        leaving = [move.tensor for move in moves if move.tensor.device != self._places[move.slot]]
        if leaving and not self.plan.options.is_distributed:
            state.follow_outside_optimizers(leaving)
        for slot, tensor, home in moves:
            if (place := self._places[slot]) is not None:
                state.move(tensor, place)
                if place.type == "cpu" and slot in self._fetched_by_gpus:
                    state.pin_weight(tensor)
            set_home(tensor, home, self._trainers.union(trainers_of(tensor)))
            self._placed[id(tensor)] = tensor
        self.is_first = False

    def adopt_rebound(self, buffers: Mapping[int, Tensor], bindings: Bindings) -> None:
        """A buffer that the step rebinds is a new tensor, which takes over the home of the old one."""
        for key, tensor in buffers.items():
            slot = self.plan.script.rebound[key]
            self._placed.pop(id(bindings.tensors[slot]), None)
            set_home(tensor, self.plan.homes[slot], self._trainers)
            self._placed[id(tensor)] = tensor
