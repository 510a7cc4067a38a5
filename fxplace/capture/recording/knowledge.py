"""What the calls of one step learn, and share."""

from typing import Any

import torch

from fxplace.capture.calls.forms import Form
from fxplace.capture.calls.inference import Inference
from fxplace.capture.calls.outcomes import Outcome
from fxplace.capture.recording import sites
from fxplace.capture.recording.tape import Path
from fxplace.config.devices import Devices


class Knowledge:
    def __init__(self, device: torch.device, devices: Devices) -> None:
        self.device, self.devices = device, devices
        self.root = Path(None, sites.Site(), "")
        self.new_paths = self.calls = 0
        self.names = sites.KnownModules()
        self.outcomes: dict[tuple[Any, ...], Outcome] = {}
        self.inference = Inference(device)
        self._forms: dict[tuple[Any, ...], Form] = {}

    def form(self, *parts: Any) -> Form:
        if (form := self._forms.get(parts)) is None:
            form = self._forms[parts] = Form(*parts)
        return form
