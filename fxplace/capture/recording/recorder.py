"""The `TorchFunctionMode` that puts each torch call of a step on the tape, and hands back placeholders."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxplace.capture.autograd.cuts import Cuts
from fxplace.capture.autograd.gradients import Gradients
from fxplace.capture.calls import forms
from fxplace.capture.calls.forms import Ambient, Constant, Mark, Number, SavedTensorHooks
from fxplace.capture.calls.outcomes import Kind, Outcome, Result, TensorMeta, UnplaceableResultError
from fxplace.capture.effects.draws import RecordedDraws
from fxplace.capture.effects.streams import Streams
from fxplace.capture.effects.updates import Updates
from fxplace.capture.questions import data_shapes
from fxplace.capture.questions.arrays import SharedArrays
from fxplace.capture.questions.values import Answers
from fxplace.capture.recording import flushing, sites, transforms
from fxplace.capture.recording.knowledge import Knowledge
from fxplace.capture.recording.placeholders import Placeholder, make_real, new_placeholder, thread
from fxplace.capture.recording.runner import Runner
from fxplace.capture.recording.stray_ops import StrayOps
from fxplace.capture.recording.tape import Input, Op, Path, Ref, Tape
from fxplace.capture.recording.tensor_methods import ABOUT_ONE_TENSOR, HANDLERS
from fxplace.config import effect, limits, pinning
from fxplace.config.devices import Devices
from fxplace.config.rules import listed_devices
from fxplace.core import containers, kernel_flags, torch_compat
from fxplace.core.homes import home_of
from fxplace.core.machine import signals
from fxplace.core.wrappers import Wrapping, is_wrapper, parts_of
from fxplace.errors import CaptureError, PlacementError

_FLOATS_DECIDE_SHAPES = {torch.arange, torch.range, F.interpolate, F.fractional_max_pool2d, F.fractional_max_pool3d}
_PLAIN_CONSTANTS = {type(None), type(...), str, torch.dtype, torch.device, torch.memory_format, torch.layout}
_MOST_OUTCOMES = 200_000
_is_grad_enabled, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype


class Recorder(TorchFunctionMode):
    """One call of a step. Its tensors all say that they are on one device, wherever they live."""

    def __init__(self, knowledge: Knowledge, runner: Runner, definition: str) -> None:
        super().__init__()
        self.knowledge, self.runner, self.device = knowledge, runner, knowledge.device
        self.arguments, self.definition = runner.arguments, definition
        self.has_flushed = False
        self.made: dict[int, Tensor] = {}
        self.sized_by: dict[int, int] = {}
        self.outer_hooks: tuple[Any, ...] = ()
        """The saved-tensor hooks that the innermost checkpoint overrides."""
        self.had_grad = torch.is_grad_enabled()
        """As Python last set it."""
        self.streams, self.updates = Streams(self.device), Updates(self)
        self._outcomes = knowledge.outcomes
        self._pin: Devices | None = None
        self._is_deterministic = torch.are_deterministic_algorithms_enabled()
        self._input_form = knowledge.form(Mark.INPUT, None, (), Ambient(False))
        self._stray_ops = StrayOps(self)
        self._own_modes = torch_compat.count_dispatch_modes() + 1
        knowledge.calls += 1
        if len(self._outcomes) > _MOST_OUTCOMES:
            self._outcomes.clear()
        self.cuts = Cuts(self)
        self.start_tape()

    def close(self) -> None:
        """Its parts refer to it, and the batch should not have to wait for the cycle collector."""
        self.updates.release(is_last=True)
        self.cuts.finish()
        self.values.close()
        vars(self).clear()

    def start_tape(self) -> None:
        self.tape = Tape(self.knowledge.root, self.device)
        self.draws = self.tape.draws = RecordedDraws(self)
        self.gradients: Gradients = Gradients(self)
        self.values, self.arrays = Answers(self), SharedArrays(self)
        if self.runner.batch is not None:
            self.adopt(self.runner.batch)

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with signals.held():
                stack.callback(self._switch, *self._switch(self, self._pinned, self._effect))
                stack.enter_context(torch_compat.under_modes(self, self._stray_ops))
            yield

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For real work on real tensors. It leaves the user's ambient state, since each op has its own."""
        with contextlib.ExitStack() as stack:
            with signals.held():
                stack.callback(self._switch, *self._switch(None, None, None))
                stack.enter_context(torch_compat.without_modes(self._stray_ops))
                stack.enter_context(torch_compat.plain_autograd())
            yield

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """For a signal handler, which finds the state as of the last commit. It may run after `close`."""
        with self.paused() if vars(self) else contextlib.nullcontext(), torch_compat.outside_trace():
            yield

    def mode_off(self) -> contextlib.AbstractContextManager[Any]:
        """As within a handler, for code that is called from elsewhere."""
        return torch_compat.without_function_modes()

    @staticmethod
    def _switch(recorder: Any, pinned: Any, call_effect: Any) -> tuple[Any, Any, Any]:
        before = thread.recorder, pinning.pin_listener.get(), effect.effect_listener.get()
        thread.recorder = recorder
        pinning.pin_listener.set(pinned)
        effect.effect_listener.set(call_effect)
        return before

    @contextlib.contextmanager
    def _pinned(self, device: object) -> Iterator[None]:
        outer = self._pin
        try:
            self._pin = listed_devices(device, self.knowledge.devices, "`fxplace.on`")
        except PlacementError as error:
            raise PlacementError(f"{self.line()}: {error}") from None
        try:
            yield
        finally:
            self._pin = outer

    def _effect(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        if self.runner.is_planning:
            return
        if self.runner.is_on_ranks and self.tape.updates:
            effects, self.tape.effects = self.tape.effects, []
            args, kwargs = containers.map_tensors(_snapshot, (args, kwargs))
            self.tape.effects = [*effects, functools.partial(function, *args, **kwargs)]
        else:
            args, kwargs = self.values.copies_in((args, kwargs))
            function(*args, **kwargs)

    def line(self) -> str:
        return sites.present_site().line or self.definition

    def refuse(self, what: str, way_out: str) -> NoReturn:
        raise CaptureError(f"{self.line()}: {what}. {way_out}")

    def flush(self) -> None:
        flushing.flush(self)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_compat.is_transforming():
            if function not in ABOUT_ONE_TENSOR or not transforms.is_unwrapped(args[0]):
                return transforms.leave_to_torch(self, function, args, kwargs or {})
            with torch_compat.without_transforms():
                return self.__torch_function__(function, types, args, kwargs)
        for kind in types:
            if kind is not Placeholder and _overrides_calls(kind) and torch_compat.follows_subclasses():
                with self:
                    return kind.__torch_function__(function, [kind], args, kwargs or {})
        if self.tape.effects and self.runner.may_flush and _may_meet_an_effect(function, args):
            self.flush()
        if (handler := HANDLERS.get(function)) is not None:
            return handler(self, function, args, kwargs or {})
        return self.record(function, args, kwargs)

    def ambient(self) -> Ambient:
        hooks, autocast = torch_compat.saved_tensor_hooks(), torch_compat.autocast_dtype(self.device.type)
        own_hooks = SavedTensorHooks(*hooks) if hooks and hooks != self.outer_hooks else None
        return Ambient(_is_grad_enabled(), autocast, _default_dtype(), self._pin, own_hooks)

    def record(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None = None) -> Any:
        if torch_compat.count_dispatch_modes() > self._own_modes:
            what = f"an op runs under `{type(torch_compat.dispatch_modes()[-1]).__name__}`, a dispatch mode"
            self.refuse(f"{what} that would not see the plan's ops", "Use a function mode or a hook, or run in eager.")
        if kwargs and kwargs.get("generator") is not None:
            return self.draws.draw_now(function, args, kwargs)
        is_usual = not (self._pin or torch_compat.has_autocast_or_hooks()) and _default_dtype() is torch.float32
        key: list[Any] = [function, _is_grad_enabled() if is_usual else self.ambient()]
        refs: list[Ref] = []
        tensors: list[Tensor] = []
        numbers: list[Number] = []
        tape = self.tape
        self._walk(args, key, refs, tensors, numbers)
        if kwargs:
            key += kwargs
            self._walk(kwargs.values(), key, refs, tensors, numbers)
        if self.tape is not tape:  # One of the operands has called for a flush.
            return self.record(function, args, kwargs)
        if function in _FLOATS_DECIDE_SHAPES:
            key += numbers
        if self._is_deterministic or torch_compat.is_deterministic():
            key.append(kernel_flags.present())
        outcome = self._outcomes.get(known := tuple(key)) or self._learn(known, args, kwargs or {}, refs, numbers)
        if outcome.kind is Kind.NEEDS_FLAGS:
            known = (*known, kernel_flags.present())
            outcome = self._outcomes.get(known) or self._learn(known, args, kwargs or {}, refs, numbers)
        kind = outcome.kind
        if kind is Kind.ITSELF:
            return tensors[outcome.value]
        if kind is Kind.FACT:
            return outcome.value
        if kind is Kind.NEEDS_VALUES:
            return data_shapes.record_with_values(self, outcome.form, args, kwargs or {})
        if outcome.draws or outcome.changes or outcome.writes:
            return self._record_with_care(outcome, refs, tensors, numbers)
        return self.append(outcome, refs, tensors, numbers)

    def _walk(
        self, values: Iterable[Any], key: list[Any], refs: list[Ref], tensors: list[Any], numbers: list[Any]
    ) -> None:
        """In the order of `forms.template_of`."""
        tape = self.tape
        for value in values:
            kind = type(value)
            if kind is int:
                key.append(value)
                numbers.append(value)
            elif isinstance(value, Tensor):
                is_own = kind is Placeholder and value._tape is tape  # type: ignore[attr-defined]
                if not is_own and is_wrapper(kind):
                    if value.requires_grad and _is_grad_enabled():
                        self._require_plain(value)
                    key.append(Wrapping(value))
                    self._walk(parts_of(value).values(), key, refs, tensors, numbers)
                    continue
                refs.append(value._ref if is_own else self.ref_of(value))  # type: ignore[attr-defined]
                key.append(self.tape.layouts[refs[-1]])
                tensors.append(value)
            elif kind in _PLAIN_CONSTANTS:
                key.append(value)
            elif kind is float and forms.is_hole(value):
                key.append((float, value) if value in (0, 1) else float)
                numbers.append(value)
            elif kind is slice:
                key.append(slice)
                self._walk((value.start, value.stop, value.step), key, refs, tensors, numbers)
            elif isinstance(value, tuple | list | range):
                key.append((isinstance(value, tuple), len(value)))
                self._walk(value, key, refs, tensors, numbers)
            elif isinstance(value, np.ndarray | np.generic):
                plain = value.item() if isinstance(value, np.generic) else self.own(torch.from_numpy(value.copy()))
                self._walk((plain,), key, refs, tensors, numbers)
            else:
                key.append((bool, value, None) if kind is bool else self._constant(value))

    def _constant(self, value: Any) -> Constant:
        if callable(value) and not isinstance(value, type):
            name = getattr(value, "__name__", value)
            what = f"an op takes the function `{name}`, and cannot be placed"
            self.refuse(what, "Write it with ordinary ops.")
        return Constant(value)

    def _learn(
        self, key: tuple[Any, ...], args: Sequence[Any], kwargs: Mapping[str, Any], refs: list[Ref], numbers: list[Any]
    ) -> Outcome:
        function, ambient, has_flags = key[0], self.ambient(), key[-1] == kernel_flags.present()
        ambient = ambient._replace(flags=key[-1]) if has_flags else ambient
        form = self.knowledge.form(function, *forms.template_of(args, kwargs), ambient)
        layouts = [self.tape.layouts[ref] for ref in refs]
        is_exact = function in _FLOATS_DECIDE_SHAPES and float in map(type, numbers)
        try:
            with self.paused(), signals.held():
                outcome = self.knowledge.inference.outcome(
                    form, layouts, numbers, 0 if is_exact else self.knowledge.calls
                )
        except UnplaceableResultError as error:
            self.refuse(f"the step makes {error}", "Use plain, dense tensors.")
        if outcome.reads_flags and not has_flags:
            flags = kernel_flags.present()
            outcome.form = self.knowledge.form(function, form.arguments, form.keywords, ambient._replace(flags=flags))
            self._outcomes[*key, flags], outcome = outcome, Outcome(form, Kind.NEEDS_FLAGS)
        self._outcomes[key] = outcome
        return outcome

    def _record_with_care(self, outcome: Outcome, refs: list[Ref], tensors: list[Any], numbers: list[Number]) -> Any:
        tape, draw = self.tape, None
        if any(
            type(tensors[index]) is not Placeholder and new[:3] != tape.layouts[refs[index]][:3]
            for index, new in outcome.changes
        ):
            return self.run_for_real(outcome.form.function, *outcome.form.filled(tensors, numbers))
        if outcome.draws and (draw := self.draws.position(outcome)) is None:
            return self.draws.draw_now(outcome.form.function, *outcome.form.filled(tensors, numbers))
        returned = self.append(outcome, refs, tensors, numbers, draw)
        for index, layout in outcome.changes:
            self._change(tensors[index], refs[index], layout, is_written=index in outcome.writes)
        if any(self.arrays.is_shared(tape.storages[refs[index]]) for index in outcome.writes):
            self.flush()
        return returned

    def _change(self, tensor: Any, ref: Ref, layout: TensorMeta, is_written: bool) -> None:
        tape, old = self.tape, self.tape.layouts[ref]
        if layout[:3] != old[:3] or (old.requires_grad and not layout.requires_grad and not old.is_leaf):
            # Formulas and gradients that refer to it still mean the tensor as it was.
            changed = tape.ops[-1].first if tape.ops[-1].outcome.results else ref
            alias = Result(layout, 1, layout.requires_grad)
            twin: Any = self.mark(Mark.ALIAS, None, [ref, changed], [alias], [0] * (not layout.is_leaf))[0]
            if _extent(layout) == _extent(old):
                torch_compat.restride(tensor, layout.shape, layout.strides)
            else:
                torch_compat.swap_contents(tensor, twin)
            tensor._ref = twin._ref
            return
        tape.layouts[ref] = layout
        if is_written:
            base = tape.bases[ref]
            for each in range(base, len(tape.bases)):
                if tape.bases[each] == base:
                    tape.layouts[each] = tape.layouts[each].with_history()

    def run_for_real(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """For what hands out a tensor's memory, or replaces it."""
        tensors = forms.tensors_among((args, kwargs))
        if self.runner.is_on_ranks and any(map(home_of, tensors)):
            way_out = "Use it outside the step, or in a `fxplace.effect` after `optimizer.step()`."
            self.refuse("the step needs the memory of a weight or a buffer, which may be on another rank", way_out)
        for tensor in tensors:
            flushing.make_blank_real(self, tensor)
        if any(map(self.is_pending, tensors)):
            self.flush()
        args, kwargs = forms.map_arguments(self.cuts.value_of, (args, dict(kwargs)))
        has_grad = torch.is_grad_enabled()
        with self.paused(), torch.set_grad_enabled(has_grad):
            return function(*args, **kwargs)

    def is_pending(self, tensor: Any) -> bool:
        """Whether an op on the tape reads or writes it."""
        if type(tensor) is Placeholder:
            return tensor._tape is self.tape
        return id(tensor) in self.tape.refs or self.values.may_change(tensor)

    def append(
        self,
        outcome: Outcome,
        refs: Sequence[Ref],
        tensors: Sequence[Any],
        numbers: Sequence[Number],
        draw: int | None = None,
    ) -> Any:
        tape, position = self.tape, len(self.tape.ops)
        step = (outcome.form, len(outcome.results), draw, *refs)
        path = tape.path = tape.path.following.get(step) or self._new_path(step, f"{outcome.form}{step[1:]}")
        tape.numbers += numbers
        ref, returned = len(tape.layouts), []
        tape.ops.append(Op(outcome, refs, ref, len(tape.numbers), path, draw))
        for layout, shares, is_view, is_operand in outcome.results:
            tape.layouts.append(layout)
            tape.producers.append(position)
            tape.storages.append(ref if shares is None else tape.storages[refs[shares]])
            tape.bases.append(tape.bases[refs[shares]] if is_view and shares is not None else ref)
            returned.append(
                tensors[shares] if is_operand and shares is not None else new_placeholder(tape, ref, layout)
            )
            if not is_operand:
                tape.placeholders.append(weakref.ref(returned[-1]))
            ref += 1
        for index in outcome.writes:
            tape.writes.setdefault(tape.storages[refs[index]], []).append(position)
        self.streams.note()
        return (
            returned[0] if outcome.kind is Kind.ONE else outcome.value(returned) if outcome.kind is Kind.MANY else None
        )

    def mark(
        self,
        mark: Mark,
        details: Any = None,
        refs: Sequence[Ref] = (),
        results: Sequence[Result] = (),
        edges: Sequence[int] = (),
    ) -> list[Tensor]:
        ambient = self.ambient()._replace(flags=kernel_flags.present()) if mark is Mark.BACKWARD else Ambient(True)
        outcome = Outcome(self.knowledge.form(mark, details, (), ambient), Kind.MANY, results, list, edges=edges)
        return self.append(outcome, refs, (), ())  # type: ignore[no-any-return]

    def _new_path(self, step: object, text: str) -> Path:
        if len(self.tape.ops) > limits.MAX_GRAPH_NODES:
            self.refuse(f"the step ran more than {limits.MAX_GRAPH_NODES} ops", "Does this loop ever end?")
        with self.paused():
            site = sites.present_site()
            self.knowledge.names.note(site)
        self.knowledge.new_paths += 1
        path = self.tape.path.following[step] = Path(
            self.tape.path, site._replace(line=site.line or self.definition), text
        )
        return path

    def own(self, tensor: Tensor) -> Tensor:
        """For a real tensor that this call has made from Python's values."""
        self.made[id(tensor)] = tensor
        return tensor

    def layout_of(self, tensor: Any) -> TensorMeta | None:
        """None for a real tensor that no op has used."""
        if type(tensor) is Placeholder:
            return tensor._tape.layouts[tensor._ref]
        return None if (ref := self.tape.refs.get(id(tensor))) is None else self.tape.layouts[ref]

    def ref_of(self, tensor: Any) -> Ref:
        if type(tensor) is Placeholder:
            if tensor._tape is self.tape or self.cuts.carry_over(tensor):
                return tensor._ref
            with self.paused():
                make_real(tensor)
        if (ref := self.tape.refs.get(id(tensor))) is not None:
            return self.arrays.checked(ref) if self.arrays.snapshots else ref
        ref = self.gradients.ref_of_old_grad(tensor)
        return self.adopt(tensor) if ref is None else ref

    def adopt(self, tensor: Tensor) -> Ref:
        is_parameter = type(tensor) is nn.Parameter
        if not (is_parameter or type(tensor) is Tensor) or tensor.layout is not torch.strided or tensor.is_nested:
            self._require_plain(tensor)
        tape, argument = self.tape, self.arguments.get(id(tensor))
        layout, ref, position = TensorMeta.of(tensor), len(tape.layouts), len(tape.ops)
        # Two layers make the same calls, but have other names and homes.
        step = (id(tensor) if is_parameter else argument, len(layout.shape), *layout[2:])
        if (path := tape.path.following.get(step)) is None:
            with self.paused():
                variable = sites.Variable(argument[1]) if argument else self.knowledge.names.variable_of(tensor)
            path = self._new_path(step, f"{variable and variable.owner and variable.name}{argument}{step[1:]}")
            path.variable = variable or sites.Variable(f"a tensor that is first used at {path.site.line}")
        tape.path, tape.refs[id(tensor)] = path, ref
        tape.inputs[ref] = Input(tensor, layout, position, argument, self.sized_by.get(id(tensor)))
        tape.ops.append(
            Op(Outcome(self._input_form, Kind.ONE, [Result(layout)]), (), ref, len(tape.numbers), path, None)
        )
        tape.layouts.append(layout)
        tape.producers.append(position)
        tape.storages.append(ref)
        tape.bases.append(ref)
        if id(tensor) not in self.made and not is_parameter and not (path.variable and path.variable.owner):
            self.arrays.watch(ref)
        if id(tensor) in self.made or (self.arrays.is_shared(ref) and not argument):  # `from_numpy` goes unseen.
            tape.made.add(ref)
        return ref

    def _require_plain(self, tensor: Tensor) -> None:
        if is_wrapper(type(tensor)):
            what = f"a {type(tensor).__name__} needs a gradient, and plans know only the plain tensors inside it"
            self.refuse(what, "Freeze it, or make and use it within one `autograd.Function`.")
        if not is_plain(tensor):
            self.refuse(
                f"the step uses a {type(tensor).__name__} with layout {tensor.layout}",
                "Only plain dense tensors can be placed. Convert it first; run a lazy module once before compiling.",
            )


@functools.cache
def _overrides_calls(kind: type) -> bool:
    """Whether it is a parameter with its own `__torch_function__`. A wrapper's runs when its call is traced."""
    is_exempt = is_wrapper(kind) or issubclass(kind, nn.UninitializedParameter)
    return (
        issubclass(kind, nn.Parameter) and kind.__torch_function__ != nn.Parameter.__torch_function__ and not is_exempt
    )


def _extent(layout: TensorMeta) -> object:
    """What a transpose or a squeeze leaves as it is."""
    return layout.dtype, sorted(pair for pair in zip(layout.shape, layout.strides, strict=True) if pair[0] != 1)


def _snapshot(tensor: Tensor) -> Tensor:
    return tensor.detach().clone() if type(tensor) is Placeholder else tensor


def _may_meet_an_effect(function: Any, args: Sequence[Any]) -> bool:
    """Whether the call may write what an effect reads, or read what it writes."""
    name, tensors = getattr(function, "__name__", ""), forms.tensors_among(args)
    is_write = name in ("backward", "__set__", "__setitem__") or name.endswith("_") != name.endswith("__")
    return is_write or any(type(each) is not Placeholder for each in tensors)


def is_plain(value: object) -> bool:
    """Whether `value` is an ordinary dense tensor, for which a fake one can stand in."""
    return (
        isinstance(value, Tensor)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and (type(value) is Tensor or isinstance(value, nn.Parameter))
        and not nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and not (value.is_quantized or value.is_nested)
    )
