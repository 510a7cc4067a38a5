"""Optimizers and scalers get eager's values when the host reads what they fetch from a GPU."""

import pytest
import torch
from torch import nn

import fxplace
from tests.cuda.steps import GPU, OTHER, compiled, in_precision
from tests.support.harness import assert_same, mlp, on_host, random_batches, regression

pytestmark = pytest.mark.filterwarnings("ignore")
PLACEMENTS = {
    "one GPU": {},
    "a stage elsewhere": {"devices": [GPU, OTHER], "placement": {"0": GPU, "2": OTHER}},
    "one weight on the host": {"devices": [GPU, "cpu"], "placement": {"*": GPU, "2:update": "cpu"}},
    "all on the host": {"devices": [GPU, "cpu"], "placement": {"*": GPU, "*:update": "cpu"}},
}
ROWS = random_batches((8, 8), (8, 8), count=5)


def on_gpu(value):
    return torch.tensor(value, device=GPU)


class FetchesItsRate(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        rate = self.param_groups[0]["lr"].mul_(0.9)
        for parameter in self.param_groups[0]["params"]:
            parameter -= rate.to(parameter.device, non_blocking=True) * parameter.grad


OPTIMIZERS = {
    "fused Adam": lambda each: torch.optim.Adam(each, on_gpu(0.01), fused=True),
    "fused Adagrad": lambda each: torch.optim.Adagrad(each, on_gpu(0.01), fused=True),
    "fused SGD": lambda each: torch.optim.SGD(each, 0.1, fused=True),
    "SGD": lambda each: torch.optim.SGD(each, 0.1, momentum=0.9),
    "plain AdamW": lambda each: torch.optim.AdamW(each, on_gpu(0.01), foreach=False),
    "capturable": lambda each: torch.optim.Adam(each, on_gpu(0.01), capturable=True, foreach=True),
    "the user's own": lambda each: FetchesItsRate(each, on_gpu(0.1)),
}


def train(optimizer, settings=None, is_inside=True, scaler=None, batch_on=GPU):
    """Eager, with no `settings`, has everything on the GPU."""
    torch.manual_seed(0)
    model, loss = mlp(8, 8, 8).to(GPU), in_precision(regression, torch.float16 if scaler else torch.float32)
    optimizer, scaler = OPTIMIZERS[optimizer](model.parameters()), scaler or torch.amp.GradScaler(enabled=False)

    def compute_loss(x, y):
        return loss(model, x, y)

    def step(x, y):
        optimizer.zero_grad()
        scaler.scale(compute_loss(x, y)).backward()
        scaler.step(optimizer)
        scaler.update()

    if settings is not None and is_inside:
        step = compiled(step, **settings, microbatches=1)
    elif settings is not None:
        compute_loss = compiled(compute_loss, **settings, microbatches=1)
    scales = []
    for number, (x, y) in enumerate(ROWS):
        step(x.to(batch_on), y.to(batch_on) * (1e4 if scaler.is_enabled() and number == 2 else 1))
        scales.append(scaler.get_scale())
    return on_host([model.state_dict(), scales])


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("placement", list(PLACEMENTS)[1:])
@pytest.mark.parametrize("optimizer", ["fused Adam", "fused Adagrad"])
def test_a_fused_optimizer_with_its_rate_on_the_gpu(optimizer, placement, is_inside):
    assert_same(train(optimizer, PLACEMENTS[placement], is_inside), train(optimizer))


@pytest.mark.parametrize("placement", list(PLACEMENTS)[1:])
@pytest.mark.parametrize("optimizer", ["plain AdamW", "the user's own"])
def test_any_optimizer_inside_the_step_with_its_rate_on_the_gpu(optimizer, placement):
    assert_same(train(optimizer, PLACEMENTS[placement]), train(optimizer))


@pytest.mark.parametrize("batch_on", [GPU, "cpu"])
@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
@pytest.mark.parametrize("placement", list(PLACEMENTS)[:3])
@pytest.mark.parametrize("optimizer", ["SGD", "fused SGD", "fused Adam"])
def test_a_scaler_grows_and_skips_as_in_eager(optimizer, placement, is_inside, batch_on):
    def scaler():
        return torch.amp.GradScaler(init_scale=2.0**10, growth_interval=2)

    expected = train(optimizer, scaler=scaler())
    assert list(expected["1"].values())[1:] == [2**10, 2**11, 2**10, 2**10, 2**11]
    assert_same(train(optimizer, PLACEMENTS[placement], is_inside, scaler(), batch_on), expected)


@pytest.mark.skipif(OTHER == "cpu", reason="needs two GPUs")
def test_a_capturable_optimizer_runs_on_gpus():
    assert_same(train("capturable", PLACEMENTS["a stage elsewhere"]), train("capturable"))


@pytest.mark.parametrize("is_inside", [True, False], ids=["inside", "outside"])
def test_a_capturable_optimizer_on_the_host_is_refused_before_anything_moves(is_inside):
    model = nn.Linear(8, 8).to(GPU)
    optimizer = torch.optim.Adam(model.parameters(), capturable=True)

    def step(x):
        loss = model(x).sum()
        return (loss.backward(), optimizer.step()) if is_inside else loss

    with pytest.raises(fxplace.PlacementError, match=r"`capturable=True`.*`weight`"):
        compiled(step, **PLACEMENTS["all on the host"])(torch.ones(2, 8))
    assert (model.weight.is_cuda, model.weight.grad) == (True, None)


def test_a_plain_call_waits_for_what_the_model_fetches_itself():
    class Fetching(nn.Linear):
        def forward(self, x):
            return super().forward(x.to(self.weight.device, non_blocking=True))

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), Fetching(8, 8)), torch.randn(4, 8)
    expected = model(x)
    compiled(lambda x: model(x).sum().backward(), **PLACEMENTS["one weight on the host"])(x)
    torch.testing.assert_close(model(x), expected)
