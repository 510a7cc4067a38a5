"""One rank searches for a strategy, and the others take its answer. Alone, each might break a tie its own way."""

from collections.abc import Callable, Sequence

from fxplace.distributed.peers import Peers
from fxplace.errors import MemoryBudgetError, MissingKernelError
from fxplace.planning.placement.strategy import Strategy

_PLANNING = 1
"""What a rank says, in place of its plan's fingerprint, when it has no plan for the call."""
_REFUSALS = {kind.__name__: kind for kind in (MemoryBudgetError, MissingKernelError)}


def find(peers: Peers, search: Callable[[Callable[[], None]], Strategy]) -> Strategy:
    """`search` gets a function to call now and then, which keeps the other ranks from timing out."""
    planning = _planning(peers.all_gather_ints([_PLANNING]))
    source = _first_with_a_plan(peers, planning)
    if peers.rank == source:
        try:
            strategy = search(lambda: peers.share(None, source))
        except (MemoryBudgetError, MissingKernelError) as error:
            peers.share([type(error).__name__, str(error)], source)
            raise
        peers.share(strategy.to_json(), source)
        return strategy
    while (answer := peers.share(None, source, planning)) is None:
        pass
    if isinstance(answer, list):
        raise _REFUSALS[answer[0]](answer[1])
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
