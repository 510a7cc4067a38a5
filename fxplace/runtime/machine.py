"""What all the plans of one step share: its workers, its cluster, its cost model and its memory budgets."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, fx, nn

from fxplace import internals
from fxplace.devices import device_of, is_present, require_present, shares_memory
from fxplace.errors import PlacementError
from fxplace.homes import set_home
from fxplace.options import Options
from fxplace.planning.blueprint import Blueprint
from fxplace.planning.costs import Costs
from fxplace.runtime import state
from fxplace.runtime.cluster import Cluster
from fxplace.runtime.measurement import measure_machine, memory_info
from fxplace.runtime.messages import Messenger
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
        self._cluster: Cluster | None = None
        self._has_run = False
        self._placed: dict[int, Tensor] = {}

    @property
    def messenger(self) -> Messenger:
        assert self._cluster is not None
        return self._cluster.messenger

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

    def _together(self) -> contextlib.AbstractContextManager[None]:
        if not self._options.is_distributed:
            return contextlib.nullcontext()
        if self._cluster is None:
            self._cluster = Cluster(self._options, self._group)
            self.rank = self._cluster.rank
        return self._cluster.together()

    def meet(self, script: Script, frame: Frame, graph: fx.Graph) -> None:
        if self._cluster is not None:
            self._cluster.meet(script, frame, graph)

    def costs(self, progress: Callable[[str], None]) -> Costs:
        if self._cluster is not None:
            self._costs = self._cluster.costs(self._costs, progress)
        elif self._costs is None:
            self._costs = Costs("measured", *measure_machine(self._options.devices, progress))
        return self._costs

    def budgets(self, frame: Frame) -> dict[str, int]:
        """By default, what a device has free at the first plan, plus the state already on it."""
        if self._budgets is None:
            found = {name: self._room(name, frame) for name in self._options.devices}
            if self._cluster is not None:
                found = self._cluster.as_owners_see(found)
            self._budgets = found | dict(self._options.memory)
        return self._budgets

    def _room(self, name: str, frame: Frame) -> int:
        assert self._costs is not None
        if not self.owns(name) or not is_present(name):
            return int(self._costs.rates(name).memory)
        device = device_of(name).torch
        tensors = [tensor for tensor in frame.tensors if tensor.device == device and tensor.is_leaf]
        states = [optimizer.state[tensor] for tensor in tensors for optimizer in state.optimizers_of(tensor)]
        held = internals.tree_leaves((tensors, [tensor.grad for tensor in tensors], states))
        free, total = memory_info(device)
        # Weights that are mapped from a file take no memory yet, and may be larger than all of it.
        room = min(total, free + sum(each.numel() * each.itemsize for each in held if isinstance(each, Tensor)))
        return max(1, room // sum(shares_memory(name, other) for other in self._options.devices))

    def residence_for(self, blueprint: Blueprint, modules: list[nn.Module]) -> Residence:
        residence = Residence(blueprint, self._placed, self.rank)
        if self._cluster is not None:
            self._cluster.admit(residence, modules)
        return residence

    def begin(self, residence: Residence, frame: Frame, seed: int) -> int:
        """Bring the state to its homes. Returns the seed to use."""
        moves = residence.moves(frame)
        if self._cluster is not None:
            seed = self._cluster.begin(residence, frame, moves, seed)
        residence.settle(moves)
        return seed

    def barrier(self) -> None:
        if self._cluster is not None:
            self._cluster.barrier()

    def abort(self) -> None:
        if self._cluster is not None:
            self._cluster.abort()

    def share_overflow(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        assert self._cluster is not None
        self._cluster.share_overflow(scaler, optimizer)

    def gather(self, device: torch.device, rank: int | None) -> None:
        if self._cluster is not None:
            self._cluster.gather(list(self._placed.values()), device, rank)
            return
        if rank not in (None, 0) and not self._options.is_distributed:
            raise PlacementError(f"gather was given rank={rank}, and this step runs in one process. Leave it out.")
        for tensor in self._placed.values():
            if not tensor.is_meta:
                state.move(tensor, device)
            set_home(tensor, None)
