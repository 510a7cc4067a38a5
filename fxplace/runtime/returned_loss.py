"""Runs a plan whose loss is for the caller to differentiate, and runs it again if that brings another scale."""

from typing import NamedTuple

import torch
from torch import Tensor

from fxplace.core import ir, torch_compat
from fxplace.core.machine.streams import selecting
from fxplace.core.script import Bindings, Commit, HeldLoss
from fxplace.errors import FxplaceError
from fxplace.runtime import held_gradients
from fxplace.runtime.allocator_cap import restarting_without_cap
from fxplace.runtime.executable import Executable
from fxplace.runtime.executor import Executor


class _Uncommitted(Bindings):
    """Those of a second run, which is for its gradients alone."""


class _SameDraws(NamedTuple):
    """Gives a second run the random numbers of the first."""

    first_seed: int
    state: Tensor | None

    def seed(self) -> int:
        return self.first_seed

    def rewind(self, device: torch.device) -> None:
        assert self.state is not None
        torch_compat.default_generator(device).set_state(self.state)


class LossExecutable(Executable):
    @property
    def _loss(self) -> HeldLoss:
        assert self._script.loss is not None
        return self._script.loss

    def _begin(self, bindings: Bindings, seed: int) -> int:
        if not isinstance(bindings, _Uncommitted):
            return super()._begin(bindings, seed)
        self._session.cluster.claim(self._plan)  # The state is in place, and the ranks have agreed on the call.
        return seed

    def _executor(self, bindings: Bindings, seed: int, busy: dict[str, float] | None = None) -> Executor:
        if not self._loss.is_linear:
            bindings.loss_scale = self._session.loss_scale
            generator = torch_compat.default_generator(self._drawing_device)
            self._draws = _SameDraws(seed, generator.get_state() if self._is_random and not self._is_seeded else None)
        return super()._executor(bindings, seed, busy)

    def _commit(self, commit: Commit, bindings: Bindings) -> None:
        if isinstance(bindings, _Uncommitted):
            return
        if commit is self._script.commits[-1]:
            rerun = None if self._loss.is_linear else self._rerun(bindings, self._draws)
            held_gradients.attach(self._loss, bindings, rerun, self._session.cluster)
        super()._commit(commit, bindings)

    def _rerun(self, bindings: Bindings, draws: _SameDraws) -> held_gradients.RunAgain:
        """Call before the commit. What it returns runs the graph on the same inputs and draws, and commits nothing."""
        tensors, session, device = list(bindings.tensors), self._session, self._drawing_device
        for slot in self._script.commits[-1].data:
            tensors[slot] = tensors[slot].detach().clone()
        read = {ir.slot_index(node) for node in self._plan.graph.find_nodes(op="placeholder")}
        own = held_gradients.own_keys(self._loss, bindings)
        versions = {slot: torch_compat.version_of(tensors[slot]) for slot in read if slot is not None}

        def run_again(scale: float) -> list[Tensor]:
            self._require_unchanged(tensors, versions)
            again = _Uncommitted(**vars(bindings))
            again.tensors, again.stored = tensors, {}
            forked = torch.random.fork_rng([device] * (device.type != "cpu"), self._is_random, device_type=device.type)
            with session.lock, selecting(session.first_device), forked:
                session.loss_scale = scale
                list(restarting_without_cap(lambda: self.run(again, draws)))
            return held_gradients.unshared([again.stored[key] for key in own])

        return run_again

    def _require_unchanged(self, tensors: list[Tensor], versions: dict[int, int]) -> None:
        if self._script.calls:
            raise FxplaceError(
                f"{self._loss.source}: the step has run an optimizer, so its loss cannot be scaled before "
                "`backward()`. Scale it inside the step."
            )
        for slot, version in versions.items():
            if torch_compat.version_of(tensors[slot]) != version:
                raise FxplaceError(
                    f"{self._loss.source}: `{self._script.slots[slot].name}` was changed in place between the call "
                    "and `backward()`, which needs it. Call `backward()` first."
                )
