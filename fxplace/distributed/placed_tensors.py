"""One rank's record of a placed tensor, with its gradient and optimizer state, between two calls."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.distributed.shells import GRAD_KEEPER, HOST, REMOTE, Remote, Shell, mixed_with, remote_of
from fxplace.distributed.snapshots import SNAPSHOT, Guarded, TensorSnapshot
from fxplace.distributed.state_server import Address, NotYet, ask
from fxplace.errors import FxplaceError, PeerError

DATA, GRAD = "data", "grad"
"""Two of a tensor's parts. Each of the others is the state of an optimizer, and has its name."""
MIXED = "The ranks may hold the state of different steps. Build the model again, and load a checkpoint."
_UNSEEN: Any = object()


@dataclass(eq=False)
class Round:
    """One call, or anything else that the ranks do to state together."""

    name: str
    """The same on every rank."""
    addresses: Sequence[Address]
    timeout: float
    accelerator: torch.device
    """This rank's, else its host."""
    changes: int = 0
    is_changing: bool = False
    """If it stays set, a change has failed halfway."""
    is_shown: bool = False
    is_over: bool = False
    is_doubtful: bool = False
    """Whether it has failed, and the ranks are not yet known to have stopped at the same change."""
    is_gather: bool = False
    ready: Sequence[Any] = ()
    """Events after the last writes on the GPUs."""

    def require_at(self, changes: int) -> None:
        """On behalf of another rank."""
        if not self.is_over and (not self.is_shown or self.changes < changes):
            raise NotYet
        if self.is_changing or self.changes != changes:
            raise PeerError(f"which stopped at another point of the last call. {MIXED}")

    def require_whole(self) -> None:
        if self.is_over and self.is_changing:
            raise PeerError(f"the last call failed while it was changing this rank's state. {MIXED}")
        for rank, address in enumerate(self.addresses if self.is_doubtful else ()):
            what = f"the last call failed, and its state cannot be trusted without rank {rank}"
            ask(address, what, [self.name, self.changes], self.timeout)
        self.is_doubtful = False


class Placed:
    def __init__(self, tensor: Tensor, name: str, round: Round, position: int) -> None:
        self.tensor, self.name, self.round, self.position = weakref.ref(tensor), name, round, position
        self.snapshots: dict[str, Any] = {}
        """At its home: each part, with a snapshot in place of every tensor."""
        self.home = 0
        self._remote: Remote | None = None
        """Elsewhere: what stands for the home's data."""
        self._assigned: Remote | None = None
        """What `.data` is now."""
        self._grad: Tensor | None = _UNSEEN
        self._remotes: dict[tuple[str, str], Remote] = {}
        """Of the other parts."""
        self.shown_state: dict[str, Any] = {}
        """The optimizer state that has been put in this rank's optimizers. None if they have replaced it unread."""
        self._class: Any = type(tensor)

    @property
    def is_elsewhere(self) -> bool:
        return self._remote is not None

    # At its home

    def take_snapshots(self, parts: Mapping[str, Any], may_share_lazily: bool) -> None:
        def take(value: Any) -> Any:
            if isinstance(value, Tensor):
                return TensorSnapshot(value, may_share_lazily)
            if type(value) is dict:  # This runs on every call, and `tree_map` is slow.
                return {key: take(each) for key, each in value.items()}
            return torch_compat.tree_map_only(Tensor, take, value) if isinstance(value, tuple | list | dict) else value

        self.snapshots = {part: take(value) for part, value in parts.items()}
        self.leave("and that data has since come to this one")

    def answer(self, part: str, path: str | None) -> Any:
        """One tensor of a part. With no `path`, the part with `meta` tensors, and the paths of those on the host."""
        for event in self.round.ready:
            event.synchronize()
        leaves = torch_compat.leaves_by_path(value := self.snapshots.get(part))
        if path is not None:
            return found.read() if isinstance(found := leaves.get(path), TensorSnapshot) else None
        on_host = [key for key, each in leaves.items() if isinstance(each, TensorSnapshot) and each.is_on_host]
        return torch_compat.tree_map_only(TensorSnapshot, TensorSnapshot.form, value or {}), on_host

    def as_last_left(self, part: str) -> Any:
        return torch_compat.tree_map_only(TensorSnapshot, TensorSnapshot.read, self.snapshots.get(part, {}))

    def spare_the_device(self, *parts: str) -> None:
        for snapshot in _snapshots_in({part: self.snapshots.get(part) for part in parts or self.snapshots}):
            snapshot.set_apart()

    def release(self) -> list[Tensor]:
        """Nothing that this rank has seen or written counts any longer. Returns the tensors that had snapshots."""
        taken, self.snapshots = _snapshots_in(self.snapshots), {}
        if self._remote is not None:
            for remote in (self._remote, *self._remotes.values()):
                remote.forget()
            if grad := self._remotes.pop((GRAD, ""), None):
                grad.expire("a gradient from before the last call")
            self._assigned, self._grad = self._remote, _UNSEEN
            self.shown_state.clear()
        return [each.release() for each in taken]

    # Elsewhere

    def stand_in(self, tensor: Tensor, home: int, is_on_host: bool) -> None:
        self.home, device = home, HOST if is_on_host else self.round.accelerator
        if self._remote is None:
            self._remote = self._assigned = Remote(tensor, device, functools.partial(self._fetch, DATA, ""))
        self._remote.device = device

    def leave(self, reason: str) -> None:
        if self._remote is not None:
            for remote in (self._remote, *self._remotes.values()):
                remote.expire(reason)
            self._remote, self._assigned, self._remotes = None, None, {}

    def _fetch(self, part: str, path: str | None) -> Any:
        round = self.round
        if not round.is_shown:
            raise FxplaceError(f"`{self.name}` cannot be read in the middle of a call. Read it between calls.")
        round.require_whole()
        request = [round.name, round.changes, self.position, part, path]
        return ask(round.addresses[self.home], f"`{self.name}` lives on rank {self.home}", request, round.timeout)

    def _shell(self, part: str, path: str, form: Tensor, device: torch.device) -> Tensor:
        """One that an earlier `state_dict()` holds stays a live view, as in eager."""
        fresh = Remote(form, device, functools.partial(self._fetch, part, path))
        remote = self._remotes.setdefault((part, path), fresh)
        remote.form = fresh.form
        return remote.shell()

    def view(self) -> Tensor:
        assert self._assigned is not None
        return self._assigned.shell()

    @property
    def grad(self) -> Tensor | None:
        if self._grad is _UNSEEN:
            form = self._own_grad()
            self._grad = None if form is None else self._shell(GRAD, "", form, self.view().device)
        return self._grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        with torch_compat.without_subclasses():
            form = None if value is None else torch.empty(value.shape, dtype=value.dtype, device="meta")
            vars(torch_compat.TensorBase)["grad"].__set__(self.tensor(), form)
        self._grad = value

    def _own_grad(self) -> Tensor | None:
        with torch_compat.without_subclasses():
            return vars(torch_compat.TensorBase)["grad"].__get__(self.tensor())  # type: ignore[no-any-return]

    def fetch_state(self, name: str) -> dict[str, Any]:
        """An optimizer's, with a shell for each tensor."""
        outline, on_host = self._fetch(name, None)
        paths = {id(leaf): path for path, leaf in torch_compat.leaves_by_path(outline).items()}

        def shell(form: Tensor) -> Tensor:
            path = paths[id(form)]
            return self._shell(name, path, form, HOST if path in on_host else self.round.accelerator)

        state: dict[str, Any] = torch_compat.tree_map_only(Tensor, shell, outline)
        self.shown_state[name] = torch_compat.leaves_by_path(state)
        return state

    def writes(self, optimizers: Mapping[str, Optimizer]) -> dict[str, Any]:
        """The parts that this rank has changed. Every rank's dropped gradients show in the choice of a plan."""
        if (remote := self._remote) is None:
            return {}
        found: dict[str, Any] = {}
        if self._assigned is not remote or remote.is_written:
            found[DATA] = self.view()
        if isinstance(self._grad, Tensor) and not self._is_untouched(self._grad, GRAD, ""):
            found[GRAD] = self._grad
        for (name, _), each in list(self._remotes.items()):
            if name in optimizers and name not in self.shown_state and each.is_written:
                optimizers[name].state[self.tensor()] = self.fetch_state(name)  # type: ignore[index]
        for name, shown in self.shown_state.items():
            if name in optimizers:
                leaves = torch_compat.leaves_by_path(state := optimizers[name].state.get(self.tensor(), {}))  # type: ignore[arg-type]
                is_same = shown is not None and leaves.keys() == shown.keys()
                if not is_same or not all(
                    self._is_untouched(leaf, name, path) if isinstance(leaf, Tensor) else leaf is shown[path]
                    for path, leaf in leaves.items()
                ):
                    found[name] = dict(state)
        return found

    def _is_untouched(self, tensor: Tensor, part: str, path: str) -> bool:
        remote = self._remotes.get((part, path))
        return isinstance(tensor, Shell) and remote_of(tensor) is remote and not remote.is_written

    def let_go_of_old_data(self) -> None:
        """After `old = p.data; p.data = new`, `old` keeps its value. Call while the home still has that."""
        if (remote := self._remote) is not None and self._assigned is not remote:
            remote.write(remote.hold())
            tensor = self.tensor()
            assert tensor is not None
            torch_compat.replace_data(tensor, torch.empty_like(tensor))
            self._remote = Remote(tensor, remote.device, remote.fetch)

    # Its class

    def reveal(self) -> None:
        if (tensor := self.tensor()) is None or isinstance(tensor, Shell | Guarded):
            return
        if self._remote is not None:
            self._class = type(tensor)
            vars(tensor)[REMOTE], vars(tensor)[GRAD_KEEPER] = self._assigned, self
            tensor.__class__ = mixed_with(Shell, self._class)
        elif DATA in self.snapshots and self.snapshots[DATA].is_alias:
            vars(tensor)[SNAPSHOT] = self.snapshots[DATA], type(tensor)
            tensor.__class__ = mixed_with(Guarded, type(tensor))

    def conceal(self) -> None:
        """Within a call, a tensor that lives elsewhere is a plain `meta` tensor."""
        if isinstance(tensor := self.tensor(), Shell):
            if isinstance(self._grad, Tensor):  # `Module.to` may have given it another dtype.
                self.grad = self._grad
            self._assigned, _ = vars(tensor).pop(REMOTE), vars(tensor).pop(GRAD_KEEPER)
            tensor.__class__ = self._class
        elif isinstance(tensor, Guarded):
            _, tensor.__class__ = vars(tensor).pop(SNAPSHOT)


def _snapshots_in(value: Any) -> list[TensorSnapshot]:
    if type(value) is dict:
        return [each for child in value.values() for each in _snapshots_in(child)]
    leaves = torch_compat.tree_leaves(value) if isinstance(value, tuple | list | dict) else [value]
    return [each for each in leaves if isinstance(each, TensorSnapshot)]
