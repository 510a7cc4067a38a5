"""The few things of torch's that no function mode is told of. The wrappers act only in a step's own thread."""

import contextlib
import functools
import gc
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.ao import quantization
from torch.autograd.function import BackwardCFunction

from fxplace.capture.autograd import custom_functions
from fxplace.capture.calls import stock_functions
from fxplace.capture.calls.forms import Mark
from fxplace.capture.libraries import triton_launches
from fxplace.capture.recording import transforms
from fxplace.capture.recording.placeholders import thread
from fxplace.capture.recording.recorder import Recorder
from fxplace.capture.recording.sites import is_called_by_torch
from fxplace.core import torch_compat

Replacement = Callable[..., Any]
"""It is given the recorder and the original first."""


def _wrapped(original: Callable[..., Any], replacement: Replacement) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or thread.recorder is None:
            return original(*args, **kwargs)
        return replacement(thread.recorder, original, *args, **kwargs)

    return wrapper


@functools.cache
def install() -> None:
    with torch_compat.ONE_TRACE_AT_A_TIME:
        for owner, name, replacement in _table():
            setattr(owner, name, _wrapped(getattr(owner, name), replacement))
        if not torch_compat.wrap_custom_functions(lambda original: _wrapped(original, _custom_function)):
            custom_functions.rebind_aliases()
            BackwardCFunction.__init__ = _wrapped(lambda *_: None, _unseen_function)  # type: ignore[method-assign]
        torch_compat.wrap_optimizer_steps(lambda original: _wrapped(original, _optimizer_step))
        os.register_at_fork(after_in_child=_stop_recording)


def follow_imports() -> None:
    """Triton is no dependency, and may be imported at any time."""
    if jit := sys.modules.get("triton.runtime.jit"):
        _wrap_launches(jit.KernelInterface)


@functools.cache
def _wrap_launches(kind: Any) -> None:
    def launcher(recorder: Recorder, _: Any, kernel: Any, grid: Any) -> Callable[..., None]:
        return lambda *args, **kwargs: triton_launches.record(recorder, kernel, grid, args, kwargs)

    kind.__getitem__ = _wrapped(kind.__getitem__, launcher)


def _table() -> Iterator[tuple[Any, str, Replacement]]:
    yield *torch_compat.CHECKPOINT, _checkpoint
    yield torch.autocast, "__init__", _make_autocast
    yield torch, "cond", lambda _, __, pred, true_fn, false_fn, operands=(): (true_fn if pred else false_fn)(*operands)
    yield GradScaler, "scale", _scale
    yield from ((GradScaler, name, _scaler_call) for name in ("unscale_", "step", "update"))
    for module in (torch, torch.random, torch.cuda, torch.cuda.random):
        yield module, "get_rng_state", _get_rng_state
        yield module, "set_rng_state", _set_rng_state
        yield from (
            (module, name, _seed) for name in ("manual_seed", "manual_seed_all", "seed") if hasattr(module, name)
        )
    yield from ((torch.cuda.Event, name, _now_and_after_flush) for name in ("record", "wait"))
    yield from ((*place, transforms.wrap) for place in torch_compat.TRANSFORM_INPUTS)
    yield nn.DataParallel, "forward", _data_parallel
    yield nn.RNNBase, "flatten_parameters", lambda *_: None
    yield torch_compat.BATCH_NORM, "forward", lambda _, *args: stock_functions.batch_norm(*args)
    yield *torch_compat.PACKED_FIELDS, lambda _, *args, **kwargs: stock_functions.packed_fields(*args, **kwargs)
    yield quantization.FusedMovingAvgObsFakeQuantize, "forward", _fake_quantize


_in_child = contextlib.ExitStack()


def _stop_recording() -> None:
    """A loader's worker may be forked from inside a step."""
    if thread.recorder is not None:
        gc.enable()
        _in_child.enter_context(thread.recorder.paused())


def _custom_function(recorder: Recorder, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch_compat.is_transforming():
        return original(function, *args, **kwargs)
    # A transform applies it from within a call that the recorder has passed on, with its mode off.
    with contextlib.nullcontext() if recorder in torch_compat.function_modes() else recorder:
        return custom_functions.apply(recorder, function, args, kwargs)


def _unseen_function(recorder: Recorder, _: Any, context: Any) -> None:
    """torch makes a context only where an alias of `apply` has got past its wrapper."""
    if not torch_compat.is_transforming():
        name = type(context).__name__.removesuffix("Backward")
        recorder.refuse(f"`{name}.apply` was bound before the first step", f"Write `{name}.apply(...)` at the call.")


def _optimizer_step(recorder: Recorder, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    return recorder.updates.step(original, *args, **kwargs)


def _scale(recorder: Recorder, original: Any, scaler: GradScaler, outputs: Any) -> Any:
    with recorder.paused():
        if scaler.is_enabled():
            torch_compat.start_scaler(scaler)
    return original(scaler, outputs)


def _scaler_call(recorder: Recorder, original: Any, scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
    if not scaler.is_enabled():
        return original(scaler, *args, **kwargs)
    return recorder.updates.scale(original, scaler, *args, **kwargs)


def _checkpoint(recorder: Recorder, _: Any, /, *args: Any, **kwargs: Any) -> Iterator[None]:
    """The forward runs once, and its ops are marked, so that the trace recomputes them."""
    context_fn = torch_compat.checkpoint_contexts(args, kwargs)
    context = context_fn()[0] if context_fn else contextlib.nullcontext()
    is_selective = isinstance(context, torch_compat.TorchDispatchMode)
    tape, outer, has_grad = recorder.tape, recorder.outer_hooks, torch.is_grad_enabled()
    if has_grad:
        with recorder.mode_off():
            recorder.mark(Mark.CHECKPOINT, is_selective)
        tape.policies[len(tape.ops) - 1] = context_fn if is_selective else None
        recorder.outer_hooks = torch_compat.saved_tensor_hooks()
    try:
        with contextlib.nullcontext() if is_selective else context:
            yield
    finally:
        recorder.outer_hooks = outer
        if has_grad and recorder.tape is tape:
            with recorder.mode_off():
                recorder.mark(Mark.END)


def _make_autocast(
    recorder: Recorder, original: Any, context: Any, device_type: str, *args: Any, **kwargs: Any
) -> None:
    """Whichever device the user's autocast names, it is meant for the one that the step's tensors say they are on."""
    is_enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
    # Checkpointing restores the state of two device types, one of which is just off.
    if device_type != recorder.device.type and (is_enabled or not is_called_by_torch()):
        if not args and kwargs.get("dtype") is None:
            kwargs["dtype"] = torch.get_autocast_dtype(device_type)
        device_type = recorder.device.type
    original(context, device_type, *args, **kwargs)


def _get_rng_state(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Tensor:
    with recorder.paused():
        state: Tensor = original(*args, **kwargs)
    recorder.draws.note_saved(recorder.own(state))
    return state


def _set_rng_state(recorder: Recorder, original: Any, new_state: Tensor, *args: Any, **kwargs: Any) -> None:
    with recorder.mode_off():
        value = recorder.values.of(new_state)
    with recorder.paused():
        recorder.draws.note_seeding(new_state)
        original(value.cpu(), *args, **kwargs)


def _seed(recorder: Recorder, original: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(int(each) for each in args)
    with recorder.paused():
        recorder.draws.note_seeding()
        return original(*args, **kwargs)


def _now_and_after_flush(recorder: Recorder, original: Any, event: Any, stream: Any = None) -> None:
    stream = stream or torch.cuda.current_stream()
    original(event, stream)
    if recorder.tape.ops:
        recorder.streams.after_flush(functools.partial(original, event, stream))


def _data_parallel(recorder: Recorder, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    if len(wrapper.device_ids) > 1:
        recorder.refuse(
            "the model is wrapped in `DataParallel`, which places it by itself",
            "Use the model inside. For Hugging Face's Trainer, call `fxplace.trainers.transformers.place`.",
        )
    return wrapper.module(*args, **kwargs)


def _fake_quantize(recorder: Recorder, original: Any, module: Any, input: Tensor) -> Any:
    """The kernel of an observer of channels resizes its buffers on first use, which no fake kernel shows."""
    observer, channels = module.activation_post_process, input.shape[module.ch_axis]
    if module.is_per_channel and not observer.min_val.numel():
        starts = (
            (observer.min_val, torch.inf),
            (observer.max_val, -torch.inf),
            (module.scale, 1),
            (module.zero_point, 0),
        )
        with recorder.paused():
            for buffer, start in starts:
                buffer.resize_(channels).fill_(start)
    return original(module, input)
