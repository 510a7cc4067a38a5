"""Lightning, with fxplace in place of DDP."""

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxplace.distributed import rendezvous
from fxplace.errors import PlacementError
from fxplace.runtime.spread_updates import AcrossDevices
from fxplace.trainers.placed_training import PlacedTraining

__all__ = ["Strategy"]


def _lightning(module: str) -> Any:
    """It comes under two names, whose classes do not mix."""
    is_unified = "lightning.pytorch" in sys.modules or not importlib.util.find_spec("pytorch_lightning")
    return importlib.import_module(f"{'lightning.pytorch' if is_unified else 'pytorch_lightning'}.{module}")


class Strategy:
    """For `Trainer(strategy=...)`. It compiles `training_step`, with `settings` as for `fxplace.compile`."""

    if TYPE_CHECKING:  # Its base class is chosen when it is made.

        def __getattr__(self, name: str) -> Any: ...

    def __new__(cls, **settings: Any) -> "Strategy":
        strategies, is_launched = _lightning("strategies"), rendezvous.is_launched() and os.environ["WORLD_SIZE"] != "1"
        bases = (_OnRanks, strategies.DDPStrategy) if is_launched else (_InOneProcess, strategies.SingleDeviceStrategy)
        return object.__new__(type(cls.__name__, bases if cls is Strategy else (cls, *bases), {}))

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = settings
        self._training = PlacedTraining()
        self._steps: dict[str, Any] = {}
        self._base: Any = super()

    def setup(self, trainer: Any) -> None:
        _lightning("strategies").Strategy.setup(self, trainer)
        self._steps.clear()  # Each run may have another module, or other optimizers.
        self._training.steps.clear()
        for callback in trainer.callbacks:
            if isinstance(callback, _lightning("callbacks").BaseFinetuning):  # It compares weights with each other.
                callback.finetune_function = _across_devices(type(callback).finetune_function.__get__(callback))

    def _setup_model(self, model: Any) -> Any:
        return model

    def model_to_device(self) -> None:
        """The first step places it."""

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        for optimizer, saved in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(saved)

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.train_step_context():
            return self._run("training_step", *args, **kwargs)

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name not in self._steps:
            self._steps[name] = self._training.compile(
                getattr(self.lightning_module, name), self.root_device, self._settings
            )
        return self._steps[name](*args, **kwargs)


class _InOneProcess(Strategy):
    @property
    def root_device(self) -> torch.device:
        return self.accelerator.get_parallel_devices(self.accelerator.parse_devices(1))[0]  # type: ignore[no-any-return]

    def batch_to_device(self, batch: Any, device: Any = None, dataloader_idx: int = 0) -> Any:
        """It stays beside the model, which may be validated before it is placed."""
        return self._base.batch_to_device(batch, self.lightning_module.device, dataloader_idx)


class _OnRanks(Strategy):
    _has_failed = False

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        plugin, training = self.precision_plugin, self._training
        plugin.clip_grad_by_norm = lambda optimizer, limit: training.clip_norm(plugin.main_params(optimizer), limit)
        plugin.clip_grad_by_value = lambda optimizer, limit: training.clip_values(plugin.main_params(optimizer), limit)
        if getattr(plugin, "scaler", None) and not self.lightning_module.automatic_optimization:
            raise PlacementError('manual optimization cannot check for overflows across ranks. Use "bf16-mixed".')
        training.share_overflows(getattr(plugin, "scaler", None))
        metric = importlib.import_module("torchmetrics").Metric
        self._metrics = [each.to(self.root_device) for each in self.model.modules() if isinstance(each, metric)]
        self.lightning_module._device, self._has_failed = self.root_device, False

    def _run(self, name: str, *args: Any, **kwargs: Any) -> Any:
        counts = [each.update_count for each in self._metrics]
        result = super()._run(name, *args, **kwargs)
        for metric, count in zip(self._metrics, counts, strict=True):
            if metric.update_count != count:  # It has seen every rank's rows already.
                metric.distributed_available_fn = _never
        return result

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.val_step_context():
            return self._run("validation_step", *args, **kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.test_step_context():
            return self._run("test_step", *args, **kwargs)

    def predict_step(self, *args: Any, **kwargs: Any) -> Any:
        with self.precision_plugin.predict_step_context():
            return self._run("predict_step", *args, **kwargs)

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        """The closure goes first, since its first call is what places the optimizer."""
        result = closure()
        self._training.require_placed(self.model.parameters())
        return self._base.optimizer_step(optimizer, lambda: result, *args, **kwargs)

    @property
    def reduce(self) -> Callable[..., Any]:
        """`self.log` keeps this for the end of the epoch."""
        return _unreduced if self._training.is_in_step else self._base.reduce

    def all_gather(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return tensor if self._training.is_in_step else self._base.all_gather(tensor, *args, **kwargs)

    def on_exception(self, exception: BaseException) -> None:
        self._has_failed = True

    def teardown(self) -> None:
        """After an error the other ranks may be gone, so the state stays where it is."""
        if not self._has_failed:
            for step in self._training.steps:
                step.gather()
            self._base.teardown()


def _across_devices(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with AcrossDevices():  # type: ignore[no-untyped-call]
            return function(*args, **kwargs)

    return call


def _never() -> bool:
    return False


def _unreduced(value: Any, *_: object, **__: object) -> Any:
    return value
