"""The step's Python effects happen on every call, in order, with no new capture."""

import csv
import io
import json
import logging
import queue
import random
import time
import warnings
from collections import defaultdict, deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from tqdm import tqdm

import fxplace
from tests.support.harness import A, B, assert_same, compiled, mlp, on_host, random_batches, regression, training

BATCHES = random_batches((6, 4), (6, 4), count=4, dtype=torch.float64)
log = logging.getLogger(__name__)


def run_both(make_effect, batches=BATCHES):
    """`make_effect()` gives a function of the loss, and one that gives what it has done so far."""
    seen = []
    for wrap in (lambda step: step, lambda step: compiled(step, placement={"*": B, "0": A}, microbatches=2)):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        world, (effect, done) = training(mlp(4, 4, 4).double(), regression), make_effect()
        step = wrap(lambda *batch, world=world, effect=effect: effect(world.step(*batch)[0].detach()))
        seen.append(on_host([[step(*batch) for batch in batches], done(), random.random(), np.random.rand()]))
    assert_same(seen[1], seen[0])


def appending():
    losses, recent, by_name = [], deque(maxlen=2), {"loss": [], "scale": 2}

    def effect(loss):
        losses.append(row := {"loss": loss})
        row["later"] = loss.item()
        recent.extend([loss * by_name["scale"]])
        by_name["loss"].append(f"{loss:.3f}")

    return effect, lambda: (losses, list(recent), by_name)


def writing():
    file = io.StringIO()
    table = csv.DictWriter(file, ["loss"])

    def effect(loss):
        print("loss %.3f, %5d%% of %s" % (loss.item(), 100 * loss.item(), "it"), file=file)  # noqa: UP031
        file.write("{:.2e} ".format(loss) + str(loss.item())[:5].rjust(9))  # noqa: UP032
        table.writerow({"loss": round(loss.item(), 4)})
        file.write(json.dumps({"loss": round(float(loss), 4)}))

    return effect, file.getvalue


def queueing():
    losses = queue.Queue()
    return losses.put, lambda: list(losses.queue)


def progress():
    bar = tqdm(total=9, file=io.StringIO())

    def effect(loss):
        bar.update()
        bar.set_description(f"loss {loss.item():.3f}")
        bar.set_postfix(loss=loss.item())

    return effect, lambda: (bar.n, bar.desc, bar.postfix)


def drawing():
    own, generator = random.Random(1), np.random.default_rng(1)

    def effect(loss):
        return loss * random.uniform(0, 2) * np.random.beta(1, 1) + own.randint(1, 9), generator.normal()

    return effect, own.random


def calling():
    tracker, order = SimpleNamespace(scalars=defaultdict(list)), []

    def add_scalar(name, value, *, step):
        tracker.scalars[name].append((value.numpy().round(6).item(), step))

    def effect(loss):
        fxplace.effect(add_scalar, "loss", loss, step=f"{loss:.2f}")
        fxplace.effect(order.append, 1)
        loss.mul_(2)
        order.append(2)

    return effect, lambda: (dict(tracker.scalars), order)


@pytest.mark.parametrize("make_effect", [appending, writing, queueing, progress, drawing, calling])
def test_an_effect_is_repeated(captures, make_effect):
    run_both(make_effect)
    assert len(captures) == 1 + (make_effect is drawing)  # A number is an input once it has changed.


def test_a_branch_on_a_draw_needs_no_plan_for_each_path(captures):
    def make_effect():
        return lambda loss: loss * random.random() if random.random() < 0.5 else loss * random.choice([1.0, 2.0]), int

    run_both(make_effect, BATCHES * 3)
    assert len(captures) == 2


def test_logging_keeps_its_line_and_follows_the_level(caplog):
    def step(x):
        log.info("sum %.1f", x.sum())
        log.warning(f"mean {x.mean():.1f}")

    placed = compiled(step)
    for number, level in enumerate((logging.WARNING, logging.INFO)):
        with caplog.at_level(level, __name__):
            placed(torch.full((2,), number + 1.0))
    seen = [
        (each.getMessage(), each.lineno - step.__code__.co_firstlineno)
        for each in caplog.records
        if each.name == __name__
    ]
    assert seen == [("mean 1.0", 2), ("sum 4.0", 1), ("mean 2.0", 2)]


def test_a_warning_is_given_on_each_call():
    placed = compiled(lambda x: warnings.warn(f"sum {x.sum():.0f}", RuntimeWarning, stacklevel=1))
    for _ in range(3):
        with pytest.warns(RuntimeWarning, match="sum 3") as caught:
            placed(torch.ones(3))
        assert [each.filename for each in caught] == [__file__]


def test_a_clock_is_read_on_each_call(captures):
    placed = compiled(lambda x: (x + 1, time.perf_counter_ns()))
    for _ in range(3):
        assert time.perf_counter_ns() < placed(torch.ones(2))[1] < time.perf_counter_ns()
    assert len(captures) == 1


def test_a_hook_that_appends_gets_real_gradients():
    x, gradients = torch.ones(2, requires_grad=True), []
    x.register_hook(gradients.append)
    placed = compiled(lambda x, scale: (x * scale).sum().backward())
    for scale in (2.0, 3.0, 4.0):
        placed(x, torch.tensor(scale))
    assert [each.tolist() for each in gradients] == [[2, 2], [3, 3], [4, 4]]


def test_an_effect_before_a_branch_that_goes_another_way_happens_once():
    world, seen = training(mlp(4, 4), regression), []

    def step(x):
        seen.append("before")
        world.step(x, x)
        seen.append("up" if x.sum() > 0 else "down")

    placed = compiled(step)
    for sign in (1, -1, 1):
        placed(sign * torch.ones(2, 4))
    assert seen == ["before", "up", "before", "down", "before", "up"]


def test_check_gives_both_sides_the_same_draws():
    model, losses = mlp(4, 4), []

    def step(x):
        losses.append((loss := model(x).sum() * random.random()).detach().cpu())
        loss.backward()

    fxplace.check(compiled(step), (torch.ones(2, 4),))
    assert losses[-1] == pytest.approx(losses[-2].item())
