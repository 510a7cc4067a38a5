"""The other processes of a step: how to reach them, and what to raise when one of them fails."""

import contextlib
import io
import os
import time
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from fxplace.config.devices import Devices, device_of, is_present
from fxplace.core import torch_compat
from fxplace.core.machine.streams import current_stream, selecting
from fxplace.distributed import communicators, rendezvous
from fxplace.distributed.communicators import Communicator
from fxplace.distributed.process_groups import ProcessGroups, give_way
from fxplace.distributed.watchdog import Watchdog
from fxplace.errors import PeerError, PlacementError

_HOST = torch.device("cpu")
_FAILED = 3
"""The last column of a barrier's table. Those before it are for the caller."""
_POLL_SECONDS = 1e-4


class _Broken(Exception):
    """A message did not get through."""


class Wire(NamedTuple):
    """The connection for exchanges among some devices."""

    group: Any
    ranks: Sequence[int]
    device: torch.device
    """Where this rank's buffers must lie."""
    calling: contextlib.AbstractContextManager[Any]
    """To be held while the group is called."""


class Peers:
    def __init__(self, devices: Devices, group: Any, timeout: float) -> None:
        group = group or rendezvous.default_group(timeout)
        rendezvous.choose_interface()
        self.rank: int = dist.get_rank(group)
        if self.rank < 0:
            raise PlacementError(f"rank {dist.get_rank()} is not in `group`. Call the step only on the group's ranks.")
        self.size: int = dist.get_world_size(group)
        self._everyone = tuple(range(self.size))
        store, self._group_name = torch_compat.store_of(group), group.group_name
        self.name = rendezvous.fresh_name(store, self.rank, self.size, timeout)
        """Of this step, on every rank."""
        store = torch_compat.prefixed(store, self.name)
        # Finding the culprit takes a moment too, and the error is due within the timeout.
        grace = min(2.0, timeout / 5)
        self._patience = timeout - 2 * grace
        self._groups = ProcessGroups(store, self.rank, self._patience)
        self._own_gpus = [
            name for name in devices if (device_of(name).type, device_of(name).rank) == ("cuda", self.rank)
        ]
        self._gpu_ids: dict[str, str] = {}
        """For each GPU that NCCL can reach, what NCCL knows it by."""
        self._openings: Counter[Devices] = Counter()
        self._claimed: list[Communicator] = []
        self._claims = contextlib.ExitStack()
        self._arrivals: dict[torch.device, Any] = {}
        """For each GPU, an event after the last message that it has received."""
        self._death: str | None = None
        self.is_quiet = False
        """Whether no message is under way, and the next thing that every rank waits for is a barrier."""
        self._listening: dict[int, tuple[Any, NDArray[np.int64]]] = {}
        """For each round of the next barrier, by its distance, the receive and its buffer."""
        # A clone, because a store serves one thread at a time, and connecting blocks it.
        self._watchdog = Watchdog(store.clone(), self.rank, self.size, grace, on_alarm=self._groups.sever)
        weakref.finalize(self, _close, self._watchdog, self._groups, self._listening)

    def connect(self) -> None:
        """Wait for every rank to reach its first call."""
        with self.talking_to(None):
            self._watchdog.wait_for_all(self._patience)
        try:
            self._groups.among("gloo", self._everyone)
        except RuntimeError as error:
            raise PeerError(
                f"rank {self.rank} could not connect to the others ({error}). If they are running, set "
                f"{rendezvous.INTERFACE} to the network interface that joins their hosts."
            ) from error
        self._listen()
        reachable = filter(is_present, self._own_gpus) if dist.is_nccl_available() else ()
        for table in self.all_gather({name: _gpu_id(device_of(name).torch) for name in reachable}):
            self._gpu_ids |= table

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        if self._death is not None:
            raise PeerError(f"this step is dead: {self._death} Restart from a checkpoint.")
        try:
            yield
        except _Broken as broken:
            self.give_up(broken)
            self._death = self._watchdog.verdict(str(broken))
            raise PeerError(self._death) from broken.__cause__
        except BaseException as error:
            if self.is_quiet and isinstance(error, Exception) and self._have_all_failed():
                raise
            self._death = self._describe(error)
            self.give_up(error)
            self._watchdog.verdict("the other ranks")
            raise
        finally:
            self._claimed.clear()
            self._claims.close()

    @property
    def is_dead(self) -> bool:
        return self._death is not None

    def _have_all_failed(self) -> bool:
        """An error that every rank raises at the same point leaves nothing half done, so the step can go on."""
        with contextlib.suppress(_Broken, KeyboardInterrupt):
            return bool(self._meet([], has_failed=True)[:, _FAILED].all())
        return False

    def give_up(self, error: BaseException | None) -> None:
        self._watchdog.raise_alarm(None if error is None or isinstance(error, _Broken) else self._describe(error))
        self._groups.sever()

    def _describe(self, error: BaseException) -> str:
        culprit = "" if isinstance(error, PeerError) else f"rank {self.rank} raised {type(error).__name__}: "
        return f"{culprit}{error}".rstrip(":. ") + "."

    @contextlib.contextmanager
    def talking_to(self, peer: int | None) -> Iterator[None]:
        """Only torch.distributed's own calls belong in here: any error counts as a lost connection."""
        self._watchdog.waits.append(None)
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TimeoutError) as error:
            raise _Broken("the other ranks" if peer is None else f"rank {peer}") from error
        self._watchdog.waits.pop()

    def wire(self, devices: Devices, is_direct: bool) -> Wire:
        """`is_direct` if the plan has these GPUs on a communicator. A gloo group is connected on first use."""
        ranks = sorted(device_of(name).rank or 0 for name in devices)
        if is_direct and (communicator := self._groups.communicators.get(devices)):
            return Wire(communicator.backend, ranks, self._own_gpu(devices), communicator.enqueuing)
        members = self._everyone if len(ranks) == 2 else ranks
        with self.talking_to(None):
            return Wire(self._groups.among("gloo", members), members, _HOST, contextlib.nullcontext())

    def _own_gpu(self, devices: Devices) -> torch.device:
        return next(device_of(name).torch for name in devices if name in self._own_gpus)

    def _suits_nccl(self, devices: Devices) -> bool:
        """It refuses two ranks on one GPU."""
        return len({self._gpu_ids[name] for name in devices if name in self._gpu_ids}) == len(devices)

    def is_connected(self, gpus: Devices) -> bool:
        """Not at first, nor after another step has failed on the same communicator."""
        communicator = self._groups.communicators.get(gpus)
        return communicator.is_open if communicator else not self._suits_nccl(gpus)

    def connect_gpus(self, gpus: Devices) -> None:
        """All of their ranks must call it, in the same order. They take another step's communicator if all have it."""
        if not self._suits_nccl(gpus):
            return
        ranks, purpose = sorted(device_of(name).rank or 0 for name in gpus), (self._group_name, gpus, self._patience)
        found = communicators.open_for(purpose)
        # NCCL's rendezvous has no timeout and cannot be aborted, so nobody enters it before all are at its door.
        names = {self.share(found and found.name, rank, ranks) for rank in ranks}
        if found and names == {found.name}:
            self._groups.communicators[gpus] = found
            return
        self._openings[gpus] += 1
        byte, position = torch.zeros(1, dtype=torch.uint8, device=self._own_gpu(gpus)), ranks.index(self.rank)
        with self.talking_to(None), selecting(byte.device):
            name = f"{' '.join(gpus)} {self.name} {self._openings[gpus]}"
            opened = self._groups.communicators[gpus] = self._groups.new_communicator(purpose, name, ranks)
            opened.backend.eager_connect_single_device(byte.device)  # Or each pair would get one of its own.
            if len(ranks) > 2:
                opened.backend.allreduce([byte]).wait()
            else:
                send, receive = opened.backend.send, opened.backend.recv
                for operation in (receive, send) if position else (send, receive):
                    operation([byte], 1 - position, 0).wait()

    def disconnect_gpus(self, gpus: Devices) -> None:
        self._groups.communicators.pop(gpus, None)

    def claim(self, groups: Iterable[Devices]) -> None:
        """Take these communicators until `failing_together` ends."""
        for communicator in filter(None, map(self._groups.communicators.get, groups)):
            if communicator not in self._claimed:
                self._claims.enter_context(communicator.claimed())
                self._claimed.append(communicator)

    def wait_for(self, works: Sequence[Any], peer: int | None) -> None:
        with self.talking_to(peer):
            self._groups.require_sound(self._claimed)  # If NCCL has run out of patience, gloo need not do so again.
            for work in works:
                work.wait()
        if not self._own_gpus:  # A rank that feeds a GPU leaves cores free, and must not fall behind.
            give_way()

    def note_arrival(self, device: torch.device) -> None:
        """NCCL's `wait` only orders streams, so it does not show that the data has arrived."""
        if device.type == "cuda":
            self._arrivals[device] = current_stream(device).record_event()

    def await_arrivals(self) -> None:
        """Wait for every message to the GPUs, but not for the work that is queued behind the last."""
        deadline = time.monotonic() + self._patience
        with self.talking_to(None):
            while self._arrivals:
                _, event = self._arrivals.popitem()
                while not event.query():
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    time.sleep(_POLL_SECONDS)
            self._groups.require_sound(self._claimed)

    def all_gather_ints(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`, none of them negative. Also a barrier."""
        known = self._meet(numbers, has_failed=False)
        if known[:, _FAILED].any():
            raise _Broken(f"rank {known[:, _FAILED].argmax()}")
        return known[:, : len(numbers)].tolist()  # type: ignore[no-any-return]

    def _meet(self, numbers: Sequence[int], has_failed: bool) -> NDArray[np.int64]:
        """Each round doubles the ranks heard from. Unlike gloo's collectives, this needs no other thread."""
        # One width for every purpose: gloo ends the process on a message that is longer than expected.
        known = np.zeros((self.size, _FAILED + 1), dtype=np.int64)
        known[self.rank, : len(numbers)], known[self.rank, _FAILED] = numbers, has_failed
        rounds = dict(self._listening)
        self._listen()  # Before this rank speaks: once it has, the others may finish and hang up.
        for distance, (receiving, heard) in rounds.items():
            source, target = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            with self.talking_to(source):
                backend = self._groups.among("barriers", self._everyone)
                sending = backend.send([torch.from_numpy(known)], target, 0)
            self.wait_for([sending, receiving], source)
            known |= heard
        return known

    def _listen(self) -> None:
        """gloo sends only once the receive is posted. Posted a barrier ahead, it saves a round trip."""
        for distance in (1 << power for power in range((self.size - 1).bit_length())):
            heard, source = np.zeros((self.size, _FAILED + 1), dtype=np.int64), (self.rank - distance) % self.size
            with self.talking_to(source):
                backend = self._groups.among("barriers", self._everyone)
                self._listening[distance] = backend.recv([torch.from_numpy(heard)], source, 0), heard

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """In here the other ranks may be waiting for a message, so an error ends the step."""
        was_quiet, self.is_quiet = self.is_quiet, False
        yield
        self.is_quiet = was_quiet

    def share(self, value: Any, source: int, targets: Sequence[int] | None = None) -> Any:
        """Send tensors and plain data from `source` to `targets`, by default everyone. Others get None."""
        receivers = [rank for rank in (self._everyone if targets is None else targets) if rank != source]
        if self.rank == source:
            if receivers:
                self._send(value, receivers)
            return value
        return self._receive(source) if self.rank in receivers else None

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        if self.is_quiet:
            self.all_gather_ints([])
        return [self.share(value, source) for source in self._everyone]

    def _send(self, value: Any, receivers: Sequence[int]) -> None:
        torch.save(value, file := io.BytesIO())
        data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
        for rank in receivers:
            with self.talking_to(rank):
                backend = self._groups.among("gloo", self._everyone)
                backend.send([torch.tensor([len(data)], device=_HOST)], rank, 0).wait()
                backend.send([data], rank, 0).wait()

    def _receive(self, source: int) -> Any:
        size = torch.zeros(1, dtype=torch.int64, device=_HOST)
        with self.talking_to(source):
            backend = self._groups.among("gloo", self._everyone)
            backend.recv([size], source, 0).wait()
            received = bytearray(int(size))
            backend.recv([torch.frombuffer(received, dtype=torch.uint8)], source, 0).wait()
        return torch.load(io.BytesIO(received), map_location="cpu", weights_only=True, mmap=False)


def _gpu_id(device: torch.device) -> str:
    """NCCL takes processes with different `NCCL_HOSTID`s for different machines."""
    return f"{os.environ.get('NCCL_HOSTID')} {torch.cuda.get_device_properties(device).uuid}"


def _close(watchdog: Watchdog, groups: ProcessGroups, listening: dict[int, Any]) -> None:
    watchdog.close()
    groups.close()
    listening.clear()
