import json
import random
from collections import defaultdict
from itertools import accumulate, pairwise

import pytest

from benchmarks import bubbles
from benchmarks.bubbles import Case, pipeline_jobs
from fxplace.planning.schedule.job_graph import Job
from fxplace.planning.schedule.scheduler import schedule

F, B, W, COPY = "forward", "input_grad", "weight_grad", "copy"
CAPPED = ("1f1b", "zero-bubble")
POLICIES = ("gpipe", *CAPPED)


def unroll(tasks, microbatches):
    """Jobs from {name: (device or replicas, duration, role, "needed names")}. A name in capitals runs once."""
    jobs, instances = [], defaultdict(list)
    for name, (devices, duration, role, needed) in tasks.items():
        devices = [devices] if isinstance(devices, str) else devices
        for i in [None] if name.isupper() else range(microbatches):
            needs = []
            for need in needed.split():
                needs += instances[need] if i is None or need.isupper() else [instances[need][i]]
            if i is not None and i >= len(devices):
                needs.append(instances[name][i - len(devices)])
            instances[name].append(len(jobs))
            jobs.append(Job(devices[(i or 0) % len(devices)], duration, tuple(needs), role, i))
    return jobs


def chain(devices, forward=lambda: 1, backward=lambda: 2, copy=None):
    """Tasks f0, f1, ... and then ..., b1, b0, with stage s on devices[s]."""
    tasks, last = {}, ""
    steps = [(f"f{s}", s, forward(), F) for s in range(len(devices))]
    steps += [(f"b{s}", s, backward(), B) for s in reversed(range(len(devices)))]
    for name, stage, duration, role in steps:
        if copy and last and tasks[last][0] != devices[stage]:
            tasks[f"to_{name}"] = (f"{tasks[last][0]}>{devices[stage]}", copy(), COPY, last)
            last = f"to_{name}"
        tasks[name] = (devices[stage], duration, role, f"{last} f{stage}" if role == B else last)
        last = name
    return tasks


def order_on(device, jobs, timeline):
    mine = [jobs[i] for i in timeline.order if jobs[i].resource == device]
    return " ".join(f"{bubbles.LETTERS[job.role]}{job.microbatch}" for job in mine)


def peak(spans):
    changes = sorted(change for start, end in spans for change in ((start, 1), (end, -1)))
    return max(accumulate(step for _, step in changes), default=0)


def peaks(jobs, timeline):
    spans = defaultdict(dict)
    for i in timeline.order:
        job = jobs[i]
        if job.microbatch is not None and job.role != COPY:
            start = spans[job.resource].get(job.microbatch, [timeline.start[i]])[0]
            spans[job.resource][job.microbatch] = start, timeline.end[i]
    return {device: peak(held.values()) for device, held in spans.items()}


def owner(jobs, timeline, producer_role, consumer_role):
    """The most micro-batches between the start of one job and the start of another."""
    starts = {(job.role, job.microbatch): start for job, start in zip(jobs, timeline.start, strict=True)}
    return peak((start, starts[consumer_role, i]) for (role, i), start in starts.items() if role == producer_role)


def pipedream_order(warm_up, microbatches):
    steps = [f"F{i}" for i in range(min(warm_up, microbatches))]
    for i in range(microbatches):
        steps += [f"B{i}", f"F{i + warm_up}"] if i + warm_up < microbatches else [f"B{i}"]
    return " ".join(steps)


def assert_valid(jobs, timeline):
    assert sorted(timeline.order) == list(range(len(jobs)))
    assert all(timeline.start[a] <= timeline.start[b] for a, b in pairwise(timeline.order))
    assert timeline.makespan == max(timeline.end, default=0)
    done, free_at = set(), defaultdict(float)
    for i in timeline.order:
        job = jobs[i]
        assert timeline.start[i] >= free_at[job.resource]
        assert timeline.end[i] == timeline.start[i] + job.duration
        for need in job.needs:
            assert need in done
            delay = jobs[need].delay if jobs[need].resource != job.resource else 0
            assert timeline.start[i] >= timeline.end[need] + delay
        done.add(i)
        free_at[job.resource] = timeline.end[i]


def test_gpipe_timeline():
    timeline = schedule(unroll(chain("ab"), 3), "gpipe")
    assert timeline.start == [0, 1, 2, 1, 2, 3, 4, 6, 8, 6, 8, 10]
    assert timeline.makespan == 12


def test_1f1b_timeline():
    timeline = schedule(unroll(chain("ab"), 3), "1f1b")
    assert timeline.start == [0, 1, 6, 1, 4, 7, 2, 5, 8, 4, 7, 10]
    assert timeline.makespan == 12


def test_zero_bubble_timeline():
    jobs = pipeline_jobs(Case(2, 3, 1, 1, 1, 0))
    timeline = schedule(jobs, "zero-bubble")
    assert order_on("0", jobs, timeline) == "F0 F1 B0 W0 F2 B1 W1 B2 W2"
    assert order_on("1", jobs, timeline) == "F0 B0 F1 B1 W0 F2 B2 W1 W2"
    assert timeline.makespan == 10


def test_delay_applies_only_across_resources():
    jobs = [Job("a", 1, (), F, 0, delay=5), Job("a", 1, (0,), F, 0), Job("b", 1, (0,), F, 0)]
    assert schedule(jobs, "gpipe").start == [0, 1, 6]


def test_work_released_by_an_instant_job_competes_at_once():
    jobs = [Job("a>b", 0, (), COPY, 0), Job("b", 1, (0,), F, 0), Job("b", 1, (), F, 1)]
    assert schedule(jobs, "gpipe").start == [0, 0, 1]


@pytest.mark.parametrize("policy", POLICIES)
def test_no_jobs(policy):
    assert schedule([], policy).makespan == 0


@pytest.mark.parametrize("seed", range(40))
def test_textbook_orders_hold_with_uneven_times_and_copies(seed):
    rng = random.Random(seed)
    devices, microbatches = "abcdef"[: rng.randint(1, 6)], rng.randint(1, 9)

    def time():
        return rng.choice([0.01, 1, 2, 30])

    jobs = unroll(chain(devices, time, time, time if seed % 2 else None), microbatches)
    one_f_one_b, gpipe = schedule(jobs, "1f1b"), schedule(jobs, "gpipe")
    for stage, device in enumerate(devices):
        assert order_on(device, jobs, one_f_one_b) == pipedream_order(len(devices) - stage, microbatches)
        assert order_on(device, jobs, gpipe) == pipedream_order(microbatches, microbatches)


@pytest.mark.parametrize("policy", POLICIES)
def test_in_flight_overrides_the_cap(policy):
    jobs = unroll(chain("abcd"), 12)
    assert peaks(jobs, schedule(jobs, policy, 2))["a"] == 2
    assert peaks(jobs, schedule(jobs, policy, 6))["a"] == 6


def test_recomputation_adds_no_depth():
    tasks = {}
    for name, (device, duration, role, needs) in chain("abc").items():
        if name in ("b0", "b1"):
            tasks[f"again_{name}"] = device, 1, F, needs
            needs = f"again_{name}"
        tasks[name] = device, duration, role, needs
    jobs = unroll(tasks, 8)
    assert peaks(jobs, schedule(jobs, "1f1b")) == {"a": 3, "b": 2, "c": 1}


def test_skip_connections_and_parallel_branches_add_no_depth():
    tasks = {
        "stem": ("a", 1, F, ""),
        "long": ("b", 1, F, "stem"),
        "short": ("c", 0.5, F, "stem"),
        "head": ("d", 1, F, "long short stem"),
        "head_grad": ("d", 2, B, "head"),
        "long_grad": ("b", 2, B, "head_grad long"),
        "short_grad": ("c", 1, B, "head_grad short"),
        "stem_grad": ("a", 2, B, "long_grad short_grad head_grad stem"),
    }
    jobs = unroll(tasks, 12)
    timeline = schedule(jobs, "1f1b")
    assert peaks(jobs, timeline) == {"a": 3, "b": 2, "c": 2, "d": 1}
    assert timeline.makespan == (12 + 2) * 3


@pytest.mark.parametrize("devices", ["abab", "abba", "abcabc", "abccba"])
def test_several_stages_on_one_device_overlap(devices):
    jobs = unroll(chain(devices), 12)
    timeline = schedule(jobs, "1f1b")
    assert max(peaks(jobs, timeline).values()) <= 2 * len(set(devices))
    assert timeline.makespan <= 1.3 * 12 * 6


@pytest.mark.parametrize("policy", CAPPED)
@pytest.mark.parametrize("backward_devices", [["b"], ["b", "c"]])
def test_a_forward_only_device_stays_just_ahead(policy, backward_devices):
    links = [f"a>{device}" for device in backward_devices]
    tasks = {"f": ("a", 1, F, ""), "sent": (links, 0.5, COPY, "f"), "b": (backward_devices, 4, B, "sent")}
    jobs = unroll(tasks, 16)
    timeline = schedule(jobs, policy)
    assert owner(jobs, timeline, F, B) <= len(backward_devices) + 1
    assert timeline.makespan == schedule(jobs, "gpipe").makespan
    assert owner(jobs, schedule(jobs, policy, 1), F, B) == 1


@pytest.mark.parametrize("policy", CAPPED)
def test_weight_gradients_on_another_device_do_not_pile_up(policy):
    jobs = unroll({"f": ("a", 1, F, ""), "b": ("a", 1, B, "f"), "w": ("b", 5, W, "f b")}, 16)
    timeline = schedule(jobs, policy)
    assert owner(jobs, timeline, F, W) == 2
    assert timeline.makespan <= 4 + 16 * 5


@pytest.mark.parametrize("policy", CAPPED)
@pytest.mark.parametrize("in_flight", [None, 3])
@pytest.mark.parametrize("duties", ["slices", "offloads", "collects", "slices offloads collects"])
def test_a_host_neither_limits_nor_inflates_the_depth(policy, in_flight, duties):
    tasks = {"rows": ("host", 0.01, F, "")} if "slices" in duties else {}
    for name, (device, duration, role, needs) in chain("abc").items():
        if "slices" in duties and name in ("f0", "f2", "b0"):
            needs += " rows"
        if "offloads" in duties and role == B:
            tasks[f"out_{name}"] = (f"{device}>host", 0.01, COPY, f"f{name[1]}")
            tasks[f"offload_{name}"] = ("host", 0.01, F, f"out_{name}")
            tasks[f"back_{name}"] = (f"host>{device}", 0.01, COPY, f"offload_{name}")
            needs += f" back_{name}"
        tasks[name] = device, duration, role, needs
    if "collects" in duties:
        tasks["loss"] = ("host", 0.01, F, "f2")
    jobs, plain = unroll(tasks, 12), unroll(chain("abc"), 12)
    timeline, expected = schedule(jobs, policy, in_flight), schedule(plain, policy, in_flight)
    assert timeline.makespan <= expected.makespan + 0.5
    assert peaks(jobs, timeline)["a"] == 3
    if policy == "1f1b" and in_flight is None:
        assert all(order_on(device, jobs, timeline) == order_on(device, plain, expected) for device in "abc")


def test_replicas_deepen_the_stage_that_feeds_them():
    tasks = {
        "f0": ("a", 1, F, ""),
        "f1": (["b", "c"], 2, F, "f0"),
        "b1": (["b", "c"], 4, B, "f1"),
        "b0": ("a", 2, B, "f0 b1"),
    }
    jobs = unroll(tasks, 16)
    timeline = schedule(jobs, "1f1b")
    assert peaks(jobs, timeline) == {"a": 3, "b": 1, "c": 1}
    assert timeline.makespan <= (16 + 2) * 3


@pytest.mark.parametrize("policy", POLICIES)
def test_a_forward_only_pipeline_stays_full(policy):
    tasks = {name: task for name, task in chain("abc", copy=lambda: 0.5).items() if "f" in name}
    assert schedule(unroll(tasks, 10), policy).makespan == 13


@pytest.mark.parametrize("policy", CAPPED)
@pytest.mark.parametrize("in_flight", [None, 2])
def test_a_join_lifts_the_cap_only_where_it_must(policy, in_flight):
    tasks = {
        "f0": ("a", 1, F, ""),
        "f1": ("b", 1, F, "f0"),
        "side": ("e", 0.1, F, ""),
        "NORM": ("b", 0, F, "f1"),
        "f2": ("c", 1, F, "NORM f1 side"),
        "f3": ("d", 1, F, "f2"),
        "b3": ("d", 2, B, "f3"),
        "b2": ("c", 2, B, "f2 b3"),
        "side_grad": ("e", 0, B, "side b2"),
        "NORM_GRAD": ("b", 0, B, "b2"),
        "b1": ("b", 2, B, "NORM_GRAD b2 f1"),
        "b0": ("a", 2, B, "b1 f0"),
    }
    jobs = unroll(tasks, 8)
    timeline = schedule(jobs, policy, in_flight)
    held = peaks(jobs, timeline)
    assert held["a"] == held["b"] == 8
    assert max(held["c"], held["d"], held["e"]) <= (in_flight or 3)
    assert timeline.makespan <= (8 + 1) * (1 + 3 + 2) + 1


def test_a_cap_gives_way_to_a_need_for_a_later_microbatch():
    jobs = [Job("a", 1, (), F, i) for i in range(5)]
    jobs += [Job("a", 1, (i, min(i + 1, 4)), B, i) for i in range(5)]
    timeline = schedule(jobs, "1f1b")
    assert_valid(jobs, timeline)
    assert peaks(jobs, timeline) == {"a": 2}


def random_tasks(rng, joins):
    tasks = {"WEIGHTS": ("link", 1, COPY, "")}
    for number in range(rng.randint(1, 14)):
        role = rng.choice([F, F, B, B, W, COPY])
        devices = "link" if role == COPY else rng.sample("abcd", rng.choice([1, 1, 1, 2]))
        needs = rng.sample(list(tasks), min(len(tasks), rng.randint(0, 3)))
        name = f"JOIN{number}" if joins and rng.random() < 0.2 else f"task{number}"
        tasks[name] = devices, rng.choice([0, 0.5, 1, 3]), role, " ".join(needs)
    return tasks | {"UPDATE": ("a", 1, "update", " ".join(tasks))}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("joins", [False, True])
def test_random_steps(policy, joins):
    rng = random.Random(0)
    for _ in range(150):
        jobs = [
            job._replace(delay=rng.choice([0, 0.25])) for job in unroll(random_tasks(rng, joins), rng.randint(1, 7))
        ]
        in_flight = rng.choice([None, 1, 2, 3])
        timeline = schedule(jobs, policy, in_flight)
        assert_valid(jobs, timeline)
        assert timeline == schedule(jobs, policy, in_flight)
        if in_flight and not joins:
            assert max(peaks(jobs, timeline).values(), default=0) <= in_flight


@pytest.mark.parametrize("policy", POLICIES)
def test_arbitrary_graphs_never_deadlock(policy):
    rng = random.Random(1)
    for _ in range(200):
        jobs = []
        for index in range(rng.randint(1, 40)):
            needs = tuple(rng.choices(range(index), k=min(index, rng.randint(0, 3))))
            role, microbatch = rng.choice([F, B, W, COPY, "update"]), rng.choice([None, 0, 1, 2, 3])
            jobs.append(Job(rng.choice("abc"), rng.choice([0, 1, 2]), needs, role, microbatch, rng.choice([0, 1])))
        assert_valid(jobs, schedule(jobs, policy, rng.choice([None, 1, 2])))


def test_the_published_table_is_met():
    assert bubbles.main([]) == 0


def test_a_miss_fails_the_benchmark(monkeypatch):
    monkeypatch.setattr(bubbles, "TABLE", [bubbles.TABLE[0]._replace(zb_h1=0.01)])
    assert bubbles.main([]) == 1


@pytest.mark.parametrize("seed", range(15))
def test_zero_bubble_away_from_the_table(seed):
    rng = random.Random(seed)
    p, backward = rng.randint(2, 7), rng.uniform(0.7, 1)
    case = Case(p, rng.randint(2 * p, 4 * p), 1, backward, rng.uniform(0.4, backward), 0)
    jobs = pipeline_jobs(case)
    tight, roomy = schedule(jobs, "zero-bubble"), schedule(jobs, "zero-bubble", 2 * p)
    assert max(peaks(jobs, tight).values()) == p
    zb_h1_bubble = (p - 1) * (case.forward + case.input_grad - case.weight_grad)
    assert tight.makespan <= case.work + zb_h1_bubble + 1e-9
    assert roomy.makespan <= 1.005 * case.lower_bound


def test_one_case_as_json(tmp_path):
    out = tmp_path / "case.json"
    assert bubbles.main(["--case", "2", "2", "1", "1", "1", "0", "--in-flight", "1", "--out", str(out)]) == 0
    assert json.loads(out.read_text()) == [[[letter, i] for i in range(2) for letter in "FBW"]] * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--case 0 2 1 1 1 0", "P must be a whole number"),
        ("--case 2 2.5 1 1 1 0", "M must be a whole number"),
        ("--case 2 2 1 x 1 0", "B must be a finite time"),
        ("--case 2 2 1 1 1 -1", "C must be a finite time"),
        ("--case 2 2 1 1 1 0 --in-flight 0", "--in-flight must be at least 1"),
        ("--case 2 2 1 1 1 0 --out .", "cannot write"),
        ("--in-flight 2", "need --case"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        bubbles.main(arguments.split())
    assert message in capsys.readouterr().err
