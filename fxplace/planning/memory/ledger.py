"""Counts the bytes on each device along a schedule."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from fxplace.config.devices import shares_memory
from fxplace.planning.costs import Work
from fxplace.planning.schedule.instructions import Instruction, Key
from fxplace.planning.schedule.tasks import TaskGraph
from fxplace.planning.schedule.unroll import Buffer, TaskInstance


class Span(NamedTuple):
    """A task instance on the simulated timeline. The optimizer's spans have none."""

    resource: str
    start: float
    end: float
    instance: TaskInstance | None


@dataclass
class CommitCost:
    """What the caller's thread does after a segment."""

    work: dict[str, Work] = field(default_factory=dict)
    scratch: dict[str, float] = field(default_factory=dict)
    """The optimizer's temporaries, less the old gradients that the commit has just dropped."""
    is_commit: bool = False


class Ledger:
    """Follows the global order, and counts the bytes on each device."""

    def __init__(
        self,
        graph: TaskGraph,
        resident: Mapping[str, float],
        instructions: list[list[Instruction]],
        spans: Sequence[Span],
    ) -> None:
        self.used: dict[str, float] = defaultdict(float, resident)
        self.peak: dict[str, float] = defaultdict(float, resident)
        self.curve: dict[str, list[tuple[float, float]]] = defaultdict(list)
        self._graph = graph
        self._spans = {id(span.instance): span for span in spans}
        self._readers = Counter(key for segment in instructions for instruction in segment for key in instruction.reads)
        self._held: dict[Key, list[Key]] = {}
        """A ticket keeps alive the buffers that its copy reads."""
        self._sizes: dict[Key, float] = {}
        self._kept: dict[str, float] = defaultdict(float)
        self._rises: dict[tuple[int, float, frozenset[int], bool], float] = {}
        self._now: dict[str, float] = defaultdict(float)

    def follow(self, segments: Sequence[Sequence[Instruction]], commits: Sequence[CommitCost]) -> Self:
        for instructions, commit in zip(segments, commits, strict=True):
            for instruction in instructions:
                self.take(instruction)
            if commit.is_commit:
                self._commit(commit)
        return self

    def take(self, instruction: Instruction) -> None:
        instance = instruction.instance
        if instruction.verb in ("depart", "send", "reduce", "broadcast") and instruction.reads:
            self._held[instruction.writes[0]] = instruction.reads
            return
        if instruction.verb == "run" and instance.kind == "compute":
            self._compute(instruction)
        elif instruction.verb in ("fetch", "receive"):
            is_alias = shares_memory(instance.source, instance.device) and not any(
                key in self._sizes for key in instance.reads
            )
            self._allocate(instance.writes, is_free=is_alias)
            self._note(instance.device, self.used[instance.device], self._spans[id(instance)].start)
            if instruction.verb == "fetch" and instance.leaves_accelerator:
                self._held[instruction.writes[1]] = instruction.reads
                return
        elif instruction.verb == "broadcast":
            self._allocate([buffer._replace(device=instruction.device) for buffer in instance.reads])
            self._note(instruction.device, self.used[instruction.device], self._spans[id(instance)].start)
        elif instance.kind in ("add", "reduce") and instruction.writes:
            self._allocate(instance.writes)
        self._release(instruction.reads)

    def _commit(self, commit: CommitCost) -> None:
        for device, scratch in commit.scratch.items():
            self._note(device, self.used[device] + scratch, self._now[device])
        for device, nbytes in self._kept.items():
            self.used[device] -= nbytes
        self._kept.clear()

    def _compute(self, instruction: Instruction) -> None:
        instance, bundles = instruction.instance, self._graph.bundles
        task, share = self._graph.tasks[instance.task], self._graph.share(instance.microbatch)
        dying = frozenset(
            buffer.bundle
            for buffer in instance.reads
            if self._readers[buffer] == 1 and buffer in self._sizes and not bundles[buffer.bundle].is_kept
        )
        case = (instance.task, share, dying, instance.is_first)
        if case not in self._rises:
            level = highest = 0.0
            for step in task.memory:
                if (step.bundle is None or step.bundle in dying) and (instance.is_first or not step.starts_sum):
                    level += step.size.at(share)
                    highest = max(highest, level)
            self._rises[case] = highest
        span = self._spans[id(instance)]
        self._note(instance.device, self.used[instance.device], span.start)
        self._note(instance.device, self.used[instance.device] + self._rises[case], span.end)
        self._allocate(instance.writes)
        self.used[instance.device] += task.kept
        self._kept[instance.device] += task.kept

    def _allocate(self, buffers: Sequence[Buffer], is_free: bool = False) -> None:
        for buffer in () if is_free else buffers:
            bundle = self._graph.bundles[buffer.bundle]
            nbytes = bundle.size.at(self._graph.share(buffer.microbatch) if bundle.kind == "each" else 1.0)
            self.used[buffer.device] += nbytes
            if bundle.is_kept:
                self._kept[buffer.device] += nbytes
            else:
                self._sizes[buffer] = nbytes

    def _release(self, keys: Sequence[Key]) -> None:
        for key in keys:
            self._readers[key] -= 1
            if not self._readers[key]:
                self._release(self._held.pop(key, ()))
                if isinstance(key, Buffer):
                    self.used[key.device] -= self._sizes.pop(key, 0.0)

    def _note(self, device: str, nbytes: float, seconds: float) -> None:
        self._now[device] = max(self._now[device], seconds)
        self.peak[device] = max(self.peak[device], nbytes)
        self.curve[device].append((self._now[device], nbytes))
