"""Everything private or experimental that fxplace takes from torch, so that an upgrade has one place to look."""

import contextlib
import copy
import functools
import importlib
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor, fx
from torch import _foreach_add_ as add_each_
from torch._C import _current_autograd_node as current_autograd_node
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.effects import with_effects
from torch._library.utils import Kernel
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx, track_tensor_tree
from torch.fx.experimental.sym_node import SymNode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    GuardOnDataDependentSymNode,
    ShapeEnv,
    free_unbacked_symbols,
)
from torch.utils._device import _device_constructors as factory_functions
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import keystr, tree_flatten_with_path, tree_leaves, tree_map, tree_map_only
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.printers import PythonPrinter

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
    "current_autograd_node",
    "factory_functions",
    "make_fx",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "with_effects",
]


# Ops and their dispatch


def schema_of(op: Any) -> Any:
    return op._schema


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
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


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


def set_arguments(node: fx.Node, args: Any, kwargs: Any) -> None:
    node._update_args_kwargs(args, kwargs)


def assert_in_graph(holds: Tensor, message: str) -> None:
    torch._assert_async(holds, message)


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


# Symbolic sizes


@contextlib.contextmanager
def tracing_symbolic_sizes() -> Iterator[None]:
    """Without the Python dispatcher, some ops fix their sizes without a word."""
    with enable_python_dispatcher(), treating_one_as_any_size():
        yield


def treating_one_as_any_size() -> contextlib.AbstractContextManager[Any]:
    return symbolic_config.patch(backed_size_oblivious=True)  # type: ignore[attr-defined, no-any-return]


def new_size(shape_env: Any, name: str, value: int) -> torch.SymInt:
    """A symbol that is traced with `value`, and may be anything from 1 up."""
    source = importlib.import_module("torch._dynamo.source").ConstantSource(name)
    symbol = shape_env.create_symbol(value, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True)
    size: torch.SymInt = shape_env.create_symintnode(symbol, hint=value, source=source)
    return size


def assume(condition: torch.SymBool | bool) -> None:
    """Tell the trace that a condition on data-dependent sizes holds."""
    torch._check(condition)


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

DYNAMO_WRAPPERS = ("torch._compile", "torch._dynamo.eval_frame")
"""The modules whose frames stand between a caller and a function that torch shields from Dynamo."""
DYNAMO_MARKS = ("_dynamo_", "_has_dynamo_", "_specialize_on")
"""How the attributes start that `torch.compile` and `mark_dynamic` leave on a tensor."""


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
WeakIdKeyDictionary = importlib.import_module("torch.utils.weak").WeakIdKeyDictionary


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
MODULE_TABLES = ("_parameters", "_buffers", "_modules")
MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
RNN_WEIGHT_CACHES = ("_flat_weights", "_flat_weight_refs")
BATCH_NORM = torch.nn.modules.batchnorm._BatchNorm
PACK, PAD = torch._pack_padded_sequence, torch._pad_packed_sequence
PACKED_FIELDS = (torch.nn.utils.rnn, "_packed_sequence_init_args")


def own_call(module: torch.nn.Module) -> Callable[..., Any]:
    """Its `forward`, with its hooks."""
    return module._call_impl


def global_module_hooks() -> list[dict[int, Any]]:
    return [getattr(torch.nn.modules.module, f"_global{name}") for name in MODULE_HOOKS]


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


def checkpoint_fetch() -> tuple[Any, str]:
    """torch.distributed.checkpoint fetches from every GPU here, and then waits for the current one alone."""
    return importlib.import_module("torch.distributed.checkpoint.filesystem")._OverlappingCpuLoader, "_refill"


def has_step_hooks(optimizer: Any) -> bool:
    module = importlib.import_module("torch.optim.optimizer")
    own = (optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks)
    return any((*own, module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks))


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


def default_device() -> torch.device:
    """`torch.get_default_device` may make a tensor, which a trace would record."""
    return importlib.import_module("torch.utils._device").CURRENT_DEVICE or torch.device("cpu")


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
