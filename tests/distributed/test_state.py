"""Where state lives across ranks, and how it is saved and loaded."""

import copy
import ctypes
import gc
import io
import weakref

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

import fxplace
from tests.support import harness
from tests.support.harness import assert_same, on_host
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import (
    BATCHES,
    HALVES,
    HOSTS,
    R0,
    R1,
    R2,
    adam,
    assert_whole_state_same,
    compiled,
    held,
    small,
    train_both,
    twins,
)

M_MMAP_THRESHOLD = -3
OWN_HALF = [{"0.weight", "0.bias"}, {"2.weight", "2.bias", "4.weight", "4.bias"}]


def trained(batches):
    torch.manual_seed(0)
    world = small(adam)
    for batch in batches:
        world.step(*batch)
    return world


@on_ranks(2)
def test_the_initial_state_of_rank_0_wins():
    def build(seed):
        torch.manual_seed(seed)
        model, offset = harness.mlp(6, 10, 12, 3), torch.randn(3)
        model[4].register_buffer("gain", torch.randn(3))
        world = harness.training(model, lambda model, x, y: harness.regression(model, x, y * model[4].gain + offset))
        world.step(*BATCHES[0])  # For momentum and gradients.
        return world

    eager, placed = build(0), build(dist.get_rank())
    placed.step = compiled(placed.step, placement=HALVES)
    train_both(eager, placed)
    placed.step.gather()
    assert_whole_state_same(placed, eager)


@on_ranks(2)
def test_optimizer_state_follows_weights_that_an_evaluation_placed():
    eager = trained(BATCHES)
    placed = trained(BATCHES if dist.get_rank() == 0 else [])
    placed.optimizer.zero_grad()
    compiled(torch.no_grad()(lambda x: placed.model(x)), placement=HALVES)(BATCHES[0][0])
    placed.step = compiled(placed.step, placement=HALVES)
    train_both(eager, placed)


@on_ranks(2)
def test_a_rank_has_storage_only_for_its_own_state():
    placed = small(adam)
    storages = {name: weakref.ref(each.untyped_storage()) for name, each in placed.model.named_parameters()}
    step = compiled(placed.step, placement=HALVES)
    for batch in BATCHES:
        step(*batch)
    gc.collect()
    own = OWN_HALF[dist.get_rank()]
    assert held(placed.model) == own
    assert {name for name, storage in storages.items() if storage() is not None} <= own
    assert {name for name, each in placed.model.named_parameters() if type(each.grad) is torch.Tensor} == own
    moments = {name: placed.optimizer.state[each]["exp_avg"] for name, each in placed.model.named_parameters()}
    assert {name for name, each in moments.items() if type(each) is torch.Tensor} == own


@on_ranks(2)
def test_gather_and_train_on():
    eager, placed = twins(lambda: small(adam), placement=HALVES)
    for rank in (None, 0, 1):
        train_both(eager, placed, BATCHES[:2])
        assert held(placed.model) == OWN_HALF[dist.get_rank()]
        placed.step.gather(rank=rank)
        assert len(held(placed.model)) == (6 if rank in (None, dist.get_rank()) else 0)
        assert_whole_state_same(placed, eager)
    with pytest.raises(fxplace.PlacementError, match="the ranks are 0 to 1"):
        placed.step.gather(rank=2)
    train_both(eager, placed)
    with pytest.raises(fxplace.PeerError, match="with the same `rank`"):
        placed.step.gather(rank=dist.get_rank())


@on_ranks(2)
def test_a_state_dict_stays_a_live_view_as_in_eager():
    eager, placed = twins(lambda: small(adam), placement=HALVES)
    train_both(eager, placed, BATCHES[:1])
    views = [[world.model.state_dict(), world.optimizer.state_dict()["state"]] for world in (placed, eager)]
    train_both(eager, placed, BATCHES[1:])
    assert_same(*map(on_host, views))
    for _, states in views:
        states[5]["exp_avg"].fill_(1)
    train_both(eager, placed)
    placed.step.gather()
    with pytest.raises(fxplace.FxplaceError, match="that data has since come to this one"):
        torch.save(views[0], io.BytesIO())


def wide():
    return harness.mlp(6, *[1024] * 9, 3)


def anonymous_bytes():
    with open("/proc/self/status") as lines:
        return next(int(line.split()[1]) * 1024 for line in lines if line.startswith("RssAnon"))


def test_starting_from_meta_with_a_file_that_only_rank_0_reads(tmp_path):
    model = wide()
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    whole = sum(each.nbytes for each in model.parameters())
    with torch.no_grad():
        expected = model(BATCHES[0][0])
    for result, peak in launch(4, _evaluate_from_meta, tmp_path / "weights.pt"):
        torch.testing.assert_close(result, expected)
        assert peak < 0.75 * whole


def _evaluate_from_meta(path):
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)  # Or what is freed may stay resident, and count.
    with torch.device("meta"):
        model = wide()
    if dist.get_rank() == 0:
        model.load_state_dict(torch.load(path, mmap=True), assign=True)
    placement = {f"{1 + 4 * rank}-{4 + 4 * rank}": HOSTS[rank] for rank in range(4)}
    step = compiled(torch.no_grad()(lambda x: model(x)), devices=HOSTS, placement=placement, microbatches=1)
    step.plan(BATCHES[0][0])
    levels, replace = [anonymous_bytes()], fxplace.runtime.state.replace
    fxplace.runtime.state.replace = lambda *args: (levels.append(anonymous_bytes()), replace(*args))
    result = step(BATCHES[0][0])
    assert len(levels) > 10
    return result, max(levels) - levels[0]


@on_ranks(2)
def test_training_from_meta():
    eager = small()
    with torch.device("meta"):
        model, empty = harness.mlp(6, 10, 12, 3), small()
    if dist.get_rank() == 0:
        model.load_state_dict(copy.deepcopy(eager.model.state_dict()), assign=True)
    placed = harness.training(model, harness.regression)
    placed.step = compiled(placed.step, placement=HALVES)
    train_both(eager, placed)
    with pytest.raises(fxplace.FxplaceError, match=r"0\.weight is on `meta`"):
        compiled(empty.step, placement=HALVES)(*BATCHES[0])


def checkpoint_of(world, style):
    if style == "plain":
        return {"model": world.model.state_dict(), "optimizer": world.optimizer.state_dict()}
    return dict(zip(("model", "optimizer"), get_state_dict(world.model, world.optimizer), strict=True))


def restore(world, folder, style):
    saved = checkpoint_of(world, style)
    dcp.load(saved, checkpoint_id=folder)
    if style == "plain":
        world.model.load_state_dict(saved["model"])
        world.optimizer.load_state_dict(saved["optimizer"])
    else:
        set_state_dict(
            world.model, world.optimizer, model_state_dict=saved["model"], optim_state_dict=saved["optimizer"]
        )


@pytest.mark.slow
@pytest.mark.cuda_too
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_save_on_two_ranks_and_resume_on_three_or_in_plain_pytorch(tmp_path):
    styles = ("plain", "named")
    launch(2, _save, tmp_path, styles)
    launch(3, _resume, tmp_path, styles)
    for style in styles:
        # The loader fills only the optimizer state that exists, and plain state_dicts do not create it.
        world = trained(BATCHES[:1] if style == "plain" else [])
        restore(world, tmp_path / style, style)
        for batch in BATCHES:
            world.step(*batch)
        assert_whole_state_same(world, trained(BATCHES * 2))


def _save(folder, styles):
    eager, placed = twins(lambda: small(adam), placement=HALVES)
    train_both(eager, placed)
    for style in styles:
        dcp.save(checkpoint_of(placed, style), checkpoint_id=folder / style)


def _resume(folder, styles):
    for style, is_placed in [*((style, True) for style in styles), ("named", False)]:
        eager, placed = trained(BATCHES), small(adam)
        placed.step = compiled(placed.step, placement={"0": R2, "2": R0, "4": R1})
        if is_placed:
            placed.step(*BATCHES[0])
        restore(placed, folder / style, style)
        assert len(held(placed.model)) == (2 if is_placed else 6)
        train_both(eager, placed)
        placed.step.gather()
        assert_whole_state_same(placed, eager)
    dist.barrier()


@on_ranks(2)
def test_a_buffer_that_the_step_rebinds():
    class Tracking(nn.Linear):
        def forward(self, x):
            self.level = 0.5 * self.level + x.detach().mean(0)
            return super().forward(x)

    def build():
        model = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), Tracking(5, 3))
        model[2].register_buffer("level", torch.zeros(5))
        return harness.training(model, harness.regression)

    eager, placed = twins(build, placement=HALVES)
    train_both(eager, placed)
    assert ("2.level" in held(placed.model)) == (dist.get_rank() == 1)
    placed.step.gather()
    assert_same(on_host(placed.model), on_host(eager.model))
