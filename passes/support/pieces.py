"""Decides how finely a device's work is cut into tasks."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from torch import fx

from fxplace.config.devices import Devices, shares_memory
from fxplace.core import ir
from fxplace.passes.support.context import Context

PIECES = 8
"""A device's traffic is spread over about this many tasks, so that copies overlap with compute."""
_FETCHED_PIECES = 48
"""Fetched weights come in about this many pieces, of which a device holds two or three."""


class Pieces:
    """For weights that stay for the whole step."""

    def __init__(self, work: Sequence[fx.Node], context: Context) -> None:
        self._context = context
        self.traffic = {node: sum(ir.local_bytes(each, context.share) for each in self._copies(node)) for node in work}
        """The bytes that must arrive before a node can run, and that leave after it."""
        amounts: dict[Devices, list[float]] = defaultdict(list)
        for node, nbytes in self.traffic.items():
            amounts[ir.devices_of(node)].append(nbytes)
        self.limits = {devices: self._limit(sizes) for devices, sizes in amounts.items()}
        """The traffic after which a task may end."""
        self.starts: set[fx.Node] = set()
        """The nodes that must begin a task."""
        self.saves_memory = bool(context.strategy.evicted or context.options.memory) or context.options.offload is True
        """If so, a task ends at its limit even where that costs time."""

    def _limit(self, sizes: list[float]) -> float:
        """A plain pipeline stage, with one tensor in and one out, stays in one piece."""
        return max(sum(sizes) / 2 / PIECES, 2.5 * _typical(sizes))

    def _copies(self, node: fx.Node) -> Iterator[fx.Node]:
        yield from self._leaving(node)[:1]
        for base in map(ir.base_of, node.all_input_nodes):
            if base.target is ir.transfer and ir.readers_of(base)[0] is node and self._is_awaited(base, node):
                source = ir.devices_of(ir.operand(base))[0]
                if not all(shares_memory(source, target) for target in ir.devices_of(base)):
                    yield base

    def _leaving(self, node: fx.Node) -> list[fx.Node]:
        return [reader for reader in ir.readers_of(node) if reader.target is ir.transfer or ir.is_reduction(reader)]

    def _is_awaited(self, copy: fx.Node, reader: fx.Node) -> bool:
        """Weights arrive once, so they are not worth cutting a task for that runs many times."""
        is_as_often = ir.runs_per_microbatch(copy) == ir.runs_per_microbatch(reader)
        return is_as_often or self._context.runs_once_a_device(reader)


class _FetchedPieces(Pieces):
    """For weights that come and go. Only the end of a task frees them, and sends their gradients home."""

    def __init__(self, work: Sequence[fx.Node], context: Context) -> None:
        super().__init__(work, context)
        self.saves_memory = True
        self.starts = set(self._recomputation_starts(work)) if context.strategy.is_layerwise else set()

    def _limit(self, sizes: list[float]) -> float:
        return sum(sizes) / 3 / _FETCHED_PIECES  # A weight comes twice, and its gradient leaves once.

    def _leaving(self, node: fx.Node) -> list[fx.Node]:
        return [node] if node.target is ir.accumulate else super()._leaving(node)

    def _is_awaited(self, copy: fx.Node, reader: fx.Node) -> bool:
        return True

    def _recomputation_starts(self, work: Sequence[fx.Node]) -> Iterator[fx.Node]:
        """Where recomputing begins while nothing recomputed is alive. A window can end there, if a task does."""
        unread: set[fx.Node] = set()
        for node in work:
            is_repeated = ir.runs_per_microbatch(node) and not self._context.runs_once_a_device(node)
            if node.meta.get("is_recomputed") and is_repeated:
                if not unread:
                    yield node
                unread.update(reader for reader in ir.readers_of(node) if reader in self.traffic)
            unread.discard(node)


def pieces_for(work: Sequence[fx.Node], context: Context) -> Pieces:
    return (_FetchedPieces if context.strategy.weights.are_fetched else Pieces)(work, context)


def _typical(sizes: list[float]) -> float:
    """The size that half of the bytes reach."""
    remaining = sum(sizes) / 2
    for size in sorted(sizes, reverse=True):
        remaining -= size
        if remaining <= 0:
            return size
    return 0.0
