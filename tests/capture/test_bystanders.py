"""A step leaves alone what other threads, signal handlers, profilers and child processes do."""

import copy
import cProfile
import gc
import multiprocessing
import signal
import threading
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.support.harness import compiled, mlp, regression, training

X = torch.ones(4, 4)


class Bystander:
    """Runs `work` on another thread each time the step calls `turn`."""

    def __init__(self, work):
        asked, done = threading.Lock(), threading.Lock()
        asked.acquire()
        done.acquire()
        self.results, self.turn = [], lambda: asked.release() or done.acquire(timeout=20)

        def serve():
            while asked.acquire(timeout=5):
                self.results.append(work())
                done.release()

        threading.Thread(target=serve, daemon=True).start()


def test_another_threads_writes_are_neither_undone_nor_repeated():
    status, loader = {"scale": 2.0, "loaded": 0}, SimpleNamespace(size=3, last=None)

    def load():
        status["loaded"] += 1
        loader.last = status["loaded"]

    other = Bystander(load)
    turn = other.turn
    step = compiled(lambda x: (x * status["scale"] * loader.size, turn())[0], devices=["cpu"])
    for _ in range(4):
        assert step(X).equal(6 * X)
        assert status["loaded"] == loader.last == len(other.results) > 0


@pytest.mark.parametrize("draw", [np.random.rand, lambda: torch.rand((), dtype=torch.float64).item()])
def test_another_threads_generator_is_not_rewound(draw):
    other = Bystander(draw)
    turn = other.turn
    compiled(lambda x: x + turn() if x.sum() > turn() else x, devices=["cpu"])(X)
    assert len({*other.results, draw(), draw()}) == len(other.results) + 2 == 4


def test_another_thread_sees_the_real_builtins():
    def convert(value):
        return float(value), isinstance(1.0, float), type(value.dim()) is int

    other = Bystander(lambda: convert(torch.ones(())))
    turn = other.turn
    assert compiled(lambda x: (convert(x.sum()), turn())[0], devices=["cpu"])(X) == (16.0, True, True)
    assert other.results == [(1.0, True, True)]


def test_a_signal_handler_finds_real_weights_whenever_it_runs():
    world, seen = training(mlp(4, 4, 4), regression), []

    def save(*_):
        seen.append({type(each) for each in world.model.state_dict().values()} | {type(torch.ones(1))})
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.005)

    previous = signal.signal(signal.SIGVTALRM, save)
    try:
        save()
        compiled(lambda x: (signal.raise_signal(signal.SIGVTALRM), world.step(x, x)), devices=["cpu"])(X)
    finally:
        signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous)
    assert len(seen) > 2 and all(each == {torch.Tensor} for each in seen)


def test_a_ctrl_c_at_any_moment_leaves_torch_usable():
    world, previous = training(mlp(4, 4), regression), signal.signal(signal.SIGPROF, signal.default_int_handler)
    step, interrupted = compiled(world.step, devices=["cpu"]), 0
    step(X, X)
    try:
        for rows in range(5, 45):
            try:
                signal.setitimer(signal.ITIMER_PROF, 0.001 * (rows % 20 + 1))
                for _ in range(20):
                    step(*torch.ones(2, rows, 4))
                signal.setitimer(signal.ITIMER_PROF, 0)
            except KeyboardInterrupt:
                interrupted += 1
            assert type(torch.ones(1)) is torch.Tensor and torch.is_grad_enabled()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)
    assert interrupted and step(X, X)[0].isfinite()


def test_a_running_profiler_goes_on():
    def afterwards():
        pass

    with cProfile.Profile() as profile:
        compiled(lambda x: x + 1)(X)
        afterwards()
    assert any("afterwards" in str(each.code) for each in profile.getstats())


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_step_works_in_a_forked_child():
    step = compiled(
        training(mlp(4, 4, 4), regression).step, devices=["cpu:0", "cpu:1"], placement={"*": "cpu:1", "0": "cpu:0"}
    )
    step(X, X)
    child = multiprocessing.get_context("fork").Process(target=step, args=(X, X), daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0


def test_a_copy_of_a_trainer_trains_its_own_model():
    class Trainer:
        def __init__(self):
            self.model = mlp(4, 4)
            self.step = compiled(self.backward)

        def backward(self, x):
            self.model(x).sum().backward()

    trainer = Trainer()
    trainer.step(X)
    twin = copy.deepcopy(trainer)
    trainer.model.zero_grad()
    twin.step(X)
    assert trainer.model[0].weight.grad is None
    assert twin.model[0].weight.grad is not None


def test_a_warm_call_runs_no_collection_and_a_cycle_is_still_no_result():
    weight, collections = torch.ones(2, requires_grad=True), []

    def train(x, has_cycle):
        hidden = x * weight
        cycle = [hidden.exp()]
        cycle += [cycle] * has_cycle
        return hidden.sum().detach()

    step = compiled(train, devices=["cpu"])
    for has_cycle in (False, True, False):
        assert step(torch.ones(2), has_cycle) == 2
    assert len(step.plans) == 1 and gc.isenabled()
    with mock.patch.object(gc, "collect", collections.append):
        step(torch.ones(2), False)
    assert not collections
