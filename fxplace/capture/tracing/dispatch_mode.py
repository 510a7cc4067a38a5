"""The `TorchDispatchMode` of a trace. It tags each op with the module, line and autograd node that it came from."""

import bisect
import contextlib
import inspect
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxplace.capture.calls.forms import tensors_among
from fxplace.capture.calls.outcomes import run_op
from fxplace.capture.recording.sites import Site, is_steps_code
from fxplace.capture.tracing.repeats import Repeats
from fxplace.capture.tracing.trace_log import TraceLog
from fxplace.config.devices import Devices
from fxplace.core import torch_compat
from fxplace.core.kernel_flags import Flags
from fxplace.core.ops import traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import varies
from fxplace.core.wrappers import is_wrapper

aten = torch.ops.aten
_HEAVY = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.embedding)
_CHECK_THEMSELVES = (aten.convolution, aten.convolution_backward, aten.copy_)
"""Their results' shapes have one formula. They ask about sizes only to pick a kernel, or to raise as the op does."""


class Place(NamedTuple):
    """What the tape says of the call that is being traced."""

    site: Site
    on: Devices | None = None
    flags: Flags | None = None
    draw: int | None = None
    is_engine: bool = False
    """Whether autograd is running its own ops."""


@dataclass(frozen=True, repr=False)  # torch's logs print it, and a module may print tensors that have no value yet.
class Tag:
    module: nn.Module | None = None
    source: str = ""
    on: Devices | None = None
    unit: int = 0
    is_backward: bool = False
    is_recomputed: bool = False
    may_be_update: bool = False
    sequence: int | None = None
    """The autograd node that a forward op makes, or that a backward op works for."""
    draw: tuple[int, int] | None = None
    """For a random op: the position of its call among those that draw, and its own. A checkpoint repeats them."""
    is_meant_for_host: bool = False
    answers_before: int = 0
    callers: tuple[nn.Module, ...] = ()
    """The modules around `module`, the innermost first."""
    flags: Flags | None = None


class DispatchMode(torch_compat.TorchDispatchMode):
    def __init__(self, log: TraceLog) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._log = log
        self._repeats = Repeats(log.tracer)
        self.place = Place(Site())
        self.is_meant_for_host = False
        """Whether the running call is a factory that eager runs on the host, and the trace on an accelerator."""
        self._last_forward = Tag()
        self._unit_is_full = False
        self.has_run_backward = False
        self.has_python_in_backward = False
        """Whether a hook, a custom function or a custom op's backward has run."""
        self._sequences: list[int] = []
        self._tags: list[Tag] = []
        self._draws = 0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def enter(self, place: Place) -> None:
        self.place, self._draws, self.is_meant_for_host = place, 0, False
        self._log.line = self._log.fakes.sizes.environment.line = place.site.line

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(is_wrapper, types)):
            return NotImplemented  # It comes back as ops on the parts.
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            with torch_compat.outside_trace():
                return op(*args, **kwargs)
        if op is torch.ops.prim.device.default and isinstance(args[0], torch_compat.FakeTensor):
            return torch_compat.device_of_fake(args[0])
        if op.namespace == "prim":
            return op(*args, **kwargs)
        self._check(op, args, kwargs)
        if kwargs.get("device") is not None and kwargs["device"].type != "meta":
            kwargs = {**kwargs, "device": self._log.fakes.device}
        tag = self._tag(op, args, kwargs)
        is_choosing_layout = self._log.fakes.sizes.environment.is_choosing_layout
        setting = (self.place.flags, torch.get_default_dtype(), is_choosing_layout, self._log.commit_count)
        try:
            return self._repeats.run(op, args, kwargs, setting, lambda: self._run(op, args, kwargs))
        finally:
            for node in reversed(self._log.tracer.graph.nodes):
                if "tag" in node.meta:
                    break
                node.meta["tag"] = tag

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket in (aten.squeeze, aten.squeeze_):
            _decide_squeezed(*args)
        environment, device = self._log.fakes.sizes.environment, self._log.fakes.device
        with environment.suppress_guards() if op.overloadpacket in _CHECK_THEMSELVES else contextlib.nullcontext():
            result = run_op(op, args, kwargs)
        if op is aten.lift_fresh.default and result.device != device and result.dim():
            return aten._to_copy.default(result, device=device)
        for tensor in torch_compat.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout is not torch.strided:
                self._refuse_sparse()
        return result

    def _refuse_sparse(self) -> None:
        self._log.refuse("the step makes a sparse tensor or gradient", "Use dense tensors, but for `nn.Embedding`.")

    def _check(self, op: Any, args: Any, kwargs: Any) -> None:
        is_sparse_table = op is aten.embedding.default and args[4:] == (True,) and args[0].requires_grad
        if traits.has(op, Trait.SPARSE) or (is_sparse_table and torch.is_grad_enabled()):
            self._refuse_sparse()
        for value in tensors_among((args, kwargs)):
            if not isinstance(value, torch_compat.FakeTensor) and op is not aten.lift_fresh.default:
                self._log.refuse_hidden(value)

    def _tag(self, op: Any, args: Any, kwargs: Any) -> Tag:
        place = self.place
        modules, source = () if place.is_engine else place.site.modules, place.site.source
        module = modules[0] if modules else None
        autograd_node = torch_compat.current_autograd_node()
        if autograd_node is not None:
            self.has_python_in_backward = self.has_python_in_backward or _is_called_by_foreign_code(autograd_node)
            tag = self._backward_tag(autograd_node, module, source)
        elif place.is_engine:  # The seed of the backward pass.
            tag = replace(self._last_forward, is_backward=True, source=source, sequence=None, may_be_update=False)
        else:
            tag = self._forward_tag(op, args, module, source)
        tag = replace(
            tag,
            callers=modules[1:] if modules else tag.callers,
            is_meant_for_host=self.is_meant_for_host,
            answers_before=self._log.answer_count,
            draw=self._next_draw(op, args, kwargs),
            flags=place.flags,
        )
        made = torch_compat.next_sequence_number() - 1
        if not self._sequences or made > self._sequences[-1]:
            self._sequences.append(made)
            self._tags.append(tag)
        return tag

    def _forward_tag(self, op: Any, args: Any, module: nn.Module | None, source: str) -> Tag:
        last, on = self._last_forward, self.place.on
        is_heavy = op.overloadpacket in _HEAVY
        is_new_unit = module is not last.module or on != last.on or (is_heavy and self._unit_is_full)
        self._unit_is_full = is_heavy or (self._unit_is_full and not is_new_unit)
        is_differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in tensors_among(args))
        is_late = self.has_run_backward or self._log.commit_count > 0
        self._last_forward = Tag(
            module,
            source,
            on,
            last.unit + is_new_unit,
            may_be_update=is_late and not is_differentiated,
            sequence=torch_compat.next_sequence_number() - 1,
        )
        return self._last_forward

    def _backward_tag(self, autograd_node: Any, module: nn.Module | None, source: str) -> Tag:
        self.has_run_backward = True
        if hasattr(autograd_node, "variable"):  # Accumulation into `.grad` belongs with what made the gradient.
            return Tag(source=source, is_backward=True, unit=-1)
        sequence = torch_compat.sequence_number(autograd_node)
        forward = self._tags[max(0, bisect.bisect_right(self._sequences, sequence) - 1)] if self._tags else Tag()
        tag = replace(forward, is_backward=True, is_recomputed=False, may_be_update=False, sequence=sequence)
        if module is None:
            return tag
        return replace(tag, module=module, source=source, on=self.place.on or tag.on, is_recomputed=True)

    def _next_draw(self, op: Any, args: Any, kwargs: Any) -> tuple[int, int] | None:
        names = (argument.name for argument in torch_compat.schema_of(op).arguments)
        if self.place.draw is None or not traits.draws(op, dict(zip(names, args, strict=False)) | kwargs):
            return None
        self._draws += 1
        return self.place.draw, self._draws


def _decide_squeezed(tensor: Tensor, dims: int | list[int] | None = None) -> None:
    """The result's rank depends on whether a size is 1, so the answer must become an assumption."""
    for dim in range(tensor.dim()) if dims is None else [dims] if isinstance(dims, int) else dims:
        if tensor.dim() and varies(tensor.shape[dim]):
            bool(tensor.shape[dim] == 1)


def _is_called_by_foreign_code(autograd_node: Any) -> bool:
    """As by the backward that `torch.library` has been given for a custom op."""
    frame = inspect.currentframe() if isinstance(autograd_node, torch.autograd.function.FunctionCtx) else None
    while frame is not None and frame.f_code.co_name != "_engine_run_backward":
        if is_steps_code(frame.f_code.co_filename):
            return True
        frame = frame.f_back
    return False
