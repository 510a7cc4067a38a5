"""The other processes of a step: how to reach them, and how to tell which of them failed.

Each step has its own gloo and NCCL backends, so it can cut its connections without touching the user's group.
"""

import contextlib
import io
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from fxplace import internals
from fxplace.devices import Devices, device_of
from fxplace.errors import PeerError, PlacementError
from fxplace.runtime.watchdog import Watchdog

_connections: Counter[str] = Counter()
"""By group. Every rank connects its steps in the same order, so the count names the same step on each."""


class _Broken(Exception):
    """A message did not get through."""


class Peers:
    def __init__(self, devices: Devices, group: Any, timeout: float) -> None:
        group = group or _default_group(timeout)
        self.rank: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        _require_every_rank(devices, self.size)
        _connections[group.group_name] += 1
        self._store = dist.PrefixStore(f"fxplace/{_connections[group.group_name]}", internals.store_of(group))
        # Finding the culprit takes a moment too, and the error is due within the timeout.
        grace = min(2.0, timeout / 5)
        self._patience = timedelta(seconds=timeout - 2 * grace)
        self._backends: dict[tuple[str, tuple[int, ...]], Any] = {}
        self._gpu = next(
            (each.torch for each in map(device_of, devices) if (each.type, each.rank) == ("cuda", self.rank)), None
        )
        self._death: PeerError | None = None
        backends = self._backends
        self._watchdog = Watchdog(self._store, self.rank, self.size, grace, on_alarm=lambda: _sever(backends))

    def connect(self) -> None:
        """Wait for every rank to reach its first call."""
        with self.talking_to(None):
            self._watchdog.wait_for_all(self._patience.total_seconds())
            self._backend("gloo", range(self.size))

    @contextlib.contextmanager
    def failing_together(self) -> Iterator[None]:
        """Whatever goes wrong in here ends the step on every rank."""
        if self._death is not None:
            raise PeerError(f"this step is dead: {self._death} Restart from a checkpoint.")
        try:
            yield
        except _Broken as broken:
            self._death = PeerError(self._watchdog.diagnose(str(broken)))
            self.sever()
            raise self._death from broken.__cause__
        except BaseException as error:
            description = f"rank {self.rank} raised {type(error).__name__}: {error}"
            self._death = error if isinstance(error, PeerError) else PeerError(f"{description}.")
            self._watchdog.report(str(error) if isinstance(error, PeerError) else description)
            self.sever()
            raise

    @contextlib.contextmanager
    def talking_to(self, peer: int | None) -> Iterator[None]:
        try:
            with self._watchdog.waiting():
                yield
        except (RuntimeError, TimeoutError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise _Broken("the other ranks" if peer is None else f"rank {peer}") from error

    def sever(self) -> None:
        _sever(self._backends)

    def wire(self, devices: Sequence[str], among: Sequence[int] | None = None) -> tuple[Any, torch.device]:
        """The backend for an exchange between `devices`, and the device on which this rank's buffers must lie."""
        ranks = range(self.size) if among is None else sorted(among)
        if (
            self._gpu is not None
            and dist.is_nccl_available()
            and all(device_of(name).type == "cuda" for name in devices)
        ):
            # NCCL knows one GPU for each rank, so a rank's other GPUs go through its first.
            return self._backend("nccl", ranks), self._gpu
        return self._backend("gloo", ranks), torch.device("cpu")

    def _backend(self, kind: str, ranks: Sequence[int]) -> Any:
        key = (kind, tuple(ranks))
        if key not in self._backends:
            store, position = dist.PrefixStore(str(key), self._store), key[1].index(self.rank)
            if kind == "gloo":
                self._backends[key] = dist.ProcessGroupGloo(store, position, len(ranks), self._patience)
            else:
                self._backends[key] = internals.nccl_backend(store, position, len(ranks), self._patience)
        return self._backends[key]

    def swap_numbers(self, numbers: Sequence[int]) -> list[list[int]]:
        """Every rank's `numbers`. Also a barrier."""
        backend = self._backend("gloo", range(self.size))
        table = torch.zeros(self.size, len(numbers), dtype=torch.int64, device="cpu")
        table[self.rank] = torch.tensor(numbers, device="cpu")
        with self.talking_to(None):
            backend.allreduce([table]).wait()
        return table.tolist()

    def share(self, value: Any, source: int, targets: Sequence[int] | None = None) -> Any:
        """Send tensors and plain data from `source` to `targets`, by default everyone. Others get None."""
        backend = self._backend("gloo", range(self.size))
        receivers = [rank for rank in (range(self.size) if targets is None else targets) if rank != source]
        size = torch.zeros(1, dtype=torch.int64, device="cpu")
        if self.rank == source:
            if receivers:
                torch.save(value, file := io.BytesIO())
                data = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
            for rank in receivers:
                with self.talking_to(rank):
                    backend.send([size.fill_(len(data))], rank, 0).wait()
                    backend.send([data], rank, 0).wait()
            return value
        if self.rank not in receivers:
            return None
        with self.talking_to(source):
            backend.recv([size], source, 0).wait()
            received = bytearray(int(size))
            backend.recv([torch.frombuffer(received, dtype=torch.uint8)], source, 0).wait()
        return torch.load(io.BytesIO(received), map_location="cpu", weights_only=True)

    def swap(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        return [self.share(value, source) for source in range(self.size)]


def _sever(backends: dict[tuple[str, tuple[int, ...]], Any]) -> None:
    """Close the connections, which wakes whoever waits on them, here and on the other ranks."""
    for (kind, ranks), backend in list(backends.items()):
        for peer in range(len(ranks)):
            with contextlib.suppress(RuntimeError):
                if kind == "nccl":
                    backend.abort()
                elif peer != backend.rank():
                    # gloo has no abort, but closes its connections when a wait runs out. Nothing is sent under tag 1.
                    backend.recv([torch.empty(1, device="cpu")], peer, 1).wait(timedelta(milliseconds=1))


def _default_group(timeout: float) -> Any:
    if not dist.is_initialized():
        if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise PlacementError(
                "`devices` names ranks, but there is no process group. Start the script with `torchrun`, or call "
                "`torch.distributed.init_process_group` first."
            )
        try:
            dist.init_process_group("gloo", timeout=timedelta(seconds=timeout))
        except RuntimeError as error:
            raise PeerError(f"the other ranks did not all start within {timeout:g} s: {error}") from error
    return dist.group.WORLD


def _require_every_rank(devices: Devices, size: int) -> None:
    named = {device_of(name).rank for name in devices}
    if named != set(range(size)):
        raise PlacementError(
            f"`devices` names ranks {sorted(named)}, but the group has ranks 0 to {size - 1}. Give each rank a device, "  # type: ignore[type-var]
            "or pass a smaller `group`."
        )
