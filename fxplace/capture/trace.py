"""Captures a step: one trace of the unmodified function, made functional, with its guards and script."""

import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx, nn
from torch.nn.attention import sdpa_kernel
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fxplace.capture.graph import naming, phases
from fxplace.capture.graph.functionalize import JointGraph
from fxplace.capture.graph.segments import assign_segments
from fxplace.capture.guards import Guards, Inventory, ambient_settings, grad_facts, tensor_facts
from fxplace.capture.python.authorship import Author, author_of_file, blame, call_step
from fxplace.capture.python.discovery import Discovery
from fxplace.capture.python.optimizer_proxies import OptimizerProxies
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.python.writes import Committer
from fxplace.capture.recorder import Recorder, TraceStopped
from fxplace.capture.tensors.dispatch_mode import DispatchMode
from fxplace.capture.tensors.fake_inputs import FakeInputs
from fxplace.capture.tensors.function_mode import FunctionMode
from fxplace.config import pinning
from fxplace.config.devices import Devices
from fxplace.core import gc_pause, ir, torch_compat
from fxplace.core.script import Bindings, Constant, Expression, Script, Slot
from fxplace.core.trace_target import TraceTarget
from fxplace.errors import CaptureError, FxplaceError

_ONE_AT_A_TIME = threading.RLock()
"""A trace patches classes that every thread shares."""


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


def capture(request: Request) -> tuple[Capture, Bindings]:
    """Trace the step, leaving the user's state as it was. Also returns the values of this call."""
    # A collection would run finalizers and callbacks, whose effects would count as the step's.
    with _ONE_AT_A_TIME, gc_pause.paused():
        trace = _Trace(request)
        try:
            return trace.run()
        except Exception:
            if request.changing:  # Some code may accept nothing but a real number.
                return capture(replace(request, changing=()))
            if trace.has_doubtful_guess:  # The error may lie on a path that this call does not take.
                return capture(replace(request, may_guess=False))
            raise


class _Trace:
    def __init__(self, request: Request) -> None:
        self.has_doubtful_guess = False
        self._request = request
        self._guards = Guards()
        self._inventory = Inventory()
        self._inventory.bindings.sampled = dict(request.sampled)
        self._fake_mode = torch_compat.FakeTensorMode(
            allow_non_fake_inputs=True, shape_env=torch_compat.ShapeEnv(), static_shapes=True
        )
        self._result: Expression = Constant(None)
        self._differentiable_result = False

    def run(self) -> tuple[Capture, Bindings]:
        self._guards.equal.append(("the grad, autocast or attention mode", ambient_settings, ambient_settings()))
        with _tracing_modes(self._request), self._fake_mode:
            raw = torch_compat.make_fx(lambda: self._trace_step())()
        recorder, tracker = self._recorder, self._tracker
        names = naming.name_modules(self._discovery.modules, self._request.models)
        slots = naming.describe_slots(recorder.fakes.all, names, tracker.argument_of)
        recorder.arguments = {index for index, slot in enumerate(slots) if slot.kind == "argument"}
        with torch.inference_mode(False):
            joint = JointGraph(raw, recorder, self._fake_mode)
        phases.share_repeated_draws(joint.graph)
        ir.remove_unused(joint.graph)
        helpers = naming.helpers(self._discovery.modules, self._request.models)
        phases.label_nodes(joint.graph, slots, {module: known[0] for module, known in names.items()}, helpers)
        segments = assign_segments(joint.graph, recorder.pieces[:-1])
        script = Script(slots, segments, recorder.numbers, recorder.samples, self._result)
        is_training = bool(script.calls) or self._dispatch_mode.has_run_backward
        self._check_autograd_ends_here(joint.graph, is_training)
        for node in joint.graph.nodes:
            node.meta.pop("tag", None)
        for ordinal, node in enumerate(filter(ir.is_random, ir.values(joint.graph))):
            node.meta["draw"] = ordinal
        self._guards.used = {slot for node in joint.graph.nodes if (slot := ir.slot_index(node)) is not None}
        self._finish_guards(slots)
        aliases = {known[0]: tuple(known) for known in names.values()}
        captured = Capture(
            joint.graph, joint.constants, script, self._guards, aliases, self._fake_mode, is_training, list(names)
        )
        return captured, self._inventory.bindings

    def _trace_step(self) -> None:
        request, tracer = self._request, torch_compat.current_tracer()
        fakes = FakeInputs(tracer, self._fake_mode, request.target.device)
        recorder = self._recorder = Recorder(
            tracer, fakes, self._inventory.bindings, self._guards, request.known, request.may_guess
        )
        if code := getattr(inspect.unwrap(request.function), "__code__", None):
            recorder.definition = f"{code.co_filename}:{code.co_firstlineno}"
        with contextlib.ExitStack() as undo:
            undo.callback(fakes.drop_hooks)
            tracker = self._tracker = StateTracker(recorder, self._inventory, self._guards, request.changing, undo)
            patches = Patches(tracker)
            discovery = self._discovery = Discovery(tracker, patches, _package_of(request.function))
            committer = Committer(tracker, discovery, patches)
            proxies = OptimizerProxies(tracker, committer, patches)
            patches.on_attribute, patches.on_code, discovery.proxy = (
                discovery.on_attribute,
                discovery.on_code,
                proxies.lookup,
            )
            patches.defer_prints(committer.record_print)
            self._dispatch_mode = DispatchMode(recorder, patches, request.devices)
            undo.callback(pinning.listener.reset, pinning.listener.set(self._dispatch_mode.pinned))
            undo.enter_context(register_optimizer_step_pre_hook(lambda *_: patches.refuse_real_step()))
            try:
                swapped = inspect.BoundArguments(
                    request.arguments.signature, tracker.watch_arguments(request.arguments.arguments)
                )
                function = discovery.adopt(request.function, "self")
                for name, model in request.models.items():
                    discovery.adopt(model, name)
                with self._dispatch_mode, FunctionMode(recorder, patches), patches.listening():
                    result = call_step(function, *swapped.args, **swapped.kwargs)
                self._finish_trace(result, committer, proxies, patches)
            except TraceStopped:
                recorder.close_piece()
            except Exception as error:
                raise recorder.refusal or _explain(error, recorder)  # noqa: B904
            finally:
                self.has_doubtful_guess = recorder.has_doubtful_guess

    def _finish_trace(self, result: object, committer: Committer, proxies: OptimizerProxies, patches: Patches) -> None:
        recorder = self._recorder
        if recorder.refusal:
            raise recorder.refusal
        patches.refuse_late_effects(self._discovery.executed)
        self._result = committer.express(result)
        self._differentiable_result = committer.has_expressed_history
        proxies.commit(None)
        for line in recorder.unshown_texts.values():
            what = "a tensor's value is formatted into text that is neither printed, kept nor returned"
            recorder.refuse(what, "Return the value, and format it outside the step.", line)

    def _check_autograd_ends_here(self, graph: fx.Graph, is_training: bool) -> None:
        line = self._recorder.definition
        if self._differentiable_result and not is_training:
            raise CaptureError(
                f"{line}: the step returns a tensor that requires grad, but never calls backward, and autograd "
                "ends at the step. Call `backward()` inside it, or evaluate under `torch.no_grad()`."
            )
        read = {
            node.meta["read"].index for node in graph.find_nodes(op="placeholder") if node.meta["read"].kind == "tensor"
        }
        for slot, fake_input in enumerate(self._recorder.fakes.all):
            if not fake_input.real.is_leaf and (slot in read or slot in self._tracker.argument_of):
                raise CaptureError(
                    f"{line}: `{fake_input.name}` has a grad_fn, and autograd ends at the step. Pass it detached, or "
                    "compute it inside the step."
                )

    def _finish_guards(self, slots: list[Slot]) -> None:
        for index, (slot, fake_input) in enumerate(zip(slots, self._recorder.fakes.all, strict=True)):
            self._guards.tensors.append(
                (slot.name, not slot.has_home, tensor_facts(fake_input.real, not slot.has_home))
            )
            if fake_input.is_first_grad_seen:
                self._guards.grads[index] = grad_facts(fake_input.real)
        self._guards.seal()


@contextlib.contextmanager
def _tracing_modes(request: Request) -> Iterator[None]:
    grad_enabled, autocasts, *_ = ambient_settings()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad_enabled))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch_compat.replaying_views())
        stack.enter_context(torch_compat.allow_nested_compile())
        stack.enter_context(torch_compat.disabled(torch.backends.mkldnn))  # Its fused LSTM has no fake backward.
        stack.callback(torch.clear_autocast_cache)
        for _, dtype in autocasts:
            stack.enter_context(torch.autocast(request.target.device.type, dtype))
        if request.target.attention is not None:
            stack.enter_context(sdpa_kernel(list(request.target.attention)))
        if request.target.is_portable:
            stack.enter_context(torch_compat.disabled(torch.backends.cudnn))
        yield


def _package_of(function: object) -> str:
    """A step that was installed with pip is still the user's code."""
    package = (getattr(function, "__module__", None) or "").partition(".")[0]
    return "" if package in ("torch", "functools", "transformers") else package


def _explain(error: Exception, recorder: Recorder) -> Exception:
    """Tell the step's own errors, which eager would raise too, from failures of the trace."""
    lines = [(frame.filename, frame.lineno or 0) for frame in reversed(traceback.extract_tb(error.__traceback__))]
    if isinstance(error, FxplaceError):
        return error
    if isinstance(error, torch_compat.GuardOnDataDependentSymNode):
        message = "a branch or size depends on the data in a way that cannot be checked. Use `torch.where` or a mask"
    elif author_of_file(lines[0][0]) is Author.TORCH or "Fake" in str(error) or "SymbolicScalar" in str(error):
        reason = str(error).strip().partition("\n")[0]
        message = f"this cannot be traced ({type(error).__name__}: {reason}). If eager runs it, move it out of the step"
    else:
        error.args = tuple(recorder.guessed_text(arg) if isinstance(arg, str) else arg for arg in error.args)
        return error
    explained = CaptureError(f"{blame(lines) or recorder.definition}: {message}.")
    explained.__cause__ = error
    return explained
