"""Keeps a placed model callable in plain PyTorch, for evaluation and `generate`: values follow the weights."""

import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxplace.core import containers, torch_compat
from fxplace.core.homes import home_of
from fxplace.errors import PlacementError

_FOR_COPIES = "_fxplace_call"
_TAKE_LENGTHS_ON_THE_HOST = ("packed_sequence", "padded_sequence", "ctc_loss", "tensor_split", "lstm", "gru", "rnn_")
_IN_PLACE_OPERATORS = {
    f"__i{name}__" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
} | {"__setitem__", "__set__"}
_thread = threading.local()


def install(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        attributes = vars(module)
        if not isinstance(earlier := attributes.get(torch_compat.MODULE_CALL), _Call):
            attributes[torch_compat.MODULE_CALL] = attributes[_FOR_COPIES] = _Call(module, earlier)


def uninstall(modules: Iterable[nn.Module]) -> None:
    for attributes in map(vars, modules):
        attributes.pop(_FOR_COPIES, None)
        if isinstance(call := attributes.get(torch_compat.MODULE_CALL), _Call):
            attributes[torch_compat.MODULE_CALL] = call.earlier


def state_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class _Call:
    """It sits where `Module.compile` puts its function, so that the module gets no hooks and its pickle no import."""

    def __init__(self, module: nn.Module, earlier: Callable[..., Any] | None = None) -> None:
        self.earlier = earlier
        self._module = weakref.ref(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Call | None":
        """A copy of the module, such as an average of its weights, is spread over the same devices."""
        if (twin := memo.get(id(self._module()))) is None:
            return None
        call = vars(twin)[torch_compat.MODULE_CALL] = _Call(twin)
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        call = self.earlier or torch_compat.own_call(module)
        if getattr(_thread, "is_inside", False) or torch_compat.is_tracing():
            return call(*args, **kwargs)
        state, inputs = state_of(module), _tensors_in((args, kwargs))
        _require_weights(module, state)
        _thread.is_inside = True
        try:
            if len({each.device for each in (*state, *inputs)}) <= 1:
                return call(*args, **kwargs)
            with _FollowWeights(state):
                result = call(*args, **kwargs)
        finally:
            _thread.is_inside = False
        return _moved(result, inputs[0].device) if inputs else result


def _require_weights(module: nn.Module, state: list[Tensor]) -> None:
    for tensor in state:
        if tensor.is_meta and (home := home_of(tensor)):
            raise PlacementError(
                f'this {type(module).__name__} has weights on "{home.device}", in another process, so plain PyTorch '
                "cannot run it. Compile the evaluation too, with `fxplace.compile`, or call `step.gather()` on every "
                "rank first."
            )


class _FollowWeights(TorchFunctionMode):
    """Runs each op whose tensors are on several devices where its weights are."""

    def __init__(self, state: list[Tensor]) -> None:
        super().__init__()
        self._state = set(map(id, state))
        self._latest: torch.device | None = None
        """Where a weight was last used. Other values are drawn there, so that they move on and not back and forth."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        tensors = [each for each in torch_compat.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        weights = [each for each in tensors if id(each) in self._state]
        if weights and name != "__get__":
            # Batch norm writes to its statistics, which come first, without saying so.
            self._latest = (weights[0] if name.endswith("_norm") else max(weights, key=Tensor.numel)).device
        if len(devices := {each.device for each in tensors}) > 1:
            is_in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
            written = _tensors_in(kwargs.get("out", args[:1] if is_in_place else ()))
            if written:
                device = written[0].device
            else:
                device = self._latest if self._latest in devices else max(tensors, key=Tensor.numel).device
            keeps_lengths = any(word in name for word in _TAKE_LENGTHS_ON_THE_HOST)

            def move(tensor: Tensor) -> Tensor:
                return (
                    tensor if keeps_lengths and tensor.is_cpu and not tensor.is_floating_point() else tensor.to(device)
                )

            args, kwargs = torch_compat.tree_map_only(Tensor, move, (args, kwargs))
        return function(*args, **kwargs)


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    children = containers.children(value) if containers.is_container(value) else []
    return [tensor for _, child in children for tensor in _tensors_in(child)]


def _moved(value: Any, device: torch.device) -> Any:
    """An object that is not plain data, such as a KV cache, stays beside the layers that use it."""
    if isinstance(value, Tensor | nn.utils.rnn.PackedSequence):
        return value.to(device)  # type: ignore[arg-type]
    if not containers.is_container(value):
        return value
    items = containers.children(value)
    moved = [(key, _moved(child, device)) for key, child in items]
    return value if containers.same_children(items, moved) else containers.builder(value)(moved)
