"""Where each parameter and buffer lives. Every compiled step of a process shares this record."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fxplace.core.script import Bindings

HOME_ATTRIBUTE = "_fxplace_home"


class Home(NamedTuple):
    device: str
    is_fixed: bool
    """Set by a training plan. A home that an evaluation plan chose gives way to any other."""


# The record sits on the tensor because a weak reference would break `Module.to` and `load_state_dict` when
# they swap tensors. It holds only built-in types, and the owner's id, so copies and pickles inherit nothing.


def home_of(tensor: Tensor) -> Home | None:
    record = vars(tensor).get(HOME_ATTRIBUTE)
    return Home(record[1], record[2]) if record and record[0] == id(tensor) else None


def inherited_homes(bindings: Bindings) -> dict[int, Home]:
    return {slot: home for slot, tensor in enumerate(bindings.tensors) if (home := home_of(tensor))}


def fixed_device(tensor: Tensor) -> str | None:
    record = vars(tensor).get(HOME_ATTRIBUTE)
    return record[1] if record and record[2] and record[0] == id(tensor) else None


def whereabouts(tensors: Sequence[Tensor]) -> list[object]:
    """Stays equal for as long as the tensors, their devices and their homes do. Far quicker than asking each."""
    return [(id(each), each.device, vars(each).get(HOME_ATTRIBUTE)) for each in tensors]


def set_home(tensor: Tensor, home: Home | None) -> None:
    if home is None:
        vars(tensor).pop(HOME_ATTRIBUTE, None)
    else:
        vars(tensor)[HOME_ATTRIBUTE] = (id(tensor), *home)
