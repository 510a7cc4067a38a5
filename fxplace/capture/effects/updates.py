"""Holds the calls of optimizers and scalers back until the tape runs.

By the return the step's variables are gone, so the logits in one cost nothing, and a history may cross an update.
Whatever looks at an optimizer's results before then flushes the tape.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch.amp import GradScaler
from torch.optim import Optimizer

from fxplace.capture.calls.forms import Mark
from fxplace.capture.recording.placeholders import thread
from fxplace.capture.recording.sites import is_steps_code
from fxplace.capture.recording.tape import Update
from fxplace.core import containers, torch_compat
from fxplace.core.script import Invocation
from fxplace.core.wrappers import is_wrapper

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_CHANGED_BY_TORCHS_OWN = {"state", "add_param_group", "load_state_dict"}
_METHODS = ("step", "zero_grad", "__class__")
_waiting: dict[int, bool] = {}
"""By `id`, the optimizers that have a step held back, with whether that is torch's own."""
_lock = threading.Lock()


def _trap(optimizer: Optimizer, name: str) -> Any:
    if (recorder := thread.recorder) is not None:
        if name == "state" and recorder.runner.is_on_ranks:
            way_out = "Read it outside the step, or in a `fxplace.effect` after `optimizer.step()`."
            recorder.refuse("the step reads an optimizer's state, part of which is on other ranks", way_out)
        is_stock = _waiting.get(id(optimizer))
        is_foreign_result = is_stock is False and is_steps_code(sys._getframe(1).f_code.co_filename)
        is_result = name in _CHANGED_BY_TORCHS_OWN or (is_foreign_result and name not in _METHODS)
        if is_stock is not None and is_result:
            with recorder.mode_off():
                recorder.flush()
    return object.__getattribute__(optimizer, name)


class Updates:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._held: set[int] = set()
        self._unseen: list[object] = []
        self._storages: set[torch.UntypedStorage] = set()
        self.scalers: set[GradScaler] = set()

    def watch_all(self) -> None:
        self._watch(id(self), is_stock=True)

    def _watch(self, key: int, is_stock: bool) -> None:
        with _lock:
            if not _waiting:
                Optimizer.__getattribute__ = _trap  # type: ignore[method-assign, assignment]
            self._held.add(key)
            _waiting[key] = is_stock

    def release(self, is_last: bool = False) -> None:
        with _lock:
            for key in (released := self._held if is_last else self._held - {id(self)}):
                _waiting.pop(key, None)
            if released and not _waiting:
                del Optimizer.__getattribute__
            self._held = self._held - released
        self._unseen, self._storages = [], set()

    def may_change(self, storage: torch.UntypedStorage) -> bool:
        """Whether it belongs to a tensor that an optimizer or a scaler holds, whose call is held back."""
        while self._unseen:
            for value in object.__getattribute__(self._unseen.pop(), "__dict__").values():
                tensors = [each for _, each in containers.tensors_in(value, "") if each.layout is torch.strided]
                self._storages.update(each.untyped_storage() for each in tensors)
                self._unseen += [value] if isinstance(value, Optimizer) else []
        return storage in self._storages

    def step(self, step: Callable[..., Any], optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        """`step` is the class's own function, without the hooks that torch runs around it."""
        closure, loss = next(iter(args), None) or kwargs.get("closure"), None
        if callable(closure):
            if not _is_stock(step):
                return self._step_with_closure(step, optimizer, closure)
            with torch.enable_grad():
                loss, args, kwargs = closure(), (), {}
        self._hold(
            Update("step", optimizer, None), functools.partial(step, optimizer, *args, **kwargs), _is_stock(step)
        )
        return loss

    def scale(self, method: Callable[..., Any], scaler: GradScaler, /, *args: Any, **kwargs: Any) -> Any:
        """`method` is `unscale_`, `step` or `update`."""
        optimizer = None if method.__name__ == "update" else args[0] if args else kwargs["optimizer"]
        self.scalers.add(scaler)
        update, step = Update(method.__name__, optimizer, scaler), type(optimizer).step if optimizer else None
        invocation = self._hold(update, functools.partial(method, scaler, *args, **kwargs), _is_stock(step))
        if optimizer is not None and update.method == "step":
            # Whatever is wrapped around the optimizer's step would run late, and the step may look at what that does.
            if torch_compat.has_step_hooks(optimizer) or not torch_compat.has_plain_step(optimizer):
                with self._recorder.mode_off():
                    self._recorder.flush()
            torch_compat.note_step_for_schedulers(optimizer)
        return invocation.result

    def _hold(self, update: Update, function: Callable[[], Any], is_stock: bool) -> Invocation:
        recorder, optimizer = self._recorder, update.optimizer
        if recorder.gradients.is_in_backward:
            owner = type(optimizer or update.scaler).__name__
            what = f"`{update.method}` of a {owner} is called from a hook during backward"
            recorder.refuse(what, "Call it after `backward()`.")
        with recorder.mode_off():
            groups = optimizer.param_groups if optimizer else []
            parameters = [each for group in groups for each in group["params"]]
            recorder.gradients.settle_sparse(parameters)
            refs = [recorder.ref_of(each) for each in parameters if not is_wrapper(type(each)) or each.requires_grad]
            for ref in refs:
                if ref not in recorder.tape.inputs:
                    recorder.refuse(
                        "an optimizer updates a tensor that the step has just made", "Make both outside it."
                    )
                if optimizer and not is_stock and recorder.gradients.has_second_derivative(ref):
                    what = f"{type(optimizer).__name__} may need the gradients' graph, which a plan does not keep"
                    recorder.refuse(what, "Take second derivatives in the step, then detach each `.grad`.")
                recorder.gradients.use(ref)
            recorder.mark(Mark.UPDATE, update, refs)
        self._unseen += filter(None, (optimizer, update.scaler))
        recorder.tape.updates.append(invocation := Invocation(function, [(group, dict(group)) for group in groups]))
        if optimizer is not None and update.method == "step":
            self._watch(id(optimizer), is_stock)
        return invocation

    def _step_with_closure(self, step: Callable[..., Any], optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        """The optimizer decides when the model runs, as LBFGS does. Each run of the closure is a tape of its own."""
        recorder = self._recorder
        if not recorder.runner.is_alone:
            what = f"{type(optimizer).__name__} is given a closure, which works only in plain calls in one process"
            recorder.refuse(what, "Call the closure's body in the step, then `optimizer.step()`.")
        ambient = recorder.ambient()

        def recorded() -> Any:
            with recorder.listening(), ambient._replace(has_grad=torch.is_grad_enabled()).applied(recorder.device):
                loss = closure()
                with recorder.mode_off():
                    recorder.flush()
                    return recorder.cuts.value_of(loss)

        with recorder.mode_off():
            recorder.flush()
        with recorder.paused():
            return step(optimizer, recorded)


def _is_stock(step: object) -> bool:
    module = getattr(step, "__module__", "")
    return module.startswith("torch.optim.") and module != torch.optim.LBFGS.__module__
