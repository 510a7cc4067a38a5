"""Makes the calls of one step."""

import contextlib
import copy
import dataclasses
import inspect
from collections.abc import Callable, Generator
from typing import Any, Self

import torch
import torch.distributed as dist

from fxplace.capture.recording.knowledge import Knowledge
from fxplace.capture.recording.step_call import definition_of, run_step
from fxplace.capture.recording.tape import prune
from fxplace.config.options import Options
from fxplace.core import containers
from fxplace.core.machine.streams import selecting
from fxplace.core.script import Bindings
from fxplace.distributed.cluster import RankCluster
from fxplace.driver.call import Call, Planned, Start
from fxplace.driver.joined_batch import JoinedBatch
from fxplace.driver.plan_cache import Entry, PlanCache
from fxplace.driver.runnable import Runnable
from fxplace.driver.same_tape import FirstRanksDraws
from fxplace.driver.selection import Selection
from fxplace.planning.costs import Costs
from fxplace.runtime.executable import Executable
from fxplace.runtime.plain import validation
from fxplace.runtime.python_state import PythonState
from fxplace.runtime.returned_loss import LossExecutable
from fxplace.runtime.session import Session
from fxplace.runtime.spread_updates import mend_optimizers

_MOST_PATHS = 500_000


class Dispatcher:
    def __init__(self, function: Callable[..., Any], options: Options, costs: Costs | None, group: Any) -> None:
        mend_optimizers()
        self.function = function
        self.options = options
        self.cache = PlanCache(options)
        self.delayed_cache = PlanCache(options)
        """The plans for a staleness of 1, which have other schedules and need more memory."""
        self.session = Session(options, costs)
        self._caches = self.cache, self.delayed_cache
        self._knowledge: dict[torch.device, Knowledge] = {}
        self._draws = FirstRanksDraws()
        self._group = group
        self._given_costs = costs
        self._may_plan_alone = costs is not None and group is None

    def run(self, arguments: inspect.BoundArguments, start: Start | None = None) -> Any:
        """`start` takes the place of `self.start`."""
        with self.session.lock, self._together(), selecting(self.session.first_device):
            self.session.require_devices()
            return self._call(arguments, self.cache, start or self.start, may_be_alone=False)

    def start(
        self, entry: Entry, runnable: Runnable, bindings: Bindings, draws: Any, busy: dict[str, float] | None = None
    ) -> Generator[bool, None, None]:
        if runnable.executable is None:
            kind = LossExecutable if runnable.plan.script.loss else Executable
            runnable.executable = kind(runnable.plan, entry.captured.modules, self.session, runnable.functions)
        return runnable.executable.run(bindings, draws, busy)

    def plan(self, arguments: inspect.BoundArguments) -> Runnable:
        """Its figures are for the sizes of this very call."""
        with self.session.lock, self.planning(), selecting(self.session.first_device):
            may_be_alone = self.session.rank is not None and self.session.has_planned and self.options.shards == 1
            before = PythonState()
            try:
                # What one rank has planned alone must not change which plan it runs.
                self._call(arguments, self.cache.copy() if may_be_alone else self.cache, None, may_be_alone)
            except Planned as planned:
                runnable, bindings = planned.runnable, planned.bindings
            finally:
                before.restore(self.modules())
            is_exact = list(runnable.plan.sizes.values()) == list(bindings.largest_sizes)
            return runnable if is_exact else self.selection.resized(runnable, bindings) or runnable

    def _call(
        self, arguments: inspect.BoundArguments, cache: PlanCache, start: Start | None, may_be_alone: bool
    ) -> Any:
        validation.end()
        with contextlib.ExitStack() as stack:
            if self.session.rank is not None and not may_be_alone:
                stack.enter_context(self._draws.shared(self.session.cluster))
            if batch := self.joined(arguments):
                stack.callback(batch.release)
            tensors = argument_tensors(arguments := batch.arguments if batch else arguments)
            name, order = (
                getattr(self.function, "__name__", "the step"),
                {id(each): at for at, each in enumerate(tensors.values())},
            )
            knowledge = self._knowledge_for(self.session.trace_targets()[0].device)
            selection = Selection(
                name,
                definition_of(self.function),
                self.options,
                self.session,
                cache,
                knowledge,
                batch,
                order,
                may_be_alone,
            )
            self.selection = selection._replace(batch=None)
            call = stack.enter_context(contextlib.closing(Call(selection, tensors, start)))
            return run_step(self.function, arguments, knowledge, call)

    def _knowledge_for(self, device: torch.device) -> Knowledge:
        if device not in self._knowledge:
            self._knowledge[device] = Knowledge(device, self.options.devices)
        knowledge = self._knowledge[device]
        if knowledge.new_paths > _MOST_PATHS:
            prune(
                knowledge.root, (path for cache in self._caches for entry in cache.entries for path in entry.paths[-1:])
            )
            knowledge.new_paths = 0
        return knowledge

    def modules(self) -> list[torch.nn.Module]:
        """Those that the step has met."""
        return [module for each in self._knowledge.values() for root in each.names.modules for module in root.modules()]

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
        fresh.cache, fresh._knowledge = PlanCache(self.options), {}
        fresh._caches = fresh.cache, fresh.delayed_cache
        return fresh

    def with_staleness(self) -> Self:
        """One for `step.stream`, which shares all but its plans with this one."""
        delayed = copy.copy(self)
        delayed.cache, delayed.options = self.delayed_cache, dataclasses.replace(self.options, staleness=1)
        return delayed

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


def argument_tensors(arguments: inspect.BoundArguments) -> dict[str, torch.Tensor]:
    """By the way to each."""
    seen: set[int] = set()
    return dict(
        pair for name, value in arguments.arguments.items() for pair in containers.tensors_in(value, name, seen)
    )
