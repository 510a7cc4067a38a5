"""Runs the user's optimizer, scheduler or scaler for real, and estimates what an optimizer will cost."""

import contextlib
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, optim

from fxplace import internals
from fxplace.devices import device_of
from fxplace.planning.footprint import Footprint
from fxplace.script import Call, Frame, Script

_STATE_COPIES = {
    "SGD": 0,
    "Adafactor": 0,
    "Adagrad": 1,
    "ASGD": 1,
    "Muon": 1,
    "RMSprop": 1,
    **dict.fromkeys(("Adam", "AdamW", "Adamax", "Adadelta", "NAdam", "RAdam", "Rprop"), 2),
}
"""torch's own optimizers, which all treat each parameter on its own, and how many copies of it they keep."""
_EXTRA_STATE = ("momentum", "centered", "amsgrad")


def treats_parameters_apart(optimizer: optim.Optimizer) -> bool:
    """Whether its `step` is one of torch's own. A subclass that only sets defaults counts."""
    definer = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind) and not _is_inherited(kind))
    is_stock = definer.__module__.startswith("torch.optim.") and definer.__name__ in _STATE_COPIES
    return is_stock and not internals.has_step_hooks(optimizer)


def _is_inherited(kind: type) -> bool:
    """torch wraps `step` on every class that it sees, even one that does not define it."""
    return not getattr(vars(kind)["step"], "__qualname__", "").startswith(kind.__qualname__)


def make_call(call: Call, frame: Frame) -> None:
    args, kwargs = call.arguments.evaluate(frame)
    method = getattr(call.owner, call.method)
    if call.optimizer is None:
        method(*args, **kwargs)
        return
    parameters = [frame.tensors[slot] for slot in call.slots]
    with contextlib.ExitStack() as stack:
        stack.enter_context(local_only(parameters))
        stack.enter_context(_fused_on_host(call.optimizer))
        if (
            not treats_parameters_apart(call.optimizer)
            and len({each.device for each in parameters if not each.is_meta}) > 1
        ):
            stack.enter_context(_AcrossDevices())  # type: ignore[no-untyped-call]
        method(*args, **kwargs)


@contextlib.contextmanager
def local_only(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Hide the gradients of parameters that live in another process."""
    hidden = [(each, each.grad) for each in parameters if each.is_meta]
    try:
        for parameter, _ in hidden:
            parameter.grad = None
        yield
    finally:
        for parameter, grad in hidden:
            parameter.grad = grad


def _leaves_kernel_open(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    chosen = group.get("fused") is not None or group.get("foreach") is not None
    is_plain = (
        not (group.get("capturable") or group.get("differentiable")) and torch.get_default_dtype() is torch.float32
    )
    return type(optimizer) in (optim.Adam, optim.AdamW) and is_plain and not chosen and isinstance(group["lr"], float)


@contextlib.contextmanager
def _fused_on_host(optimizer: optim.Optimizer) -> Iterator[None]:
    """Where the user left the kernel to torch, use its fused Adam: one pass over the host's memory instead of seven."""
    groups = [
        group
        for group in optimizer.param_groups
        if _leaves_kernel_open(optimizer, group) and _suits_fused_kernel(group["params"], optimizer.state)
    ]
    try:
        for group in groups:
            group["fused"] = True
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _suits_fused_kernel(parameters: list[Tensor], state: dict[Tensor, Any]) -> bool:
    """The kernel walks all its tensors as flat arrays. This runs on every step, so it works in bulk."""
    trained = [each for each in parameters if each.grad is not None]
    moments = itertools.chain.from_iterable(map(dict.values, filter(None, map(state.get, trained))))
    tensors = itertools.chain(trained, map(operator.attrgetter("grad"), trained), moments)
    kinds = set(map(operator.attrgetter("is_cpu", "dtype"), trained))
    try:
        return kinds <= {(True, torch.float32)} and all(map(Tensor.is_contiguous, tensors))
    except TypeError:  # The user keeps something of their own in the state.
        return False


class _AcrossDevices(internals.TorchDispatchMode):
    """Lets an optimizer mix tensors of several devices, as one that takes a global norm does."""

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [each for each in internals.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if len({each.device for each in tensors}) > 1 and not op.__name__.startswith(
            ("_foreach", "_fused", "_amp", "copy_")
        ):
            written = (
                (kwargs or {}).get("out", tensors[0])
                if internals.schema_of(op).is_mutable
                else max(tensors, key=Tensor.numel)
            )
            args, kwargs = internals.tree_map_only(Tensor, lambda each: each.to(written.device), (args, kwargs))
        return op(*args, **(kwargs or {}))


def footprints(script: Script, frame: Frame, devices: Sequence[str]) -> dict[int, Footprint]:
    """What each slot costs in a steady run of calls."""
    has_grad = {slot: tensor.is_leaf and tensor.grad is not None for slot, tensor in enumerate(frame.tensors)}
    trained = set()
    keeps_grad = dict(has_grad)
    for commit in script.commits:
        trained |= {slot for slot, key in commit.grads.items() if key is not None} | set(commit.grad_data)
        keeps_grad |= {slot: key is not None for slot, key in commit.grads.items()}
    groups = {
        id(parameter): (call.optimizer, group)
        for call in script.calls
        for group in (call.optimizer.param_groups if call.optimizer else ())
        for parameter in group["params"]
    }
    on_host = all(device_of(name).is_host for name in devices)
    is_cuda = any(device_of(name).type == "cuda" for name in devices)
    found = {}
    for index, slot in enumerate(script.slots):
        size = slot.nbytes
        found[index] = Footprint(size, size * (has_grad[index] or keeps_grad[index]), is_trained=index in trained)
        if id(frame.tensors[index]) in groups and (index in trained or has_grad[index]):
            found[index] = _with_optimizer(
                found[index], frame.tensors[index], *groups[id(frame.tensors[index])], on_host, is_cuda
            )
    return found


def _with_optimizer(
    plain: Footprint, parameter: Tensor, optimizer: Any, group: dict[str, Any], on_host: bool, is_cuda: bool
) -> Footprint:
    name = next((kind.__name__ for kind in type(optimizer).__mro__ if kind.__name__ in _STATE_COPIES), "")
    copies = _STATE_COPIES.get(name, 2) + (name in ("SGD", "RMSprop", "Adam", "AdamW")) * sum(
        bool(group.get(key)) for key in _EXTRA_STATE
    )
    existing = [
        value for value in optimizer.state.get(parameter, {}).values() if isinstance(value, Tensor) and value.dim()
    ]
    state = (
        sum(value.numel() * value.element_size() for value in existing)
        if existing and not name
        else copies * plain.nbytes
    )
    is_fused = bool(group.get("fused")) or (on_host and _leaves_kernel_open(optimizer, group))
    is_foreach = not is_fused and (group.get("foreach") or (group.get("foreach") is None and is_cuda))
    decays = bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
    temporaries = (
        0
        if is_fused
        else decays
        + bool(group.get("nesterov"))
        + (0 if name == "SGD" else 1 if is_foreach and name.startswith("Adam") else 3)
    )
    return Footprint(
        plain.nbytes,
        plain.grad,
        state,
        is_trained=True,
        is_updated_alone=treats_parameters_apart(optimizer),
        update_passes=3 + 2 * copies if is_fused else 3 + 8 * copies,
        update_calls=(6 if on_host else 3) if is_fused or is_foreach else 4 + 8 * copies,
        scratch_alone=0 if is_foreach else temporaries * plain.nbytes,
        scratch_together=temporaries * plain.nbytes if is_foreach else 0,
    )
