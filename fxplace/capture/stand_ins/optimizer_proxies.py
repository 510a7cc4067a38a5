"""Proxies for optimizers, schedulers and scalers.

Tracing an optimizer would bake in its learning rate and step count. So a proxy notes the call as a commit
point, and the runtime makes the real call there.
"""

import functools
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fxplace.capture.python.authorship import Author, asker
from fxplace.capture.python.cells import MISSING, Cell, computed_cell
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker
from fxplace.capture.python.writes import Committer
from fxplace.core import torch_compat
from fxplace.core.script import Call


class OptimizerProxies:
    def __init__(self, tracker: StateTracker, committer: Committer, patches: Patches) -> None:
        self._tracker = tracker
        self._recorder = tracker.recorder
        self._committer = committer
        self._patches = patches
        self._parameters: dict[Optimizer, tuple[tuple[Tensor, ...], ...]] = {}
        self._groups: dict[Optimizer, list[tuple[dict[str, Any], dict[str, Any]]]] = {}
        """For each group that the step has looked at: the dict it was shown, and a copy as of the last commit."""
        self._called: set[int] = set()

    def stand_in(self, value: object) -> Any:
        """For a method such as `optimizer.step` that is kept in a variable."""
        is_ours = isinstance(value, types.MethodType) and isinstance(
            value.__self__, Optimizer | LRScheduler | GradScaler
        )
        return self._patches.redirected(value, self._call_by_name) if is_ours else None

    def _call_by_name(self, method: types.MethodType, /, *args: Any, **kwargs: Any) -> Any:
        with self._patches.paused():
            proxy = self.lookup(method.__self__, method.__name__)
        return (proxy or method)(*args, **kwargs)

    def lookup(self, owner: Any, name: str) -> Any:
        """What the step gets for `owner.name`, or None if it gets the real thing."""
        if isinstance(owner, Optimizer):
            return self._of_optimizer(owner, name)
        if isinstance(owner, LRScheduler):
            return self._of_scheduler(owner, name)
        return self._of_scaler(owner, name) if isinstance(owner, GradScaler) else None

    def refuse_real_step(self) -> None:
        if self._patches.is_listening:
            self._recorder.refuse(
                "an optimizer is stepped in a way that fxplace cannot follow", "Write `optimizer.step()`."
            )

    def commit(self, call: Call | None) -> None:
        for optimizer, groups in self._groups.items():
            for position, (shown, committed) in enumerate(groups):
                for key, value in shown.items():
                    if value is not committed.get(key, MISSING):
                        expression = self._committer.express(value, detach=False)
                        self._committer.assign(_group_cell(optimizer, position, key), expression)
        self._committer.commit(call)
        if call is not None:
            for optimizer in self._groups:
                self._refresh_groups(optimizer)

    def _of_optimizer(self, optimizer: Optimizer, name: str) -> Any:
        if name == "step":
            return functools.partial(self._step, optimizer)
        if name == "zero_grad" and type(optimizer).zero_grad is Optimizer.zero_grad:
            return functools.partial(self._zero_optimizer_grad, optimizer)
        if name == "param_groups":
            if optimizer not in self._groups:
                self._groups[optimizer] = [({}, {}) for _ in self._fake_parameters(optimizer)]
                self._refresh_groups(optimizer)
                keys = functools.partial(_group_keys, optimizer)
                self._tracker.guards.keys.append((f"the keys of {type(optimizer).__name__}.param_groups", keys))
            return [shown for shown, _ in self._groups[optimizer]]
        if name == "state":
            self._recorder.refuse("the step reads an optimizer's state", "Read it outside the step.")
        return self._unless_called(optimizer, name)

    def step_wrapped_scheduler(self, _: object, wrapper: object, /, *args: Any, **kwargs: Any) -> None:
        self._call(wrapper, "step", None, *args, **kwargs)
        self._called.add(id(vars(wrapper)["scheduler"]))

    def _of_scheduler(self, scheduler: LRScheduler, name: str) -> Any:
        if name == "step":
            return functools.partial(self._call, scheduler, name, None)
        if name == "get_last_lr":
            return functools.partial(self._last_rates, scheduler)
        return None if name == "optimizer" else self._unless_called(scheduler, name)

    def _last_rates(self, scheduler: LRScheduler) -> list[Any]:
        def rate(group: int) -> float:
            return float(scheduler.get_last_lr()[group])

        with self._patches.paused():
            groups = range(len(scheduler.get_last_lr()))
        return [self._sample(scheduler, f"lr {group}", functools.partial(rate, group)) for group in groups]

    def _of_scaler(self, scaler: GradScaler, name: str) -> Any:
        if not scaler.is_enabled():
            return None
        get_scale = functools.partial(self._sample, scaler, "scale", scaler.get_scale)

        def scale(outputs: Any) -> Any:
            self._committer.record(functools.partial(torch_compat.start_scaler, scaler))  # It may be stepped outside.
            return torch_compat.tree_map_only(Tensor, lambda each: each * get_scale().as_tensor(torch.float32), outputs)

        methods: dict[str, Callable[..., Any]] = {
            "get_scale": get_scale,
            "scale": scale,
            "unscale_": lambda optimizer: self._call(scaler, name, optimizer, optimizer),
            "step": lambda optimizer, *args, **kwargs: self._call(scaler, name, optimizer, optimizer, *args, **kwargs),
            "update": functools.partial(self._call, scaler, name, None),
            "is_enabled": lambda: True,
        }
        return methods.get(name) or self._unless_called(scaler, name)

    def _unless_called(self, owner: object, name: str) -> Any:
        if id(owner) in self._called and name in vars(owner):
            if asker() is Author.LIBRARY and hasattr(vars(owner)[name], "__dict__"):  # A wrapper's link to its parts.
                return
            what = f"the step reads `{name}` of a {type(owner).__name__} after stepping it"
            self._recorder.refuse(what, "Read it before, or outside the step.")

    def _step(self, optimizer: Optimizer, closure: Callable[[], Any] | None = None, **kwargs: Any) -> None:
        if closure is not None:
            self._recorder.refuse(
                "`optimizer.step(closure)` lets the optimizer decide when the model runs",
                "Call the closure's body in the step, then `optimizer.step()`. LBFGS cannot be compiled.",
            )
        self._call(optimizer, "step", optimizer, **kwargs)

    def _call(self, owner: Any, method: str, optimizer: Optimizer | None, /, *args: Any, **kwargs: Any) -> None:
        if torch_compat.current_autograd_node() is not None:
            what = f"`{method}` of a {type(owner).__name__} is called from a hook during backward"
            self._recorder.refuse(what, "Call it after `backward()`.")
        with self._patches.paused():
            fakes, slots = self._recorder.fakes, []
            for parameter in [] if optimizer is None else self._flat_parameters(optimizer):
                slot = fakes.slot_of(parameter)
                if slot is None:
                    self._recorder.refuse_hidden(parameter)
                fakes.all[slot].note_grad_read()
                slots.append(slot)
            self._called |= {id(owner), id(optimizer)}
            self.commit(Call(owner, method, self._committer.express((args, kwargs)), optimizer, tuple(slots)))

    def _sample(self, owner: object, name: str, read: Callable[[], Any]) -> Any:
        with self._patches.paused():
            return self._recorder.sample(f"{name}@{id(owner)}", read)

    def _fake_parameters(self, optimizer: Optimizer) -> tuple[tuple[Tensor, ...], ...]:
        if optimizer not in self._parameters:
            # `load_state_dict` replaces the groups, so they are looked up again on every call.
            self._parameters[optimizer] = self._tracker.watch_value(
                f"the parameters of {type(optimizer).__name__}",
                lambda: tuple(tuple(group["params"]) for group in optimizer.param_groups),
            )
            for parameter in self._flat_parameters(optimizer):
                if fake_input := self._recorder.fakes.find(parameter):
                    fake_input.is_optimized = True
        return self._parameters[optimizer]

    def _flat_parameters(self, optimizer: Optimizer) -> list[Tensor]:
        return [parameter for group in self._fake_parameters(optimizer) for parameter in group]

    def _refresh_groups(self, optimizer: Optimizer) -> None:
        for position, (shown, committed) in enumerate(self._groups[optimizer]):
            for key in list(optimizer.param_groups[position]):
                cell = _group_cell(optimizer, position, key)
                if key == "params":
                    shown.setdefault(key, list(self._fake_parameters(optimizer)[position]))
                elif isinstance(cell.get(), float):
                    shown[key] = self._sample(optimizer, cell.name, cell.get)
                elif key == "betas" and all(isinstance(beta, float) for beta in cell.get()):
                    reads = [lambda cell=cell, at=at: cell.get()[at] for at in range(len(cell.get()))]
                    shown[key] = tuple(
                        self._sample(optimizer, f"{cell.name}{at}", read) for at, read in enumerate(reads)
                    )
                elif key not in shown:
                    shown[key] = self._tracker.watch_value(cell.name, cell.get)
            committed.update(shown)

    def _zero_optimizer_grad(self, optimizer: Optimizer, set_to_none: bool = True) -> None:
        with self._patches.paused():
            parameters = self._flat_parameters(optimizer)
        _zero_grads(parameters, set_to_none)


def zero_module_grad(_: object, module: nn.Module, set_to_none: bool = True) -> None:
    _zero_grads(module.parameters(), set_to_none)


def _zero_grads(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    """Unlike torch's own, this does not look at a gradient that it drops, so the first call needs no extra plan."""
    for parameter in parameters:
        if set_to_none:
            parameter.grad = None
        elif parameter.grad is not None:
            parameter.grad.detach().zero_()


def _group_keys(optimizer: Optimizer) -> list[tuple[str, ...]]:
    return list(map(tuple, optimizer.param_groups))


def _group_cell(optimizer: Optimizer, position: int, key: str) -> Cell:
    def put(value: Any) -> None:
        optimizer.param_groups[position][key] = value

    name = f"param_groups[{position}][{key!r}]"
    return computed_cell(name, lambda: optimizer.param_groups[position].get(key, MISSING), put)
