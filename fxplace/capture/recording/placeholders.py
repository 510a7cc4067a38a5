"""What the step's Python holds in place of a tensor that is yet to be computed."""

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fxplace.capture.calls.forms import tensors_among
from fxplace.capture.calls.outcomes import TensorMeta
from fxplace.capture.recording.tape import Ref, Tape
from fxplace.core import torch_compat
from fxplace.errors import CaptureError

_PATIENCE_SECONDS = 5.0
"""A step that has recorded nothing for so long is taken to be waiting for the thread that waits for it."""


class _Thread(threading.local):
    recorder: Any = None


thread = _Thread()
"""Has the recorder whose step this thread is running, if any."""
_running: dict[Tape, int] = {}
_resolving = threading.RLock()


@contextlib.contextmanager
def running(tape: Tape) -> Iterator[None]:
    """While the tape is compiled or run, other threads wait for as long as that takes."""
    _running[tape] = threading.get_ident()
    try:
        yield
    finally:
        del _running[tape]


class Placeholder(Tensor):
    """It has the true shape and dtype, and no memory. After a flush the same object is an ordinary tensor."""

    _tape: Tape
    _ref: Ref

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        tape = self._tape
        tape.measured.setdefault(self._ref, len(tape.numbers))
        return tape.layouts[self._ref].shape

    @property
    def dtype(self) -> torch.dtype:  # type: ignore[override]
        return self._tape.layouts[self._ref].dtype

    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return self._tape.device

    def dim(self) -> int:
        return len(self._tape.layouts[self._ref].shape)

    ndim = property(dim)

    def size(self, dim: Any = None) -> Any:
        shape = self.shape
        return shape if dim is None else shape[dim]

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.untyped_storage()
        return Tensor.__reduce_ex__(self, protocol)  # type: ignore[no-untyped-call]

    def set_(self, *args: Any, **kwargs: Any) -> Any:
        """No function mode is told of it. `torch.load` calls it on an empty tensor."""
        self.untyped_storage()
        return Tensor.set_(self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Reached only where no recorder listens: in another thread, or after a call that did not finish."""
        for each in tensors_among((args, kwargs)):
            make_real(each)
        with torch_compat.without_subclasses():
            return function(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise CaptureError(f"`{op}` has reached a tensor that has no value yet. Call it on a result of the step.")


def new_placeholder(tape: Tape, ref: Ref, layout: TensorMeta) -> Placeholder:
    placeholder: Placeholder = torch_compat.hollow_tensor(
        Placeholder, layout.shape, layout.strides, layout.dtype, tape.device
    )
    placeholder._tape, placeholder._ref = tape, ref
    return placeholder


def become(placeholder: Any, real: Tensor) -> None:
    """`real` is used up."""
    torch_compat.swap_contents(placeholder, real)
    placeholder.__class__ = Tensor
    del placeholder._tape, placeholder._ref


def make_real(tensor: Any) -> None:
    """Another thread, such as a logger that is fed by a queue, waits for the step to get there."""
    progress, since = None, time.monotonic()
    while (tape := getattr(tensor, "_tape", None)) is not None and type(tensor) is Placeholder:
        if tape.resolve is not None:
            with _resolving:
                if type(tensor) is Placeholder:  # The tape may have ended since the test above.
                    tape.resolve(tensor)
        elif _running.get(tape, threading.get_ident()) != threading.get_ident() or len(tape.ops) != progress:
            progress, since = len(tape.ops), time.monotonic()
        elif time.monotonic() - since > _PATIENCE_SECONDS:
            raise CaptureError(
                f"{tape.line_of(tensor._ref)}: a tensor that is made here has no value "
                "until the step returns, and another thread or a signal handler uses it. Hand it over with "
                "`fxplace.effect`."
            )
        else:
            time.sleep(1e-3)
