"""The two devices that the examples use: GPUs where there are some, else two workers on the host."""

import torch

DEVICES = {0: ["cpu:0", "cpu:1"], 1: ["cuda:0", "cpu"]}.get(torch.cuda.device_count(), ["cuda:0", "cuda:1"])
FIRST, SECOND = DEVICES
