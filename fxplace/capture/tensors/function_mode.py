"""The `TorchFunctionMode` of a trace. It keeps ops on one device, and intercepts reads of a tensor's value."""

import functools
import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fxplace.capture.python.authorship import Author, asker, author_of_file, current_line, step_frames
from fxplace.capture.python.patches import Patches
from fxplace.capture.recorder import Recorder
from fxplace.capture.stand_ins import scalars
from fxplace.capture.tensors import fused_rnn, stock_functions
from fxplace.capture.tensors.causal_masks import CausalMasks
from fxplace.capture.tensors.data_sizes import DataSizes
from fxplace.core import torch_compat
from fxplace.core.script import Apply, Constant, Stored
from fxplace.core.sizes import varies

_GRAD: Any = Tensor.grad
_DATA: Any = Tensor.data
_DEVICE_MOVES = (Tensor.cpu, Tensor.cuda, Tensor.xpu, Tensor.pin_memory)
_SPLITS = (torch.split, Tensor.split, torch.split_with_sizes, Tensor.split_with_sizes)
_CHOOSE_A_LAYOUT = {
    *("linear", "matmul", "__matmul__", "einsum", "scaled_dot_product_attention", "multi_head_attention_forward"),
    *("embedding", "layer_norm", "group_norm", "cross_entropy", "contiguous", "reshape", "flatten"),
}


class FunctionMode(TorchFunctionMode):
    def __init__(self, recorder: Recorder, patches: Patches, data_sizes: DataSizes) -> None:
        super().__init__()
        self._data_sizes = data_sizes
        self._recorder = recorder
        self._patches = patches
        self._device = recorder.fakes.device
        self._causal_masks = CausalMasks(recorder)
        self.has_spent_history = False
        """Whether a backward has run, other than one that only adds to the forward, as a gradient penalty's does."""
        self.has_hooked = False
        self._handlers: dict[Any, Any] = {
            Tensor.to: self._to,
            Tensor.item: self._item,
            Tensor.unbind: data_sizes.unbind,
            F.ctc_loss: stock_functions.ctc_loss,
            torch_compat.PACK: stock_functions.pack,
            torch_compat.PAD: stock_functions.pad,
            Tensor.__float__: lambda tensor: float(self._item(tensor)),
            Tensor.__int__: lambda tensor: int(self._item(tensor)),
            Tensor.__format__: self._format,
            Tensor.__repr__: lambda tensor, **_: self._format(tensor, None),
            Tensor.data_ptr: self._data_ptr,
            Tensor.numpy: self._numpy,
            Tensor.__array__: self._numpy,
            _GRAD.__get__: self._get_grad,
            _GRAD.__set__: self._set_grad,
            _GRAD.__delete__: lambda tensor: self._set_grad(tensor, None),
            _DATA.__set__: self._set_data,
        }
        for rank, pool in ((1, F.adaptive_avg_pool1d), (2, F.adaptive_avg_pool2d)):
            self._handlers[pool] = functools.partial(_adaptive_pool, pool, rank)
        self._handlers |= dict.fromkeys(_DEVICE_MOVES, lambda tensor, *_, **__: tensor)
        self._handlers |= dict.fromkeys((torch.allclose, Tensor.allclose), _allclose)
        self._handlers |= dict.fromkeys((Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero), _is_nonzero)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._patches.is_listening:
            return function(*args, **kwargs)
        is_last_backward = function is torch.autograd.grad and not kwargs.get("create_graph")
        self.has_spent_history |= is_last_backward or function in (Tensor.backward, torch.autograd.backward)
        self.has_hooked |= function is Tensor.register_hook
        if function in self._handlers:
            self._recorder.is_making_host_tensor = False
            return self._handlers[function](*args, **kwargs)
        self._recorder.is_making_host_tensor = self._device.type != "cpu" and _makes_host_tensor(function, kwargs)
        if (function in torch_compat.factory_functions() or "device" in kwargs) and str(kwargs.get("device")) != "meta":
            kwargs = {**kwargs, "device": self._device}
        if function is torch.zeros:  # An RNN sizes its first state by a packed sequence's first batch.
            args = [int(each) if isinstance(each, Tensor) else each for each in args]
        if (parts := self._by_counts(function, args, kwargs)) is not None:
            return parts
        if function in (torch.tensor, torch.as_tensor) and args and _is_list_of_traced(args[0]):
            return _stacked(args[0], kwargs.get("dtype")).requires_grad_(kwargs.get("requires_grad", False))
        if scalars.has_symbolic(args, kwargs):
            return scalars.call_with_numbers(function, args, kwargs)
        name = getattr(function, "__name__", "")
        if name in fused_rnn.MODES and not kwargs:
            return fused_rnn.trace_rnn(name, *args)
        if function is F.scaled_dot_product_attention:
            args, kwargs = self._without_causal_mask(args, kwargs)
        if name in _CHOOSE_A_LAYOUT:
            with self._recorder.fakes.sizes.environment.choosing_layout():
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _by_counts(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if function is Tensor.__getitem__:
            return self._data_sizes.rows(*args)
        if function is Tensor.__setitem__:
            return self._data_sizes.assign(*args)
        if function in _SPLITS and len(args) > 1 and isinstance(args[1], list | tuple):
            return self._data_sizes.split(args[0], args[1], args[2] if args[2:] else kwargs.get("dim", 0))
        return None

    def _without_causal_mask(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        given = dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args, strict=False)) | kwargs
        if given.get("attn_mask") is None or given.get("is_causal"):
            return args, kwargs
        with self._patches.paused():
            is_causal = self._causal_masks.is_causal(given["attn_mask"], given["query"], given["key"])
        return ((), given | {"attn_mask": None, "is_causal": True}) if is_causal else (args, kwargs)

    def _to(self, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if args and isinstance(args[0], str | int | torch.device):
            args = (self._device, *args[1:])
        result: Tensor = tensor.to(*args, **({**kwargs, "device": self._device} if "device" in kwargs else kwargs))
        return result

    def _item(self, tensor: Tensor) -> Any:
        if not isinstance(tensor, torch_compat.FakeTensor):
            self._recorder.refuse_hidden(tensor)
        return self._recorder.item(tensor) if tensor.constant is None else tensor.item()

    def _format(self, tensor: Tensor, spec: str | None) -> str:
        stored = Stored(self._recorder.store(tensor.detach().clone()))
        return self._recorder.texts.defer(
            Apply(repr, (stored,)) if spec is None else Apply(format, (stored, Constant(spec)))
        )

    def _data_ptr(self, tensor: Tensor) -> int:
        """It serves to tell tied weights."""
        fake_input, slot = self._recorder.fakes.find(tensor), self._recorder.fakes.slot_of(tensor)
        if asker() is Author.TORCH:
            return tensor.data_ptr()
        if slot is None or fake_input is None or fake_input.real.is_meta:
            self._recorder.refuse(
                "the step uses the address of a tensor that has none yet", "Compare with `is` or `id`."
            )
        return self._recorder.assume_of_slot(slot, Tensor.data_ptr)

    def _numpy(self, *_: Any, **__: Any) -> None:
        self._recorder.refuse(
            "the step turns a tensor into a NumPy array", "Return the tensor, and convert it outside."
        )

    def _get_grad(self, tensor: Tensor) -> Tensor | None:
        if fake_input := self._recorder.fakes.find(tensor):
            fake_input.note_grad_read()
        elif not isinstance(tensor, torch_compat.FakeTensor):
            self._recorder.refuse_hidden(tensor)
        return tensor.grad

    def _set_grad(self, tensor: Tensor, grad: Tensor | None) -> None:
        if fake_input := self._recorder.fakes.find(tensor):
            fake_input.note_grad_assigned()
        elif not isinstance(tensor, torch_compat.FakeTensor):
            self._recorder.refuse_hidden(tensor)
        tensor.grad = grad

    def _set_data(self, tensor: Tensor, value: Tensor) -> None:
        """Traced as a copy. Cutting the trace later makes sure that nothing can tell the difference."""
        if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
            self._recorder.refuse("`.data = ...` changes a tensor's shape or dtype", "Do that outside the step.")
        written = tensor.data.copy_(value.detach())
        self._recorder.data_assignments.append((self._recorder.node_of(written), current_line()))

    def make_autocast(self, original: Any, context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
        """Whichever device the user's autocast names, it is meant for the one that the model is traced on."""
        if device_type != self._device.type:
            enabled = args[1] if len(args) > 1 else kwargs.get("enabled", True)
            frame = next(frame for frame in step_frames() if not frame.f_globals["__name__"].startswith("fxplace"))
            # Checkpointing restores the state of two device types, one of which is just off.
            if enabled or author_of_file(frame.f_code.co_filename) is not Author.TORCH:
                if not args and kwargs.get("dtype") is None:
                    kwargs["dtype"] = torch.get_autocast_dtype(device_type)
                device_type = self._device.type
        original(context, device_type, *args, **kwargs)

    def branch_on_size(self, original: Any, condition: torch.SymBool) -> bool:
        """As in `if selected.numel() > 0`."""
        try:
            return bool(original(condition))
        except torch_compat.GuardOnDataDependentSymNode:
            outcome = bool(torch.full((), torch.sym_ite(condition, 1, 0), dtype=torch.int64))
        with self._patches.paused():
            torch_compat.assume(condition if outcome else torch.sym_not(condition))
        return outcome

    def size_arithmetic(self, original: Any, *operands: Any) -> Any:
        """It runs none of the step's code, and hundreds of calls in torch and sympy that are slow to listen to."""
        with self._patches.paused():
            return original(*operands)

    def data_parallel(self, original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if len(wrapper.device_ids) > 1:
            self._recorder.refuse(
                "the model is wrapped in `DataParallel`, which places it by itself",
                "Use the model inside. Hugging Face's Trainer does not wrap a model that has an `hf_device_map`.",
            )
        return original(wrapper, *args, **kwargs)

    def convert_module(self, _: object, module: nn.Module, convert: Any, recurse: bool = True) -> nn.Module:
        if any(convert(tensor) is not tensor for tensor in (*module.parameters(), *module.buffers())):
            self._recorder.refuse("the step changes a module's dtype or layout", "Convert it once, outside the step.")
        return module


def _makes_host_tensor(function: Any, kwargs: dict[str, Any]) -> bool:
    if function not in torch_compat.factory_functions():
        return False
    return str(torch_compat.default_device() if kwargs.get("device") is None else kwargs["device"]) == "cpu"


def _is_asked_by_torch() -> bool:
    """Whose code called the patch that calls this."""
    return author_of_file(sys._getframe(3).f_code.co_filename) is Author.TORCH


def as_plain_number(method: str, original: Any, size: Any, *args: Any) -> Any:
    """As a key or as text, a symbol would not stand for its value. So the value becomes an assumption."""
    if _is_asked_by_torch() or not varies(size):
        return original(size, *args)
    return getattr(size.node.pytype(size), method)(*args)


def size_attribute(original: Any, size: Any, name: str) -> Any:
    """Makes `isinstance(size, int)` hold in the step's own code."""
    return size.node.pytype if name == "__class__" and not _is_asked_by_torch() else original(size, name)


def _adaptive_pool(pool: Any, rank: int, input: Tensor, output_size: Any) -> Tensor:
    """Global pooling is a mean. torch's own adds an `as_strided` for channels-last, which cannot be split."""
    is_global = output_size in (1, (1,) * rank, [1] * rank)
    return input.mean(tuple(range(-rank, 0)), keepdim=True) if is_global else pool(input, output_size)


def _is_list_of_traced(data: object) -> bool:
    leaves = torch_compat.tree_leaves(data) if isinstance(data, list | tuple) else []
    return any(isinstance(each, Tensor) or scalars.is_symbolic(each) for each in leaves)


def _stacked(data: Any, dtype: torch.dtype | None) -> Tensor:
    """`torch.tensor` would read the values of a list's members."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(each, dtype) for each in data])
    if isinstance(data, Tensor):
        return data.detach().reshape(()).to(dtype or data.dtype)
    dtype = dtype or torch.result_type(data.__class__(1), data.__class__(1))
    return data.as_tensor(dtype) if scalars.is_symbolic(data) else torch.full((), data, dtype=dtype)


def _is_nonzero(tensor: Tensor) -> bool:
    """A path is kept for each outcome, and a float would have one for each value."""
    return bool(tensor.ne(0) if tensor.is_floating_point() or tensor.is_complex() else tensor)


def _allclose(*args: Any, **kwargs: Any) -> bool:
    return bool(torch.isclose(*args, **kwargs).all())
