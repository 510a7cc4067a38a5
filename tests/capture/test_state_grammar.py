"""Steps built from a grammar: where a value lives, how the step reaches it, how it changes, and where the code is."""

import importlib.util
import itertools
import random
import sys
import threading

import pytest
import torch

from tests.support.harness import assert_same, compiled, on_host

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
MODEL = torch.nn.Linear(2, 2).requires_grad_(False)
PRELUDE = """
import argparse, collections, contextlib, contextvars, dataclasses, functools, sys, threading, types, weakref
import torch
class Plain: pass
class Slotted: __slots__ = ("value", "__weakref__")
@dataclasses.dataclass(eq=False)
class Record: size: int = 0
class Holder:
    def __init__(self): self.tensor = torch.ones(1)
def function(): pass
def module():
    made = types.ModuleType("settings")
    made.__file__ = __file__
    return made
"""
# What makes `box`, and the place in it. `{box}` is how the step reaches it.
PLACES = [
    ("Plain()", "{box}.value"),
    ("Slotted()", "{box}.value"),
    ("Record()", "{box}.value"),
    ("Record()", "{box}.__class__.value"),
    ("Holder()", "{box}.value"),
    ("Holder()", "type({box}).value"),
    ("Plain", "{box}.value"),
    ("function", "{box}.value"),
    ("module()", "{box}.value"),
    ("module()", "vars({box})['val' + 'ue'[:len('ab')]]"),
    ("argparse.Namespace()", "{box}.value"),
    ("Plain()", "vars({box})['value']"),
    ("threading.local()", "{box}.value"),
    ("torch.nn.Identity()", "{box}.value"),
    ("torch.nn.Linear(1, 1)", "{box}.weight.value"),
    ("torch.utils.data.TensorDataset()", "{box}.value"),
    ("collections.OrderedDict()", "{box}['value']"),
    ("collections.ChainMap()", "{box}['value']"),
    ("collections.deque([0])", "{box}[0]"),
]
# What prepares the way, and the expression that follows it.
ROUTES = [
    ("", "box"),
    ("link = weakref.ref(box)", "link()"),
    ("get = (lambda held: lambda: held)(box)", "get()"),
    ("get = {'box': box}.get", "get('box')"),
    ("nested = {'in': [(box,)]}", "nested['in'][0][0]"),
    ("get = functools.cache(lambda: box)", "get()"),
    ("get = functools.partial(lambda held: held, box)", "get()"),
    ("def get(held=box): return held", "get()"),
    ("get = contextlib.contextmanager((lambda held: lambda: (yield held))(box))", "get().__enter__()"),
    ("variable = contextvars.ContextVar('box'); variable.set(box)", "variable.get()"),
    ("sys.modules[__name__ + '_kept'] = kept = module(); kept.box = box", "__import__(__name__ + '_kept').box"),
    ("", "globals()['box']"),
]
# A value for each call, and what the step makes of it.
VALUES = [
    ("call + 1", "{place}"),
    ("call / 2", "{place}"),
    ("call % 2 == 0", "(2 if {place} else 3)"),
    ("'ab'[call % 2]", "ord({place})"),
    ("torch.full((2,), call + 1.0)", "{place}"),
    ("[call + 1]", "{place}[0]"),
]
CHANGES = ["outside", "outside", "by the step"]


def program(place, route, value, change):
    (make, where), (prepare, reach), (initial, use) = place, route, value
    is_counted = change == "by the step" and use == "{place}"
    inside, outside = where.format(box=reach), where.format(box="box")
    return f"""{PRELUDE}
box = {make}
{prepare}
def before(call):
    if call == 0 or {not is_counted}:
        {outside} = {initial}
def step(x):
    {f"{inside} = {inside} + 1" if is_counted else "pass"}
    return MODEL(x) * {use.format(place=inside)}
def after():
    return {outside}
"""


def load(source, folder, name, monkeypatch):
    folder.mkdir(exist_ok=True)
    (path := folder / f"{name}.py").write_text(source)
    spec = importlib.util.spec_from_file_location(name, path)
    monkeypatch.setitem(sys.modules, name, module := importlib.util.module_from_spec(spec))
    monkeypatch.setitem(sys.modules, f"{name}_kept", None)
    spec.loader.exec_module(module)
    return module


def cases():
    """Every place and every route, a few times each."""
    chance = random.Random(0)
    routes = itertools.cycle(ROUTES)
    for place in PLACES * 4:
        yield (
            place,
            next(routes),
            chance.choice(VALUES),
            chance.choice(CHANGES),
            chance.choice(["src", "site-packages"]),
        )


@pytest.fixture(scope="module", autouse=True)
def reading_thread():
    """It reads the weights that the steps use, and notes their class."""
    seen, is_done = set(), threading.Event()

    def read():
        while not is_done.wait(0.002):
            seen.update(type(each) for each in MODEL.state_dict().values())

    (thread := threading.Thread(target=read)).start()
    yield
    is_done.set()
    thread.join()
    assert seen == {torch.Tensor}


@pytest.mark.parametrize(("place", "route", "value", "change", "folder"), list(cases()))
def test_the_step_follows_its_state(tmp_path, monkeypatch, place, route, value, change, folder):
    source, seen = program(place, route, value, change), []
    for name, wrap in (("eager", lambda step: step), ("placed", lambda step: compiled(step, devices=["cpu"]))):
        module = load(source, tmp_path / folder, f"generated_{name}", monkeypatch)
        module.MODEL, step = MODEL, wrap(module.step)
        seen.append([on_host((module.before(call), step(torch.ones(2)), module.after())) for call in range(4)])
    for call, (actual, expected) in enumerate(zip(*reversed(seen), strict=True)):
        assert_same(actual, expected, f"{source[len(PRELUDE) :]}\ncall {call}")
