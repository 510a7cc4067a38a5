"""Runs one turn of a delayed update: a batch leaves and is committed, while the next one enters.

The next batch enters on a guess: that the commit, and the user's own loop, will change nothing that it reads but the
weights. Its turn checks that. After a wrong guess it starts again, from the delayed weights, so the result is the same.
"""

import contextlib
from collections.abc import Generator, Iterable
from typing import Any

from fxplace.codegen.rng import new_seed
from fxplace.core import torch_compat
from fxplace.core.checksums import Checksums
from fxplace.core.script import Bindings, Commit
from fxplace.errors import FxplaceError
from fxplace.runtime.call_state import CallState
from fxplace.runtime.delayed.carry import Carry, Flight
from fxplace.runtime.delayed.program import BatchInstruction, TurnProgram
from fxplace.runtime.delayed.versions import copies_of, redirecting
from fxplace.runtime.executable import Executable
from fxplace.runtime.executor import Executor
from fxplace.runtime.program import BoundInstruction


class _TwoBatches(Executor):
    """Hands each instruction to the executor of its batch, if the turn has that batch. It keeps the signals itself."""

    def __init__(self, devices: Iterable[str], leaving: Executor | None, entering: Executor | None) -> None:
        super().__init__(CallState({}, 0, {}), devices, None)
        self._batches = leaving, entering

    def execute(self, bound: BoundInstruction) -> None:
        if not isinstance(bound, BatchInstruction):
            super().execute(bound)
        elif executor := self._batches[bound.is_ahead]:
            executor.execute(bound)

    def abort(self) -> None:
        super().abort()
        for executor in filter(None, self._batches):
            executor.abort()


class TurnExecutable(Executable):
    _program_type = TurnProgram
    _carry: Carry

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        instructions = self._plan.simulation.instructions
        self._aside = len(self._script.segments)
        """The number of the program's segment that runs beside the commits."""
        self._has_entry = any(each.instance.is_ahead for each in instructions[0])
        self.overlaps = self._has_entry or bool(instructions[self._aside])
        """Whether the plan has any work for a batch to do ahead of its turn."""
        self._commits_alone |= bool(self._program.segments[self._aside]) and self._computes_on_host
        self._reads = [read for load in self._program.loads[0] for read in load.reads]

    def start_turn(self, carry: Carry, bindings: Bindings) -> None:
        """Take over the work that this batch has done ahead, if it still holds. The next batch may then be fetched."""
        ahead, carry.ahead = carry.ahead, None
        earlier = next((each.seed for each in (carry.current, ahead) if each and each.seed), 0)
        seed = self._begin(bindings, (earlier or new_seed() + 1) if self._is_seeded else 0)
        weights = self._script.weight_slots(bindings)
        arguments = [bindings.tensors[slot] for slot in self._script.argument_slots if slot not in weights]
        if carry.current:  # Another plan has begun this batch, and the next batch was fetched.
            if not all(each in carry.current.batch for each in arguments):
                raise FxplaceError(
                    "the iterator given to `step.stream` refills one container. Yield a new one for each batch."
                )
            carry.current = Flight(self, bindings, seed, carry.current.batch)
        elif ahead and self._still_holds(carry, ahead, bindings) and ahead.executor:
            carry.current, bindings.stored = ahead, ahead.bindings.stored
        else:
            carry.current = Flight(self, bindings, seed, copies_of(arguments))
        bindings.copies = carry.delayed_on([bindings.tensors[slot] for slot in weights]) | carry.current.batch

    def finish_turn(self, carry: Carry, bindings: Bindings, following: Bindings | None) -> Generator[bool, None, None]:
        """As `run`. `following` has the next batch, if this plan suits it."""
        assert carry.current is not None
        self._carry, executor = carry, carry.current.executor or self._executor(bindings, carry.current.seed)
        try:
            with contextlib.closing(executor), carry.until_turn_ends:
                carry.ahead = self._look_ahead(following)
                yield from self._follow_script(executor, bindings)
                carry.has_committed = True
        except BaseException as error:
            carry.ahead = None
            if not (carry.has_committed and isinstance(error, Exception)) or self._plan.options.is_distributed:
                raise
            # The next batch has failed. It will again in its own turn, unless it did so on a wrong guess.
        finally:
            del self._carry
            bindings.copies = {}

    def _still_holds(self, carry: Carry, ahead: Flight, bindings: Bindings) -> bool:
        inputs = self._inputs(bindings) if ahead.executable is self else {}
        changed = next((name for name, text in ahead.inputs.items() if inputs.get(name) != text), None)
        obstacle = changed and f"{changed} changes between batches"
        if ahead.executable is not self:
            obstacle = "each batch needs another plan than the one before"
        if any(theirs[0] for theirs in self._session.cluster.all_gather_ints([bool(obstacle)])):
            obstacle = obstacle or "state on another rank changes between batches"
        carry.note(obstacle)
        return obstacle is None

    def _inputs(self, bindings: Bindings) -> dict[str, str]:
        """What the first segment reads. State is known by its contents, since writing to `.data` leaves no mark."""
        weights, values = set(self._script.weight_slots(bindings)), dict[str, Any]()
        for read in self._reads:
            if read.kind == "number":
                number = self._script.numbers[read.index]
                values.setdefault(f"a number at {number.source}", []).append(number.value(bindings))
                continue
            slot, tensor = self._script.slots[read.index], bindings.tensors[read.index]
            name = f"`{slot.name}{'.grad' * (read.kind == 'grad')}`"
            value: Any = tensor.grad if read.kind == "grad" else tensor
            if read.kind == "grad" or (read.index not in weights and slot.kind != "argument"):
                values[name] = value
            elif read.index not in weights and not value.is_inference():
                values[name] = torch_compat.version_of(value)
            values[f"the tensor that is {name}"] = id(value)
        return Checksums(values).facts()

    def _look_ahead(self, bindings: Bindings | None) -> Flight | None:
        """It enters on the newest weights themselves. They are copied only when the update is about to change them."""
        if not self.overlaps:
            return None
        sizes = 0 if bindings is None else abs(hash(tuple(bindings.sizes))) | 1
        seed = new_seed() + 1 if bindings and self._is_seeded else 0
        table = self._session.cluster.all_gather_ints([sizes, seed])
        if bindings is None or any(theirs[0] != sizes for theirs in table):
            return None
        flight = Flight(self, bindings, table[0][1], {}, inputs=self._inputs(bindings))
        if self._carry.runs_ahead:
            batch = set(self._script.argument_slots).difference(self._script.weight_slots(bindings))
            flight.batch = bindings.copies = copies_of(bindings.tensors[slot] for slot in batch)
            flight.executor = self._executor(bindings, flight.seed)
            self._load(0, flight.executor, bindings)
        return flight

    def _run_segment(self, number: int, executor: Executor, bindings: Bindings) -> None:
        if number:
            return super()._run_segment(number, executor, bindings)
        carry = self._carry
        assert carry.current is not None
        if carry.current.executor is None:
            self._enter_alone(executor, bindings)
        if not (carry.ahead and carry.ahead.executor):
            self._run(0, _TwoBatches(self._program.devices, executor, None))
        elif not self._run_together(executor, carry.ahead.executor):
            carry.ahead = None
            executor.close()
            self._enter_alone(executor, bindings)
            self._run(0, _TwoBatches(self._program.devices, executor, None))
        return self._collect(0, executor, bindings)

    def _enter_alone(self, executor: Executor, bindings: Bindings) -> None:
        self._load(0, executor, bindings)
        if self._has_entry:
            self._run(0, _TwoBatches(self._program.devices, None, executor))
        self._run(self._aside, _TwoBatches(self._program.devices, None, executor))

    def _run_together(self, leaving: Executor, entering: Executor) -> bool:
        """False after an error, which may be the next batch's. Ranks cannot start again."""
        try:
            self._run(0, _TwoBatches(self._program.devices, leaving, entering))
        except Exception:
            if self._plan.options.is_distributed:
                raise
            return False
        return True

    def _commit(self, commit: Commit, bindings: Bindings) -> None:
        if commit is self._script.commits[0]:
            self._delay_weights(bindings)
        super()._commit(commit, bindings)

    def _delay_weights(self, bindings: Bindings) -> None:
        """From here on, this batch reads the newest state, and the next one a copy of the weights."""
        carry, tensors = self._carry, bindings.tensors
        assert carry.current is not None
        written = {tensors[slot] for commit in self._script.commits for slot in commit.data}
        bindings.copies = {tensor: copy for tensor, copy in carry.current.batch.items() if tensor not in written}
        carry.delayed = {}  # Before the next version is made.
        if not carry.is_last:
            weights = (tensors[slot] for slot in self._script.weight_slots(bindings))
            carry.delayed = copies_of(weights, self._session.pinned_pools.state)
        carry.before_commit()
        if carry.ahead and carry.ahead.executor:
            carry.ahead.executor.replace_values(redirecting(carry.delayed))
            if self._program.segments[self._aside]:
                middle = _TwoBatches(self._program.devices, None, carry.ahead.executor)
                carry.until_turn_ends.enter_context(self._running(self._aside, middle, frees_caller=True))
