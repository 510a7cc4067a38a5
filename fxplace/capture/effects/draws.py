"""Random ops. They wait on the tape like any other, unless Python has done something to the generator meanwhile."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import map_arguments, tensors_among
from fxplace.capture.calls.outcomes import Outcome
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_MASKING = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout)
_HOST = torch.device("cpu")


class RecordedDraws:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._generators = list(dict.fromkeys(map(torch_compat.default_generator, (_HOST, recorder.device))))
        self._drawn: list[object] = []
        """What each position has been used for."""
        self._next = 0
        self._first: tuple[int, Tensor] | None = None
        """The host generator's seed and state at the first draw."""
        self._set_aside: list[Tensor] | None = None
        """Once Python has seeded the generators: their states, from which the draws before that must come."""
        self._saved: dict[int, tuple[Tensor, int, list[Tensor] | None]] = {}
        self._rewinds: dict[torch.Generator, Tensor] = {}
        self._has_given_seed = False

    def position(self, outcome: Outcome) -> int | None:
        """None if it must draw now."""
        host = self._generators[0]
        self._first = self._first or (host.initial_seed(), host.get_state())
        if self._set_aside is None and host.initial_seed() != self._first[0]:  # Seeded under another name.
            self._set_aside = [self._first[1], *(each.get_state() for each in self._generators[1:])]
        if self._set_aside is not None:
            return None
        kind = outcome.form.function, [each.layout.shape for each in outcome.results]
        if self._drawn[self._next : self._next + 1] != [kind]:
            self._next = len(self._drawn)
            self._drawn.append(kind)
        self._next += 1
        return self._next - 1

    def note_saved(self, state: Tensor) -> None:
        self._saved[id(state)] = state, self._next, self._set_aside

    def note_seeding(self, state: object = None) -> None:
        """Call before a generator is seeded, or given `state`."""
        if id(state) in self._saved:  # As a checkpoint does, to repeat its draws.
            _, self._next, self._set_aside = self._saved[id(state)]
        elif not self._drawn:
            self._rewinds.clear()
        elif self._set_aside is None:
            self._set_aside = [each.get_state() for each in self._generators]

    def seed(self) -> int:
        """For a plan that derives its draws from one number. It is the same whenever in the call it is asked for."""
        self._has_given_seed = True
        return self.peek()

    def peek(self) -> int:
        copy = torch.Generator()
        copy.set_state(self._first[1] if self._first else self._generators[0].get_state())
        return int(torch.randint(2**62, (), generator=copy, device="cpu")) + 1

    def rewind(self, device: torch.device) -> None:
        """For a plan that draws from the generator itself: each that the call starts does so from one state."""
        generator = torch_compat.default_generator(device)
        generator.set_state(self._rewinds.setdefault(generator, generator.get_state()))

    @contextlib.contextmanager
    def as_recorded(self, is_commit: bool = False) -> Iterator[None]:
        """Around a plan's run. The generators are then as they were for the ops on the tape."""
        is_undone = self._set_aside is not None or (bool(self._drawn) and not self._next)
        present = [each.get_state() for each in self._generators] if is_undone else []
        try:
            for generator, state in zip(self._generators, self._set_aside or (), strict=False):
                generator.set_state(state)
            yield
            if is_commit and self._has_given_seed:
                torch.randint(2**62, (), device="cpu")
        finally:
            if self._set_aside is not None:
                self._set_aside[:] = [each.get_state() for each in self._generators]
            for generator, state in zip(self._generators, present, strict=False):
                generator.set_state(state)

    def draw_now(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The numbers that eager would draw, which become an input."""
        recorder, name, tensors = self._recorder, getattr(function, "__name__", ""), tensors_among((args, kwargs))
        is_in_place = name.endswith("_") or bool(kwargs.get("inplace")) or "out" in kwargs
        is_blank = function in _MASKING or name.endswith(("_", "_like"))
        with recorder:
            blank = [(each.shape, each.dtype) for each in tensors[:1]] if is_blank else []
            has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
        if has_gradient and not is_blank and name not in ("normal", "bernoulli", "multinomial", "poisson"):
            recorder.refuse(
                f"`{name}` draws after the step has seeded a generator that it had drawn from", "Seed it first."
            )
        values = {id(each): recorder.values.of(each) for each in tensors[len(blank) :]}
        is_on_host = portable.makes_host_tensor(function, dict(kwargs)) or not recorder.runner.is_alone
        device = kwargs["generator"].device if kwargs.get("generator") else _HOST if is_on_host else recorder.device
        with recorder.paused():
            values = {key: each.to(device, copy=True) for key, each in values.items()}
            values |= {id(tensors[0]): torch.ones(shape, dtype=dtype, device=device) for shape, dtype in blank}
            real = map_arguments(
                lambda each: values[id(each)] if isinstance(each, Tensor) else each, (args, dict(kwargs))
            )
            drawn = portable.call(function, real[0], real[1], device)
            drawn = recorder.own(drawn if recorder.runner.is_alone else recorder.runner.all_gather(drawn.cpu())[0])
        with recorder:
            if function in _MASKING:
                return tensors[0].mul_(drawn) if is_in_place else tensors[0] * drawn
            return kwargs.get("out", tensors[0] if tensors else None).copy_(drawn) if is_in_place else drawn
