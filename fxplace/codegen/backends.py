"""The seam between a task and its device: which kernels it is tuned to, and what calls them."""

import torch

from fxplace.codegen import inductor, torchscript
from fxplace.codegen.foreach import batch_small_ops
from fxplace.codegen.host.tuning import tune_for_host
from fxplace.codegen.lower import Fuser, TaskFunction, lower
from fxplace.codegen.specialize import Specialization


def aten_fuser(device: torch.device) -> Fuser | None:
    """What runs ATen's own kernels without the GIL, if anything does."""
    is_served = device.type in ("cpu", "cuda") and torchscript.is_available()
    return torchscript.TorchScriptFuser(is_host=device.type == "cpu") if is_served else None


class Backend:
    """Serves all the plans of a step, so that they share their kernels."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._fusers: dict[tuple[str, int], Fuser | None] = {}

    def compile(self, specialized: Specialization, joined: list[int], is_copy: bool) -> TaskFunction:
        variant, device = specialized.variant, specialized.variant.device
        if is_copy:
            return lower(specialized, joined, None)
        for loop, bodies in specialized.loops:
            loop.bodies = {ends: self.compile(body, [0], is_copy=False) for ends, body in bodies.items()}
        has_compiler = self._name == "inductor" and device.type in inductor.DEVICE_TYPES
        if device.type == "cpu":
            tune_for_host(specialized, has_compiler)
        elif device.type == "cuda" and not has_compiler:
            batch_small_ops(specialized)
        if (key := (device.type, variant.threads)) not in self._fusers:
            self._fusers[key] = inductor.InductorFuser(variant.threads) if has_compiler else aten_fuser(device)
        # A fused run holds all its inputs until it ends, which a host's count of bytes does not allow for.
        is_counted = device.type == "cpu" and variant.is_budgeted and not has_compiler
        return lower(specialized, joined, None if is_counted else self._fusers[key])
