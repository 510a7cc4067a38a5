"""What the CUDA tests share."""

import gc

import torch
import torch.nn.functional as F
from torch import nn

import fxplace
from tests.support import zoo
from tests.support.harness import COSTS, on_host, training

GPU = "cuda:0"
OTHER = "cuda:1" if torch.cuda.device_count() > 1 else "cpu"


def compiled(step, devices=(GPU,), **settings):
    return fxplace.compile(step, devices=list(dict.fromkeys(devices)), **{"cost_model": COSTS, **settings})


def trained(world, batches, **settings):
    """The results and the model after these batches. With any `settings`, the step is compiled."""
    step = compiled(world.step, **settings) if settings else world.step
    torch.manual_seed(1)
    return on_host([[step(*batch) for batch in batches], world.model])


def empty_gpus():
    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    for index in range(torch.cuda.device_count()):
        torch.cuda.init()
        torch.cuda.reset_peak_memory_stats(index)


def in_precision(loss, dtype):
    def cast(*arguments):
        with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
            return loss(*arguments)

    return cast


def from_zoo(name, dtype=torch.float32):
    model, loss, batch = (zoo.NEVER_JOIN | zoo.OTHERS)[name]()
    return training(model.train(), in_precision(loss, dtype), clip=1.0), batch


def run_and_check(step, batch):
    """With dropout. Then against eager, for which `check` turns dropout off."""
    step(*batch)
    fxplace.check(step, batch)


class Attention(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.qkv, self.out, self.dropout = nn.Linear(64, 192), nn.Linear(64, 64), dropout

    def forward(self, x, mask=None):
        heads = (each.unflatten(-1, (4, 16)).transpose(1, 2) for each in self.qkv(x).chunk(3, -1))
        mixed = F.scaled_dot_product_attention(*heads, attn_mask=mask, dropout_p=self.dropout)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def mean_square(model, *inputs):
    return model(*inputs).float().square().mean()
