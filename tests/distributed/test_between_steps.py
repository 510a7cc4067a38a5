"""Between calls, any rank may read or write any state, as under DDP."""

import copy
import io
import os
import pickle
import signal
import time

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, get_state_dict
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.optim.swa_utils import AveragedModel

import fxplace
from fxplace.runtime.commits import optimizers
from tests.support import harness
from tests.support.harness import assert_same, on_host
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import (
    BATCHES,
    HALVES,
    R0,
    R1,
    RANKS,
    adam,
    assert_whole_state_same,
    compiled,
    held,
    small,
    train_both,
    twins,
)

pytestmark = pytest.mark.filterwarnings("ignore:fxplace", "ignore:torch.distributed is disabled")
X = BATCHES[0][0]


def normed():
    layers = [nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 3)]
    layers[2].register_buffer("unused", torch.ones(2))
    return harness.training(nn.Sequential(*layers), harness.regression, adam)


def through_file(value, save=torch.save):
    save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def through_checkpoint(world, folder):
    dcp.save(dict(enumerate(get_state_dict(world.model, world.optimizer))), checkpoint_id=folder, no_dist=True)
    dcp.format_utils.dcp_to_torch_save(folder, file := folder / "whole.pt")
    return sorted(torch.load(file, weights_only=False)["0"].items())


def through_safetensors(world, folder):
    folder.mkdir()
    safetensors.torch.save_model(world.model, file := str(folder / "model.safetensors"))
    return safetensors.torch.load_file(file)


def into_another_model(world, _):
    (other := normed()).model.load_state_dict(world.model.state_dict())
    other.optimizer.load_state_dict(copy.deepcopy(world.optimizer.state_dict()))
    return other.model.state_dict(), other.optimizer


def moving_average(world, _):
    average = [torch.zeros_like(each) for each in world.model.parameters()]
    with torch.no_grad():
        torch._foreach_lerp_(average, list(world.model.parameters()), 0.25)
    return average


def averaged_model(world, _):
    (average := AveragedModel(world.model)).update_parameters(world.model)
    average.update_parameters(world.model)
    return average.state_dict()


def of_each(read):
    return lambda world, _: [read(each) for each in world.model.parameters()]


WHOLE = StateDictOptions(full_state_dict=True, cpu_offload=True)
READS = {
    "save a state_dict": lambda world, _: through_file(world.model.state_dict()),
    "save the model": lambda world, _: through_file(world.model).state_dict(),
    "save the parameters": lambda world, _: through_file(dict(world.model.named_parameters())),
    "save in the old format": lambda world, _: through_file(
        world.model.state_dict(), lambda *args: torch.save(*args, _use_new_zipfile_serialization=False)
    ),
    "save the optimizer's state_dict": lambda world, _: through_file(world.optimizer.state_dict()),
    "save the optimizer": lambda world, _: through_file(world.optimizer),
    "pickle": lambda world, _: pickle.loads(pickle.dumps(world.model)).state_dict(),
    "copy the model": lambda world, _: copy.deepcopy(world.model).state_dict(),
    "copy a state_dict": lambda world, _: copy.deepcopy(world.model.state_dict()),
    "copy the optimizer": lambda world, _: copy.deepcopy(world.optimizer),
    "keep the variables": lambda world, _: through_file(world.model.state_dict(keep_vars=True)),
    "safetensors": through_safetensors,
    "a distributed checkpoint": through_checkpoint,
    "load into another model": into_another_model,
    "a moving average": moving_average,
    "AveragedModel": averaged_model,
    "one vector": lambda world, _: parameters_to_vector(world.model.parameters()),
    "the gradients' norm": lambda world, _: nn.utils.get_total_norm([each.grad for each in world.model.parameters()]),
    "the buffers": lambda world, _: [each.tolist() for each in world.model.buffers()],
    "a moment": lambda world, _: [world.optimizer.state[each]["exp_avg"] for each in world.model.parameters()],
    "the counts": lambda world, _: [int(each["step"]) for each in world.optimizer.state.values()],
    "a plain call": lambda world, _: torch.no_grad()(world.model[2:])(torch.ones(2, 8)),
    "clone": of_each(lambda each: each.detach().cpu().clone()),
    "numpy": of_each(lambda each: torch.tensor(np.array(each.detach().cpu().numpy()))),
    "a norm": of_each(lambda each: each.data.norm().item()),
    "a row": of_each(lambda each: each[-1]),
    "a transpose": of_each(lambda each: each.t().contiguous()),
    "rows": of_each(lambda each: list(each.detach())),
    "another dtype": of_each(lambda each: each.double()),
    "a gradient": of_each(lambda each: each.grad.abs().max()),
    "a histogram": of_each(lambda each: each.detach().cpu().histc(2)),
    "text": of_each(lambda each: f"{each.sum():.2f} {'meta' in repr(each)} {each.is_meta}"),
}


@pytest.mark.parametrize("size", [2, 3], ids=["pipeline", "sharded"])
def test_rank_0_alone_reads_the_true_state_in_every_way(size, tmp_path):
    launch(size, _read_in_every_way, tmp_path)


def _read_in_every_way(folder):
    size = dist.get_world_size()
    placement = {"*": R1, "0": R0} if size == 2 else {"*": RANKS[:3]}
    eager, placed = twins(normed, placement=placement, microbatches=size)
    train_both(eager, placed, BATCHES[:2])
    assert len(held(placed.model)) < len(placed.model.state_dict())
    whole = get_optimizer_state_dict(placed.model, placed.optimizer, options=WHOLE)
    if dist.get_rank():  # The others run ahead, spoil what they hold, drop it, and reach the end of the script.
        with torch.no_grad():
            for name in held(placed.model):
                placed.model.state_dict()[name].data.zero_()
        placed.optimizer.zero_grad(set_to_none=False)
        placed.optimizer.state.clear()
    dist.barrier()
    if dist.get_rank() == 0:
        if "cuda" in R0:
            torch.cuda.reset_peak_memory_stats(0)
            before = torch.cuda.memory_allocated(0)
            torch.save([placed.model.state_dict(), placed.optimizer.state_dict()], io.BytesIO())
            assert torch.cuda.max_memory_allocated(0) == before, "a save takes no room"
        assert_same(on_host(whole), on_host(get_optimizer_state_dict(eager.model, eager.optimizer, options=WHOLE)))
        for name, read in READS.items():
            seen = [on_host(read(world, folder / f"{name} {world is eager}")) for world in (placed, eager)]
            assert_same(*seen, name)


@torch.no_grad()
def in_place(world):
    for parameter in world.model.parameters():
        parameter.mul_(0.5)


def through_views(world):
    world.model[4].weight.data[1:, 2] += 1
    world.model[0].weight.detach().t()[0].clamp_(-0.1, 0.1)
    world.model[1].running_mean += 2


def from_a_vector(world):
    for layer in (world.model[0], world.model[4]):
        vector_to_parameters(parameters_to_vector(layer.parameters()).detach().flip(0), layer.parameters())


def from_a_checkpoint(world):
    torch.manual_seed(1)
    (other := normed()).step(*BATCHES[2])
    world.model.load_state_dict(other.model.state_dict())
    world.optimizer.load_state_dict(other.optimizer.state_dict())


def to_moments(world):
    for state in world.optimizer.state.values():
        state["exp_avg"].neg_()
        state["exp_avg_sq"] = state["exp_avg_sq"] + 1


def by_a_kernel_that_does_not_say_so(world):
    with torch.no_grad():
        world.model[1](torch.arange(16.0).view(2, 8))


WRITES = [
    in_place,
    through_views,
    from_a_vector,
    from_a_checkpoint,
    to_moments,
    by_a_kernel_that_does_not_say_so,
    lambda world: nn.init.constant_(world.model[2].bias, 0.3),
    lambda world: world.optimizer.state.clear(),
]


@pytest.mark.slow
@on_ranks(3)
def test_a_write_takes_effect_whether_one_rank_makes_it_or_all():
    eager, placed = twins(normed, placement={"*": R1, "0": R0, "4": RANKS[2]})
    train_both(eager, placed, BATCHES[:1])
    for write in WRITES:
        for writers in ([0], [0, 1, 2]):
            write(eager)
            if dist.get_rank() in writers:
                write(placed)
                assert_whole_state_same(placed, eager)
            train_both(eager, placed, BATCHES[1:2])


@on_ranks(2)
def test_the_rest_of_a_loop_may_stay_outside_the_step():
    def build():
        world = small()
        world.step = lambda x, y: harness.regression(world.model, x, y).backward()
        return world

    eager, placed = twins(build, placement=HALVES)
    loss_of = torch.no_grad()(lambda model, x, y: harness.regression(model, x, y))
    losses = {id(eager): loss_of, id(placed): compiled(loss_of)}
    for batch in BATCHES:
        seen = []
        for world in (eager, placed):
            world.step(*batch)
            world.model[4].bias.grad = torch.ones_like(world.model[4].bias)
            norm = nn.utils.clip_grad_norm_(world.model.parameters(), 0.1)
            world.optimizer.step()
            world.optimizer.zero_grad()
            kept = [each.data for each in world.model.parameters()]
            for each in world.model.parameters():  # As an average of the weights is swapped in for evaluation.
                each.data = each.data * 2
            seen.append(on_host([norm, losses[id(world)](world.model, *batch)]))
            for each, old in zip(world.model.parameters(), kept, strict=True):
                each.data = old
        assert_same(*seen)
        assert_whole_state_same(placed, eager)


@pytest.mark.slow
@on_ranks(2)
def test_what_cannot_take_effect_raises_and_leaves_the_step_usable():
    eager, placed = twins(small, placement=HALVES)
    train_both(eager, placed, BATCHES[:1])
    absent = placed.model[0 if dist.get_rank() else 4].weight
    stale_grad = absent.grad
    for attempt, words in [
        (lambda: placed.model(X).sum().backward(), "has reached a weight that lives on another rank"),
        (lambda: absent.data.t_(), "would change the shape"),
        (lambda: torch.from_dlpack(absent.data), "could write"),
    ]:
        with pytest.raises(fxplace.FxplaceError, match=words):
            attempt()
    if absent.is_cpu:
        with pytest.raises(ValueError, match="read-only"):
            absent.detach().numpy()[0] = 0
    placed.model[4].bias.data.fill_(dist.get_rank())
    with pytest.raises(fxplace.PeerError, match=r"different values to `4\.bias`, which lives on rank 1"):
        placed.step(*BATCHES[1])
    for world in (eager, placed):
        world.model[4].bias.data.fill_(2)
    with pytest.raises(fxplace.PeerError, match="disagree on the batch"):
        placed.step(X + dist.get_rank(), BATCHES[0][1])
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        placed.step(X[:, :5], BATCHES[0][1])
    train_both(eager, placed)
    with pytest.raises(fxplace.FxplaceError, match="a gradient from before the last call"):
        stale_grad.norm()

    update = optimizers.make_call
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(optimizers, "make_call", lambda *args: (os.kill(os.getpid(), signal.SIGINT), update(*args)))
        placed.step(*BATCHES[0])
    eager.step(*BATCHES[0])
    train_both(eager, placed)


@pytest.mark.slow
@on_ranks(2)
def test_a_commit_is_on_all_ranks_or_none_and_mixed_state_is_never_saved(tmp_path):
    def logging(world, fails):
        seen = []

        def log():
            seen.append(on_host(world.model.state_dict()))
            if fails and len(seen) == 2 and dist.get_rank() == 0:
                raise OSError("No space left on device")

        def step(x, y):
            world.optimizer.zero_grad()
            harness.regression(world.model, x, y).backward()
            fxplace.effect(log)
            world.optimizer.step()

        return step, seen

    eager, placed = twins(lambda: small(adam))
    (plain, expected), (step, seen) = logging(eager, fails=False), logging(placed, fails=True)
    plain(*BATCHES[0])
    (step := compiled(step, placement=HALVES))(*BATCHES[0])
    assert_same(seen[0], expected[0])
    with pytest.raises((OSError, fxplace.PeerError), match="No space left"):
        step(*BATCHES[1])
    assert_same(*(on_host(through_file([each.model.state_dict(), each.optimizer])) for each in (placed, eager)))

    eager, placed = twins(lambda: small(adam), placement=HALVES)
    train_both(eager, placed, BATCHES[:1])
    (path := tmp_path / str(dist.get_rank())).write_text("the last checkpoint")
    if dist.get_rank() == 1:
        del placed.optimizer.state[placed.model[4].bias]["exp_avg"]
    with pytest.raises((KeyError, fxplace.PeerError), match="exp_avg"):
        placed.step(*BATCHES[1])
    for attempt in (
        placed.model.state_dict,
        placed.optimizer.state_dict,
        lambda: torch.save(placed.model, path),
        lambda: compiled(torch.no_grad()(lambda x: placed.model(x)))(X),
    ):
        with pytest.raises(fxplace.PeerError, match="may hold the state of different steps"):
            attempt()
    assert path.read_text() == "the last checkpoint"


@pytest.mark.slow
def test_a_save_that_needs_a_dead_rank_leaves_the_old_file(tmp_path):
    (path := tmp_path / "last.pt").write_text("the last checkpoint")
    launch(2, _save_after_a_death, path, lost=(1,))
    assert path.read_text() == "the last checkpoint"


def _save_after_a_death(path):
    world = small()
    compiled(world.step, placement=HALVES)(*BATCHES[0])
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        dist.barrier()
    time.sleep(0.1)  # A process closes its sockets one by one.
    with pytest.raises(fxplace.PeerError, match=r"`2\.weight` lives on rank 1, which has ended"):
        torch.save(world.model.state_dict(), path)
