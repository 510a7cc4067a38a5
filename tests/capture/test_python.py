"""The step's Python runs on every call, so whatever it does or asks is as in eager."""

import copy
import heapq
import io
import itertools
import pickle
import queue
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxplace import CaptureError
from tests.support.harness import A, B, against_eager, assert_same, compiled, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
BATCHES = random_batches((6, 4), (6, 4), count=4, dtype=torch.float64)
HALVES = {"placement": {"*": B, "0": A}, "microbatches": 2}


def seed(_, call):
    random.seed(call)
    np.random.seed(call)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def changed_array(w, loss):
    array = np.ones(2)
    first = loss * (tensor := torch.from_numpy(array))
    array += w.count
    return first + tensor


def written_through_a_tensor(w, loss):
    torch.from_numpy(w.array).add_(loss.detach().cpu())
    return float(w.array.sum())


def written_to_its_own_array(w, loss):
    array = (loss.detach() * torch.arange(3.0)).cpu().numpy()
    array[0] = 5
    return torch.from_numpy(array)


def view_across_a_flush(w, loss):
    whole = loss.detach().repeat(3)
    part = whole[1:]
    len(w.optimizer.state)
    part.add_(1)
    return whole


AFTER_THE_UPDATE = {
    "a list that is also read": lambda w, loss: w.log.append(loss.item()) or sum(w.log) / len(w.log),
    "a heap": lambda w, loss: heapq.heappush(w.log, -loss.item()),
    "an iterator": lambda w, loss: loss * next(w.numbers),
    "a shuffle": lambda w, loss: loss * torch.tensor(random.sample(range(9), 3)),
    "NumPy's noise": lambda w, loss: loss + torch.from_numpy(np.random.rand(3)),
    "an array": lambda w, loss: float(np.sqrt(loss.detach().cpu().numpy())),
    "an array that changes": changed_array,
    "a write through a tensor": written_through_a_tensor,
    "a write to an array": written_to_its_own_array,
    "a key": lambda w, loss: {"1": 2}.get(f"{loss.item():.0f}", 3),
    "a float for an op": lambda w, loss: F.leaky_relu(-loss, loss.item()),
    "a file": lambda w, loss: saved_and_loaded({"loss": loss.detach(), **w.model.state_dict()}),
    "a copy of the model": lambda w, loss: [each.detach() for each in copy.deepcopy(w.model).parameters()],
    "a pickle": lambda w, loss: pickle.loads(pickle.dumps(loss.detach().cpu())),
    "the optimizer's state": lambda w, loss: w.optimizer.state[w.model[0].bias]["momentum_buffer"].norm().item(),
    "a new weight": lambda w, loss: w.model[0].weight.sum().item(),
    "a view across a flush": view_across_a_flush,
    "a generator": lambda w, loss: loss + torch.rand(2, generator=w.generator),
    "a random count": lambda w, loss: len(range(torch.randint(99, (), generator=w.generator))),
    "a new hook": lambda w, loss: w.model.register_forward_hook(lambda _, __, output: output * 0.9) and None,
    "a swap of data": lambda w, loss: setattr(w.model[0].bias, "data", w.model[0].bias.detach() * 0.5),
}


@pytest.mark.parametrize("name", AFTER_THE_UPDATE)
def test_python_after_the_update(name):
    def build():
        world = training(mlp(4, 4, 4).double(), regression)
        inner, private = world.step, SimpleNamespace(**vars(world), log=[], count=0, array=np.zeros(2))
        private.numbers, private.generator = itertools.count(1), torch.Generator().manual_seed(0)

        def step(x, y):
            private.count += 1
            return AFTER_THE_UPDATE[name](private, inner(x, y)[0])

        return SimpleNamespace(**vars(world) | {"step": step, "log": private.log})

    against_eager(build, BATCHES[:3], seed, tolerance={"rtol": 1e-5, "atol": 1e-6}, **HALVES)


def test_a_method_of_torchs_that_is_replaced(monkeypatch):
    def between(_, call):
        if call == 2:
            monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: x.sin())

    against_eager(lambda: training(mlp(4, 4, 4).double(), regression), BATCHES, between, **HALVES)


class SignSGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                parameter.sub_(parameter.grad.sign(), alpha=group["lr"])


@pytest.mark.parametrize("optimizer", [torch.optim.Adam, SignSGD])
def test_a_value_that_outlives_the_update_and_is_never_read_is_no_result(optimizer):
    def build():
        model = mlp(4, 4, 64).double()
        own = optimizer(model.parameters())
        scheduler = torch.optim.lr_scheduler.ExponentialLR(own, 0.5)

        def step(x, y):
            logits = model(x)
            (loss := logits.square().mean()).backward()
            own.step()
            scheduler.step()
            own.zero_grad()
            return loss.item()

        return SimpleNamespace(step=step, model=model, optimizer=own)

    (plan,) = against_eager(build, BATCHES, **HALVES).step.plans
    assert max(each.nbytes for each in plan.transfers) < 3 * 64 * 8


def test_what_an_optimizer_changes_in_its_groups_is_seen_at_once():
    def build():
        world = training(mlp(4, 4).double(), regression, SignSGD)
        inner = world.step
        world.step = lambda x, y: (inner(x, y), world.optimizer.param_groups[0]["steps"])
        return world

    against_eager(build, BATCHES[:2])


def test_an_optimizer_that_runs_a_closure():
    def build():
        model = mlp(4, 4, 4).double()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

        def step(x, y):
            def closure():
                optimizer.zero_grad()
                (loss := regression(model, x, y)).backward()
                return loss

            return optimizer.step(closure)

        return SimpleNamespace(step=step, model=model)

    against_eager(build, BATCHES[:2], **HALVES)


def test_a_history_that_crosses_a_question_about_the_update():
    def build():
        model = nn.ModuleList([nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), mlp(4, 4, 1)]).double()
        maker, critic = model
        optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in model]

        def step(x, y):
            model.zero_grad()
            fake = maker(x)
            (critic(fake.detach()) - critic(y)).mean().backward()
            optimizers[1].step()
            score = (loss := -critic(fake).mean()).item()
            loss.backward()
            optimizers[0].step()
            return score, fake

        return SimpleNamespace(step=step, model=model)

    against_eager(build, BATCHES[:3], microbatches=2)


def test_an_error_after_the_update_leaves_it_made():
    worlds = [training(mlp(4, 4).double(), regression) for _ in range(2)]
    worlds[1].model.load_state_dict(worlds[0].model.state_dict())
    with pytest.raises(ZeroDivisionError):
        compiled(lambda x, y: (worlds[0].step(x, y), 1 / 0))(*BATCHES[0])
    worlds[1].step(*BATCHES[0])
    assert_same(worlds[0].model[0].weight.cpu(), worlds[1].model[0].weight)


def test_what_a_failed_call_has_kept_can_still_be_used():
    kept = SimpleNamespace(total=torch.zeros(()))

    @compiled
    def step(x, fails):
        kept.total = kept.total + x.sum()
        assert not fails

    with pytest.raises(AssertionError):
        step(torch.ones(3), True)
    step(torch.ones(2), False)
    assert kept.total == 5


def test_another_thread_waits_for_a_value():
    handed, seen = queue.Queue(), []
    reader = threading.Thread(target=lambda: seen.append(handed.get().item()))
    reader.start()
    compiled(lambda x: handed.put(x.sum()))(torch.ones(3))
    reader.join()
    assert seen == [3]


def test_a_write_to_an_array_that_its_tensor_would_miss_is_refused():
    def step(x):
        (doubled := 2 * x).numpy()[0] = 9
        return doubled

    with pytest.raises(CaptureError, match=r"test_python\.py:\d+: the step writes to this array"):
        compiled(step)(torch.ones(2))


@torch.library.custom_op("python::flags", mutates_args=())
def flags(x: torch.Tensor) -> torch.Tensor:
    return x.new_tensor([torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.deterministic])


flags.register_fake(lambda x: x.new_empty(2))


def test_a_setting_holds_for_the_ops_that_it_encloses():
    def step(x):
        torch.set_float32_matmul_precision("high")
        torch.set_default_dtype(torch.float64)
        with torch.backends.cudnn.flags(deterministic=True, allow_tf32=False):
            inside = flags(x), torch.ones(2)
        torch.set_default_dtype(torch.float32)
        torch.set_float32_matmul_precision("highest")
        return inside, flags(x), torch.ones(2)

    against_eager(lambda: SimpleNamespace(step=step), [(torch.ones(2),)] * 2, devices=["cpu"])


def scripted():
    return torch.jit.trace(lambda x: x.sin() * x, torch.ones(2, 2))


UNSEEN = {
    "TorchScript": scripted,
    "a scripted module": lambda: torch.jit.script(nn.Softsign()),
    "vmap": lambda: torch.vmap(lambda row: row.dot(row) * row),
    "torch.compile": lambda: torch.compile(lambda x: x.sin() * x, backend="eager"),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", UNSEEN)
def test_ops_that_no_function_mode_sees(name):
    function = UNSEEN[name]()
    against_eager(
        lambda: training(mlp(4, 4).double(), lambda model, x, y: function(model(x)).mean()), BATCHES[:2], microbatches=2
    )


def test_a_parameters_own_torch_function_runs():
    class Doubled(nn.Parameter):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            result = super().__torch_function__(function, types, args, kwargs or {})
            return 2 * result if function is F.linear else result

    def build():
        model = mlp(4, 4, 4).double()
        model[2].weight = Doubled(model[2].weight.detach())
        return training(model, lambda model, x, y: model(x).square().mean())

    against_eager(build, BATCHES[:2], microbatches=2)


def test_a_function_mode_around_the_call_applies():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            return 2 * function(*args) if function is torch.sin else function(*args, **kwargs or {})

    step, x = compiled(lambda x: torch.sin(x)), torch.ones(4, 2)
    with Doubling():
        doubled = step(x)
    torch.testing.assert_close((doubled, step(x)), (2 * x.sin(), x.sin()))


def test_a_factory_that_writes_to_a_weight():
    def build():
        def loss(model, x, y):
            nn.init.eye_(model[0].weight)
            return model(x).square().mean()

        return training(mlp(4, 4, 4).double(), loss)

    against_eager(build, [(x[:rows], y) for rows, (x, y) in zip((4, 3), BATCHES, strict=False)], microbatches=2)


def test_a_lazy_conjugate_and_a_retained_gradient_are_known_for_what_they_are():
    def step(x):
        (doubled := x.detach().requires_grad_() * 2).retain_grad()
        conjugate = torch.view_as_complex(x.view(-1, 2) * 2).conj()
        return doubled.retains_grad, conjugate.is_conj(), torch.view_as_real(conjugate.resolve_conj())

    against_eager(lambda: SimpleNamespace(step=step), [BATCHES[0][:1]] * 2, devices=["cpu"])


def test_an_input_may_be_a_lazy_conjugate():
    z = torch.randn(4, 3, dtype=torch.complex128)
    against_eager(lambda: SimpleNamespace(step=lambda z: 2 * z.imag), [(z,), (z.conj(),)], devices=["cpu"])


CHANGING = {
    "a bound": lambda x, n: x[:, : n + 2].sum(),
    "a bound from the end": lambda x, n: x[:, -n - 2 :].sum(),
    "an index": lambda x, n: x[:, n + 2].sum(),
    "foreach": lambda x, n: sum(torch._foreach_lerp([x, x * x], [x.sin(), x], 1 / (n + 2))).sum(),
    "a clamp": lambda x, n: x.clamp(min=-0.1 * (n + 1), max=3).sum(),
    "a fill": lambda x, n: (x.masked_fill(x < 0, n + 0.5) * torch.full((9,), n + 0.5)).sum(),
}


@pytest.mark.parametrize("name", CHANGING)
def test_a_number_that_changes_takes_two_plans(name, captures):
    def build():
        return training(mlp(4, 9).double(), lambda model, x, n: CHANGING[name](model(x), n) / 99)

    against_eager(build, [(BATCHES[0][0], n) for n in range(5)], microbatches=2)
    assert len(captures) == 2


def test_seeding_inside_the_step():
    def step(x):
        torch.manual_seed(1)
        first = F.dropout(x)
        torch.manual_seed(2)
        return first, F.dropout(x) + torch.rand(3)

    placed = compiled(step, devices=["cpu"], microbatches=1)
    for _ in range(2):
        assert_same(dict(enumerate(placed(torch.ones(8, 3)))), dict(enumerate(step(torch.ones(8, 3)))))


def test_one_seed_gives_one_mask_whatever_shapes_came_before():
    def mask_after(earlier):
        step = compiled(lambda x: F.dropout(x), devices=["cpu:0", "cpu:1"], microbatches=2)
        for rows in earlier:
            step(torch.ones(rows, 8))
        torch.manual_seed(1)
        return step(torch.ones(8, 8))

    assert mask_after([8, 5]).equal(mask_after([]))


def test_plan_leaves_torchs_state_as_it_was():
    class Counting(nn.Linear):
        def forward(self, x):
            self.seen = self.seen + x.sum()
            return super().forward(F.dropout(x))

    (model := Counting(4, 4)).register_buffer("seen", seen := torch.zeros(()))
    world = training(model, regression)
    scheduler, generator = torch.optim.lr_scheduler.ExponentialLR(world.optimizer, 0.5), torch.get_rng_state()
    compiled(lambda x: (world.step(x, x)[0].item(), scheduler.step())).plan(torch.ones(2, 4))
    assert model.seen is seen and model.weight.grad is None and torch.get_rng_state().equal(generator)
    assert (scheduler.last_epoch, world.optimizer.param_groups[0]["lr"], world.optimizer.state) == (0, 0.05, {})
