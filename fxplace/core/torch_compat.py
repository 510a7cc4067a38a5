"""Everything private or experimental that fxplace takes from torch, so that an upgrade has one place to look."""

import contextlib
import copy
import functools
import importlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch import _foreach_add_ as add_each_
from torch import _foreach_copy_ as copy_each_
from torch._C import _current_autograd_node as current_autograd_node
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import with_effects
from torch._library.utils import Kernel
from torch._ops import OpOverload
from torch._prims_common import make_contiguous_strides_for as contiguous_strides
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode, make_fx, track_tensor_tree
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
)
from torch.utils._device import _device_constructors as factory_functions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

from fxplace.config import pinning

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "FloorDiv",
    "GuardOnDataDependentSymNode",
    "OpOverload",
    "ShapeEnv",
    "SymNode",
    "TorchDispatchMode",
    "add_each_",
    "contiguous_strides",
    "copy_each_",
    "current_autograd_node",
    "enable_python_dispatcher",
    "factory_functions",
    "make_fx",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "with_effects",
]


# Ops and their dispatch


def schema_of(op: Any) -> Any:
    return op._schema


def overload_of_custom_op(definition: Any) -> Any:
    """Anything but what `torch.library.custom_op` returns is left as it is."""
    return getattr(definition, "_opoverload", definition)


def python_kernel_of(op: Any) -> Any:
    """The function that `torch.library.custom_op` has made it from, if any."""
    return getattr(torch._library.custom_ops.OPDEFS.get(op._name), "_init_fn", None)


def overload_name(op: Any) -> str:
    return str(op._overloadname)


def resolve_overload(packet: Any, args: Any, kwargs: Any) -> OpOverload | None:
    try:
        name = torch._C._jit_resolve_packet(packet._qualified_op_name, *args, **kwargs)
    except RuntimeError:
        return None
    overload: OpOverload = getattr(packet, name)
    return overload


@functools.cache
def has_kernel(op: OpOverload, device_type: str) -> bool:
    is_private = device_type == torch._C._get_privateuse1_backend_name()
    key = "PrivateUse1" if is_private else torch._C._dispatch_key_for_device(device_type)
    return not torch._C._dispatch_has_kernel(op.name()) or bool(
        torch._C._dispatch_has_computed_kernel_for_dispatch_key(op.name(), key)
    )


def has_effect(op: Any) -> bool:
    return importlib.import_module("torch._higher_order_ops.effects")._get_effect(op) is not None


def decomposition(op: Any) -> Callable[..., Any]:
    return importlib.import_module("torch._decomp").decomposition_table[op]  # type: ignore[no-any-return]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def below_autograd() -> contextlib.AbstractContextManager[Any]:
    """Skip autograd's kernels and its view tracking: the graph already holds the backward."""
    return torch._C._AutoDispatchBelowADInplaceOrView()


def without_decompositions() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisablePythonDispatcher()


@contextlib.contextmanager
def with_plain_dispatch() -> Iterator[None]:
    """Bring back autograd's kernels, which a running task skips."""
    keys = torch._C.DispatchKeySet
    default_in = keys(torch.DispatchKey.BackendSelect) | keys(torch.DispatchKey.ADInplaceOrView)
    with torch._C._ForceDispatchKeyGuard(default_in, keys(torch.DispatchKey.Undefined)), without_autocast():
        yield


# Tracing

ONE_TRACE_AT_A_TIME = threading.RLock()
"""torch's tracers, and a capture, patch classes that every thread shares."""
TRACE_ONLY_ERRORS = (
    GuardOnDataDependentSymNode,
    *(
        getattr(importlib.import_module("torch._subclasses.fake_tensor"), f"{name}Exception")
        for name in ("DataDependentOutput", "DynamicOutputShape", "UnsupportedOperator", "UnsupportedFakeTensor")
    ),
)


def is_tracing() -> bool:
    """Or recording."""
    return (
        pinning.listener.get() is not None
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


@contextlib.contextmanager
def outside_trace() -> Iterator[None]:
    """Run real tensor code from within a trace."""
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        yield


def current_tracer() -> Any:
    mode = get_proxy_mode()
    assert mode is not None
    return mode.tracer


def add_trace_input(tracer: Any, tensor: Tensor) -> fx.Node:
    """Make `tensor` an input of a `make_fx` trace that is already under way."""
    proxy = tracer.create_proxy("placeholder", f"input_{len(tracer.graph.nodes)}", (), {})
    track_tensor_tree(tensor, proxy, constant=None, tracer=tracer)
    node: fx.Node = proxy.node
    return node


def traced_node(tracer: Any, tensor: Tensor) -> fx.Node | None:
    """The node that holds the present value of `tensor`."""
    tracked = tracer.tensor_tracker.get(tensor)
    return None if tracked is None else tracked.proxy.node


def track(tracer: Any, tensor: Tensor, node: fx.Node) -> None:
    """The tracer must know its sizes already."""
    tracer.tensor_tracker[tensor] = _ProxyTensor(fx.Proxy(node, tracer), None)


def is_known_constant(tracer: Any, fake: Any) -> bool:
    """Whether the tracer, or the fake mode, works out its value as the trace goes."""
    return fake.constant is not None or tracer.tensor_tracker[fake].constant is not None


def device_of_fake(fake: Any) -> Any:
    """Its `device` goes through every mode."""
    return fake.fake_device


def maker_of_fakes(like: Any) -> Callable[[], Tensor]:
    """Each is a tensor of its own to autograd. They share the objects that stand for their sizes."""
    mode, device = like.fake_mode, like.fake_device
    with outside_trace(), without_decompositions(), below_autograd(), in_kernel_invocation_manager(mode):
        plain = torch.ops.aten.detach.default(like)

    def make() -> Tensor:
        with below_autograd():
            return FakeTensor(mode, plain, device)

    return make


def new_fake(mode: Any, shape: Any, strides: Any, offset: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Far quicker than asking the mode."""
    plain = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    if type(offset) is not int or offset:
        with mode.shape_env.suppress_guards():
            plain = plain.as_strided(shape, strides, offset)
    return FakeTensor(mode, plain, device)


def set_arguments(node: fx.Node, args: Any, kwargs: Any) -> None:
    node._update_args_kwargs(args, kwargs)


@contextlib.contextmanager
def quiet_fake_kernels() -> Iterator[None]:
    """One that fails logs its error before it raises it."""
    log = logging.getLogger(FakeTensor.__module__)
    was_disabled, log.disabled = log.disabled, True
    try:
        yield
    finally:
        log.disabled = was_disabled


def op_that_raised(error: BaseException) -> OpOverload | None:
    frames = [
        frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_code is OpOverload.__call__.__code__
    ]
    return frames[0].f_locals["self"] if frames else None


def is_from_fake_kernel(error: BaseException) -> bool:
    """Whether it came from what `register_fake` gave an op, or from the lack of that. Eager runs no such code."""
    return any(frame.f_code is Kernel.__call__.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def replaying_views() -> contextlib.AbstractContextManager[Any]:
    """Make the backward of a write through a view repeat the view's ops, not call `as_strided`, which cannot split."""
    return torch.autograd.grad_mode._force_original_view_tracking(True)


@contextlib.contextmanager
def keeping_linalg_checks() -> Iterator[None]:
    """torch 2.11 takes the check that follows a factorisation for dead code."""
    effects, op = importlib.import_module("torch._higher_order_ops.effects"), "aten::_linalg_check_errors"
    with contextlib.ExitStack() as stack:
        if effects._get_effect(op) is None:
            stack.callback(effects._register_effectful_op(op, effects._EffectType.ORDERED).destroy)
        yield


@contextlib.contextmanager
def keeping_node_annotations() -> Iterator[None]:
    """Selective checkpointing leaves a mark there, by which AOTAutograd would recompute all that is traced later."""
    before = dict(fx.traceback.current_meta)
    try:
        yield
    finally:
        fx.traceback.current_meta = before


def without_generated_code() -> contextlib.AbstractContextManager[Any]:
    """A trace's `GraphModule` then writes no `forward`, which nobody would call."""
    return _use_lazy_graph_module(True)


def stops_recomputation(error: BaseException) -> bool:
    """A checkpoint raises it once it has all that backward needs."""
    return isinstance(error, importlib.import_module("torch.utils.checkpoint")._StopRecomputationError)


# Recording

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
is_any_autocast_enabled = torch._C._is_any_autocast_enabled
is_transforming = torch._C._are_functorch_transforms_active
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


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def collectives() -> list[Any]:
    names = "all_reduce all_gather all_gather_into_tensor broadcast reduce reduce_scatter_tensor all_to_all_single"
    return [getattr(torch.distributed, name) for name in names.split()] if torch.distributed.is_available() else []


@contextlib.contextmanager
def innermost_modes(function_mode: Any, dispatch_mode: Any) -> Iterator[None]:
    """Unlike the modes' own `with`, it copes with a Ctrl-C that has left the stack of function modes uneven."""
    outer = torch.overrides._get_current_function_mode_stack()
    try:
        with dispatch_mode:
            torch._C._push_on_torch_function_stack(function_mode)
            try:
                yield
            finally:
                if dispatch_mode not in _dispatch_modes():
                    torch._C._push_on_torch_dispatch_stack(dispatch_mode)
    finally:
        kept = [each for each in _pop_function_modes() if each is not function_mode]
        _push_function_modes(kept if len(kept) >= len(outer) else outer)


def _dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(at) for at in range(torch._C._len_torch_dispatch_stack())]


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
    stack = _dispatch_modes()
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


# Symbolic sizes


@contextlib.contextmanager
def tracing_symbolic_sizes() -> Iterator[None]:
    """Without the Python dispatcher, some ops fix their sizes without a word."""
    with contextlib.ExitStack() as stack:
        for op, kernels in _kernels_as_for_fixed_sizes():
            stack.enter_context(mock.patch.dict(op.py_kernels, kernels, clear=True))
            stack.enter_context(mock.patch.dict(op._dispatch_cache, clear=True))
        with enable_python_dispatcher(), treating_one_as_any_size():
            yield


def _kernels_as_for_fixed_sizes() -> Iterator[tuple[Any, dict[Any, Any]]]:
    """The Python dispatcher's own give dropout other masks on the host, and take upsampling apart into slow gathers."""
    aten, keys, decompositions = (
        torch.ops.aten,
        torch.DispatchKey,
        importlib.import_module("torch._decomp.decompositions"),
    )

    def by_size(op: Any, input: Tensor, size: Any, *rest: Any) -> Any:
        size = decompositions.upsample_compute_output_size(input.size(), size, rest[-1])
        return op(input, size, *rest[:-1], *(rest[-1] or [None] * len(size)))

    yield aten.dropout.default, {}
    for name in ["linear1d", "bilinear2d", "bicubic2d", "trilinear3d", "nearest1d", "nearest2d", "nearest3d"]:
        packet, backward = getattr(aten, f"upsample_{name}"), getattr(aten, f"upsample_{name}_backward").default
        yield packet.default, {keys.Meta: lambda input, size, *_: _like(input, (*input.shape[:2], *size))}
        yield packet.vec, {keys.CompositeImplicitAutograd: functools.partial(by_size, packet.default)}
        yield backward, {keys.Meta: lambda grad, _, size, *__: _like(grad, size)}


def _like(tensor: Tensor, shape: Sequence[Any]) -> Tensor:
    memory_format = torch._prims_common.suggest_memory_format(tensor)
    return torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format)


def treating_one_as_any_size() -> contextlib.AbstractContextManager[Any]:
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


def new_size(shape_env: Any, name: str, value: int) -> torch.SymInt:
    """A symbol that is traced with `value`, and may be anything from 1 up."""
    source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
    symbol = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=value, source=source)
    return size


def new_large_size(shape_env: Any, name: str, value: int) -> torch.SymInt:
    """The same, from 2 up."""
    source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
    size: torch.SymInt = shape_env.create_symintnode(
        shape_env.create_symbol(value, source, DimDynamic.DYNAMIC), hint=value
    )
    return size


def symbolic_value(shape_env: Any, kind: str, expression: Any) -> Any:
    """A `SymInt`, `SymFloat` or `SymBool`, with the value that its symbols had in the trace."""
    wrapper: Any
    wrapper, plain = {
        "SymInt": (torch.SymInt, int),
        "SymFloat": (torch.SymFloat, float),
        "SymBool": (torch.SymBool, bool),
    }[kind]
    values = shape_env.backed_var_to_val if hasattr(shape_env, "backed_var_to_val") else shape_env.var_to_val
    return wrapper(SymNode(expression, shape_env, plain, plain(expression.xreplace(values))))


@functools.cache
def size_functions() -> dict[str, Any]:
    """By name, the kinds of sympy expression that a size or an assumption may have."""
    own = importlib.import_module("torch.utils._sympy.functions")
    basic = (sympy.Add, sympy.Mul, sympy.Pow, sympy.And, sympy.Or, sympy.Not, type(sympy.true), type(sympy.false))
    relations = (sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge)
    found = [each for each in vars(own).values() if isinstance(each, type) and each.__module__ == own.__name__]
    return {each.__name__: each for each in (*basic, *relations, *found) if issubclass(each, sympy.Basic)}


def deferred_assertions(shape_env: Any) -> list[Any]:
    return [each.expr for group in shape_env.deferred_runtime_asserts.values() for each in group]


def size_assumptions(shape_env: Any) -> list[tuple[Any, int | None]]:
    """What a trace took its symbols to satisfy, each with the number of the guard that it comes from, if any."""
    found: list[tuple[Any, int | None]] = [(guard.expr, number) for number, guard in enumerate(shape_env.guards)]
    found += [(sympy.Eq(symbol, value, evaluate=False), None) for symbol, value in shape_env.replacements.items()]
    return [each for each in found if not has_unbacked_symbols(each[0])]


@functools.lru_cache(maxsize=4096)
def has_unbacked_symbols(expression: Any) -> bool:
    return bool(free_unbacked_symbols(expression))


def upper_bound(size: Any) -> int | None:
    bound = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(bound) if bound < 2**40 else None


def traced_value(size: Any) -> float:
    """Its value in the traced call. One that depends on the data counts as large."""
    return float(2**31 if size.node.hint is None else size.node.hint)


def as_python(expression: Any) -> str:
    return str(PythonPrinter().doprint(expression))


# Dynamo and Inductor

COMPILED_CALL = "compile_wrapper"
"""The name of the function that `torch.compile` returns."""
FLEX_ATTENTION = torch.ops.higher_order.flex_attention


def flex_blocks(block_mask: Sequence[Any]) -> list[Any] | None:
    """The counts, columns and size of a block mask's partial blocks, and of its full ones. None if it has no blocks."""
    sizes = block_mask[-3], block_mask[-2]
    return None if sizes[0] >= 2**30 else [(*block_mask[2:4], sizes), (*block_mask[4:6], sizes)]


def keeping_triton_ops() -> contextlib.AbstractContextManager[Any]:
    """AOTAutograd would replace a `triton_op` with its launches, which only Inductor can run."""
    return importlib.import_module("torch._functorch.config").patch(decompose_custom_triton_ops=False)  # type: ignore[no-any-return]


def allow_nested_compile() -> contextlib.AbstractContextManager[Any]:
    """Trace through `torch.compile` instead of refusing it."""
    return importlib.import_module("torch._dynamo").config.patch(error_on_nested_fx_trace=False)  # type: ignore[no-any-return]


def inductor_compile(module: fx.GraphModule, inputs: Sequence[Any], settings: dict[str, Any]) -> Callable[..., Any]:
    """`inputs` are fake tensors and symbolic sizes."""
    with with_plain_dispatch(), torch.no_grad():
        compiled: Callable[..., Any] = importlib.import_module("torch._inductor").compile(
            copy.deepcopy(module), inputs, settings
        )
    return compiled


# Autograd


def next_sequence_number() -> int:
    """The number that the next autograd node made on this thread will get."""
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def sequence_number(autograd_node: Any) -> int:
    return int(autograd_node._sequence_nr())


def saved_tensor_hooks() -> tuple[Any, ...]:
    """The innermost pair, if there is one."""
    return tuple(torch._C._autograd._top_saved_tensors_default_hooks(True) or ())


def has_accumulator_hooks(leaf: Tensor) -> bool:
    """Whether Python hooks sit on the autograd node that adds to its `.grad`. A new hook joins their table."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(leaf).node
    with node.register_hook(lambda *_: None) as after, node.register_prehook(lambda *_: None) as before:
        return len(after.hooks_dict_ref() or ()) + len(before.hooks_dict_ref() or ()) > 2


def backward_retains_graph() -> bool:
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


# Tensors

TensorBase = torch._C.TensorBase
TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def hook_tables(tensor: Tensor) -> tuple[Any, Any]:
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def without_torch_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


def with_torch_functions() -> contextlib.AbstractContextManager[Any]:
    return torch._C._EnableTorchFunction()


def without_subclasses() -> contextlib.AbstractContextManager[Any]:
    return torch._C.DisableTorchFunctionSubclass()


def version_of(tensor: torch.Tensor) -> int:
    """How often it has been written in place. An inference tensor keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def copy_on_write(tensor: Tensor) -> Tensor | None:
    """A clone that shares the memory until either side is written. None if something else may point to that memory."""
    if tensor.layout is not torch.strided or tensor.device.type not in ("cpu", "cuda"):
        return None
    try:
        return torch._lazy_clone(tensor) if tensor.untyped_storage().resizable() else None
    except RuntimeError:  # Its allocator keeps a record of its own, as that for pinned memory does.
        return None


def leaves_by_path(value: Any) -> dict[str, Any]:
    return {keystr(path): leaf for path, leaf in tree_flatten_with_path(value)[0]}


def unknown_to_the_allocator(tensor: Tensor) -> Tensor:
    """An alias that keeps nothing alive, and on which `record_stream` does nothing."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), tensor.device, own.nbytes())
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def replace_data(tensor: Tensor, data: Tensor) -> None:
    """Point `tensor` at `data`, on any device, keeping its identity, attributes and hooks."""
    if torch._has_compatible_shallow_copy_type(tensor, data):
        tensor.data = data
        return
    # `torch.utils.swap_tensors` would refuse the weak references that RNN modules keep to their weights.
    hooks = {name: getattr(tensor, name) for name in TENSOR_HOOKS}
    torch._C._swap_tensor_impl(tensor, data.detach().requires_grad_(tensor.requires_grad))
    for name, table in hooks.items():
        if table is not None:
            setattr(tensor, name, table)


def flatten_together(tensors: Sequence[Tensor]) -> Tensor:
    """Their elements, end to end. One contiguous tensor alone is not copied."""
    return _flatten_dense_tensors(tensors)  # type: ignore[no-any-return]


def cut_apart(flat: Tensor, forms: Sequence[Tensor]) -> Sequence[Tensor]:
    """Views of `flat`, end to end, with the shapes of `forms`."""
    return _unflatten_dense_tensors(flat, forms)  # type: ignore[no-any-return]


def multiply_all(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    """In place. On the host it costs nothing to see that there is nothing to do."""
    if not (factor.is_cpu and factor.item() == 1):
        torch._foreach_mul_(tensors, factor)


# Modules

MODULE_CALL = "_compiled_call_impl"
"""What calling a module calls, if it is set. Copies and pickles of the module leave it out."""
BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence
PACKED_FIELDS = (torch.nn.utils.rnn, "_packed_sequence_init_args")


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its `forward`, with its hooks."""
    return module._call_impl


def own_parameters(module: torch.nn.Module) -> list[Tensor]:
    """It may be one whose `__init__` has not run."""
    table = vars(module).get("_parameters")
    return [each for each in table.values() if each is not None] if isinstance(table, dict) else []


def with_own_buffers(attributes: dict[str, Any]) -> dict[str, Any]:
    """A copy of a module's attributes, for `put_buffers`."""
    buffers = attributes.get("_buffers")
    return attributes | {"_buffers": dict(buffers) if isinstance(buffers, dict) else {}}


def put_buffers(module: torch.nn.Module, attributes: dict[str, Any]) -> None:
    if isinstance(module._buffers, dict):
        for name in module._buffers.keys() - attributes["_buffers"].keys():
            del module._buffers[name]
        module._buffers.update(attributes["_buffers"])


def state_dict_hooks(module: Any) -> list[Any]:
    return list(module._state_dict_hooks.values())


def check_batch_norm_input(module: Any, input: Tensor) -> None:
    module._check_input_dim(input)


def packs_rnn_weights(input: Tensor) -> bool:
    """ROCm's MIOpen accepts the same inputs as cuDNN, and takes its weights as they are."""
    return bool(torch.backends.cudnn.is_acceptable(input) and torch._use_cudnn_rnn_flatten_weight())


def pack_rnn_weights(weights: list[Tensor], mode: str, width: int, is_bidirectional: bool) -> None:
    """Make the weights of one layer views of one buffer, as cuDNN wants them."""
    cudnn = importlib.import_module("torch.backends.cudnn.rnn")
    stride, projected = len(weights) // (1 + is_bidirectional), weights[1].shape[1]
    sizes = (weights[0].shape[1], cudnn.get_cudnn_mode(mode.upper()), width, projected * (projected != width))
    torch._cudnn_rnn_flatten_weight(weights, stride, *sizes, 1, False, is_bidirectional)


# Optimizers and scalers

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


# Devices and their libraries


def default_generator(device: torch.device) -> torch.Generator:
    """A device with no generator of its own draws from the host's."""
    module = torch.get_device_module(device)
    if device.type == "mps":
        return module._get_default_mps_generator()  # type: ignore[no-any-return]
    if hasattr(module, "init"):
        module.init()  # The list of generators is empty until then.
    generators = getattr(module, "default_generators", None)
    return generators[device.index] if generators else torch.default_generator


def pin(address: int, nbytes: int) -> None:
    portable = 1  # Pinned for every GPU.
    torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(address, nbytes, portable))


def unpin(address: int) -> None:
    torch.cuda.cudart().cudaHostUnregister(address)


def register_generator(graph: Any, generator: torch.Generator) -> None:
    """From torch 2.14, a capture finds its generators by itself."""
    if torch.__version__ < "2.14":
        graph.register_generator_state(generator)


def hold_pool(handle: Any, device: torch.device) -> Callable[[], None]:
    """Keeps a private pool of the allocator's until the function that it returns is called."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, handle)
    stop_allocating_from(handle, device)
    return functools.partial(torch._C._cuda_releasePool, device.index, handle)


def stop_allocating_from(handle: Any, device: torch.device) -> None:
    torch._C._cuda_endAllocateToPool(device.index, handle)


@contextlib.contextmanager
def allocating_from(handle: Any, device: torch.device) -> Iterator[None]:
    """A graph routes only the allocations of its own device."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, handle)
    try:
        yield
    finally:
        stop_allocating_from(handle, device)
        torch._C._cuda_releasePool(device.index, handle)


def empty_pinned_cache() -> None:
    torch._C._host_emptyCache()


@contextlib.contextmanager
def switched(library: Any, is_on: bool) -> Iterator[None]:
    """Turn cuDNN or oneDNN on or off. Their own `flags` also reset TF32, and may raise for that."""
    put = torch._C._set_cudnn_enabled if library is torch.backends.cudnn else torch._C._set_mkldnn_enabled
    was_enabled = library.enabled
    put(is_on)
    try:
        yield
    finally:
        put(was_enabled)


def onednn_linear() -> Any:
    if not torch.backends.mkldnn.is_available():
        return None
    return getattr(torch.ops.mkldnn, "_linear_pointwise", None)


# Process groups


def store_of(group: Any) -> Any:
    """The key-value store through which a process group's ranks found each other."""
    return torch.distributed.distributed_c10d._get_process_group_store(group)


def prefixed(store: Any, prefix: str) -> Any:
    return torch._C._distributed_c10d.PrefixStore(prefix, store)


def nccl_backend(store: Any, rank: int, size: int, timeout: Any) -> Any:
    backend: Any = torch.distributed.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = timeout
    return backend(store, rank, size, options)


# The profiler


def is_profiling() -> bool:
    return bool(torch.autograd.profiler._is_profiler_enabled)


def is_profiling_one_thread() -> bool:
    """Whether a profiler is on that sees only the thread that started it, as one does by default."""
    return is_profiling() and torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
