"""What all the plans of one step share: its workers, its peers, its cost model and its memory budgets."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from fxplace import internals
from fxplace.devices import device_of, is_present, require_present, shares_memory
from fxplace.errors import PeerError, PlacementError
from fxplace.homes import Home, set_home
from fxplace.options import Options
from fxplace.planning.blueprint import Blueprint
from fxplace.planning.costs import Costs
from fxplace.runtime import agreement, remote_state, state
from fxplace.runtime.cluster_costs import measure_cluster
from fxplace.runtime.measurement import measure_machine, memory_info
from fxplace.runtime.messages import Messenger
from fxplace.runtime.optimizers import treats_parameters_apart
from fxplace.runtime.peers import Peers
from fxplace.runtime.residence import Residence
from fxplace.runtime.workers import Workers
from fxplace.script import Frame, Script


class Machine:
    def __init__(self, options: Options, costs: Costs | None, group: Any) -> None:
        self.workers = Workers()
        self.rank: int | None = None
        """None until the step has met its peers, and for a step in one process."""
        self._options = options
        self._costs = costs
        self._group = group
        self._budgets: dict[str, int] | None = None
        self._peers: Peers | None = None
        self._has_met = False
        self._has_run = False
        self._placed: dict[int, Tensor] = {}

    @property
    def messenger(self) -> Messenger:
        assert self._peers is not None
        return Messenger(self._peers)

    def owns(self, device: str) -> bool:
        return device_of(device).rank == self.rank

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with self._together():
            if not self._has_run:
                require_present(filter(self.owns, self._options.devices))
                self._has_run = True
            yield

    def planning(self) -> contextlib.AbstractContextManager[None]:
        """Given a cost model, one process can plan for ranks that have not been started."""
        is_alone = self._costs is not None and self._group is None and not dist.is_initialized()
        return contextlib.nullcontext() if is_alone else self._together()

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        if not self._options.is_distributed:
            yield
            return
        is_new = self._peers is None
        self._peers = self._peers or Peers(self._options.devices, self._group, self._options.timeout)
        self.rank = self._peers.rank
        with self._peers.failing_together():
            if is_new:
                self._peers.connect()
            yield

    def meet(self, script: Script, frame: Frame, graph: fx.Graph) -> None:
        """At the first capture, refuse ranks that differ."""
        if self._peers is None or self._has_met:
            return
        agreement.require_same(self._peers, agreement.describe_call(self._options, script, frame, graph))
        self._has_met = True

    def costs(self, progress: Callable[[str], None]) -> Costs:
        if self._costs is None:
            if self._peers is None:
                self._costs = Costs("measured", *measure_machine(self._options.devices, progress))
            else:
                self._costs = measure_cluster(self._peers, self._options.devices, progress)
        elif self._peers is not None and self._budgets is None:
            self._costs = Costs.from_json(self._peers.share(self._costs.to_json(), 0), "rank 0")
        return self._costs

    def budgets(self, frame: Frame) -> dict[str, int]:
        """By default, what a device has free at the first plan, plus the state already on it."""
        if self._budgets is None:
            names = self._options.devices
            found = {name: self._room(name, frame) for name in names if self._peers is None or self.owns(name)}
            for theirs in self._peers.swap(found) if self._peers else ():
                found |= theirs
            self._budgets = {name: found[name] for name in names} | dict(self._options.memory)
        return self._budgets

    def _room(self, name: str, frame: Frame) -> int:
        assert self._costs is not None
        if not self.owns(name) or not is_present(name):
            return int(self._costs.rates(name).memory)
        device = device_of(name).torch
        tensors = [tensor for tensor in frame.tensors if tensor.device == device and tensor.is_leaf]
        states = [optimizer.state[tensor] for tensor in tensors for optimizer in state.optimizers_of(tensor)]
        held = internals.tree_leaves((tensors, [tensor.grad for tensor in tensors], states))
        room = memory_info(device)[0] + sum(
            each.numel() * each.element_size() for each in held if isinstance(each, Tensor)
        )
        return max(1, room // sum(shares_memory(name, other) for other in self._options.devices))

    def residence_for(self, blueprint: Blueprint, modules: list[nn.Module]) -> Residence:
        if self._peers is None:
            return Residence(blueprint, self._placed, None, None)
        _require_updates_on_one_rank(blueprint)
        remote_state.mark_absent_entries(modules)
        residence = Residence(blueprint, self._placed, self.rank, self._move_between_ranks)
        residence.fingerprint = agreement.fingerprint(blueprint)
        return residence

    def _move_between_ranks(self, moves: list[tuple[Tensor, str]]) -> None:
        assert self._peers is not None
        for tensor, name in moves:
            remote_state.relocate(self._peers, tensor, [device_of(name).rank or 0])

    def begin(self, residence: Residence, frame: Frame, seed: int) -> int:
        """Make sure that every rank is about to run the same plan, and settle the state. Returns the seed to use."""
        moves = residence.moves(frame)
        if self._peers is not None:
            table = self._peers.swap_numbers([residence.fingerprint, len(moves), seed])
            for rank, theirs in enumerate(table):
                if theirs[:2] != table[0][:2]:
                    raise PeerError(
                        f"rank 0 and rank {rank} are about to run different plans: their shapes, modes, numbers or "
                        "weights' homes differ. Every rank must run the same script on the same whole batch."
                    )
            seed = table[0][2]
            self._share_homeless_state(residence, frame)
        residence.settle(moves)
        return seed

    def _share_homeless_state(self, residence: Residence, frame: Frame) -> None:
        """Every rank keeps a copy of the tensors that are neither weights nor arguments, and starts from rank 0's."""
        assert self._peers is not None
        for slot in residence.homeless if residence.is_first else ():
            tensor = frame.tensors[slot]
            first = self._peers.share(tensor.detach().to("cpu", copy=True), 0)
            if not torch.equal(first, tensor.detach().cpu()):
                tensor.detach().copy_(first)

    def barrier(self) -> None:
        """No rank commits unless all have got this far."""
        if self._peers is not None:
            self._peers.swap_numbers([0])

    def abort(self) -> None:
        if self._peers is not None:
            self._peers.sever()

    def share_overflow(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """Make every rank skip the update if any has found an infinite gradient."""
        assert self._peers is not None
        record = internals.scaler_records(scaler)[id(optimizer)]
        if record["stage"].name == "READY":
            scaler.unscale_(optimizer)
        found = any(flag.item() for flag in record["found_inf_per_device"].values())
        anywhere = any(theirs[0] for theirs in self._peers.swap_numbers([found]))
        flag = torch.tensor(float(anywhere), dtype=torch.float32, device=internals.scaler_device(scaler))
        record["found_inf_per_device"] = {flag.device: flag}

    def gather(self, device: torch.device, rank: int | None) -> None:
        peers = self._peers
        if rank not in (None, *range(peers.size if peers else 1)) and (peers or not self._options.is_distributed):
            raise PlacementError(f"gather was given rank={rank}, and this step has no such rank. Leave it out for all.")
        with self._together() if peers else contextlib.nullcontext():
            for tensor in self._placed.values():
                if peers is not None:
                    remote_state.relocate(peers, tensor, range(peers.size) if rank is None else [rank])
                if not tensor.is_meta:
                    state.move(tensor, device)
                # What one rank holds alone needs a home, so that the next call knows where to find it.
                set_home(tensor, Home(f"rank:{rank}/{device}", is_fixed=False) if peers and rank is not None else None)


def _require_updates_on_one_rank(blueprint: Blueprint) -> None:
    for call in blueprint.script.calls:
        ranks = {device_of(blueprint.homes[slot]).rank for slot in call.slots if slot in blueprint.homes}
        if call.optimizer is not None and len(ranks) > 1 and not treats_parameters_apart(call.optimizer):
            raise PlacementError(
                f"{type(call.optimizer).__name__} is not known to treat each parameter on its own, or has step hooks, "
                f'and its parameters live on {len(ranks)} ranks. Put them on one, with {{"*:update": '
                f'"{blueprint.options.devices[0]}"}}, or use one optimizer for each rank\'s part.'
            )
