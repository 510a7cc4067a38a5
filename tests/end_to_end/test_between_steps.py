"""A placed model can still be used in plain PyTorch."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from tests.support import strict, zoo
from tests.support.harness import (
    A,
    B,
    C,
    against_eager,
    assert_same,
    compiled,
    mlp,
    on_host,
    random_batches,
    regression,
    training,
)

HALVES = {"*": B, "0": A}
BATCHES = random_batches((4, 4), (4, 4), count=2)


def small():
    return training(mlp(4, 8, 4), regression)


def devices_of(model):
    return [each.device for each in model.parameters()]


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return file.getvalue()


def host_twin(model):
    return torch.load(io.BytesIO(pickled(model)), map_location="cpu", weights_only=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fxplace.*needs the whole batch")
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "bert", "unet", "resnet-batchnorm"])
def test_evaluation_between_steps(captures, name):
    builder = (zoo.NEVER_JOIN | zoo.OTHERS)[name]
    _, loss, batch = builder()
    leaves = [name for name, each in builder()[0].named_modules() if list(each.parameters(recurse=False))]
    # A tied weight has one home, whichever of its names a rule gives.
    placement = {"*": A} | {name: (A, B, C)[number % 3] for number, name in enumerate(leaves)}

    def build():
        world = training(zoo.without_dropout(builder()[0].train()), loss)
        world.scores = []
        return world

    def evaluate(world, _):
        before = devices_of(world.model)
        with torch.no_grad():
            world.scores.append(loss(world.model, *batch))
        assert world.scores[-1].is_cpu
        assert devices_of(world.model) == before

    world = against_eager(build, [batch] * 3, evaluate, placement=placement, microbatches=1)
    assert len(set(devices_of(world.model))) > 1
    assert len(world.step.plans) == 1


@pytest.mark.slow
@pytest.mark.simulated
@pytest.mark.filterwarnings("ignore:You are calling .generate")
@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}], ids=["greedy", "beams"])
@pytest.mark.parametrize("inputs_on", ["cpu", A])
def test_generate_with_a_model_too_large_for_any_device(settings, inputs_on):
    model, loss, batch = zoo.causal("llama", hidden_size=64, intermediate_size=256, num_hidden_layers=6)
    size = sum(each.nbytes for each in model.parameters())
    for index in range(4):
        strict.cap(index, int(0.95 * size))
    world = training(model, loss, lambda parameters: torch.optim.SGD(parameters, lr=0.1))
    compiled(world.step, cost_model=None, microbatches=1)(*batch)
    before, prompt = devices_of(model.eval()), zoo.tokens(3, 2)
    generated = model.generate(prompt.to(inputs_on), max_new_tokens=5, do_sample=False, use_cache=True, **settings)
    assert generated.device == torch.device(inputs_on)
    assert devices_of(model) == before
    twin = type(model)(model.config).eval()
    twin.load_state_dict(model.state_dict())
    assert generated.tolist() == twin.generate(prompt, max_new_tokens=5, do_sample=False, **settings).tolist()


def test_a_plain_backward():
    world = against_eager(small, BATCHES, placement=HALVES)
    twin = host_twin(world.model)
    for model in (world.model, twin):
        model.zero_grad()
        regression(model, *BATCHES[0]).backward()
    assert_same(on_host(world.model), on_host(twin))


@pytest.mark.slow
def test_copies_work_and_pickles_need_no_fxplace(tmp_path):
    model, loss, batch = zoo.llama()
    compiled(training(model, loss).step, placement={"*": B, "model.layers.0": A})(*batch)
    assert b"fxplace." not in pickled(model)
    model.eval().save_pretrained(tmp_path)
    copied, expected = copy.deepcopy(model), loss(model, *batch)
    nn.init.zeros_(model.lm_head.weight)
    for other in (copied, host_twin(copied), type(model).from_pretrained(tmp_path)):
        torch.testing.assert_close(loss(other, *batch), expected)


def test_gather_leaves_nothing_on_the_model():
    world = against_eager(small, BATCHES, placement=HALVES)
    world.step.gather()
    assert "fxplace" not in repr([vars(each) for each in world.model.modules()])


def test_a_cell_can_be_run_again_with_another_placement():
    world, twin = small(), small()
    twin.model.load_state_dict(world.model.state_dict())
    for placement in (HALVES, {"*": A, "0": C}):
        step = compiled(world.step, placement=placement)
        step.cycle = step
        assert_same(on_host(step(*BATCHES[0])), on_host(twin.step(*BATCHES[0])))
    assert world.model[0].weight.device == torch.device(C)
    with pytest.raises(fxplace.PlacementError, match="Delete the step"):
        compiled(world.step, placement=HALVES)(*BATCHES[0])


class TestValidationInATrainer:
    """In evaluation mode, code outside any module may use the weights of a step that returns its loss."""

    @pytest.fixture
    def models(self):
        eager = mlp(4, 4, 4)
        eager.register_buffer("scale", torch.rand(4))
        placed = copy.deepcopy(eager)
        self.step = compiled(lambda x, y: regression(placed, x * placed.scale, y), placement=HALVES)
        self.step(*BATCHES[0]).backward()
        return placed.eval(), eager.eval()

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
    def test_any_weight_or_buffer_can_be_used(self, models, mode):
        def validate(model, x=BATCHES[0][0]):
            norm = sum(each.square().sum() for each in model.parameters())
            return [model(x - model.scale) @ model[0].weight.T, x / norm, F.linear(x, F.normalize(model[2].weight))]

        with mode():
            torch.testing.assert_close(*map(validate, models))

    def test_what_is_kept_of_the_model_is_plain(self, models):
        placed = models[0]
        for tensors in (placed.state_dict().values(), plain_state(copy.deepcopy(placed)), [placed[0].weight.grad]):
            assert {type(each) for each in tensors} <= {torch.Tensor, nn.Parameter}
        assert "_Following" not in repr(plain_state(placed))
        self.step.gather()
        assert b"fxplace.runtime" not in pickle.dumps(placed)

    @pytest.mark.parametrize("end", ["train", "step", "gather"])
    def test_the_tensors_get_their_own_classes_back(self, models, end):
        placed = models[0]
        before = plain_state(placed)
        {"train": placed.train, "step": lambda: self.step(*BATCHES[1]), "gather": self.step.gather}[end]()
        assert all(old is new for old, new in zip(before, plain_state(placed), strict=True))
        assert [type(each) for each in before] == [type(each) for each in plain_state(models[1])]

    def test_the_model_can_be_loaded_and_moved(self, models):
        placed, eager = models
        placed.load_state_dict({name: 2 * each for name, each in eager.state_dict().items()})
        assert_same(on_host(placed[0].weight), on_host(2 * eager[0].weight))
        assert {each.device.type for each in plain_state(placed.to("cpu"))} == {"cpu"}


def plain_state(model):
    return [*model.parameters(), *model.buffers()]
