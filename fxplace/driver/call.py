"""Runs the tapes of one call, and answers its questions about weights from plans that stop short of their commit."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fxplace.capture.recording.placeholders import running
from fxplace.capture.recording.tape import Question, Ref, Tape
from fxplace.core.machine import signals
from fxplace.core.script import Bindings
from fxplace.driver import same_tape
from fxplace.driver.diagnostics import note_source
from fxplace.driver.plan_cache import Entry
from fxplace.driver.runnable import Runnable
from fxplace.driver.selection import Selection, Wanted, given_by
from fxplace.errors import CaptureError, PlacementError
from fxplace.runtime.allocator_cap import restarting_without_cap
from fxplace.runtime.executable import Executable

Start = Callable[[Entry, Runnable, Bindings, Any], Generator[bool, None, None]]
"""Is also given the tape's draws. See `Executable.run`."""
_CAUTIOUS_MICROBATCHES = 8
"""Under a budget, for a forward that is planned before its backward is known, and whose draws that must share."""


class Planned(BaseException):
    """Ends a call of `step.plan` at its first commit."""

    def __init__(self, runnable: Runnable, bindings: Bindings) -> None:
        self.runnable, self.bindings = runnable, bindings


@dataclass
class _Run:
    """A plan that has begun, and has not committed."""

    entry: Entry
    runnable: Runnable
    bindings: Bindings
    tensors: list[Tensor]
    """Those of the tape, or those that it is expected to have."""
    seed: int
    steps: Generator[bool, None, None]
    is_at_commit: bool = False


class Call:
    def __init__(self, selection: Selection, arguments: Mapping[str, Tensor], start: Start | None) -> None:
        """`arguments` has their tensors, by the way to each. Without `start` it only plans."""
        self._selection, self._tensors, self._start = selection, arguments, start
        options, self._batch, self._cluster = selection.options, selection.batch, selection.session.cluster
        self.arguments = {
            id(each): (path.partition(".")[0].partition("[")[0], path) for path, each in arguments.items()
        }
        self.is_planning = start is None
        self.is_alone = not (options.is_distributed or options.staleness)
        self.is_on_ranks, self.may_flush = options.is_distributed, not options.staleness
        self.has_budget = bool(options.memory)
        self.has_rows = self._batch is None or self._batch.has_rows
        self.batch = self._batch.first if self._batch else None
        self._is_shared = selection.session.rank is not None and not selection.may_be_alone
        self._run: _Run | None = None
        self._microbatches: int | None = None
        """Of the first plan that has given Python a value which depends on random draws."""
        self._has_guessed_wrong = False
        self._effects: list[Callable[[], object]] | None = None
        self._deliver: Callable[[], None] = lambda: None

    def close(self) -> None:
        if self._run is not None:
            run, self._run = self._run, None
            run.steps.close()

    def predicted(self, tape: Tape, question: Question) -> Tensor | None:
        is_on_course = self._run is not None and self._is_on_course(tape)
        run = self._run if self._run and is_on_course and question in self._run.entry.captured.answers else None
        self._has_guessed_wrong |= bool(self._run and not is_on_course and len(self._run.entry.paths) > len(tape.ops))
        found = None if run or self._has_guessed_wrong else self._foresee(tape, question)
        choice = 1 if run else 2 + found[0].paths[-1].digest if found else 0
        if (self._is_shared and not same_tape.all_foresee(self._cluster, tape, choice)) or not choice:
            return None
        with running(tape):
            if found:
                self._begin(tape, *found, is_commit=found[0].has_committed)
            return self._advance(tape, question)

    def _foresee(self, tape: Tape, question: Question) -> tuple[Entry, Bindings, list[Tensor]] | None:
        for entry in self._selection.cache.entries:
            guards = entry.captured.guards
            if (
                question in entry.captured.answers
                and entry.begins_with(tape)
                and guards.numbers.first_difference(tape) is None
            ):
                given = entry.forecast.given(tape, entry.refs, self._tensors, guards.layouts)
                if given and isinstance(bindings := self._selection.bind(entry, given), Bindings):
                    return entry, bindings, given.tensors
        return None

    def _is_on_course(self, tape: Tape) -> bool:
        """Whether the tape so far is what the running plan has taken it to be."""
        assert self._run is not None
        entry, numbers, guards = self._run.entry, self._run.bindings.numbers, self._run.entry.captured.guards
        if not entry.begins_with(tape) or guards.numbers.first_difference(tape) is not None:
            return False
        pairs = zip(map(tape.inputs.get, entry.refs), self._run.tensors, strict=True)
        return (
            all(known is None or known.tensor is tensor for known, tensor in pairs)
            and all(numbers[index] == tape.numbers[index] for index in guards.numbers.free if index < len(tape.numbers))
            and (not entry.is_random or tape.draws.peek() == self._run.seed)
        )

    def answered(self, tape: Tape, question: Question) -> dict[Ref, Tensor] | None:
        # The step is likely to ask for its other scalars next, or to return them.
        scalars = sorted(each._ref for each in tape.alive() if not tape.layouts[each._ref].shape)
        others = [Question(question.position, ref) for ref in scalars]
        questions = list(dict.fromkeys([*questions_for_plans(tape), question, *others]))
        with running(tape):
            entry, bindings = self._selection.entry_for(
                tape, Wanted(dict.fromkeys(scalars), questions, is_commit=False)
            )
            self._begin(tape, entry, bindings, given_by(tape, entry.refs).tensors, is_commit=False)
            self._advance(tape, None)
            entry.forecast.note(tape, entry.refs, entry.captured.guards.numbers.free)
            values = {each.ref: self._advance(tape, each) for each in (question, *others)}
        return None if values[question.ref] is None else {ref: each for ref, each in values.items() if each is not None}

    def gradient(self, tape: Tape, leaf: Ref, changed: int) -> tuple[Tensor, int] | None:
        run = self._run
        count = len(run.entry.paths) if run else 0
        if run is None or not changed < count <= len(tape.ops) or tape.ops[count - 1].path is not run.entry.paths[-1]:
            return None
        commit, slot = (
            run.entry.captured.script.commits[0],
            run.entry.refs.index(leaf) if leaf in run.entry.refs else -1,
        )
        if not run.is_at_commit or (key := commit.grads.get(slot, commit.grad_data.get(slot))) is None:
            return None
        found = [run.bindings.stored.get(key)]
        found = self.all_gather(None if found[0] is None else found[0].cpu()) if self._is_shared else found
        return next((each, count) for each in found if each is not None)

    def commit(self, tape: Tape, outputs: Mapping[Ref, Any], is_last: bool) -> dict[Ref, Tensor]:
        if not (self.may_flush or is_last):
            raise CaptureError(
                f"{tape.flushed_at}: the step needs state as an optimizer has left it, or a tensor's memory, so it "
                "cannot be streamed. Do that outside the step, or use `staleness=0`."
            )
        wanted = Wanted(_with_forerunners(tape, outputs), questions_for_plans(tape), is_commit=True)
        entry, bindings = self._selection.entry_for(tape, wanted)
        if self.is_planning:
            raise Planned(self._selection.runnable_for(entry, bindings), bindings)
        is_running = bool(self._run and self._run.entry is entry and self._is_on_course(tape))
        if self._is_shared and self._run:
            is_running &= same_tape.all_foresee(self._cluster, tape, is_running)
        if not is_running:
            self._begin(tape, entry, bindings, given_by(tape, entry.refs).tensors, is_commit=True)
        with self._finishing(tape) as run:
            values = {ref: self._stored(run, entry.captured.outputs[ref], is_whole=not is_last) for ref in outputs}
        self._effects = tape.effects if tape.has_effects_anywhere else None
        entry.has_committed, executable = True, run.runnable.executable
        if entry.captured.answers or self._selection.options.staleness:
            entry.forecast.note(tape, entry.refs, entry.captured.guards.numbers.free)
        assert executable is not None
        rebound = {entry.captured.outputs[ref]: outputs[ref] for ref, old in wanted.outputs.items() if old is not None}
        self._deliver = lambda: executable.adopt_rebound(rebound, run.bindings) if rebound else None
        return values

    def delivered(self) -> None:
        deliver, self._deliver = self._deliver, lambda: None
        deliver()
        effects, self._effects = self._effects, None
        if effects is not None:
            self._cluster.run_effects(lambda: [each() for each in effects])

    @contextlib.contextmanager
    def _finishing(self, tape: Tape) -> Iterator[_Run]:
        try:
            self._advance(tape, None)
            assert self._run is not None
            self._run.bindings.invocations, self._run.bindings.dropped = tape.updates, list(tape.dropped.values())
            with tape.draws.as_recorded(is_commit=True), signals.released():
                next(self._run.steps, None)
            yield self._run
        finally:
            self._microbatches = None
            self.close()

    def _begin(self, tape: Tape, entry: Entry, bindings: Bindings, tensors: list[Tensor], is_commit: bool) -> None:
        """The masks of dropout depend on the count of micro-batches, so all plans of one tape have the same."""
        self.close()
        selection, count = self._selection, self._microbatches
        if count is None and not (is_commit or entry.captured.is_training):
            count = selection.cache.training_microbatches() or (_CAUTIOUS_MICROBATCHES if self.has_budget else None)
        runnable = selection.runnable_for(
            entry, bindings, count if entry.is_random and not selection.options.microbatches else None
        )
        assert self._start is not None
        seed = tape.draws.peek() if entry.is_random else 0
        steps = restarting_without_cap(functools.partial(self._start, entry, runnable, bindings, tape.draws))
        self._run = _Run(entry, runnable, bindings, tensors, seed, steps)

    def _advance(self, tape: Tape, question: Question | None) -> Tensor | None:
        """Runs until the question is answered, and at most to the first commit."""
        run = self._run
        assert run is not None
        key = None if question is None else run.entry.captured.answers[question]
        with tape.draws.as_recorded(), signals.released():
            while key not in run.bindings.stored and not run.is_at_commit:
                try:
                    run.is_at_commit = next(run.steps)
                except BaseException as error:
                    self.close()
                    note_source(error, run.runnable.plan.graph)
                    raise
        if key is None or key not in run.bindings.stored:
            return None
        if run.entry.is_random:
            self._microbatches = (run.runnable.original or run.runnable).plan.strategy.microbatches
        return self._stored(run, key, is_whole=True)

    def _stored(self, run: _Run, key: int, is_whole: bool) -> Tensor:
        """With `batch="per_rank"` a result has this rank's rows, and what the step goes on with must have all."""
        executable: Executable = run.runnable.executable  # type: ignore[assignment]
        value = run.bindings.stored[key]
        return executable.with_all_rows(key, value) if is_whole and self._batch else value

    def holds_loss(self, tape: Tape) -> bool:
        """After a question, it is taken for that of a batch which the step skips."""
        options, line = self._selection.options, self._selection.definition
        if options.staleness and not tape.has_asked:
            raise CaptureError(
                f"{line}: the step returns a loss to differentiate, so it cannot be streamed. Call `backward()` and "
                "the optimizer inside it, or use `staleness=0`."
            )
        has_caller = not options.is_distributed or self._selection.session.has_trainer
        if not (has_caller or options.staleness or tape.questions):
            raise CaptureError(
                f"{line}: the step returns a loss for its caller to differentiate, which across ranks needs one of the "
                "adapters in `fxplace.trainers`. Otherwise compile the whole step, with `backward()` and "
                "`optimizer.step()` inside it."
            )
        return has_caller and not options.staleness

    def rows(self, tensor: Tensor, is_local: bool) -> Tensor:
        value = self._batch.value_of(tensor, is_local or not self._is_shared) if self._batch else tensor
        if value.is_meta and not self.is_planning:
            raise PlacementError(
                "the step asks for a value that depends on a tensor on `meta`, so it can be planned but not run."
            )
        return value

    def is_ragged(self, tensor: Tensor) -> bool:
        return self._batch is not None and self._batch.differs(tensor)

    def all_gather(self, value: Any) -> list[Any]:
        return self._cluster.all_gather(value) if self._is_shared else [value]


def questions_for_plans(tape: Tape) -> list[Question]:
    """A plan cannot start before Python has made its last input, as it does from an answer."""
    last = max((tape.inputs[ref].position for ref in tape.made), default=-1)
    return [each for each in tape.questions if each.position > last]


def _with_forerunners(tape: Tape, outputs: Mapping[Ref, Any]) -> dict[Ref, Ref | None]:
    found: dict[Ref, Ref | None] = dict.fromkeys(outputs)
    refs = {id(placeholder): ref for ref, placeholder in outputs.items() if placeholder is not None}
    for ref, old in tape.inputs.items() if refs else ():
        variable = None if old.layout.requires_grad else tape.ops[old.position].path.variable
        if (
            variable
            and variable.owner is not None
            and (new := refs.get(id(getattr(variable.owner, variable.key, None)))) is not None
        ):
            found[new] = ref
    return found
