"""Runs a step compiled and eager from one state, for `check` and `benchmark`."""

import contextlib
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fxplace.compare.snapshot import Snapshot
from fxplace.config.devices import DeviceLike, canonical, device_of, require_present
from fxplace.core import containers, torch_compat
from fxplace.core.loss import loss_in
from fxplace.core.script import Bindings
from fxplace.driver.plan_cache import Entry
from fxplace.driver.runnable import Runnable
from fxplace.errors import FxplaceError
from fxplace.planning.compiled_plan import CompiledPlan
from fxplace.step import Step

Watcher = Callable[[CompiledPlan, Bindings], None]


class SideBySide:
    def __init__(self, step: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None, device: DeviceLike | None):
        if not isinstance(step, Step):
            raise FxplaceError(f"{step!r} is not a compiled step. Pass what `fxplace.compile` returned.")
        self._step = step
        self._dispatcher = step._dispatcher
        self.options = self._dispatcher.options
        self.snapshot = Snapshot(self._dispatcher.modules)
        self.compiled_plan: CompiledPlan | None = None
        with self._dispatcher.planning():  # Which rank this is shows only once the ranks have connected.
            self.own_devices = list(filter(self._dispatcher.session.owns, self.options.devices))
        name = self.own_devices[0] if device is None else canonical(device)
        require_present([name])
        self.device = device_of(name).torch
        self._arguments = ((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))
        self._eager_arguments = self._arguments
        self._rows: tuple[int, ...] = (1,)
        with self._dispatcher.planning():
            batch = self._dispatcher.joined(step._bind(*self._arguments))
        if batch:
            with self._dispatcher.planning() if not batch.is_ragged else contextlib.nullcontext():
                whole = batch.whole()
            self._eager_arguments, self._rows = (whole.args[len(step._receiver) :], whole.kwargs), batch.rows
            self._arguments = ((own := step._bind(*self._arguments)).args[len(step._receiver) :], own.kwargs)

    def own_rows(self, eager: Tensor, like: Tensor) -> Tensor:
        """With `batch="per_rank"`, the part of one of eager's values that the compiled step gives this rank."""
        rank, total = self._dispatcher.session.rank or 0, sum(self._rows)
        for dim, (size, own) in enumerate(zip(eager.shape, like.shape, strict=False)):
            if len(self._rows) > 1 and size != own and size * self._rows[rank] == own * total:
                return eager.narrow(dim, size // total * sum(self._rows[:rank]), own)
        return eager

    def eager(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._differentiated(self._step._eager(*args, **kwargs))

    def compiled(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], watch: Watcher, busy: dict[str, float] | None = None
    ) -> Any:
        """`watch` sees each plan before it runs. Each worker's busy seconds are added to `busy`."""

        def start(entry: Entry, runnable: Runnable, bindings: Bindings, draws: Any) -> Generator[bool, None, None]:
            segments = self._dispatcher.start(entry, runnable, bindings, draws, busy)
            watch(runnable.plan, bindings)
            return segments

        return self._differentiated(self._dispatcher.run(self._step._bind(args, kwargs), start))

    def _differentiated(self, result: Any) -> Any:
        """A step that returns its loss is judged with the `backward()` that its caller would make."""
        if self.compiled_plan and self.compiled_plan.script.loss:
            loss = loss_in(result, torch_compat.tree_leaves(result))
            assert loss is not None
            torch.autograd.backward(loss)
        return result

    def plan(self) -> CompiledPlan:
        return self._dispatcher.plan(self._step._bind(*self.arguments())).plan

    def forget_plans(self) -> None:
        """From here on, capture anew, and leave the step's own plans as they are."""
        self._dispatcher = self._dispatcher.without_plans()

    @contextlib.contextmanager
    def restoring(self) -> Iterator[None]:
        self.make_whole()
        try:
            yield
        finally:
            self.snapshot.restore()

    def make_whole(self) -> None:
        if self.options.is_distributed:
            self._step.gather()

    def arguments(self, device: torch.device | None = None) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A copy of the arguments, since the step may write to them. With `device`, those for eager."""
        copies: dict[int, Tensor] = {}

        def visit(value: Any) -> Any:
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter) and value.is_leaf:
                moved = value.detach().to(device or value.device, copy=True)
                return copies.setdefault(id(value), moved.requires_grad_(value.requires_grad))
            if not containers.is_container(value):
                return value
            return containers.builder(value)([(key, visit(child)) for key, child in containers.children(value)])

        return visit(self._eager_arguments if device else self._arguments)  # type: ignore[no-any-return]

    def watch(self, compiled_plan: CompiledPlan, bindings: Bindings) -> None:
        self.compiled_plan = compiled_plan
        self.snapshot.include(compiled_plan.script, bindings)
