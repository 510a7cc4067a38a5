"""Finds the plan for each call, compiles one where none fits, and runs it."""

import contextlib
import copy
import dataclasses
import inspect
import itertools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist

from fxplace.capture.aliasing import refuse_shared_memory
from fxplace.capture.trace import Request
from fxplace.config.options import Options
from fxplace.core.machine.streams import selecting
from fxplace.core.machine.trace_target import TraceTarget
from fxplace.core.readings import Readings
from fxplace.core.script import Bindings
from fxplace.distributed.cluster import RankCluster
from fxplace.driver.compile import Compilation
from fxplace.driver.joined_batch import JoinedBatch
from fxplace.driver.plan_cache import Entry, PlanCache
from fxplace.driver.runnable import Runnable
from fxplace.errors import MissingKernelError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.costs import Costs
from fxplace.planning.footprint import footprints
from fxplace.report.progress import showing_progress
from fxplace.runtime.commits.rollback import Miss, Rollback
from fxplace.runtime.executable import Executable
from fxplace.runtime.plain import validation
from fxplace.runtime.session import Session
from fxplace.runtime.state import can_settle
from fxplace.runtime.stream.executable import StreamExecutable

Watcher = Callable[[CompiledPlan, Bindings], None]
_dump_numbers = itertools.count()


class _Call(NamedTuple):
    arguments: inspect.BoundArguments
    """With `batch="per_rank"`, those of the joined batch."""
    batch: JoinedBatch | None
    rollback: Rollback
    may_be_alone: bool


class Dispatcher:
    def __init__(self, function: Callable[..., Any], options: Options, costs: Costs | None, group: Any) -> None:
        self.function = function
        self.options = options
        self.cache = PlanCache(options)
        self.stream_cache = PlanCache(options)
        """The plans for a staleness of 1, which have other schedules and need more memory."""
        self.session = Session(options, costs)
        self._group = group
        self._readings = Readings()
        self._given_costs = costs
        self._may_plan_alone = costs is not None and group is None

    def run(
        self, arguments: inspect.BoundArguments, watch: Watcher | None = None, busy: dict[str, float] | None = None
    ) -> Any:
        """`watch` sees each plan before it runs. Each worker's busy seconds are added to `busy`."""
        with self.session.lock, self._together(), selecting(self.session.first_device), Rollback() as rollback:
            self.session.require_devices()
            call = self._start(arguments, rollback, may_be_alone=False)
            while True:
                entry, bindings, runnable = self._select(call)
                if runnable.executable is None:
                    kind = StreamExecutable if self.options.staleness else Executable
                    runnable.executable = kind(runnable.plan, entry.captured.modules, self.session, runnable.functions)
                if watch is not None:
                    watch(runnable.plan, bindings)
                if not isinstance(outcome := self._execute(entry, runnable, bindings, rollback, busy), Miss):
                    return outcome

    def _execute(
        self, entry: Entry, runnable: Runnable, bindings: Bindings, rollback: Rollback, busy: dict[str, float] | None
    ) -> Any:
        assert runnable.executable is not None
        return runnable.executable.run(bindings, rollback, busy)

    def plan(self, arguments: inspect.BoundArguments) -> Runnable:
        """Its figures are for the sizes of this very call."""
        with self.session.lock, self.planning(), selecting(self.session.first_device):
            may_be_alone = self.session.rank is not None and self.session.has_planned and self.options.shards == 1
            planner = copy.copy(self)
            # What one rank has planned alone must not change which plan it runs.
            planner.cache = self.cache.copy() if may_be_alone else self.cache
            _, bindings, runnable = planner._select(self._start(arguments, Rollback(), may_be_alone))
            is_exact = list(runnable.plan.sizes.values()) == list(bindings.largest_sizes)
            return runnable if is_exact else self._resized(runnable, bindings) or runnable

    def gather(self, device: torch.device, rank: int | None) -> None:
        with self.session.lock:
            self.session.gather(device, rank)

    def for_function(self, function: Callable[..., Any], memo: dict[int, Any]) -> "Dispatcher":
        """One with the same settings, and nothing else in common."""
        options = dataclasses.replace(self.options, models=copy.deepcopy(self.options.models, memo))
        return Dispatcher(function, options, self._given_costs, self._group)

    def without_plans(self) -> Self:
        """A dispatcher that shares the workers and the state's homes with this one, and captures anew."""
        fresh = copy.copy(self)
        fresh.cache = PlanCache(self.options)
        return fresh

    def planning(self) -> contextlib.AbstractContextManager[None]:
        """Given a cost model, one process can plan for ranks that have not been started."""
        return contextlib.nullcontext() if self._may_plan_alone and not dist.is_initialized() else self._together()

    def _together(self) -> contextlib.AbstractContextManager[None]:
        """The ranks connect at the first call, since the process group may not exist when the step is made."""
        if self.options.is_distributed and self.session.rank is None:
            self.session.join(RankCluster(self.options, self._group))
        return self.session.cluster.together()

    def joined(self, arguments: inspect.BoundArguments) -> JoinedBatch | None:
        return JoinedBatch(arguments, self.options, self.session.cluster) if self.options.shards > 1 else None

    def _start(self, arguments: inspect.BoundArguments, rollback: Rollback, may_be_alone: bool) -> _Call:
        validation.end()
        self._readings.start_call(self.session.cluster.all_gather)
        batch = self.joined(arguments)
        return _Call(batch.arguments if batch else arguments, batch, rollback, may_be_alone)

    def _select(self, call: _Call) -> tuple[Entry, Bindings, Runnable]:
        found = self.cache.find(call.arguments.arguments, call.rollback.known, call.rollback.sampled, call.batch)
        entry, bindings = found or self._capture(call)
        if found and entry.minds_aliases:
            refuse_shared_memory(entry.captured, bindings)
        return entry, bindings, entry.runnable_for(bindings) or self._plan_again(entry, bindings, call)

    def _capture(self, call: _Call) -> tuple[Entry, Bindings]:
        precedent = self.cache.note_miss(call.arguments.arguments, call.rollback.missed_branch)
        self.cache.shapes.on_ranks = call.batch.shapes_on_ranks() if call.batch else {}
        *faster, last = (self._request(call.arguments, call.rollback, each) for each in self.session.trace_targets())
        with self._compiling(call) as compilation:
            for request in faster:
                with contextlib.suppress(MissingKernelError):
                    captured, bindings, runnable = compilation.compile(request, precedent)
                    break
            else:
                captured, bindings, runnable = compilation.compile(last, precedent)
        self._dump(runnable)
        return self.cache.add(captured, runnable), bindings

    def _plan_again(self, entry: Entry, bindings: Bindings, call: _Call) -> Runnable:
        """For sizes or homes that no plan of the capture is known to suit. The placed graphs are tried first."""
        entry.runnables = [each for each in entry.runnables if can_settle(each.plan, bindings)]
        originals = (each for each in entry.runnables if each.original is None)
        runnable = next(filter(None, (self._resized(each, bindings) for each in originals)), None)
        if runnable is None:
            with self._compiling(call) as compilation:
                runnable = compilation.plan(entry.captured, bindings)
            self._dump(runnable)
            if not runnable.holds(entry.captured.script.by_symbol(bindings.largest_sizes)):
                # It was made for a larger batch.
                entry.add(runnable)
                runnable = self._resized(runnable, bindings)
                assert runnable is not None
        entry.add(runnable)
        return runnable

    def _resized(self, runnable: Runnable, bindings: Bindings) -> Runnable | None:
        script = runnable.plan.script
        sizes = script.by_symbol(bindings.largest_sizes)
        return runnable.resized(sizes, footprints(script, bindings, self.options, sizes))

    @contextlib.contextmanager
    def _compiling(self, call: _Call) -> Iterator[Compilation]:
        count, shards = self.options.microbatches or call.rollback.microbatches, self.options.shards
        count = count and count + -count % shards
        with showing_progress(f"compiling {getattr(self.function, '__name__', 'the step')}") as progress:
            yield Compilation(self.session, self.options, count, progress, call.batch, call.may_be_alone)

    def _dump(self, runnable: Runnable) -> None:
        if folder := os.environ.get("FXPLACE_DUMP"):
            rank = "" if self.session.rank is None else f"-rank{self.session.rank}"
            runnable.public.dump(Path(folder) / f"plan-{next(_dump_numbers)}{rank}")

    def _request(self, arguments: inspect.BoundArguments, rollback: Rollback, target: TraceTarget) -> Request:
        return Request(
            self.function,
            arguments,
            self.options.devices,
            target,
            self.options.models,
            frozenset(self.cache.changing),
            rollback.known,
            rollback.sampled,
            may_guess=self.session.rank is None,  # A rank holds only its own weights.
            shapes=self.cache.shapes,
            reads=self.cache.reads,
            readings=self._readings,
        )
