"""Runs a step compiled and eager from one state, for `check` and `benchmark`."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fxplace import structure
from fxplace.devices import DeviceLike, canonical, device_of, require_present
from fxplace.options import Options
from fxplace.planning.blueprint import Blueprint
from fxplace.runtime.snapshot import Snapshot
from fxplace.script import Frame

Watcher = Callable[[Blueprint, Frame], None]


@dataclass
class Subject:
    """A compiled step, as far as a comparison needs it."""

    options: Options
    rank: int | None
    eager: Callable[..., Any]
    run: Callable[[Sequence[Any], Mapping[str, Any], Watcher, dict[str, float] | None], Any]
    """Shows each plan to the watcher before it runs, and adds each worker's busy seconds to the dict."""
    plan: Callable[..., Blueprint]
    gather: Callable[[], None]
    afresh: Callable[[], "Subject"]
    """The same step with no plans yet."""


class SideBySide:
    def __init__(
        self, subject: Subject, args: Sequence[Any], kwargs: Mapping[str, Any] | None, device: DeviceLike | None
    ):
        self.subject = subject
        self.snapshot = Snapshot()
        self.blueprint: Blueprint | None = None
        own = (name for name in subject.options.devices if device_of(name).rank == subject.rank)
        name = next(own) if device is None else canonical(device)
        require_present([name])
        self.device = device_of(name).torch
        self._arguments = ((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        self.make_whole()
        try:
            yield
        finally:
            self.snapshot.restore()

    def make_whole(self) -> None:
        if self.subject.options.is_distributed:
            self.subject.gather()

    def arguments(self, device: torch.device | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy of the arguments, since the step may write to them."""
        copies: dict[int, Tensor] = {}

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.is_leaf:
                moved = value.detach().to(device or value.device, copy=True)
                return copies.setdefault(id(value), moved.requires_grad_(value.requires_grad))
            if not structure.is_container(value):
                return value
            return structure.builder(value)([(key, visit(child)) for key, child in structure.children(value)])

        return visit(self._arguments)  # type: ignore[no-any-return]

    def watch(self, blueprint: Blueprint, frame: Frame) -> None:
        self.blueprint = blueprint
        self.snapshot.include(blueprint.script, frame)
