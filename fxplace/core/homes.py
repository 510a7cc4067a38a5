"""Where each parameter and buffer lives. Every compiled step of a process shares this record."""

import gc
import itertools
import weakref
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import Tensor

from fxplace.core.script import Bindings

HOME_ATTRIBUTE = "_fxplace_home"
_steps: "weakref.WeakValueDictionary[int, object]" = weakref.WeakValueDictionary()
_step_numbers = itertools.count()


class Home(NamedTuple):
    device: str
    is_fixed: bool
    """While a step that trains it exists. Any other home gives way."""


def enrol(step: object) -> int:
    """A number by which a step fixes homes, for as long as it lives."""
    _steps[number := next(_step_numbers)] = step
    return number


# The record sits on the tensor because a weak reference would break `Module.to` and `load_state_dict` when
# they swap tensors. It holds only built-in types, and the owner's id, so copies and pickles inherit nothing.


def home_of(tensor: Tensor) -> Home | None:
    record = vars(tensor).get(HOME_ATTRIBUTE)
    return Home(record[1], any(map(_steps.__contains__, record[2]))) if record and record[0] == id(tensor) else None


def trainers_of(tensor: Tensor) -> tuple[int, ...]:
    return tuple(filter(_steps.__contains__, vars(tensor)[HOME_ATTRIBUTE][2])) if home_of(tensor) else ()


def inherited_homes(bindings: Bindings, step: int) -> dict[int, Home]:
    if any(set(trainers_of(tensor)) - {step} for tensor in bindings.tensors):
        gc.collect()  # A step that a notebook has replaced may live on in a cycle.
    return {slot: home for slot, tensor in enumerate(bindings.tensors) if (home := home_of(tensor))}


def may_live_on(tensor: Tensor, device: str) -> bool:
    record = vars(tensor).get(HOME_ATTRIBUTE)
    return not record or record[1] == device or not trainers_of(tensor)


def whereabouts(tensors: Sequence[Tensor]) -> list[object]:
    """Stays equal for as long as the tensors, their devices and their homes do. Far quicker than asking each."""
    return [(id(each), each.device, vars(each).get(HOME_ATTRIBUTE)) for each in tensors]


def set_home(tensor: Tensor, device: str | None, trainers: Collection[int] = ()) -> None:
    if device is None:
        vars(tensor).pop(HOME_ATTRIBUTE, None)
    else:
        vars(tensor)[HOME_ATTRIBUTE] = (id(tensor), device, tuple(trainers))
