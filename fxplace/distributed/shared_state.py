"""All the state that this process has placed across ranks. Between calls, any rank can read and write any of it."""

import contextlib
import functools
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxplace.config.devices import device_of
from fxplace.core import torch_compat
from fxplace.core.homes import home_of
from fxplace.core.live_optimizers import parameters_of
from fxplace.core.machine.streams import current_stream, has_streams
from fxplace.distributed.placed_tensors import DATA, GRAD, MIXED, Placed, Round
from fxplace.distributed.snapshots import end_sharing
from fxplace.distributed.state_server import StateServer
from fxplace.errors import PeerError

optimizers: "weakref.WeakValueDictionary[str, Optimizer]" = weakref.WeakValueDictionary()
"""By names that every rank gives them alike."""
_placed: dict[int, Placed] = {}
"""By the tensor's `id`."""
_rounds: dict[str, tuple[Round, dict[int, Placed]]] = {}
"""What other ranks may ask for. It outlasts the tensors, since rank 0 may be saving what this rank has dropped."""
_lock = threading.RLock()
_callers: list[int] = []
"""The threads that are in a call."""


@functools.cache
def server() -> StateServer:
    return StateServer(_answer, lambda: bool(_callers))


def _answer(name: str, changes: int, position: int | None = None, *which: Any) -> Any:
    round, members = _rounds.get(name, (None, {}))
    if round is None:
        raise PeerError(f"which has dropped it, or has no record of the last call. {MIXED}")
    round.require_at(changes)
    if position is not None and position not in members:
        raise PeerError("which has dropped it.")
    return None if position is None else members[position].answer(*which)


def record_of(tensor: object) -> Placed | None:
    placed = _placed.get(id(tensor))
    return placed if placed and placed.tensor() is tensor else None


def is_in_a_call() -> bool:
    return threading.get_ident() in _callers


@contextlib.contextmanager
def in_a_call(is_in: bool) -> Iterator[None]:
    """In a call, shells are plain `meta` tensors. Its effects step out of it, to see them as the user's loop does."""
    _count_caller(_callers.append if is_in else _callers.remove)
    try:
        yield
    finally:
        _count_caller(_callers.remove if is_in else _callers.append)


def _count_caller(change: Callable[[int], None]) -> None:
    with _lock:
        change(threading.get_ident())
        for placed in list(_placed.values()):
            placed.conceal() if _callers else placed.reveal()
        for name, optimizer in list(optimizers.items()):
            _own_state(name, optimizer).__class__ = OwnState if _callers else LazyState


def drop_the_dead() -> None:
    """Call when every rank is known to be in a call."""
    with _lock:
        for name, (_, members) in list(_rounds.items()):
            for position in [position for position, each in members.items() if each.tensor() is None]:
                members.pop(position).leave("and that tensor is gone")
            if not members:
                del _rounds[name]
        for key in [key for key, each in _placed.items() if each.tensor() is None]:
            del _placed[key]


def open_round(round: Round, tensors: Mapping[Tensor, str]) -> None:
    """`tensors` have their names. It also adds to a round that is open."""
    with _lock:
        members = _rounds.setdefault(round.name, (round, {}))[1]
        release([placed for tensor in tensors if (placed := record_of(tensor))])
        for position, (tensor, name) in enumerate(tensors.items(), start=max(members, default=-1) + 1):
            if placed := record_of(tensor):
                _rounds[placed.round.name][1].pop(placed.position)
                placed.round, placed.position = round, position
            members[position] = _placed[id(tensor)] = placed or Placed(tensor, name, round, position)
        drop_the_dead()


def members_of(round: Round) -> list[Placed]:
    return list(_rounds.get(round.name, (round, {}))[1].values())


def release(records: list[Placed]) -> None:
    for placed in records:
        for name in placed.shown_state.keys() & optimizers.keys() if placed.shown_state else ():
            optimizers[name].state.pop(placed.tensor(), None)  # type: ignore[arg-type]
    for tensor in [tensor for placed in records for tensor in placed.release()]:
        end_sharing(tensor)


def show(round: Round, may_share_lazily: bool = True) -> None:
    """Let the other ranks read what lives here, as it is now."""
    devices = set()
    with _lock, torch.inference_mode(False), torch_compat.without_subclasses():
        states = [(name, each.state) for name, each in optimizers.items()]
        for placed in members_of(round):
            if (tensor := placed.tensor()) is None:
                continue
            if (home := home_of(tensor)) is None:
                placed.leave("and that data has since come to this one")
                del _placed[id(tensor)], _rounds[round.name][1][placed.position]
            elif tensor.is_meta:
                device = device_of(home.device)
                placed.stand_in(tensor, device.rank or 0, device.is_host)
            else:
                parts = {name: state[tensor] for name, state in states if tensor in state}
                placed.take_snapshots({DATA: tensor, GRAD: tensor.grad, **parts}, may_share_lazily)
                devices.add(tensor.device)
        round.ready = [current_stream(device).record_event() for device in devices if has_streams(device)]
        round.is_shown = True


class OwnState(defaultdict[Tensor, Any]):
    """An optimizer's `state`. Its copies and pickles are plain."""

    name: str
    optimizer: "weakref.ref[Optimizer]"

    def __reduce__(self) -> Any:
        return defaultdict, (dict,), None, None, iter(self.items())

    def copy(self) -> Any:
        return defaultdict(dict, self.items())

    __copy__ = copy


class LazyState(OwnState):
    """At its first use after a call, it gets the entries of the parameters that live elsewhere."""

    def fill(self) -> None:
        optimizer = self.optimizer()
        for parameter in parameters_of(optimizer) if optimizer else ():
            placed = record_of(parameter)
            if placed and placed.is_elsewhere and self.name not in placed.shown_state:
                dict.update(self, {parameter: state} if (state := placed.fetch_state(self.name)) else {})
        self.__class__ = OwnState  # type: ignore[assignment]


def _after_filling(name: str) -> Callable[..., Any]:
    def method(state: LazyState, *args: Any, **kwargs: Any) -> Any:
        state.fill()
        return getattr(state, name)(*args, **kwargs)

    return method


for _name in ("getitem", "setitem", "delitem", "contains", "iter", "reversed", "len", "eq", "ne", "or", "ior", "repr"):
    setattr(LazyState, f"__{_name}__", _after_filling(f"__{_name}__"))
for _name in ("get", "keys", "values", "items", "pop", "popitem", "setdefault", "update", "clear"):
    setattr(LazyState, _name, _after_filling(_name))


def follow(name: str, optimizer: Optimizer) -> None:
    """It must hold no state of parameters that live elsewhere."""
    optimizers[name] = optimizer
    optimizer.state = state = OwnState(dict, optimizer.state)
    state.name, state.optimizer = name, weakref.ref(optimizer)


def _own_state(name: str, optimizer: Optimizer) -> Any:
    """`load_state_dict` replaces the whole table, which counts as a write to every entry."""
    if not isinstance(optimizer.state, OwnState):
        for placed in filter(None, map(record_of, parameters_of(optimizer))):
            placed.shown_state.update({name: None} if placed.is_elsewhere else {})
        follow(name, optimizer)
    return optimizer.state
