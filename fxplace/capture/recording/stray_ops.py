"""Catches the ops that get past the function mode, as those of TorchScript and of C++ extensions do."""

from typing import TYPE_CHECKING, Any

import torch

from fxplace.capture.calls import forms
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder


class StrayOps(torch_compat.TorchDispatchMode):
    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, kwargs = self._recorder, kwargs or {}
        with torch_compat.without_function_modes():
            tensors = forms.tensors_among((args, kwargs))
            needs_grad = any((recorder.layout_of(each) or each).requires_grad for each in tensors)
            if not (needs_grad or any(type(each) is Placeholder or recorder.is_pending(each) for each in tensors)):
                return op(*args, **kwargs)
            if op.overloadpacket is torch.ops.aten.set_:
                return recorder.run_for_real(op, args, kwargs)
            if needs_grad and recorder.had_grad and not (torch.is_grad_enabled() or torch.is_inference_mode_enabled()):
                what = f"an autograd function in C++ runs `{op}`, and its backward cannot be recorded"
                recorder.refuse(what, "Register it with `torch.library`, or run it outside the step.")
            with torch_compat.with_plain_dispatch():
                return recorder.record(op, args, kwargs)
