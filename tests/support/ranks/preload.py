"""Imported once by the server from which every rank is forked, so that no rank pays for imports."""

import torch
import torch.distributed.checkpoint.format_utils
import torch.distributed.checkpoint.state_dict

import fxplace
from tests.support import harness

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
# torch imports much of its tracer on first use. There is no backward, since autograd's threads forbid a fork.
_model = harness.mlp(2, 2, 2)
_step = torch.no_grad()(lambda x, y: harness.regression(_model, x, y))
torch.optim.SGD(_model.parameters())
fxplace.compile(_step, devices=["cpu"], cost_model=harness.COSTS).plan(torch.ones(2, 2), torch.ones(2, 2))
