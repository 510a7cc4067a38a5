"""The solver against brute force, priced by a second, literal reading of the definition of load."""

import itertools
import json
import math
import os
import random
import subprocess
import sys
from pathlib import Path

import networkx as nx
import pytest

from benchmarks import partitioning
from fxplace.planning.partition import contiguous, solver
from fxplace.planning.partition.solver import Infeasible, Machine, balance, loads


def random_problem(seed, node_count, machine_count):
    rng = random.Random(seed)
    speeds = [rng.choice([1, 1, 2, 5]) for _ in range(machine_count)]
    cost_scale = rng.choice([0.2, 2, 8])
    graph = nx.DiGraph()
    for index in range(node_count):
        work = rng.uniform(0, 10)
        time = [work / speed for speed in speeds]
        if rng.random() < 0.1:
            time[rng.randrange(machine_count)] = math.inf
        graph.add_node(f"n{index}", time=time, size=rng.randint(0, 9))
        if rng.random() < 0.25:
            graph.nodes[f"n{index}"]["group"] = f"g{rng.randrange(node_count // 4)}"
        for source in rng.sample(range(index), min(index, rng.randint(1, 2))):
            graph.add_edge(f"n{source}", f"n{index}", cost=cost_scale * rng.choice([0.1, 0.5, 1]))
    share = sum(size for _, size in graph.nodes(data="size")) / machine_count
    machines = [
        Machine(rng.choice([math.inf, share, 1.1 * share, 1.5 * share]), rng.choice([0, 1, 1, 2])) for _ in speeds
    ]
    return graph, machines


def chain(times, *, cost=0.0, size=0, machine_count=2):
    graph = nx.DiGraph()
    for node, time in enumerate(times):
        graph.add_node(node, time=[time] * machine_count, size=size)
    nx.add_path(graph, list(graph), cost=cost)
    return graph


def literal_loads(graph, machines, assignment):
    dearest = [{} for _ in machines]
    for source, target, cost in graph.edges(data="cost"):
        if assignment[source] != assignment[target]:
            for paid in (dearest[assignment[source]], dearest[assignment[target]]):
                paid[source] = max(paid.get(source, 0), cost)
    totals = [machine.link_cost * sum(paid.values()) for machine, paid in zip(machines, dearest, strict=True)]
    for node, time in graph.nodes(data="time"):
        totals[assignment[node]] += time[assignment[node]]
    return totals


def groups_of(graph):
    groups = {}
    for node, group in graph.nodes(data="group"):
        groups.setdefault(group or node, []).append(node)
    return list(groups.values())


def largest_load(graph, machines, assignment):
    """Infinite if the assignment breaks a group, a capacity or a pin."""
    used = [0] * len(machines)
    for node, size in graph.nodes(data="size", default=0):
        used[assignment[node]] += size
    if any(size > machine.capacity for size, machine in zip(used, machines, strict=True)):
        return math.inf
    if any(assignment[node] != assignment[group[0]] for group in groups_of(graph) for node in group):
        return math.inf
    return max(literal_loads(graph, machines, assignment))


def brute_force(graph, machines, *, contiguous=False):
    groups, indices = groups_of(graph), range(len(machines))
    choices = (
        itertools.combinations_with_replacement(indices, len(groups))
        if contiguous
        else itertools.product(indices, repeat=len(groups))
    )
    return min(
        largest_load(graph, machines, {node: at for group, at in zip(groups, choice, strict=True) for node in group})
        for choice in choices
    )


def solved_load(graph, machines, **options):
    try:
        assignment = balance(graph, machines, **options)
    except Infeasible:
        return math.inf
    load = largest_load(graph, machines, assignment)
    assert load < math.inf
    return load


@pytest.mark.parametrize("seed", range(10))
def test_loads_follow_the_definition(seed):
    graph, machines = random_problem(seed, 20, 4)
    rng = random.Random(seed)
    assignment = {node: rng.randrange(4) for node in graph}
    assert loads(graph, machines, assignment) == pytest.approx(literal_loads(graph, machines, assignment))


def test_a_value_is_paid_for_once_on_each_machine():
    graph = nx.DiGraph()
    graph.add_nodes_from("abcd", time=[1, 1, 1])
    nx.add_star(graph, "abcd", cost=10)
    machines = [Machine(), Machine(link_cost=2), Machine(link_cost=0)]
    assert loads(graph, machines, {"a": 0, "b": 1, "c": 1, "d": 2}) == [11, 22, 1]


@pytest.mark.parametrize("seed", range(30))
def test_is_within_two_percent_of_brute_force(seed, monkeypatch):
    graph, machines = random_problem(seed, *[(10, 2), (8, 3), (6, 4)][seed % 3])
    optimum = brute_force(graph, machines)
    assert solved_load(graph, machines) <= 1.02 * optimum
    # Graphs this small never reach the annealer unless the exhaustive search is off.
    monkeypatch.setattr(solver, "_EXHAUSTIVE_STEPS", 0)
    assert solved_load(graph, machines) <= 1.02 * optimum


@pytest.mark.parametrize("seed", range(30))
def test_contiguous_split_is_the_best_one(seed):
    graph, machines = random_problem(seed, 11, 2 + seed % 3)
    optimum = brute_force(graph, machines, contiguous=True)
    assert solved_load(graph, machines, contiguous=True) == pytest.approx(optimum)
    if optimum < math.inf:
        assignment = balance(graph, machines, contiguous=True)
        order = [assignment[group[0]] for group in groups_of(graph)]
        assert order == sorted(order)


def test_contiguous_split_from_sampled_boundaries_is_close(monkeypatch):
    rng = random.Random(0)
    graph, machines = chain([rng.random() for _ in range(400)], cost=20, size=1, machine_count=4), [Machine(120)] * 4
    exact = solved_load(graph, machines, contiguous=True)
    monkeypatch.setattr(contiguous, "_MAX_RUNS", 1000)
    monkeypatch.setattr(contiguous, "_THINNED_RUNS", 1000)
    assert solved_load(graph, machines, contiguous=True) <= 1.02 * exact


@pytest.mark.parametrize("effort", [0, 1])
@pytest.mark.parametrize("seed", range(5))
def test_is_never_worse_than_the_contiguous_split(seed, effort):
    graph, machines = random_problem(seed, 40, 4)
    assert solved_load(graph, machines, effort=effort) <= solved_load(graph, machines, contiguous=True)


def test_finds_a_planted_split_among_shuffled_nodes():
    nodes = list(itertools.product(range(4), range(15)))
    random.Random(0).shuffle(nodes)
    graph = nx.DiGraph()
    graph.add_nodes_from(nodes, time=[1] * 4, size=1)
    for branch in range(4):
        nx.add_path(graph, [(branch, depth) for depth in range(15)], cost=3)
    for depth in range(15):
        nx.add_path(graph, [(branch, depth) for branch in range(4)], cost=0.01)
    assert solved_load(graph, [Machine(capacity=15)] * 4) == pytest.approx(15.3)


def test_follows_the_flow_of_a_shuffled_graph_without_any_search():
    ordered = chain([1] * 40, cost=2, machine_count=4)
    graph = nx.DiGraph()
    graph.add_nodes_from(random.Random(0).sample(list(ordered.nodes(data=True)), 40))
    graph.add_edges_from(ordered.edges(data=True))
    assert solved_load(graph, [Machine()] * 4, effort=0) == 13


def test_fits_what_no_contiguous_split_can():
    graph, machines = chain([1, 1, 1, 1]), [Machine(capacity=5)] * 2
    nx.set_node_attributes(graph, dict(enumerate([3, 3, 2, 2])), "size")
    assert solved_load(graph, machines, contiguous=True) == math.inf
    assert solved_load(graph, machines) == 2


@pytest.mark.parametrize("contiguous", [False, True])
def test_leaves_machines_empty_when_traffic_costs_more(contiguous):
    assignment = balance(chain([1] * 6, cost=10, machine_count=3), [Machine()] * 3, contiguous=contiguous)
    assert len(set(assignment.values())) == 1


@pytest.mark.parametrize("contiguous", [False, True])
def test_ties_go_to_less_traffic(contiguous):
    assignment = balance(chain([100, 1, 1, 1], cost=1, machine_count=4), [Machine()] * 4, contiguous=contiguous)
    assert assignment[0] != assignment[1] == assignment[2] == assignment[3]


def test_a_group_may_share_its_name_with_a_node():
    graph = chain([1, 1])
    graph.nodes[1]["group"] = 0
    assert set(balance(graph, [Machine()] * 2).values()) == {0, 1}


@pytest.mark.parametrize("node_count", [0, 1, 50])
def test_graphs_with_no_work(node_count):
    assert solved_load(chain([0] * node_count, size=1), [Machine(capacity=30)] * 2) == 0


def test_result_does_not_depend_on_hash_order():
    script = "from tests.planning.test_solver import *; print(list(balance(*random_problem(1, 40, 4)).items()))"
    other_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = {**os.environ, "PYTHONHASHSEED": other_seed}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=Path(__file__).parents[2])
    assert printed.decode().strip() == str(list(balance(*random_problem(1, 40, 4)).items()))


@pytest.mark.parametrize("contiguous", [False, True])
def test_infeasible_says_why(contiguous):
    with pytest.raises(Infeasible, match="12 bytes into capacities of 7, 7"):
        balance(chain([1, 1, 1], size=4), [Machine(7)] * 2, contiguous=contiguous)
    with pytest.raises(Infeasible, match=r"Node 0 .* 8 bytes, .* holds 7"):
        balance(chain([1], size=8), [Machine(7)] * 2, contiguous=contiguous)
    graph = nx.DiGraph()
    graph.add_node("a", time=[1, math.inf], group="layer")
    graph.add_node("b", time=[math.inf, 1], group="layer")
    with pytest.raises(Infeasible, match="No machine is allowed to run node 'a'"):
        balance(graph, [Machine()] * 2, contiguous=contiguous)


WORKLOAD = {
    "maxFPGAs": 1,
    "maxSizePerFPGA": 10,
    "nodes": [
        {"id": 7, "fpgaLatency": 1, "cpuLatency": 9, "size": 6},
        {"id": 3, "fpgaLatency": 1, "cpuLatency": 4, "size": 6},
    ],
    "edges": [{"sourceId": 7, "destId": 3, "cost": 2}],
}


def run_benchmark(text, folder, monkeypatch):
    (folder / "workload.json").write_text(text)
    monkeypatch.setattr(sys, "argv", ["", str(folder / "workload.json"), "--out", str(folder / "split.json")])
    partitioning.main()
    return json.loads((folder / "split.json").read_text())


def test_benchmark_writes_the_split(tmp_path, monkeypatch, capsys):
    split = run_benchmark(json.dumps(WORKLOAD), tmp_path, monkeypatch)
    assert split == {"fpgas": [{"nodes": [7]}], "cpus": [{"nodes": [3]}]}
    assert "largest load 4," in capsys.readouterr().out


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ("{", "is not JSON"),
        ([], "must be a JSON object"),
        ({**WORKLOAD, "maxFPGAs": "six"}, '"maxFPGAs" .* must be a finite number'),
        ({**WORKLOAD, "nodes": [{"id": 7}]}, r'nodes\[0\] has no "fpgaLatency"'),
        ({**WORKLOAD, "nodes": WORKLOAD["nodes"] * 2}, "repeats the id 7"),
        ({**WORKLOAD, "edges": [{"sourceId": 7, "destId": 8, "cost": 1}]}, "refers to 8"),
        ({**WORKLOAD, "edges": [{"sourceId": 7, "destId": 7, "cost": 1}]}, "cycle"),
        ({**WORKLOAD, "maxCPUs": 0, "maxFPGAs": 0}, "no machine"),
        ({**WORKLOAD, "maxCPUs": 0}, "Found no assignment"),
    ],
)
def test_benchmark_explains_a_bad_file(document, message, tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match=message):
        run_benchmark(document if isinstance(document, str) else json.dumps(document), tmp_path, monkeypatch)


def test_it_loads_without_torch():
    code = "import sys, fxplace.planning.partition.solver, fxplace.planning.schedule.scheduler\n"
    code += "sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=100).returncode == 0
