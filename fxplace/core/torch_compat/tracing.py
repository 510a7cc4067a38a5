"""Fake tensors and `make_fx`."""

import contextlib
import importlib
import logging
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch._library.utils import Kernel
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager
from torch.fx._lazy_graph_module import _use_lazy_graph_module
from torch.fx.experimental.proxy_tensor import _ProxyTensor, get_proxy_mode, track_tensor_tree
from torch.fx.experimental.symbolic_shapes import (
    GuardOnDataDependentSymNode,
)
from torch.utils._python_dispatch import _disable_current_modes

from fxplace.config import pinning
from fxplace.core.torch_compat.ops import below_autograd, without_decompositions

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
        pinning.pin_listener.get() is not None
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
