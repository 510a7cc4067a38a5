"""Optimizers whose state is not the size of their parameters: 8-bit moments, and master weights in fp32."""

import pytest
import torch

from fxplace.core.wrappers import stored_bytes
from tests.support import strict
from tests.support.harness import A, B, against_eager, assert_same, compiled, mlp, on_host, random_batches, training


class WithMasters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for parameter in (each for group in self.param_groups for each in group["params"] if each.grad is not None):
            state = self.state[parameter]
            if not state:
                state.update({name: parameter.float() * (name == "master") for name in ("master", "slow", "quick")})
            state["slow"].lerp_(parameter.grad.float(), 0.1)
            state["quick"].lerp_(parameter.grad.float(), 0.5)
            parameter.copy_(state["master"].sub_(state["slow"] + state["quick"], alpha=self.defaults["lr"]))


def squares(model, x):
    return model(x).float().square().mean()


@pytest.mark.simulated
def test_master_weights_follow_their_parameters_and_count_from_the_first_call():
    def build():
        return training(mlp(*[64] * 17).bfloat16(), squares, WithMasters)

    batches = random_batches((4, 64), dtype=torch.bfloat16)
    world = against_eager(build, batches, placement={"*": B, "0-15": A}, microbatches=1)
    assert all(state["master"].device == parameter.device for parameter, state in world.optimizer.state.items())
    assert 0.9 < world.step.plans[0].peak_memory[B] / strict.peak(B) < 1.2


def test_bitsandbytes_8_bit_adam_equals_eager_and_counts_at_its_size():
    from bitsandbytes.optim import AdamW8bit

    worlds = []
    for _ in range(2):
        torch.manual_seed(0)
        worlds.append(training(mlp(128, 128, 128), squares, AdamW8bit))
    placed = compiled(
        worlds[0].step, devices=["cpu:0", "cpu:1"], placement={"*": "cpu:1", "0": "cpu:0"}, microbatches=1
    )
    for batch in random_batches((4, 128), count=2):
        assert_same(on_host(placed(*batch)), on_host(worlds[1].step(*batch)), rtol=1e-4, atol=1e-6)
    weight = worlds[0].model[0].weight
    state = sum(stored_bytes(each) for each in worlds[0].optimizer.state[weight].values() if torch.is_tensor(each))
    resident = placed.plans[0]._compiled_plan.simulation.setting.resident["cpu:0"]
    assert resident == pytest.approx(2 * weight.nbytes + state, rel=0.05)
