"""The `TorchDispatchMode` of a trace. It tags each op with the module, line and autograd node that it came from."""

import bisect
import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fxplace.capture.python.authorship import Author, author_of_file, current_line, line_of, step_frames
from fxplace.capture.python.bytecode import is_inside_try
from fxplace.capture.python.patches import Patches
from fxplace.capture.recorder import Recorder
from fxplace.config import limits
from fxplace.config.devices import Devices
from fxplace.config.rules import listed_devices
from fxplace.core import torch_compat
from fxplace.core.ops import counted_ops, traits
from fxplace.core.ops.traits import Trait
from fxplace.core.sizes import varies
from fxplace.errors import PlacementError

aten = torch.ops.aten
_HEAVY = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.convolution, aten.embedding)
_CHECK_THEMSELVES = (aten.convolution, aten.convolution_backward, aten.copy_)
"""Their results' shapes have one formula. They ask about sizes only to pick a kernel, or to raise as the op does."""
_AS_NUMBER = aten._local_scalar_dense.default
_ENGINE_ENTRIES = ("_engine_run_backward", "_make_grads")


@dataclass(frozen=True)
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
    draw: int | None = None
    """For a random op, its position in the step's sequence of draws. Checkpointing repeats positions."""
    is_meant_for_host: bool = False
    conditions_before: int = 0
    callers: tuple[nn.Module, ...] = ()
    """The modules around `module`, the innermost first."""


class DispatchMode(torch_compat.TorchDispatchMode):
    def __init__(self, recorder: Recorder, patches: Patches, devices: Devices) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._recorder = recorder
        self._patches = patches
        self._devices = devices
        self._pins: list[Devices] = []
        self._last_forward = Tag()
        self._unit_is_full = False
        self.has_run_backward = False
        self.has_python_in_backward = False
        """Whether a hook or a custom function has run an op."""
        self._sequences: list[int] = []
        self._tags: list[Tag] = []
        self._draw = 0
        self._from_numpy: dict[object, str] = {}
        """The storages that stand for the memory of one of the user's arrays."""

    @contextlib.contextmanager
    def pinned(self, device: object) -> Iterator[None]:
        try:
            self._pins.append(listed_devices(device, self._devices, "`fxplace.on`"))
        except PlacementError as error:
            raise PlacementError(f"{current_line()}: {error}") from None
        try:
            yield
        finally:
            self._pins.pop()

    def draw_position(self, _: object) -> int:
        return self._draw

    def rewind_draws(self, _: object, state: object) -> None:
        if not isinstance(state, int):
            self._recorder.refuse("the step sets the random generator's state", "Set it outside the step.")
        self._draw = state

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            with torch_compat.outside_trace():
                return op(*args, **kwargs)
        with self._patches.paused():
            if op.namespace == "prim":
                return op(*args, **kwargs)
            self._check(op, args, kwargs)
            if kwargs.get("device") is not None and kwargs["device"].type != "meta":
                kwargs = {**kwargs, "device": self._recorder.fakes.device}
            tag = self._tag(op, args, kwargs)
            try:
                return self._run(op, args, kwargs)
            finally:
                for node in reversed(self._recorder.tracer.graph.nodes):
                    if "tag" in node.meta:
                        break
                    node.meta["tag"] = tag

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op is aten.equal.default:
            first, second = args
            return first.shape == second.shape and self._run(_AS_NUMBER, [first.eq(second).all()], {})
        if op is aten._grouped_mm.default and args[0].dtype is not torch.bfloat16 and len(args) <= 3:
            return counted_ops.grouped_mm(*(*args, None)[:3])
        if op is _AS_NUMBER and not args[0].is_floating_point() and args[0].constant is None:
            return self._recorder.item(args[0]).settle()
        if op.overloadpacket in (aten.squeeze, aten.squeeze_):
            _decide_squeezed(*args)
        environment = self._recorder.fakes.sizes.environment
        with environment.suppress_guards() if op.overloadpacket in _CHECK_THEMSELVES else contextlib.nullcontext():
            result = op(*args, **kwargs)
        if op is aten.lift_fresh.default and not isinstance(args[0], torch_compat.FakeTensor):
            for name, array in self._recorder.arrays.items():
                if (
                    0
                    <= args[0].data_ptr() - array.ctypes.data
                    < max(array.nbytes, array.strides[0] * len(array) if array.ndim else 0)
                ):
                    self._from_numpy[result.untyped_storage()] = name
            result = self._beside_the_others(result)
        for tensor in torch_compat.tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.layout is not torch.strided:
                self._refuse_sparse()
        return result

    def _beside_the_others(self, constant: Tensor) -> Tensor:
        """`torch.from_numpy` takes no device, and all else is traced on one."""
        if constant.device == self._recorder.fakes.device or constant.dim() == 0:
            return constant
        moved: Tensor = aten._to_copy.default(constant, device=self._recorder.fakes.device)
        if name := self._from_numpy.get(constant.untyped_storage()):
            self._from_numpy[moved.untyped_storage()] = name
        return moved

    def _refuse_sparse(self) -> None:
        way_out = "Use dense tensors: build embeddings with `sparse=False`, and use Adam for SparseAdam."
        self._recorder.refuse("the step makes a sparse tensor or gradient", way_out)

    def _check(self, op: Any, args: Any, kwargs: Any) -> None:
        refuse = self._recorder.refuse
        if len(self._recorder.tracer.graph.nodes) > limits.MAX_GRAPH_NODES:
            refuse(f"the step ran more than {limits.MAX_GRAPH_NODES} ops", "Does this loop ever end?")
        if "c10d" in op.namespace:
            refuse(
                "the step calls torch.distributed itself", "Drop DDP and the collectives, and list ranks in `devices`."
            )
        is_sparse_table = op is aten.embedding.default and args[4:] == (True,) and args[0].requires_grad
        if traits.has(op, Trait.SPARSE) or (is_sparse_table and torch.is_grad_enabled()):
            self._refuse_sparse()
        is_written = self._from_numpy and torch_compat.schema_of(op).is_mutable and isinstance(args[0], Tensor)
        if is_written and (name := self._from_numpy.get(args[0].untyped_storage())):
            refuse(f"the step writes through a tensor to the array `{name}`", "Keep a tensor in its place.")
        if op.overloadpacket is aten.set_:
            refuse("the step rebinds a tensor's storage with `set_`", "Use `copy_`.")
        for value in torch_compat.tree_leaves((args, kwargs)):
            if isinstance(value, torch.Generator):
                refuse("an op is given its own `generator`", "Use the default one, or draw outside the step.")
            is_real = isinstance(value, Tensor) and not isinstance(value, torch_compat.FakeTensor)
            if is_real and op is not aten.lift_fresh.default:
                self._recorder.refuse_hidden(value)

    def _tag(self, op: Any, args: Any, kwargs: Any) -> Tag:
        modules, source, engine_entry = _context()
        self._recorder.handler = self._recorder.handler or _enclosing_try()
        module = modules[0] if modules else None
        autograd_node = torch_compat.current_autograd_node()
        if autograd_node is not None:
            self.has_python_in_backward = self.has_python_in_backward or _is_called_by_hook()
            tag = self._backward_tag(autograd_node, module, source)
        elif engine_entry:  # The seed of the backward pass.
            tag = replace(self._last_forward, is_backward=True, source=source, sequence=None, may_be_update=False)
        else:
            tag = self._forward_tag(op, args, module, source)
        tag = replace(
            tag,
            callers=tuple(modules[1:]) if modules else tag.callers,
            is_meant_for_host=self._recorder.is_making_host_tensor,
            conditions_before=self._recorder.condition_count,
            draw=self._next_draw(op, args, kwargs, tag),
        )
        made = torch_compat.next_sequence_number() - 1
        if not self._sequences or made > self._sequences[-1]:
            self._sequences.append(made)
            self._tags.append(tag)
        return tag

    def _forward_tag(self, op: Any, args: Any, module: nn.Module | None, source: str) -> Tag:
        last, on = self._last_forward, self._pins[-1] if self._pins else None
        is_heavy = op.overloadpacket in _HEAVY
        is_new_unit = module is not last.module or on != last.on or (is_heavy and self._unit_is_full)
        self._unit_is_full = is_heavy or (self._unit_is_full and not is_new_unit)
        is_differentiated = torch.is_grad_enabled() and any(
            isinstance(value, Tensor) and value.requires_grad for value in torch_compat.tree_leaves(args)
        )
        is_late = self.has_run_backward or self._recorder.commit_count > 0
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
        return replace(
            tag, module=module, source=source, on=self._pins[-1] if self._pins else tag.on, is_recomputed=True
        )

    def _next_draw(self, op: Any, args: Any, kwargs: Any, tag: Tag) -> int | None:
        names = (argument.name for argument in torch_compat.schema_of(op).arguments)
        is_tagged = torch.Tag.nondeterministic_seeded in op.tags
        if not is_tagged or not traits.draws(op, dict(zip(names, args, strict=False)) | kwargs):
            return None
        if self._draw < self._recorder.draws and not tag.is_backward:
            self._recorder.refuse(
                "the step rewinds the random generator and draws again", "Keep the first draw instead."
            )
        self._draw += 1
        self._recorder.draws = max(self._recorder.draws, self._draw)
        return self._draw - 1


def _decide_squeezed(tensor: Tensor, dims: int | list[int] | None = None) -> None:
    """The result's rank depends on whether a size is 1, so the answer must become an assumption."""
    for dim in range(tensor.dim()) if dims is None else [dims] if isinstance(dims, int) else dims:
        if tensor.dim() and varies(tensor.shape[dim]):
            bool(tensor.shape[dim] == 1)


def _is_called_by_hook() -> bool:
    frames = itertools.takewhile(lambda frame: frame.f_code.co_name not in _ENGINE_ENTRIES, step_frames())
    return any(author_of_file(frame.f_code.co_filename) in (Author.USER, Author.LIBRARY) for frame in frames)


def _enclosing_try() -> str | None:
    frames = (each for each in step_frames() if author_of_file(each.f_code.co_filename) is Author.USER)
    return next(map(line_of, filter(is_inside_try, frames)), None)


def _context() -> tuple[list[nn.Module], str, bool]:
    """The running modules, innermost first, the innermost line outside torch, and whether autograd called the op."""
    modules: list[nn.Module] = []
    source, is_in_engine = "", False
    for frame in step_frames():
        code = frame.f_code
        is_in_engine = is_in_engine or code.co_name in _ENGINE_ENTRIES
        if not source and author_of_file(code.co_filename) in (Author.USER, Author.LIBRARY):
            source = line_of(frame)
        if not is_in_engine and code.co_argcount and code.co_varnames[0] == "self":
            owner = frame.f_locals.get("self")
            if issubclass(type(owner), nn.Module) and not (modules and modules[-1] is owner):
                modules.append(owner)  # type: ignore[arg-type]
        if source and is_in_engine:
            break
    return modules, source, is_in_engine and not modules
