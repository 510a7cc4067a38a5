"""What libraries do to a model on its first use. It is done for real between two traces, as eager would have."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from fxplace.capture.python.state_tracker import StateTracker


class FirstUse:
    def __init__(self, tracker: StateTracker) -> None:
        self.pending: list[Callable[[], Any]] = []
        self._tracker = tracker

    def install_hooks(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """transformers hooks its layers when their outputs are first asked for."""
        self.pending.append(functools.partial(original, *args, **kwargs))
        self._tracker.unread.restart()

    def fake_quantize(self, original: Any, module: Any, input: torch.Tensor) -> Any:
        """An observer of channels sizes its buffers by its first input."""
        if module.is_per_channel and not module.activation_post_process.min_val.numel():
            self.pending.append(functools.partial(_size_buffers, module, int(input.shape[module.ch_axis])))
            return input
        return original(module, input)


def _size_buffers(module: Any, channels: int) -> None:
    observer = module.activation_post_process
    starts = ((observer.min_val, torch.inf), (observer.max_val, -torch.inf), (module.scale, 1), (module.zero_point, 0))
    for buffer, start in starts:
        buffer.resize_(channels).fill_(start)
