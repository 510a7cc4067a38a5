"""Captures a step: one trace of the unmodified function, made functional, with its guards and script."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import CodeType
from typing import Any

import torch
from torch import fx, nn
from torch.nn.attention import sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxplace.capture.effects.cached_functions import CachedFunctions
from fxplace.capture.effects.draws import Draws
from fxplace.capture.effects.first_use import FirstUse
from fxplace.capture.effects.replay import Effects
from fxplace.capture.graph import naming, phases
from fxplace.capture.graph.functionalize import JointGraph
from fxplace.capture.graph.returned_loss import ReturnedLoss
from fxplace.capture.graph.segments import assign_segments
from fxplace.capture.graph.split_at_commits import assume_copies_stay_copies
from fxplace.capture.guards import Guards, Inventory, ambient_settings, grad_facts, tensor_facts
from fxplace.capture.patch_table import PatchTable
from fxplace.capture.python.authorship import call_step
from fxplace.capture.python.bytecode import first_mention
from fxplace.capture.python.discovery import Discovery
from fxplace.capture.python.listener import Listener
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.python.writes import Committer
from fxplace.capture.recorder import Recorder, TraceStopped
from fxplace.capture.stand_ins import builtin_calls
from fxplace.capture.stand_ins.optimizer_proxies import OptimizerProxies
from fxplace.capture.stand_ins.unread import ReadHistory, TraceRestarted, UnreadValues
from fxplace.capture.tensors.data_sizes import DataSizes
from fxplace.capture.tensors.dispatch_mode import DispatchMode
from fxplace.capture.tensors.fake_inputs import FakeInputs
from fxplace.capture.tensors.function_mode import FunctionMode
from fxplace.capture.tensors.varying_sizes import ShapeHistory, SizeEnvironment, VaryingSizes
from fxplace.capture.trace_errors import for_the_user
from fxplace.config import effect, pinning
from fxplace.config.devices import Devices, device_of
from fxplace.core import ir, torch_compat
from fxplace.core.loss import loss_in
from fxplace.core.machine import gc_pause
from fxplace.core.machine.trace_target import TraceTarget
from fxplace.core.readings import Readings
from fxplace.core.script import Bindings, Constant, Expression, Script, Slot, stored_keys
from fxplace.errors import CaptureError


@dataclass(frozen=True)
class Request:
    function: Callable[..., Any]
    arguments: inspect.BoundArguments
    devices: Devices
    target: TraceTarget
    models: Mapping[str, nn.Module] = field(default_factory=dict)
    changing: Collection[str] = ()
    """The numbers to take as inputs instead of baking them in."""
    known: Sequence[Any] = ()
    """The outcomes of the first conditions."""
    sampled: Mapping[Any, Any] = field(default_factory=dict)
    may_guess: bool = True
    shapes: ShapeHistory | None = None
    """Decides which sizes are symbols. None fixes them all."""
    reads: ReadHistory = field(default_factory=ReadHistory)
    """Decides which values are taken to be unread."""
    readings: Readings = field(default_factory=Readings)
    may_fill_caches: bool = True
    keeps_counts_open: bool = True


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
    names: list[str]
    shapes: list[torch.Size]
    """For each slot, the variable that led to it, and its shape in the traced call."""
    line_of: Callable[[str], str]
    """Where the step first names a value."""
    written: set[str]
    """The names of the Python variables that it sets."""


def capture(request: Request) -> tuple[Capture, Bindings]:
    """Trace the step, leaving the user's state as it was. Also returns the values of this call."""
    # A collection would run finalizers and callbacks, whose effects would count as the step's.
    with torch_compat.ONE_TRACE_AT_A_TIME, gc_pause.paused():
        trace = _Trace(request)
        try:
            return trace.run() or capture(request)
        except TraceRestarted:
            for call in (*trace.first_uses, *trace.missed_in_caches):
                call()
            return capture(replace(request, may_fill_caches=False) if trace.missed_in_caches else request)
        except Exception as error:
            if trace.unread.hidden:  # Code in C takes a tripwire for a value of the wrong type.
                plain = capture(replace(request, reads=replace(request.reads, hides_nothing=True)))
                request.reads.hides_nothing = True
                return plain
            if trace.data_sizes and trace.data_sizes.has_open_counts:
                return capture(replace(request, keeps_counts_open=False))
            if trace.sizes.variables:
                assert request.shapes is not None
                fixed = capture(replace(request, shapes=None))
                if 1 not in trace.sizes.values:
                    request.shapes.obstacle = str(error)
                return fixed
            if request.changing:  # Some code may accept nothing but a real number.
                return capture(replace(request, changing=()))
            if trace.has_doubtful_guess:  # The error may lie on a path that this call does not take.
                return capture(replace(request, may_guess=False))
            raise


class _Trace:
    def __init__(self, request: Request) -> None:
        self.has_doubtful_guess = False
        self.missed_in_caches: list[Callable[[], Any]] = []
        self.first_uses: list[Callable[[], Any]] = []
        self.data_sizes: DataSizes | None = None
        self._request = request
        self._is_distributed = any(device_of(each).rank is not None for each in request.devices)
        history = (
            request.shapes if request.shapes and request.shapes.has_changed and not request.shapes.obstacle else None
        )
        self._is_symbolic = history is not None
        self.sizes = VaryingSizes(history, SizeEnvironment())
        self._guards = Guards(self.sizes.guards)
        self.unread = UnreadValues(request.reads)
        self._inventory = Inventory(self._guards.unread)
        self._inventory.bindings.sampled = dict(request.sampled)
        self._fake_mode = torch_compat.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=self.sizes.environment, static_shapes=True
        )
        self._result: Expression = Constant(None)
        self._loss: ReturnedLoss | None = None

    def run(self) -> tuple[Capture, Bindings] | None:
        """None if it has found that a size of 1 must be traced as such."""
        with torch_compat.tracing_symbolic_sizes() if self._is_symbolic else contextlib.nullcontext():
            return self._run()

    def _run(self) -> tuple[Capture, Bindings] | None:
        self._guards.equal.append(("the grad, autocast or attention mode", ambient_settings, ambient_settings()))
        with _tracing_modes(self._request), self._fake_mode:
            raw = torch_compat.make_fx(lambda: self._trace_step())()
        recorder, tracker = self._recorder, self._tracker
        names = naming.name_modules(self._table.discovery.modules, self._request.models)
        slots = naming.describe_slots(recorder.fakes.all, names, tracker.argument_of)
        recorder.arguments = {index for index, slot in enumerate(slots) if slot.kind == "argument"}
        assume_copies_stay_copies(raw.graph)
        if not self.sizes.seal():
            if 1 not in self.sizes.values:
                raise CaptureError(
                    f"{recorder.definition}: the trace does not hold for the sizes that it was made with."
                )
            return None
        # What is asked about sizes from here on only lays out results, which the runtime does not rely on.
        with torch.inference_mode(False), self.sizes.environment.suppress_guards():
            joint = JointGraph(raw, recorder, self._fake_mode)
        if self.sizes.variables and ir.reads_storage(joint.graph):
            raise CaptureError(f"{recorder.definition}: `as_strided` depends on strides, which cannot vary.")
        self._inventory.bindings.sizes = tuple(self.sizes.values)
        phases.number_draws(joint.graph)
        ir.remove_unused(joint.graph)
        helpers = naming.helpers(self._table.discovery.modules, self._request.models)
        phases.label_nodes(joint.graph, slots, {module: known[0] for module, known in names.items()}, helpers)
        segments = assign_segments(joint.graph, recorder.pieces[:-1])
        script = Script(slots, segments, recorder.numbers, recorder.samples, self._result, self.sizes.variables)
        script.handler, script.number_names = recorder.handler, recorder.number_names
        is_training = bool(script.calls) or self._table.ops.has_run_backward
        if self._loss:
            runs_python = self._table.functions.has_hooked or self._table.ops.has_python_in_backward
            script.loss = self._loss.describe(joint.graph, self._committer.differentiable, runs_python)
            self._guards.used |= script.loss.grads.keys()
        self._check_autograd_ends_here(joint.graph, is_training and not self._loss)
        for node in joint.graph.nodes:
            node.meta.pop("tag", None)
            node.meta.pop("commit", None)
        # A store that only rebinds a variable leaves the tensor that was there alone.
        users = (node for node in joint.graph.nodes if node.target is not ir.store)
        self._guards.used |= {slot for node in users if (slot := ir.slot_index(node)) is not None}
        self._guards.used |= {slot for commit in script.commits for slot in (*commit.data, *commit.grads)}
        self._finish_guards(slots)
        aliases = {known[0]: tuple(known) for known in names.values()}
        line_of = functools.partial(_line_of, tracker.executed, recorder.definition)
        captured = Capture(
            joint.graph,
            joint.constants,
            script,
            self._guards,
            aliases,
            self._fake_mode,
            is_training,
            list(names),
            [each.name for each in recorder.fakes.all],
            [each.real.shape for each in recorder.fakes.all],
            line_of,
            self._committer.written,
        )
        return captured, self._inventory.bindings

    def _trace_step(self) -> None:
        request, tracer = self._request, torch_compat.current_tracer()
        fakes = FakeInputs(tracer, self._fake_mode, request.target.device, self.sizes)
        code = getattr(inspect.unwrap(request.function), "__code__", None)
        self.unread.note_arguments_read_by(code, list(request.arguments.arguments))
        with contextlib.ExitStack() as undo:
            undo.callback(fakes.drop_hooks)
            patches = Patches(undo)
            recorder = self._recorder = Recorder(
                fakes, patches, self._inventory.bindings, self._guards, request.known, request.may_guess
            )
            if code:
                recorder.definition = f"{code.co_filename}:{code.co_firstlineno}"
            tracker = self._tracker = StateTracker(
                recorder, self._inventory, self._guards, request.changing, self.unread, patches, undo
            )
            self._committer = Committer(tracker, patches)
            table = self._table = self._patch_table(patches)
            listener = Listener(tracker, patches, table.discovery)
            undo.callback(builtin_calls.versions.reset, builtin_calls.versions.set(table.install(patches)))
            undo.callback(pinning.listener.reset, pinning.listener.set(table.ops.pinned))
            undo.callback(effect.listener.reset, effect.listener.set(table.effects.effect))
            undo.enter_context(register_optimizer_step_pre_hook(lambda *_: table.proxies.refuse_real_step()))
            try:
                swapped = inspect.BoundArguments(
                    request.arguments.signature, tracker.watch_arguments(request.arguments.arguments)
                )
                function = tracker.watch_value("self", lambda: request.function)
                others = (*torch_compat.saved_tensor_hooks(), *self.unread.history.functions)
                tracker.found.extend(
                    [*((each, name) for name, each in request.models.items()), *((each, "") for each in others)]
                )
                table.discovery.adopt_found()
                self._finish_trace(self._call(listener, function, *swapped.args, **swapped.kwargs), listener)
            except TraceStopped:
                recorder.close_piece()
            except Exception as error:
                raise recorder.refusal or for_the_user(error, recorder)  # noqa: B904
            finally:
                self.has_doubtful_guess = recorder.has_doubtful_guess
                if self.unread.must_restart:
                    raise TraceRestarted

    def _patch_table(self, patches: Patches) -> PatchTable:
        recorder, tracker, committer = self._recorder, self._tracker, self._committer
        proxies = OptimizerProxies(tracker, committer, patches)
        first_use = FirstUse(tracker)
        self.first_uses = first_use.pending
        # A tensor whose size depends on the data cannot cross between ranks.
        self.data_sizes = DataSizes(recorder, self._request.keeps_counts_open and not self._is_distributed)
        return PatchTable(
            recorder,
            Discovery(tracker, patches, proxies),
            proxies,
            Effects(tracker, committer, patches),
            Draws(tracker, patches, self._request.readings),
            CachedFunctions(tracker, patches),
            first_use,
            FunctionMode(recorder, patches, self.data_sizes),
            DispatchMode(recorder, patches, self._request.devices),
        )

    def _call(self, listener: Listener, function: object, /, *args: object, **kwargs: object) -> object:
        with self._table.ops, self._table.functions, listener.listening():
            result = call_step(function, *args, **kwargs)
        if self._recorder.refusal:
            raise self._recorder.refusal
        return result

    def _finish_trace(self, result: object, listener: Listener) -> None:
        recorder, table = self._recorder, self._table
        self._result = self._committer.express(result)
        if (loss := self._loss_to_hold(result)) is not None:
            self._loss = ReturnedLoss(recorder, loss, functools.partial(self._call, listener))
        if table.cached.missed and self._request.may_fill_caches:
            self.missed_in_caches = table.cached.missed
            self.unread.restart()
        if self.first_uses:
            self.unread.restart()
        assert self.data_sizes is not None
        self.data_sizes.check_unwritten()
        listener.purity.check_baked()
        table.effects.check_appended()
        table.draws.check_unseen()
        table.proxies.commit(None)
        recorder.texts.refuse_lost()

    def _loss_to_hold(self, result: object) -> torch.Tensor | None:
        """A step that has done its own training returns detached values."""
        recorder, differentiable = self._recorder, self._committer.differentiable
        returned = [differentiable[key] for key in stored_keys(self._result) if key in differentiable]
        if (
            recorder.commit_count
            or self._table.functions.has_spent_history
            or not any(each.grad_fn for each in returned)
        ):
            return None
        loss = loss_in(result, returned)
        if self._table.ops.has_run_backward:
            is_updated = any(each.requires_grad and torch_compat.version_of(each.fake) for each in recorder.fakes.all)
            return None if self._is_distributed or is_updated else loss
        if not any(loss is each for each in returned):
            recorder.refuse(
                "the step returns a tensor that requires grad, but never calls backward, and only a scalar loss can "
                "be differentiated outside it",
                "Return the loss, call `backward()` inside the step, or evaluate under `torch.no_grad()`.",
            )
        return loss

    def _check_autograd_ends_here(self, graph: fx.Graph, accumulates: bool) -> None:
        line = self._recorder.definition
        read = {
            node.meta["read"].index for node in graph.find_nodes(op="placeholder") if node.meta["read"].kind == "tensor"
        }
        for slot, fake_input in enumerate(self._recorder.fakes.all):
            if not fake_input.real.is_leaf and (slot in read or slot in self._tracker.argument_of):
                raise CaptureError(
                    f"{line}: `{fake_input.name}` has a grad_fn, and autograd ends at the step. Pass it detached, or "
                    "compute it inside the step."
                )
            if (
                accumulates
                and fake_input.real.is_leaf
                and fake_input.real.requires_grad
                and torch_compat.has_accumulator_hooks(fake_input.real)
            ):
                raise CaptureError(
                    f"{line}: the gradient accumulator of `{fake_input.name}` has a hook, as an optimizer in backward "
                    "sets, which the graph would not run. Remove it, and call `optimizer.step()` after backward."
                )

    def _finish_guards(self, slots: list[Slot]) -> None:
        for index, (slot, fake_input) in enumerate(zip(slots, self._recorder.fakes.all, strict=True)):
            self._guards.tensors.append(
                (
                    slot.name,
                    not slot.has_home,
                    tensor_facts(fake_input.real, not slot.has_home, index in self.sizes.guards.forms),
                )
            )
            if fake_input.is_first_grad_seen:
                self._guards.grads[index] = grad_facts(fake_input.real, index in self.sizes.guards.forms)
        self._guards.seal()


@contextlib.contextmanager
def _tracing_modes(request: Request) -> Iterator[None]:
    grad_enabled, autocasts, *_ = ambient_settings()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_detect_anomaly(False))  # The commit looks for NaN instead.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch_compat.replaying_views())
        stack.enter_context(torch_compat.keeping_node_annotations())
        stack.enter_context(torch_compat.without_generated_code())
        stack.enter_context(torch_compat.allow_nested_compile())
        stack.enter_context(
            torch_compat.switched(torch.backends.mkldnn, is_on=False)
        )  # Its fused LSTM has no fake backward.
        stack.callback(torch.clear_autocast_cache)
        for _, dtype in autocasts:
            stack.enter_context(torch.autocast(request.target.device.type, dtype))
        if request.target.attention is not None:
            stack.enter_context(sdpa_kernel(list(request.target.attention)))
        if request.target.is_portable:
            stack.enter_context(torch_compat.switched(torch.backends.cudnn, is_on=False))
        yield


def _line_of(executed: list[CodeType], definition: str, name: str) -> str:
    return first_mention(executed, name.rpartition(" ")[2]) or definition
