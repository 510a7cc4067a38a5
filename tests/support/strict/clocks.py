"""Vector clocks: which work each stream, and the host, is known to come after.

All threads share one host clock, because the queues and locks that order them are invisible from here.
Callers hold `memory.ledger()`. A clock is replaced and never changed, so keeping one takes no copy.
"""

from collections import defaultdict

from .current import StreamKey

Clock = dict[StreamKey, int]

races: list[str] = []
_streams: dict[StreamKey, Clock] = defaultdict(dict)
_host: Clock = {}
_host_seen_by: dict[StreamKey, Clock] = {}


def describe(stream: StreamKey) -> str:
    return f"sim:{stream[0]} stream {stream[1]}"


def _merged(clock: Clock, other: Clock) -> Clock:
    later = {stream: tick for stream, tick in other.items() if tick > clock.get(stream, 0)}
    return clock | later if later else clock


def now(stream: StreamKey) -> Clock:
    """What the next work on the stream comes after, which includes all that the host has waited for."""
    if _host_seen_by.get(stream) is not _host:
        wait(stream, _host)
        _host_seen_by[stream] = _host
    return _streams[stream]


def advance(stream: StreamKey) -> Clock:
    """Queue one piece of work on the stream and return its clock."""
    clock = now(stream)
    clock = _streams[stream] = clock | {stream: clock.get(stream, 0) + 1}
    return clock


def wait(stream: StreamKey, clock: Clock) -> None:
    _streams[stream] = _merged(_streams[stream], clock)


def wait_on_host(clock: Clock) -> Clock:
    """Order the host after the clock and return the host's new clock."""
    global _host
    _host = _merged(_host, clock)
    return _host


def streams_of(device: int) -> list[StreamKey]:
    return [stream for stream in list(_streams) if stream[0] == device]


def host_has_passed(clock: Clock) -> bool:
    return all(_host.get(stream, 0) >= tick for stream, tick in clock.items())
