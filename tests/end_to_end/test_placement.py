"""Placement and state: what real training steps do, on strict devices."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from fxplace.config.devices import device_of
from tests.support import strict, zoo
from tests.support.harness import (
    SCHEDULES,
    A,
    B,
    C,
    D,
    against_eager,
    assert_same,
    classification,
    compiled,
    devices_used,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

BATCHES = random_batches((8, 4), (8, 4))
HALVES = {"0": A, "2": B}
either_count = pytest.mark.parametrize("microbatches", [1, 3])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.middle, self.head = nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.middle(self.embed(ids)).tanh())


@either_count
def test_tied_weights_placed_apart_stay_one_weight(microbatches):
    batches = random_batches((10, (8,)), (10, (8,)), count=5)
    placement = {"embed": A, "middle": B, "head": C}
    world = against_eager(
        lambda: training(Tied(), classification, torch.optim.Adam, clip=0.1),
        batches,
        placement=placement,
        microbatches=microbatches,
    )
    assert world.model.head.weight is world.model.embed.weight
    assert world.model.embed.weight.device == device_of(C).torch, "the later rule wins"
    assert devices_used(world.step, "forward", "embed") == {A}


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_one_matrix_applied_twice(schedule):
    def loss(model, x, y):
        return F.mse_loss(model[2](model[0](model[0](x))), y)

    against_eager(lambda: training(mlp(4, 4, 4), loss), BATCHES, placement=HALVES, microbatches=4, schedule=schedule)


def test_clipping_uses_the_norm_over_all_devices():
    model = nn.ModuleList([nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)])
    world = training(model, lambda model, x: (3 * model[0](x) + 4 * model[1](x)).sum(), clip=1.0)
    _, norm = compiled(world.step, placement={"0": A, "1": B})(torch.ones(1, 1))
    assert norm.item() == pytest.approx(5)
    assert [each.grad.item() for each in model.parameters()] == pytest.approx([0.6, 0.8])
    assert [each.grad.device for each in model.parameters()] == [device_of(A).torch, device_of(B).torch]


@either_count
def test_one_tensor_read_by_three_devices(microbatches):
    def loss(model, x, y):
        hidden = model[0](x)
        return F.mse_loss(model[1](hidden) + 2 * model[2](hidden) * model[3](hidden), y)

    def build():
        return training(nn.ModuleList(nn.Linear(4, 4) for _ in range(4)), loss)

    against_eager(build, BATCHES, placement={"0": A, "1": B, "2": C, "3": D}, microbatches=microbatches)


@either_count
def test_frozen_unused_and_detached_layers_get_no_gradient(microbatches):
    def build():
        model = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("frozen", "live", "unused", "detached")})
        model["frozen"].requires_grad_(False)

        def loss(model, x, y):
            return F.mse_loss(model["live"](model["frozen"](x)) + model["detached"](x).detach(), y)

        return training(model, loss, lambda parameters: torch.optim.AdamW(parameters, weight_decay=0.5))

    placement = {"frozen": A, "live": B, "unused": C, "detached": D}
    world = against_eager(build, BATCHES, placement=placement, microbatches=microbatches)
    assert [name for name, each in world.model.items() if each.weight.grad is not None] == ["live"]
    assert len(world.optimizer.state) == 2


@either_count
def test_masks_and_tables_cross_a_cut(microbatches):
    def loss(model, x, y):
        with fxplace.on(A):
            hidden, counts, keep, table = model[0](x), (x > 0).int(), y > -1, torch.arange(4.0).cos()
        with fxplace.on(B):
            positions = torch.arange(4, device=x.device)
            return F.mse_loss(torch.where(keep, model[2](hidden) * counts + table + positions, 0), y)

    against_eager(lambda: training(mlp(4, 4, 4), loss), BATCHES, microbatches=microbatches)


@pytest.mark.simulated
def test_inputs_may_start_anywhere_and_results_follow_the_first():
    world, reference = (training(copy.deepcopy(model), classification) for model in [mlp(4, 4, 3)] * 2)
    x, y = random_batches((8, 4), (3, (8,)))[0]
    world.model.to(D)
    loss, _ = compiled(world.step, devices=[A, B], placement=HALVES)(x.to(C), y.to(A))
    assert str(loss.device) == C
    assert not loss.requires_grad
    assert_same(on_host([loss, world.model]), on_host([reference.step(x, y)[0], reference.model]))


def test_moves_inside_the_step_place_nothing():
    model = mlp(4, 4, 4)
    expected = regression(model, *BATCHES[0])
    world = training(model, lambda model, x, y: regression(model.to("cuda:3"), x.cuda(), y.to(device="cuda:1")).cpu())
    step = compiled(world.step, placement={"*": B})
    torch.testing.assert_close(step(*BATCHES[0])[0], expected)
    assert devices_used(step) == {B}


LAYOUTS = {
    "transposed": lambda x: x.transpose(1, 3),
    "sliced": lambda x: x[:, 1:, ::2],
    "expanded": lambda x: x[:, :1].expand(-1, 3, -1, -1),
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.as_strided((8, 2, 2, 2), (48, 16, 4, 1), 1),
}


@pytest.mark.filterwarnings("ignore:fxplace.*one micro-batch")
@either_count
@pytest.mark.parametrize("layout", LAYOUTS)
def test_odd_strides_cross_devices_and_are_viewed(layout, microbatches):
    def loss(model, x):
        with fxplace.on(A):
            hidden = LAYOUTS[layout](model(x))
        with fxplace.on(B):
            rows = hidden.permute(0, 2, 3, 1).reshape(8, -1)
            return (rows * torch.arange(rows.shape[1]).sin()).mean() + hidden[:, 0].square().mean()

    against_eager(lambda: training(nn.Conv2d(3, 3, 1), loss), random_batches((8, 3, 4, 4)), microbatches=microbatches)


@pytest.mark.simulated
def test_an_expanded_scalar_is_not_sent_at_full_size():
    @compiled
    @torch.no_grad()
    def step(x, wide):
        with fxplace.on(A):
            spread = x.sum().expand(100, 100)
        with fxplace.on(B):
            return (spread * wide).sum()

    assert step(torch.ones(2), torch.tensor(3.0).expand(100, 100)).item() == 60_000
    assert max(nbytes for _, _, nbytes in strict.copies()) <= 8
    assert max(transfer.nbytes for transfer in step.plans[0].transfers) <= 8


@either_count
def test_in_place_writes_are_seen_once(microbatches):
    def loss(model, x, y):
        x[:, 1].mul_(2)
        hidden = model[0](x)
        same = hidden.view(-1, 2, 2)
        return F.mse_loss(model[2](model[1](hidden)) + same.flatten(1), y)

    def build():
        return training(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)), loss)

    against_eager(build, BATCHES, placement={"0": A, "1": B, "2": C}, microbatches=microbatches)


@pytest.mark.simulated
def test_an_optimizer_that_has_already_stepped_follows_its_parameters():
    def build():
        world = training(mlp(4, 4, 4), regression, torch.optim.Adam)
        world.step(*BATCHES[0])
        return world

    world = against_eager(build, BATCHES, placement=HALVES)
    for parameter, held in zip(world.model.parameters(), world.optimizer.param_groups[0]["params"], strict=True):
        assert parameter is held
        assert world.optimizer.state[parameter]["exp_avg"].device == parameter.device != torch.device("cpu")


@pytest.mark.slow
@either_count
def test_gan_with_gradient_penalty_and_averaged_copy(microbatches):
    def build():
        maker, critic = mlp(4, 8, 4), mlp(4, 8, 1)
        average = copy.deepcopy(maker).requires_grad_(False)
        first, second = (torch.optim.SGD(each.parameters(), 0.1, momentum=0.5) for each in (critic, maker))

        def step(real, noise):
            critic.requires_grad_(True)
            first.zero_grad()
            fake = maker(noise)
            mixed = (0.3 * real + 0.7 * fake).detach().requires_grad_()
            (slope,) = torch.autograd.grad(critic(mixed).sum(), mixed, create_graph=True)
            critic_loss = critic(fake.detach()).mean() - critic(real).mean() + (slope.norm(dim=1) - 1).square().mean()
            critic_loss.backward()
            first.step()
            critic.requires_grad_(False)
            second.zero_grad()
            maker_loss = -critic(fake).mean()
            maker_loss.backward()
            second.step()
            with torch.no_grad():
                average[0].weight.lerp_(maker[0].weight, 0.1)
                average[0].bias.data = 0.9 * average[0].bias.data + 0.1 * maker[0].bias.data
                torch._foreach_lerp_(list(average[2].parameters()), list(maker[2].parameters()), 0.1)
            return critic_loss, maker_loss

        return SimpleNamespace(step=step, maker=maker, critic=critic, average=average, first=first, second=second)

    placement = {"maker": A, "critic.0": B, "critic.2": C, "average": D}
    models = ["maker", "critic", "average"]
    world = against_eager(build, BATCHES, placement=placement, models=models, microbatches=microbatches)
    assert world.average[0].weight.device == device_of(D).torch


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.save_for_backward(x)
        ctx.scale = scale
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return -ctx.scale * grad * ctx.saved_tensors[0].cos(), None


@either_count
def test_custom_functions_hooks_and_explicit_gradients(microbatches):
    def build():
        model = mlp(4, 4, 4)
        model[0].weight.register_hook(lambda grad: grad * 3)
        model[2].bias.register_post_accumulate_grad_hook(lambda bias: bias.grad.clamp_(-0.1, 0.1) is None or None)
        model[0].register_forward_hook(lambda module, inputs, output: output + 1)
        model[2].register_full_backward_hook(lambda module, grads, _: (grads[0] / 2,))

        def step(x, seed):
            model.zero_grad()
            hidden = Reverse.apply(model[1](model[0](x)), 0.5)
            hidden.register_hook(lambda grad: grad.clamp(-0.5, 0.5))
            output = model[2](hidden)
            (slope,) = torch.autograd.grad(output.sum(), hidden, retain_graph=True)
            output.backward(seed)
            return slope

        return SimpleNamespace(step=step, model=model)

    batches = [(x.clone().requires_grad_(), seed) for x, seed in BATCHES]
    against_eager(build, batches, placement=HALVES, microbatches=microbatches)


@either_count
@pytest.mark.parametrize("layer", ["linear", "convolution", "norm"])
def test_each_phase_of_a_layer_on_its_own_device(layer, microbatches):
    def build():
        middle = {"linear": nn.Linear(4, 4), "convolution": nn.Conv1d(4, 4, 1), "norm": nn.LayerNorm(4)}[layer]
        return training(nn.Sequential(nn.Linear(4, 4), middle), regression)

    placement = {"*": A, "1:input_grad": B, "1:weight_grad": C, "1:update": D}
    world = against_eager(build, random_batches((6, 4, 4), (6, 4, 4)), placement=placement, microbatches=microbatches)
    assert [devices_used(world.step, phase, "1") for phase in ("forward", "input_grad", "weight_grad")] == [
        {A},
        {B},
        {C},
    ]
    assert world.model[1].weight.device == device_of(D).torch


@pytest.mark.parametrize(("placement", "backward"), [({"*": D}, {A, B}), ({"*:backward": C}, {C})])
def test_one_module_on_two_devices(placement, backward):
    def loss(model, x, y):
        with fxplace.on(C), fxplace.on(A):
            first = F.mse_loss(model(x), y)
        with fxplace.on(B):
            second = F.mse_loss(model(y), x)
        return first + second

    world = against_eager(lambda: training(mlp(4, 4, 4), loss), BATCHES, placement=placement)
    assert devices_used(world.step, "forward", "2") == {A, B}
    assert devices_used(world.step, "input_grad", "2") == backward


@pytest.mark.simulated
def test_the_plan_lists_the_copies_that_really_happen():
    world = training(mlp(4, 16, 4), regression)
    step = compiled(world.step, placement={"*:forward": A, "*:backward": [B, C]}, microbatches=4)
    step(*BATCHES[0])
    strict.reset()
    step(*BATCHES[0])
    assert sorted((each.source, each.target, each.nbytes) for each in step.plans[0].transfers) == sorted(
        strict.copies()
    )


def test_every_op_is_labelled():
    plan = compiled(training(mlp(4, 4, 4), regression, clip=1.0).step, placement=HALVES).plan(*BATCHES[0])
    ops = [node for node in plan.graph_module.graph.nodes if node.op == "call_function"]
    assert {node.meta["phase"] for node in ops} == {"forward", "input_grad", "weight_grad", "update"}
    assert {node.meta["module"] for node in ops} == {"", "0", "1", "2"}
    assert all("harness.py:" in node.meta["source"] and node.meta["device"] in (A, B, "cpu") for node in ops)


@pytest.mark.simulated
def test_planning_moves_nothing_and_gather_brings_everything_back():
    world = training(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)), regression, torch.optim.Adam)
    step = compiled(world.step, placement={"0-1": A, "2": B}, microbatches=1)

    def places():
        tensors = [*world.model.state_dict().values(), *(each.grad for each in world.model.parameters())]
        tensors += [state["exp_avg"] for state in world.optimizer.state.values()]
        return {str(each.device) for each in tensors if each is not None}

    step.plan(*BATCHES[0])
    assert (places(), step.plans) == ({"cpu"}, [])
    step(*BATCHES[0])
    assert places() == {A, B}
    step.gather()
    assert places() == {"cpu"}
    world.step(*BATCHES[1])
    step(*BATCHES[2])
    assert (places(), len(step.plans)) == ({A, B}, 1)


def test_the_planner_balances_what_no_rule_places():
    with torch.device("meta"):
        model = mlp(*[4096] * 9)
        batch = torch.empty(2, 65536, 4096).unbind()
    plan = compiled(training(model, regression).step, devices=[A, B], memory="16GiB", placement={"0": B}).plan(*batch)
    products = [node for node in plan.graph_module.graph.nodes if "mm" in str(node.target)]
    on_first = sum(node.meta["device"] == A for node in products) / len(products)
    assert 0.4 < on_first < 0.6
    assert {node.meta["device"] for node in products if node.meta["module"] == "0"} == {B}


def test_a_weightless_module_outside_the_model_belongs_to_the_layer_that_calls_it():
    activation = nn.Tanh()

    class Layer(nn.Linear):
        def forward(self, x):
            return activation(super().forward(x))

    def build():
        return training(nn.Sequential(Layer(4, 4), Layer(4, 4)), regression)

    world = against_eager(build, random_batches((6, 4), (6, 4)), placement={"*": A, "1": B}, microbatches=1)
    nodes = [node for node in world.step.plans[0].graph_module.graph.nodes if "tanh" in str(node.target)]
    assert [(node.meta["module"], node.meta["device"]) for node in nodes] == [("0", A), ("1", B), ("1", B), ("0", A)]


@pytest.mark.slow
def test_a_tied_head_has_a_weight_gradient_of_its_own():
    def build():
        model, loss, _ = zoo.llama()
        model.lm_head.weight = model.model.embed_tokens.weight
        return training(model, loss)

    placement = {"*": A, "model.layers": B, "lm_head:weight_grad": C}
    world = against_eager(build, [zoo.llama()[2]], placement=placement, microbatches=1)
    assert devices_used(world.step, "weight_grad", "lm_head") == {C}
    modules = {node.meta["module"] for node in world.step.plans[0].graph_module.graph.nodes if node.op != "output"}
    assert modules <= dict(world.model.named_modules()).keys()


def test_code_between_two_modules_on_one_device_does_not_send_their_activation_away_and_back():
    class Positioned(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 4)
            self.positions = nn.Parameter(torch.randn(8))

        def forward(self, x):
            return self.head(self.second(self.first(x) + self.positions))

    batches, placement = random_batches((6, 4), (6, 4)), {"*": B, "first": A, "second": A}
    step = against_eager(lambda: training(Positioned(), regression), batches, placement=placement, microbatches=1).step
    activations = [(each.source, each.target) for each in step.plans[0].transfers if each.nbytes == 6 * 8 * 4]
    assert activations == [(A, B), (B, A)]
