"""Modes, ambient settings and the calls that the recorder intercepts."""

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import OpOverload
from torch.utils._device import DeviceContext

OPS = (OpOverload, torch._ops.OpOverloadPacket)
SET_GRAD_ENABLED = torch._C._set_grad_enabled
SCRIPTED = (torch._C.ScriptFunction, torch._C.ScriptMethod)
_checkpointing = importlib.import_module("torch.utils.checkpoint")
_GENERATOR = "_checkpoint_without_reentrant_generator"
CHECKPOINT = (_checkpointing, f"{_GENERATOR}_impl" if hasattr(_checkpointing, f"{_GENERATOR}_impl") else _GENERATOR)
_PROFILER_OPS = (torch.ops.profiler._record_function_enter_new, torch.ops.profiler._record_function_exit)
BOOKKEEPING = (
    *(torch._C._nn._parse_to, torch._has_compatible_shallow_copy_type, Tensor._is_view, *_PROFILER_OPS),
    *(getattr(packet, name) for packet in _PROFILER_OPS for name in packet.overloads()),
)
"""A function mode is told of these, and they compute nothing."""
TRANSFORM_INPUTS = (
    (importlib.import_module("torch._functorch.vmap"), "_add_batch_dim"),
    (importlib.import_module("torch._functorch.eager_transforms"), "_wrap_for_grad"),
)
MAKE_DUAL = torch._make_dual
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
without_transforms = temporarily_clear_interpreter_stack
function_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack
count_dispatch_modes = torch._C._len_torch_dispatch_stack
follows_subclasses = torch._C._is_torch_function_enabled
is_deterministic = torch._C._get_deterministic_algorithms
_top_saved_tensor_hooks = torch._C._autograd._top_saved_tensors_default_hooks
_AUTOCAST_TYPES = ("cuda", "xpu", "mps", "privateuseone", "cpu")


def hollow_tensor(
    kind: type, shape: torch.Size, strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Any:
    """With no memory. Asking for its address raises, where it would give 0."""
    tensor: Tensor = Tensor._make_wrapper_subclass(kind, shape, strides, None, None, dtype, torch.strided, device)
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor


def swap_contents(first: Tensor, second: Tensor) -> None:
    torch._C._swap_tensor_impl(first, second)


def restride(hollow: Tensor, shape: torch.Size, strides: Sequence[int]) -> None:
    """Unlike `swap_contents`, it also reaches C++ code that holds the tensor, such as a wrapper of `vmap`."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        hollow.as_strided_(shape, strides)


def is_autograd_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def collectives() -> list[Any]:
    names = "all_reduce all_gather all_gather_into_tensor broadcast reduce reduce_scatter_tensor all_to_all_single"
    return [getattr(torch.distributed, name) for name in names.split()] if torch.distributed.is_available() else []


@contextlib.contextmanager
def under_modes(function_mode: Any, dispatch_mode: Any) -> Iterator[None]:
    """The user's function modes still see each call first.

    Unlike the modes' own `with`, it copes with a Ctrl-C that has left the stack of function modes uneven.
    """
    outer = function_modes()
    try:
        with dispatch_mode:
            _push_function_modes(sorted([*_pop_function_modes(), function_mode], key=_is_users))
            try:
                yield
            finally:
                if dispatch_mode not in dispatch_modes():
                    torch._C._push_on_torch_dispatch_stack(dispatch_mode)
    finally:
        kept = [each for each in _pop_function_modes() if each is not function_mode]
        _push_function_modes(kept if len(kept) >= len(outer) else outer)


def _is_users(mode: object) -> bool:
    return not (isinstance(mode, DeviceContext) or type(mode).__module__.startswith("fxplace."))


def dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(at) for at in range(count_dispatch_modes())]


def _pop_function_modes() -> list[Any]:
    return [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())][::-1]


def _push_function_modes(modes: list[Any]) -> None:
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


class without_function_modes:
    def __enter__(self) -> None:
        self._modes = _pop_function_modes()

    def __exit__(self, *_: object) -> None:
        _push_function_modes(self._modes)


@contextlib.contextmanager
def without_modes(dispatch_mode: Any) -> Iterator[None]:
    """Turns off all function modes, and that dispatch mode with those inside it."""
    stack = dispatch_modes()
    inner = stack[stack.index(dispatch_mode) :] if dispatch_mode in stack else []
    for _ in inner:
        torch._C._pop_torch_dispatch_stack(None)
    try:
        with without_function_modes():
            yield
    finally:
        for mode in inner:
            torch._C._push_on_torch_dispatch_stack(mode)


def has_autocast_or_hooks() -> bool:
    return is_any_autocast_enabled() or _top_saved_tensor_hooks(True) is not None


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """That of this type of device, else that of any other."""
    kinds = (device_type, *_AUTOCAST_TYPES) if is_any_autocast_enabled() else ()
    return next((torch.get_autocast_dtype(kind) for kind in kinds if torch.is_autocast_enabled(kind)), None)


@contextlib.contextmanager
def autocast_as(device_type: str, dtype: torch.dtype | None) -> Iterator[None]:
    """Turns it on for this type of device alone, or off for all. The casts of weights that it has cached stay."""
    before = [(kind, torch.is_autocast_enabled(kind)) for kind in _AUTOCAST_TYPES]
    old_dtype = torch.get_autocast_dtype(device_type) if dtype else None
    try:
        for kind, _ in before:
            torch.set_autocast_enabled(kind, False)
        if dtype:
            torch.set_autocast_dtype(device_type, dtype)
            torch.set_autocast_enabled(device_type, True)
        yield
    finally:
        for kind, was_enabled in before:
            torch.set_autocast_enabled(kind, was_enabled)
        if old_dtype:
            torch.set_autocast_dtype(device_type, old_dtype)


@contextlib.contextmanager
def plain_autograd() -> Iterator[None]:
    """Grad is on, and inference mode, autocast and saved-tensor hooks are off."""
    hooks = []
    while pair := _top_saved_tensor_hooks(True):
        hooks.append(pair)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    try:
        with (
            torch.inference_mode(False),
            autocast_as("cpu", None) if is_any_autocast_enabled() else contextlib.nullcontext(),
        ):
            yield
    finally:
        for pair in reversed(hooks):
            torch._C._autograd._push_saved_tensors_default_hooks(*pair)


def wrap_custom_functions(wrap: Callable[[Any], Any]) -> bool:
    """Returns whether an alias of `apply` that was bound earlier goes through the wrapper too, as up to torch 2.13."""
    base: Any = torch.autograd.function._SingleLevelFunction
    base.apply = classmethod(wrap(lambda kind, *args, **kwargs: super(base, kind).apply(*args, **kwargs)))
    if isinstance(native := vars(torch.autograd.Function)["apply"], classmethod):  # It calls `super().apply`.
        return True

    def apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        return native(kind, *args, **kwargs)

    torch.autograd.Function.apply = classmethod(wrap(apply))  # type: ignore[method-assign, assignment]
    return False


def wrap_optimizer_steps(wrap: Callable[[Any], Any]) -> None:
    """Goes between each class's `step` and the hooks that torch runs around it, where no alias can bypass it."""

    def wrap_within(hooked: Any) -> Any:
        cell = hooked.__closure__[hooked.__code__.co_freevars.index("func")]
        cell.cell_contents = wrap(cell.cell_contents)
        return hooked

    base: Any = torch.optim.Optimizer
    add_hooks, kinds = base.profile_hook_step, [base]
    base.profile_hook_step = staticmethod(lambda step: wrap_within(add_hooks(step)))
    for kind in kinds:
        kinds += kind.__subclasses__()
    for hooked in {vars(kind)["step"] for kind in kinds if getattr(vars(kind).get("step"), "hooked", False)}:
        if "func" in hooked.__code__.co_freevars:  # A decorator may have copied the mark.
            wrap_within(hooked)


def current_stream_key() -> Any:
    return torch._C._cuda_getCurrentStream(-1)


def stream_with_key(key: Any) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=key[0], device_index=key[1], device_type=key[2])


def _flag(getter: str, setter: str, *which: str) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    return functools.partial(getattr(torch._C, getter), *which), functools.partial(getattr(torch._C, setter), *which)


_PRECISIONS = (("cuda", "matmul"), ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "matmul"))
_SWITCHES = ("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")
KERNEL_FLAGS = (
    *(_flag("_get_fp32_precision_getter", "_set_fp32_precision_setter", *which) for which in _PRECISIONS),
    *(_flag(f"_get_{name}", f"_set_{name}") for name in _SWITCHES),
    *(
        _flag(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}")
        for name in ("flash", "mem_efficient", "cudnn", "math")
    ),
    *(
        (getattr(torch._C, f"_get_{name}"), lambda pair, name=name: getattr(torch._C, f"_set_{name}")(*pair))
        for name in (f"cublas_allow_{each}_reduced_precision_reduction" for each in ("fp16", "bf16"))
    ),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
)
"""How to read and to set each."""


@contextlib.contextmanager
def older_tf32_flags_as(flags: Sequence[Any]) -> Iterator[None]:
    """torch raises where its two ways to allow TF32 disagree. Setting the older one sets the newer ones too."""
    newer = [(put, read()) for read, put in KERNEL_FLAGS[: len(_PRECISIONS)]]
    matmul, cudnn = "highest", True
    with contextlib.suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with contextlib.suppress(RuntimeError):
        cudnn = torch._C._get_cudnn_allow_tf32()
    try:
        torch.set_float32_matmul_precision(
            "medium" if flags[3] == "bf16" else "high" if flags[0] == "tf32" else "highest"
        )
        torch._C._set_cudnn_allow_tf32(flags[1] == "tf32")
        for (put, _), value in zip(newer, flags, strict=False):
            put(value)
        yield
    finally:
        torch.set_float32_matmul_precision(matmul)
        torch._C._set_cudnn_allow_tf32(cudnn)
        for put, value in newer:
            put(value)
