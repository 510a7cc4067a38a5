"""Each framework with its adapter, against the stock script in one process on the joined batch."""

import functools

import pytest
import torch

import fxplace
from tests.support import harness, trainers
from tests.support.harness import COSTS, A, B, assert_same
from tests.support.ranks.launch import launch, on_ranks
from tests.support.ranks.parity import BATCHES, R0, R1, RANKS, compiled, small

pytestmark = pytest.mark.filterwarnings("ignore")
SCRIPTS = {
    "accelerate": (trainers.with_accelerate, "0-1"),
    "overflow": (functools.partial(trainers.with_accelerate, scales=True), "0-1"),
    "wrapper": (trainers.with_accelerates_optimizer_in_the_step, "0-1"),
    "lightning": (trainers.with_lightning, "backbone"),
    "pairs": (trainers.with_trainer, "0"),
    **{
        kind.lower(): (functools.partial(trainers.with_trainer, kind=kind), "base_model.model.model.layers")
        for kind in ("SFT", "DPO", "GRPO")
    },
}
"""Each with the first stage of its pipeline."""
TOLERANCE = {"rtol": 1e-4, "atol": 1e-5}


@pytest.fixture(autouse=True)
def without_cache(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "empty_cache", lambda: None)  # The simulated devices have none.


@pytest.mark.slow
@pytest.mark.cuda_too
def test_the_frameworks_train_on_two_ranks_and_resume_on_three(tmp_path):
    stock = against_stock(2, _train, tmp_path, ["accelerate", "overflow", "wrapper", "lightning", "pairs"])
    assert [each["3"] for each in list(stock["overflow"]["2"].values())[1:]].count(True) == 1, "one update is skipped"
    against_stock(3, _resume, tmp_path, ["accelerate", "lightning", "pairs"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", pytest.param("dpo", marks=pytest.mark.long)])
def test_trl_with_lora_on_two_ranks(name, tmp_path):
    against_stock(2, _train, tmp_path, [name])


def against_stock(size, on_rank, folder, names):
    stock = {}
    for name in names:
        checkpoint = folder / f"stock {name}" if on_rank is _resume else None
        stock[name] = SCRIPTS[name][0](None, folder / f"stock {name}{' resumed' * bool(checkpoint)}", checkpoint)
    for outcomes in launch(size, on_rank, folder, names, deadline=400):
        assert_same(outcomes, stock, **TOLERANCE)
    return stock


def _train(folder, names):
    trainers.as_under_torchrun()
    outcomes = {}
    for name in names:
        script, first = SCRIPTS[name]
        placement = {"*": R1, first: R0}
        outcomes[name] = script({"placement": placement, "cost_model": COSTS}, folder / name)
    return outcomes


def _resume(folder, names):
    trainers.as_under_torchrun()
    settings = {"placement": {"*": RANKS[:3]}, "cost_model": COSTS}
    return {name: SCRIPTS[name][0](settings, folder / f"resumed {name}", folder / name) for name in names}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["accelerate", "lightning", "pairs", "dpo", "grpo"])
def test_in_one_process(name, tmp_path):
    script, first = SCRIPTS[name]
    settings = {"devices": [A, B], "placement": {"*": B, first: A}, "cost_model": COSTS, "microbatches": 2}
    assert_same(script(settings, tmp_path / "placed"), script(None, tmp_path / "stock"), **TOLERANCE)


@pytest.mark.slow
@on_ranks(2)
def test_what_would_train_a_model_on_each_rank_is_refused():
    from fxplace.trainers.placed_training import PlacedTraining

    world, training, (x, y) = small(), PlacedTraining(), BATCHES[0]

    def compute_loss(x, y):
        return harness.regression(world.model, x, y)

    with pytest.raises(fxplace.CaptureError, match=r"needs one of the adapters in `fxplace\.trainers`"):
        compiled(compute_loss)(x, y)
    with pytest.raises(fxplace.PlacementError, match="`devices` names none"):
        training.compile(compute_loss, torch.device("cpu"), {"devices": ["cpu"]})
    compute_loss(x, y).backward()
    with pytest.raises(fxplace.PlacementError, match="outside the compiled loss"):
        training.require_placed(world.model.parameters())
    loss = training.compile(compute_loss, torch.device("cpu"), {"cost_model": COSTS})(x, y)
    with pytest.raises(fxplace.PeerError, match="scale, clip or update differently"):
        (loss * (1 + torch.distributed.get_rank())).backward()


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("kind", ["SFT", "DPO", "GRPO"])
def test_trl_in_bf16(kind, tmp_path):
    def weights(settings, folder):
        return trainers.with_trainer(settings, tmp_path / folder, kind=kind, bf16=True)["0"]

    placed, stock = weights({"devices": ["cpu:0", "cpu:1"], "microbatches": 2}, "placed"), weights(None, "stock")
    for name in (name for name in stock if "lora_B" in name):  # These start at zero, so they hold only the updates.
        assert (placed[name] - stock[name]).abs().max() < 0.02 * stock[name].abs().max()
