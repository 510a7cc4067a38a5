"""The time to dispatch a step of tiny ops, in which the kernels take next to none, as a share of eager's."""

import functools

import torch
import torch.nn.functional as F
from rounds import as_text, interleave, speedup
from torch import nn
from workloads import Workload

import fxplace


def tiny():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(32)))
    return Workload(model, F.mse_loss, *torch.randn(2, 4, 8))


def whole_step(workload):
    return workload.step()


def without_optimizer(workload):
    model = workload.model

    def step(x, y):
        model.zero_grad()
        loss = F.mse_loss(model(x), y)
        loss.backward()
        return loss

    return step


def main():
    for make_step in (whole_step, without_optimizer):
        works = {}
        for backend in ("eager", "aten", "inductor"):
            step = make_step(workload := tiny())
            step = step if backend == "eager" else fxplace.compile(step, devices=["cpu:0", "cpu:1"], backend=backend)
            works[backend] = functools.partial(step, workload.x, workload.y)
        times = interleave(works, rounds=15)
        print(f"{make_step.__name__.replace('_', ' ')}: eager takes {1000 * min(times['eager']):.1f} ms")
        for backend in ("aten", "inductor"):
            print(f"  {backend:10}{as_text(speedup(times['eager'], over=times[backend]))} of eager's time")


if __name__ == "__main__":
    main()
