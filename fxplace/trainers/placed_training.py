"""What the adapters share: compiling a trainer's loss, and the parts of its loop that need every rank's gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.homes import home_of
from fxplace.core.live_optimizers import parameters_of, unwrapped
from fxplace.errors import PlacementError
from fxplace.runtime.cluster import Cluster
from fxplace.runtime.commits.optimizers import local_only
from fxplace.step import Step, compile


def is_on_ranks() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


class PlacedTraining:
    def __init__(self) -> None:
        self.is_in_step = False
        """The step sees all ranks' rows, so in there the framework must act as in one process."""
        self.steps: list[Step[..., Any]] = []

    def compile(self, function: Callable[..., Any], device: torch.device, settings: Mapping[str, Any]) -> Any:
        """`device` is the one that the framework has given this rank. Every rank must call it."""
        if is_on_ranks():
            own = device if device.type != "cpu" else "cpu"
            dist.all_gather_object(devices := [None] * dist.get_world_size(), f"rank:{dist.get_rank()}/{own}")
            settings = {"devices": devices, "batch": "per_rank", **settings}
        step: Step[..., Any] = compile(function, **settings)
        if is_on_ranks() and not step._dispatcher.options.is_distributed:
            raise PlacementError(
                "the trainer runs on several ranks, and `devices` names none, so each would train a model of its own. "
                'Leave `devices` out, or give names such as "rank:0/cuda:0".'
            )
        step._dispatcher.session.has_trainer = True
        step.__class__ = _TrainersStep
        vars(step)["_training"] = self
        self.steps.append(step)
        return step

    @property
    def _cluster(self) -> Cluster | None:
        """None where torch's own functions are right."""
        clusters = (step._dispatcher.session.cluster for step in self.steps if not self.is_in_step)
        return next((each for each in clusters if each.rank is not None), None)

    @contextlib.contextmanager
    def _own_gradients(self, parameters: list[Tensor], *check: object) -> Iterator[list[Tensor]]:
        """Yields the parameters whose gradients this rank holds."""
        with contextlib.ExitStack() as stack:
            if cluster := self._cluster:
                stack.enter_context(cluster.updating(parameters, check))
                stack.enter_context(local_only(parameters))
            yield [each for each in parameters if each.grad is not None]

    def clip_norm(self, parameters: Tensor | Iterable[Tensor], limit: float, order: float = 2.0) -> Tensor:
        listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (cluster := self._cluster) is None or not listed:
            return torch.nn.utils.clip_grad_norm_(listed, limit, order)
        with self._own_gradients(listed, limit, order) as own:
            # Every rank has a copy of what no plan has placed.
            counted = [each.grad for each in own if each.grad is not None and (home_of(each) or not cluster.rank)]
            norms = cluster.all_gather(torch.nn.utils.get_total_norm(counted, float(order)).cpu())
            total = torch.linalg.vector_norm(torch.stack(norms), float(order))
            torch.nn.utils.clip_grads_with_norm_(own, limit, total)
        return total.to(listed[0].device)  # type: ignore[no-any-return]

    def clip_values(self, parameters: Tensor | Iterable[Tensor], limit: float) -> None:
        with self._own_gradients([parameters] if isinstance(parameters, Tensor) else list(parameters), limit) as own:
            if own:
                torch.nn.utils.clip_grad_value_(own, limit)

    def share_overflows(self, scaler: GradScaler | None) -> None:
        """From now on, all ranks skip an update if one of them finds an infinite gradient."""
        if scaler is None or not scaler.is_enabled() or not is_on_ranks():
            return

        def together(name: str, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            original, cluster = getattr(type(scaler), name), self._cluster
            if cluster is None:
                return original(scaler, optimizer, *args, **kwargs)
            torch_compat.start_scaler(scaler)
            stage = torch_compat.scaler_records(scaler)[id(optimizer)]["stage"].name
            if stage != "READY" and (name == "unscale_" or stage == "STEPPED"):
                return original(scaler, optimizer)  # It raises.
            cluster.require_apart(optimizer)
            with self._own_gradients(parameters_of(unwrapped(optimizer))):
                if stage == "READY":
                    type(scaler).unscale_(scaler, optimizer)
                    cluster.share_overflow(scaler, optimizer)
                return original(scaler, optimizer, *args, **kwargs) if name == "step" else None

        vars(scaler).update({name: functools.partial(together, name) for name in ("unscale_", "step")})

    def require_placed(self, parameters: Iterable[Tensor]) -> None:
        """Call after backward. With no DDP, a gradient from plain PyTorch would be that of one rank's rows."""
        is_stray = (each.grad is not None for each in parameters if not home_of(each))
        if is_on_ranks() and not self.is_in_step and any(is_stray):
            raise PlacementError(
                "a parameter got its gradient outside the compiled loss, so the ranks would train different models. "
                "Compute every term of the loss inside the function that is compiled."
            )


class _TrainersStep(Step[..., Any]):
    _training: PlacedTraining

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        was_in_step, self._training.is_in_step = self._training.is_in_step, True
        try:
            return super().__call__(*args, **kwargs)
        finally:
            self._training.is_in_step = was_in_step
