"""Results against eager's, on the GPU and between it and the host."""

import contextlib
import functools
import io
import itertools

import torch
from torch import nn

import fxplace
from fxplace.compare import self_test
from tests.support import zoo
from tests.support.harness import COSTS, assert_same, on_host, training


def host_beside(device):
    return "cpu:1" if device.startswith("cpu") else "cpu"


def whole_self_test(device):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        failures = self_test.main([device, host_beside(device)])
    assert not failures, printed.getvalue()
    return {"output": printed.getvalue().splitlines()}


def model_equals_eager(name, dtype, device):
    model, loss, batch = (zoo.NEVER_JOIN | zoo.OTHERS)[name]()

    def cast_loss(*arguments):
        with torch.autocast(torch.device(device).type, dtype, enabled=dtype is not torch.float32):
            return loss(*arguments)

    step = training(model.train(), cast_loss, clip=1.0).step
    for count, has_tf32 in zip((1, 4), (True, False), strict=True):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = has_tf32
        compiled = fxplace.compile(step, devices=[device], microbatches=count, cost_model=COSTS)
        compiled(*batch)
        fxplace.check(compiled, batch)  # With TF32 off.
    return {}


def offload_keeps_dropout(device):
    """Attention's backward replays its forward's mask from a seed that must stay on the host."""
    outcomes = []
    for offload in (False, True):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
        world = training(layer, lambda model, x, mask: model(x, mask).sin().mean())
        step = fxplace.compile(world.step, devices=[device], offload=offload, microbatches=2, cost_model=COSTS)
        for _ in range(2):
            step(torch.randn(32, 13, 64), nn.Transformer.generate_square_subsequent_mask(13).expand(128, 13, 13))
        outcomes.append(on_host(layer))
    assert_same(*outcomes)
    return {}


_MODELS = itertools.product(("gpt2", "llama", "resnet-batchnorm", "lstm"), (torch.float32, torch.bfloat16))
CASES = {
    "self-test": whole_self_test,
    **{f"{name}, {dtype}": functools.partial(model_equals_eager, name, dtype) for name, dtype in _MODELS},
    "offload with dropout and a mask": offload_keeps_dropout,
}
