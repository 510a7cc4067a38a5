"""A placeholder behaves as what it stands for, or the step is refused with a way out."""

import configparser
import contextlib
import functools
import math
import os
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fxplace import CaptureError
from tests.support.harness import A, B, against_eager, compiled, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
BATCHES = random_batches((6, 4), (6, 4), dtype=torch.float64)
X = BATCHES[0][0]


def run(make, **settings):
    """`make(model)` gives a term of the loss, and optionally what to do before each call."""

    def build():
        made = make(model := mlp(4, 4, 4).double())
        term, before = made if isinstance(made, tuple) else (made, int)
        world = training(model, lambda model, x, y: regression(model, x, y) * term(x))
        return SimpleNamespace(**vars(world), before=before)

    settings = {"placement": {"*": B, "0": A}} | settings
    return against_eager(build, BATCHES, lambda world, call: world.before(call), **settings)


def decay_by_set(model):
    decayed, frozen = {model[0].weight, model[2].bias}, {id(model[2].bias)}
    return lambda x: sum(p.square().sum() for p in model.parameters() if p in decayed and id(p) not in frozen)


def masks_by_parameter(model):
    masks = {model[0].weight: torch.eye(4), (model[2].bias, "scale"): 3}
    return lambda x: (model[0].weight * masks[model[0].weight]).sum() * masks.get((model[2].bias, "scale"), 0)


def tied_weights_by_address(model):
    return lambda x: len({p.data_ptr() for p in [*model.parameters(), model[0].bias]})


def exact_types(model):
    return lambda x: (
        1
        + (type(x) is torch.Tensor)
        + isinstance(2 * x, torch.Tensor)
        + (type(model[0].bias) is nn.Parameter)
        + (type(x.sum().item()) is float)
    )


def anchored_weights(model):
    start = functools.cache(lambda: model[0].weight.detach().clone())
    return lambda x: 1 + (model[0].weight - start()).abs().sum()


def spectral_norm(model):
    nn.utils.spectral_norm(model[0])
    return lambda x: 1


def replaced_code(model):
    def scale():
        return 1

    return lambda x: scale(), lambda call: call and setattr(scale, "__code__", (lambda: 2).__code__)


def standard_objects(model):
    parser, event, data = configparser.ConfigParser(), threading.Event(), [0]
    loader = torch.utils.data.DataLoader(data)

    def before(call):
        [lambda: parser.read_dict({"loss": {"scale": 1}}), event.set, lambda: data.append(0)][call]()

    return lambda x: parser.getfloat("loss", "scale") + event.is_set() + len(loader), before


def late_names(model):
    class Base:
        scale = 1

    class Derived(Base):
        pass

    def before(call):
        call and setattr(Derived, ["scale", "boost"][call - 1], 2)

    return lambda x: Derived.scale * getattr(Derived, "boo" + "st"[: len("ab")], 1), before


def torch_cond(model):
    return lambda x: torch.cond(x[0, 0] > 0, torch.sin, torch.cos, (x.mean(),))


KINDS = [decay_by_set, masks_by_parameter, tied_weights_by_address, exact_types, anchored_weights, spectral_norm]
KINDS += [replaced_code, standard_objects, late_names, torch_cond]


@pytest.mark.parametrize("make", KINDS)
def test_a_program_gives_eagers_result(make):
    run(make)


ARITHMETIC = [
    lambda value: (value > 0) + (value > -9) - (value > 9),
    lambda value: 2 ** -int(abs(value)),
    lambda value: round(value, 1) + round(value),
    lambda value: value // 0.3 + value % -0.3 + math.floor(value),
    lambda value: int(value * 3) // -2 + 1 / 3,
    lambda value: float(np.exp(value / 9)),
    lambda value: torch.tensor([value, 1.0], dtype=torch.float64).sum(),
]


@pytest.mark.parametrize("work_out", ARITHMETIC)
def test_numbers_keep_pythons_arithmetic(work_out):
    run(lambda model: lambda x: work_out(x[0].sum().item()) / 9)


def test_a_power_with_a_changing_exponent():
    step = compiled(lambda x, epoch: x * torch.tensor(2**-epoch))
    assert [step(torch.ones(()), epoch).item() for epoch in (1, 2, 0, -1, 3)] == [0.5, 0.25, 1, 2, 0.125]


def test_an_environment_variable(monkeypatch):
    step = compiled(lambda x: x * int(os.environ.get("FXPLACE_TEST_SCALE", 1)))
    step(X)
    monkeypatch.setenv("FXPLACE_TEST_SCALE", "2")
    assert step(X).equal(2 * X)


def test_a_retained_gradient():
    model = mlp(4, 4).double()

    def step(x):
        (hidden := model(x)).retain_grad()
        hidden.square().sum().backward()
        return hidden

    expected = step(X).grad
    torch.testing.assert_close(compiled(step)(X).grad, expected)


def test_modes_around_a_later_call():
    model = mlp(4, 1).double()
    step = compiled(lambda x: model.zero_grad() or (model(x) * x[0, 0]).abs().sqrt().sum().backward(), devices=["cpu"])
    step(X)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach().round() + 2, lambda each: each):
        grads = [each(X) or model[0].weight.grad for each in (step, step.__wrapped__)]
    torch.testing.assert_close(*grads)
    with pytest.raises(RuntimeError, match="nan"), torch.autograd.set_detect_anomaly(True):
        step(X * 0)


def test_an_op_with_no_fake_kernel_runs_at_once_unless_it_needs_a_gradient():
    @torch.library.custom_op("stand_ins::successor", mutates_args=())
    def successor(x: torch.Tensor) -> torch.Tensor:
        return x + 1

    assert compiled(lambda x: successor(2 * x), devices=["cpu"])(X).equal(2 * X + 1)
    with pytest.raises(CaptureError, match=r"test_stand_ins.py:\d+: .*successor.*register_fake"):
        compiled(lambda x: successor(x).sum().backward(), devices=["cpu"])(X.clone().requires_grad_())


def test_an_error_of_the_data_comes_too_late_for_the_steps_own_except():
    def catching(gram):
        try:
            return torch.linalg.cholesky(gram)
        except torch.linalg.LinAlgError:
            return -gram

    def branching(gram):
        factor, failure = torch.linalg.cholesky_ex(gram)
        return -gram if failure else factor

    step = compiled(catching, devices=["cpu"])
    assert step(torch.eye(2)).equal(torch.eye(2))
    with pytest.raises(torch.linalg.LinAlgError, match=r"test_stand_ins.py:\d+"):
        step(-torch.eye(2))
    assert compiled(branching, devices=["cpu"])(-torch.eye(2)).equal(torch.eye(2))


def hook_on_accumulator(world, undo):
    world.accumulator = torch.autograd.graph.get_gradient_edge(world.model[0].bias).node
    undo.enter_context(world.accumulator.register_hook(lambda *_: None))


def optimizer_in_a_hook(world, undo):
    undo.enter_context(world.model[0].bias.register_post_accumulate_grad_hook(lambda _: world.optimizer.step()))


def gradient_in_a_buffer(world, undo):
    bias, flat, step = world.model[0].bias, torch.zeros(9), world.step
    bias.grad = flat[:4]
    world.step = lambda x, y: (world.model(x).sum().backward(), flat.mul_(0.5), step)[1]
    undo.callback(setattr, bias, "grad", bias.grad.clone())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("prepare", "words"),
    [
        (hook_on_accumulator, "gradient accumulator"),
        (optimizer_in_a_hook, "from a hook during backward"),
        (gradient_in_a_buffer, "share memory"),
    ],
)
def test_a_refusal_names_a_line_and_its_advice_works(prepare, words):
    world, batch = training(mlp(4, 4), regression), (X.float(), X.float())
    with contextlib.ExitStack() as advice:
        prepare(world, advice)
        with pytest.raises(CaptureError, match=rf"\.py:\d+.*{words}"):
            compiled(world.step, devices=["cpu"])(*batch)
    compiled(world.step, devices=["cpu"])(*batch)
