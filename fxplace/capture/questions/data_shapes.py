"""Calls whose result's shape depends on values. What decides the shape is asked for, and becomes an input.

So the plan cannot round its way to another shape than the one that Python has seen.
"""

import types
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import Form, map_arguments, tensors_among
from fxplace.capture.calls.outcomes import tensors_in_result
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_REPEATS = (torch.repeat_interleave, Tensor.repeat_interleave)


def record_with_values(recorder: "Recorder", form: Form, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    function = form.function
    with recorder:
        for rewrite in (_with_numbers, _with_positions, _with_repeats):
            if (result := rewrite(recorder, function, args, kwargs)) is not NotImplemented:
                return result
        tensors = tensors_among((args, kwargs))
        needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    if needs_grad and not isinstance(function, torch_compat.OPS):
        with torch_compat.without_subclasses():  # The net gets the ops inside it, and the values that it asks for.
            return function(*args, **kwargs)
    values = {id(each): recorder.values.of(each) for each in tensors}
    with recorder.paused():
        device = next((each.device for each in values.values() if not each.is_cpu), torch.device("cpu"))
        copies = {key: each.to(device, copy=True) for key, each in values.items()}
        for each in copies.values():
            each.requires_grad_(needs_grad and each.is_floating_point())
        real = map_arguments(lambda each: copies[id(each)] if isinstance(each, Tensor) else each, (args, kwargs))
        with form.ambient.applied(device):
            result = portable.call(function, real[0], real[1], device)
        made = tensors_in_result(result)
        is_lost = any(each.requires_grad for each in made) or any(map(torch_compat.version_of, copies.values()))
    if is_lost:
        recorder.refuse(
            f"`{form.name}` needs its operands' values, and has a gradient or writes in place",
            "If it is a custom op, give it `torch.library.register_fake`. Otherwise detach its operands.",
        )
    recorder.sized_by |= dict.fromkeys((id(recorder.own(each)) for each in made), len(recorder.sized_by))
    return result


def _with_numbers(recorder: "Recorder", function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """For a tensor that is given as a size, a position or a scalar."""
    is_factory = function in torch_compat.factory_functions()
    first = args[0] if args and not is_factory else None
    is_index = function in (Tensor.__getitem__, Tensor.__setitem__)
    if isinstance(function, types.FunctionType) and function.__name__ not in ("split", "pad", "interpolate"):
        return NotImplemented

    def is_number(value: Any) -> bool:
        is_scalar = (
            isinstance(value, Tensor) and value is not first and (value.numel() == 1 if is_factory else not value.dim())
        )
        return (
            is_scalar
            and not value.requires_grad
            and not (is_index and (value.dtype is torch.bool or value is args[-1] is not args[1]))
        )

    if not any(map(is_number, tensors_among((args, kwargs)))) or isinstance(function, torch_compat.OPS):
        return NotImplemented
    args, kwargs = map_arguments(lambda each: each.item() if is_number(each) else each, (args, dict(kwargs)))
    return function(*args, **kwargs)


def _with_positions(recorder: "Recorder", function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if function in (torch.masked_select, Tensor.masked_select):
        tensor, mask = torch.broadcast_tensors(*tensors_among((args, kwargs)))
        return tensor.reshape(-1)[mask.reshape(-1)]
    index = args[1] if function is Tensor.__getitem__ else ()
    parts = index if type(index) is tuple else (index,)
    is_mask = [isinstance(each, Tensor) and each.dtype in (torch.bool, torch.uint8) for each in parts]
    if not any(is_mask):
        return NotImplemented
    widths = [
        each.dim() if masks else each not in (None, ...) if not isinstance(each, Tensor) else 1
        for each, masks in zip(parts, is_mask, strict=True)
    ]
    dim, positions = 0, list[Any]()
    for part, masks, width in zip(parts, is_mask, widths, strict=True):
        if masks and tuple(part.shape) != (own := tuple(args[0].shape[dim : dim + width])):
            raise IndexError(
                f"The shape of the mask {list(part.shape)} does not match that of the indexed tensor, {list(own)}"
            )
        positions += [part] if not masks else part.nonzero(as_tuple=True) if width else [bool(part)]
        dim += args[0].dim() - sum(widths) if part is ... else width
    return args[0][tuple(positions)]


def _with_repeats(recorder: "Recorder", function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    given = dict(zip(("input", "repeats", "dim"), args, strict=False)) | dict(kwargs)
    if function not in _REPEATS or not isinstance(given.get("repeats"), Tensor) or "input" not in given:
        return NotImplemented
    tensor, dim = (given["input"].flatten(), 0) if given.get("dim") is None else (given["input"], given["dim"])
    return tensor.index_select(dim, torch.repeat_interleave(given["repeats"].expand(tensor.shape[dim])))


def pack(recorder: "Recorder", padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """The data and the batch sizes of a packed sequence."""
    with recorder:
        shape = padded.shape[:2]
    sizes = recorder.values.of(lengths)
    with recorder.paused():
        rows, batch_sizes = torch_compat.PACK(torch.arange(shape.numel()).view(shape), sizes.cpu(), batch_first)
    with recorder:
        return padded.flatten(0, 1)[recorder.own(rows)], recorder.own(batch_sizes)


def pad(recorder: "Recorder", data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, length: int) -> Any:
    """The padded form of a packed sequence, and its lengths."""
    sizes = recorder.values.of(batch_sizes)
    with recorder.paused():
        rows, lengths = torch_compat.PAD(torch.arange(int(sizes.sum())), sizes.cpu(), batch_first, -1, length)
    with recorder:
        is_padding = (recorder.own(rows) < 0)[(..., *[None] * (data.dim() - 1))]
        return data[rows].masked_fill(is_padding, fill), recorder.own(lengths)
