"""Finds the plan for each call, compiles one where none fits, and runs it."""

import contextlib
import copy
import inspect
import itertools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist

from fxplace.capture.aliasing import refuse_shared_memory
from fxplace.capture.trace import Request
from fxplace.config.options import Options
from fxplace.core.script import Bindings
from fxplace.core.streams import selecting
from fxplace.core.trace_target import TraceTarget
from fxplace.distributed.cluster import RankCluster
from fxplace.driver.compile import compile_call
from fxplace.driver.plan_cache import Entry, PlanCache
from fxplace.errors import MissingKernelError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.costs import Costs
from fxplace.report.progress import showing_progress
from fxplace.runtime.executable import Executable
from fxplace.runtime.rollback import Miss, Rollback
from fxplace.runtime.session import Session

Watcher = Callable[[CompiledPlan, Bindings], None]
_dump_numbers = itertools.count()


class Dispatcher:
    def __init__(self, function: Callable[..., Any], options: Options, costs: Costs | None, group: Any) -> None:
        self.function = function
        self.options = options
        self.cache = PlanCache(options.max_plans)
        self.session = Session(options, costs)
        self._group = group
        self._may_plan_alone = costs is not None and group is None
        self._lock = threading.RLock()

    def run(
        self, arguments: inspect.BoundArguments, watch: Watcher | None = None, busy: dict[str, float] | None = None
    ) -> Any:
        """`watch` sees each plan before it runs. Each worker's busy seconds are added to `busy`."""
        with self._lock, self._together(), selecting(self.session.first_device), Rollback() as rollback:
            self.session.require_devices()
            while True:
                entry, bindings = self._select(arguments, rollback)
                entry.executable = entry.executable or Executable(entry.compiled_plan, entry.modules, self.session)
                if watch is not None:
                    watch(entry.compiled_plan, bindings)
                outcome = entry.executable.run(bindings, rollback, busy)
                if not isinstance(outcome, Miss):
                    return outcome

    def plan(self, arguments: inspect.BoundArguments) -> Entry:
        with self._lock, self.planning(), selecting(self.session.first_device):
            return self._select(arguments, Rollback())[0]

    def gather(self, device: torch.device, rank: int | None) -> None:
        with self._lock:
            self.session.gather(device, rank)

    def without_plans(self) -> Self:
        """A dispatcher that shares the workers and the state's homes with this one, and captures anew."""
        fresh = copy.copy(self)
        fresh.cache = PlanCache(self.options.max_plans)
        return fresh

    def planning(self) -> contextlib.AbstractContextManager[None]:
        """Given a cost model, one process can plan for ranks that have not been started."""
        return contextlib.nullcontext() if self._may_plan_alone and not dist.is_initialized() else self._together()

    def _together(self) -> contextlib.AbstractContextManager[None]:
        """The ranks connect at the first call, since the process group may not exist when the step is made."""
        if self.options.is_distributed and self.session.rank is None:
            self.session.join(RankCluster(self.options, self._group))
        return self.session.cluster.together()

    def _select(self, arguments: inspect.BoundArguments, rollback: Rollback) -> tuple[Entry, Bindings]:
        found = self.cache.find(arguments.arguments, rollback.known, rollback.sampled)
        if found is not None:
            entry, bindings = found
            if entry.minds_aliases:
                refuse_shared_memory(entry.compiled_plan.script, bindings, entry.guards.used)
            return found
        self.cache.note_miss(arguments.arguments, rollback.missed_branch)
        count = self.options.microbatches or rollback.microbatches
        with showing_progress(f"compiling {getattr(self.function, '__name__', 'the step')}") as progress:
            *faster, last = (self._request(arguments, rollback, target) for target in self.session.trace_targets())
            for request in faster:
                with contextlib.suppress(MissingKernelError):
                    entry, bindings = compile_call(request, self.session, count, progress)
                    break
            else:
                entry, bindings = compile_call(last, self.session, count, progress)
        self.cache.add(entry)
        if folder := os.environ.get("FXPLACE_DUMP"):
            rank = "" if self.session.rank is None else f"-rank{self.session.rank}"
            entry.plan.dump(Path(folder) / f"plan-{next(_dump_numbers)}{rank}")
        return entry, bindings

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
        )
