"""Makes torch's optimizers, scaler and checkpoints right for parameters that lie on several devices, or on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from fxplace.core import torch_compat
from fxplace.core.homes import home_of
from fxplace.core.live_optimizers import parameters_of
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.stock_optimizers import is_stock
from fxplace.runtime.downloads import WaitingForDownloads
from fxplace.runtime.operands import on_one_device, operands_of


class AcrossDevices(torch_compat.TorchDispatchMode):
    """Lets an optimizer mix tensors of several devices: for a global norm, or with its learning rate on one GPU."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or `torch.compile` would skip an optimizer's compiled parts."""
        return True

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = operands_of(args, kwargs)
        if len({each.device for each in tensors}) <= 1 or op is torch.ops.aten.copy_.default:
            return op(*args, **kwargs)
        if traits.has(op, Trait.TAKES_LISTS_IN_STEP):  # Only a scalar has to follow.
            follow = functools.partial(_scalar_on, tensors[0].device)
            return op(*map(follow, args), **{name: follow(each) for name, each in kwargs.items()})
        written = [kwargs.get("out", tensors[0])] * torch_compat.schema_of(op).is_mutable
        args, kwargs = on_one_device((args, kwargs), written)
        return op(*args, **kwargs)


def _scalar_on(device: torch.device, value: Any) -> Any:
    return value.to(device) if isinstance(value, Tensor) and not value.is_cpu and value.dim() == 0 else value


@contextlib.contextmanager
def on_several_devices() -> Iterator[None]:
    with AcrossDevices(), WaitingForDownloads():  # type: ignore[no-untyped-call]
        yield


@functools.cache
def mend_optimizers() -> None:
    """Before the first call, which may come from an optimizer's closure."""
    with torch_compat.ONE_TRACE_AT_A_TIME:
        torch_compat.wrap_optimizer_steps(lambda step: _wrapped(step, _step))


def _step(original: Callable[..., Any], optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """An optimizer that is not known to treat its parameters apart may stack or join those of several devices."""
    if is_stock(optimizer):
        return original(optimizer, *args, **kwargs)
    with contextlib.ExitStack() as stack:

        def mix_if_spread() -> None:
            parameters = [each for each in parameters_of(optimizer) if not each.is_meta]
            if any(map(home_of, parameters)) and len({each.device for each in parameters}) > 1:
                stack.enter_context(on_several_devices())

        def as_plain(closure: Callable[[], Any]) -> Any:
            stack.close()
            loss = closure()  # Its first call may place the parameters.
            mix_if_spread()
            return loss

        if args and callable(args[0]):
            args = (functools.partial(as_plain, args[0]), *args[1:])
        elif callable(kwargs.get("closure")):
            kwargs["closure"] = functools.partial(as_plain, kwargs["closure"])
        mix_if_spread()
        return original(optimizer, *args, **kwargs)


@functools.cache
def mend_torch() -> None:
    """From now on in this process, since a trainer calls its scaler and its optimizer where no step sees them."""
    wrappers: list[tuple[Sequence[tuple[Any, str]], Callable[..., Any]]] = [
        (torch_compat.SCALER_FETCHES, _fetch),
        ([torch_compat.checkpoint_fetch()] if torch.distributed.is_available() else [], _fetch),
        ([torch_compat.UNSCALING], _unscale),
        (torch_compat.FETCHING_UPDATES, _update),
    ]
    with torch_compat.ONE_TRACE_AT_A_TIME:
        for places, wrapper in wrappers:
            for owner, name in places:
                setattr(owner, name, _wrapped(getattr(owner, name), wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def mended(*args: Any, **kwargs: Any) -> Any:
        is_real = not (torch.compiler.is_compiling() or torch_compat.is_tracing())
        return wrapper(original, *args, **kwargs) if is_real else original(*args, **kwargs)

    return mended


def _fetch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with WaitingForDownloads():
        return original(*args, **kwargs)


def _unscale(original: Callable[..., Any], scaler: Any, optimizer: Any, inverse: Tensor, *rest: Any) -> Any:
    """One overflow flag, beside the scale. torch adds the devices' flags up, and a fused kernel skips only on 1."""
    flags = [each.to(inverse.device) for each in original(scaler, optimizer, inverse, *rest).values()]
    return {inverse.device: functools.reduce(torch.maximum, flags)} if flags else {}


def _update(original: Callable[..., Any], parameters: Sequence[Tensor], *args: Any, **settings: Any) -> Any:
    """The rate, the scale and the overflow flag may lie on a GPU."""
    scalars = {each.device for each in settings.values() if isinstance(each, Tensor) and not each.is_cpu}
    if not scalars or len(scalars | {each.device for each in parameters}) == 1:
        return original(parameters, *args, **settings)
    with on_several_devices():
        return original(parameters, *args, **settings)
