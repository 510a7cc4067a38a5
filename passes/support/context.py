"""What passes know besides the graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.config.devices import Devices, device_of, local_names
from fxplace.config.options import Options
from fxplace.core import ir
from fxplace.core.homes import Home
from fxplace.core.script import Script, Slot
from fxplace.core.sizes import ROWS, Dim, Values, value_of
from fxplace.core.torch_compat import FakeTensorMode
from fxplace.planning.costs import Costs
from fxplace.planning.placement.strategy import Strategy


@dataclass
class Context:
    options: Options
    script: Script
    module_names: Mapping[str, tuple[str, ...]]
    fake_mode: FakeTensorMode
    costs: Costs
    locations: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Across ranks, for each tensor with no home: its device on each rank."""
    required_homes: Mapping[int, Home] = field(default_factory=dict)
    """By slot: what rules and earlier plans have settled."""
    sizes: Values = field(default_factory=dict)
    """The values of the varying sizes that the plan is made for."""
    batch_size: Dim = 1
    """1 if the step cannot be split."""
    strategy: Strategy = field(default_factory=Strategy)
    homes: dict[int, str] = field(default_factory=dict)
    """By slot. Filled in when the nodes are placed."""

    @property
    def batch(self) -> int:
        return int(value_of(self.batch_size, self.sizes))

    @property
    def share(self) -> float:
        """The largest micro-batch's share of the rows."""
        return -(-self.batch // self.strategy.microbatches) / self.batch

    def typical(self, size: Dim) -> int:
        """The value of a size in the largest micro-batch."""
        return int(value_of(size, {ROWS: -(-self.batch // self.strategy.microbatches), **self.sizes}))

    @property
    def ranks(self) -> list[int | None]:
        return self.options.ranks

    def everywhere(self, slot: Slot | None) -> Devices:
        """Where every process keeps its own copy of a tensor that has no home. None stands for a Python number."""
        if slot is None or slot.name not in self.locations:
            # Ranks compare locations at the first call alone, so what a later call adds is read from the host.
            own = slot.device if slot and not self.locations else torch.device("cpu")
            return local_names([str(own)] * len(self.ranks), self.options.devices, self.ranks)
        by_rank = self.locations[slot.name]
        return local_names([by_rank[rank or 0] for rank in self.ranks], self.options.devices, self.ranks)

    @property
    def result_devices(self) -> Devices:
        """Beside the first tensor argument. Without one, on the first device, or in each rank's host memory."""
        first = next((slot for slot in self.script.slots if slot.argument is not None), None)
        if first is None and len(self.ranks) == 1:
            return local_names([str(device_of(self.options.devices[0]).torch)], self.options.devices, self.ranks)
        return self.everywhere(first)

    def is_budgeted(self, device: str) -> bool:
        """Whether it must hold no more than the simulator counts. A host with no budget trades memory for speed."""
        return not device_of(device).is_host or device in self.options.memory or self.strategy.weights.are_fetched

    def runs_once_a_device(self, node: fx.Node) -> bool:
        """Whether it is split, and no device gets more than one micro-batch of it."""
        return ir.runs_per_microbatch(node) and self.strategy.microbatches <= len(ir.devices_of(node))

    def slot_of(self, node: fx.Node) -> Slot | None:
        index = ir.slot_index(node)
        return None if index is None else self.script.slots[index]

    def for_summing(self, example: Tensor) -> Tensor:
        """Terms are added up in at least single precision."""
        with self.fake_mode:
            return (
                example.to(torch.promote_types(example.dtype, torch.float32))
                if example.is_floating_point()
                else example
            )

    def call(self, like: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Insert an ATen call, with its fake value, that belongs where `like` does."""
        node = ir.add_node(like.graph, op, args, like)
        node.kwargs = kwargs
        fake_args, fake_kwargs = fx.node.map_arg((args, kwargs), lambda value: value.meta["val"])
        with self.fake_mode:
            node.meta["val"] = op(*fake_args, **fake_kwargs)
        return node
