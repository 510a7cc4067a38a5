"""The jobs of one step, and the pipeline that their graph implies: its stretches, its stages and their depths."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Role = Literal["forward", "input_grad", "weight_grad", "update", "copy"]


class Job(NamedTuple):
    """One task on one micro-batch, or one copy."""

    resource: str  # A device, or for a copy a link. It runs one job at a time.
    duration: float
    needs: tuple[int, ...]  # Indices of earlier jobs.
    role: Role  # A fused backward is "input_grad".
    microbatch: int | None  # None: once a step.
    delay: float = 0.0  # Latency after its end before another resource may use the result.
    ports: tuple[str, ...] = ()  # What a copy takes besides its link, and shares with other links.
    window: int = 0  # Orders the jobs under the policy "layerwise".


@dataclass
class Visit:
    """One micro-batch's stay on a stage: in flight until `jobs` have ended and `awaited` have started."""

    microbatch: int
    jobs: list[int] = field(default_factory=list)
    awaited: list[int] = field(default_factory=list)


@dataclass
class Stage:
    """One device's share of one stretch. Caps apply to stages, so a join never waits on a cap."""

    device: str
    stretch: int
    visits: list[Visit]  # By micro-batch.
    trains: bool  # Whether it does backward work.
    depth: int = 1  # Micro-batches it must hold to keep busy the devices that it waits for.
    pipeline_depth: int = 1  # The same, for the whole length of the pipeline.
    revisited: bool = False  # Whether the forward pass leaves the device and comes back.


class _Path(NamedTuple):
    length: int  # In stages, replicas included.
    last_device: str
    counted_once: int  # Devices, as a bit set.
    counted_twice: int


class JobGraph:
    """A job list with its consumers, and its stretches, which joins divide."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs = jobs
        self.consumers: list[list[int]] = [[] for _ in jobs]
        # Edges within one micro-batch. The others order accumulations or feed joins, and say nothing of depth.
        self._sources: list[list[int]] = [[] for _ in jobs]
        for index, job in enumerate(jobs):
            for need in job.needs:
                self.consumers[need].append(index)
                if job.microbatch is not None and jobs[need].microbatch == job.microbatch:
                    self._sources[index].append(need)
        # Closing jobs run once, and no micro-batch waits for them: the last gradient sums, the update.
        self.closing = [False] * len(jobs)
        for index in reversed(range(len(jobs))):
            if jobs[index].microbatch is None:
                self.closing[index] = all(self.closing[consumer] for consumer in self.consumers[index])
        # Backward work, and whatever waits for it within a micro-batch, such as a recomputation.
        self.backward: list[bool] = []
        for job, sources in zip(jobs, self._sources, strict=True):
            self.backward.append(job.role not in ("forward", "copy") or any(self.backward[i] for i in sources))
        self.stretch = self._number_stretches()

    def stages(self) -> list[Stage]:
        """Group the micro-batches' jobs, copies aside, by device and stretch, and measure each group's depth."""
        jobs = self.jobs
        visits: dict[tuple[str, int], dict[int, Visit]] = defaultdict(dict)
        passes: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, job in enumerate(jobs):
            if job.microbatch is None:
                continue
            passes[self.stretch[index], job.microbatch].append(index)
            if job.role != "copy":
                by_microbatch = visits[job.resource, self.stretch[index]]
                if job.microbatch not in by_microbatch:
                    by_microbatch[job.microbatch] = Visit(job.microbatch)
                by_microbatch[job.microbatch].jobs.append(index)

        depots = self._find_depots()
        last_stretch = dict(sorted(visits))
        stages = []
        for (device, stretch), by_microbatch in visits.items():
            ordered = [by_microbatch[microbatch] for microbatch in sorted(by_microbatch)]
            trains = device not in depots and any(jobs[i].role != "forward" for visit in ordered for i in visit.jobs)
            stages.append(Stage(device, stretch, ordered, trains))
            # A device that holds every micro-batch until after the join gains nothing by waiting for its readers.
            if trains or stretch == last_stretch[device]:
                for visit in ordered:
                    visit.awaited = self._awaited_readers(visit, trains)
        self._measure_depths(stages, passes, depots)
        return stages

    def _number_stretches(self) -> list[int]:
        jobs = self.jobs
        stretch = [0] * len(jobs)
        once = (job for job, closing in zip(jobs, self.closing, strict=True) if job.microbatch is None and not closing)
        if not any(jobs[need].microbatch is not None for job in once for need in job.needs):
            return stretch

        def crosses_join(producer: int, consumer: int) -> bool:
            return jobs[producer].microbatch is not None and jobs[consumer].microbatch is None

        for index, job in enumerate(jobs):
            stretch[index] = max((stretch[need] + crosses_join(need, index) for need in job.needs), default=0)
        # Forward work that the join does not need can wait for it, and so stay under the cap.
        for index in reversed(range(len(jobs))):
            if jobs[index].role in ("forward", "copy"):
                deadlines = (stretch[c] - crosses_join(index, c) for c in self.consumers[index] if not self.closing[c])
                stretch[index] = min(deadlines, default=stretch[index])
        return stretch

    def _find_depots(self) -> set[str]:
        """Devices that lengthen no round trip: they only supply inputs, offload activations or collect outputs."""
        jobs = self.jobs
        work = [job for job in jobs if job.microbatch is not None and job.role != "copy"]
        backward = {job.resource for job in work if job.role != "forward"}
        depots = {job.resource for job in work} - (backward & {job.resource for job in work if job.duration > 0})
        if not depots:
            return depots
        # For a job on a candidate, the other devices whose results reach it directly or through local jobs.
        suppliers: dict[int, set[str]] = {}
        relays: set[str] = set()
        for index, job in enumerate(jobs):
            if job.microbatch is None or job.role == "copy" or job.resource not in depots:
                continue
            suppliers[index] = set()
            for producer in self._producers(index):
                device = jobs[producer].resource
                suppliers[index] |= suppliers[producer] if device == job.resource else {device}
            if suppliers[index]:
                passes_on = any(
                    not self.backward[reader] or jobs[reader].resource not in suppliers[index]
                    for reader in self._remote_readers(index)
                )
                # With no backward, the end of the line is a stage and not a collector.
                if passes_on or not backward:
                    relays.add(job.resource)
        return depots - relays

    def _producers(self, index: int) -> set[int]:
        """The jobs of its micro-batch that a job reads, directly or through copies."""
        seen, stack = set(self._sources[index]), list(self._sources[index])
        while stack:
            source = stack.pop()
            if self.jobs[source].role == "copy":
                fresh = [earlier for earlier in self._sources[source] if earlier not in seen]
                seen.update(fresh)
                stack += fresh
        return {source for source in seen if self.jobs[source].role != "copy"}

    def _remote_readers(self, *producers: int) -> list[int]:
        """The jobs on other devices that read one device's results for one micro-batch, directly or through copies."""
        jobs = self.jobs
        origin = jobs[producers[0]]
        readers: list[int] = []
        seen, stack = set(), list(producers)
        while stack:
            for consumer in self.consumers[stack.pop()]:
                job = jobs[consumer]
                if job.microbatch == origin.microbatch and job.resource != origin.resource and consumer not in seen:
                    seen.add(consumer)
                    (stack if job.role == "copy" else readers).append(consumer)
        return sorted(readers)

    def _awaited_readers(self, visit: Visit, trains: bool) -> list[int]:
        """The readers that a device could outrun without limit, since nothing of theirs comes back to it."""
        awaited, taken_over = [], set()
        stretch = self.stretch[visit.jobs[0]]
        for reader in self._remote_readers(*visit.jobs):
            job = self.jobs[reader]
            if self.stretch[reader] != stretch or job.resource in taken_over:
                continue
            if not trains or job.role == "weight_grad":
                awaited.append(reader)
            if job.role == "forward":
                # From here on the reader's own cap covers the micro-batch.
                taken_over.add(job.resource)
        return awaited

    def _measure_depths(self, stages: list[Stage], passes: dict[tuple[int, int], list[int]], depots: set[str]) -> None:
        # A device that sees every k-th micro-batch is one of k replicas, which take k micro-batches to fill.
        microbatches = Counter(stretch for stretch, _ in passes)
        replicas: dict[int, dict[str, int]] = defaultdict(dict)
        for stage in stages:
            if stage.device not in depots:
                replicas[stage.stretch][stage.device] = _replica_count(stage, microbatches[stage.stretch])

        lengths: dict[tuple[int, int], int] = {}
        for stage in stages:
            if len(stage.visits) == 1:
                continue
            visit, widths = stage.visits[0], replicas[stage.stretch]
            sample = stage.stretch, visit.microbatch
            if sample not in lengths:
                lengths[sample] = max(path.length for path in self._longest_paths(passes[sample], widths).values())
            own = _replica_count(stage, microbatches[stage.stretch])
            if stage.trains:
                ends = visit.jobs + visit.awaited
                first, last = visit.jobs[0], max(ends)
                paths = self._longest_paths([i for i in passes[sample] if first <= i <= last], widths, stage.device)
                longest = max(paths[end] for end in ends if end in paths)
                stage.depth = max(1, _divide_up(longest.length, own))
                stage.revisited = longest.counted_twice != 0
            else:
                # Its readers may sit anywhere down the line. At least two, so that it works during a copy.
                stage.depth = max(2, _divide_up(lengths[sample], own) + (stage.device in depots))
            stage.pipeline_depth = max(stage.depth, _divide_up(lengths[sample], own))

    def _longest_paths(self, indices: list[int], widths: dict[str, int], origin: str | None = None) -> dict[int, _Path]:
        """The path through the most stages from the device `origin`, or from anywhere, to each job that it reaches.

        A device counts at most twice, which fills an interleaved pipeline and bounds its memory. Backward work counts
        only if no forward work stands for it, or a path would go out by one branch and return by another.
        """
        bits = {device: 1 << position for position, device in enumerate(widths)}
        paths: dict[int, _Path] = {}
        ran_forward = set()
        for index in indices:
            device, forward = self.jobs[index].resource, not self.backward[index]
            bit = bits.get(device, 0)
            options = [paths[source] for source in self._sources[index] if source in paths]
            if not options:
                if origin not in (None, device):
                    continue
                options = [_Path(0, "", 0, 0)]
            if forward:
                ran_forward.add(device)
            if bit and (forward or device not in ran_forward):
                for position, (length, last_device, once, twice) in enumerate(options):
                    full = twice if forward else once
                    if last_device != device and not full & bit:
                        options[position] = _Path(length + widths[device], device, once | bit, twice | (once & bit))
            paths[index] = max(options)
        return paths


def _replica_count(stage: Stage, microbatches: int) -> int:
    visits = stage.visits
    if len(visits) == 1:
        return max(1, microbatches - 1)
    return max(1, min(microbatches, (visits[-1].microbatch - visits[0].microbatch) // (len(visits) - 1)))


def _divide_up(total: int, parts: int) -> int:
    return -(-total // parts)
