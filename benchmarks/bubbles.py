"""Check the scheduler against the published Zero Bubble schedules, or write the schedule of one case as JSON.

p identical stages run m micro-batches. F waits for the stage before and B for the stage after, each plus the
delay c; W waits for its own B. The bubble rate is 1 - m(F + B + W) / makespan.
"""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fxplace.planning.schedule.job_graph import Job, Role
from fxplace.planning.schedule.scheduler import schedule


class Case(NamedTuple):
    stages: int
    microbatches: int
    forward: float
    input_grad: float
    weight_grad: float
    delay: float

    @property
    def work(self) -> float:
        return self.microbatches * (self.forward + self.input_grad + self.weight_grad)

    @property
    def lower_bound(self) -> float:
        """The last stage waits for the first micro-batch, then does all its work."""
        return (self.stages - 1) * (self.forward + self.delay) + self.work


class Published(NamedTuple):
    case: Case
    one_f_one_b: float
    zb_h1: float
    zb_h2: float


# Profiled times and bubble rates from Qi et al., "Zero Bubble Pipeline Parallelism", ICLR 2024, as given in
# sail-sg/zero-bubble-pipeline-parallelism. The ZB-H2 rates are recomputed from that schedule's makespan; the paper
# reports the longest stage's span instead.
TABLE = (
    Published(Case(8, 24, 18.522, 18.086, 9.337, 0.601), 0.2431, 0.1585, 0.1083),
    Published(Case(8, 64, 29.935, 29.621, 19.388, 0.535), 0.1091, 0.0554, 0.0405),
    Published(Case(16, 48, 11.347, 11.248, 8.132, 0.377), 0.2552, 0.1397, 0.1065),
    Published(Case(32, 96, 10.419, 10.207, 7.715, 0.408), 0.2646, 0.1421, 0.1098),
)
PUBLISHED_DIGITS = 4
BOUND_TOLERANCE = 0.005
LETTERS = {"forward": "F", "input_grad": "B", "weight_grad": "W"}


def pipeline_jobs(case: Case, fused: bool = False) -> list[Job]:
    """The case's jobs, on devices named by stage number. A fused backward sends only after B and W together."""
    jobs: list[Job] = []
    latest: dict[tuple[int, Role], int] = {}

    def add(stage: int, role: Role, duration: float, microbatch: int, needs: tuple[int, ...]) -> tuple[int]:
        previous = (latest[stage, role],) if microbatch else ()
        latest[stage, role] = len(jobs)
        jobs.append(Job(str(stage), duration, needs + previous, role, microbatch, case.delay))
        return (len(jobs) - 1,)

    for microbatch in range(case.microbatches):
        last: tuple[int, ...] = ()
        for stage in range(case.stages):
            last = add(stage, "forward", case.forward, microbatch, last)
        for stage in reversed(range(case.stages)):
            duration = case.input_grad + (case.weight_grad if fused else 0)
            last = add(stage, "input_grad", duration, microbatch, (*last, latest[stage, "forward"]))
            if not fused:
                add(stage, "weight_grad", case.weight_grad, microbatch, last)
    return jobs


def stage_orders(case: Case, in_flight: int | None) -> list[list[tuple[str, int | None]]]:
    jobs = pipeline_jobs(case)
    orders: list[list[tuple[str, int | None]]] = [[] for _ in range(case.stages)]
    for index in schedule(jobs, "zero-bubble", in_flight).order:
        job = jobs[index]
        orders[int(job.resource)].append((LETTERS[job.role], job.microbatch))
    return orders


def check_table() -> bool:
    """Print our bubble rates beside the published ones, and say whether every row met both targets."""
    print("  p   m |   1f1b   1F1B |  cap p  ZB-H1 | cap 2p  ZB-H2  over bound")
    all_met = True
    for case, one_f_one_b, zb_h1, zb_h2 in TABLE:
        jobs = pipeline_jobs(case)
        makespans = (
            schedule(pipeline_jobs(case, fused=True), "1f1b").makespan,
            schedule(jobs, "zero-bubble", case.stages).makespan,
            schedule(jobs, "zero-bubble", 2 * case.stages).makespan,
        )
        fused, tight, roomy = (round(1 - case.work / makespan, PUBLISHED_DIGITS) for makespan in makespans)
        excess = max(0.0, makespans[-1] / case.lower_bound - 1)
        met = tight <= zb_h1 and excess <= BOUND_TOLERANCE
        all_met &= met
        print(
            f"{case.stages:3} {case.microbatches:3} | {fused:.4f} {one_f_one_b:.4f} | {tight:.4f} {zb_h1:.4f} |"
            f" {roomy:.4f} {zb_h2:.4f} {excess:11.2%}  {'ok' if met else 'MISS'}"
        )
    return all_met


def parse_case(words: Sequence[str]) -> Case:
    for name, word in zip("PM", words[:2], strict=True):
        if not word.isdecimal() or int(word) < 1:
            raise ValueError(f"{name} must be a whole number of at least 1, not {word!r}")
    times = []
    for name, word in zip("FBWC", words[2:], strict=True):
        try:
            time = float(word)
        except ValueError:
            time = math.nan
        if not 0 <= time < math.inf:
            raise ValueError(f"{name} must be a finite time of at least 0, not {word!r}")
        times.append(time)
    return Case(int(words[0]), int(words[1]), *times)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", nargs=6, metavar=tuple("PMFBWC"), help="schedule this case instead of the table")
    parser.add_argument("--in-flight", type=int, metavar="K", help="micro-batches a stage may hold (default: P)")
    parser.add_argument("--out", type=Path, metavar="FILE", help="where the JSON goes (default: standard output)")
    args = parser.parse_args(argv)
    if args.case is None:
        if args.in_flight is not None or args.out is not None:
            parser.error("--in-flight and --out need --case P M F B W C")
        return 0 if check_table() else 1
    if args.in_flight is not None and args.in_flight < 1:
        parser.error(f"--in-flight must be at least 1, not {args.in_flight}")
    try:
        case = parse_case(args.case)
    except ValueError as error:
        parser.error(f"--case: {error}")
    text = json.dumps(stage_orders(case, args.in_flight))
    if args.out is None:
        print(text)
        return 0
    try:
        args.out.write_text(text + "\n")
    except OSError as error:
        parser.error(f"cannot write {args.out}: {error.strerror}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
