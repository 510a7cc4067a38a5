"""One call of a step, from its first line to the commit at its return."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fxplace.capture.autograd.returned_loss import hold_loss
from fxplace.capture.recording import flushing, patches
from fxplace.capture.recording.knowledge import Knowledge
from fxplace.capture.recording.recorder import Recorder
from fxplace.capture.recording.runner import Runner
from fxplace.capture.recording.sites import call_step
from fxplace.core import torch_compat
from fxplace.core.machine import gc_pause, signals

_stance, _stance_lock, _steps_running = contextlib.ExitStack(), threading.Lock(), list[object]()


@contextlib.contextmanager
def _without_dynamo() -> Iterator[None]:
    """Code under `torch.compile` is recorded like any other. The stance is the process's, and steps may overlap."""
    with _stance_lock:
        if not _steps_running:
            _stance.enter_context(torch.compiler.set_stance("force_eager"))
        _steps_running.append(None)
    try:
        yield
    finally:
        with _stance_lock:
            _steps_running.pop()
            if not _steps_running:
                _stance.close()


def definition_of(function: Callable[..., Any]) -> str:
    """The line to blame for what shows only when the step has returned."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "the step"


def run_step(
    function: Callable[..., Any], arguments: inspect.BoundArguments, knowledge: Knowledge, runner: Runner
) -> Any:
    patches.install()
    patches.follow_imports()
    recorder = Recorder(knowledge, runner, definition_of(function))
    knowledge.names.start_call(
        {**arguments.arguments, "self": getattr(function, "__self__", function)} | arguments.arguments
    )
    kind, had_grad = recorder.device.type, torch.is_grad_enabled()
    with contextlib.ExitStack() as stack:
        stack.callback(recorder.close)
        stack.callback(knowledge.names.start_call, {})
        with signals.guarded(recorder.outside), signals.held(), gc_pause.paused():
            try:
                if runner.is_on_ranks:
                    recorder.updates.watch_all()
                with (
                    _without_dynamo(),
                    torch_compat.autocast_as(kind, torch_compat.autocast_dtype(kind)),
                    recorder.listening(),
                    signals.released(),
                ):
                    result = call_step(function, *arguments.args, **arguments.kwargs)
                    hold_loss(recorder, result)
                    flushing.drop_garbage(recorder)
                flushing.flush(recorder, is_last=True)
            except BaseException:
                torch.set_grad_enabled(had_grad)
                flushing.abandon(recorder)
                raise
            stack.close()  # The tape is then gone before the collector could search it.
    return result
