"""The names under which selectors know the step's modules and tensors."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import nn

from fxplace.capture.recording.tape import Ref, Tape
from fxplace.capture.tracing.fake_inputs import FakeInput
from fxplace.core.script import Slot, SlotKind
from fxplace.core.sizes import expression
from fxplace.core.wrappers import parts_of, wrappers_in


class Names(NamedTuple):
    modules: dict[nn.Module, list[str]]
    """Each one's, the one to show first."""
    helpers: set[nn.Module]
    """The weightless modules that belong to no model. Where a layer calls one, it counts as that layer's own code."""
    tensors: list[tuple[str, ...]]
    """For each slot, its names among the modules' parameters and buffers."""
    weights: list[bool]
    """For each slot, whether it is a parameter or a part of one."""


def names_for(
    tape: Tape, refs: Sequence[Ref], found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]
) -> Names:
    """`found` has the outermost modules that the step has met, with the variables that led to them."""
    found = _in_use(found, tape)
    modules = _name_modules(found, models)
    helpers = {root for root in _unnamed_roots(found, models) if not _has_weights(root)}
    wrapped = (each for each in wrappers_in(modules) if isinstance(each, nn.Parameter))
    parts = {id(part) for each in wrapped for part in parts_of(each).values()}
    weights = [id(each := tape.inputs[ref].tensor) in parts or isinstance(each, nn.Parameter) for ref in refs]
    return Names(modules, helpers, _name_tensors(tape, refs, modules), weights)


def _in_use(found: Mapping[nn.Module, str], tape: Tape) -> dict[nn.Module, str]:
    """Those of the outermost modules that have run an op of the tape, or own one of its tensors.

    The rules may name a model that only another part of the call uses, so a tape that is a part keeps them all.
    """
    running = {module: None for op in tape.ops for module in reversed(op.path.site.modules)}
    used = {*running, *(tape.variable_of(ref).owner for ref in tape.inputs)}
    roots = {root: name for root, name in found.items() if not (tape.is_whole_call and used.isdisjoint(root.modules()))}
    inner = {module for root in roots for module in root.modules()}
    return roots | {module: type(module).__name__ for module in running if module not in inner}


def _name_modules(found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]) -> dict[nn.Module, list[str]]:
    """A step's only model goes by its `named_modules()` names.

    Where there are several, each also has the name of its variable in front, unless `models` gives it one.
    """
    roots = _unnamed_roots(found, models)
    with_weights = list(filter(_has_weights, roots))
    prefixes = list(models.items())
    for root in sorted(roots, key=lambda root: root not in with_weights):
        if with_weights != [root]:
            prefixes.append((found[root].rpartition(".")[2].translate(str.maketrans("[", ".", "]'\"")), root))
        if root in with_weights:
            prefixes.append(("", root))
    names: dict[nn.Module, list[str]] = {}
    for prefix, root in prefixes:
        for name, module in root.named_modules(prefix=prefix, remove_duplicate=False):
            names.setdefault(module, []).append(name)
    return names


def _unnamed_roots(found: Mapping[nn.Module, str], models: Mapping[str, nn.Module]) -> list[nn.Module]:
    named = {module for model in models.values() for module in model.modules()}
    inner = {each for module in found for each in module.modules() if each is not module}
    return [module for module in found if module not in inner and module not in named]


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _name_tensors(tape: Tape, refs: Sequence[Ref], names: Mapping[nn.Module, list[str]]) -> list[tuple[str, ...]]:
    tensor_names: dict[int, list[str]] = {}
    for module, module_names in names.items():
        members = (
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False),
        )
        for key, part in (pair for member in members for pair in parts_of(member[1], member[0]).items()):
            tensor_names.setdefault(id(part), []).extend(f"{name}.{key}".lstrip(".") for name in module_names)

    def names_of(ref: Ref) -> tuple[str, ...]:
        """The step may have put a new buffer in its place."""
        _, owner, key = tape.variable_of(ref)
        former = (f"{name}.{key}".lstrip(".") for name in names.get(owner, ()))  # type: ignore[arg-type]
        return tuple(tensor_names.get(id(tape.inputs[ref].tensor), former))

    return list(map(names_of, refs))


def describe_slots(fakes: list[FakeInput], names: Names) -> list[Slot]:
    slots = []
    for fake_input, own_names, is_weight in zip(fakes, names.tensors, names.weights, strict=True):
        real, variable = fake_input.real, fake_input.variable.name
        kind: SlotKind = "buffer" if own_names else "argument" if fake_input.argument else "other"
        slots.append(
            Slot(
                name=own_names[0] if own_names else variable,
                kind="parameter" if is_weight or fake_input.is_optimized else kind,
                device=real.device,
                shape=tuple(map(expression, fake_input.shape)),
                itemsize=real.itemsize,
                names=own_names,
                argument=fake_input.argument,
            )
        )
    return slots
