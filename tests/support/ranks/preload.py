"""Imported once by the server from which every rank is forked, so that no rank pays for imports."""

import importlib

import torch
import torch.distributed.checkpoint.format_utils
import torch.distributed.checkpoint.state_dict

import fxplace.step

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
# torch imports much of its tracer on first use. There is no backward, since autograd's threads forbid a fork.
if not torch.backends.cuda.is_built():  # A trace would start CUDA, which does not survive a fork either.
    harness = importlib.import_module("tests.support.harness")
    _model = harness.mlp(2, 2, 2)
    _step = torch.no_grad()(lambda x, y: harness.regression(_model, x, y))
    torch.optim.SGD(_model.parameters())
    fxplace.compile(_step, devices=["cpu"], cost_model=harness.COSTS).plan(torch.ones(2, 2), torch.ones(2, 2))
