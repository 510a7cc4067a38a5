"""Keeps the ranks of one step in agreement: on the call, the plan, the state, and whether to commit."""

import contextlib
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.optim import Optimizer

from fxplace.config.devices import Devices, device_of
from fxplace.config.options import Options
from fxplace.core import torch_compat
from fxplace.core.checksums import Checksums
from fxplace.core.homes import home_of, set_home, trainers_of
from fxplace.core.live_optimizers import parameters_of, unwrapped
from fxplace.core.machine.trace_target import native_device
from fxplace.core.script import Bindings, Script
from fxplace.core.stock_optimizers import treats_parameters_apart
from fxplace.distributed import agreement, drift, saving, shared_search, shared_state, state_transfer
from fxplace.distributed.buckets import bucket_maker
from fxplace.distributed.link_costs import measure_cluster
from fxplace.distributed.merging import Merge
from fxplace.distributed.messages import Messenger
from fxplace.distributed.peers import Peers
from fxplace.distributed.placed_tensors import Round
from fxplace.distributed.shells import mend_grouping
from fxplace.distributed.state_server import Address
from fxplace.errors import PeerError, PlacementError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.costs import Costs
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.connections import ends_of
from fxplace.planning.schedule.instructions import COMMUNICATION, Instruction
from fxplace.runtime import state
from fxplace.runtime.cluster import Cluster, Exchange
from fxplace.runtime.commits.optimizers import local_only
from fxplace.runtime.interrupts import HeldInterrupts
from fxplace.runtime.state_placement import Move, StatePlacement

_IS_NEW, _MUST_MERGE = 1, 2
"""What one rank may know alone, and all must act on."""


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
        self._addresses: list[Address] = []
        self._accelerator = native_device([name for name in options.devices if _rank_of(name) == self.rank])
        self._round: Round | None = None
        self._round_numbers = itertools.count()
        self._has_met = False
        self._is_delayed = False
        self._may_have_updated = False

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        interrupts = HeldInterrupts()  # One rank cannot leave a call alone.
        with contextlib.ExitStack() as stack:
            stack.callback(interrupts.deliver)
            stack.callback(interrupts.stop_holding)
            interrupts.hold()
            stack.enter_context(shared_state.in_a_call(True))
            stack.callback(self._end_round)
            stack.enter_context(contextlib.closing(self._messenger))
            stack.enter_context(self._peers.failing_together())
            self._connect()
            self._may_have_updated, self._unchecked, self._peers.is_quiet = False, None, True
            yield
            if self._may_have_updated:  # Or a rank could go on to save a checkpoint that another's optimizer broke.
                self.barrier()

    def _connect(self) -> None:
        if self._addresses:
            return
        peers, server = self._peers, shared_state.server()
        mend_grouping()
        peers.connect()
        agreement.require_same(peers, agreement.describe_settings(self._options))
        _require_every_rank(self._options, peers.size)
        self._addresses = peers.all_gather(server.address)
        server.readers |= {each: self._options.timeout for each in self._addresses if each != server.address}
        shared_state.drop_the_dead()

    def _open_round(self, tensors: Mapping[Tensor, str], merge: Merge, flags: int) -> Round:
        """Call once every rank is known to be here, and so to have finished reading."""
        if flags & _MUST_MERGE:
            merge.agree()
        self._end_round()
        name = f"{self._peers.name} {next(self._round_numbers)}"
        self._round = Round(name, self._addresses, self._options.timeout, self._accelerator)
        self._peers.is_quiet = False
        shared_state.open_round(self._round, tensors)
        merge.apply()
        return self._round

    def _end_round(self) -> None:
        if (round := self._round) is not None:
            self._round, round.is_doubtful = None, self._peers.is_dead
            shared_state.server().has_seen_failure |= round.is_doubtful
            shared_state.show(round)
            round.is_over = True

    @contextlib.contextmanager
    def changing_state(self) -> Iterator[None]:
        assert self._round is not None
        self._round.is_changing = True
        yield
        self._round.changes += 1
        self._round.is_changing = False

    def run_effects(self, run: Callable[[], object]) -> None:
        """They may read any state."""
        assert self._round is not None
        records = shared_state.members_of(round := self._round)
        # In a stream, workers are running: memory must not move under them.
        shared_state.show(round, may_share_lazily=not self._is_delayed)
        self._peers.is_quiet = not self._is_delayed
        with shared_state.in_a_call(False):
            run()
        merge = Merge(self._peers, [tensor for each in records if (tensor := each.tensor()) is not None])
        if any(theirs[0] for theirs in self._peers.all_gather_ints([merge.is_needed])):
            merge.agree()
        self._peers.is_quiet = round.is_shown = False
        shared_state.release(records)
        with self.changing_state():
            merge.apply()

    def adopt(self, tensors: Mapping[Tensor, str]) -> None:
        assert self._round is not None
        shared_state.open_round(self._round, tensors)

    @contextlib.contextmanager
    def at_rest(self) -> Iterator[None]:
        self._peers.is_quiet = True
        yield
        self._peers.is_quiet = False

    def agree_on_call(self, script: Script, bindings: Bindings, graph: fx.Graph) -> None:
        if not self._has_met:
            agreement.require_same(self._peers, agreement.describe_call(script, bindings, graph))
            self._has_met = True

    def costs(self, given: Costs | None, progress: Callable[[str], None]) -> Costs:
        """Rank 0's cost model, or a measured one."""
        if self._costs is None:
            document = self._peers.all_gather(given and self.rank == 0 and given.to_json())[0]
            with self._peers.exchanging():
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
        plan = placement.plan
        for call in (each for each in plan.script.calls if each.optimizer):
            self._require_apart(call.optimizer, (plan.homes[slot] for slot in call.slots if slot in plan.homes))
        saving.watch_modules(modules)
        self._admitted[placement] = agreement.plan_fingerprint(placement.plan), drift.Inputs(placement.plan)

    def begin(self, placement: StatePlacement, bindings: Bindings, moves: Sequence[Move], seed: int) -> int:
        script, (fingerprint, inputs) = placement.plan.script, self._admitted[placement]
        sizes = abs(hash(tuple(bindings.sizes)))  # Python hashes ints alike in every process.
        crossing = [move for move in moves if _changes_rank(move)]
        is_new = placement.is_first or not all(map(self._peers.is_connected, self._own_groups(placement.plan)))
        tensors = {bindings.tensors[slot]: script.slots[slot].name for slot in sorted(placement.plan.homes)}
        merge = Merge(self._peers, list(tensors))
        flags = _IS_NEW * is_new | _MUST_MERGE * merge.is_needed
        own = [fingerprint ^ sizes ^ len(crossing) << 32, flags, seed]
        table = shared_search.meet(self._peers, own, placement.plan.strategy)
        for rank, theirs in enumerate(table):
            if theirs[0] != table[0][0]:
                raise PeerError(
                    f"rank 0 and rank {rank} are about to run different plans: their shapes, modes, numbers or "
                    f"weights' homes differ. {agreement.SAME_SCRIPT}"
                )
            flags |= theirs[1]
        if flags & _IS_NEW:  # It may be new to one rank alone, which has had to capture again.
            self._unchecked = inputs.read(bindings, skipping=placement.homeless)
            self.barrier()  # Nothing moves for ranks that disagree.
        self._open_round(tensors, merge, flags)
        self._is_delayed = bool(placement.plan.options.staleness)
        if flags & _IS_NEW:
            self._connect_devices(placement.plan)
            for slot in placement.homeless:
                state_transfer.copy_from_first_rank(self._peers, bindings.tensors[slot])
            inside = dict.fromkeys(unwrapped(call.optimizer) for call in script.calls if call.optimizer)
            self._follow([*inside, *script.outside_optimizers], list(tensors))
        self.claim(placement.plan)
        placement.require_weights([move for move in moves if state_transfer.holder_of(move.tensor) == self.rank])
        for move in moves:
            self._relocate(move.tensor, [_rank_of(move.home)], move.home)
        self._may_have_updated |= placement.runs_optimizer
        self._unchecked = inputs.read(bindings)
        return table[0][2]

    def _relocate(self, tensor: Tensor, ranks: Sequence[int], home: str | None) -> None:
        is_crossing = home is None or _changes_rank(Move(0, tensor, home))
        with self.changing_state() if is_crossing else contextlib.nullcontext():
            state_transfer.relocate(self._peers, tensor, ranks)
            set_home(tensor, home, trainers_of(tensor))

    def _follow(self, optimizers: Iterable[Optimizer], tensors: Sequence[Tensor]) -> None:
        """From now on their state lives with their parameters. Those that not every rank has are left alone."""
        positions, own = {id(each): position for position, each in enumerate(tensors)}, dict[str, Optimizer]()
        for optimizer in optimizers:
            placed = [positions.get(id(each)) for each in parameters_of(optimizer) if shared_state.record_of(each)]
            if None not in placed and optimizer not in shared_state.optimizers.values():
                label = f"{type(optimizer).__name__} {agreement.as_number(repr(placed))}"
                own[f"{label} {sum(each.startswith(label) for each in own)}"] = optimizer
        for label in sorted(set.intersection(*map(set, self._peers.all_gather(list(own))))):
            assert self._round is not None
            state_transfer.hand_over_stranded_state(self._peers, optimizer := own[label])
            shared_state.follow(f"{self._round.name} {label}", optimizer)
            state.follow_optimizers([optimizer])
            saving.watch_optimizer(optimizer)
            self._step_together(optimizer)

    def _step_together(self, optimizer: Optimizer) -> None:
        """Outside a compiled step, too, each rank updates only its own parameters."""
        original = optimizer.step

        @functools.wraps(original)
        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            records = list(filter(None, map(shared_state.record_of, parameters_of(optimizer))))
            if shared_state.is_in_a_call() or all(each.round.is_gather for each in records):
                return original(*args, **kwargs)
            self.require_apart(optimizer)
            closure, result = args[0] if args else kwargs.pop("closure", None), None
            if closure is not None:
                if isinstance(optimizer, torch.optim.LBFGS):
                    raise PlacementError("LBFGS decides when the model runs, which it cannot do across ranks.")
                with torch.enable_grad():
                    result = closure()
            with self.updating(parameters_of(optimizer)), local_only(parameters_of(optimizer)):
                original(*args[1:], **kwargs)
            return result

        optimizer.step = types.MethodType(step, optimizer)  # type: ignore[method-assign]

    @contextlib.contextmanager
    def updating(self, tensors: Sequence[Tensor], check: object = None) -> Iterator[None]:
        with self.together():
            names = {each: placed.name for each in tensors if (placed := shared_state.record_of(each))}
            merge = Merge(self._peers, list(names))
            own = [agreement.as_number(repr((list(names.values()), check))), _MUST_MERGE * merge.is_needed]
            table = self._peers.all_gather_ints(own)
            if any(theirs[0] != own[0] for theirs in table):
                raise PeerError(f"the ranks are about to scale, clip or update differently. {agreement.SAME_SCRIPT}")
            self._open_round(names, merge, max(theirs[1] for theirs in table))
            self._may_have_updated = True
            with self.changing_state():
                yield

    def require_apart(self, optimizer: Optimizer) -> None:
        self._require_apart(optimizer, (home.device for home in map(home_of, parameters_of(optimizer)) if home))

    def claim(self, plan: CompiledPlan) -> None:
        self._peers.claim(self._own_groups(plan))

    def _own_groups(self, plan: CompiledPlan) -> list[Devices]:
        return [each for each in plan.nccl_groups if self.rank in map(_rank_of, each)]

    def _require_apart(self, optimizer: Any, homes: Iterable[str]) -> None:
        if (count := len(set(map(_rank_of, homes)))) > 1 and not treats_parameters_apart(optimizer):
            raise PlacementError(
                f"{type(optimizer).__name__} did not treat each parameter on its own in a trial, or has step hooks, "
                f'and its parameters live on {count} ranks. Put them on one, with {{"*:update": '
                f'"{self._options.devices[0]}"}}, or use one optimizer for each rank\'s part.'
            )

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
            self._peers.is_quiet = True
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
            merge = Merge(self._peers, tensors)
            own = [len(tensors) << 32, 0 if rank is None else rank + 1, _MUST_MERGE * merge.is_needed]
            table = self._peers.all_gather_ints(own)
            if any(theirs[:2] != own[:2] for theirs in table):
                raise PeerError("every rank must call `gather` at the same point, with the same `rank`.")
            names = dict.fromkeys(tensors, "a gathered tensor")
            self._open_round(names, merge, max(theirs[2] for theirs in table)).is_gather = True
            for tensor in tensors:
                # What one rank holds alone needs a home, so that the next call knows where to find it.
                self._relocate(tensor, targets, home := None if rank is None else f"rank:{rank}/{device}")
                set_home(tensor, home)
                if not tensor.is_meta:
                    state.move(tensor, device)
            self.barrier()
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
