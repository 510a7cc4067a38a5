"""`fxplace.compile`, and the step that it returns."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, Generic, Literal, ParamSpec, TypeVar, overload

import torch.distributed as dist
from torch import nn

from fxplace.config import pinning
from fxplace.config.devices import DeviceLike, canonical, device_of, require_present
from fxplace.config.options import Options, parse_options
from fxplace.cost_model import CostModel
from fxplace.driver.delayed_calls import DelayedCalls
from fxplace.driver.dispatch import Dispatcher
from fxplace.errors import FxplaceError, PlacementError
from fxplace.plan import Plan
from fxplace.planning.costs import Costs

P = ParamSpec("P")
R = TypeVar("R")


class Step(Generic[P, R]):
    """A compiled step. Call it as you called the function."""

    def __init__(self, function: Callable[P, R], options: Options, costs: Costs | None, group: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._signature = _signature_of(function)
        self._dispatcher = Dispatcher(function, options, costs, group)
        self._receiver: tuple[Any, ...] = ()
        _check_batch_dim(options, self._signature)

    def __get__(self, instance: object, owner: type | None = None) -> "Step[..., R]":
        """As a method, the step is bound to its instance and shares its plans and workers with the class."""
        if instance is None:
            return self
        bound: Step[..., R] = object.__new__(type(self))
        vars(bound).update(vars(self), _receiver=(instance,))
        return bound

    def __deepcopy__(self, memo: dict[int, Any]) -> "Step[P, R]":
        """The copy starts with no plans. A bound method's copy is bound to the copy of its object, as in Python."""
        twin: Step[P, R] = object.__new__(type(self))
        memo[id(self)] = twin
        function = copy.deepcopy(self._dispatcher.function, memo)
        vars(twin).update(vars(self), __wrapped__=function, _dispatcher=self._dispatcher.for_function(function, memo))
        twin._receiver = copy.deepcopy(self._receiver, memo)
        return twin

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if pinning.pin_listener.get() is not None:  # Inside another step's capture, this one is ordinary code.
            return self._eager(*args, **kwargs)  # type: ignore[no-any-return]
        return self._dispatcher.run(self._bind(args, kwargs))  # type: ignore[no-any-return]

    def plan(self, *args: P.args, **kwargs: P.kwargs) -> Plan:
        """Plan a call without running it or moving anything."""
        return self._dispatcher.plan(self._bind(args, kwargs)).public

    def stream(self, batches: Iterable[Sequence[Any]], *, staleness: int = 0) -> Generator[R, None, None]:
        """Call the step on each tuple of arguments, and yield the results in order.

        With `staleness=0` this is a plain loop. With 1 it is PipeDream-2BW: each batch enters while the one before it
        drains, so its gradient is taken at the weights from before that one's update. That is not eager's result.
        Whenever the iterator is paused or closed, the state is that after the last result yielded.
        """
        if staleness not in (0, 1):
            raise FxplaceError(f"staleness={staleness!r}: it must be 0, for eager's result, or 1, for PipeDream-2BW.")
        checked = map(_as_arguments, batches)
        if not staleness:
            return (self(*arguments) for arguments in checked)  # type: ignore[call-arg]
        return DelayedCalls(self._dispatcher, (self._bind(arguments, {}) for arguments in checked)).results()

    @property
    def plans(self) -> list[Plan]:
        """The plans in use, oldest first. Those for `staleness=1` come last."""
        return self._dispatcher.cache.in_use() + self._dispatcher.delayed_cache.in_use()

    def gather(self, device: DeviceLike = "cpu", rank: int | None = None) -> None:
        """Bring parameters, buffers, gradients and optimizer state to `device`, on `rank` or on every rank.

        The next call places them again.
        """
        target = device_of(canonical(device))
        require_present([target.name])
        if target.rank is not None and rank not in (None, target.rank):
            raise PlacementError(f'gather was given both "{target.name}" and rank={rank}. Name one rank.')
        self._dispatcher.gather(target.torch, target.rank if rank is None else rank)

    def _eager(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*self._receiver, *args, **kwargs)  # type: ignore[attr-defined]

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> inspect.BoundArguments:
        arguments = self._signature.bind(*self._receiver, *args, **kwargs)
        arguments.apply_defaults()
        return arguments


def _as_arguments(batch: object) -> Sequence[Any]:
    if not isinstance(batch, tuple | list):
        raise FxplaceError(
            f"`stream` takes tuples of the step's arguments, and got a {type(batch).__name__}. "
            "For a step of one argument, pass `zip(batches)`."
        )
    return batch


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if not callable(function):
        raise FxplaceError(f"`compile` needs a function, and got {function!r}. Pass devices by name: `devices=[...]`.")
    target = function.forward if isinstance(function, nn.Module) else function
    try:
        signature = inspect.signature(target, follow_wrapped=False)
    except ValueError:
        return inspect.signature(lambda *args, **kwargs: None)
    # A decorator that passes everything on takes what the wrapped function takes.
    is_open = all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in signature.parameters.values())
    return inspect.signature(target) if is_open else signature


def _check_batch_dim(options: Options, signature: inspect.Signature) -> None:
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in options.batch_dim if isinstance(options.batch_dim, Mapping) and not takes_any else ():
        if name not in signature.parameters:
            raise FxplaceError(f'`batch_dim` names "{name}", but the arguments are {list(signature.parameters)}.')


@overload
def compile(fn: Callable[P, R], **settings: Any) -> Step[P, R]: ...
@overload
def compile(fn: None = None, **settings: Any) -> Callable[[Callable[P, R]], Step[P, R]]: ...
def compile(  # type: ignore[misc]
    fn: Callable[P, R] | None = None,
    *,
    devices: Sequence[DeviceLike] | DeviceLike = "auto",
    placement: Mapping[str, DeviceLike | Sequence[DeviceLike]] | str | os.PathLike[str] | None = None,
    models: Mapping[str, nn.Module] | None = None,
    microbatches: int | Literal["auto"] = "auto",
    batch_dim: int | Mapping[str, int | None] = 0,
    schedule: str = "auto",
    memory: int | str | Mapping[DeviceLike, int | str] | None = None,
    offload: bool | Literal["auto"] = "auto",
    recompute: bool | Literal["auto"] = "auto",
    backend: str = "aten",
    cost_model: CostModel | None = None,
    max_plans: int = 32,
    group: "dist.ProcessGroup | None" = None,
    timeout: float = 300.0,
    batch: Literal["whole", "per_rank"] = "whole",
    cuda_graphs: bool = False,
) -> Step[P, R] | Callable[[Callable[P, R]], Step[P, R]]:
    """Compile a training or evaluation step to run across `devices`, with the result that eager gives on one.

    Use it as `@compile`, `@compile(...)` or `compile(fn, ...)`.

    Args:
        devices: Names such as "cuda:1", "cpu", "cpu:0" or "rank:1/cuda:0". "auto": every local accelerator, else "cpu".
        placement: Rules from a `MODULE[:PHASE]` selector to a device or a list of them, or the path of a TOML or JSON
            file of rules. Later rules win, and the cost model places the rest.
        models: Names for the models, where the step uses several.
        microbatches: How many parts to cut the batch into.
        batch_dim: The batch dimension of the tensor arguments, for all of them or by argument name.
        schedule: "auto", "gpipe", "1f1b" or "zero-bubble".
        memory: A budget such as "20GiB", for every device or by device. Default: what each has free.
        offload: Whether to offload activations to the host until backward. "auto": as far as the budget needs.
        recompute: Whether to recompute activations in backward. "auto": as far as the budget needs, or where
            that is quicker than sending them.
        backend: "aten", which needs no compiler, or "inductor".
        cost_model: Default: this machine, measured once and cached.
        max_plans: How many plans to keep. Each path through the step, and each family of shapes, is one.
        group: The process group whose ranks `devices` names. Default: the default group.
        timeout: Seconds to wait for another process.
        batch: Across ranks, "whole" if each passes the same batch, and "per_rank" if each passes its own samples.
        cuda_graphs: Whether to replay tasks as CUDA graphs, which spares the host. Other devices ignore it.
    """
    options = parse_options(
        devices=devices,
        placement=placement,
        models=models,
        microbatches=microbatches,
        batch_dim=batch_dim,
        schedule=schedule,
        memory=memory,
        offload=offload,
        recompute=recompute,
        backend=backend,
        max_plans=max_plans,
        timeout=timeout,
        batch=batch,
        cuda_graphs=cuda_graphs,
    )
    if cost_model is not None and not isinstance(cost_model, Costs):
        raise FxplaceError(f"cost_model={cost_model!r} is not a CostModel. Use `CostModel.preset` or `CostModel.load`.")
    if cost_model is None and not options.is_distributed:
        require_present(options.devices)

    def decorate(function: Callable[P, R]) -> Step[P, R]:
        return Step(function, options, cost_model, group)

    return decorate if fn is None else decorate(fn)
