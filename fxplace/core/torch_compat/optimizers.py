"""Optimizers, scalers and checkpoints."""

import importlib
from typing import Any

import torch

from fxplace.core.torch_compat.recording import _GENERATOR, CHECKPOINT

_SCALERS = importlib.import_module("torch.amp.grad_scaler")
SCALER_FETCHES = ((_SCALERS._MultiDeviceReplicator, "get"), (_SCALERS.GradScaler, "scale"))
FETCHING_UPDATES = tuple((importlib.import_module(f"torch.optim.{name}"), name) for name in ("adam", "adagrad"))
"""These, too, copy to their operands' device with `non_blocking=True`."""
UNSCALING = (_SCALERS.GradScaler, "_unscale_grads_")
GROUPING_BY_DEVICE = (torch._C, "_group_tensors_by_device_and_dtype")
"""The global clip, the optimizers and `AveragedModel` sort their tensors with it."""


def run_unfused(scripted: Any, args: Any, kwargs: Any) -> Any:
    """A copy, since TorchScript launches the kernels that it has fused on whatever it is given, fake tensors too."""
    given = [scripted.owner, *args] if isinstance(scripted, torch._C.ScriptMethod) else list(args)
    given += [kwargs.get(each.name, each.default_value) for each in scripted.schema.arguments[len(given) :]]
    with torch.jit.optimized_execution(False):  # type: ignore[attr-defined]
        return torch._C._create_function_from_graph("unfused", scripted.inlined_graph)(*given)


def checkpoint_contexts(args: Any, kwargs: Any) -> Any:
    """The `context_fn` among the arguments of `CHECKPOINT`."""
    return args[2] if CHECKPOINT[1] == _GENERATOR and len(args) > 2 else kwargs.get("context_fn")


def checkpoint_fetch() -> tuple[Any, str]:
    """torch.distributed.checkpoint fetches from every GPU here, and then waits for the current one alone."""
    return importlib.import_module("torch.distributed.checkpoint.filesystem")._OverlappingCpuLoader, "_refill"


def has_step_hooks(optimizer: Any) -> bool:
    module = importlib.import_module("torch.optim.optimizer")
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    return any((*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks))


def has_plain_step(optimizer: Any) -> bool:
    """Whether nothing but a scheduler has wrapped it."""
    step = vars(optimizer).get("step")
    return getattr(type(optimizer).step, "hooked", False) and (step is None or hasattr(step, "_wrapped_by_lr_sched"))


def note_step_for_schedulers(optimizer: Any) -> None:
    """They warn if they seem to come first."""
    optimizer._opt_called = True


def scaler_records(scaler: Any) -> dict[int, dict[str, Any]]:
    """What a `GradScaler` has noted about each optimizer since its last update."""
    records: dict[int, dict[str, Any]] = scaler._per_optimizer_states
    return records


def scaler_device(scaler: Any) -> str:
    return str(scaler._device)


def start_scaler(scaler: Any) -> None:
    """A `GradScaler` makes its scale when it first scales something."""
    if scaler._scale is None:
        scaler.scale(torch.ones((), device=scaler_device(scaler)))
