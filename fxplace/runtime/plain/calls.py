"""Makes the calls of a placed model's modules follow its weights."""

import weakref
from collections.abc import Callable, Collection, Iterable
from typing import Any

from torch import Tensor, nn

from fxplace.core import torch_compat
from fxplace.runtime.plain.following import following, held_tensors, is_following, moved

_FOR_COPIES = "_fxplace_call"


def serve_plain_calls(modules: Iterable[nn.Module], device_types: Collection[str]) -> None:
    for module in modules:
        attributes = vars(module)
        if not isinstance(earlier := attributes.get(torch_compat.MODULE_CALL), _Call):
            attributes[torch_compat.MODULE_CALL] = attributes[_FOR_COPIES] = _Call(module, device_types, earlier)


def uninstall(modules: Iterable[nn.Module]) -> None:
    for attributes in map(vars, modules):
        attributes.pop(_FOR_COPIES, None)
        if isinstance(call := attributes.get(torch_compat.MODULE_CALL), _Call):
            attributes[torch_compat.MODULE_CALL] = call.earlier


def state_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


class _Call:
    """It sits where `Module.compile` puts its function, so that the module gets no hooks and its pickle no import."""

    def __init__(
        self, module: nn.Module, device_types: Collection[str], earlier: Callable[..., Any] | None = None
    ) -> None:
        self.earlier = earlier
        self._device_types = device_types
        self._module = weakref.ref(module)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Call | None":
        """A copy of the module, such as an average of its weights, is spread over the same devices."""
        if (twin := memo.get(id(self._module()))) is None:
            return None
        call = vars(twin)[torch_compat.MODULE_CALL] = _Call(twin, self._device_types)
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        assert module is not None
        call = self.earlier or torch_compat.own_call(module)
        if is_following() or torch_compat.is_tracing():
            return call(*args, **kwargs)
        state, inputs = state_of(module), held_tensors((args, kwargs))
        with following(state, inputs, self._device_types):
            result = call(*args, **kwargs)
        is_spread = inputs and any(each.device != inputs[0].device for each in (*state, *inputs))
        return moved(result, inputs[0].device) if is_spread else result
