"""`fxplace.CostModel`."""

from collections.abc import Sequence
from typing import Self

import torch

from fxplace.calibration.machine import measure_machine
from fxplace.config.devices import DeviceLike, device_of, require_present, resolve_devices
from fxplace.errors import FxplaceError, PlacementError, suggestion
from fxplace.planning.costs import Costs
from fxplace.planning.presets import GPUS_A_SERVER, PRESETS
from fxplace.report.progress import showing_progress


class CostModel(Costs):
    """How fast devices compute and links copy, and how much each device holds."""

    @classmethod
    def measure(cls, devices: Sequence[DeviceLike] | DeviceLike = "auto") -> Self:
        """Time ops and links on this machine's `devices`. Results are cached by hardware and torch version."""
        names = resolve_devices(devices)
        if device_of(names[0]).rank is not None:
            raise PlacementError(
                "`measure` takes this process's devices. A step measures the links between ranks itself."
            )
        require_present(names)
        with showing_progress("measuring devices") as progress:
            found = measure_machine(names, progress)
        return cls(found.name, found.devices, found.links, has_bfloat16=found.has_bfloat16)

    @classmethod
    def preset(cls, name: str) -> Self:
        """A model of servers with eight GPUs of one kind, such as "h100-nvlink" or "a100-pcie".

        Like `measure`, it goes by whether matmuls may use TF32 now.
        """
        key = str(name).strip().lower()
        if key not in PRESETS:
            raise FxplaceError(
                f'there is no preset "{name}".{suggestion(key, PRESETS)} Choose from {", ".join(PRESETS)}.'
            )
        chosen, uses_tf32 = PRESETS[key], torch.backends.cuda.matmul.fp32_precision == "tf32"
        return cls(key, chosen.devices(uses_tf32), chosen.links(), GPUS_A_SERVER, chosen.is_ampere_or_later)
