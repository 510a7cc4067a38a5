"""Keeps the ranks of one step in agreement: on the call, the plan, the state, and whether to commit."""

import contextlib
import functools
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxplace.config.devices import Devices, device_of
from fxplace.config.options import Options
from fxplace.core import torch_compat
from fxplace.core.checksums import Checksums
from fxplace.core.homes import home_of, set_home
from fxplace.core.script import Bindings, Script
from fxplace.core.stock_optimizers import treats_parameters_apart
from fxplace.distributed import agreement, drift, shared_search, state_dict, state_transfer
from fxplace.distributed.buckets import bucket_maker
from fxplace.distributed.link_costs import measure_cluster
from fxplace.distributed.messages import Messenger
from fxplace.distributed.peers import Peers
from fxplace.errors import PeerError, PlacementError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.costs import Costs
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.connections import ends_of
from fxplace.planning.schedule.instructions import COMMUNICATION, Instruction
from fxplace.runtime import state
from fxplace.runtime.cluster import Cluster, Exchange
from fxplace.runtime.state_placement import Move, StatePlacement


class RankCluster(Cluster):
    def __init__(self, options: Options, group: Any) -> None:
        self._options = options
        self._peers = Peers(options.devices, group, options.timeout)
        self.rank = self._peers.rank
        self._messenger = Messenger(self._peers)
        self._costs: Costs | None = None
        self._admitted: weakref.WeakKeyDictionary[StatePlacement, tuple[int, drift.Inputs]] = (
            weakref.WeakKeyDictionary()
        )
        self._unchecked: Checksums | None = None
        self._is_connected = False
        self._has_met = False
        self._may_have_updated = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        with contextlib.closing(self._messenger), self._peers.failing_together():
            if not self._is_connected:
                self._peers.connect()
                self._is_connected = True
                agreement.require_same(self._peers, agreement.describe_settings(self._options))
                _require_every_rank(self._options, self._peers.size)
            yield
            if self._may_have_updated:  # Or a rank could go on to save a checkpoint that another's optimizer broke.
                self._may_have_updated = False
                self.barrier()

    def agree_on_call(self, script: Script, bindings: Bindings, graph: fx.Graph) -> None:
        if not self._has_met:
            agreement.require_same(self._peers, agreement.describe_call(script, bindings, graph))
            self._has_met = True

    def costs(self, given: Costs | None, progress: Callable[[str], None]) -> Costs:
        """Rank 0's cost model, or a measured one."""
        if self._costs is None:
            document = self._peers.share(given and given.to_json(), 0)
            self._costs = (
                Costs.from_json(document, "rank 0")
                if document
                else measure_cluster(self._peers, self._options, progress)
            )
        return self._costs

    def all_gather(self, value: Any) -> list[Any]:
        return self._peers.all_gather(value)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        return self._peers.all_gather_ints(numbers)

    def one_strategy(self, search: Callable[[Callable[[], None]], Strategy]) -> Strategy:
        return shared_search.find(self._peers, search)

    def admit(self, placement: StatePlacement, modules: Sequence[nn.Module]) -> None:
        _require_updates_on_one_rank(placement.plan)
        state_dict.watch_modules(modules)
        self._admitted[placement] = agreement.fingerprint(placement.plan), drift.Inputs(placement.plan)

    def begin(self, placement: StatePlacement, bindings: Bindings, moves: Sequence[Move], seed: int) -> int:
        script, (fingerprint, inputs) = placement.plan.script, self._admitted[placement]
        sizes = abs(hash(tuple(bindings.sizes)))  # Python hashes ints alike in every process.
        crossing = [move for move in moves if _changes_rank(move)]
        groups = [each for each in placement.plan.nccl_groups if self.rank in map(_rank_of, each)]
        is_new = placement.is_first or not all(map(self._peers.is_connected, groups))
        own = [fingerprint ^ sizes, len(crossing) << 1 | is_new, seed]
        table = shared_search.meet(self._peers, own, placement.plan.strategy)
        for rank, theirs in enumerate(table):
            if (theirs[0], theirs[1] >> 1) != (table[0][0], table[0][1] >> 1):
                raise PeerError(
                    f"rank 0 and rank {rank} are about to run different plans: their shapes, modes, numbers or "
                    f"weights' homes differ. {agreement.SAME_SCRIPT}"
                )
        if any(theirs[1] & 1 for theirs in table):  # It may be new to one rank alone, which has had to capture again.
            self._unchecked = inputs.read(bindings, skipping=placement.homeless)
            self.barrier()  # Nothing moves for ranks that disagree.
            self._connect_devices(placement.plan)
            for slot in placement.homeless:
                state_transfer.copy_from_first_rank(self._peers, bindings.tensors[slot])
            for optimizer in dict.fromkeys(call.optimizer for call in script.calls if call.optimizer):
                state_transfer.hand_over_stranded_state(self._peers, optimizer)
                state_dict.watch_optimizer(optimizer)
        self._peers.claim(groups)
        placement.require_weights([move for move in moves if state_transfer.holder_of(move.tensor) == self.rank])
        for move in moves:
            state_transfer.relocate(self._peers, move.tensor, [_rank_of(move.home)])
        self._may_have_updated |= placement.runs_optimizer
        self._unchecked = inputs.read(bindings)
        return table[0][2]

    def _connect_devices(self, plan: CompiledPlan) -> None:
        """Now, while every rank is known to be here. A rank that failed later would leave its peer waiting."""
        for ends in dict.fromkeys(self._own_exchanges(plan)):
            if is_direct := ends in plan.nccl_groups:
                self._peers.connect_gpus(ends)
            self._peers.wire(ends, is_direct)

    def _own_exchanges(self, plan: CompiledPlan) -> Iterator[Devices]:
        for instruction in itertools.chain.from_iterable(plan.simulation.instructions):
            if instruction.verb in COMMUNICATION and _rank_of(instruction.device) == self.rank:
                yield ends_of(instruction.instance)

    def exchange(self, instruction: Instruction, values: Sequence[Sequence[fx.Node]], plan: CompiledPlan) -> Exchange:
        instance, messenger = instruction.instance, self._messenger
        if instruction.verb == "land":
            return lambda inputs, _: messenger.finish(inputs[0])
        bucket, ends = bucket_maker(values, plan.batch_size, tuple(plan.sizes)), ends_of(instance)
        wire = functools.partial(self._peers.wire, ends, ends in plan.nccl_groups)
        if instance.members:
            start = messenger.reduce if instruction.verb == "reduce" else messenger.broadcast
            return lambda inputs, extent: [start(wire(), bucket(extent), inputs, instruction.device, instance.device)]
        if instruction.verb == "receive":
            return lambda _, extent: [messenger.receive(wire(), bucket(extent), instance.source, instance.device)]
        return lambda inputs, extent: [messenger.send(wire(), bucket(extent), inputs, instance.device)]

    def barrier(self) -> None:
        self._peers.await_arrivals()
        reading, self._unchecked = self._unchecked, None
        facts = reading.facts() if reading else {}
        table = self._peers.all_gather_ints([0, agreement.as_number(repr(facts))])
        if any(theirs != table[0] for theirs in table):
            agreement.require_same(self._peers, facts)

    def abort(self) -> None:
        self._peers.give_up(sys.exception())

    def share_overflow(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        record = torch_compat.scaler_records(scaler)[id(optimizer)]
        if record["stage"].name == "READY":
            scaler.unscale_(optimizer)
        found = any(flag.item() for flag in record["found_inf_per_device"].values())
        anywhere = any(theirs[0] for theirs in self._peers.all_gather_ints([found]))
        flag = torch.tensor(float(anywhere), dtype=torch.float32, device=torch_compat.scaler_device(scaler))
        record["found_inf_per_device"] = {flag.device: flag}

    def gather(self, tensors: Sequence[Tensor], device: torch.device, rank: int | None) -> None:
        everyone = range(self._peers.size)
        if rank is not None and rank not in everyone:
            raise PlacementError(f"gather was given rank={rank}, and the ranks are 0 to {everyone[-1]}.")
        targets = list(everyone) if rank is None else [rank]
        with self.together():
            table = self._peers.all_gather_ints([0, len(tensors), 0 if rank is None else rank + 1])
            if any(theirs != table[0] for theirs in table):
                raise PeerError("every rank must call `gather` at the same point, with the same `rank`.")
            for tensor in tensors:
                state_transfer.relocate(self._peers, tensor, targets)
                if not tensor.is_meta:
                    state.move(tensor, device)
                # What one rank holds alone needs a home, so that the next call knows where to find it.
                set_home(tensor, None if rank is None else f"rank:{rank}/{device}")
            self.barrier()


def _rank_of(device: str) -> int:
    return device_of(device).rank or 0


def _changes_rank(move: Move) -> bool:
    """The same on every rank, unlike whether a tensor has strayed from its device."""
    return home_of(move.tensor) is None or state_transfer.holder_of(move.tensor) != _rank_of(move.home)


def _require_every_rank(options: Options, size: int) -> None:
    named = sorted(set(map(_rank_of, options.devices)))
    if named != list(range(size)):
        raise PlacementError(
            f"`devices` names ranks {named}, but the group has ranks 0 to {size - 1}. Give each rank a device, or "
            "pass another `group`."
        )


def _require_updates_on_one_rank(plan: CompiledPlan) -> None:
    for call in plan.script.calls:
        ranks = {_rank_of(plan.homes[slot]) for slot in call.slots if slot in plan.homes}
        if call.optimizer is not None and len(ranks) > 1 and not treats_parameters_apart(call.optimizer):
            raise PlacementError(
                f"{type(call.optimizer).__name__} is not known to treat each parameter on its own, or has step hooks, "
                f'and its parameters live on {len(ranks)} ranks. Put them on one, with {{"*:update": '
                f'"{plan.options.devices[0]}"}}, or use one optimizer for each rank\'s part.'
            )
