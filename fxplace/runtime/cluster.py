"""Keeps the ranks of one step in agreement: on the call, the plan, the state, and whether to commit."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxplace import internals
from fxplace.devices import device_of
from fxplace.errors import PeerError, PlacementError
from fxplace.homes import Home, home_of, set_home
from fxplace.options import Options
from fxplace.planning.blueprint import Blueprint
from fxplace.planning.costs import Costs
from fxplace.runtime import agreement, partial_state_dicts, remote_state, state
from fxplace.runtime.cluster_costs import measure_cluster
from fxplace.runtime.messages import Messenger
from fxplace.runtime.optimizers import treats_parameters_apart
from fxplace.runtime.peers import Peers
from fxplace.runtime.residence import Move, Residence
from fxplace.script import Frame, Script


class Cluster:
    def __init__(self, options: Options, group: Any) -> None:
        self._options = options
        self._peers = Peers(options.devices, group, options.timeout)
        self.rank = self._peers.rank
        self.messenger = Messenger(self._peers)
        self._costs: Costs | None = None
        self._fingerprints: weakref.WeakKeyDictionary[Residence, int] = weakref.WeakKeyDictionary()
        self._is_connected = False
        self._has_met = False
        self._may_have_updated = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Whatever goes wrong in here ends the step on every rank."""
        with self._peers.failing_together():
            if not self._is_connected:
                self._peers.connect()
                self._is_connected = True
                agreement.require_same(self._peers, agreement.describe_settings(self._options))
                _require_every_rank(self._options, self._peers.size)
            yield
            if self._may_have_updated:  # Or a rank could go on to save a checkpoint that another's optimizer broke.
                self._may_have_updated = False
                self.barrier()

    def meet(self, script: Script, frame: Frame, graph: fx.Graph) -> None:
        """At the first capture, refuse ranks that differ."""
        if not self._has_met:
            agreement.require_same(self._peers, agreement.describe_call(script, frame, graph))
            self._has_met = True

    def costs(self, given: Costs | None, progress: Callable[[str], None]) -> Costs:
        """Rank 0's cost model, or a measured one. From equal costs, every rank arrives at the same plan."""
        if self._costs is None:
            document = self._peers.share(given and given.to_json(), 0)
            self._costs = (
                Costs.from_json(document, "rank 0")
                if document
                else measure_cluster(self._peers, self._options.devices, progress)
            )
        return self._costs

    def as_owners_see(self, by_device: Mapping[str, int]) -> dict[str, int]:
        tables = self._peers.swap(dict(by_device))
        return {name: tables[_rank_of(name)][name] for name in by_device}

    def admit(self, residence: Residence, modules: Sequence[nn.Module]) -> None:
        """Prepare for a plan's first run."""
        _require_updates_on_one_rank(residence.blueprint)
        partial_state_dicts.watch_modules(modules)
        self._fingerprints[residence] = agreement.fingerprint(residence.blueprint)

    def begin(self, residence: Residence, frame: Frame, moves: Sequence[Move], seed: int) -> int:
        """Check that all ranks are about to run one plan, and bring state to its ranks. Returns rank 0's seed."""
        script = residence.blueprint.script
        crossing = [move for move in moves if _changes_rank(move)]
        table = self._peers.swap_numbers([self._fingerprints[residence], len(crossing), seed])
        for rank, theirs in enumerate(table):
            if theirs[:2] != table[0][:2]:
                raise PeerError(
                    f"rank 0 and rank {rank} are about to run different plans: their shapes, modes, numbers or "
                    "weights' homes differ. Every rank must run the same script on the same whole batch."
                )
        if residence.is_first:
            for slot in residence.homeless:
                remote_state.copy_from_first_rank(self._peers, frame.tensors[slot])
            for optimizer in dict.fromkeys(call.optimizer for call in script.calls if call.optimizer):
                remote_state.hand_over_stranded_state(self._peers, optimizer)
                partial_state_dicts.watch_optimizer(optimizer)
        residence.require_weights([move for move in moves if remote_state.holder_of(move.tensor) == self.rank])
        for move in moves:
            remote_state.relocate(self._peers, move.tensor, [_rank_of(move.home.device)])
        self._may_have_updated |= residence.runs_optimizer
        return table[0][2]

    def barrier(self) -> None:
        """No rank commits unless all have got this far."""
        self._peers.finish_on_gpu()
        self._peers.swap_numbers([0])

    def abort(self) -> None:
        """Call while handling a worker's error: it wakes the workers that wait for other ranks."""
        self._peers.give_up(sys.exception())

    def share_overflow(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """Make every rank skip the update if any has found an infinite gradient."""
        record = internals.scaler_records(scaler)[id(optimizer)]
        if record["stage"].name == "READY":
            scaler.unscale_(optimizer)
        found = any(flag.item() for flag in record["found_inf_per_device"].values())
        anywhere = any(theirs[0] for theirs in self._peers.swap_numbers([found]))
        flag = torch.tensor(float(anywhere), dtype=torch.float32, device=internals.scaler_device(scaler))
        record["found_inf_per_device"] = {flag.device: flag}

    def gather(self, tensors: Sequence[Tensor], device: torch.device, rank: int | None) -> None:
        everyone = range(self._peers.size)
        if rank is not None and rank not in everyone:
            raise PlacementError(f"gather was given rank={rank}, and the ranks are 0 to {everyone[-1]}.")
        targets = list(everyone) if rank is None else [rank]
        with self.together():
            table = self._peers.swap_numbers([0, len(tensors), 0 if rank is None else rank + 1])
            if any(theirs != table[0] for theirs in table):
                raise PeerError("every rank must call `gather` at the same point, with the same `rank`.")
            for tensor in tensors:
                remote_state.relocate(self._peers, tensor, targets)
                if not tensor.is_meta:
                    state.move(tensor, device)
                # What one rank holds alone needs a home, so that the next call knows where to find it.
                set_home(tensor, None if rank is None else Home(f"rank:{rank}/{device}", is_fixed=False))
            self.barrier()


def _rank_of(device: str) -> int:
    return device_of(device).rank or 0


def _changes_rank(move: Move) -> bool:
    """The same on every rank, unlike whether a tensor has strayed from its device."""
    return home_of(move.tensor) is None or remote_state.holder_of(move.tensor) != _rank_of(move.home.device)


def _require_every_rank(options: Options, size: int) -> None:
    named = sorted(set(map(_rank_of, options.devices)))
    if named != list(range(size)):
        raise PlacementError(
            f"`devices` names ranks {named}, but the group has ranks 0 to {size - 1}. Give each rank a device, or "
            "pass another `group`."
        )


def _require_updates_on_one_rank(blueprint: Blueprint) -> None:
    for call in blueprint.script.calls:
        ranks = {_rank_of(blueprint.homes[slot]) for slot in call.slots if slot in blueprint.homes}
        if call.optimizer is not None and len(ranks) > 1 and not treats_parameters_apart(call.optimizer):
            raise PlacementError(
                f"{type(call.optimizer).__name__} is not known to treat each parameter on its own, or has step hooks, "
                f'and its parameters live on {len(ranks)} ranks. Put them on one, with {{"*:update": '
                f'"{blueprint.options.devices[0]}"}}, or use one optimizer for each rank\'s part.'
            )
