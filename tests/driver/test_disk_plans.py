"""A second run traces nothing and searches nothing, any change misses, and no entry on disk can do harm."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.capture.tracing import trace
from fxplace.core import plain_data, torch_compat
from fxplace.core.machine import disk_cache
from fxplace.driver import search
from tests.support.calls import record_calls
from tests.support.harness import A, B, against_eager, mlp, random_batches, training

pytestmark = pytest.mark.usefixtures("empty_cache")
BATCHES = random_batches((8, 4), count=1)
slope = 2.0


@torch.library.custom_op("disk_tests::leak", mutates_args=())
def leak(x: torch.Tensor) -> torch.Tensor:
    return x.relu()


leak.register_fake(torch.empty_like)
leak.register_autograd(lambda _, grad: grad * slope)


@pytest.fixture
def work(monkeypatch):
    """How many traces there have been, and how many runs of the preparing passes."""
    lists = record_calls(monkeypatch, trace, "capture"), record_calls(monkeypatch, search.Search, "__init__")
    return lambda: tuple(map(len, lists))


def run(width=8, factor=2.0, mode="none", frozen=(), dtype=torch.float32, name="one", batches=BATCHES, **settings):
    def loss(model, x):
        return F.softsign(F.gelu(leak(model[name](x.to(dtype))), approximate=mode)).mean() * factor

    def build():
        model = nn.ModuleDict({name: mlp(4, width, 4).to(dtype)})
        for index in frozen:
            model[name][index].requires_grad_(False)
        return training(model, loss)

    return against_eager(build, batches, **{"devices": [A, B], "microbatches": 2} | settings).step


def test_a_second_run_gets_the_same_plans_for_no_work(work):
    batches = [random_batches((rows, 4))[0] for rows in (8, 6, 12)]
    first, done = run(batches=batches), work()
    second = run(batches=batches)
    assert work() == done == (2, 2)
    assert [str(each.graph_module.graph) for each in first.plans] == [
        str(each.graph_module.graph) for each in second.plans
    ]
    assert [each.step_time for each in first.plans] == [each.step_time for each in second.plans]


def test_a_plan_from_disk_can_be_dumped(tmp_path):
    run()
    assert list(run().plans[0].dump(tmp_path).glob("*.html"))


@pytest.mark.parametrize(
    "change",
    [{"width": 9}, {"factor": 3.0}, {"mode": "tanh"}, {"frozen": [0]}, {"dtype": torch.float64}, {"name": "other"}],
    ids=lambda change: next(iter(change)),
)
def test_another_program_is_traced(work, change):
    run()
    run(**change)
    assert work() == (2, 2)


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (sys.modules[__name__], "slope", 3.0),
        (torch.Tensor, "abs", lambda x: x * x),
        (torch.backends.cudnn, "benchmark", True),
        (torch, "__version__", "2.99"),
        (disk_cache, "own_source", lambda: "another"),
    ],
    ids=["a custom op's backward", "a patch below torch's function", "a flag", "torch's version", "our code"],
)
def test_other_code_is_traced(work, monkeypatch, owner, name, value):
    run()
    monkeypatch.setattr(owner, name, value)
    run()
    assert work() == (2, 2)


@pytest.mark.parametrize(
    "change",
    [
        {"microbatches": 4},
        {"placement": {"one.0": B}},
        {"memory": "1MiB"},
        {"devices": [B, A]},
        {"cost_model": fxplace.CostModel.preset("t4-pcie")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_another_setting_is_planned_from_the_same_trace(work, change):
    run()
    run(**change)
    assert work() == (1, 2)


@pytest.mark.parametrize(
    "damage", [lambda text: text[:99], lambda _: "", lambda text: text.replace('"tanh"', '"relu"')]
)
def test_a_damaged_entry_is_ignored(work, empty_cache, damage):
    run()
    for path in empty_cache.iterdir():
        path.write_text(damage(path.read_text()))
    run()
    assert work() == (2, 2)


@pytest.mark.parametrize(
    "table",
    [
        ["os", "system", ["function", 1]],
        ["Add", "__import__('os').mkdir('made')", ["formula", 0, 1, 1]],
        ["x", "placeholder", "x); import os; (", ["tuple"], ["dict"], ["node", 0, 1, 2, 3, 4, 4]],
        ["builtins.eval", ["builtins.eval", 0]],
    ],
)
def test_a_table_makes_nothing_but_data(table):
    with pytest.raises((KeyError, ValueError, plain_data.NotPlain)):
        plain_data.read(json.loads(json.dumps(table)), plain_data.Vocabulary(()), torch_compat.FakeTensorMode())


def test_the_cache_is_bounded_and_spares_other_files(empty_cache, monkeypatch):
    monkeypatch.setattr(disk_cache, "MOST_BYTES", 3500)
    empty_cache.mkdir()
    (own := empty_cache / "notes.json").write_text("x" * 9000)
    for number in range(5):
        disk_cache.write(f"entry {number}", "x" * 1000)
        os.utime(disk_cache._path(f"entry {number}"), (number, number))
        assert disk_cache.read("entry 0", len)
    assert [number for number in range(5) if disk_cache.read(f"entry {number}", len)] == [0, 3, 4]
    assert own.exists()


SCRIPT = """
import sys, torch, fxplace
from torch import nn
from fxplace.capture.tracing import trace
from fxplace.driver.search import Search

if sys.argv[1] == "second":
    trace.capture = Search.__init__ = None
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(16, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.Linear(8, 16))
optimizer = torch.optim.AdamW(model.parameters())

@fxplace.compile(devices=["cpu:0", "cpu:1"], microbatches=2, cost_model=fxplace.CostModel.preset("a100-pcie"))
def step(tokens):
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    return loss

print([step(torch.randint(16, (4, length))).item() for length in (6, 9, 5, 12)])
"""


@pytest.mark.slow
def test_a_second_process_traces_nothing(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"PYTHONPATH": str(Path(fxplace.__file__).parents[1])}
    first, second = (
        subprocess.check_output([sys.executable, script, each], env=environment) for each in ("first", "second")
    )
    assert first == second != b""
