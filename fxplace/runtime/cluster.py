"""The processes that run a step. `SingleProcess` is the local form, and `RankCluster` the distributed one."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from fxplace.calibration.machine import measure_machine
from fxplace.config.options import Options
from fxplace.core.homes import set_home
from fxplace.core.script import Bindings, Script
from fxplace.core.sizes import Extent
from fxplace.errors import PlacementError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.planning.costs import Costs
from fxplace.planning.placement.strategy import Strategy
from fxplace.planning.schedule.instructions import Instruction
from fxplace.runtime import state
from fxplace.runtime.state_placement import Move, StatePlacement

Exchange = Callable[[list[Any], Extent], Sequence[Any]]
"""Starts or finishes a message between processes, given the instruction's inputs."""


class Cluster(Protocol):
    rank: int | None
    """None in a single process."""

    def together(self) -> contextlib.AbstractContextManager[None]:
        """A failure in here ends the step in every process, unless all fail alike before any data is under way."""

    def all_gather(self, value: Any) -> list[Any]:
        """Every process's `value`, which is plain data."""

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """The same for up to three numbers that are not negative, and far quicker."""

    def one_strategy(self, search: Callable[[Callable[[], None]], Strategy]) -> Strategy:
        """What `search` finds in one of the processes. It calls its argument to show that it is still at work."""

    def agree_on_call(self, script: Script, bindings: Bindings, graph: fx.Graph) -> None:
        """At the first capture, refuse ranks that differ."""

    def costs(self, given: Costs | None, progress: Callable[[str], None]) -> Costs:
        """The one cost model that all processes plan with. It is measured unless it was given."""

    def admit(self, placement: StatePlacement, modules: Sequence[nn.Module]) -> None:
        """Prepare for a plan's first run."""

    def begin(self, placement: StatePlacement, bindings: Bindings, moves: Sequence[Move], seed: int) -> int:
        """Check that all are about to run one plan, and bring state to its processes. Returns the seed to use."""

    def exchange(self, instruction: Instruction, values: Sequence[Sequence[fx.Node]], plan: CompiledPlan) -> Exchange:
        """What an instruction that moves `values` between processes does."""

    def barrier(self) -> None:
        """No process commits unless all have got this far, from the same inputs."""

    def changing_state(self) -> contextlib.AbstractContextManager[None]:
        """After an error in here, the processes may hold the state of different steps, which is then never saved."""

    def run_effects(self, run: Callable[[], object]) -> None:
        """After a commit, every process calls it if any has an effect to make."""

    def adopt(self, tensors: Mapping[Tensor, str]) -> None:
        """Take note of new tensors that a commit has given a home, with their names."""

    def at_rest(self) -> contextlib.AbstractContextManager[None]:
        """A plan waits for the step's Python, with nothing under way. It may never go on."""

    def claim(self, plan: CompiledPlan) -> None:
        """Take the plan's connections until the end of `together`, as `begin` does."""

    def require_apart(self, optimizer: torch.optim.Optimizer) -> None:
        """Refuse an optimizer that needs to see parameters which live in other processes."""

    def updating(self, tensors: Sequence[Tensor], check: object = None) -> contextlib.AbstractContextManager[None]:
        """Outside a call, lets each process change those of `tensors` that it holds. `check` must be equal on all."""

    def abort(self) -> None:
        """Call while handling a worker's error: it wakes the workers that wait for other processes."""

    def share_overflow(self, scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
        """Make every process skip the update if any has found an infinite gradient."""

    def gather(self, tensors: Sequence[Tensor], device: torch.device, rank: int | None) -> None:
        """Bring `tensors` to `device`, on `rank` or everywhere, and free their homes."""


class SingleProcess(Cluster):
    def __init__(self, options: Options) -> None:
        self.rank = None
        self._options = options

    def together(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    changing_state = at_rest = together

    def updating(self, tensors: Sequence[Tensor], check: object = None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def run_effects(self, run: Callable[[], object]) -> None:
        run()

    def costs(self, given: Costs | None, progress: Callable[[str], None]) -> Costs:
        return given or measure_machine(self._options.devices, progress, self._options.memory)

    def all_gather(self, value: Any) -> list[Any]:
        return [value]

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)]

    def one_strategy(self, search: Callable[[Callable[[], None]], Strategy]) -> Strategy:
        return search(lambda: None)

    def begin(self, placement: StatePlacement, bindings: Bindings, moves: Sequence[Move], seed: int) -> int:
        return seed

    def exchange(self, instruction: Instruction, *_: object, **__: object) -> Exchange:
        raise AssertionError(f"a single process was asked to {instruction.verb}")

    def _with_nobody_to_tell(self, *_: object, **__: object) -> None:
        pass

    agree_on_call = admit = claim = require_apart = adopt = barrier = abort = share_overflow = _with_nobody_to_tell

    def gather(self, tensors: Sequence[Tensor], device: torch.device, rank: int | None) -> None:
        if rank not in (None, 0) and not self._options.is_distributed:
            raise PlacementError(f"gather was given rank={rank}, and this step runs in one process. Leave it out.")
        state.follow_outside_optimizers(tensors)
        for tensor in tensors:
            if not tensor.is_meta:
                state.move(tensor, device)
            set_home(tensor, None)
