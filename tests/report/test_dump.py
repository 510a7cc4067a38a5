"""The files that `plan.dump` writes."""

import ast
import itertools
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import fxplace
from fxplace.report.dump.dot import _boxes, _edges
from fxplace.report.wording import printable
from tests.support.harness import A, B, compiled, mlp, random_batches, regression, training
from tests.support.sample_plans import GPUS, HOSTILE_NAMES, deep_plan, hostile_plan, joined_plan, pipeline_plan, plan_of

FILES = {"summary.txt", "placed.py", "graph.dot", "trace.json", "placement.toml", "report.html"}
needs_dot = pytest.mark.skipif(shutil.which("dot") is None, reason="Graphviz is not installed")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def replicated_plan():
    return pipeline_plan(devices=GPUS, placement={"0-1": GPUS[:2], "2-4": GPUS[2:]}, clip=1.0)


def test_it_makes_the_folder_and_a_listing_for_each_pass(tmp_path):
    plan = pipeline_plan()
    folder = plan.dump(str(tmp_path / "new" / "plan"))
    listings = [f"{number:02}-{name}.txt" for number, (name, _) in enumerate(plan._compiled_plan.replay_passes())]
    assert set(contents(folder)) == FILES | set(listings)
    assert "cuda" not in (folder / "00-capture.txt").read_text()
    last = (folder / listings[-1]).read_text()
    assert re.search(r"ir\.transfer\(\w+\)  # cuda:1 \| forward \| 2 \| \S+:\d+ \| cuda:0 -> cuda:1, 1.0 KiB", last)


def test_dumping_again_changes_nothing(tmp_path):
    plan = joined_plan()
    assert contents(plan.dump(tmp_path / "first")) == contents(plan.dump(tmp_path / "second"))


@pytest.mark.slow
def test_the_bytes_are_the_same_under_any_hash_seed(tmp_path):
    script = (
        "import sys; from tests.report.test_dump import *\n"
        "for build in (joined_plan, replicated_plan): build().dump(Path(sys.argv[1], build.__name__))"
    )
    for seed in "12":
        command = [sys.executable, "-c", script, tmp_path / seed]
        subprocess.run(command, env=os.environ | {"PYTHONHASHSEED": seed}, cwd=Path(__file__).parents[2], check=True)
    for name in ("joined_plan", "replicated_plan"):
        assert contents(tmp_path / "1" / name) == contents(tmp_path / "2" / name)


def test_it_removes_only_its_own_stale_files(tmp_path):
    pipeline_plan().dump(tmp_path / "used")
    own = {"notes.txt": b"mine", "11-results.txt": b"mine too"}
    for name, content in own.items():
        (tmp_path / "used" / name).write_bytes(content)
    plan = pipeline_plan(microbatches=1)
    assert contents(plan.dump(tmp_path / "used")) == contents(plan.dump(tmp_path / "fresh")) | own


@pytest.mark.parametrize("target", ["file", "file/below", "nul\0"])
def test_a_folder_that_cannot_be_written(tmp_path, target):
    (tmp_path / "file").touch()
    with pytest.raises(fxplace.FxplaceError, match=r"cannot dump the plan into .*Name a folder"):
        pipeline_plan().dump(tmp_path / target)


def test_the_environment_variable_dumps_each_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("FXPLACE_DUMP", str(tmp_path))
    step = compiled(training(mlp(4, 4, 2), regression).step, placement={"0-1": A, "2": B})
    for rows in (4, 4, 6):
        step(*random_batches((rows, 4), (rows, 2))[0])
    summaries = {(folder / "summary.txt").read_text() for folder in tmp_path.iterdir()}
    assert len(list(tmp_path.iterdir())) == len(step.plans) >= 2
    assert summaries == {f"{plan}\n" for plan in step.plans}


def test_the_python_computes_the_step(tmp_path):
    model, (x,) = mlp(4, 4, 2), random_batches((3, 4))[0]
    function = torch.no_grad()(lambda x: model(x).clamp(max=float("inf")).double())
    plan = compiled(function, devices=["cpu:0", "cpu:1"], placement={"0": "cpu:0", "2": "cpu:1"}, microbatches=1).plan(
        x
    )
    path = plan.dump(tmp_path) / "placed.py"
    assert re.search(r"# cpu:1 \| forward \| 2 \| \S+test_dump\.py:\d+\n", path.read_text())
    tensors = {"x": x, **model.state_dict()}
    arguments = [tensors[name] for name in re.findall(r",  # (\S+) on ", path.read_text())]
    (result,) = runpy.run_path(str(path))["step"](*arguments)
    torch.testing.assert_close(result, function(x))


def test_hostile_names_stay_in_the_pythons_comments(tmp_path):
    text = (hostile_plan().dump(tmp_path) / "placed.py").read_text(encoding="utf-8")
    assert all(printable(name) in text for name in HOSTILE_NAMES)
    assert "SystemExit" not in ast.dump(ast.parse(text))


def test_the_trace_is_the_simulation(tmp_path):
    plan = replicated_plan()
    events = json.loads((plan.dump(tmp_path) / "trace.json").read_text())["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    tracks, peaks = defaultdict(list), defaultdict(int)
    for event in events:
        if event["ph"] == "X":
            tracks[names[event["tid"]]].append((event["ts"], event["ts"] + event["dur"]))
        elif event["ph"] == "C":
            peaks[event["name"]] = max(peaks[event["name"]], event["args"]["bytes"])
    assert {*GPUS, "cuda:0 > cuda:2", "cuda:3 > cuda:1"} <= set(tracks)
    assert all(one[1] <= other[0] + 1e-6 for spans in tracks.values() for one, other in itertools.pairwise(spans))
    assert max(spans[-1][1] for spans in tracks.values()) == pytest.approx(plan.step_time * 1e6, abs=0.01)
    assert [peaks[device] for device in GPUS] == [plan.peak_memory[device] for device in GPUS]


def offloading_plan():
    return plan_of(mlp(*[16] * 12, 4), placement={"*": GPUS[0], "*:backward": GPUS[1]}, offload=True, microbatches=2)


@pytest.mark.parametrize("build", [pipeline_plan, joined_plan, replicated_plan, offloading_plan])
def test_the_edges_carry_every_transferred_byte(build):
    plan = build()
    edges = _edges(plan._compiled_plan, _boxes(plan._compiled_plan))
    assert sum(edges.values()) == sum(transfer.nbytes for transfer in plan.transfers)


def drawn_texts(plan, folder):
    command = ["dot", "-Tsvg", plan.dump(folder) / "graph.dot"]
    drawing = subprocess.run(command, capture_output=True, check=True, timeout=60)
    assert drawing.stderr == b""
    return [element.text for element in ElementTree.fromstring(drawing.stdout).iterfind(".//{*}text")]


@needs_dot
def test_graphviz_draws_hostile_names_as_text(tmp_path):
    assert {*map(printable, HOSTILE_NAMES), "512 B", *GPUS} <= set(drawn_texts(hostile_plan(), tmp_path))


@needs_dot
def test_graphviz_draws_a_big_graph_by_groups_of_modules(tmp_path):
    texts = drawn_texts(deep_plan(), tmp_path)
    assert {"32-63", "backward", "16.0 KiB"} <= set(texts)
    assert len(texts) < 200
