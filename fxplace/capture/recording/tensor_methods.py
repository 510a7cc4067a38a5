"""The torch functions that are not simply recorded. Each handler runs with the recorder's mode off."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fxplace.capture.calls import portable
from fxplace.capture.calls.forms import tensors_among
from fxplace.capture.libraries import flex, sparse_tables
from fxplace.capture.questions import data_shapes
from fxplace.capture.recording import flushing, transforms
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.core import torch_compat
from fxplace.core.wrappers import is_wrapper

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

Handler = Callable[["Recorder", Any, Any, dict[str, Any]], Any]
HANDLERS: dict[Any, Handler] = {}
_ATTRIBUTES = {name: each for name, each in vars(torch_compat.TensorBase).items() if hasattr(each, "__set__")}
_VIEW_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag")


def _handles(*functions: Any) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


def _getters(*names: str) -> list[Any]:
    return [_ATTRIBUTES[name].__get__ for name in names if name in _ATTRIBUTES]


def _methods(names: str) -> list[Any]:
    return [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]


# What a tensor is


@_handles(
    *_getters(*_ATTRIBUTES.keys() - _VIEW_ATTRIBUTES),
    *(each.__set__ for name, each in _ATTRIBUTES.items() if name not in _VIEW_ATTRIBUTES),
    *_methods("dim stride is_contiguous is_floating_point is_complex element_size is_inference is_pinned is_shared"),
    *(torch.is_floating_point, torch.is_complex, torch.device, *torch_compat.BOOKKEEPING),
)
def _plain(_: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with torch_compat.without_subclasses():
        return function(*args, **kwargs)


@_handles(*_getters("shape", "nbytes"), *_methods("size numel __len__"), torch.numel)
def _size(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A number that Python passes to an op later on may follow from it."""
    tensor, tape = args[0], recorder.tape
    if (
        id(tensor) in recorder.arguments
        or id(tensor) in recorder.made
        or (type(tensor) is Placeholder and tensor._tape is tape)
    ):
        tape.measured.setdefault(recorder.ref_of(tensor), len(tape.numbers))
    return _plain(recorder, function, args, kwargs)


@_handles(*_getters("device"))
def _device(recorder: "Recorder", *_: Any) -> torch.device:
    return recorder.device


def _is_on(kind: str) -> Handler:
    return lambda recorder, *_: recorder.device.type == kind


HANDLERS |= {_getters(f"is_{kind}")[0]: _is_on(kind) for kind in ("cpu", "cuda", "xpu", "mps", "meta")}
HANDLERS[Tensor.get_device] = lambda recorder, *_: -1 if recorder.device.index is None else recorder.device.index
HANDLERS |= dict.fromkeys(_methods("cpu cuda xpu pin_memory"), lambda _, __, args, ___: args[0])


@_handles(Tensor.to)
def _to(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """A tensor that is only sent to a device is no input. A metric sends all that it has ever kept, on every call."""
    if type(tensor := args[0]) is not Placeholder and len(args) < 5 and not kwargs.keys() & {"copy", "memory_format"}:
        given = (*args[1:], *kwargs.values())
        own = None if is_wrapper(type(tensor)) else tensor.dtype  # Naming its dtype may unpack a wrapper.
        is_plain = all(each is own or each is None or type(each) in (torch.device, bool) for each in given)
        if is_plain and [type(each) for each in given].count(bool) < 2:  # The second would be `copy`.
            return tensor
    return recorder.record(function, args, kwargs)


@_handles(Tensor.storage_offset, Tensor.is_conj, torch.is_conj, Tensor.is_neg)
def _of_a_view(recorder: "Recorder", function: Any, args: Any, _: Any) -> Any:
    if type(args[0]) is not Placeholder:
        return function(*args)
    tape, ref = args[0]._tape, args[0]._ref
    with recorder.paused():
        found, root = tape.input_behind(ref), tape.layouts[tape.storages[ref]]
        start = (
            found.tensor if found else torch.empty_strided(root.shape, root.strides, dtype=root.dtype, device="meta")
        )
        return function(flushing.view_of(start, tape, ref))


@_handles(torch_compat.SET_GRAD_ENABLED)
def _set_grad_enabled(recorder: "Recorder", function: Any, args: Any, _: Any) -> None:
    recorder.had_grad = args[0]
    function(*args)


# Its values


@_handles(
    *_methods("item tolist __bool__ is_nonzero __int__ __float__ __complex__ __index__ __format__ __repr__"),
    torch.is_nonzero,
)
def _value(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    value = recorder.values.of(args[0])
    with recorder.paused():
        answer = function(value, *args[1:], **kwargs)
    for each in answer if type(answer) is list else [answer]:
        if type(each) is int and each > 1:
            recorder.tape.counts.setdefault(each, len(recorder.tape.numbers))
    return answer


@_handles(Tensor.equal, torch.equal, Tensor.allclose, torch.allclose, Tensor.__contains__)
def _comparison(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Only the verdict has to be fetched."""
    with recorder:
        if function is Tensor.__contains__:
            return bool((args[0] == args[1]).any())
        if function in (Tensor.equal, torch.equal):
            return args[0].shape == args[1].shape and bool(torch.eq(*args).all())
        return bool(torch.isclose(*args, **kwargs).all())


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with recorder:
        if args[0].requires_grad and torch.is_grad_enabled() and not kwargs.get("force"):
            raise RuntimeError("Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.")
    lent = recorder.arrays.lend(args[0])
    with recorder.paused():
        return function(lent, *args[1:], **kwargs)


# Its memory


@_handles(
    *_methods(
        "data_ptr const_data_ptr untyped_storage storage __dlpack__ __reduce_ex__ share_memory_ set_ apply_ map_"
    ),
    Tensor.is_set_to,
    Tensor.__cuda_array_interface__.__get__,
)
def _memory(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return recorder.run_for_real(function, args, kwargs)


@_handles(Tensor.__deepcopy__)
def _deepcopy(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    with recorder:
        if type(args[0]) is Placeholder and not args[0].requires_grad:
            return args[0].clone()
    return _memory(recorder, function, args, kwargs)


@_handles(portable.SET_DATA)
def _set_data(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    tensor, value = args
    with recorder:
        is_like_a_copy = type(value) is Placeholder and (tensor.shape, tensor.dtype) == (value.shape, value.dtype)
    if value is not tensor:  # As in `module.to(device)`.
        recorder.record(function, args) if is_like_a_copy else _memory(recorder, function, args, kwargs)


@_handles(Tensor.record_stream)
def _record_stream(recorder: "Recorder", function: Any, args: Any, _: Any) -> None:
    recorder.streams.after_flush(lambda: args[0].is_cuda and function(*args))


# New tensors


@_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function is Tensor.new_tensor:
        with recorder:
            kwargs = {"device": recorder.device} | kwargs | {"dtype": kwargs.get("dtype") or args[0].dtype}
        function, args = torch.tensor, args[1:]
    kwargs = dict(kwargs)
    data, dtype = args[0] if args else kwargs.pop("data"), args[1] if args[1:] else kwargs.get("dtype")
    if isinstance(data, Tensor):
        return recorder.record(function, (data, *args[1:]), kwargs)
    is_for_host = str(kwargs.get("device") or "cpu") == "cpu"
    if type(data) in (int, float, bool) or tensors_among(data):
        with recorder:
            made = _stacked(data, dtype)
    elif type(data) is list and not data and not is_for_host:  # As each layer of a KV cache starts. It needs no copy.
        made = recorder.record(torch.zeros, (0,), {"dtype": dtype})
    else:
        with recorder.paused():
            made = function(data, dtype=dtype, device="cpu")
        if function is torch.tensor or not isinstance(data, np.ndarray):
            recorder.own(made)
        made = made if is_for_host else recorder.record(Tensor.clone, (made,))
    with recorder:
        return made.requires_grad_() if kwargs.get("requires_grad") else made


def _stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    """As ops, so that nothing is fetched, and a number that changes is an input."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(each, dtype) for each in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    return torch.full((), data, dtype=dtype)


@_handles(Tensor.new)
def _new(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    has_data = len(args) == 2 and type(args[1]) in (list, tuple, np.ndarray)
    return (
        _from_data(recorder, Tensor.new_tensor, args, kwargs) if has_data else recorder.record(function, args, kwargs)
    )


@_handles(Tensor.__getitem__, Tensor.__setitem__)
def _index(recorder: "Recorder", function: Any, args: Any, _: Any) -> Any:
    """A list of positions is data, and no part of the program."""
    index = args[1]
    if type(index) is list or (type(index) is tuple and list in map(type, index)):

        def as_data(part: Any) -> Any:
            is_flat = type(part) is list and part and all(isinstance(each, int | np.integer) for each in part)
            return recorder.own(torch.tensor(part)) if is_flat else part

        with recorder.paused():
            args = (args[0], as_data(index) if type(index) is list else tuple(map(as_data, index)), *args[2:])
    return recorder.record(function, args)


HANDLERS[torch_compat.FLEX_ATTENTION] = flex.attend
HANDLERS |= dict.fromkeys((F.embedding, F.embedding_bag), sparse_tables.look_up)
HANDLERS[torch_compat.PACK] = lambda recorder, _, args, __: data_shapes.pack(recorder, *args)
HANDLERS[torch_compat.PAD] = lambda recorder, _, args, __: data_shapes.pad(recorder, *args)


# Autograd


@_handles(*_getters("requires_grad", "is_leaf"))
def _flag(recorder: "Recorder", function: Any, args: Any, _: Any) -> Any:
    if type(args[0]) is not Placeholder:
        return function(*args)
    return getattr(recorder.layout_of(args[0]), function.__self__.__name__)


@_handles(_ATTRIBUTES["requires_grad"].__set__, Tensor.requires_grad_)
def _set_requires_grad(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    tensor, value = args[0], bool(args[1] if args[1:] else kwargs.get("requires_grad", True))
    if type(tensor) is Placeholder or id(tensor) in recorder.tape.refs:
        recorder.record(Tensor.requires_grad_, (tensor, value))
    if type(tensor) is not Placeholder:
        tensor.requires_grad_(value)
    return tensor if function is Tensor.requires_grad_ else None  # torch never frees what a setter returns.


_GRAD = _ATTRIBUTES["grad"]
HANDLERS |= {
    _GRAD.__get__: lambda recorder, _, args, __: recorder.gradients.get(args[0]),
    _GRAD.__set__: lambda recorder, _, args, __: recorder.gradients.assign(*args),
    _GRAD.__delete__: lambda recorder, _, args, __: recorder.gradients.assign(args[0], None),
    _ATTRIBUTES["grad_fn"].__get__: lambda recorder, _, args, __: recorder.gradients.node_of(args[0]),
    _ATTRIBUTES["retains_grad"].__get__: lambda recorder, _, args, __: recorder.gradients.retains(args[0]),
    Tensor.retain_grad: lambda recorder, _, args, __: recorder.gradients.retain(args[0]),
    Tensor.register_hook: lambda recorder, _, args, __: recorder.gradients.add_hook(args[0], args[1], False),
    Tensor.register_post_accumulate_grad_hook: lambda recorder, _, args, __: recorder.gradients.add_hook(
        args[0], args[1], True
    ),
}


@_handles(Tensor.backward, torch.autograd.backward, torch.autograd.grad)
def _backward(recorder: "Recorder", function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def listed(value: Any) -> list[Any]:
        return [] if value is None else [value] if isinstance(value, Tensor) else list(value)

    is_functional = function is torch.autograd.grad
    roots, inputs = listed(args[0]), listed(args[1] if is_functional else kwargs.get("inputs"))
    if kwargs.get("is_grads_batched") or not all(isinstance(each, Tensor) for each in (*roots, *inputs)):
        recorder.refuse("this form of backward cannot be recorded", "Pass plain tensors, one gradient at a time.")
    if any(map(torch_compat.is_transformed, roots)):  # The function that `vjp` returns.
        return transforms.leave_to_torch(recorder, function, args, kwargs)
    given = next((kwargs[name] for name in ("gradient", "grad_tensors", "grad_outputs") if name in kwargs), None)
    creates = bool(kwargs.get("create_graph"))
    retains = creates if kwargs.get("retain_graph") is None else bool(kwargs["retain_graph"])
    grads = recorder.gradients.backward(
        roots, listed(given) or [None] * len(roots), inputs, is_functional, retains, creates
    )
    if not is_functional:
        return None
    if any(each is None for each in grads) and not (kwargs.get("allow_unused") or kwargs.get("materialize_grads")):
        raise RuntimeError(
            "One of the differentiated Tensors appears to not have been used in the graph. Set allow_unused=True if "
            "this is the desired behavior."
        )
    with recorder:
        pairs = zip(grads, inputs, strict=True)
        return tuple(
            torch.zeros_like(x) if grad is None and kwargs.get("materialize_grads") else grad for grad, x in pairs
        )


@_handles(torch_compat.MAKE_DUAL)
def _make_dual(recorder: "Recorder", *_: Any) -> None:
    recorder.refuse("the step makes a dual tensor, whose tangent a plan would drop", "Use `torch.func.jvp`.")


@_handles(*torch_compat.collectives())
def _collective(recorder: "Recorder", *_: Any) -> None:
    recorder.refuse(
        "the step calls torch.distributed itself", "Drop DDP and the collectives, and list ranks in `devices`."
    )


_FACTS = (_size, _device, _value, _numpy, _flag, _set_requires_grad)
ABOUT_ONE_TENSOR = {
    *(function for function, handler in HANDLERS.items() if handler in _FACTS),
    *_getters("dtype", "ndim", "layout"),
    *(_GRAD.__get__, _GRAD.__set__, _GRAD.__delete__, _ATTRIBUTES["grad_fn"].__get__, Tensor.backward),
    *(Tensor.retain_grad, Tensor.register_hook, Tensor.register_post_accumulate_grad_hook),
    *_methods("cpu cuda xpu pin_memory"),
}
"""What only the recorder knows of a placeholder. A transform has no say in these, unless it has wrapped the tensor."""
