"""Works out which tensors a backward gives a gradient, and runs the Python that it calls, on placeholders."""

import collections
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from fxplace.capture.autograd.custom_functions import Node, RecordedCtx
from fxplace.capture.calls.forms import Mark
from fxplace.capture.calls.outcomes import Result, TensorMeta
from fxplace.capture.recording.placeholders import Placeholder
from fxplace.capture.recording.sites import call_in_backward
from fxplace.capture.recording.tape import Backward, Callback, Ref
from fxplace.core import torch_compat

if TYPE_CHECKING:
    from fxplace.capture.recording.recorder import Recorder

_UNREAD: Any = object()
"""A gradient that exists, and for which Python has not asked."""


class _Hook(NamedTuple):
    ref: Ref
    callback: Callback
    table: dict[int, Callable[..., Any]]


class _Pass(NamedTuple):
    settings: Backward
    end: int
    inputs: set[Ref]
    on_the_way: set[Ref] | None
    """With `inputs`, the tensors that depend on them."""
    sources: list[Ref]
    """Its roots, the gradients that are given for them, and the results of its callbacks."""


class Gradients:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder
        self._tape = recorder.tape
        self.functions: dict[int, RecordedCtx] = {}
        """By the position at which each is attached."""
        self._grads: dict[Ref, Any] = {}
        """For the tensors whose `.grad` some op has used."""
        self._histories: dict[Ref, list[list[Ref]]] = {}
        """For each gradient that can itself be differentiated, the `sources` of each backward that has made it."""
        self._old: dict[int, tuple[Tensor, Tensor]] = {}
        """By `id`: each real gradient that Python has been handed, and its tensor."""
        self._hooks: dict[int, list[_Hook]] = {}
        """By the position of the op whose backward they precede."""
        self._retained: set[Ref] = set()
        self._passes: list[_Pass] = []

    @property
    def is_in_backward(self) -> bool:
        return bool(self._passes)

    @property
    def is_holding(self) -> bool:
        return any(each.settings.is_held for each in self._passes)

    @property
    def adds_to_leaves(self) -> bool:
        settings = self._passes[-1].settings
        return not (settings.is_functional or settings.is_held or settings.inputs or settings.creates)

    def settle_sparse(self, tensors: Sequence[Tensor]) -> bool:
        """Flushes the tape, and returns True, if a sparse gradient is on its way to one of them."""
        tables = {id(each.table) for each in self._tape.sparse_terms}
        if is_pending := bool(tables) and not tables.isdisjoint(map(id, tensors)):
            self._recorder.flush()
        return is_pending

    def get(self, tensor: Any) -> Tensor | None:
        if self._tape.sparse_terms and self.settle_sparse([tensor]):
            return self._recorder.gradients.get(tensor)
        ref = self._known_ref(tensor)
        if ref in self._grads:
            return self._read(ref)
        if type(tensor) is Placeholder or id(tensor) in self._tape.dropped or (grad := tensor.grad) is None:
            return None
        self._old[id(grad)] = grad, tensor
        return grad  # type: ignore[no-any-return]

    def assign(self, tensor: Any, grad: Tensor | None) -> None:
        if self._tape.sparse_terms and self.settle_sparse([tensor]):
            return self._recorder.gradients.assign(tensor, grad)
        is_used = self._known_ref(tensor) in self._grads
        if type(tensor) is not Placeholder and id(old := tensor.grad) in self._old:
            if is_used:
                self._recorder.ref_of(old)
            self._old.pop(id(old), None)
        if grad is None and not is_used:
            # It is kept off the tape, so that a step's first call takes the same path as its second.
            if type(tensor) is not Placeholder:
                self._tape.dropped[id(tensor)] = tensor
            return
        refs = [self._recorder.ref_of(each) for each in (tensor, grad) if each is not None]
        self._recorder.mark(Mark.SET_GRAD, None, refs)
        self._grads[refs[0]] = None if grad is None else _UNREAD
        self._histories.pop(refs[0], None)
        if grad is not None and self._tape.layouts[refs[1]].requires_grad:
            self._histories[refs[0]] = [refs[1:]]

    def _known_ref(self, tensor: Any) -> Ref | None:
        is_here = type(tensor) is Placeholder and tensor._tape is self._tape
        return tensor._ref if is_here else self._tape.refs.get(id(tensor))

    def use(self, ref: Ref) -> None:
        """An op is about to read the gradient that this input has."""
        if ref not in self._grads:
            tensor = self._tape.inputs[ref].tensor
            self._grads[ref] = None if id(tensor) in self._tape.dropped or tensor.grad is None else _UNREAD

    def _read(self, ref: Ref) -> Tensor | None:
        if self._grads[ref] is _UNREAD:
            layout, found = self._tape.layouts[ref], self._tape.inputs.get(ref)
            dtype = getattr(found.tensor, "grad_dtype", None) if found and layout.requires_grad else None
            sources = [source for each in self._histories.get(ref, ()) for source in each]
            result = Result(TensorMeta(layout.shape, layout.strides, dtype or layout.dtype, bool(sources), not sources))
            (self._grads[ref],) = self._recorder.mark(
                Mark.GET_GRAD, None, [ref, *sources], [result], self._edges(sources, start=1)
            )
        return self._grads[ref]  # type: ignore[no-any-return]

    def has_second_derivative(self, ref: Ref) -> bool:
        """Whether a backward's graph may lie behind its gradient."""
        return self._tape.creates_graph and ref in self._histories

    def is_old_grad(self, tensor: Tensor) -> bool:
        return id(tensor) in self._old

    def ref_of_old_grad(self, grad: Tensor) -> Ref | None:
        if id(grad) not in self._old:
            return None
        self.use(ref := self._recorder.ref_of(self._old[id(grad)][1]))
        placeholder: Any = self._read(ref)
        self._tape.refs[id(grad)] = placeholder._ref
        self._recorder.own(grad)  # Its `id` must stay its own.
        return placeholder._ref  # type: ignore[no-any-return]

    def changing(self) -> list[Tensor]:
        """The real gradients to which the tape may write."""
        tensors = (self._tape.inputs[ref].tensor for ref in self._grads.keys() & self._tape.inputs.keys())
        return [each.grad for each in tensors if each.grad is not None and id(each) not in self._tape.dropped]

    def sources(self) -> dict[Ref, Tensor]:
        """For each placeholder that is still the gradient of a real tensor, that tensor."""
        inputs = self._tape.inputs
        return {
            grad._ref: inputs[ref].tensor
            for ref, grad in self._grads.items()
            if type(grad) is Placeholder and ref in inputs
        }

    def forget_callbacks(self) -> None:
        self.functions.clear()
        self._hooks.clear()

    def of_survivors(self) -> list[tuple[Tensor, Tensor]]:
        """The placeholders that have a gradient, each with that."""
        own = self._grads.keys() - self._tape.inputs.keys()
        pairs = [(each, self._read(each._ref)) for each in (self._tape.alive() if own else ()) if each._ref in own]
        return [(tensor, grad) for tensor, grad in pairs if grad is not None]

    def node_of(self, tensor: Any) -> object:
        if type(tensor) is not Placeholder:
            return tensor.grad_fn
        tape, ref = tensor._tape, tensor._ref
        if tape.layouts[ref].is_leaf:
            return None
        function = self.functions.get(tape.producers[ref]) if tape is self._tape else None
        return function or Node(tape.ops[tape.producers[ref]].outcome.form.name, self._recorder.refuse)

    def retain(self, tensor: Any) -> None:
        self._recorder.record(Tensor.retain_grad, (tensor,))
        if type(tensor) is Placeholder:
            self._retained.add(tensor._ref)

    def retains(self, tensor: Any) -> bool:
        if type(tensor) is not Placeholder:
            return bool(tensor.retains_grad)
        return self._known_ref(tensor) in self._retained and not self._tape.layouts[tensor._ref].is_leaf

    def add_hook(self, tensor: Any, hook: Callable[..., Any], is_after: bool) -> RemovableHandle:
        """`is_after` is for one that follows the accumulation of a leaf's gradient."""
        if type(tensor) is not Placeholder:
            return (tensor.register_post_accumulate_grad_hook if is_after else tensor.register_hook)(hook)  # type: ignore[no-any-return]
        tape, ref = self._tape, self._recorder.ref_of(tensor)
        if not tape.layouts[ref].requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        table: dict[int, Callable[..., Any]] = collections.OrderedDict()
        handle = RemovableHandle(table)
        table[handle.id] = (lambda _: hook(tensor)) if is_after else hook
        position = max([tape.producers[ref], *tape.writes.get(tape.storages[ref], ())])
        self._hooks.setdefault(position, []).append(_Hook(ref, Callback(len(tape.ops), is_after), table))
        self._recorder.mark(Mark.HOOK, is_after, [ref])
        return handle

    def backward(
        self,
        roots: Sequence[Tensor],
        grads: Sequence[Tensor | None],
        inputs: Sequence[Tensor] = (),
        is_functional: bool = False,
        retains: bool = False,
        creates: bool = False,
        is_held: bool = False,
    ) -> list[Tensor | None]:
        """With `is_functional` it returns the gradients of `inputs`. With `is_held` it leaves every `.grad` alone."""
        recorder, tape = self._recorder, self._tape
        groups = (roots, [each for each in grads if each is not None], inputs)
        starts, given, wanted = ([recorder.ref_of(each) for each in group] for group in groups)
        for position, (layout, grad) in enumerate(zip(map(tape.layouts.__getitem__, starts), grads, strict=True)):
            if not layout.requires_grad:
                raise RuntimeError(f"element {position} of tensors does not require grad and does not have a grad_fn")
            if grad is None and layout.shape.numel() != 1:
                raise RuntimeError("grad can be implicitly created only for scalar outputs")
        has_grads = tuple(each is not None for each in grads)
        settings = Backward(has_grads, len(wanted), is_functional, retains, creates, is_held)
        tape.creates_graph |= creates
        on_the_way = self._depending_on(wanted) if wanted else None
        self._passes.append(current := _Pass(settings, len(tape.ops), set(wanted), on_the_way, [*starts, *given]))
        recorder.mark(Mark.BACKWARD, settings, [*starts, *given, *wanted])
        try:
            reached, leaves = self._run(current, starts)
        finally:
            self._passes.pop()
        if not retains:
            tape.spent |= reached
        found = [ref for ref in wanted if ref in reached] if is_functional else []
        sources = current.sources if creates else []
        results = [Result(tape.layouts[ref].dense(creates)) for ref in found]
        details = tuple(ref in reached for ref in wanted)
        made = iter(recorder.mark(Mark.END, details, sources, results, self._edges(sources)))
        if cut := recorder.cuts.reached(leaves):
            self._pass_on(cut, settings)
        return [next(made) if ref in found else None for ref in wanted]

    def _edges(self, sources: Sequence[Ref], start: int = 0) -> list[int]:
        return [index for index, ref in enumerate(sources, start) if self._tape.layouts[ref].requires_grad]

    def _pass_on(self, leaves: list[Ref], settings: Backward) -> None:
        if settings.inputs or settings.is_held or settings.creates:
            what = "the returned loss's backward" if settings.is_held else "this backward"
            self._recorder.refuse(
                f"{what} passes through the commit that {self._recorder.cuts.tapes[-1].flushed_at} needs, which only "
                "a plain `backward()` inside the step can",
                "Move that line after the backward, or out of the step.",
            )
        grads = [self._read(ref) for ref in leaves]
        for ref in leaves:
            self._recorder.mark(Mark.SET_GRAD, None, [ref])
            self._grads[ref] = None
        self.backward(self._recorder.cuts.revive(leaves), grads)

    def _depending_on(self, refs: list[Ref]) -> set[Ref]:
        tape, found = self._tape, set(refs)
        for op in tape.ops[min(tape.producers[ref] for ref in refs) :]:
            sources = (op.operands[edge] for edge in op.outcome.edges)
            if any(ref in found or tape.bases[ref] in found for ref in sources):
                found.update(op.results, (tape.bases[ref] for ref in op.written))
        return found

    def _run(self, current: _Pass, starts: list[Ref]) -> tuple[set[Ref], list[Ref]]:
        """Returns the tensors and the leaves that it reaches."""
        path = self._tape.path
        has_python = bool(self.functions or self._hooks)
        if path.reach and not has_python and not any(map(self._real_hooks, path.reach[1])):
            for ref in path.reach[1]:
                self._accumulate(current, ref)
        else:
            reach = self._walk(current, starts)
            if has_python:
                return self._retaining(current, *reach)
            path.reach = reach
        return self._retaining(current, *path.reach)

    def _retaining(self, current: _Pass, reached: set[Ref], leaves: list[Ref]) -> tuple[set[Ref], list[Ref]]:
        kept = self._retained if current.settings.is_functional else self._retained | current.inputs
        for ref in (kept & reached).difference(leaves):
            self._grads[ref] = _UNREAD
            if current.settings.creates:
                self._histories.setdefault(ref, []).append(current.sources)
        return reached, leaves

    def _walk(self, current: _Pass, starts: list[Ref]) -> tuple[set[Ref], list[Ref]]:
        """In autograd's own order, which is the reverse of the forward's."""
        tape, reached, leaves = self._tape, set(starts), []
        bases = {tape.bases[ref] for ref in starts}
        for position in reversed(range(current.end)):
            op = tape.ops[position]
            if reached.isdisjoint(op.results) and not any(tape.bases[ref] in bases for ref in op.written):
                continue
            hooks = [hook for hook in self._hooks.get(position, ()) if hook.ref in reached]
            for hook in (each for each in self._hooks.get(position, ()) if each.ref in set(op.results) - reached):
                with self._recorder:  # Autograd calls those of an op's other results too.
                    _chain(list(hook.table.values()))
            own = [ref for ref in op.results if ref in reached and tape.layouts[ref][3:] == (True, True)]
            if own and op.mark is Mark.INPUT and not self.is_holding:
                hooks = self._real_hooks(op.first)
            self._call_hooks(current, [each for each in hooks if not each.callback.is_after])
            leaves += own
            if any([self._accumulate(current, ref) for ref in own]):  # noqa: C419
                self._call_hooks(current, [each for each in hooks if each.callback.is_after])
            sources = [op.operands[edge] for edge in op.outcome.edges]
            if position in self.functions and (current.on_the_way is None or current.on_the_way.intersection(sources)):
                sources = self._call_function(current, position, reached)
            reached.update(sources)
            bases.update(tape.bases[ref] for ref in sources)
        return reached, leaves

    def _real_hooks(self, ref: Ref) -> list[_Hook]:
        if (found := self._tape.inputs.get(ref)) is None:
            return []
        tables = zip((False, True), torch_compat.hook_tables(found.tensor), strict=True)
        return [
            _Hook(ref, Callback(found.position, is_after), _for_tensor(table, found.tensor) if is_after else table)
            for is_after, table in tables
            if table
        ]

    def _accumulate(self, current: _Pass, ref: Ref) -> bool:
        if current.settings.is_functional or current.settings.is_held or (current.inputs and ref not in current.inputs):
            return False
        if self._grads.get(ref) is None or current.settings.creates:
            self._grads[ref] = _UNREAD
        if current.settings.creates:
            self._histories.setdefault(ref, []).append(current.sources)
        self._tape.accumulated.add(ref)
        return True

    def _call_hooks(self, current: _Pass, hooks: list[_Hook]) -> None:
        for ref, callback, table in hooks:
            if table and (current.on_the_way is None or ref in current.on_the_way):
                layouts = [] if callback.is_after else [self._tape.layouts[ref]]
                self._call(current, callback, layouts, functools.partial(_chain, list(table.values())))

    def _call_function(self, current: _Pass, position: int, reached: set[Ref]) -> list[Ref]:
        """Returns the inputs for which it has given a gradient."""
        op, context = self._tape.ops[position], self.functions[position]
        is_given = tuple(context.materialize_grads or ref in reached for ref in op.results)
        layouts = [each.layout for each, given in zip(op.outcome.results, is_given, strict=True) if given]
        grads = self._call(
            current, Callback(position, is_given=is_given), layouts, functools.partial(context.run, is_given)
        )
        if not current.settings.retains:
            context.release()
        return [ref for ref, grad in zip(op.operands, grads, strict=False) if grad is not None]

    def _call(
        self, current: _Pass, callback: Callback, layouts: list[TensorMeta], function: Callable[..., Sequence[Any]]
    ) -> Sequence[Any]:
        recorder, creates = self._recorder, current.settings.creates
        results = [Result(each.dense(creates and each.requires_grad)) for each in layouts]
        grads = recorder.mark(Mark.CALLBACK, callback, (), results)
        returned: Sequence[Any] = ()
        try:
            with recorder, torch.set_grad_enabled(creates):
                returned = call_in_backward(function, *grads)
        finally:
            refs = [recorder.ref_of(each) for each in returned if each is not None]
            recorder.mark(Mark.END, tuple(each is not None for each in returned), refs)
        current.sources.extend(refs)
        return list(returned)


def _for_tensor(table: dict[int, Any], tensor: Tensor) -> dict[int, Callable[..., Any]]:
    return {key: functools.partial(lambda hook, _: hook(tensor), hook) for key, hook in table.items()}


def _chain(hooks: list[Callable[..., Any]], grad: Tensor | None = None) -> list[Tensor | None]:
    for hook in hooks:
        changed = hook(grad)
        grad = grad if changed is None or grad is None else changed
    return [grad]
