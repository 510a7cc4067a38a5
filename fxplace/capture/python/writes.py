"""Turns what the traced step did to Python's state into the writes of a commit."""

import enum
import operator
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fxplace.capture.python.authorship import Author, author_of_module
from fxplace.capture.python.bytecode import first_mention
from fxplace.capture.python.cells import MISSING, Cell, item_cell
from fxplace.capture.python.patches import Patches
from fxplace.capture.python.state_tracker import StateTracker, WatchedContainer
from fxplace.capture.recorder import Keeping
from fxplace.capture.stand_ins import unread
from fxplace.capture.stand_ins.scalars import is_symbolic
from fxplace.capture.tensors.fake_inputs import FakeInput
from fxplace.capture.tensors.varying_sizes import has_same_layout
from fxplace.core import containers, torch_compat
from fxplace.core.script import (
    Apply,
    Assignment,
    Bindings,
    Bound,
    Call,
    Commit,
    Constant,
    Expression,
    Stored,
    call_of,
    container_of,
    stored_keys,
)
from fxplace.core.sizes import varies

_SHRINKING = ("clear", "pop", "popleft")
_ONCE_OUTSIDE = "Do that once, outside the step."


class Committer:
    def __init__(self, tracker: StateTracker, patches: Patches) -> None:
        self._tracker = tracker
        self._recorder = tracker.recorder
        self._patches = patches
        self.written: set[str] = set()
        self.differentiable: dict[int, Tensor] = {}
        """By key, the tensors that the step keeps or returns, and that require grad."""

    @property
    def pending(self) -> Commit:
        return self._recorder.pieces[-1].commit

    def commit(self, call: Call | None) -> None:
        """Record everything that changed since the last commit, then `call`."""
        self._commit_tensors()
        self._commit_tables()
        self._commit_cells()
        for position, watched in enumerate(self._tracker.containers):
            self._commit_container(position, watched)
        for effect in self._recorder.pieces[-1].effects:
            self.pending.effects.append(self._kept(effect) if isinstance(effect, Keeping) else effect)
        self.pending.call = call
        self._recorder.close_piece()

    def record(self, function: Callable[..., Any] | Expression, /, *args: Any, **kwargs: Any) -> None:
        """Have every call make this one, at the next commit."""
        with self._patches.paused():
            called = function if isinstance(function, Expression) else Constant(function)
            self._recorder.pieces[-1].effects.append(call_of(called, self.express((args, kwargs), now=True)))

    def _kept(self, call: Keeping) -> Expression:
        self.pending.appended.append(call.owner)
        method = Apply(operator.attrgetter(call.method), (call.owner,))
        return call_of(method, self.express((call.args, call.kwargs), detach=False))

    def express(self, value: Any, *, detach: bool = True, slot: int | None = None, now: bool = False) -> Expression:
        """The expression that gives, on every call, what `value` stands for.

        Without `detach`, a fake input stands for the user's very tensor. Other tensors are due on the device of `slot`.
        With `now`, tensors and containers are taken as they are at this point, and not at the commit.
        """
        made: dict[int, Expression] = {}

        def visit(value: Any) -> Expression:
            if (index := unread.index_of(value)) is not None:
                return Bound("unread", index)
            if is_symbolic(value):
                return value.expression  # type: ignore[no-any-return]
            if varies(value):
                return self._recorder.size(value).expression
            if isinstance(value, str):
                return self._recorder.texts.resolve(value)
            if isinstance(value, Tensor):
                own = None if detach else self._recorder.fakes.slot_of(value)
                if id(value) not in made:
                    made[id(value)] = self._stored(value, slot, now) if own is None else Bound("tensors", own)
                return made[id(value)]
            if id(value) in self._tracker.inventory.index and not now:
                return Bound("containers", self._tracker.inventory.index[id(value)])
            if id(value) in self._tracker.originals:
                return Constant(self._tracker.originals[id(value)][1])
            if id(value) in self._tracker.tracked or not self._is_made_by_step(value):
                return Constant(value)
            items = [(self._key(key), visit(child)) for key, child in containers.children(value)]
            return container_of(containers.builder(value), items)

        try:
            return visit(value)
        except RecursionError:
            self._recorder.refuse("the step keeps or returns an object that refers to itself", "Keep its tensors only.")

    def _stored(self, tensor: Tensor, slot: int | None, now: bool) -> Expression:
        stored = Stored(self._recorder.store(tensor.detach().clone() if now else tensor, slot))
        if tensor.requires_grad and not now:
            self.differentiable[stored.key] = tensor
        if tensor.retains_grad and tensor.grad is not None:
            return Apply(_with_grad, (stored, Stored(self._recorder.store(tensor.grad, slot))))
        return stored

    def _key(self, key: Any) -> Expression:
        return Constant(key) if isinstance(key, containers.Attribute) else self.express(key, detach=False)

    def _is_made_by_step(self, value: Any) -> bool:
        if isinstance(value, nn.Module) or (isinstance(value, types.FunctionType) and value.__closure__):
            self._recorder.refuse(f"the step keeps or returns a {type(value).__name__} that it created", _ONCE_OUTSIDE)
        if containers.is_container(value):
            return True
        is_plain = isinstance(value, enum.Enum) or author_of_module(type(value).__module__) is Author.PYTHON
        return containers.has_attributes(value) and not is_plain and value is not MISSING

    def _commit_tensors(self) -> None:
        for slot, fake_input in enumerate(self._recorder.fakes.all):
            with torch_compat.outside_trace():
                fake = fake_input.fake
                grad, requires_grad = fake.grad if fake.is_leaf else None, fake.requires_grad and fake.is_leaf
                is_reshaped = not has_same_layout(fake, fake_input.layout)
            if is_reshaped:
                self._refuse(
                    f"the step reshapes `{fake_input.name}` in place",
                    "Use the out-of-place op. If a layer does it on first use, run the model once in eager first.",
                    fake_input.name,
                )
            if fake_input.has_new_hook and slot not in self._tracker.argument_of:
                self._refuse(f"the step leaves a new hook on `{fake_input.name}`", _ONCE_OUTSIDE, "register_hook")
            self._commit_attributes(slot, fake_input)
            if grad is not fake_input.grad or fake_input.is_grad_assigned:
                self.pending.grads[slot] = None if grad is None else self._recorder.store(grad, slot)
                if not self._recorder.commit_count and not fake_input.is_first_grad_seen:
                    self.pending.dropped.add(slot)
                fake_input.grad, fake_input.is_grad_assigned = grad, False
            if requires_grad != fake_input.requires_grad:
                fake_input.requires_grad = requires_grad
                self.pending.assignments.append(_requires_grad_assignment(slot, requires_grad))

    def _commit_attributes(self, slot: int, fake_input: FakeInput) -> None:
        known, stored = fake_input.attributes, self._tracker.writers.stored
        # torch puts attributes of its own on a fake tensor, all of them private.
        present = {
            name: value
            for name, value in vars(fake_input.fake).items()
            if name in known or (name not in fake_input.own_attributes and (name in stored or name[0] != "_"))
        }
        for name in known | present:
            if (value := present.get(name, MISSING)) is not known.get(name, MISSING):
                self.written.add(f"{fake_input.name}.{name}")
                expression = self.express(value, detach=False, slot=slot)
                self.pending.assignments.append(_attribute_assignment(slot, name, expression))
        fake_input.attributes = present

    def _commit_tables(self) -> None:
        for watched in self._tracker.tables:
            for cell in watched.new_cells():
                if not watched.may_grow:
                    self._refuse(f"the step adds to `{watched.name}`", _ONCE_OUTSIDE, str(cell.key))
                self._tracker.watch(cell, is_new=True)

    def _commit_cells(self) -> None:
        for watched in list(self._tracker.cells.values()):
            cell, value = watched.cell, watched.cell.get()
            # An RNN rebuilds its list of weights on seeing the fake inputs, and the real one stays right.
            if (
                value is watched.committed
                or not self._tracker.writers.is_steps(cell, value)
                or cell.name.endswith(torch_compat.RNN_WEIGHT_CACHES)
            ):
                continue
            if isinstance(value, nn.Parameter) and self._recorder.fakes.find(value) is None:
                self._refuse(f"the step creates the parameter `{cell.name}`", _ONCE_OUTSIDE, cell.name)
            expression = self.express(value, detach=False, slot=self._recorder.fakes.slot_of(watched.committed))
            self.assign(cell, expression)
            # A tensor may yet change in place, so it is written again at each later commit.
            if not stored_keys(expression):
                watched.committed = value

    def assign(self, cell: Cell, value: Expression) -> None:
        self.written.add(cell.name)
        self.pending.assignments.append(Assignment(lambda _: cell.get(), lambda _, new: cell.put(new), value))

    def _commit_container(self, position: int, watched: WatchedContainer) -> None:
        container, writers = watched.container, self._tracker.writers
        items = writers.steps_view(container, watched.committed)
        if containers.same_children(items, watched.committed) or watched.name.endswith(torch_compat.RNN_WEIGHT_CACHES):
            return
        methods = writers.methods.get(id(container), {})
        # `+=` calls no method that the profile hook sees.
        if (methods or len(items) > len(watched.committed)) and methods.keys() <= set(unread.APPENDS):
            self._tracker.unread.try_as_only_appended(container)
        is_sequence = not isinstance(container, dict) and hasattr(container, "append")
        if is_sequence and len(items) > len(watched.committed) and methods.keys().isdisjoint(_SHRINKING):
            self._recorder.refuse(
                f"the step makes `{watched.name}` longer and also uses it, so no two calls would be alike",
                "Only append to it in the step, and read it outside, or in a function given to `fxplace.effect`.",
                next(iter(methods.values()), None) or first_mention(self._tracker.executed, watched.name),
            )
        changed = containers.changed_children(container, watched.committed, items)
        expressed = [(self._key(key), self.express(child, detach=False)) for key, child in changed or items]
        content = container_of(list, expressed)
        self.written.add(watched.name)
        self.pending.assignments.append(_content_assignment(position, content, is_whole=changed is None))
        if not stored_keys(content):
            watched.committed = items

    def _refuse(self, what: str, way_out: str, name: str) -> None:
        self._recorder.refuse(what, way_out, first_mention(self._tracker.executed, name))


def _requires_grad_assignment(slot: int, value: bool) -> Assignment:
    def put(bindings: Bindings, requires_grad: bool) -> None:
        bindings.tensors[slot].requires_grad_(requires_grad)

    return Assignment(lambda bindings: bindings.tensors[slot].requires_grad, put, Constant(value))


def _attribute_assignment(slot: int, name: str, value: Expression) -> Assignment:
    def cell(bindings: Bindings) -> Cell:
        return item_cell(name, vars(bindings.tensors[slot]), name)

    return Assignment(lambda bindings: cell(bindings).get(), lambda bindings, new: cell(bindings).put(new), value)


def _content_assignment(position: int, content: Expression, is_whole: bool) -> Assignment:
    def children(bindings: Bindings) -> containers.Children:
        return containers.children(bindings.containers[position])

    def merged(container: Any, changed: containers.Children) -> containers.Children:
        return list((dict(containers.children(container)) | dict(changed)).items())

    def put(bindings: Bindings, items: containers.Children) -> None:
        containers.change(bindings.containers[position], children(bindings), items)

    return Assignment(children, put, content if is_whole else Apply(merged, (Bound("containers", position), content)))


def _with_grad(tensor: Tensor, grad: Tensor) -> Tensor:
    tensor.grad = grad
    return tensor
