"""Each rank runs the step's Python for itself. This keeps their tapes the same, and says where they are not."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fxplace.capture.calls.forms import Mark
from fxplace.capture.recording.tape import Tape
from fxplace.capture.tracing.recordings import Recording
from fxplace.errors import PeerError
from fxplace.runtime.cluster import Cluster

_STARTING, _SELECTING, _FORESEEING = 3, 4, 5
"""They tell these meetings of the ranks from their others."""
_SAME_SCRIPT = "Every rank must run the same script, and ask for the same values."


def _meet(cluster: Cluster, purpose: int, *numbers: int) -> list[list[int]]:
    table = cluster.all_gather_ints([purpose, *numbers])
    for rank, theirs in enumerate(table):
        if theirs[0] != table[0][0]:
            raise PeerError(f"rank 0 and rank {rank} are at different points of the step. {_SAME_SCRIPT}")
    return [theirs[1:] for theirs in table]


def all_have_plans(cluster: Cluster, tape: Tape, wanted: Any, has_plan: bool) -> bool:
    """If one rank must capture, all do, since they fit their formulas together."""
    facts = {"the values that the step keeps, returns or asks for": repr((sorted(wanted[0].items()), wanted[1]))}
    for ref in sorted(tape.made):
        data = tape.inputs[ref].tensor.detach().to("cpu", copy=True).contiguous().reshape(-1).view(torch.uint8).numpy()
        facts[f"the checksum of {_described(tape, tape.inputs[ref].position)}, input {ref}"] = str(
            zlib.crc32(data.data)
        )
    table = _meet(
        cluster,
        _SELECTING,
        zlib.crc32(repr(list(facts.values())).encode(), tape.path.digest),
        has_plan + 2 * bool(tape.effects),
    )
    if (rank := next((rank for rank, theirs in enumerate(table) if theirs[0] != table[0][0]), None)) is not None:
        ops = [[op.path.digest, _described(tape, position)] for position, op in enumerate(tape.ops)]
        everyones = cluster.all_gather(
            [*ops, [0, "the end of the step"], *([value, name] for name, value in facts.items())]
        )
        first, other = next(
            pair for pair in zip(everyones[0], everyones[rank], strict=False) if pair[0][0] != pair[1][0]
        )
        ops_differ = f"the ops that the step runs: rank 0 has {first[1]}, and rank {rank} has {other[1]}"
        where = first[1] if isinstance(first[0], str) else ops_differ
        raise PeerError(f"the ranks disagree on {where}. {_SAME_SCRIPT}")
    tape.has_effects_anywhere = any(theirs[1] & 2 for theirs in table)
    return all(theirs[1] & 1 for theirs in table)


def _described(tape: Tape, position: int) -> str:
    op = tape.ops[position]
    if op.mark is Mark.INPUT and op.path.variable:
        layout = tape.inputs[op.first].layout
        without = "" if layout.requires_grad else " without grad"
        return f"`{op.path.variable.name}` ({layout.dtype} {tuple(layout.shape)}{without})"
    return f"`{op.outcome.form.name}` at {op.path.site.line}"


def all_foresee(cluster: Cluster, tape: Tape, choice: int) -> bool:
    """Whether every rank has made the same `choice` at this point of its tape."""
    table = _meet(cluster, _FORESEEING, tape.path.digest, choice)
    return all(theirs == table[0] for theirs in table)


def recordings(cluster: Cluster, own: Recording) -> list[Recording]:
    """Ranks that pad to their own lengths show by that which ints follow from a length."""
    table = cluster.all_gather([list(own.numbers), [[ref, list(shape)] for ref, shape in own.shapes.items()]])
    return [Recording(numbers, {ref: tuple(shape) for ref, shape in shapes}) for numbers, shapes in table]


class FirstRanksDraws:
    """Within a step, Python's and NumPy's global generators draw as rank 0's. Outside it each rank has its own."""

    def __init__(self) -> None:
        self._last: Any = None
        """Rank 0's states at the end of the last call. They need not be sent again if it has not drawn since."""

    @contextlib.contextmanager
    def shared(self, cluster: Cluster) -> Iterator[None]:
        own = _states()
        table = _meet(cluster, _STARTING, _checksum(own), _checksum(self._last or own))
        if all(theirs[0] == table[0][0] for theirs in table):
            yield
            return
        states = self._last or own
        if any(theirs[1] != table[0][0] for theirs in table[1:]):
            sent = [list(own[0][1]), own[0][2], own[1][1].tolist(), *own[1][2:]] if cluster.rank == 0 else None
            words, gauss, keys, *rest = cluster.all_gather(sent)[0]
            states = (own[0][0], tuple(words), gauss), (own[1][0], keys, *rest)
        if cluster.rank == 0:
            yield
            return
        _set_states(states)
        try:
            yield
        finally:
            self._last = _states()
            _set_states(own)


def _checksum(states: Any) -> int:
    (_, words, gauss), (_, keys, *rest) = states
    return zlib.crc32(repr((hash(words), gauss, rest)).encode(), zlib.crc32(keys))


def _states() -> Any:
    return random.getstate(), np.random.get_state()


def _set_states(states: Any) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
