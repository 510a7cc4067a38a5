"""One instruction as a CUDA graph."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxplace.codegen.rng import seed_of
from fxplace.core import torch_compat
from fxplace.core.sizes import without_repeats
from fxplace.runtime.call_state import CallState, Operation
from fxplace.runtime.graphs.pools import GraphPools

_LEAST_TOLERANCE = 1e-4
"""As a share of the largest value. Kernels with atomics add up in another order on each run."""


class ReplaySite(NamedTuple):
    """An instruction that may be replayed."""

    number: int
    name: str
    operation: Operation
    devices: Sequence[torch.device]
    sums: Collection[int]
    """The positions of the input bundles that it writes to."""
    draws: int
    """How many seeded random ops it runs."""
    is_defined: Sequence[bool]
    """For each value of its output bundles. Attention leaves parts of what it saves unwritten."""


class Untrusted(Exception):
    """A graph could not be captured, or its replay was wrong. The call goes on with what the ops themselves gave."""

    def __init__(self, reason: str, outputs: Sequence[Any]) -> None:
        super().__init__(reason)
        self.outputs = outputs


class Replay:
    """It reads weights and other graphs' results where they lie. Any other input is first copied into its pool."""

    def __init__(self, site: ReplaySite) -> None:
        self._site, self._graph = site, torch.cuda.CUDAGraph()
        self._in_place: list[bool] = []
        self._addresses: list[int] = []
        self._is_copied: list[bool] = []
        self._copies: list[Tensor] = []
        self._draws: list[tuple[torch.Generator, int | None, int]] = []
        self._outputs: Sequence[Any] = ()
        self._effects = CallState({}, 0, {})

    def capture(self, inputs: list[Any], call: CallState, pools: GraphPools, fixed: set[int]) -> Sequence[Any]:
        """Also runs it. `fixed` has the addresses of the storages that stay from call to call, and gains its own."""
        site, generator = self._site, torch_compat.default_generator(self._site.devices[0])
        start, plain = generator.get_state(), call.forked()
        given = [tuple(map(Tensor.clone, each)) if at in site.sums else each for at, each in enumerate(inputs)]
        expected, end = site.operation(given, plain), generator.get_state()
        self._in_place = [isinstance(each, Tensor) and _storage(each) in fixed for each in _flat(inputs)]
        self._is_copied = [isinstance(each, Tensor) and _storage(each) not in fixed for each in _flat(inputs)]
        self._addresses = self._addresses_in(_flat(inputs))
        copied = list(itertools.compress(_flat(inputs), self._is_copied))
        try:
            outputs, captured = self._record(inputs, call, pools, fixed)
            generator.set_state(start)
            self._launch(copied, call)
            pairs = zip(_flat(outputs), _flat(expected), strict=True)
            stored = zip(captured.results(), plain.results(), strict=True)
            if any(_differ(*pair) for pair in (*itertools.compress(pairs, site.is_defined), *stored)):
                raise RuntimeError("its replay gave other values than its ops")
        except RuntimeError as error:
            generator.set_state(end)
            call.adopt(plain)
            raise Untrusted(str(error).strip().partition("\n")[0], expected) from None
        fixed.update(_storage(each) for each in _flat(outputs) if isinstance(each, Tensor))
        # The allocator must see each value die when the schedule drops it, so that later graphs use its memory.
        self._outputs = [tuple(map(_unowned, bundle)) for bundle in outputs]
        self._effects = captured.mapped(_unowned)
        call.adopt(captured)
        return outputs

    def _record(
        self, inputs: list[Any], call: CallState, pools: GraphPools, fixed: set[int]
    ) -> tuple[Sequence[Any], CallState]:
        site, captured = self._site, call.forked()
        spare = [torch.Generator(site.devices[0]) for _ in range(site.draws)]
        for generator in spare:
            torch_compat.register_generator(self._graph, generator)

        def generator_for(microbatch: int | None, number: int) -> torch.Generator:
            self._draws.append((spare.pop(), microbatch, number))
            return self._draws[-1][0]

        def in_pool(value: Any) -> Any:
            if not isinstance(value, Tensor) or _storage(value) in fixed:
                return value
            device = site.devices[0] if value.is_cpu else value.device
            copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
            self._copies.append(_distinct(_unowned(copy)))
            return copy

        captured.generator_for = generator_for
        with pools.capturing(self._graph, site.devices):
            inputs[:] = [tuple(map(in_pool, bundle)) for bundle in inputs]
            outputs = site.operation(inputs, captured)
        return outputs, captured

    def run(self, inputs: list[Any], call: CallState) -> Sequence[Any] | None:
        """None if a tensor that it reads in place has moved."""
        values = _flat(inputs)
        if self._addresses_in(values) != self._addresses:
            return None
        self._launch(itertools.compress(values, self._is_copied), call)
        call.adopt(self._effects)
        return self._outputs

    def _addresses_in(self, values: list[Any]) -> list[int]:
        return list(map(Tensor.data_ptr, itertools.compress(values, self._in_place)))

    def _launch(self, copied: Iterable[Tensor], call: CallState) -> None:
        if self._copies:
            torch_compat.copy_each_(self._copies, list(map(_distinct, copied)))
        for generator, microbatch, number in self._draws:
            generator.manual_seed(seed_of(call.seed, microbatch, number))
        if len(self._site.devices) == 1:
            self._graph.replay()
            return
        first, *others = map(torch.cuda.current_stream, self._site.devices)
        for stream in others:
            first.wait_stream(stream)
        self._graph.replay()
        done = first.record_event()
        for stream in others:
            stream.wait_event(done)


def _flat(bundles: Sequence[Any]) -> list[Any]:
    return list(itertools.chain.from_iterable(bundles))


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def storages_of(tensors: Iterable[Tensor]) -> set[int]:
    return {_storage(each) for each in tensors if each.is_cuda}


def _unowned(value: Any) -> Any:
    return (
        torch_compat.unknown_to_the_allocator(value)
        if isinstance(value, Tensor) and value.numel() and value.is_cuda
        else value
    )


def _distinct(tensor: Tensor) -> Tensor:
    return without_repeats(tensor, strides) if 0 in (strides := tensor.stride()) else tensor


def _differ(found: Any, expected: Any) -> bool:
    if not isinstance(found, Tensor) or not found.numel():
        return False
    is_same = found == expected
    if found.is_floating_point() or found.is_complex():
        tolerance = max(_LEAST_TOLERANCE, 4 * torch.finfo(found.dtype).eps) if found.itemsize > 1 else 0.0
        found, expected = (each if each.itemsize > 1 else each.half() for each in (found, expected))
        is_near = (found - expected).abs() <= tolerance * expected.abs().nan_to_num_(0, 0).max()
        is_same |= is_near | (found.isnan() & expected.isnan())
    return bool(is_same.logical_not_().any())
