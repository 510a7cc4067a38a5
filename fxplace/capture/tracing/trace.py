"""Captures a tape: one trace of its calls, made functional, with its guards and script."""

import contextlib
import gc
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx, nn
from torch.nn.attention import sdpa_kernel

from fxplace.capture.calls.forms import Mark
from fxplace.capture.graph import naming, phases
from fxplace.capture.graph.functionalize import JointGraph
from fxplace.capture.graph.returned_loss import ReturnedLoss
from fxplace.capture.graph.segments import assign_segments
from fxplace.capture.graph.split_at_commits import assume_copies_stay_copies
from fxplace.capture.recording.tape import Question, Ref
from fxplace.capture.tracing.dispatch_mode import DispatchMode
from fxplace.capture.tracing.fake_inputs import FakeInputs
from fxplace.capture.tracing.guards import Guards, grad_facts, old_grad
from fxplace.capture.tracing.numbers import Numbers, counts_from_tensors
from fxplace.capture.tracing.replay import TapeReplay
from fxplace.capture.tracing.request import Request
from fxplace.capture.tracing.trace_errors import for_the_user
from fxplace.capture.tracing.trace_log import TraceLog
from fxplace.capture.tracing.varying_sizes import VaryingSizes
from fxplace.core import ir, kernel_flags, torch_compat
from fxplace.core.machine.trace_target import TraceTarget
from fxplace.core.script import Bindings, Script, Slot
from fxplace.errors import CaptureError


@dataclass
class Capture:
    graph: fx.Graph
    constants: dict[str, Any]
    script: Script
    guards: Guards
    module_names: dict[str, tuple[str, ...]]
    """For the name that nodes carry, every name that the module answers to."""
    fake_mode: torch_compat.FakeTensorMode
    is_training: bool
    modules: list[nn.Module]
    lines: list[str]
    """For each slot, where the step first uses it."""
    used: set[int]
    """The slots that the graph reads or writes."""
    outputs: dict[Ref, int]
    answers: dict[Question, int]
    """The key under which each is stored."""
    obstacle: str | None = None
    """Why its sizes cannot vary, if they should."""
    key: str | None = None
    """Under which it is kept on disk."""


def capture(request: Request) -> tuple[Capture, Bindings]:
    """Also returns the values of this call."""
    with torch_compat.ONE_TRACE_AT_A_TIME:
        outcome = _capture(request)
        gc.collect(0)  # The trace's cycles hold this call's tensors, which no later plan allows for.
        return outcome


def _capture(request: Request) -> tuple[Capture, Bindings]:
    trace = _Trace(request)
    try:
        return trace.run() or _capture(request)
    except Exception as error:
        if not trace.sizes.variables:
            raise
        if 0 in trace.sizes.values and request.shapes:
            request.shapes.special_at_zero |= trace.sizes.places_of_zeros()
            return _capture(request)
        has_ints = any(each.slot is None for each in trace.sizes.variables)
        captured, bindings = _capture(
            replace(request, takes_ints_as_sizes=False, shapes=request.shapes if has_ints else None)
        )
        captured.obstacle = captured.obstacle or (None if 1 in trace.sizes.values else str(error))
        return captured, bindings


class _Trace:
    def __init__(self, request: Request) -> None:
        self._request, self._tape = request, request.tape
        history = request.shapes if request.shapes and request.shapes.has_changed else None
        self.sizes = VaryingSizes(history)
        self._fake_mode = self.sizes.fake_mode
        self._slots = {ref: slot for slot, ref in enumerate(request.refs)}
        self._flags = kernel_flags.present()
        self._outputs: dict[Ref, int] = {}
        self._loss: ReturnedLoss | None = None

    def run(self) -> tuple[Capture, Bindings] | None:
        """None if it has found that a size of 1 must be traced as such."""
        first, *others = (each for each in self._request.recordings if each.has_same_path)
        is_symbolic = (
            self.sizes.may_vary
            or counts_from_tensors(self._tape)
            or any(each.numbers != first.numbers for each in others)
        )
        self._fake_mode.cache_enabled = not is_symbolic  # With symbols an entry is dear, and `Repeats` has it too.
        with torch_compat.tracing_symbolic_sizes() if is_symbolic else contextlib.nullcontext():
            return self._run()

    def _run(self) -> tuple[Capture, Bindings] | None:
        request = self._request
        with _tracing_modes(), _kernels_of(request.target), self._fake_mode:
            raw = torch_compat.make_fx(lambda: self._trace_tape())()
        log, (names, helpers, *_) = self._log, request.names
        slots = naming.describe_slots(log.fakes.all, request.names)
        log.arguments = {index for index, slot in enumerate(slots) if slot.kind == "argument"}
        assume_copies_stay_copies(raw.graph)
        if not self.sizes.seal():
            if not self.sizes.has_new_special_ones:
                raise CaptureError(
                    f"{request.definition}: the trace does not hold for the sizes that it was made with."
                )
            return None
        # What is asked about sizes from here on only lays out results, which the runtime does not rely on.
        with self.sizes.environment.suppress_guards():
            joint = JointGraph(raw, log, self._fake_mode)
        if self.sizes.variables and ir.reads_storage(joint.graph):
            raise CaptureError(f"{request.definition}: `as_strided` depends on strides, which cannot vary.")
        phases.number_draws(joint.graph)
        ir.remove_unused(joint.graph)
        if not self.sizes.allow_zeros(joint.graph):
            raise CaptureError(f"{request.definition}: an op that it runs treats an empty tensor apart.")
        phases.label_nodes(joint.graph, slots, {module: known[0] for module, known in names.items()}, helpers)
        phases.keep_flags(joint.graph, self._flags)
        self._refuse_sparse_reads(joint.graph)
        script = self._script(joint.graph, slots)
        is_training = bool(script.calls) or self._ops.has_run_backward
        self._check_autograd_ends_here(joint.graph, is_training and not self._loss)
        for node in joint.graph.nodes:
            node.meta.pop("tag", None)
            node.meta.pop("commit", None)
        used = {
            slot
            for node in joint.graph.nodes
            if node.target is not ir.store and (slot := ir.slot_index(node)) is not None
        }
        used |= {slot for commit in script.commits for slot in (*commit.data, *commit.grads)}
        captured = Capture(
            joint.graph,
            joint.constants,
            script,
            self._guards(slots),
            {known[0]: tuple(known) for known in names.values()},
            self._fake_mode,
            is_training,
            list(names),
            list(map(self._tape.line_of, request.refs)),
            used.union(script.loss.grads if script.loss else ()),
            self._outputs,
            self._replay.answers,
        )
        return captured, Bindings(list(request.given.tensors), request.given.numbers, tuple(self.sizes.values))

    def _trace_tape(self) -> None:
        request, tape = self._request, self._tape
        fakes = FakeInputs(torch_compat.current_tracer(), self._fake_mode, request.target.device, self.sizes)
        log = self._log = TraceLog(fakes, request.definition)
        self._with_grads = {
            slot: old_grad(request.given.tensors[slot], request.given.dropped) for slot in self._slots_with_used_grads()
        }
        for slot, ref in enumerate(request.refs):
            found = tape.inputs[ref]._replace(tensor=request.given.tensors[slot])
            variable = tape.variable_of(ref)
            if (grad := self._with_grads.get(slot)) is not None and grad.layout is not torch.strided:
                grad = torch.empty_strided(found.layout.shape, found.layout.strides, dtype=grad.dtype, device="meta")
            fakes.add(found, variable, grad)
        for op in tape.ops:
            for ref in op.operands if op.mark is Mark.UPDATE else ():
                fakes.all[self._slots[ref]].is_optimized = True
        self._ops = DispatchMode(log)
        replay = self._replay = TapeReplay(tape, log, self._ops, self._slots, self._under_flags)
        replay.numbers = Numbers(tape, request.recordings, log, replay.shapes, request.takes_ints_as_sizes)
        replay.hold = lambda loss, backward: setattr(self, "_loss", ReturnedLoss(log, loss, backward))
        try:
            with torch_compat.without_function_modes(), self._ops:
                replay.run(request.questions)
                log.line = request.definition
                for ref, forerunner in request.outputs.items():
                    self._outputs[ref] = log.store(
                        replay.value(ref), None if forerunner is None else self._slots[forerunner]
                    )
                log.commit(None)
        except Exception as error:
            raise for_the_user(error, log.line)  # noqa: B904

    def _slots_with_used_grads(self) -> set[int]:
        tape, marks = self._tape, (Mark.GET_GRAD, Mark.SET_GRAD, Mark.UPDATE)
        refs = {ref for op in tape.ops if op.mark in marks for ref in op.operands} | tape.accumulated
        return {self._slots[ref] for ref in refs & self._slots.keys()}

    @contextlib.contextmanager
    def _under_flags(self, flags: kernel_flags.Flags | None) -> Iterator[None]:
        """They choose the kernel of attention or of a convolution already in the trace."""
        with contextlib.ExitStack() as stack:
            if flags is not None and flags != self._flags:
                stack.enter_context(kernel_flags.applied(flags))
                stack.enter_context(_kernels_of(self._request.target))
            yield

    def _script(self, graph: fx.Graph, slots: list[Slot]) -> Script:
        log, outputs, tape = self._log, self._request.outputs, self._tape
        script = Script(slots, assign_segments(graph, log.pieces[:-1]), log.numbers, self.sizes.variables)
        script.rebound = {self._outputs[ref]: self._slots[old] for ref, old in outputs.items() if old is not None}
        script.results = frozenset(self._outputs.values()) - script.rebound.keys()
        if self._loss and tape.loss is not None:
            others = {key for ref, key in self._outputs.items() if not tape.layouts[ref].is_leaf and ref != tape.loss}
            is_opaque = self._ops.has_python_in_backward
            script.loss = self._loss.describe(graph, self._outputs[tape.loss], frozenset(others), is_opaque)
        return script

    def _refuse_sparse_reads(self, graph: fx.Graph) -> None:
        """The trace has had a dense stand-in for such a gradient."""
        for node in graph.find_nodes(op="placeholder"):
            read, users = node.meta["read"], [each for each in node.users if each.target is not ir.update]
            grad = self._with_grads.get(read.index) if read.kind == "grad" else None
            if users and grad is not None and grad.layout is not torch.strided:
                raise CaptureError(
                    f"{users[0].meta['source']}: the step computes with the sparse gradient of "
                    f"`{self._log.fakes.all[read.index].variable.name}`. Leave that to the optimizer."
                )

    def _check_autograd_ends_here(self, graph: fx.Graph, accumulates: bool) -> None:
        read = {ir.slot_index(node) for node in graph.find_nodes(op="placeholder")}
        for slot, (ref, fake_input) in enumerate(zip(self._request.refs, self._log.fakes.all, strict=True)):
            real, name, line = fake_input.real, fake_input.variable.name, self._tape.line_of(ref)
            if not real.is_leaf and (slot in read or ref in self._tape.spent):
                raise CaptureError(
                    f"{line}: `{name}` has a grad_fn, and autograd ends at the step. Pass it detached, or compute it "
                    "inside the step."
                )
            if accumulates and real.is_leaf and real.requires_grad and torch_compat.has_accumulator_hooks(real):
                raise CaptureError(
                    f"{line}: the gradient accumulator of `{name}` has a hook, as an optimizer in backward sets, "
                    "which the graph would not run. Remove it, and call `optimizer.step()` after backward."
                )

    def _guards(self, slots: list[Slot]) -> Guards:
        given, forms = self._request.given, self.sizes.guards.forms
        return Guards(
            self.sizes.guards,
            self._replay.numbers.guards,
            [each.variable.name for each in self._log.fakes.all],
            given.layouts,
            {index: given.tensors[index].device for index, slot in enumerate(slots) if not slot.has_home},
            {slot: grad_facts(grad, slot in forms) for slot, grad in self._with_grads.items()},
        )


@contextlib.contextmanager
def _tracing_modes() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # The commit looks for NaN instead.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch_compat.replaying_views())
        stack.enter_context(torch_compat.keeping_node_annotations())
        stack.enter_context(torch_compat.without_generated_code())
        stack.enter_context(torch_compat.allow_nested_compile())
        stack.enter_context(torch_compat.quiet_fake_kernels())
        stack.callback(torch.clear_autocast_cache)
        yield


@contextlib.contextmanager
def _kernels_of(target: TraceTarget) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if target.attention is not None:
            stack.enter_context(sdpa_kernel(list(target.attention)))
        if target.is_portable:
            stack.enter_context(torch_compat.switched(torch.backends.cudnn, is_on=False))
        yield
