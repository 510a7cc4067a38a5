"""Run the solver on a workload in the format of msr-fiddle/dnn-partitioning.

    python benchmarks/partitioning.py FILE --out SPLIT

A workload has `maxFPGAs` accelerators of `maxSizePerFPGA` bytes each, and a CPU that has no memory limit and pays
nothing for transfers. The split lists the node ids on each: {"fpgas": [{"nodes": [...]}, ...], "cpus": [...]}.
"""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import networkx as nx

from fxplace.planning.partition.solver import Infeasible, Machine, balance, loads


@dataclass(frozen=True)
class Workload:
    graph: nx.DiGraph[Any]
    accelerators: list[Machine]
    cpus: list[Machine]

    @property
    def machines(self) -> list[Machine]:
        return self.accelerators + self.cpus


def read_workload(document: object) -> Workload:
    """Build the solver's input from parsed JSON, or raise ValueError naming the faulty entry."""
    top = _record(document, "the file")
    accelerators = [Machine(_amount(top, "maxSizePerFPGA", "the file"))] * _count(top, "maxFPGAs")
    cpus = [Machine(link_cost=0.0)] * _count({"maxCPUs": 1, **top}, "maxCPUs")
    if not (accelerators or cpus):
        raise ValueError("the file has no machine")

    graph: nx.DiGraph[Any] = nx.DiGraph()
    for where, node in _records(top, "nodes"):
        name = _label(node, "id", where)
        if name in graph:
            raise ValueError(f"{where} repeats the id {name!r}")
        accelerated = _amount(node, "fpgaLatency", where) if node.get("supportedOnFpga", True) else math.inf
        graph.add_node(
            name,
            time=[accelerated] * len(accelerators) + [_amount(node, "cpuLatency", where)] * len(cpus),
            size=_amount(node, "size", where),
            group=None if node.get("colorClass") is None else _label(node, "colorClass", where),
        )
    for where, edge in _records(top, "edges"):
        source, target = _label(edge, "sourceId", where), _label(edge, "destId", where)
        for end in (source, target):
            if end not in graph:
                raise ValueError(f"{where} refers to {end!r}, which is no node's id")
        earlier = graph.get_edge_data(source, target, default={"cost": 0.0})
        graph.add_edge(source, target, cost=max(_amount(edge, "cost", where), earlier["cost"]))
    if not nx.is_directed_acyclic_graph(graph):
        raise ValueError(f"the edges form a cycle through {[edge[0] for edge in nx.find_cycle(graph)]}")
    return Workload(graph, accelerators, cpus)


def describe_split(workload: Workload, assignment: Mapping[Hashable, int]) -> dict[str, Any]:
    devices: list[dict[str, list[Hashable]]] = [{"nodes": []} for _ in workload.machines]
    for node, machine in assignment.items():
        devices[machine]["nodes"].append(node)
    return {"fpgas": devices[: len(workload.accelerators)], "cpus": devices[len(workload.accelerators) :]}


def _record(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} must be a JSON object")
    return value


def _field(record: Mapping[str, Any], key: str, where: str) -> Any:
    if key not in record:
        raise ValueError(f'{where} has no "{key}"')
    return record[key]


def _records(top: Mapping[str, Any], key: str) -> list[tuple[str, dict[str, Any]]]:
    entries = _field(top, key, "the file")
    if not isinstance(entries, list):
        raise ValueError(f'"{key}" must be a list')
    return [(f"{key}[{index}]", _record(entry, f"{key}[{index}]")) for index, entry in enumerate(entries)]


def _amount(record: Mapping[str, Any], key: str, where: str) -> float:
    value = _field(record, key, where)
    if type(value) not in (int, float) or not 0 <= value <= sys.float_info.max:
        raise ValueError(f'"{key}" of {where} must be a finite number of at least 0, not {value!r}')
    return float(value)


def _count(top: Mapping[str, Any], key: str) -> int:
    value = _amount(top, key, "the file")
    if not value.is_integer():
        raise ValueError(f'"{key}" must be a whole number, not {value}')
    return int(value)


def _label(record: Mapping[str, Any], key: str, where: str) -> int | str:
    value = _field(record, key, where)
    if isinstance(value, bool) or not isinstance(value, int | str):
        raise ValueError(f'"{key}" of {where} must be an integer or a string, not {value!r}')
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path, help="the workload, as JSON")
    parser.add_argument("--out", type=Path, metavar="SPLIT", help="where to write the split")
    parser.add_argument("--effort", type=float, default=1.0, help="scales the search (default: 1)")
    arguments = parser.parse_args()
    if not 0 <= arguments.effort < math.inf:
        parser.error(f"--effort must be finite and at least 0, not {arguments.effort}")
    try:
        workload = read_workload(json.loads(arguments.file.read_bytes()))
        started = time.perf_counter()
        assignment = balance(workload.graph, workload.machines, effort=arguments.effort)
        seconds = time.perf_counter() - started
        if arguments.out:
            arguments.out.write_text(json.dumps(describe_split(workload, assignment)) + "\n")
    except OSError as error:
        sys.exit(f"error: {error}")
    except json.JSONDecodeError as error:
        sys.exit(f"error: {arguments.file} is not JSON: {error}")
    except (ValueError, Infeasible) as error:
        sys.exit(f"error: {arguments.file}: {error}")
    largest = max(loads(workload.graph, workload.machines, assignment))
    print(f"{arguments.file.stem}: largest load {largest:.6g}, solved in {seconds:.2f} s")


if __name__ == "__main__":
    main()
