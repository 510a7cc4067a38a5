"""Finds the plan for a tape, and compiles one where none fits."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fxplace.capture.graph.naming import names_for
from fxplace.capture.recording.knowledge import Knowledge
from fxplace.capture.recording.tape import Question, Ref, Tape
from fxplace.capture.tracing.aliasing import refuse_shared_memory
from fxplace.capture.tracing.guards import Change, Given
from fxplace.capture.tracing.recordings import Recording
from fxplace.capture.tracing.request import Request
from fxplace.config.options import Options
from fxplace.core.machine import signals
from fxplace.core.script import Bindings
from fxplace.driver import same_tape
from fxplace.driver.compile import Compilation
from fxplace.driver.forecast import Forecast
from fxplace.driver.joined_batch import JoinedBatch
from fxplace.driver.plan_cache import Entry, PlanCache
from fxplace.driver.runnable import Runnable
from fxplace.errors import MissingKernelError
from fxplace.planning.memory.footprint import footprints
from fxplace.report.progress import showing_progress
from fxplace.runtime.session import Session
from fxplace.runtime.state import can_settle

_dump_numbers = itertools.count()


class Wanted(NamedTuple):
    """Of a plan, besides its commits."""

    outputs: Mapping[Ref, Ref | None]
    """For a new buffer, the input whose place it has taken."""
    questions: Sequence[Question]
    is_commit: bool


class Selection(NamedTuple):
    """For one call."""

    name: str
    definition: str
    options: Options
    session: Session
    cache: PlanCache
    knowledge: Knowledge
    batch: JoinedBatch | None
    order: Mapping[int, int]
    """By a tensor's `id`, its place among the arguments' tensors."""
    may_be_alone: bool
    """Whether the other ranks may be doing something else, and so cannot be asked."""

    def entry_for(self, tape: Tape, wanted: Wanted) -> tuple[Entry, Bindings]:
        misses: dict[Entry, Change] = {}
        found = self._find(tape, wanted, misses)
        is_shared = self.session.rank is not None and not self.may_be_alone
        if is_shared and not same_tape.all_have_plans(self.session.cluster, tape, wanted[:2], found is not None):
            found = None
        if found is None:
            return self._capture(tape, wanted, misses, is_shared)
        self.cache.note_use(found[0])
        return found

    def _find(self, tape: Tape, wanted: Wanted, misses: dict[Entry, Change]) -> tuple[Entry, Bindings] | None:
        for entry in self.cache.with_path(tape):
            rebound = {entry.refs[slot] for slot in entry.captured.script.rebound.values()}
            if not entry.delivers(tape, wanted.outputs.keys(), wanted.questions) or rebound != set(
                wanted.outputs.values()
            ) - {None}:
                outcome: Bindings | Change = Change("the step keeps, returns or asks for other values", is_minor=True)
            elif (index := entry.captured.guards.numbers.first_difference(tape)) is not None:
                line = next(op for op in tape.ops if op.numbers_end > index).path.site.line
                outcome = Change(f"a number at {line} has changed", line, is_minor=True)
            else:
                outcome = self.bind(entry, given_by(tape, entry.refs))
            if isinstance(outcome, Bindings):
                return entry, outcome
            misses[entry] = outcome._replace(source=outcome.source or self.definition)
        return None

    def bind(self, entry: Entry, given: Given, batch: JoinedBatch | None = None) -> Bindings | Change:
        batch = batch or self.batch
        bindings = entry.captured.guards.bind(batch.largest(given) if batch else given)
        if isinstance(bindings, Bindings):
            if batch and not batch.bind(entry.captured, bindings):
                return Change("the ranks' batches have other sizes", is_minor=True)
            if entry.minds_aliases:
                refuse_shared_memory(entry.captured, bindings)
        return bindings

    def _capture(
        self, tape: Tape, wanted: Wanted, misses: Mapping[Entry, Change], is_shared: bool
    ) -> tuple[Entry, Bindings]:
        cache, own = self.cache, Recording.of(tape)
        refs = sorted(tape.inputs, key=lambda ref: self.order.get(id(tape.inputs[ref].tensor), len(self.order)))
        given = self.batch.largest(given_by(tape, refs)) if self.batch else given_by(tape, refs)
        if wanted.is_commit:
            cache.note_miss(tape, misses, self.knowledge.calls)
        for ref, layout in zip(refs, given.layouts, strict=True):
            if ref in own.shapes:
                argument = tape.inputs[ref].argument
                cache.shapes.note_change(tape.variable_of(ref).name, argument and argument[0], tuple(layout.shape))
        cache.shapes.on_ranks = self.batch.shapes_on_ranks() if self.batch else {}
        new = same_tape.recordings(self.session.cluster, own) if is_shared and self.batch else [own]
        recordings = cache.recordings.add(tape, new)
        precedent = cache.precedent(tape, misses, given.layouts)
        names = names_for(tape, refs, self.knowledge.names.modules, self.options.models)
        *faster, last = (
            Request(tape, refs, given, *wanted[:2], recordings, target, names, self.definition, cache.shapes)
            for target in self.session.trace_targets()
        )
        with self._compiling(None) as compilation:
            for request in faster:
                with contextlib.suppress(MissingKernelError):
                    captured, bindings, runnable = compilation.compile(request, precedent)
                    break
            else:
                captured, bindings, runnable = compilation.compile(last, precedent)
        self._dump(runnable)
        cache.add(entry := Entry(captured, [op.path for op in tape.ops], refs, Forecast(), [runnable]))
        return entry, bindings

    def runnable_for(self, entry: Entry, bindings: Bindings, microbatches: int | None = None) -> Runnable:
        """`microbatches` is for a plan that must draw as another has."""
        return entry.runnable_for(bindings, microbatches) or self._plan_again(entry, bindings, microbatches)

    def _plan_again(self, entry: Entry, bindings: Bindings, microbatches: int | None) -> Runnable:
        """For sizes or homes that no plan of the capture is known to suit. The placed graphs are tried first."""
        usable = [each for each in entry.runnables if can_settle(each.plan, bindings)]
        originals = (each for each in usable if each.original is None and each.suits(microbatches))
        runnable = next(filter(None, (self.resized(each, bindings) for each in originals)), None)
        if runnable is None:
            with self._compiling(microbatches) as compilation:
                runnable = compilation.plan(entry.captured, bindings)
            runnable.given_count = microbatches
            self._dump(runnable)
            if not runnable.holds(entry.captured.script.by_symbol(bindings.largest_sizes)):
                usable.append(runnable)  # It was made for a larger batch.
                runnable = self.resized(runnable, bindings)
                assert runnable is not None
        entry.runnables = usable
        entry.add(runnable)
        return runnable

    def resized(self, runnable: Runnable, bindings: Bindings) -> Runnable | None:
        script = runnable.plan.script
        sizes = script.by_symbol(bindings.largest_sizes)
        with signals.held():
            return runnable.resized(sizes, footprints(script, bindings, self.options, sizes))

    @contextlib.contextmanager
    def _compiling(self, microbatches: int | None) -> Iterator[Compilation]:
        count, shards = self.options.microbatches or microbatches, self.options.shards
        count = count and count + -count % shards
        with signals.held(), showing_progress(f"compiling {self.name}") as show:
            yield Compilation(self.session, self.options, count, _delivering(show), self.batch, self.may_be_alone)

    def _dump(self, runnable: Runnable) -> None:
        if folder := os.environ.get("FXPLACE_DUMP"):
            rank = "" if self.session.rank is None else f"-rank{self.session.rank}"
            runnable.public.dump(Path(folder) / f"plan-{next(_dump_numbers)}{rank}")


def given_by(tape: Tape, refs: Sequence[Ref]) -> Given:
    inputs = [tape.inputs[ref] for ref in refs]
    return Given([each.tensor for each in inputs], [each.layout for each in inputs], tape.numbers, tape.dropped)


def _delivering(show: Callable[[str], None]) -> Callable[[str], Any]:
    return lambda stage: (signals.deliver(), show(stage))  # type: ignore[func-returns-value]
