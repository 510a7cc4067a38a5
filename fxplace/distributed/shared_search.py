"""One rank searches for a strategy, and the others take its answer. Alone, each might break a tie its own way."""

from collections.abc import Callable, Sequence
from typing import Any

from fxplace.distributed.peers import Peers
from fxplace.errors import CaptureError, MemoryBudgetError, MissingKernelError, PlacementError
from fxplace.planning.placement.strategy import Strategy

_PLANNING = 1
"""What a rank says, in place of its plan's fingerprint, when it has no plan for the call."""
_REFUSALS = {kind.__name__: kind for kind in (CaptureError, MemoryBudgetError, MissingKernelError, PlacementError)}


def find(peers: Peers, search: Callable[[Callable[[], None]], Strategy]) -> Strategy:
    """`search` gets a function to call now and then, which keeps the other ranks from timing out."""
    planning = _planning(peers.all_gather_ints([_PLANNING]))
    source = _first_with_a_plan(peers, planning)
    refusal: Exception | None = None
    with peers.exchanging():
        if peers.rank == source:
            try:
                answer: Any = search(lambda: peers.share(None, source)).to_json()
            except tuple(_REFUSALS.values()) as error:
                refusal, answer = error, [type(error).__name__, str(error)]
            peers.share(answer, source)
        else:
            while (answer := peers.share(None, source, planning)) is None:
                pass
    if isinstance(answer, list):
        raise refusal or _REFUSALS[answer[0]](answer[1])
    return Strategy.from_json(answer)


def meet(peers: Peers, numbers: Sequence[int], strategy: Strategy) -> list[list[int]]:
    """Every rank's `numbers`. A rank that has had to capture alone first gets `strategy`, and builds its plan."""
    while planning := _planning(table := peers.all_gather_ints(numbers)):
        if peers.rank == _first_with_a_plan(peers, planning):
            peers.share(strategy.to_json(), peers.rank, planning)
    return table


def _planning(table: list[list[int]]) -> list[int]:
    return [rank for rank, theirs in enumerate(table) if theirs[0] == _PLANNING]


def _first_with_a_plan(peers: Peers, planning: list[int]) -> int:
    """Rank 0, if none has one."""
    return min(set(range(peers.size)) - set(planning), default=0)
