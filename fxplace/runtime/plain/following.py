"""Runs each op whose tensors are on several devices where its weights are."""

import contextlib
import threading
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxplace.core import containers
from fxplace.runtime.downloads import call_and_wait
from fxplace.runtime.operands import on_one_device, operands_of
from fxplace.runtime.plain import autocast

_TAKE_LENGTHS_ON_THE_HOST = ("packed_sequence", "padded_sequence", "ctc_loss", "tensor_split", "lstm", "gru", "rnn_")
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__setitem__", "__set__"}
_thread = threading.local()


def is_following() -> bool:
    return getattr(_thread, "is_following", False)


@contextlib.contextmanager
def following(weights: list[Tensor], inputs: list[Tensor], device_types: Collection[str]) -> Iterator[None]:
    """`device_types` are the host's and those of the step's accelerators."""
    devices = {each.device for each in (*weights, *inputs)}
    # A trainer wraps `forward` in the accelerator's autocast, which must reach weights that are all on the host.
    watches_ops = len(devices) > 1 or (len(device_types) > 1 and devices == {torch.device("cpu")})
    _thread.is_following = True
    try:
        with (
            autocast.on_every_type(device_types) as spread,
            _FollowWeights(weights, spread) if watches_ops else contextlib.nullcontext(),
        ):
            yield
    finally:
        _thread.is_following = False


class _FollowWeights(TorchFunctionMode):
    def __init__(self, weights: list[Tensor], spread_autocast: Callable[[], None]) -> None:
        super().__init__()
        self._weights = set(map(id, weights))
        self._spread_autocast = spread_autocast
        self._latest: torch.device | None = None
        """Where a weight was last used. Other values are drawn there, so that they move on and not back and forth."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        self._spread_autocast()
        tensors = operands_of(args, kwargs)
        weights = [each for each in tensors if id(each) in self._weights]
        if weights and name != "__get__":
            # Batch norm writes to its statistics, which come first, without saying so.
            self._latest = (weights[0] if name.endswith("_norm") else max(weights, key=Tensor.numel)).device
        if len({each.device for each in tensors}) > 1:
            keeps_lengths = any(word in name for word in _TAKE_LENGTHS_ON_THE_HOST)

            def is_lengths(tensor: Tensor) -> bool:
                return keeps_lengths and tensor.is_cpu and not tensor.is_floating_point()

            args, kwargs = on_one_device((args, kwargs), written_by(name, args, kwargs), self._latest, is_lengths)
        return call_and_wait(function, args, kwargs)


def written_by(name: str, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return held_tensors(kwargs.get("out", args[:1] if is_in_place else ()))


def held_tensors(value: Any) -> list[Tensor]:
    return [tensor for _, tensor in containers.tensors_in(value, "")]


def moved(value: Any, device: torch.device) -> Any:
    """An object that is not plain data, such as a KV cache, stays beside the layers that use it."""
    if isinstance(value, Tensor | nn.utils.rnn.PackedSequence):
        return value.to(device)  # type: ignore[arg-type]
    if not containers.is_container(value):
        return value
    items = containers.children(value)
    changed = [(key, moved(child, device)) for key, child in items]
    return value if containers.same_children(items, changed) else containers.builder(value)(changed)
