"""Small plans for the tests of the reports. They are planned for preset GPUs, and never run."""

import warnings

import torch
from torch import nn

from tests.support.harness import compiled, mlp, random_batches, regression, training

GPUS = [f"cuda:{index}" for index in range(4)]
PIPELINE = {"0-1": "cuda:0", "2-4": "cuda:1"}
HOSTILE_NAMES = [
    '<img src=x onerror="alert(1)"><script>',
    'a"]; b -> c [label="\\N&amp;\\',
    "line\nraise SystemExit\r\x1b[31m[bold]\x00",
    '""" \' $x$ \u00e9\u5c42\x7f',
]


def plan_of(model, *shapes, loss=regression, clip=None, optimizer=None, **settings):
    step = compiled(training(model, loss, optimizer, clip).step, **{"devices": GPUS[:2], **settings})
    (batch,) = random_batches(*(shapes or [(8, 16), (8, 4)]), count=1)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s)fxplace: .* whole batch")
        return step.plan(*batch)


def pipeline_plan(**settings):
    return plan_of(mlp(16, 32, 32, 4), **{"placement": PIPELINE, "microbatches": 4, **settings})


def joined_plan():
    model = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 4))
    return plan_of(model, clip=1.0, placement={"0-1": "cuda:0", "2": "cuda:1"}, microbatches=2)


def deep_plan():
    """Too many ops to draw one by one, and more spans than the timeline has pixels."""
    placement = {f"{32 * stage}-{32 * stage + 31}": device for stage, device in enumerate(GPUS)}
    return plan_of(mlp(*[16] * 64, 4), (256, 16), (256, 4), devices=GPUS, placement=placement, microbatches=256)


def hostile_plan():
    """Markup, quotes and control codes in the modules' names and in the source file's."""
    layers = [nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16), nn.Linear(16, 4)]
    model = nn.Sequential()
    for name, layer in zip(HOSTILE_NAMES, layers, strict=True):
        model.add_module(name, layer)
    scope = {"torch": torch}
    source = "def loss(model, x, y): return torch.nn.functional.mse_loss(model(x), y)"
    exec(compile(source, '/data/<b>"odd"\npath.py', "exec"), scope)
    placement = dict(zip(HOSTILE_NAMES, GPUS, strict=True))
    return plan_of(model, loss=scope["loss"], devices=GPUS, placement=placement, microbatches=2)
