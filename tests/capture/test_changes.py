"""Things that change between calls take effect, and nothing stale is reused."""

import collections
import dataclasses
import logging
import math
import types
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import lr_scheduler

import fxplace
from tests.support.harness import (
    COSTS,
    A,
    B,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((6, 4), (6, 4), count=6)
SCALE = 1.0


@pytest.fixture(params=[1, 3], ids=["whole", "split"])
def run(request):
    def run(build, batches=BATCHES, **settings):
        return against_eager(build, batches, placement={"0": A, "2": B}, microbatches=request.param, **settings)

    return run


def usual(loss=regression, **settings):
    return lambda: training(mlp(4, 4, 4), loss, **settings)


@pytest.mark.slow
def test_a_length_that_changes_costs_one_more_capture(run):
    world = run(usual(), [random_batches((6, length, 4), (6, length, 4))[0] for length in (8, 12, 5, 8)])
    assert len(world.step.plans) == 2


SCHEDULERS = {
    "one cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=8),
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5),
}


@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_schedulers_and_settings_need_no_new_capture(run, name, is_inside):
    def build():
        world = usual()()
        scheduler, inner = SCHEDULERS[name](world.optimizer), world.step

        def advance(loss):
            scheduler.step(*[loss] * (name == "plateau"))

        def step(x, y):
            before = world.optimizer.param_groups[0]["lr"]
            loss, _ = inner(x, y)
            if is_inside:
                advance(loss.detach())
            return before, scheduler.get_last_lr(), world.optimizer.param_groups[0]["lr"]

        return SimpleNamespace(**vars(world) | {"step": step}, advance=advance)

    def between(world, call):
        world.optimizer.param_groups[0]["weight_decay"] = 0.01 * call + 0.01
        if call and not is_inside:
            world.advance(1.0)

    assert len(run(build, between=between).step.plans) == 1


def test_a_learning_rate_set_inside_the_step(run):
    def build():
        world = usual()()
        inner = world.step

        def step(x, y, number):
            for group in world.optimizer.param_groups:
                group["lr"] = 0.1 * math.cos(number / 10) * min(1.0, (number + 1) / 3)
            return inner(x, y)

        return SimpleNamespace(**vars(world) | {"step": step})

    assert len(run(build, [(*batch, number) for number, batch in enumerate(BATCHES)]).step.plans) <= 3


class Settings:
    shared = 1.0

    def __init__(self):
        self.own = 1.0
        self.table = {"weights": [1.0, 2.0]}
        self.history = []

    @property
    def derived(self):
        return self.own * 2


class Slotted:
    __slots__ = ("value",)


config = types.ModuleType("config")


def change_each(world, call):
    global SCALE
    is_compiled = isinstance(world.step, fxplace.Step)
    if call == 0 or not is_compiled:
        SCALE = Settings.shared = config.rate = 1.0
    changes = [
        lambda: None,
        lambda: world.model.eval(),
        lambda: world.model.train(),
        lambda: world.model[0].requires_grad_(True),
        lambda: world.optimizer.add_param_group({"params": world.model[0].parameters(), "lr": 0.5}),
        lambda: globals().update(SCALE=3.0),
        lambda: setattr(world.settings, "own", 0.5),
        lambda: setattr(Settings, "shared", 0.25),
        lambda: setattr(config, "rate", 2.0),
        lambda: world.settings.table["weights"].append(0.5),
        lambda: world.array.fill(2),
        lambda: setattr(world.slotted, "value", 4),
        lambda: world.model[2].register_forward_hook(lambda module, inputs, output: output / 2),
        lambda: world.model[2].bias.register_hook(lambda grad: grad * 0),
        lambda: world.model.__setitem__(1, nn.ReLU()),
        lambda: setattr(world.model[2], "weight", nn.Parameter(torch.eye(4))),
        lambda: setattr(world.model[1], "forward", torch.sigmoid),
    ]
    if call < len(changes):
        changes[call]()
    # Both sides share the globals, so those that came earlier are set again.
    for shared in (5, 7, 8):
        if shared < call:
            changes[shared]()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")
def test_every_kind_of_setting_takes_effect_at_the_next_call(run):
    def build():
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.BatchNorm1d(4), nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model[2].parameters(), 0.001)
        settings, slotted, array = Settings(), Slotted(), np.ones(4, dtype=np.float32)
        slotted.value = 1

        def step(x, y):
            model.zero_grad()
            factor = (
                SCALE
                * settings.derived
                * Settings.shared
                * config.rate
                * sum(settings.table["weights"])
                / slotted.value
            )
            loss = F.mse_loss(model(x) * torch.from_numpy(array), y) * factor
            loss.backward()
            optimizer.step()
            return loss

        world = World(step=step, model=model, optimizer=optimizer)
        world.hidden = SimpleNamespace(settings=settings, slotted=slotted, array=array)
        return world

    run(build, BATCHES[:1] * 17, between=change_each)


class World(SimpleNamespace):
    """Keeps `hidden` out of the comparison."""

    __slots__ = ("hidden",)

    def __getattr__(self, name):
        return getattr(self.hidden, name)


def test_state_that_the_step_never_reads_may_change_freely():
    class Trainer:
        def __init__(self):
            self.model, self.history, self.name = mlp(4, 4), [], "run"
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)

        @fxplace.compile(devices=[A], cost_model=COSTS)
        def step(self, x, y):
            self.optimizer.zero_grad()
            loss = regression(self.model, x, y)
            loss.backward()
            self.optimizer.step()
            return loss

    trainer = Trainer()
    for _ in range(4):
        trainer.history.append(trainer.step(*BATCHES[0]))
        trainer.name += "!"
    assert len(trainer.step.plans) == 1
    assert trainer.history[-1] < trainer.history[0]


WEIGHTINGS = {
    "times": lambda error, weight: weight * error.square().mean(),
    "derived": lambda error, weight: ((1 - weight) / math.sqrt(weight + 1) * error).square().mean() + weight,
    "alpha": lambda error, weight: torch.add(error, error.sin(), alpha=weight).square().mean(),
    "tensor": lambda error, weight: (torch.tensor(weight) - error).square().mean() if weight > 0 else error.sum(),
    "half": lambda error, weight: (error.bfloat16() * weight).float().square().mean(),
}


@pytest.mark.parametrize("name", WEIGHTINGS)
def test_a_float_that_keeps_changing_becomes_an_input(run, name):
    batches = [(*batch, 0.1 + 0.13 * call) for call, batch in enumerate(BATCHES)]
    world = run(usual(lambda model, x, y, weight: WEIGHTINGS[name](model(x) - y, weight)), batches)
    assert len(world.step.plans) == 2


@pytest.mark.slow
def test_a_float_that_an_op_needs_as_a_constant_stays_right_and_is_named(run):
    batches = [(*batch, 0.1 * call) for call, batch in enumerate(BATCHES)]
    with pytest.warns(UserWarning, match=r"max_plans=2.*keeps changing: a number at \S+test_changes.py:\d+"):
        world = run(usual(lambda model, x, y, slope: F.leaky_relu(model(x), slope).mean()), batches, max_plans=2)
    assert len(world.step.plans) == 2


@pytest.mark.parametrize("set_to_none", [True, False])
def test_three_calls_accumulate_and_the_fourth_updates(run, set_to_none):
    def build():
        model = mlp(4, 4, 4)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        count = 0

        def step(x, y):
            nonlocal count
            regression(model, x, y).backward()
            count += 1
            if count % 4 == 0:
                optimizer.step()
                optimizer.zero_grad(set_to_none)
            return count

        return SimpleNamespace(step=step, model=model)

    assert len(run(build, BATCHES * 2).step.plans) <= 4


Pair = collections.namedtuple("Pair", "x y flag note nothing")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    flag: bool
    note: str
    nothing: None


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


def encoding(**fields):
    from transformers import BatchEncoding

    return BatchEncoding(fields)


@pytest.mark.parametrize("kind", [dict, Pair, Record, Plain, encoding])
def test_structured_batches_and_results(run, kind):
    def build():
        model = mlp(4, 4, 4)

        def step(batch):
            def field(name):
                return batch[name] if kind in (dict, encoding) else getattr(batch, name)

            model.zero_grad()
            output = model(field("x"))
            loss = (output * field("y")).mean() if field("flag") else F.mse_loss(output, field("y"))
            loss.backward()
            inner = Record(output, loss, field("flag"), field("note").upper(), field("nothing"))
            return {"nested": [inner, (loss.item(), None)], "pair": Pair(output.max(1), 2, 3, 4, 5)}

        return SimpleNamespace(step=step, model=model)

    batches = [(kind(x=x, y=y, flag=call == 1, note="a", nothing=None),) for call, (x, y) in enumerate(BATCHES[:3])]
    assert len(run(build, batches).step.plans) == 2


def test_changes_to_an_argument_reach_the_caller(run):
    def loss(model, batch):
        labels = batch.pop("y")
        batch["doubled"] = batch["x"] * 2
        return regression(model, batch["doubled"], labels)

    run(usual(loss), [({"x": x, "y": y},) for x, y in BATCHES[:2]])


class Carrying(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        self.carry = None
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        hidden = self[1](self[0](x) + (0 if self.carry is None else sum(self.carry)))
        self.carry = (hidden.detach(), x)
        self.level = 0.9 * self.level + hidden.detach().mean(0)
        return self[2](hidden + self.level)


@pytest.mark.filterwarnings("ignore:fxplace")
def test_rebound_attributes_are_written_back(run):
    world = run(lambda: training(Carrying(), regression))
    assert len(world.step.plans) == 2
    assert type(world.model.carry[0]) is torch.Tensor


def test_running_totals_and_prints_happen_on_every_call(run, capsys):
    def build():
        world = usual()()
        inner, totals = world.step, {"loss": 0.0, "tensor": torch.zeros(())}

        def step(x, y):
            loss, _ = inner(x, y)
            totals["loss"] += float(loss) * len(x)
            totals["tensor"] += loss.detach()
            print(f"loss {loss.item():.3f} {loss:.2f}", round(math.exp(loss.item()), 2), end="!\n")

        return SimpleNamespace(**vars(world) | {"step": step}, totals=totals)

    assert len(run(build).step.plans) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(set(lines)) == len(BATCHES)
    assert lines[0::2] == lines[1::2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_inside", [True, False])
def test_autocast_gives_eagers_dtypes(run, dtype, is_inside):
    models = [mlp(4, 4, 4), mlp(4, 4, 4)]
    models[1].load_state_dict(models[0].state_dict())

    def step(model, x, y):
        model.zero_grad()
        with torch.autocast("cpu", dtype) if is_inside else torch.enable_grad():
            output = model(x)
            loss = F.mse_loss(output, y)
        loss.backward()
        return output, loss

    placed = run(lambda: SimpleNamespace(step=step), []).step
    for enabled in (True, False):
        with torch.autocast("cpu", dtype, enabled=enabled and not is_inside):
            expected, actual = step(models[0], *BATCHES[0]), placed(models[1], *BATCHES[0])
        assert actual[0].dtype == (dtype if enabled or is_inside else torch.float32)
        # Each micro-batch rounds its own term of a gradient.
        rounding = 2 * torch.finfo(actual[0].dtype).eps
        assert_same(on_host([actual, models[1]]), on_host([expected, models[0]]), rtol=rounding, atol=rounding)


@pytest.mark.parametrize("clips", [True, False])
def test_every_device_skips_an_overflowing_step_together(run, clips):
    def build():
        model = mlp(4, 4, 4)
        optimizer = torch.optim.Adam(model.parameters(), 0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=8.0, growth_interval=2)

        def step(x, y, poison):
            optimizer.zero_grad()
            # Only the second device's gradients overflow.
            loss = regression(model, x, y) + (model[2].bias * poison).sum()
            scaler.scale(loss).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_(model.parameters(), 0.2)
            scaler.step(optimizer)
            scaler.update()
            return scaler.get_scale()

        return SimpleNamespace(step=step, model=model, optimizer=optimizer, scaler=scaler)

    world = run(build, [(*batch, torch.tensor(3e38 if call == 1 else 0.0)) for call, batch in enumerate(BATCHES)])
    assert [state["step"].item() for state in world.optimizer.state.values()] == [5] * 4
    assert len(world.step.plans) == 1


def test_a_new_capture_logs_what_changed(caplog):
    step = compiled(usual()().step)
    with caplog.at_level(logging.INFO, "fxplace"):
        step(*BATCHES[0])
        step(*(each[:3] for each in BATCHES[0]))
    assert "`batch[0]` was (6, 4) with strides (4, 1), and is (3, 4)" in caplog.text


def test_a_compiled_step_inside_another_is_ordinary_code():
    def build():
        world = usual()()
        inner = compiled(world.step, devices=["cpu"])
        return SimpleNamespace(**vars(world) | {"step": lambda x, y: inner(x, y)[0] + inner(y, x)[0]})

    against_eager(build, BATCHES[:2], devices=["cpu"])


def test_a_step_under_a_context_manager_that_is_a_decorator():
    def build():
        world = training(mlp(4, 4), regression)
        world.step = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)(world.step)
        return world

    assert len(against_eager(build, random_batches((6, 4), (6, 4))).step.plans) == 1
