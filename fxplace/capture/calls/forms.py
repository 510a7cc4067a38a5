"""A torch call with holes for its tensors and numbers, and the settings that enclose it."""

import contextlib
import enum
import math
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fxplace.config.devices import Devices
from fxplace.core import torch_compat
from fxplace.core.kernel_flags import Flags
from fxplace.core.wrappers import Wrapping, is_wrapper, parts_of

Number = int | float


class Mark(enum.Enum):
    """What the tape holds besides torch calls."""

    INPUT = enum.auto()
    ALIAS = enum.auto()
    """A tensor whose shape or history has been changed in place."""
    FIX_DRAW = enum.auto()
    """Python has seen what an earlier op draws, so that op gives these tensors."""
    GET_GRAD = enum.auto()
    SET_GRAD = enum.auto()
    HOOK = enum.auto()
    ATTACH = enum.auto()
    """Makes the results of a custom function's forward depend on its inputs."""
    UPDATE = enum.auto()
    """A call of an optimizer or a scaler."""
    CHECKPOINT = enum.auto()
    BACKWARD = enum.auto()
    CALLBACK = enum.auto()
    """What a hook, or a custom function's backward, does."""
    END = enum.auto()
    """Closes the latest open checkpoint, backward or callback."""


OPENING = (Mark.CHECKPOINT, Mark.BACKWARD, Mark.CALLBACK)


class Hole(enum.Enum):
    TENSOR = enum.auto()
    INT = enum.auto()
    FLOAT = enum.auto()


class Nested(NamedTuple):
    kind: Any
    """What makes the value from its parts."""
    parts: tuple[Any, ...]


class Constant:
    """Tells 1 from True, and 0.0 from -0.0. A NaN equals itself."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self._key = (type(value), repr(value) if isinstance(value, float | complex) else value)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and self._key == other._key

    def __repr__(self) -> str:
        """The same in every process."""
        is_plain = isinstance(self.value, float | complex | bool | torch.dtype)
        return repr(self.value) if is_plain else type(self.value).__name__


class SavedTensorHooks:
    """They are often made anew for each call, so they are known by their code and what it closes over."""

    def __init__(self, pack: Any, unpack: Any) -> None:
        self.pair = pack, unpack
        self._key = tuple(map(_behaviour, self.pair))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SavedTensorHooks) and self._key == other._key


def _behaviour(hook: Any) -> object:
    if not isinstance(hook, types.FunctionType):
        return getattr(hook, "__func__", type(hook))
    cells = [each.cell_contents for each in hook.__closure__ or ()]
    return hook.__code__, *(each if isinstance(each, Number | str | torch.dtype) else type(each) for each in cells)


class Ambient(NamedTuple):
    has_grad: bool
    autocast: torch.dtype | None = None
    default_dtype: torch.dtype = torch.float32
    pin: Devices | None = None
    hooks: SavedTensorHooks | None = None
    flags: Flags | None = None
    """Only for calls whose kernels depend on them."""

    @contextlib.contextmanager
    def applied(self, device: torch.device) -> Iterator[None]:
        """All that is local to a thread, for ops on `device`."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            if self.autocast or torch_compat.is_any_autocast_enabled():
                stack.enter_context(torch_compat.autocast_as(device.type, self.autocast))
            if self.default_dtype is not torch.get_default_dtype():
                stack.callback(torch.set_default_dtype, torch.get_default_dtype())
                torch.set_default_dtype(self.default_dtype)
            yield


class Form:
    """Known by identity: a step makes each only once."""

    __slots__ = ("ambient", "arguments", "function", "keywords")

    def __init__(self, function: Any, arguments: Any, keywords: tuple[Any, ...], ambient: Ambient) -> None:
        """For a `Mark`, `arguments` is whatever else that needs."""
        self.function, self.arguments, self.keywords, self.ambient = function, arguments, keywords, ambient

    @property
    def name(self) -> str:
        if isinstance(self.function, Mark):
            return self.function.name
        return str(getattr(self.function, "__name__", type(self.function).__name__))

    @property
    def has_wrappers(self) -> bool:
        return not isinstance(self.function, Mark) and _has_wrappers((*self.arguments, *dict(self.keywords).values()))

    def filled(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        next_tensor, next_number = iter(tensors).__next__, iter(numbers).__next__

        def fill(part: Any) -> Any:
            if type(part) is Nested:
                inner = list(map(fill, part.parts))
                return slice(*inner) if part.kind is slice else part.kind(inner)
            return part.value if type(part) is Constant else next_tensor() if part is Hole.TENSOR else next_number()

        return list(map(fill, self.arguments)), {name: fill(part) for name, part in self.keywords}

    def __repr__(self) -> str:
        """The same in every process."""
        return self.name if isinstance(self.function, Mark) else f"{self.name}{self.arguments}{self.keywords}"


def _has_wrappers(parts: Sequence[Any]) -> bool:
    return any(type(each.kind) is Wrapping or _has_wrappers(each.parts) for each in parts if type(each) is Nested)


def is_hole(number: float) -> bool:
    """Two lists of such floats are the same if they are equal."""
    return math.isfinite(number) and (number != 0 or math.copysign(1, number) > 0)


def template_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    return tuple(map(_template, args)), tuple((name, _template(value)) for name, value in kwargs.items())


def _template(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if is_wrapper(type(value)):
        return Nested(Wrapping(value), (Hole.TENSOR,) * len(parts_of(value)))
    if isinstance(value, Tensor | np.ndarray):
        return Hole.TENSOR
    if type(value) is int:
        return Hole.INT
    if type(value) is float and is_hole(value):
        return Hole.FLOAT
    if type(value) is slice:
        return Nested(slice, tuple(map(_template, (value.start, value.stop, value.step))))
    if isinstance(value, tuple | list | range):
        return Nested(tuple if isinstance(value, tuple) else list, tuple(map(_template, value)))
    return Constant(value)


def map_arguments(function: Any, value: Any) -> Any:
    """Unlike torch's pytrees, it looks into slices."""
    if type(value) is slice:
        return slice(function(value.start), function(value.stop), function(value.step))
    if isinstance(value, tuple | list):
        parts = [map_arguments(function, each) for each in value]
        return parts if isinstance(value, list) else tuple(parts)
    if type(value) is dict:
        return {name: map_arguments(function, each) for name, each in value.items()}
    return function(value)


def tensors_among(value: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_arguments(lambda each: isinstance(each, Tensor) and found.append(each), value)  # type: ignore[func-returns-value]
    return found
