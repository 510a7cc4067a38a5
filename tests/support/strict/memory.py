"""The ledger of device storages: their bytes, and the streams that last touched them."""

import threading
import weakref
from collections import deque
from collections.abc import Iterable

import torch

from . import clocks
from .current import DEVICE_COUNT, StreamKey, device_index, selected

DEFAULT_CAPACITY = 16 * 2**30


class Block(weakref.ref):
    """The record of one storage, which outlives it until the release is booked."""

    __slots__ = ("counted", "device", "home", "nbytes", "reads", "recorded", "write")


# Reentrant, because the collector may run a finalizer that uses a device while this thread holds the lock.
_lock = threading.RLock()
_blocks: dict[int, Block] = {}
_released: deque[Block] = deque()
_awaited: list[tuple[Block, clocks.Clock]] = []
"""Released blocks with a recorded stream. Their bytes stay taken for as long as the host may be ahead of it."""
_used = [0] * DEVICE_COUNT
_peak = [0] * DEVICE_COUNT
_caps: dict[int, int] = {}


def ledger():
    """Book the releases so far and return the lock on all shared tables.

    The lock is handed out bare: an interrupt could land in a context manager written in Python and leave it held.
    """
    if _released:
        with _lock:
            while _released:
                _book_release(_released.popleft())
    return _lock


def _book_release(block: Block) -> None:
    _awaited.append((block, {stream: clocks.now(stream).get(stream, 0) for stream in block.recorded}))
    free_what_the_host_has_waited_for()
    del _blocks[id(block)]
    # A caching allocator hands the memory straight to the next work on the stream that allocated it.
    clock = clocks.now(block.home)
    for stream, (tick, op) in (block.write | block.reads).items():
        if stream not in block.recorded and clock.get(stream, 0) < tick:
            clocks.races.append(
                f"missing record_stream: {block.nbytes} bytes went back to {clocks.describe(block.home)} "
                f"while {op} on {clocks.describe(stream)} may still use them"
            )


def free_what_the_host_has_waited_for() -> None:
    for entry in [each for each in _awaited if clocks.host_has_passed(each[1])]:
        _awaited[:] = (each for each in _awaited if each is not entry)
        _used[entry[0].device] -= entry[0].counted


def track(storage: torch.UntypedStorage, device: int) -> Block:
    """Start an empty record that is released with the storage."""
    # The callback runs no Python code, so it can neither deadlock nor swallow a KeyboardInterrupt.
    block = Block(storage, _released.append)
    block.device, block.home, block.nbytes, block.counted = device, selected.streams[device], 0, 0
    block.write, block.reads, block.recorded = {}, {}, ()
    _blocks[id(block)] = block
    return block


def charge(block: Block, nbytes: int) -> None:
    """Set the size of the block, unless that takes its device over the cap."""
    device = block.device
    with ledger():
        growth = nbytes - block.counted
        if growth > 0 and device in _caps and _used[device] + growth > _caps[device]:
            raise torch.OutOfMemoryError(
                f"sim:{device} is out of memory: tried to allocate {nbytes} bytes "
                f"with {_used[device]} of {_caps[device]} in use."
            )
        block.nbytes = block.counted = nbytes
        _used[device] += growth
        _peak[device] = max(_peak[device], _used[device])


def launch(op: str, stream: StreamKey, reads: Iterable[Block], writes: Iterable[Block]) -> clocks.Clock:
    """Queue an op on the stream, report the accesses it is not ordered after, and return its clock."""
    with ledger():
        clock = clocks.advance(stream)
        access = (clock[stream], op)
        for block in reads:
            if block.nbytes:
                _check_order(op, "reads", stream, clock, block.write, "writing")
                block.reads = block.reads | {stream: access}
        for block in writes:
            if block.nbytes:
                _check_order(op, "overwrites", stream, clock, block.write, "writing")
                _check_order(op, "overwrites", stream, clock, block.reads, "reading")
                block.write, block.reads = {stream: access}, {}
        return clock


def _check_order(op, action, stream, clock, earlier_accesses, earlier_action) -> None:
    for other_stream, (tick, other_op) in earlier_accesses.items():
        if clock.get(other_stream, 0) < tick:
            clocks.races.append(
                f"missing wait: {op} on {clocks.describe(stream)} {action} memory that "
                f"{other_op} on {clocks.describe(other_stream)} may still be {earlier_action}"
            )


def used(device=None) -> int:
    """The bytes of the device's live storages."""
    with ledger():
        return _used[device_index(device)]


def peak(device=None) -> int:
    """The most bytes in use on the device since the last reset."""
    with ledger():
        return _peak[device_index(device)]


def cap(device, nbytes: int) -> None:
    """Make allocations that take the device beyond `nbytes` raise torch.OutOfMemoryError."""
    with ledger():
        _caps[device_index(device)] = nbytes


def capacity(device=None) -> int:
    return _caps.get(device_index(device), DEFAULT_CAPACITY)


def reset_peak(device=None) -> None:
    with ledger():
        _peak[device_index(device)] = used(device)


def disown_storages() -> None:
    """Stop counting the storages that exist, so that what one test leaves is no part of the next one's figures."""
    with ledger():
        for block in [*_blocks.values(), *(block for block, _ in _awaited)]:
            block.counted = 0
        _used[:] = _peak[:] = [0] * DEVICE_COUNT


def reset() -> None:
    with ledger():
        _caps.clear()
        _peak[:] = _used
