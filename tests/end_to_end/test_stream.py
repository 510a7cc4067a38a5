"""`step.stream` equals eager with no staleness, and the delayed update with one."""

import copy
import itertools
import os
import random
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fxplace
from fxplace.planning.memory.headroom import budget_for
from fxplace.runtime.delayed.executable import TurnExecutable
from tests.support import strict
from tests.support.calls import record_calls
from tests.support.delayed import against_delayed, delayed, state_of
from tests.support.harness import (
    DEVICES,
    SCHEDULES,
    A,
    B,
    C,
    D,
    assert_same,
    compiled,
    compiled_plan_of,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((8, 6), (8, 3), count=5)
HALVES = {"placement": {"*": B, "0-1": A}, "microbatches": 2}
QUARTERS = {"*": D, "0-1": A, "2-3": B, "4-5": C}
ON_HOST = {"devices": [A, "cpu"], "placement": {"*": A, "*:update": "cpu"}, "microbatches": 1}


def small(optimizer=None, clip=None):
    torch.manual_seed(0)
    return training(mlp(6, 10, 12, 9, 3), regression, optimizer, clip)


def scheduled():
    world = small(lambda parameters: torch.optim.AdamW(parameters, lr=0.02), clip=0.1)
    world.scheduler, inner = torch.optim.lr_scheduler.ExponentialLR(world.optimizer, 0.7), world.step

    def step(x, y):
        result = inner(x, y)
        world.scheduler.step()
        return result

    world.step = step
    return world


def stream_executable_of(step):
    return step._dispatcher.delayed_cache.entries[0].runnables[0].executable


def works_ahead(step):
    return any(each.instance.is_ahead for each in itertools.chain(*compiled_plan_of(step).simulation.instructions))


@pytest.fixture
def fresh_starts(monkeypatch):
    """One for each batch that did not enter beside the one before."""
    return record_calls(monkeypatch, TurnExecutable, "_enter_alone")


def test_with_no_staleness_it_is_a_loop():
    plain, placed = small(), small()
    results = compiled(placed.step, **HALVES).stream(BATCHES)
    for batch, result in zip(BATCHES, results, strict=True):
        assert_same(on_host(result), on_host(plain.step(*batch)))
        assert_same(state_of(placed), state_of(plain))


def test_the_reference_is_not_eager():
    plain, late = small(), small()
    pairs = zip(BATCHES, delayed(late, BATCHES), strict=True)
    assert [torch.equal(plain.step(*batch)[0], result[0]) for batch, result in pairs] == [True] + [False] * 4


@pytest.mark.parametrize(
    "settings",
    [
        *({"placement": QUARTERS, "microbatches": 4, "schedule": each} for each in SCHEDULES),
        {"placement": QUARTERS, "microbatches": 1},
        {"placement": {"*": [C, D], "0-3": [A, B]}, "microbatches": 4},
        {"placement": {"*:forward": A, "*:backward": [B, C]}, "microbatches": 4, "recompute": True},
        {"devices": ["cpu:0", "cpu:1"], "placement": {"*": "cpu:1", "0-3": "cpu:0"}, "microbatches": 2},
        {**HALVES, "offload": True},
        ON_HOST,
    ],
    ids=str,
)
def test_each_batch_enters_while_the_last_one_leaves(settings, fresh_starts):
    placed = against_delayed(scheduled, BATCHES, **settings)
    assert works_ahead(placed.step)
    assert len(fresh_starts) == 1


@pytest.mark.parametrize("settings", [{"devices": [A]}, {}, {"placement": {"*": DEVICES}}], ids=str)
def test_the_delay_is_the_same_under_any_plan(settings):
    against_delayed(scheduled, BATCHES, **settings)


@pytest.mark.slow
def test_under_inductor():
    settings = {"devices": ["cpu:0", "cpu:1"], "placement": {"*": "cpu:1", "0-3": "cpu:0"}, "microbatches": 2}
    against_delayed(scheduled, BATCHES, backend="inductor", **settings)


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.parametrize("seed", range(6))
def test_random_placements_and_shapes(seed):
    chance = random.Random(seed)
    phases = ["", ":forward", ":backward", ":weight_grad", ":update"]
    rules = {f"{chance.choice('0246')}{chance.choice(phases)}": chance.choice(DEVICES) for _ in range(5)}
    batches = [random_batches((rows, 6), (rows, 3))[0] for rows in chance.choices([8, 8, 9, 12, 2], k=7)]
    settings = {"microbatches": chance.randint(1, 4), "schedule": chance.choice(SCHEDULES)}
    against_delayed(scheduled, batches, placement={"*": chance.sample(DEVICES, 2), **rules}, **settings)


def test_weights_that_share_a_buffer_or_a_name_keep_their_memory():
    def build():
        torch.manual_seed(0)
        model = mlp(6, 6, 6, 6, 3)
        model[4].weight = model[0].weight
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()).detach(), model.parameters())
        return training(model, regression)

    settings = {"devices": ["cpu:0", "cpu:1"], "placement": {"*": "cpu:1", "0-1": "cpu:0"}, "microbatches": 2}
    placed = against_delayed(build, BATCHES, **settings)
    assert len({each.untyped_storage().data_ptr() for each in placed.model.parameters()}) == 1


def test_the_update_on_the_host_runs_beside_the_next_batch(monkeypatch):
    # The update must take long enough to be worth hiding.
    world, has_started, seen = training(mlp(6, 1024, 1024, 3), regression), threading.Event(), []
    execute = fxplace.runtime.executor.Executor.execute

    def watched(self, bound):
        is_aside = any(bound is each for each in stream_executable_of(step)._program.segments[-1])
        if is_aside and threading.current_thread() is not threading.main_thread() and seen:
            assert has_started.wait(20)  # Until the optimizer runs.
        execute(self, bound)

    monkeypatch.setattr(fxplace.runtime.executor.Executor, "execute", watched)
    world.optimizer.register_step_pre_hook(lambda *_: has_started.set())
    step = compiled(world.step, **ON_HOST)
    for result in step.stream(BATCHES, staleness=1):
        seen.append(result)
        has_started.clear()
    spans = compiled_plan_of(step).simulation.spans
    (update,) = (span for span in spans if span.instance is None)
    assert any(span.resource == A and span.start < update.end and span.end > update.start for span in spans)
    assert len(seen) == len(BATCHES)


def test_what_the_loop_changes_is_seen_by_the_next_batch(fresh_starts):
    def build():
        world = SimpleNamespace(model=mlp(6, 10, 12, 9, 3), scale=torch.ones(3), weight=1.0)
        world.model[0].requires_grad_(False)
        vars(world).update(
            vars(training(world.model, lambda m, x, y: world.weight * regression(m, x, y * world.scale)))
        )
        return world

    def between(world, number):
        changes = {
            1: lambda: world.scale.data.mul_(2),
            3: lambda: world.model[0].weight.data.mul_(0.5),
            5: lambda: setattr(world, "weight", 3.0),
            7: lambda: setattr(world, "weight", 0.5),
            9: lambda: world.model[6].weight.data.zero_(),
        }
        changes.get(number, lambda: world.optimizer.param_groups[0].update(lr=0.1 / (1 + number)))()

    against_delayed(build, random_batches((8, 6), (8, 3), count=12), between, **HALVES)
    assert len(fresh_starts) == 5


def test_running_statistics_are_exact_and_warn_that_the_stream_drains():
    def build():
        return training(nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), regression)

    with pytest.warns(UserWarning, match=r"drains after each batch, because `1\.\w+` changes"):
        against_delayed(build, BATCHES, placement={"*": B, "0-1": A}, microbatches=1)


def test_python_draws_keep_their_order():
    def build():
        chance = random.Random(3)
        return training(mlp(6, 10, 12, 3), lambda model, x, y: chance.random() * regression(model, x, y))

    with pytest.warns(UserWarning, match=r"a number at .*test_stream.py:\d+ changes"):
        against_delayed(build, BATCHES, **HALVES)


@pytest.mark.filterwarnings("ignore:fxplace")
@pytest.mark.parametrize("settings", [HALVES, ON_HOST], ids=["pipeline", "host"])
@pytest.mark.parametrize("kind", ["accumulates", "zeroes", "skips", "clamps", "scales"])
def test_other_forms_of_step(kind, settings):
    def build():
        world = small()
        model, optimizer, calls = world.model, world.optimizer, [0]
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=3)

        def step(x, y):
            loss = regression(model, x, y)
            calls[0] += 1
            if kind == "skips" and y.mean() > 0:
                return loss
            (scaler.scale(loss) if kind == "scales" else loss).backward()
            if kind == "scales":
                scaler.step(optimizer)
                scaler.update()
            elif kind != "accumulates" or calls[0] % 2 == 0:
                optimizer.step()
            else:
                return loss
            optimizer.zero_grad(set_to_none=kind != "zeroes")
            if kind == "clamps":
                model[0].weight.data.clamp_(-0.2, 0.2)
                return loss, (y * model[6].bias).sum().detach()
            return loss

        world.step = step
        return world

    against_delayed(build, random_batches((8, 6), (8, 3), count=8), **settings)


@pytest.mark.parametrize("settings", [HALVES, {"devices": ["cpu"]}], ids=["pipeline", "host"])
def test_an_iterator_may_refill_its_tensors(settings):
    def refilling():
        x, y = map(torch.clone, BATCHES[0])
        for new_x, new_y in BATCHES:
            x.numpy()[:], y.numpy()[:] = new_x.numpy(), new_y.numpy()
            yield x, y

    plain, placed = small(), small()
    results = list(compiled(placed.step, **settings).stream(refilling(), staleness=1))
    assert_same(on_host(results), on_host(list(delayed(plain, BATCHES))))
    assert_same(state_of(placed), state_of(plain))


def test_dropout_repeats_from_a_seed_under_any_placement():
    def run(**settings):
        torch.manual_seed(0)
        world = training(nn.Sequential(nn.Linear(6, 9), nn.Dropout(), nn.Linear(9, 3)), regression)
        return on_host(list(compiled(world.step, microbatches=2, **settings).stream([BATCHES[0]] * 4, staleness=1)))

    results = run(placement={"*": B, "0": A})
    assert_same(results, run(placement={"*": C, "0-1": D}))
    assert results["0"]["0"] != results["1"]["0"]  # From the same weights, with another mask.


def assert_as_after(placed, plain, batches):
    list(delayed(plain, batches))
    assert_same(state_of(placed), state_of(plain))


@pytest.mark.parametrize("settings", [HALVES, ON_HOST], ids=["pipeline", "host"])
class TestStopping:
    def test_a_break_leaves_the_last_result_and_a_callable_step(self, settings):
        placed, plain = small(), small()
        step = compiled(placed.step, **settings)
        assert len(list(itertools.islice(step.stream(BATCHES, staleness=1), 3))) == 3
        assert_as_after(placed, plain, BATCHES[:3])
        assert_same(on_host(step(*BATCHES[3])), on_host(plain.step(*BATCHES[3])))

    def test_a_bad_batch_fails_in_its_own_turn(self, settings):
        def build():
            torch.manual_seed(0)
            return training(mlp(6, 10, 3), lambda model, x, y: regression(model, whitened(x), y))

        def whitened(x):  # On a GPU, a bad index would end the process's use of it.
            return torch.linalg.cholesky(x.unsqueeze(2) * torch.eye(6)).sum(2)

        batches = [(x.abs(), y) for x, y in BATCHES]
        batches[3][0][0] = -1
        placed, seen = build(), []
        with pytest.raises(torch.linalg.LinAlgError):
            seen.extend(compiled(placed.step, **settings).stream(batches, staleness=1))
        assert len(seen) == 3
        assert_as_after(placed, build(), batches[:3])

    def test_an_error_of_the_iterator_comes_after_the_results_before_it(self, settings):
        def failing():
            yield from BATCHES[:3]
            raise OSError("no more data")

        placed, seen = small(), []
        with pytest.raises(OSError, match="no more data"):
            seen.extend(compiled(placed.step, **settings).stream(failing(), staleness=1))
        assert len(seen) == 3
        assert_as_after(placed, small(), BATCHES[:3])

    @pytest.mark.parametrize("where", ["_collect", "_refuse_resizing"])
    def test_ctrl_c_before_or_in_the_update(self, settings, where, monkeypatch):
        placed, seen, original = small(), [], getattr(TurnExecutable, where)

        def interrupted(*args):
            if len(seen) == 2:
                monkeypatch.undo()
                os.kill(os.getpid(), signal.SIGINT)
            return original(*args)

        monkeypatch.setattr(TurnExecutable, where, interrupted)
        with pytest.raises(KeyboardInterrupt):
            seen.extend(compiled(placed.step, **settings).stream(BATCHES, staleness=1))
        assert len(seen) == (2 if where == "_collect" else 3)
        assert_as_after(placed, small(), BATCHES[: len(seen)])
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_loop_may_evaluate_and_gather():
    def between(world, number):
        with torch.no_grad():
            world.seen = world.model(BATCHES[0][0])
        if number == 2 and hasattr(world.step, "gather"):
            world.step.gather()

    against_delayed(small, BATCHES, between, **HALVES)


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.parametrize("rows", [8, 512])
def test_the_plan_counts_both_versions_and_both_batches(rows):
    def peaks(staleness):
        world = training(mlp(*[128] * 9), regression)
        placement = {"*": D, "0-3": A, "4-7": B, "8-11": C}
        step = compiled(world.step, placement=placement, microbatches=4, schedule="1f1b", memory="1GiB")
        strict.disown_storages()
        for _ in step.stream(random_batches((rows, 128), (rows, 128), count=5), staleness=staleness):
            pass
        return step.plans[-1].peak_memory, {name: strict.peak(name) for name in DEVICES}

    (plain, _), (planned, used) = peaks(0), peaks(1)
    weights = 2 * 129 * 128 * 4
    for name in DEVICES:
        assert 0.7 * planned[name] <= used[name] <= planned[name]
        assert plain[name] + weights <= planned[name]


def test_a_budget_with_no_room_for_the_second_version_is_refused():
    world = training(mlp(256, 256, 256), regression)
    batches = random_batches((4, 256), (4, 256))
    needed = compiled(world.step, devices=[A]).plan(*batches[0]).peak_memory[A]
    step, before = compiled(world.step, devices=[A], memory=budget_for(A, int(1.15 * needed))), state_of(world)
    with pytest.raises(fxplace.MemoryBudgetError):
        next(step.stream(batches, staleness=1))
    assert_same(state_of(world), before)
    assert len(list(step.stream(batches))) == 3


def test_the_report_draws_the_steady_state(tmp_path):
    plan = against_delayed(small, BATCHES[:2], placement=QUARTERS, microbatches=4).step.plans[-1]
    assert "steady state of `step.stream`" in str(plan)
    page = next(plan.dump(tmp_path).glob("*.html")).read_text()
    assert "of the next batch" in page
    assert 'text-anchor="end">sim:0' in page.replace(A, "sim:0")


def unstreamable(kind, model, optimizer):
    def step(x, y):
        optimizer.zero_grad()
        loss = regression(model, x, y)
        if kind == "returns a loss":
            return loss
        loss.backward()
        if kind == "writes to `0.bias`":
            model[0].bias.data.sub_(model[0].bias.grad)
        optimizer.step()
        if kind == "runs a backward after":
            regression(model, x, y).backward()
        if kind == "needs state" and model[0].bias.sum() > 0:
            return None
        return loss

    return step


@pytest.mark.parametrize("kind", ["returns a loss", "writes to `0.bias`", "runs a backward after", "needs state"])
def test_what_cannot_be_streamed_is_refused_by_name(kind):
    world = small()
    step, before = compiled(unstreamable(kind, world.model, world.optimizer), **HALVES), state_of(world)
    with pytest.raises(fxplace.CaptureError, match=rf"\.py:\d+: the step {kind}.* `staleness=0`"):
        next(step.stream(BATCHES, staleness=1))
    assert_same(state_of(world), before)
    assert len(list(step.stream(copy.deepcopy(BATCHES[:2])))) == 2


def test_bad_arguments():
    step = compiled(small().step)
    with pytest.raises(fxplace.FxplaceError, match="staleness=2"):
        step.stream(BATCHES, staleness=2)
    for staleness in (0, 1):
        with pytest.raises(fxplace.FxplaceError, match="got a Tensor"):
            next(step.stream([BATCHES[0][0]], staleness=staleness))
        assert list(step.stream([], staleness=staleness)) == []
