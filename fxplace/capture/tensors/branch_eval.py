"""Real values for the branches that a trace meets.

Fake tensors cannot say which way a branch goes, so the trace so far is run on host copies of the real tensors.
The answer only picks the path to capture. The plan checks it again on every call.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from fxplace.core import ir, torch_compat

_HOST = torch.device("cpu")


class BranchEvaluator:
    def __init__(self, tracer: Any, device: torch.device, real_input: Callable[[fx.Node], Tensor]) -> None:
        self._tracer = tracer
        self._device = device
        self._real_input = real_input
        self._values: dict[fx.Node, Any] = {}
        self._last: fx.Node | None = None
        with torch_compat.outside_trace():
            self._generator_state = torch.default_generator.get_state()

    def value(self, node: fx.Node) -> Any:
        graph = self._tracer.graph
        with torch_compat.outside_trace(), torch_compat.without_autocast(), torch.no_grad():
            end = ir.last_node(graph)
            while self._last is not end:
                self._last = next(iter(graph.nodes)) if self._last is None else self._last.next
                if self._last.op == "call_function":
                    with self._own_draws() if ir.is_random(self._last) else contextlib.nullcontext():
                        self._values[self._last] = self._run(self._last)
            return self._read(node)

    @contextlib.contextmanager
    def _own_draws(self) -> Iterator[None]:
        """Only around a random op, since putting the state back would also rewind another thread's draws."""
        with torch.random.fork_rng([]):
            torch.default_generator.set_state(self._generator_state)
            yield
            self._generator_state = torch.default_generator.get_state()

    def _read(self, node: fx.Node) -> Any:
        if node not in self._values:
            is_input = node.op == "placeholder"
            real = self._real_input(node) if is_input else getattr(self._tracer.root, str(node.target))
            self._values[node] = real.detach().to(_HOST, copy=True)
        return self._values[node]

    def _run(self, node: fx.Node) -> Any:
        op: Any = node.target
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._read)
        if not isinstance(op, torch_compat.OpOverload) or torch_compat.has_kernel(op, "cpu"):
            return op(*args, **({**kwargs, "device": _HOST} if "device" in kwargs else kwargs))
        args, kwargs = torch_compat.tree_map_only(Tensor, lambda tensor: tensor.to(self._device), (args, kwargs))
        return torch_compat.tree_map_only(Tensor, Tensor.cpu, op(*args, **kwargs))
