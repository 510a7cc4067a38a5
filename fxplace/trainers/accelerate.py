"""Accelerate, with fxplace in place of DDP."""

import functools
from collections.abc import Callable
from typing import Any

import accelerate  # type: ignore[import-untyped]
from torch import Tensor, nn

from fxplace.errors import PlacementError
from fxplace.trainers.placed_training import PlacedTraining

__all__ = ["Accelerator"]


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Takes Accelerate's own arguments. It neither moves nor wraps a model, so `compile` the loss function."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._take_over()

    def _take_over(self) -> None:
        kind = self.distributed_type.value
        if kind != "NO" and not kind.startswith("MULTI_"):
            raise PlacementError(f"Accelerate is set up for {kind}, which places the model itself. Turn that off.")
        self._training = PlacedTraining()
        self._training.share_overflows(self.scaler)

    def compile(self, fn: Callable[..., Any] | None = None, **settings: Any) -> Any:
        """As `fxplace.compile`. On several ranks it defaults to one device each, and to `batch="per_rank"`."""
        if fn is None:
            return functools.partial(self.compile, **settings)
        return self._training.compile(fn, self.device, settings)

    def prepare_model(self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False) -> Any:
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        return super().prepare_optimizer(optimizer, device_placement=False)

    def verify_device_map(self, model: nn.Module) -> bool:
        return False

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        super().backward(loss, **kwargs)
        self._training.require_placed(each for model in self._models for each in model.parameters())

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        self.unscale_gradients()
        return self._training.clip_norm(parameters, max_norm, norm_type)

    def clip_grad_value_(self, parameters: Any, clip_value: float) -> None:
        self.unscale_gradients()
        self._training.clip_values(parameters, clip_value)

    @property
    def _is_in_step(self) -> bool:
        return "_training" in vars(self) and self._training.is_in_step

    @property
    def num_processes(self) -> int:
        return 1 if self._is_in_step else super().num_processes

    def gather(self, tensor: Any) -> Any:
        return tensor if self._is_in_step else super().gather(tensor)

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._is_in_step else super().reduce(tensor, *args, **kwargs)

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._is_in_step else super().pad_across_processes(tensor, *args, **kwargs)
