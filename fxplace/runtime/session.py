"""What all the plans of one step share: its workers, its cluster, its cost model and its memory budgets."""

import functools
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from fxplace.calibration.machine import memory_info
from fxplace.codegen.backends import Backend
from fxplace.config.devices import device_of, is_present, require_present, shares_memory
from fxplace.config.options import Options
from fxplace.core import torch_compat
from fxplace.core.homes import enrol, home_of
from fxplace.core.machine.trace_target import TraceTarget, kind_of, native_device, trace_targets
from fxplace.core.script import Bindings, Script
from fxplace.core.wrappers import stored_bytes, wrappers_in
from fxplace.planning.costs import Costs
from fxplace.runtime import state
from fxplace.runtime.allocator_cap import AllocatorCap
from fxplace.runtime.cluster import Cluster, SingleProcess
from fxplace.runtime.graphs.graph_set import StepGraphs
from fxplace.runtime.pinned_pool import PinnedPools
from fxplace.runtime.plain import calls, validation
from fxplace.runtime.workers import Workers

_OUTSIDE_THE_ALLOCATOR = 2**29
"""Bytes that a default budget leaves on a GPU, for the kernels that CUDA loads on first use."""


class Session:
    def __init__(self, options: Options, costs: Costs | None) -> None:
        self.options = options
        self.number = enrol(self)
        self.workers = Workers()
        self.lock = threading.RLock()
        self.has_trainer = False
        """Whether an adapter sees to the clip and the overflow check, as a returned loss needs across ranks."""
        self.loss_scale = 1.0
        """What the last `backward()` brought to a loss whose gradients depend on that. The next is likely the same."""
        # Ranks cannot start a call again alone, so for them the plan's headroom must do.
        self.allocator_cap = AllocatorCap({} if options.is_distributed else options.memory)
        self.backend = Backend(options.backend)
        self.pinned_pools = PinnedPools()
        self.graphs = StepGraphs()
        self.cluster: Cluster = SingleProcess(options)
        self.placed: dict[int, Tensor] = {}
        """By `id`, the tensors that `gather` must bring back."""
        self._followed: dict[nn.Module, None] = {}
        self._wrappers: dict[int, Tensor] = {}
        self._costs = costs
        self._budgets: dict[str, int] | None = None
        self._trace_targets: list[TraceTarget] | None = None
        self._locations: dict[str, list[str]] | None = None
        self._has_devices = False

    def join(self, cluster: Cluster) -> None:
        """What was found while planning alone does not hold for the ranks."""
        self.cluster = cluster
        self._budgets = self._trace_targets = self._locations = None
        vars(self).pop("first_device", None)

    @property
    def rank(self) -> int | None:
        return self.cluster.rank

    def owns(self, device: str) -> bool:
        return device_of(device).rank == self.rank

    @functools.cached_property
    def first_device(self) -> torch.device:
        """This process's first accelerator, else the host."""
        return native_device([name for name in self.options.devices if self.rank is None or self.owns(name)])

    def require_devices(self) -> None:
        if not self._has_devices:
            require_present(filter(self.owns, self.options.devices))
            self._has_devices = True

    def costs(self, progress: Callable[[str], None]) -> Costs:
        self._costs = self.cluster.costs(self._costs, progress)
        return self._costs

    def trace_targets(self) -> list[TraceTarget]:
        if self._trace_targets is None:
            self._trace_targets = trace_targets(self.first_device, self.cluster.all_gather(kind_of(self.first_device)))
        return self._trace_targets

    def locations(self, script: Script, bindings: Bindings) -> dict[str, list[str]]:
        """For each tensor that has no home, its device in every process, as of the first call."""
        if self._locations is None:
            pairs = zip(script.slots, bindings.tensors, strict=True)
            own = {slot.name: str(tensor.device) for slot, tensor in pairs if not slot.has_home}
            tables = self.cluster.all_gather(own)
            self._locations = {name: [table.get(name, "cpu") for table in tables] for name in own if len(tables) > 1}
        return self._locations

    @property
    def has_planned(self) -> bool:
        return self._budgets is not None

    def budgets(self, bindings: Bindings) -> dict[str, int]:
        """By default, what a device has free at the first plan, plus the state already on it."""
        if self._budgets is None:
            assert self._costs is not None
            found = {name: int(self._costs.rates(name).memory) for name in self.options.devices}
            owned = list(filter(self.owns, found))
            # A plan for devices that are absent is for another machine, whose host is not this one either.
            own = {name: self._room(name, bindings) for name in owned} if all(map(is_present, owned)) else {}
            for table in self.cluster.all_gather(own):
                found |= table
            self._budgets = found | dict(self.options.memory)
        return self._budgets

    def _room(self, name: str, bindings: Bindings) -> int:
        device = device_of(name).torch
        tensors = [tensor for tensor in bindings.tensors if tensor.device == device and tensor.is_leaf]
        states = [optimizer.state[tensor] for tensor in tensors for optimizer in state.optimizers_of(tensor)]
        held = torch_compat.tree_leaves((tensors, [tensor.grad for tensor in tensors], states))
        free, total = memory_info(device)
        # Weights that are mapped from a file take no memory yet, and may be larger than all of it.
        room = min(total, free + sum(stored_bytes(each) for each in held if isinstance(each, Tensor)))
        if device.type == "cuda":
            room -= min(_OUTSIDE_THE_ALLOCATOR, room // 8)
        return max(1, room // sum(shares_memory(name, other) for other in self.options.devices))

    def follow(self, modules: Sequence[nn.Module], is_in_a_trainer: bool) -> None:
        """Keep these usable in plain PyTorch."""
        self._followed |= dict.fromkeys(modules)
        device_types = {"cpu", *(device_of(name).type for name in self.options.devices if self.owns(name))}
        calls.serve_plain_calls(modules, device_types)
        if is_in_a_trainer:
            validation.watch(modules, device_types)

    def follow_wrappers(self, modules: Sequence[nn.Module] = ()) -> None:
        self._wrappers |= {id(each): each for each in wrappers_in(modules)}
        for wrapper in self._wrappers.values():
            state.follow_parts(wrapper)

    def gather(self, device: torch.device, rank: int | None) -> None:
        validation.end()
        self.graphs.clear()
        self.cluster.gather(list(self.placed.values()), device, rank)
        self.follow_wrappers()
        gathered = [each for each in self._followed if not any(map(home_of, calls.state_of(each)))]
        calls.uninstall(gathered)
        validation.stop_watching(gathered)
