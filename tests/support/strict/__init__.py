"""Four simulated devices, sim:0 to sim:3, that refuse what CUDA refuses and report what CUDA gets silently wrong.

Their tensors are plain tensors in host memory, and every op runs at once with its CPU kernel, so results are
bit-equal to the CPU's. Streams exist only as clocks: a missing wait leaves values intact and shows in `races()`.
"""

from . import clocks, memory, transfers
from .backend import install
from .memory import cap, disown_storages, peak, used
from .transfers import copies

__all__ = ["cap", "copies", "disown_storages", "install", "peak", "races", "reset", "used"]


def races() -> list[str]:
    """Describe each unordered pair of accesses seen since the last reset."""
    with memory.ledger():
        transfers.check_uploads()
        return list(clocks.races)


def reset() -> None:
    """Forget races, caps and logged copies, and restart each peak from the current use."""
    with memory.ledger():
        memory.reset()
        clocks.races.clear()
        transfers.forget_copies()
