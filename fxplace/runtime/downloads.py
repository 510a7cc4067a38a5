"""Makes the host wait for what torch, or a model, fetches from an accelerator with `non_blocking=True`.

Such code means the copy for a GPU, where the stream orders it. If a weight or a loss lies on the host instead, a host
kernel reads the copy at once, before it has arrived.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fxplace.core.machine.streams import synchronize

_SOURCE_POSITIONS: dict[Any, int] = {Tensor.to: 0, Tensor.type: 0, Tensor.copy_: 1}


def call_and_wait(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if function in _SOURCE_POSITIONS and isinstance(result, Tensor) and result.is_cpu:
        source = (*args, *kwargs.values())[_SOURCE_POSITIONS[function]]
        if isinstance(source, Tensor):
            synchronize(source.device)
    return result


class WaitingForDownloads(TorchFunctionMode):
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_and_wait(function, args, kwargs or {})
