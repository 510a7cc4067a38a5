"""The four devices that the tests place work on: simulated ones, unless FXPLACE_TEST_DEVICES lists others."""

import os

import torch


def _real_devices(setting):
    """The setting "auto" means every GPU. Host workers make up the number."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    listed = gpus if setting == "auto" else setting.split(",")
    return [*listed, *(name for index in range(4) if (name := f"cpu:{index}") not in listed)][:4]


REAL_DEVICES = _real_devices(setting) if (setting := os.environ.get("FXPLACE_TEST_DEVICES")) else None
DEVICES = REAL_DEVICES or [f"sim:{index}" for index in range(4)]
HAS_GRAPHS = bool(os.environ.get("FXPLACE_TEST_GRAPHS"))
"""Whether the harness compiles with `cuda_graphs=True`."""
