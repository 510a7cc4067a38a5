"""Imported once by the server from which every rank is forked, so that no rank pays for imports."""

import torch
import torch.distributed.checkpoint.format_utils
import torch.distributed.checkpoint.state_dict

import fxplace
from tests import harness

torch.set_num_threads(1)  # A pool of threads would not survive the fork.
# torch imports much of its tracer on first use.
_step = harness.training(harness.mlp(2, 2, 2), harness.regression).step
fxplace.compile(_step, devices=["cpu"], cost_model=harness.COSTS).plan(torch.ones(2, 2), torch.ones(2, 2))
