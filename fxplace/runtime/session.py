"""What all the plans of one step share: its workers, its cluster, its cost model and its memory budgets."""

from collections.abc import Callable

import torch
from torch import Tensor

from fxplace.calibration.machine import memory_info
from fxplace.config.devices import device_of, is_present, require_present, shares_memory
from fxplace.config.options import Options
from fxplace.core import torch_compat
from fxplace.core.script import Bindings
from fxplace.planning.costs import Costs
from fxplace.runtime import state
from fxplace.runtime.cluster import Cluster, SingleProcess
from fxplace.runtime.workers import Workers


class Session:
    def __init__(self, options: Options, costs: Costs | None) -> None:
        self.options = options
        self.workers = Workers()
        self.cluster: Cluster = SingleProcess(options)
        self.placed: dict[int, Tensor] = {}
        """By `id`, the tensors that `gather` must bring back."""
        self._costs = costs
        self._budgets: dict[str, int] | None = None
        self._has_devices = False

    @property
    def rank(self) -> int | None:
        return self.cluster.rank

    def owns(self, device: str) -> bool:
        return device_of(device).rank == self.rank

    def require_devices(self) -> None:
        if not self._has_devices:
            require_present(filter(self.owns, self.options.devices))
            self._has_devices = True

    def costs(self, progress: Callable[[str], None]) -> Costs:
        self._costs = self.cluster.costs(self._costs, progress)
        return self._costs

    def budgets(self, bindings: Bindings) -> dict[str, int]:
        """By default, what a device has free at the first plan, plus the state already on it."""
        if self._budgets is None:
            found = {name: self._room(name, bindings) for name in self.options.devices}
            self._budgets = self.cluster.as_owners_see(found) | dict(self.options.memory)
        return self._budgets

    def _room(self, name: str, bindings: Bindings) -> int:
        assert self._costs is not None
        if not self.owns(name) or not is_present(name):
            return int(self._costs.rates(name).memory)
        device = device_of(name).torch
        tensors = [tensor for tensor in bindings.tensors if tensor.device == device and tensor.is_leaf]
        states = [optimizer.state[tensor] for tensor in tensors for optimizer in state.optimizers_of(tensor)]
        held = torch_compat.tree_leaves((tensors, [tensor.grad for tensor in tensors], states))
        free, total = memory_info(device)
        # Weights that are mapped from a file take no memory yet, and may be larger than all of it.
        room = min(total, free + sum(each.numel() * each.itemsize for each in held if isinstance(each, Tensor)))
        return max(1, room // sum(shares_memory(name, other) for other in self.options.devices))

    def gather(self, device: torch.device, rank: int | None) -> None:
        self.cluster.gather(list(self.placed.values()), device, rank)
