"""What Python asks of a tensor before the commit is true, and costs little once the step is warm."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fxplace.capture.questions.evaluator import Evaluator
from fxplace.runtime.executable import Executable
from tests.support.calls import record_calls
from tests.support.harness import A, B, against_eager, compiled, mlp, random_batches, regression, training

pytestmark = pytest.mark.filterwarnings("ignore:fxplace")
BATCHES = random_batches((6, 4), (6, 4), count=4)
HALVES = {"placement": {"*": B, "0": A}, "microbatches": 2}


@pytest.fixture
def work(monkeypatch):
    """Counts the plans that start, and the ops that are worked out beside them, in one call."""
    runs, ops = record_calls(monkeypatch, Executable, "run"), record_calls(monkeypatch, Evaluator, "_call")

    def count(call):
        del runs[:], ops[:]
        call()
        return len(runs), len(ops)

    return count


@pytest.mark.parametrize("settings", [{}, {"memory": "1MiB"}], ids=["free", "budget"])
def test_a_branch_on_the_loss_costs_no_second_forward(work, settings):
    def loss(model, x, y):
        value = regression(model, x, y)
        assert value.isfinite() and value.item() > 0
        return value

    step = against_eager(lambda: training(mlp(4, 4, 4), loss), BATCHES, **HALVES, **settings).step
    assert work(lambda: step(*BATCHES[0])) == (1, 0)
    assert len(step.plans) == 1


def test_questions_that_make_inputs_cost_one_more_forward_in_all(work):
    def loss(model, x, y):
        for layer in model:
            x = layer(x)
            x = x[torch.tensor(x.sum(1).argsort().tolist())]
        return F.mse_loss(x, y)

    step = against_eager(lambda: training(mlp(4, 4, 4, 4), loss), BATCHES, **HALVES).step
    runs, ops = work(lambda: step(*BATCHES[0]))
    assert runs == 1 and ops <= 4 * 5


def test_a_norm_for_each_gradient_takes_two_captures(captures, work):
    def build():
        model = mlp(4, 4, 4, 4)

        def step(x, y):
            model.zero_grad()
            regression(model, x, y).backward()
            return [each.grad.norm().item() for each in model.parameters()]

        return SimpleNamespace(model=model, step=step)

    step = against_eager(build, BATCHES, **HALVES).step
    assert len(captures) == 2
    assert work(lambda: step(*BATCHES[0])) == (1, 0)


@pytest.mark.parametrize("settings", [HALVES, {}, {"devices": ["cpu"], "microbatches": 1}])
def test_an_answer_has_the_masks_that_the_plan_goes_on_with(settings):
    model = nn.Sequential(nn.Linear(4, 16), nn.Dropout(), nn.Linear(16, 4))

    def step(x, y):
        noise = torch.randn_like(x)
        seen = noise.sum().item(), (loss := regression(model, x + noise, y)).item()
        (loss * torch.tensor([1.0, seen[1]])).sum().backward()
        return seen, (noise.sum(), loss)

    placed = compiled(step, **settings)
    results = [placed(*BATCHES[0]) for _ in range(3)]
    for seen, computed in results:
        assert seen == pytest.approx([each.item() for each in computed], abs=1e-5)
    assert len({seen for seen, _ in results}) == 3


SHAPES = {
    "a mask": lambda h, x: h[..., x[0] > 0].sum() + h[x > 0].square().sum(),
    "a mask from the weights": lambda h, x: h.masked_select(h > 0).sum(),
    "repeats": lambda h, x: h.repeat_interleave((x[:, 0] > 0) + 1, 0).square().sum(),
    "unique": lambda h, x: h[(x[:, 0] > 0).long().unique()].sum(),
    "a tensor as a size": lambda h, x: (h[: (x > 0).sum() // 5] * torch.ones((x > 0).sum() // 5, 1)).sum(),
    "one-hot": lambda h, x: h.sum() * F.one_hot(x.argmax(1)).shape[1],
}


@pytest.mark.parametrize("name", SHAPES)
def test_a_shape_that_depends_on_values(name):
    against_eager(lambda: training(mlp(4, 4), lambda model, x, _: SHAPES[name](model(x), x) / 9), BATCHES[:3])


def test_a_meta_model_and_batch_are_planned_whatever_the_step_asks():
    with torch.device("meta"):
        world, x = training(mlp(4, 4), regression), torch.empty(4, 4)
    step = compiled(lambda x: world.step(x, x)[0].item() if x.isfinite().all() else None)
    assert any(node.meta.get("phase") == "weight_grad" for node in step.plan(x).graph_module.graph.nodes)
