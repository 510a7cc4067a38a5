"""The one device that a step is traced on, and the fused ops that the trace may use there."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from fxplace.config.devices import device_of, is_present

_TRACEABLE_TYPES = ("cuda", "xpu", "mps")
_HOST = torch.device("cpu")


class TraceTarget(NamedTuple):
    device: torch.device
    attention: tuple[SDPBackend, ...] | None = None
    """None leaves the choice of kernel to torch."""

    @property
    def is_portable(self) -> bool:
        """Whether it avoids the fused ops that only one type of device has."""
        return self.attention == (SDPBackend.MATH,)


def native_device(own_devices: Sequence[str]) -> torch.device:
    """The first accelerator whose fake tensors torch supports, to get its fused ops. Else the host."""
    native = (name for name in own_devices if device_of(name).type in _TRACEABLE_TYPES and is_present(name))
    return next((device_of(name).torch for name in native), _HOST)


def kind_of(device: torch.device) -> tuple[str, str]:
    """The type and generation, which decide the kernels that torch picks."""
    return device.type, str(torch.cuda.get_device_capability(device)) if device.type == "cuda" else ""


def trace_targets(device: torch.device, kinds: Sequence[tuple[str, str]]) -> list[TraceTarget]:
    """The targets to try in turn, until every op has a kernel where it is placed.

    `kinds` has the `kind_of` each process's native device. All processes must trace the same ops.
    """
    anywhere = TraceTarget(_HOST, (SDPBackend.MATH,))
    if len({kind for kind, _ in kinds}) > 1:
        return [anywhere]
    common = (SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH) if len(set(kinds)) > 1 else None
    return list(dict.fromkeys([TraceTarget(device, common), TraceTarget(device, (SDPBackend.MATH,)), anywhere]))
