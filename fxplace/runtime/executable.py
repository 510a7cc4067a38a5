"""Runs a plan: segment by segment on the workers, with answers and commits on the caller's thread."""

import contextlib
import functools
from collections.abc import Generator, Iterator, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fxplace.codegen.specialize import join_rows
from fxplace.config.devices import device_of, host_threads
from fxplace.core import ir, torch_compat
from fxplace.core.machine.timing import using_threads
from fxplace.core.script import Bindings, Commit, Read
from fxplace.core.sizes import Extent, Values, memory_order, strided_copy, value_of
from fxplace.errors import CaptureError, PlacementError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.schedule.replays import NO_ROOM
from fxplace.runtime import spread_updates
from fxplace.runtime.allocator_cap import CapLifted
from fxplace.runtime.call_state import CallState
from fxplace.runtime.commits import optimizers
from fxplace.runtime.commits.apply import detect_anomaly, write_back
from fxplace.runtime.commits.scalers import make_scaler_call
from fxplace.runtime.executor import Executor
from fxplace.runtime.graphs.program import ReplayingProgram
from fxplace.runtime.program import Functions, Program, extents_for
from fxplace.runtime.session import Session
from fxplace.runtime.state_placement import StatePlacement

_IDLE_SPIN_SECONDS = 4e-3
"""OpenMP's threads spin for about this long after an op, on cores that the next step's host workers need."""


class SharedDraws(Protocol):
    """Gives every plan that one call starts the same random numbers."""

    def seed(self) -> int: ...

    def rewind(self, device: torch.device) -> None: ...


class Executable:
    _program_type = Program

    def __init__(self, plan: CompiledPlan, modules: list[nn.Module], session: Session, functions: Functions) -> None:
        self._plan = plan
        self._script = script = plan.script
        self._session = session
        self._placement = StatePlacement(plan, session.placed, session.rank, session.number)
        self._modules = modules
        session.cluster.admit(self._placement, modules)
        local = [name for name in plan.options.devices if session.owns(name)]
        self._has_accelerator = not all(device_of(name).is_host for name in local)
        if self._has_accelerator:
            spread_updates.mend_torch()
        cores = torch.get_num_threads()
        self._threads = {
            name: cores if plan.strategy.has_all_cores else host_threads(name, local, cores) for name in local
        }
        self._program = self._program_type(plan, session, self._threads, functions)
        self._extents = functools.lru_cache(maxsize=64)(functools.partial(extents_for, plan))
        has_graphs = not set(local).isdisjoint(plan.simulation.replays.pools)
        self._replaying = ReplayingProgram(plan, session, self._threads, functions) if has_graphs else None
        self._is_random = any(map(ir.is_random, ir.values(plan.graph)))
        self._is_seeded = self._is_random and not plan.keeps_eager_draws
        self._drawing_device = device_of((plan.busy_devices or ["cpu"])[0]).torch
        self._reads_storage = ir.reads_storage(plan.graph)
        host_workers = [name for name in plan.busy_devices if name in local and device_of(name).is_host]
        updating = sum(span.end - span.start for span in plan.simulation.spans if span.instance is None)
        self._commits_alone = len(host_workers) > 1 and updating * (cores - 1) < _IDLE_SPIN_SECONDS
        self._computes_on_host = any(
            device_of(name).is_host and name not in plan.homes.values() for name in host_workers
        )
        self._resident = dict.fromkeys(local, 0.0) | dict(plan.simulation.setting.resident)
        caller = next((index for index, slot in enumerate(script.slots) if slot.argument is not None), None)
        self._due_beside = {
            node.args[1]: slot
            for node in plan.graph.find_nodes(op="call_function", target=ir.store)
            if (slot := caller if node.meta["slot"] is None else node.meta["slot"]) is not None
            and plan.options.is_distributed
            and not script.slots[slot].has_home
        }
        """Across ranks, the stored values that belong on the device of a tensor that may have moved."""
        self._row_layouts = {
            node.args[1]: (node.meta["layout"].dim, node.meta["layout"].outer, memory_order(node.meta["val"]))
            for node in plan.graph.find_nodes(op="call_function", target=ir.store)
            if ir.runs_per_microbatch(node)
        }
        self._elsewhere = {
            node.args[1]: ir.operand(node)
            for node in plan.graph.find_nodes(op="call_function", target=ir.store)
            if node.args[1] in script.rebound and not any(map(session.owns, ir.devices_of(node)))
        }

    def run(
        self, bindings: Bindings, draws: SharedDraws, busy: dict[str, float] | None = None
    ) -> Generator[bool, None, None]:
        """It stops after each segment up to the first commit, and says whether that comes next.

        Until then it has changed nothing, so it can be closed and run again with the same `draws`. That is the answer
        to a wrong guess at a branch or at a loss's scale, and to the allocator's cap. Each worker's busy seconds are
        added to `busy`.
        """
        seed = self._begin(bindings, draws.seed() if self._is_seeded else 0)
        if self._is_random and not self._is_seeded:
            draws.rewind(self._drawing_device)
        with contextlib.closing(self._executor(bindings, seed, busy)) as executor:
            yield from self._follow_script(executor, bindings)

    def _begin(self, bindings: Bindings, seed: int) -> int:
        """Bring the state to its homes. Returns the call's seed."""
        moves = self._placement.moves(bindings)
        if moves:
            self._placement.require_optimizers_can_run(bindings)
            # Weights that stay on the host need it too, for the trainer's autocast to reach them.
            is_in_a_trainer = self._script.loss is not None and self._has_accelerator and self._session.rank is None
            if is_in_a_trainer or self._session.rank is not None or self._placement.spreads(moves):
                self._session.follow(self._modules, is_in_a_trainer)
        seed = self._session.cluster.begin(self._placement, bindings, moves, seed)
        self._placement.settle(moves)
        if moves:
            self._session.follow_wrappers(self._modules)
        return seed

    def _executor(self, bindings: Bindings, seed: int, busy: dict[str, float] | None = None) -> Executor:
        call = CallState(self._extents(tuple(bindings.sizes), bindings.shards), seed, bindings.stored)
        replays = self._plan.simulation.replays
        if self._replaying and not (replays.is_whole and replays.obstacles):
            call.graphs = self._session.graphs.for_call(self, self._plan, bindings)
        elif NO_ROOM in replays.obstacles:  # Nor has it room for another plan's.
            self._session.graphs.clear()
        return Executor(call, self._program_for(call).devices, busy)

    def _program_for(self, call: CallState) -> Program:
        return self._replaying if self._replaying and call.graphs else self._program

    def _follow_script(self, executor: Executor, bindings: Bindings) -> Generator[bool, None, None]:
        for number, segment in enumerate(self._script.segments):
            try:
                # After a commit, the call could not start again without the cap.
                with self._session.allocator_cap.applied({} if segment.commits_before else self._resident):
                    self._run_segment(number, executor, bindings)
            except torch.OutOfMemoryError:
                if segment.commits_before or not self._session.allocator_cap.lift():
                    raise
                break
            if not segment.commits_before:
                with self._session.cluster.at_rest():
                    yield segment.commit is not None
            if segment.commit is not None:
                with using_threads(1 if self._commits_alone else torch.get_num_threads()):
                    self._commit(segment.commit, bindings)
        else:
            bindings.stored = dict(bindings.stored)  # The executor empties its own.
            return
        raise CapLifted

    def _run_segment(self, number: int, executor: Executor, bindings: Bindings) -> None:
        earlier, graphs = set(bindings.stored), executor.call.graphs
        self._load(number, executor, bindings)
        self._run(number, executor)
        if graphs:
            graphs.is_complete |= number == len(self._script.segments) - 1
            _take_out_of_pools(bindings.stored, bindings.stored.keys() - earlier)
        self._collect(number, executor, bindings)

    def _load(self, number: int, executor: Executor, bindings: Bindings) -> None:
        for load in self._program_for(executor.call).loads[number]:
            values = [self._read(read, bindings) for read in load.reads]
            if load.microbatch is not None:
                extent = executor.call.extents[load.microbatch]
                values = [self._rows_of(*pair, extent, bindings) for pair in zip(values, load.reads, strict=True)]
            if self._plan.options.is_distributed:  # The plan knows where each rank's inputs lay at the first call.
                values = [each if each.device == load.device else each.detach().to(load.device) for each in values]
            executor.load(load.key, tuple(values), load.readers)

    def _run(self, number: int, executor: Executor) -> None:
        if self._program.segments[number]:
            with self._running(number, executor):
                pass

    @contextlib.contextmanager
    def _running(self, number: int, executor: Executor, frees_caller: bool = False) -> Iterator[None]:
        """The exit waits for the segment. The caller's thread runs a lone device itself, unless it must stay free."""
        program, graphs = self._program_for(executor.call), executor.call.graphs
        by_device, is_capturing = program.by_device[number], graphs and not graphs.is_complete
        listed = [name for name in by_device if name in self._threads]
        needs_workers = frees_caller or len(listed) > 1
        try:
            if needs_workers and not (is_capturing or torch_compat.is_profiling_one_thread()):
                with executor.running(by_device, self._session.workers, self._threads, self._session.cluster.abort):
                    yield
            else:
                with using_threads(self._threads[listed[0]] if listed else torch.get_num_threads()):
                    executor.interpret(program.segments[number])
                yield
        finally:
            for route in program.routes.values():
                route.finish()

    def _collect(self, number: int, executor: Executor, bindings: Bindings) -> None:
        while executor.call.stored_rows:
            key, parts = executor.call.stored_rows.popitem()
            bindings.stored[key] = join_rows([parts[each] for each in sorted(parts)], *self._row_layouts[key])
        for key, value in bindings.stored.items():
            if value.requires_grad:  # A parameter that is handed back as it is.
                bindings.stored[key] = value = value.detach()
            if key in self._due_beside:
                bindings.stored[key] = value.to(bindings.tensors[self._due_beside[key]].device)
        if number == 0 or self._plan.simulation.instructions[number]:
            self._session.cluster.barrier()

    def _read(self, read: Read, bindings: Bindings) -> Tensor:
        if read.kind == "number":
            number = self._script.numbers[read.index]
            return torch.tensor(number.value(bindings), dtype=number.dtype, device="cpu")
        tensor = bindings.tensors[read.index]
        value: Any = tensor if read.kind == "tensor" else tensor.grad
        if bindings.copies and value is tensor:
            value = bindings.copies.get(tensor, tensor)
        if value is None:
            raise RuntimeError(
                f"{self._script.slots[read.index].name}.grad is gone: an optimizer or its hook dropped it."
            )
        # The trace took every offset to be zero, and every conjugate or negation to have been carried out.
        if (self._reads_storage and value.storage_offset()) or value.is_conj() or value.is_neg():
            return strided_copy(value.detach())
        return value  # type: ignore[no-any-return]

    def _rows_of(self, own: Tensor, read: Read, extent: Extent, bindings: Bindings) -> Tensor:
        """One micro-batch of this rank's rows, laid out as the joined batch was traced."""
        dim = self._script.slots[read.index].batch_dim
        assert bindings.shards is not None and dim is not None
        start = extent[0] - sum(bindings.shards.rows[: self._session.rank])
        return own.detach().narrow(dim, start, extent[1]).contiguous()

    def with_all_rows(self, key: int, own: Tensor) -> Tensor:
        """With `batch="per_rank"`. Every rank must ask."""
        if key not in self._row_layouts:
            return own
        parts, dim = self._session.cluster.all_gather(own.cpu()), self._row_layouts[key][0]
        if len({(each.shape[:dim], each.shape[dim + 1 :]) for each in parts}) > 1:
            raise PlacementError(
                "the step asks for samples whose other sizes differ between the ranks. Reduce over those first."
            )
        return join_rows(parts, *self._row_layouts[key])

    def _commit(self, commit: Commit, bindings: Bindings) -> None:
        for key, value in self._elsewhere.items():  # A new buffer in another process has no storage in this one.
            bindings.stored[key] = _blank_like(value.meta["val"], self._script.by_symbol(bindings.sizes))
        self._refuse_resizing(commit, bindings)
        if torch.is_anomaly_enabled() and torch.is_anomaly_check_nan_enabled():
            detect_anomaly(commit, bindings, self._script.slots)
            self._session.cluster.barrier()  # Only a gradient's home sees it.
        with self._session.cluster.changing_state():
            write_back(commit, bindings)
        for key in (*commit.data.values(), *commit.grad_data.values(), *commit.grads.values()):
            bindings.stored.pop(key, None)  # type: ignore[arg-type]
        if (call := commit.call) is not None:
            with self._session.cluster.changing_state() if call.optimizer else contextlib.nullcontext():
                if call.scaler is None:
                    optimizers.make_call(call, bindings)
                else:
                    make_scaler_call(call, bindings, self._session.cluster.share_overflow)

    def adopt_rebound(self, buffers: Mapping[int, Tensor], bindings: Bindings) -> None:
        """`buffers` has the new ones, by the keys under which they were stored."""
        self._placement.adopt_rebound(buffers, bindings)
        names = {key: self._script.slots[slot].name for key, slot in self._script.rebound.items()}
        self._session.cluster.adopt({buffers[key]: names[key] for key in sorted(buffers)})

    def _refuse_resizing(self, commit: Commit, bindings: Bindings) -> None:
        """A quantization observer resizes its buffers on first use, which a trace does not show."""
        for slot, key in commit.data.items():
            if not bindings.tensors[slot].is_meta and bindings.stored[key].shape != bindings.tensors[slot].shape:
                stores = self._plan.graph.find_nodes(op="call_function", target=ir.store)
                line = next(ir.operand(node).meta["source"] for node in stores if node.args[1] == key)
                name = self._script.slots[slot].name
                raise CaptureError(f"{line}: an op resizes `{name}`. Run the model once in eager first.")


def _take_out_of_pools(stored: dict[int, Tensor], keys: set[int]) -> None:
    """The next replay would overwrite them."""
    if pooled := [key for key in keys if stored[key].is_cuda]:
        copies = [torch.empty_like(stored[key]) for key in pooled]
        with torch.no_grad():
            torch_compat.copy_each_(copies, [stored[key] for key in pooled])
        stored.update(zip(pooled, copies, strict=True))


def _blank_like(tensor: Tensor, sizes: Values) -> Tensor:
    shape, strides = ([value_of(size, sizes) for size in part] for part in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
